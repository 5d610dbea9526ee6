// From a chunk of rows as their file has them to checked and cut examples. It runs on any thread.

import { messageOf, option, ShardlineError } from '../../native/index.js';
import { badInput, isBadInput, quoted } from '../../support/bad-input.js';
import { Runaway } from '../../text/jinja/budget.js';
import type { Tokenizer } from '../../text/tokenizer.js';
import { type Example, MASKED } from '../examples.js';
import type { RawRow } from '../files/raw-row.js';
import { atPlace, badRow, checkWhole, type Place } from '../problems.js';
import type { Remark } from '../remarks.js';
import { type Counts, type Finding, noCounts } from '../report.js';
import { asJsonLine, parseJson } from '../rows/fields.js';
import { type ReadRow, type Row, type RowOptions, RowReader } from '../rows/forms.js';
import { GroupReader, type ReadGroup, type RowForm } from '../rows/groups.js';
import type { SegmentedRow } from '../rows/row.js';
import {
  type Draft,
  type EncoderOptions,
  type Prepared,
  type PreparedRow,
  RowEncoder,
  type TrainOn,
} from './encoder.js';
import { alignTargets, reasonToDrop } from './pair-drafts.js';

/** With the files and the tokenizer, these decide the examples. */
export interface EncodeOptions extends Omit<RowOptions, 'trainOn'>, EncoderOptions {
  /** The model's, which every token id must be below. */
  readonly vocabularySize: number;
  /** That of text files without a byte-order mark. Default: UTF-8. */
  readonly encoding?: string;
  /** Leaves out and counts the rows that would be refused. */
  readonly skipBadRows?: boolean;
  /** An objective's. Default: any usual row, as one sequence. */
  readonly rowForms?: readonly RowForm[];
}

interface EncodedRow {
  readonly place: Place;
  /** For each of its examples, those of the sequences. */
  readonly lengths: readonly (readonly number[])[];
  readonly numbers: Example['numbers'];
  readonly prompt: Example['prompt'];
  readonly remarks: readonly Remark[];
}

/** Examples end to end, which is cheap to send between threads. */
export interface EncodedChunk {
  readonly tokens: Int32Array;
  readonly labels: Int32Array;
  readonly rows: readonly EncodedRow[];
  readonly counts: Counts;
}

/** What has become of a row so far. */
interface Outcome<T> {
  readonly place: Place;
  /** Each example's sequences. None if the row is refused. */
  readonly examples: readonly (readonly T[])[];
  readonly numbers?: Example['numbers'];
  readonly prompt?: Example['prompt'];
  readonly pair?: ReadGroup['pair'];
  readonly remarks: readonly Remark[];
  readonly refusal?: string;
}

const wholeLength = ({ tokens, rest }: Draft): number => tokens.length + (rest?.tokens ?? 0);

const refused = (place: Place, refusal: string): Outcome<never> => ({ place, examples: [], remarks: [], refusal });

const SPLIT_IN_GROUP = `the chat template makes a sequence of each trained turn of this chat, but the objective needs it as one. Give ${option('trainOn')} last`;

const WHY_DROPPED: Partial<Record<Finding, string>> = {
  equalAnswers: 'equal sides of ',
  equalByCut: 'the answers differ only beyond the limit; ',
  longPrompt: 'a prompt of ',
};

const TRAIN_ON: readonly TrainOn[] = ['assistant', 'last', 'all'];
const USUAL_ROLES = ['system', 'developer', 'user', 'assistant', 'tool', 'ipython'];

function orReason<T>(body: () => T): T | string {
  try {
    return body();
  } catch (error) {
    if (isBadInput(error) && !(error instanceof Runaway)) return messageOf(error);
    throw error;
  }
}

const jsonOf = (raw: RawRow): string =>
  'json' in raw ? asJsonLine(raw.json) : JSON.stringify('fields' in raw ? raw.fields : {});

/** A row counts once for a remark, however many of its turns it is about. */
function distinct(remarks: readonly Remark[]): readonly Remark[] {
  return remarks.length < 2 ? remarks : [...new Map(remarks.map((remark) => [remark.text, remark])).values()];
}

export class ChunkEncoder {
  readonly reader: RowReader | GroupReader;
  readonly #options: EncodeOptions;
  readonly #encoder: RowEncoder;
  #templateWords: ReadonlySet<string> | undefined;

  constructor(loadTokenizer: () => Tokenizer, options: EncodeOptions) {
    const { maxLength, vocabularySize, trainOn = 'assistant' } = options;
    checkWhole('maxLength', maxLength, 2);
    checkWhole('vocabularySize', vocabularySize, 1);
    if (!TRAIN_ON.includes(trainOn)) {
      throw new ShardlineError('argument', `trainOn is ${trainOn}, but must be one of ${TRAIN_ON.join(', ')}`);
    }
    this.#options = options;
    this.#encoder = new RowEncoder(loadTokenizer, options);
    this.reader = options.rowForms ? new GroupReader(options.rowForms, options) : new RowReader(options);
  }

  get tokenizer(): Tokenizer {
    return this.#encoder.tokenizer;
  }

  encodeRows(rows: readonly RawRow[]): EncodedChunk {
    const counts = noCounts();
    const outcomes: Outcome<Prepared>[] = [];
    for (const raw of rows) {
      const outcome = this.#prepare(raw, counts);
      outcomes.push(outcome);
      if (outcome.refusal !== undefined && !this.#options.skipBadRows) break;
    }
    const drafts = this.#encoder.encode(outcomes.flatMap(({ examples }) => examples.flat()));
    let next = 0;
    const checked = outcomes.map((outcome) => {
      const examples = outcome.examples
        .map((sequences) => sequences.map(() => drafts[next++] as Draft))
        .map((sequences) => (outcome.pair?.sharesPrompt ? alignTargets(sequences) : sequences));
      const refusal = examples
        .flat()
        .map((draft) => this.#faultInIds(draft))
        .find(Boolean);
      return refusal ? refused(outcome.place, refusal) : { ...outcome, examples };
    });
    return this.#join(checked, counts);
  }

  /** A piece of plain text is not a row, so it is never skipped. */
  encodePiece(place: Place, tokens: readonly number[]): EncodedChunk {
    if (this.#options.rowForms) throw badRow(place, 'this is plain text, but the objective needs rows with fields');
    const draft = { tokens, labels: tokens };
    const fault = this.#faultInIds(draft);
    if (fault) throw badRow(place, fault);
    return this.#join([{ place, examples: [[draft]], remarks: [] }], noCounts());
  }

  #read(raw: RawRow): ReadGroup {
    if ('problem' in raw) throw badInput(raw.problem);
    const fix = 'Each row must be one whole JSON object';
    const parse = (): unknown => ('json' in raw ? parseJson('the row', raw.json, fix) : raw.fields);
    const { reader } = this;
    return reader instanceof GroupReader
      ? reader.read(parse, raw.remarks)
      : { sequences: [reader.read(parse(), raw.remarks)] };
  }

  #prepare(raw: RawRow, counts: Counts): Outcome<Prepared> {
    const { place } = raw;
    const read = orReason(() => this.#read(raw));
    if (typeof read === 'string') return refused(place, read);
    const parts: PreparedRow[] = [];
    for (const sequence of read.sequences) {
      const part = this.#prepareSequence(place, sequence, counts, read.isPrompt);
      if (typeof part === 'string') return refused(place, part);
      if (read.sequences.length > 1 && part.examples.length !== 1) return refused(place, SPLIT_IN_GROUP);
      parts.push(part);
    }
    const sequences = parts.flatMap(({ examples }) => examples);
    // A chat that stands alone may have become an example for each trained turn.
    const examples = parts.length > 1 ? [sequences] : sequences.map((sequence) => [sequence]);
    const remarks = distinct(parts.flatMap((part) => part.remarks));
    const prompt = read.isPrompt ? { row: jsonOf(raw), ...parts[0]?.prompt } : undefined;
    return { place, examples, numbers: read.numbers, pair: read.pair, prompt, remarks };
  }

  /** Or the reason to refuse its row. */
  #prepareSequence(place: Place, read: ReadRow, counts: Counts, isPrompt = false): PreparedRow | string {
    const encoder = this.#encoder;
    const given = atPlace(place, () => (read.row.form === 'segments' ? this.#tokensOf(read.row) : read.row));
    const row = isPrompt ? orReason(() => encoder.withTools(given)) : given;
    if (typeof row === 'string') return row;
    atPlace(place, () => encoder.loadFor(row));
    const unread = orReason(() => read.unreadBy((field) => this.#templateNames(field)));
    if (typeof unread === 'string') return unread;
    const prepared = atPlace(place, () =>
      orReason(() => (isPrompt ? encoder.preparePrompt(row) : encoder.prepare(row))),
    );
    if (typeof prepared === 'string') return prepared;
    this.#notice(place, row, counts, isPrompt);
    return { ...prepared, remarks: [...prepared.remarks, ...read.remarks, ...unread] };
  }

  #tokensOf({ segments }: SegmentedRow): Row {
    const texts = segments.map(({ text }) => text);
    const pieces = this.tokenizer.encodeBatch(texts, { addSpecialTokens: false }).map(({ ids }) => [...ids]);
    const labels = pieces.flatMap((ids, at) => (segments[at]?.isTarget ? ids : ids.map(() => MASKED)));
    return { form: 'tokens', tokens: pieces.flat(), labels };
  }

  /** A template cannot read a field that it never names. */
  #templateNames(field: string): boolean {
    const { chatTemplate, toolTemplate } = this.tokenizer;
    this.#templateWords ??= new Set(
      (this.#options.chatTemplateSource ?? `${chatTemplate} ${toolTemplate ?? ''}`).match(/\w+/g),
    );
    return this.#templateWords.has(field);
  }

  /** Notes what is legal but may not be what the user meant. */
  #notice(place: Place, row: Row, { notes, hints }: Counts, isPrompt: boolean): void {
    if (row.form === 'chat' && row.messages[0]?.role === 'assistant' && this.#options.trainOn !== 'all' && !isPrompt) {
      notes.push({ ...place, finding: 'opensWithAssistant', detail: `${row.messages.length} messages` });
    }
    const stranger = row.form === 'chat' && row.messages.find(({ role }) => !USUAL_ROLES.includes(role));
    if (stranger)
      hints.add(
        `The role ${quoted(stranger.role)} is unusual. It is not the assistant's, so its turns are not targets`,
      );
    if (row.form !== 'text') return;
    const { chatTemplate, eosId } = this.tokenizer;
    if (eosId === undefined) hints.add('The tokenizer names no EOS token, so the model will not learn where to stop');
    if (row.prompt !== undefined && (this.#options.chatTemplateSource ?? chatTemplate)) {
      const use = isPrompt ? 'prompts are given as plain text' : 'prompts and completions are joined as text';
      hints.add(`This model has a chat template, but ${use}. Add ${option('asChat')} to use it`);
    }
  }

  #faultInIds({ tokens, labels }: Draft): string | undefined {
    const { vocabularySize } = this.#options;
    const range = `is outside the model's vocabulary (0 to ${vocabularySize - 1})`;
    for (let at = 0; at < tokens.length; at++) {
      const token = tokens[at] as number;
      if (token < 0 || token >= vocabularySize) return `token id ${token} ${range}. Use the model's own tokenizer`;
      const label = labels[at] as number;
      if (label >= vocabularySize || (label < 0 && label !== MASKED))
        return `label ${label} ${range}. Use ${MASKED} to mask a token`;
    }
    return undefined;
  }

  #join(outcomes: readonly Outcome<Draft>[], counts: Counts): EncodedChunk {
    const { maxLength, skipBadRows } = this.#options;
    let size = 0;
    for (const { examples } of outcomes)
      for (const { tokens } of examples.flat()) size += Math.min(maxLength, tokens.length);
    const chunk = { tokens: new Int32Array(size), labels: new Int32Array(size), rows: [] as EncodedRow[], counts };
    for (const outcome of outcomes) {
      const { place, examples, numbers, prompt, remarks, refusal } = outcome;
      if (refusal !== undefined && !skipBadRows) throw badRow(place, refusal);
      const finding = refusal === undefined ? this.#reasonToDrop(outcome) : 'skipped';
      if (finding) {
        const longest = Math.max(0, ...examples.flat().map(wholeLength));
        counts.longest = Math.max(counts.longest, longest);
        counts.notes.push({ ...place, finding, detail: refusal ?? `${WHY_DROPPED[finding] ?? ''}${longest} tokens` });
        continue;
      }
      const lengths = examples.map((drafts) => this.#append(chunk, outcome, drafts));
      chunk.rows.push({ place, remarks, numbers, prompt, lengths });
    }
    counts.rows = chunk.rows.length;
    return chunk;
  }

  /** A prompt is never cut, since the model would go on from the middle of it. */
  #reasonToDrop({ examples: [drafts = []], pair, prompt }: Outcome<Draft>): Finding | undefined {
    const { maxLength } = this.#options;
    if (pair) return reasonToDrop(drafts, maxLength);
    return prompt && drafts.some((draft) => wholeLength(draft) > maxLength) ? 'longPrompt' : undefined;
  }

  /** Cuts and counts an example, and gives its sequences' lengths. */
  #append(chunk: EncodedChunk, { place, prompt }: Outcome<Draft>, drafts: readonly Draft[]): number[] {
    const notes = new Map<Finding, string>();
    const lengths = drafts.map((draft) => this.#appendSequence(chunk, draft, notes));
    chunk.counts.examples++;
    if (prompt) chunk.counts.prompts++;
    else for (const [finding, detail] of notes) chunk.counts.notes.push({ ...place, finding, detail });
    return lengths;
  }

  #appendSequence({ tokens, labels, counts }: EncodedChunk, draft: Draft, notes: Map<Finding, string>): number {
    const [start, whole] = [counts.tokens, wholeLength(draft)];
    const length = Math.min(this.#options.maxLength, whole);
    tokens.set(whole > length ? draft.tokens.slice(0, length) : draft.tokens, start);
    labels.set(whole > length ? draft.labels.slice(0, length) : draft.labels, start);
    if (length > 0) labels[start] = MASKED;
    let targets = 0;
    for (let at = start; at < start + length; at++) if (labels[at] !== MASKED) targets++;

    counts.tokens += length;
    counts.targets += targets;
    counts.cutTokens += whole - length;
    counts.longest = Math.max(counts.longest, whole);
    const note = (finding: Finding) => notes.set(finding, `${whole} tokens`);
    if (whole > length) note('cut');
    if (targets > 0) return length;
    const hadTargets = draft.rest?.hasTargets || draft.labels.slice(length).some((label: number) => label !== MASKED);
    note(hadTargets ? 'emptiedByCut' : 'neverHadTargets');
    return length;
  }
}
