// Batching knows nothing of ranks: every rank computes the same batches, and takes its share of their microbatches.

import { checkOptions, ShardlineError } from '../native/index.js';
import { orderByWeight, orderOfPass } from './epoch-order.js';
import type { SourceRange } from './examples.js';
import { boundariesOf, type Example, type Examples } from './examples.js';
import { checkWhole } from './problems.js';

/** Give either `batchSize` or `batchTokens`. */
export interface BatchOptions {
  /** Examples per step. */
  readonly batchSize?: number;
  /** As many whole examples as fit this many tokens; a longer one goes alone. */
  readonly batchTokens?: number;
  /** Whether each epoch has an order of its own. Default: true. */
  readonly shuffle?: boolean;
  /** Default: 0. */
  readonly seed?: number;
}

/** One use of an example. */
export interface BatchItem {
  /** The example's place in the data set. */
  readonly index: number;
  /** Keys the example's dropout: `epoch * examples.length + index`, or among weighted sources its place in the run. */
  readonly id: number;
}

/** Examples' sequences end to end. Sequence i is the tokens from `boundaries[i]` up to `boundaries[i + 1]`. */
export interface PackedExamples {
  /** All examples' tokens. */
  readonly tokens: Int32Array;
  /** Aligned with `tokens`; -100 masks. */
  readonly labels: Int32Array;
  /** Where each sequence starts, and then the number of tokens. */
  readonly boundaries: number[];
  /** For each sequence, a key for its dropout. That of an example's first sequence is its item's id. */
  readonly exampleIds: number[];
}

/** All that batching needs to know of a data set. */
export interface ExampleLengths extends Pick<Examples, 'length' | 'lengthOf'> {
  /** @internal */
  readonly sources?: readonly SourceRange[];
}

interface EpochPlan {
  readonly epoch: number;
  readonly order: Uint32Array;
  /** Where in `order` each batch starts. */
  readonly starts: number[];
}

/** Cuts a sequence into runs whose costs stay within `limit`, and says where each starts. A dearer item goes alone. */
function runStarts<T>(items: Iterable<T>, costOf: (item: T) => number, limit: number): number[] {
  const starts: number[] = [];
  let [at, used] = [0, 0];
  for (const item of items) {
    const cost = costOf(item);
    if (at === 0 || used + cost > limit) {
      starts.push(at);
      used = 0;
    }
    used += cost;
    at++;
  }
  return starts;
}

/** The examples of every optimizer step. A step's batch depends on its number alone, so a run can resume anywhere. */
export class Batches {
  readonly #examples: ExampleLengths;
  readonly #limit: number;
  readonly #countsTokens: boolean;
  readonly #shuffleKey: string | undefined;
  readonly #weighted: readonly SourceRange[] | undefined;
  /** The number of steps of each epoch planned so far. */
  readonly #epochSteps: number[] = [];
  #latest: EpochPlan | undefined;

  constructor(examples: ExampleLengths, options: BatchOptions) {
    checkOptions('Batches', options, ['batchSize', 'batchTokens', 'shuffle', 'seed']);
    const { batchSize, batchTokens, shuffle = true, seed = 0 } = options;
    if ((batchSize === undefined) === (batchTokens === undefined)) {
      throw new ShardlineError('argument', 'give either batchSize or batchTokens, and not both');
    }
    if (examples.length === 0) throw new ShardlineError('argument', 'there are no examples to make batches of');
    this.#examples = examples;
    this.#countsTokens = batchTokens !== undefined;
    this.#limit = checkWhole(this.#countsTokens ? 'batchTokens' : 'batchSize', batchTokens ?? batchSize, 1);
    this.#shuffleKey = shuffle ? `shuffle ${seed}` : undefined;
    this.#weighted = examples.sources?.[0]?.share === undefined ? undefined : examples.sources;
  }

  /** The number of steps in the first `epochs` epochs. A fraction of an epoch is rounded up to whole steps. */
  stepsIn(epochs: number): number {
    if (!Number.isFinite(epochs) || epochs < 0) {
      throw new ShardlineError('argument', `epochs is ${epochs}, but must be a number that is not negative`);
    }
    // 1.1 * 50 is 55.00000000000001, which must not become 56.
    const roundUp = (steps: number) => Math.ceil(Number(steps.toPrecision(14)));
    if (this.#epochsAreAlike) return roundUp(epochs * this.#stepsOf(0));
    let steps = 0;
    for (let epoch = 0; epoch < epochs; epoch++) steps += Math.min(1, epochs - epoch) * this.#stepsOf(epoch);
    return roundUp(steps);
  }

  /** The batch of a step, counted from 0 and on through the epochs. An epoch's last batch may be short. */
  batch(step: number): BatchItem[] {
    checkWhole('step', step, 0);
    let epoch = this.#epochsAreAlike ? Math.floor(step / this.#stepsOf(0)) : 0;
    let within = step - epoch * this.#stepsOf(0);
    while (within >= this.#stepsOf(epoch)) within -= this.#stepsOf(epoch++);
    const { order, starts } = this.#plan(epoch);
    const indices = order.subarray(starts[within], starts[within + 1]);
    const idOf = (index: number, at: number): number => (this.#weighted ? (starts[within] ?? 0) + at : index);
    return Array.from(indices, (index, at) => ({ index, id: epoch * order.length + idOf(index, at) }));
  }

  /** The step whose batch goes on after the first `position` examples of the run, and how many of its own are used. */
  locate(position: number): { step: number; used: number } {
    const { length } = this.#examples;
    const [epoch, within] = [Math.floor(checkWhole('position', position, 0) / length), position % length];
    const stepsBefore = this.stepsIn(epoch);
    const { starts } = this.#plan(epoch);
    let [batch, after] = [0, starts.length];
    while (after - batch > 1) {
      const middle = (batch + after) >>> 1;
      if ((starts[middle] ?? 0) <= within) batch = middle;
      else after = middle;
    }
    return { step: stepsBefore + batch, used: within - (starts[batch] ?? 0) };
  }

  /** How many batches of a token budget an epoch has depends on its order. */
  get #epochsAreAlike(): boolean {
    return !this.#countsTokens || (this.#shuffleKey ?? this.#weighted) === undefined;
  }

  #stepsOf(epoch: number): number {
    const like = this.#epochsAreAlike ? 0 : epoch;
    this.#epochSteps[like] ??= this.#plan(like).starts.length;
    return this.#epochSteps[like];
  }

  #plan(epoch: number): EpochPlan {
    if (this.#latest?.epoch === epoch) return this.#latest;
    const { length } = this.#examples;
    const key = this.#shuffleKey;
    const order = this.#weighted
      ? orderByWeight(this.#weighted, epoch * length, length, key)
      : orderOfPass(length, key && `${key} ${epoch}`);
    const starts = runStarts(order, (index) => (this.#countsTokens ? this.#examples.lengthOf(index) : 1), this.#limit);
    this.#latest = { epoch, order, starts };
    return this.#latest;
  }
}

/** Cuts a batch, in order, into microbatches of at most `maxTokens` tokens. A longer example goes alone. */
export function cutMicrobatches(
  items: readonly BatchItem[],
  examples: ExampleLengths,
  maxTokens: number,
): BatchItem[][] {
  if (maxTokens !== Number.POSITIVE_INFINITY) checkWhole('maxTokens', maxTokens, 1);
  const starts = runStarts(items, ({ index }) => examples.lengthOf(index), maxTokens);
  return starts.map((start, at) => items.slice(start, starts[at + 1]));
}

/** Sets the keys of an example's sequences apart. No run has this many examples. */
export const SEQUENCE_STRIDE = 2 ** 40;

export function joinExamples(examples: readonly (Example & Pick<BatchItem, 'id'>)[]): PackedExamples {
  const total = examples.reduce((sum, { tokens }) => sum + tokens.length, 0);
  const packed = {
    tokens: new Int32Array(total),
    labels: new Int32Array(total),
    boundaries: [0],
    exampleIds: [] as number[],
  };
  let start = 0;
  for (const example of examples) {
    packed.tokens.set(example.tokens, start);
    packed.labels.set(example.labels, start);
    for (const [sequence, end] of boundariesOf(example).slice(1).entries()) {
      packed.boundaries.push(start + end);
      packed.exampleIds.push(example.id + sequence * SEQUENCE_STRIDE);
    }
    start += example.tokens.length;
  }
  return packed;
}

/** Puts examples end to end, without padding. No items give no tokens, and the boundaries `[0]`. */
export function pack(items: readonly BatchItem[], examples: Examples): PackedExamples {
  return joinExamples(items.map(({ index, id }) => ({ ...examples.get(index), id })));
}
