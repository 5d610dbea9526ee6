// Moves ranges of parameters between the ranks of a step.
import { allOrNone } from '../../distributed/job/all-or-none.js';
import { exchangeJson } from '../../distributed/job/exchange-json.js';
import { abandonOnError } from '../../distributed/job/failure.js';
import type { Group } from '../../distributed/job/group.js';
import { byGpuBetweenHosts } from '../../distributed/sharding/offload.js';
import { native } from '../../native/index.js';
import type { Parameter, Region } from '../../nn/parameter.js';
import { scope, type Tensor } from '../../tensor/index.js';
import { to } from '../../tensor/ops/general.js';
import type { Range } from '../slot-layout.js';
import { zeros } from '../state.js';
import type { Job } from './pieces.js';

export const LABEL = 'optimizer step: parts of parameters';

/** In a plan the other ranks do not exist. Even shards stand in for theirs. */
const evenRegions = ({ size, shard }: Parameter, ranks: number): Region[] =>
  Array.from({ length: ranks }, (_, rank) => {
    const start = Math.min(rank * shard.size, size);
    return { start, length: Math.min(shard.size, size - start), counted: true };
  });

/** For each job, every rank's region of its parameter. All ranks call this. */
export function regionsOf(ranks: Group | undefined, jobs: readonly Job[]): Region[][] {
  const own = jobs.map(({ parameter }) => parameter.region);
  if (!ranks) return own.map((region) => [{ ...region, counted: true }]);
  if (ranks.isMeta) return jobs.map(({ parameter }) => evenRegions(parameter, ranks.size));
  const byRank = exchangeJson(ranks, LABEL, own);
  return jobs.map((_, index) => byRank.flatMap((regions) => regions[index] ?? []));
}

/** A range of f32 values that goes from one rank to another, or stays where it is. */
export interface Transfer extends Range {
  readonly job: Job;
  readonly from: number;
  readonly to: number;
}

export const copyInto = (target: Tensor, values: Tensor): void =>
  native.copyInto(target.handle, to(values, target.device).handle);

/** Lays transfers end to end, in the order of their peers. */
function packed<T extends Transfer>(transfers: readonly T[], peer: 'from' | 'to', ranks: number) {
  const counts = Array<number>(ranks).fill(0);
  let size = 0;
  const places = transfers
    .toSorted((a, b) => a[peer] - b[peer])
    .map((one) => {
      counts[one[peer]] = (counts[one[peer]] ?? 0) + one.length;
      size += one.length;
      return { one, at: size - one.length };
    });
  return { counts, size, places };
}

/**
 * Makes all `transfers` in one collective. Each rank gives the same list; it `fill`s those that leave it, and `take`s
 * those that reach it. If either throws, or memory is short, this throws on all ranks.
 */
export function transfer<T extends Transfer>(
  ranks: Group | undefined,
  transfers: readonly T[],
  fill: (transfer: T, target: Tensor) => void,
  take: (transfer: T, values: Tensor) => void,
): void {
  const parameter = transfers[0]?.job.parameter;
  if (!parameter) return;
  const { device } = parameter.shard;
  const [rank, size] = [ranks?.rank ?? 0, ranks?.size ?? 1];
  const leaving = transfers.filter(({ from }) => from === rank);
  const arriving = transfers.filter(({ to }) => to === rank);
  const [outbox, inbox] = [packed(leaving, 'to', size), packed(arriving, 'from', size)];
  const over = transfers.some(({ from, to }) => from !== to) ? ranks : undefined;
  scope(() => {
    const sent = allOrNone(ranks, LABEL, () => {
      const values = zeros([outbox.size], 'f32', device);
      for (const { one, at } of outbox.places) scope(() => fill(one, values.view(at, [one.length])));
      // A rank that has no room for what it will get must say so now: the collective could only abort the job.
      if (over) zeros([inbox.size], 'f32', device).dispose();
      return values;
    });
    const exchange = (group: Group): Tensor =>
      byGpuBetweenHosts(parameter, group, sent, (all) => group.allToAll(all, outbox.counts, inbox.counts, LABEL));
    const received = over ? abandonOnError(over, () => exchange(over)) : sent;
    if (over) sent.dispose();
    allOrNone(ranks, LABEL, () => {
      for (const { one, at } of inbox.places) scope(() => take(one, received.view(at, [one.length])));
    });
  });
}
