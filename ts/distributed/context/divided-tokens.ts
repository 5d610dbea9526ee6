/*
 * Note: other ranks' rows are never kept
 * A rank that kept the keys of whole documents would save little, so it fetches them again, in the backward pass and in
 * a recomputed block's second run. All ranks of the group must come to that at one place among their collectives. They
 * do, since they record the same graph, and `inStep` sends a gradient through all of it on every rank or on none.
 * The rows that spread experts exchange are the exception: they are kept, even under recomputation. A prompt that
 * sequences have in common is computed for each.
 */
import { crc32 } from 'node:zlib';
import { native, ShardlineError } from '../../native/index.js';
import type { DividedDocuments, Lookback } from '../../nn/mixers/divided.js';
import { joined } from '../../support/arrays.js';
import { isRecording } from '../../tensor/autograd/grad-mode.js';
import { inputOf } from '../../tensor/autograd/graph.js';
import { activeRegion, REPLAYED } from '../../tensor/autograd/recompute.js';
import { redone } from '../../tensor/autograd/redo.js';
import { noGrad, scope, Tensor, tensor } from '../../tensor/index.js';
import { indexSelect, permute, sum, zeros } from '../../tensor/ops/general.js';
import { exchangeJson } from '../job/exchange-json.js';
import type { Group } from '../job/group.js';
import type { ScopedGroup } from '../loss/scoped-group.js';
import { boundariesOfSpans, dividePieces, type Piece, type Route, routeOf, type Span, tokensIn } from './division.js';

/** Labels the exchanges, by which a plan tells them from those of experts. */
export const TOKEN_ROWS = 'the rows of divided tokens';

type Move = (x: Tensor) => Tensor;

/** What a loss needs of a pass, which may have only this rank's share of the tokens. */
export interface TokenShare {
  /** Of a value for each token, those of this rank's rows. */
  own(values: Int32Array): Int32Array;
  /** From all ranks' rows, those of these tokens, or else of all. */
  whole(x: Tensor, tokens?: Int32Array): Tensor;
  /** The sum of all ranks' numbers. */
  total(x: Tensor): Tensor;
}

const select = (x: Tensor, rows: Int32Array): Tensor =>
  scope(() => indexSelect(x, 0, tensor(rows, { device: x.device })));

const addUp = (x: Tensor, rows: Int32Array, length: number): Tensor =>
  scope(() => new Tensor(native.indexAddToZeros(length, 0, tensor(rows, { device: x.device }).handle, x.handle)));

/** Frees each result as soon as the next is there. */
const chain = (x: Tensor, ...moves: Move[]): Tensor =>
  moves.reduce((before, move) => {
    using _ = before;
    return scope(() => move(before));
  }, x.detach());

export const ALL_TOKENS: TokenShare = {
  own: (values) => values,
  whole: (x, tokens) => (tokens ? select(x, tokens) : x),
  total: (x) => x,
};

/** A linear map with its transpose, as an entry of a scope. Unlike the scope's own, it runs again when it is recomputed. */
function mapped(scoped: ScopedGroup, x: Tensor, forward: Move, backward: Move): Tensor {
  const output = noGrad(() => forward(x));
  if (!isRecording() || !x.needsGradient) return output;
  if (activeRegion()?.replaying) return output.track(REPLAYED);
  scoped.requireOpen();
  const { shape, dtype, device } = output;
  const node = scoped.record({
    name: TOKEN_ROWS,
    inputs: [inputOf(x)],
    outputs: [output],
    rule: ({ grads: [grad] }) => [backward(grad ?? zeros(shape, { dtype, device }))],
  });
  return output.track(node.outputs[0]);
}

/** If any of the ranks' losses reaches `x`, all of them get a gradient for it, if only of zeros. */
export function inStep(ranks: ScopedGroup, x: Tensor): Tensor {
  const same: Move = (rows) => rows.detach();
  return mapped(ranks, x, same, same);
}

/** Collective. Ranks with different batches would mix their rows, and might never know. */
export function checkSameBatch(group: Group, parts: readonly ArrayLike<number>[]): void {
  const own = parts.map((part) => crc32(Float64Array.from(part))).join();
  const odd = exchangeJson(group, 'the batch to divide', own).findIndex((theirs) => theirs !== own);
  if (odd < 0) return;
  const problem = `the ranks [${group.ranks}] divide one batch's tokens, but were given different batches`;
  throw new ShardlineError('argument', `${problem}; deal batches by mesh.batches.rank`);
}

/** One pass's documents, of which each rank of a context group has some pieces. */
export class DividedTokens implements DividedDocuments, TokenShare {
  readonly pieces: readonly Piece[];
  /** The token of each of this rank's rows. */
  readonly tokens: Int32Array;
  readonly reached: readonly number[];
  readonly #scoped: ScopedGroup;
  readonly #pieces: readonly (readonly Piece[])[];
  readonly #held: readonly Int32Array[];
  readonly #lookbacks = new Map<string, Lookback>();

  constructor(
    readonly boundaries: readonly number[],
    scoped: ScopedGroup,
  ) {
    this.#scoped = scoped;
    this.#pieces = dividePieces(boundaries, scoped.size);
    this.#held = this.#pieces.map(tokensIn);
    this.pieces = this.#pieces[scoped.rank] as Piece[];
    this.tokens = this.#held[scoped.rank] as Int32Array;
    this.reached = boundariesOfSpans(this.pieces.map(({ start, to }) => ({ from: start, to })));
  }

  get ranks(): number {
    return this.#scoped.size;
  }

  own(values: Int32Array): Int32Array {
    return this.tokens.map((token) => values[token] as number);
  }

  whole(x: Tensor, tokens?: Int32Array): Tensor {
    const all = [{ from: 0, to: this.boundaries.at(-1) as number }];
    const spans = tokens ? Array.from(tokens, (from) => ({ from, to: from + 1 })) : all;
    return this.#fetch(x, this.#routeOf(this.#held.map(() => spans)));
  }

  total(x: Tensor): Tensor {
    return scope(() => sum(this.#scoped.allGather(x.reshape([1]))));
  }

  lookback(reach: number, alignment = 1): Lookback {
    const name = `${reach} ${alignment}`;
    const known = this.#lookbacks.get(name);
    if (known) return known;
    const widened = ({ start, from, to }: Piece): Span => ({
      from: start + alignment * Math.floor(Math.max(0, from - start - reach) / alignment),
      to,
    });
    const route = this.#routeOf(this.#pieces.map((pieces) => pieces.map(widened)));
    const boundaries = boundariesOfSpans(this.pieces.map(widened));
    const ownRows = tokensIn(
      this.pieces.map(({ from, to }, piece) => {
        const end = boundaries[piece + 1] as number;
        return { from: end - (to - from), to: end };
      }),
    );
    const fetch: Move = (x) => this.#fetch(x, route);
    const lookback: Lookback = {
      boundaries,
      fetch,
      borrow: (x) => redone(fetch(x), [x], fetch),
      own: (x) => select(x, ownRows),
    };
    this.#lookbacks.set(name, lookback);
    return lookback;
  }

  byColumns(inputs: readonly Tensor[], run: (inputs: Tensor[]) => Tensor): Tensor {
    const { ranks, tokens } = this;
    const [rows, byRank] = [tokens.length, joined(Int32Array, this.#held)];
    const placeOf = new Int32Array(byRank.length);
    for (const [place, token] of byRank.entries()) placeOf[token] = place;
    const [equal, counts] = [this.#held.map(() => rows), this.#held.map(({ length }) => length)];
    const swapped = (x: Tensor, shape: number[]): Tensor => permute(x.reshape(shape), [1, 0, 2]);
    const toColumns: Move = (own) => {
      const width = own.dim(1) / ranks;
      return chain(
        own,
        (x) => swapped(x, [rows, ranks, width]).reshape([ranks * rows, width]),
        (x) => this.#allToAll(x, equal, counts),
        (x) => select(x, placeOf),
      );
    };
    const toRows: Move = (all) => {
      const width = all.dim(1);
      return chain(
        all,
        (x) => select(x, byRank),
        (x) => this.#allToAll(x, counts, equal),
        (x) => swapped(x, [ranks, rows, width]).reshape([rows, ranks * width]),
      );
    };
    return scope(() => {
      const columns = inputs.map((x) => mapped(this.#scoped, x, toColumns, toRows));
      return mapped(this.#scoped, run(columns), toRows, toColumns);
    });
  }

  #routeOf(wanted: readonly (readonly Span[])[]): Route {
    return routeOf(this.#held, wanted, this.#scoped.rank);
  }

  #fetch(own: Tensor, { sent, sendCounts, receiveCounts, places }: Route): Tensor {
    const rows = this.tokens.length;
    if (own.dim(0) !== rows)
      throw new ShardlineError(
        'shape',
        `ranks divide the tokens, so ${own} must have a row for each of this one's ${rows}`,
      );
    const arrivals = receiveCounts.reduce((total, count) => total + count);
    const bring: Move = (first) =>
      chain(
        first,
        (x) => select(x, sent),
        (x) => this.#allToAll(x, sendCounts, receiveCounts),
        (x) => select(x, places),
      );
    const giveBack: Move = (grad) =>
      chain(
        grad,
        (x) => addUp(x, places, arrivals),
        (x) => this.#allToAll(x, receiveCounts, sendCounts),
        (x) => addUp(x, sent, rows),
      );
    return mapped(this.#scoped, own, bring, giveBack);
  }

  #allToAll(x: Tensor, sendCounts: readonly number[], receiveCounts: readonly number[]): Tensor {
    return this.#scoped.group.allToAll(x, sendCounts, receiveCounts, TOKEN_ROWS);
  }
}
