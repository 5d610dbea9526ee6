import { option, type Spelling } from '../native/index.js';
import { badInput } from '../support/bad-input.js';
import { type Place, placeText } from './problems.js';
import type { Remark, RemarkKind } from './remarks.js';

/** What is worth telling about a row. */
export type Finding = 'cut' | 'emptiedByCut' | 'neverHadTargets' | 'opensWithAssistant' | 'skipped' | Drop;

/** Why a row that was read became no example. */
export const DROPS = ['equalAnswers', 'equalByCut', 'longPrompt'] as const;
type Drop = 'equalAnswers' | 'equalByCut' | 'longPrompt';

export interface RowNote extends Place {
  readonly finding: Finding;
  /** The row's length, or why it was skipped. */
  readonly detail: string;
}

/** A remark, with the rows that it was made about. */
export interface CountedRemark extends Remark {
  /** How many they are. */
  readonly rows: number;
  /** Where the first of them starts. */
  readonly first: Place;
}

/** What loading found in the data. */
export interface DataReport {
  /** Rows that became examples, with each piece of a plain-text file as one. */
  readonly rows: number;
  /** More than `rows` where a chat became one example for each trained turn. */
  readonly examples: number;
  /** @internal How many examples each of the files gave, in their order. */
  readonly examplesInFiles: readonly number[];
  /** Tokens and targets, after cutting. */
  readonly tokens: number;
  /** Those of the tokens that are trained on. */
  readonly targets: number;
  /** Examples that lost their end to `maxLength`. */
  readonly cut: number;
  /** The tokens that were cut off. Those of a row that is very far over the limit are estimated. */
  readonly cutTokens: number;
  /** Examples that have no target, through cutting or from the start. They keep their place in the batches. */
  readonly withoutTargets: number;
  /** Rows that `skipBadRows` left out. */
  readonly skipped: number;
  /** Pairs whose answers are equal, through cutting or from the start, and prompts over `maxLength`. They are left out. */
  readonly dropped: number;
  /** @internal The first few rows of each finding. */
  readonly notes: readonly RowNote[];
  /** @internal What was done to rows, and what was left unread. Of each kind the first 50 are told apart. */
  readonly remarks: readonly CountedRemark[];
  /** Sentences about rows that were cut or skipped, or have no target. */
  readonly warnings: readonly string[];
  /** Sentences about options that the data may call for. */
  readonly hints: readonly string[];
}

/** What some rows add to a report. */
export interface Counts {
  rows: number;
  examples: number;
  prompts: number;
  tokens: number;
  targets: number;
  cutTokens: number;
  longest: number;
  readonly notes: RowNote[];
  readonly hints: Set<string>;
}

export const noCounts = (): Counts => ({
  rows: 0,
  examples: 0,
  prompts: 0,
  tokens: 0,
  targets: 0,
  cutTokens: 0,
  longest: 0,
  notes: [],
  hints: new Set(),
});

const NOTES_PER_FINDING = 10;
const REMARKS_PER_KIND = 50;

/** What loading has seen so far. */
export class Tally {
  readonly #total = noCounts();
  readonly #inFiles = new Map<string, number>();
  /** By their text. */
  readonly #remarks = new Map<string, CountedRemark & { rows: number }>();
  readonly #remarksOfKind = new Map<RemarkKind, number>();
  readonly #found: Record<Finding, number> = {
    cut: 0,
    emptiedByCut: 0,
    neverHadTargets: 0,
    opensWithAssistant: 0,
    skipped: 0,
    equalAnswers: 0,
    equalByCut: 0,
    longPrompt: 0,
  };

  add(counts: Counts): void {
    const total = this.#total;
    for (const name of ['rows', 'examples', 'prompts', 'tokens', 'targets', 'cutTokens'] as const)
      total[name] += counts[name];
    total.longest = Math.max(total.longest, counts.longest);
    for (const note of counts.notes) if (this.#found[note.finding]++ < NOTES_PER_FINDING) total.notes.push(note);
    for (const hint of counts.hints) this.hint(hint);
  }

  /** Counts what became of one row. */
  addRow(place: Place, examples: number, remarks: readonly Remark[]): void {
    this.#inFiles.set(place.file, (this.#inFiles.get(place.file) ?? 0) + examples);
    let further: Set<RemarkKind> | undefined;
    for (const remark of remarks) {
      const hasRoom = this.#remarks.has(remark.text) || (this.#remarksOfKind.get(remark.kind) ?? 0) < REMARKS_PER_KIND;
      if (hasRoom) this.#count(place, remark);
      else further = (further ?? new Set<RemarkKind>()).add(remark.kind);
    }
    for (const kind of further ?? []) this.#count(place, { kind, text: `has further remarks of the kind "${kind}"` });
  }

  #count(first: Place, remark: Remark): void {
    const known = this.#remarks.get(remark.text);
    if (known) return void known.rows++;
    this.#remarks.set(remark.text, { ...remark, rows: 1, first });
    this.#remarksOfKind.set(remark.kind, (this.#remarksOfKind.get(remark.kind) ?? 0) + 1);
  }

  hint(hint: string): void {
    if (this.#total.hints.size < NOTES_PER_FINDING) this.#total.hints.add(hint);
  }

  /** Throws when there is nothing to learn from. */
  report(files: readonly string[], maxLength: number): DataReport {
    const { longest, prompts, hints, ...total } = this.#total;
    const { cut, emptiedByCut, neverHadTargets, skipped } = this.#found;
    const bad = this.#describe('skipped', 'were bad, and were skipped');
    const raise = `Raise ${option('maxLength')} to keep more; the longest row has ${longest} tokens`;
    const drops = [
      ...this.#describe('equalAnswers', 'have equal answers, and were dropped', 'Such a pair prefers nothing'),
      ...this.#describe(
        'equalByCut',
        `have no answers that differ within ${maxLength} tokens, and were dropped`,
        raise,
      ),
      ...this.#describe('longPrompt', `have a prompt of more than ${maxLength} tokens, and were dropped`, raise),
    ];
    if (total.rows === 0) throw badInput([...bad, ...drops].join('. ') || `there are no rows in ${files.join(', ')}`);
    const check = 'A row needs an assistant turn, or a token after its first whose label is not masked';
    const targetless = [
      ...this.#describe('emptiedByCut', `lost every target when cut to ${maxLength} tokens`, raise),
      ...this.#describe('neverHadTargets', 'had no target', check),
    ];
    if (total.targets === 0 && prompts === 0) throw badInput(`the data has no target at all: ${targetless.join('. ')}`);
    const warnings = [
      ...bad,
      ...drops,
      ...this.#describe('cut', `lost their end when cut to ${maxLength} tokens`, raise),
      ...targetless,
      ...this.#describe('opensWithAssistant', 'opened with the assistant', 'That turn is not a target'),
    ];
    const counted = [...this.#remarks.values()];
    for (const { text, hint = text, rows, first } of counted.filter(({ mayMatter }) => mayMatter))
      this.hint(`The row at ${placeText(first)} ${hint} (${rows} of ${total.rows} rows)`);
    const remarks = counted.map(({ kind, text, rows, first }) => ({ kind, text, rows, first }));
    const withoutTargets = emptiedByCut + neverHadTargets;
    const times = new Map<string, number>();
    for (const file of files) times.set(file, (times.get(file) ?? 0) + 1);
    const examplesInFiles = files.map((file) => (this.#inFiles.get(file) ?? 0) / (times.get(file) ?? 1));
    return {
      ...total,
      examplesInFiles,
      cut,
      withoutTargets,
      skipped,
      dropped: this.#dropped,
      remarks,
      warnings,
      hints: [...hints],
    };
  }

  get #dropped(): number {
    return DROPS.reduce((sum, drop) => sum + this.#found[drop], 0);
  }

  /** One sentence about the rows of a finding, or none if there are none. */
  #describe(finding: Finding, what: string, fix?: string): string[] {
    const first = this.#total.notes.find((note) => note.finding === finding);
    if (!first) return [];
    const { rows, examples } = this.#total;
    const isLeftOut = finding === 'skipped' || DROPS.some((drop) => drop === finding);
    const isOfRows = rows === examples || isLeftOut || finding === 'opensWithAssistant';
    const all = isOfRows
      ? `${rows + (isLeftOut ? this.#found.skipped + this.#dropped : 0)} rows`
      : `${examples} examples`;
    const ending = fix === undefined ? `: ${first.detail})` : `). ${fix}`;
    return [`${this.#found[finding]} of ${all} ${what} (first: ${placeText(first)}${ending}`];
  }
}

/** A report as a person or a program gets it, with the options that it names spelled. Remarks name none. */
export const spelledReport = (report: DataReport, spell: Spelling): DataReport => ({
  ...report,
  notes: report.notes.map((note) => ({ ...note, detail: spell(note.detail) })),
  warnings: report.warnings.map(spell),
  hints: report.hints.map(spell),
});
