// From a decoder's input to what its blocks are told about their rows.
import type { GenerationState } from '../../nn/mixers/generation-state.js';
import type { KeyCache } from '../../nn/mixers/key-cache.js';
import type { Documents } from '../../nn/mixers/mixer.js';
import { joined, offsetsOf } from '../../support/arrays.js';
import { type Device, tensor } from '../../tensor/index.js';

/** What generation knows of a document that a pass goes on with. */
export interface Past {
  readonly state: GenerationState;
  /** The number of its earlier tokens. */
  readonly length: number;
  /** The length of all its text, if some of that waits for later passes. */
  readonly total?: number;
  /** The cache's row for each of its tokens, those of this pass too. */
  readonly rows?: Int32Array;
}

/** The rows that a pass computes: the last ones of each document. */
export interface Layout {
  readonly tokens: Int32Array;
  readonly boundaries: readonly number[];
  /** Those of the documents from their first tokens on. */
  readonly wholeBoundaries: readonly number[];
  /** The length of each document, with what is yet to come. */
  readonly lengths: readonly number[];
  /** The token that each row computes, unless each has a row. */
  readonly places?: Int32Array;
  /** If the rows are pieces of documents, the document of each. */
  readonly sources?: readonly number[];
  /** What tells mixers of the earlier rows. */
  earlier(device: Device): Pick<Documents, 'state' | 'whole' | 'divided'>;
}

export const lengthsOf = (boundaries: readonly number[]): number[] =>
  boundaries.slice(1).map((end, document) => end - (boundaries[document] ?? 0));

export function wholeLayout(tokens: Int32Array, boundaries: readonly number[]): Layout {
  return { tokens, boundaries, wholeBoundaries: boundaries, lengths: lengthsOf(boundaries), earlier: () => ({}) };
}

/** Without a cache there is at most one document, whose state has its keys too. */
export function continuedLayout(
  tokens: Int32Array,
  boundaries: readonly number[],
  past: readonly Past[],
  cache: KeyCache | undefined,
): Layout {
  const reached = lengthsOf(boundaries).map((rows, document) => (past[document]?.length ?? 0) + rows);
  const wholeBoundaries = offsetsOf(reached);
  const earlier: Layout['earlier'] = (device) => {
    if (!cache) return { state: past[0]?.state };
    const rows = tensor(
      joined(
        Int32Array,
        past.map(({ rows = [] }) => rows),
      ),
      { device },
    );
    const places = tensor(
      joined(
        Int32Array,
        past.map(({ rows, length }) => rows?.subarray(length) ?? []),
      ),
      { device },
    );
    return { whole: { boundaries: wholeBoundaries, rows, places, cache, states: past.map(({ state }) => state) } };
  };
  const lengths = reached.map((length, document) => past[document]?.total ?? length);
  return { tokens, boundaries, wholeBoundaries, lengths, earlier };
}
