/*
 * Note: each document is divided by itself
 * For C ranks it is cut into 2C pieces, and a rank takes one from the front with its mirror image from the back. So ranks
 * have equal tokens, and equal causal attention, however documents are packed. Tokens that are left over go round.
 */
import { joined, offsetsOf } from '../../support/arrays.js';

/** The tokens from `from` up to `to`, as they are numbered in the microbatch. */
export interface Span {
  readonly from: number;
  readonly to: number;
}

export interface Piece extends Span {
  readonly document: number;
  /** The document's first token. */
  readonly start: number;
}

/** How a rank comes by some tokens' rows, in one all-to-all. */
export interface Route {
  /** This rank's rows that each rank wants, in the order of those ranks. */
  readonly sent: Int32Array;
  readonly sendCounts: readonly number[];
  readonly receiveCounts: readonly number[];
  /** For each token that this rank wants, its place among the rows that arrive. */
  readonly places: Int32Array;
}

export const boundariesOfSpans = (spans: readonly Span[]): number[] =>
  offsetsOf(spans.map(({ from, to }) => to - from));

export function tokensIn(spans: readonly Span[]): Int32Array {
  const tokens = new Int32Array(boundariesOfSpans(spans).at(-1) as number);
  let row = 0;
  for (const { from, to } of spans) for (let token = from; token < to; token++) tokens[row++] = token;
  return tokens;
}

/** Each rank's pieces, in order. None is empty. */
export function dividePieces(boundaries: readonly number[], ranks: number): Piece[][] {
  const [byRank, count] = [Array.from({ length: ranks }, (): Piece[] => []), 2 * ranks];
  for (const [document, end] of boundaries.slice(1).entries()) {
    const start = boundaries[document] as number;
    const [least, spare] = [Math.floor((end - start) / count), (end - start) % count];
    for (let piece = 0, from = start; piece < count; piece++) {
      const turn = (piece + count - (start % count)) % count;
      const to = from + least + Number(turn < spare);
      if (to > from) byRank[Math.min(piece, count - 1 - piece)]?.push({ document, start, from, to });
      from = to;
    }
  }
  return byRank;
}

/** `held` has each rank's tokens, and `wanted` the spans that each wants. A row travels to a rank once. */
export function routeOf(held: readonly Int32Array[], wanted: readonly (readonly Span[])[], rank: number): Route {
  const total = offsetsOf(held.map(({ length }) => length)).at(-1) as number;
  const marksOf = (spans: readonly Span[]): Uint8Array => {
    const marks = new Uint8Array(total);
    for (const { from, to } of spans) marks.fill(1, from, to);
    return marks;
  };
  const [own, ownSpans] = [held[rank] as Int32Array, wanted[rank] as readonly Span[]];
  const rows = own.map((_, row) => row);
  const leaving = wanted.map(marksOf).map((marks) => rows.filter((row) => marks[own[row] as number]));
  const ownMarks = marksOf(ownSpans);
  const arriving = held.map((tokens) => tokens.filter((token) => ownMarks[token]));
  const placeOf = new Int32Array(total);
  for (const [place, token] of joined(Int32Array, arriving).entries()) placeOf[token] = place;
  return {
    sent: joined(Int32Array, leaving),
    sendCounts: leaving.map(({ length }) => length),
    receiveCounts: arriving.map(({ length }) => length),
    places: tokensIn(ownSpans).map((token) => placeOf[token] as number),
  };
}
