/*
 * Note: pending gradients are stored as the terms that they are
 * Each replica has a sum of its own, and so has each rank that keeps its gradients whole. Adding them for a record would
 * round otherwise than the window's end does. So the same ranks get their own terms back, and any others add them up.
 */
import { shareResults } from '../distributed/job/all-or-none.js';
import type { Group } from '../distributed/job/group.js';
import { bundleOf } from '../distributed/sharding/bundles.js';
import { keepsGradients } from '../distributed/sharding/keep-whole.js';
import { replicaOf } from '../distributed/sharding/replicas.js';
import { ShardedModel } from '../distributed/sharding/sharding.js';
import { native } from '../native/index.js';
import type { Parameter } from '../nn/parameter.js';
import type { Gradients, Tensor } from '../tensor/index.js';
import { sizeOf } from '../tensor/tensor.js';
import type { Pair } from './compare.js';
import type { HasParameters } from './contents.js';
import type { ParameterBuffers, StoredBuffer } from './format/buffers.js';
import type { Piece, StoredParameter } from './format/manifest.js';
import type { StoredRecord } from './format/stored-record.js';
import { distinctPieces, type Holding } from './holdings.js';

type Range = [start: number, length: number];

/** What a rank tells the others about its terms of one parameter's gradient. */
export interface PendingTerms {
  readonly hasGradient: boolean;
  readonly unreduced?: Range;
}

/** The logical elements that this rank computes with. */
const wholeRangeOf = ({ placement, shape, localShape }: Parameter): Range => [
  (placement.rows?.first ?? 0) * sizeOf(shape.slice(1)),
  sizeOf(localShape),
];

export function pendingTermsOf(parameter: Parameter, pending: Gradients | undefined): PendingTerms {
  const hasWhole = (pending?.unreduced.peek(parameter.wholeLeaf)?.size ?? 0) > 0;
  return { hasGradient: pending?.has(parameter) ?? false, unreduced: hasWhole ? wholeRangeOf(parameter) : undefined };
}

export function describeGradient(
  byRank: readonly (Holding & PendingTerms)[],
  dtype: 'f32' | 'f64',
): StoredParameter['gradient'] {
  const replicas = 1 + Math.max(...byRank.map(({ replica }) => replica));
  const [pieces = [], ...others] = Array.from({ length: replicas }, (_, index) =>
    distinctPieces(byRank, ({ replica, hasGradient }) => hasGradient && replica === index),
  );
  const wholes = byRank.flatMap(({ unreduced }, rank): Piece[] => (unreduced ? [[rank, ...unreduced]] : []));
  const otherReplicas = others.some((sum) => sum.length > 0) ? others : undefined;
  const unreduced = wholes.length > 0 ? wholes : undefined;
  return pieces.length > 0 || otherReplicas || unreduced ? { dtype, pieces, otherReplicas, unreduced } : undefined;
}

/** Collective. Whether each rank can go on with the unreduced sums in the file of its number. */
export function canKeepUnreduced(
  { manifest }: StoredRecord,
  model: HasParameters,
  pairs: readonly Pair[],
  group: Group | undefined,
): boolean {
  if (!manifest.parameters.some(({ gradient }) => gradient?.unreduced)) return false;
  if (group?.size !== manifest.files.length) return false;
  // The ranks that will reduce a gradient together must all have a sum of their own range, or none may.
  const suits = ([parameter, { gradient }]: Pair): boolean => {
    const ranges = new Map(gradient?.unreduced?.map(([file, ...range]) => [group.ranks[file], String(range)]));
    if (!ranges.has(group.ranks[group.rank])) return true;
    const peers = bundleOf(parameter)?.shards.ranks ?? [];
    return peers.length > 1 && peers.every((rank) => ranges.get(rank) === String(wholeRangeOf(parameter)));
  };
  const votes = shareResults(
    group,
    'restore: unreduced gradients',
    () => model instanceof ShardedModel && keepsGradients(model.keepsWhole) && pairs.every(suits),
  );
  return votes.every(Boolean);
}

/** Deals the sums out to the replicas in turn. With as many replicas as there were, each gets its own back. */
function readSum(record: StoredRecord, sums: readonly StoredBuffer[], parameter: Parameter): Tensor | undefined {
  const { index, count } = replicaOf(parameter);
  const [first, ...more] = sums.filter((sum, at) => at % count === index && record.reaches(sum, parameter));
  if (!first) return undefined;
  const total = record.readShard(first, parameter);
  for (const sum of more) {
    using term = record.readShard(sum, parameter);
    native.addInto(total.handle, term.handle, { value: 1 });
  }
  return total;
}

/** This rank's shard of a pending gradient. With `ownFile`, the unreduced sums stay out of it, and that file's is `whole`. */
export function readPending(
  record: StoredRecord,
  { gradients, unreduced }: ParameterBuffers,
  parameter: Parameter,
  ownFile: number | undefined,
): { shard?: Tensor; whole?: Tensor } {
  const byRank = unreduced?.pieces.map((piece) => ({ ...unreduced, pieces: [piece] })) ?? [];
  if (ownFile === undefined) return { shard: readSum(record, [...gradients, ...byRank], parameter) };
  const own = byRank.find(({ pieces }) => pieces[0]?.[0] === ownFile);
  const [start, length] = wholeRangeOf(parameter);
  const whole = own && record.readRange(own, { start, length, device: parameter.device });
  return { shard: readSum(record, gradients, parameter), whole };
}
