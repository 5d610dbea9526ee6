import { badInput, type Place } from './problems.js';

export interface DataReport {
  /** Rows read, with each piece of a plain-text file as one. Each became an example. */
  readonly rows: number;
  /** Tokens and targets, after cutting. */
  readonly tokens: number;
  readonly targets: number;
  /** Rows that lost their end to `maxLength`. */
  readonly cut: number;
  /** Rows that have no target, through cutting or from the start. They keep their place in the batches. */
  readonly withoutTargets: number;
  readonly warnings: readonly string[];
  readonly hints: readonly string[];
}

/** Counts the rows of some kind, and remembers the first. */
class RowCount {
  count = 0;
  #first = '';

  add({ file, line }: Place): void {
    if (this.count++ === 0) this.#first = `${file}, line ${line}`;
  }

  /** One sentence about these rows, or none if there are none. */
  describe(rows: number, what: string, fix: string): string[] {
    return this.count === 0 ? [] : [`${this.count} of ${rows} rows ${what} (first: ${this.#first}). ${fix}`];
  }
}

/** What loading has seen so far. */
export class Tally {
  rows = 0;
  tokens = 0;
  targets = 0;
  longest = 0;
  readonly cut = new RowCount();
  readonly emptiedByCut = new RowCount();
  readonly neverHadTargets = new RowCount();
  readonly opensWithAssistant = new RowCount();
  readonly hints = new Set<string>();

  /** Throws when there is nothing to learn from. */
  report(files: readonly string[], maxLength: number): DataReport {
    const { rows, tokens, targets, cut, emptiedByCut, neverHadTargets } = this;
    if (rows === 0) throw badInput(`there are no rows in ${files.join(', ')}`);
    const raise = `Raise --max-length to keep more; the longest row has ${this.longest} tokens`;
    const check = 'A row needs an assistant turn, or a token after its first whose label is not masked';
    const targetless = [
      ...emptiedByCut.describe(rows, `lost every target when cut to ${maxLength} tokens`, raise),
      ...neverHadTargets.describe(rows, 'had no target', check),
    ];
    if (targets === 0) throw badInput(`the data has no target at all: ${targetless.join('. ')}`);
    const warnings = [
      ...cut.describe(rows, `lost their end when cut to ${maxLength} tokens`, raise),
      ...targetless,
      ...this.opensWithAssistant.describe(rows, 'opened with the assistant', 'That turn is not a target'),
    ];
    const withoutTargets = emptiedByCut.count + neverHadTargets.count;
    return { rows, tokens, targets, cut: cut.count, withoutTargets, warnings, hints: [...this.hints] };
  }
}
