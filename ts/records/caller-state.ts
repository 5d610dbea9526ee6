// The caller's plain data in a record: one state for all ranks, or each rank's own.
import type { Group } from '../distributed/job/group.js';
import { ShardlineError } from '../native/index.js';
import type { Manifest } from './format/manifest.js';
import { firstDifference, fromJson } from './format/plain-data.js';

type StoredStates = Pick<Manifest, 'state' | 'otherRanks'>;

/** Takes each rank's state as JSON. One that only the first rank gives stands for all. */
export function storeStates([state, ...others]: readonly unknown[]): StoredStates {
  const isShared = others.every((own) => own === undefined) || others.every((own) => !firstDifference(state, own));
  return isShared ? { state } : { state, otherRanks: others.map((own) => ({ state: own })) };
}

/** This rank's state. Ranks' own ones mean nothing to another number of ranks, unless the caller can `merge` them. */
export function loadState(
  { state, otherRanks }: StoredStates,
  group: Group | undefined,
  merge: ((byRank: unknown[]) => unknown) | undefined,
): unknown {
  if (!otherRanks) return fromJson(state);
  const byRank = [state, ...otherRanks.map((other) => other.state)];
  const { rank, size } = group ?? { rank: 0, size: 1 };
  if (size === byRank.length) return fromJson(byRank[rank]);
  if (merge) return merge(byRank.map((own) => fromJson(own)));
  const field = `state${byRank.map((own) => firstDifference(state, own)).find(Boolean)?.path ?? ''}`;
  const problem = `${field} differs between the ${byRank.length} ranks that saved it, and this job has ${size}`;
  const fix = `restore it on ${byRank.length} ranks, or give mergeStates, such as (byRank) => byRank[0]`;
  throw new ShardlineError('input', `the record does not fit: ${problem}; ${fix}`);
}
