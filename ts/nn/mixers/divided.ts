// Mixing when ranks divide the tokens. A pass's `boundaries` are then those of this rank's pieces of the documents.

import { redone } from '../../tensor/autograd/redo.js';
import { scope, type Tensor } from '../../tensor/index.js';
import { concat, split } from '../../tensor/ops/general.js';
import { type AttentionOptions, attentionWithLogSumExp } from '../../tensor/ops/layers.js';

/** This rank's pieces, each after some earlier rows of its document. */
export interface Lookback {
  readonly boundaries: readonly number[];
  /** Collective. Takes this rank's rows. */
  fetch(x: Tensor): Tensor;
  /** Like `fetch`, but an op that saves the result has it fetched again in the backward pass. */
  borrow(x: Tensor): Tensor;
  /** Drops the earlier rows again. */
  own(x: Tensor): Tensor;
}

export interface DividedDocuments {
  readonly ranks: number;
  /** Those of the whole documents. */
  readonly boundaries: readonly number[];
  /** Those of the pieces, if each had all earlier rows of its document. */
  readonly reached: readonly number[];
  /** At least `reach` earlier rows, where there are so many, from a position that is a multiple of `alignment`. */
  lookback(reach: number, alignment?: number): Lookback;
  /** Collective. `run` gets all tokens' rows with this rank's equal part of the columns, and gives such a part. */
  byColumns(inputs: readonly Tensor[], run: (inputs: Tensor[]) => Tensor): Tensor;
}

/** A multiple of every kernel's block of keys. A window's blocks, and so its bits, are then those of one process. */
const KEY_ALIGNMENT = 192;

export const sideBySide = (heads: Tensor): Tensor => heads.reshape([heads.dim(0), heads.dim(1) * heads.dim(2)]);

/** Fetches a few heads' keys at a time, so that they too take about a rank's share of the memory. */
export function dividedAttention(
  [query, key, value]: readonly [Tensor, Tensor, Tensor],
  options: AttentionOptions,
  divided: DividedDocuments,
): readonly [mixed: Tensor, logSumExp: Tensor] {
  // Dropout's masks are keyed by the numbers of the heads and of the keys.
  const [{ window = Infinity, dropout }, keyHeads] = [options, key.dim(1)];
  const { boundaries: keyBoundaries, borrow } = divided.lookback(dropout ? Infinity : window - 1, KEY_ALIGNMENT);
  const attend = (q: Tensor, k: Tensor, v: Tensor) =>
    scope(() => attentionWithLogSumExp(q, borrow(k), borrow(v), { ...options, keyBoundaries }));
  const turns = dropout ? 1 : Math.min(keyHeads, divided.ranks);
  if (turns === 1) {
    const [heads, logSumExp] = attend(query, key, value);
    return [sideBySide(heads), logSumExp];
  }
  return scope(() => {
    const counts = Array.from({ length: turns }, (_, turn) => Math.floor((keyHeads + turn) / turns));
    const inTurns = (x: Tensor): Tensor[] =>
      split(
        x,
        counts.map((count) => (count * x.dim(1)) / keyHeads),
        1,
      );
    const [keys, values] = [inTurns(key), inTurns(value)];
    const results = inTurns(query).map((q, turn) => attend(q, keys[turn] as Tensor, values[turn] as Tensor));
    const join = (...parts: Tensor[]): Tensor => sideBySide(concat(parts, 1));
    const [heads, logSums] = [results.map(([part]) => part), results.map(([, part]) => part)];
    return [redone(join(...heads), heads, join), concat(logSums, 1)] as const;
  });
}
