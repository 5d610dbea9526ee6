// Computing once the tokens that the documents of a group start with in common.
import { ShardlineError } from '../../native/index.js';
import type { Routing } from '../../nn/layers/experts.js';
import { offsetsOf } from '../../support/arrays.js';
import { type Tensor, tensor } from '../../tensor/index.js';
import { sortByExpert } from '../../tensor/ops/experts.js';
import { indexSelect } from '../../tensor/ops/general.js';
import { type Layout, lengthsOf } from './documents.js';

/** Below this share of the tokens, the copies of keys and results would cost more than is saved. */
const LEAST_SHARE = 1 / 32;

export interface GroupedDocuments {
  readonly tokens: Int32Array;
  readonly boundaries: readonly number[];
  readonly groups: readonly number[];
  readonly experts?: Int32Array;
}

export function checkGroups(groups: readonly number[], documents: number): void {
  const areCounts = Array.isArray(groups) && groups.every((count) => Number.isInteger(count) && count >= 0);
  if (areCounts && offsetsOf(groups).at(-1) === documents) return;
  const rule = `must be whole numbers that add up to its ${documents} documents`;
  throw new ShardlineError('shape', `a batch's groups are [${groups}], but ${rule}`);
}

/** How many tokens two documents start with that are the same, and are given the same experts. */
function commonStart({ tokens, boundaries, experts }: GroupedDocuments, one: number, other: number): number {
  const [a = 0, aEnd = 0, b = 0, bEnd = 0] = [one, one + 1, other, other + 1].map((at) => boundaries[at]);
  const alike = (values: Int32Array, width: number, most: number): number => {
    let count = 0;
    while (count < most * width && values[a * width + count] === values[b * width + count]) count++;
    return Math.floor(count / width);
  };
  const length = alike(tokens, 1, Math.min(aEnd - a, bEnd - b));
  return experts?.length ? alike(experts, experts.length / tokens.length, length) : length;
}

/**
 * Each document takes its start from the earlier one of its group that has most in common with it. `differ` says whether
 * documents of two lengths compute the same tokens otherwise. Undefined if it would save too little.
 */
export function sharingLayout(
  documents: GroupedDocuments,
  differ: (length: number, other: number) => boolean,
): Layout | undefined {
  const { tokens, boundaries, groups } = documents;
  const [lengths, firsts] = [lengthsOf(boundaries), offsetsOf(groups)];
  const [rows, places, ends] = [new Int32Array(tokens.length), [] as number[], [0]];
  for (const [group, first] of firsts.slice(0, -1).entries()) {
    for (let document = first; document < (firsts[group + 1] ?? 0); document++) {
      const [start = 0, length = 0] = [boundaries[document], lengths[document]];
      let [shared, source] = [0, 0];
      for (let other = first; other < document; other++) {
        const common = differ(length, lengths[other] ?? 0) ? 0 : commonStart(documents, document, other);
        if (common > shared) [shared, source] = [common, boundaries[other] ?? 0];
      }
      rows.copyWithin(start, source, source + shared);
      for (let token = start + shared; token < start + length; token++) rows[token] = places.push(token) - 1;
      ends.push(places.length);
    }
  }
  if (places.length >= (1 - LEAST_SHARE) * tokens.length) return undefined;
  const own = Int32Array.from(places);
  return {
    tokens: own.map((token) => tokens[token] as number),
    boundaries: ends,
    wholeBoundaries: boundaries,
    lengths,
    places: own,
    earlier: (device) => ({ whole: { boundaries, rows: tensor(rows, { device }), places: tensor(own, { device }) } }),
  };
}

/** What the router would have decided with a row for each token. */
export function routingOfTokens({ experts, probabilities }: Routing, rows: Tensor): Routing {
  const chosen = indexSelect(experts, 0, rows);
  const { counts } = sortByExpert(chosen, probabilities.dim(1));
  return { experts: chosen, probabilities: indexSelect(probabilities, 0, rows), counts };
}
