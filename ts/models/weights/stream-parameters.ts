// Brings sharded parameters to one rank piece by piece, so that it can write them without ever holding them.

import { allOrNone, shareResults } from '../../distributed/job/all-or-none.js';
import { abandonOnError } from '../../distributed/job/failure.js';
import type { Group } from '../../distributed/job/group.js';
import { byGpuBetweenHosts } from '../../distributed/sharding/offload.js';
import { ShardlineError } from '../../native/index.js';
import type { Parameter } from '../../nn/parameter.js';
import { masterOf } from '../../optim/write.js';
import { scope, type Tensor } from '../../tensor/index.js';
import { cast } from '../../tensor/ops/general.js';

export const PIECE_ELEMENTS = 2 ** 21;

/** The flat elements from `start` on of a parameter. They lie at `offset` in the shard of the rank `owner`. */
interface Piece {
  readonly owner: number;
  readonly start: number;
  readonly offset: number;
  readonly length: number;
}

type Range = readonly [start: number, length: number];

/** Cuts a parameter into pieces in logical order. Of several replicas, the first rank's is taken. */
function piecesOf(parameter: Parameter, held: readonly (Range | undefined)[]): Piece[] {
  const pieces: Piece[] = [];
  for (let start = 0; start < parameter.size; ) {
    const owner = held.findIndex((range) => range && range[0] <= start && start < range[0] + range[1]);
    const range = held[owner];
    if (!range) {
      const fix = 'pass the group of all ranks that hold the model, and call this on each';
      throw new ShardlineError('argument', `${parameter} is sharded, and part of it is on other ranks; ${fix}`);
    }
    const offset = start - range[0];
    const length = Math.min(range[1] - offset, PIECE_ELEMENTS);
    pieces.push({ owner, start, offset, length });
    start += length;
  }
  return pieces;
}

/** This rank's shard as exactly as it is known: the f32 master, if an optimizer keeps one. */
export const unrounded = (parameter: Parameter): Tensor => masterOf(parameter) ?? parameter.shard;

function bringToFirstRank(parameter: Parameter, { owner, start, offset, length }: Piece, group?: Group): Tensor {
  const { initializer, dtype, path } = parameter;
  if (!group && !parameter.placed) return initializer({ start, length, dtype, path, device: 'cpu', seed: 0 });
  const shard = unrounded(parameter);
  const own = (group?.rank ?? 0) === owner ? shard.view(offset, [length]) : shard.view(0, [0]);
  if (!group || owner === 0) return own;
  const send = group.ranks.map((_, rank) => (rank === 0 ? own.size : 0));
  const receive = group.ranks.map((_, rank) => (rank === owner && group.rank === 0 ? length : 0));
  // The type that travels must not depend on which ranks hold a master.
  const stream = (values: Tensor): Tensor => group.allToAll(values, send, receive, `stream ${path}`);
  return abandonOnError(group, () => byGpuBetweenHosts(parameter, group, cast(own, 'f32'), stream));
}

/**
 * Calls `take` on the group's first rank with each parameter's unrounded elements, in order and a few megabytes at a
 * time. Every rank calls this, and if `take` throws, every rank throws. Without a group, each parameter is
 * whole, or has no values yet and streams from its initializer.
 */
export function streamParameters(
  parameters: readonly Parameter[],
  group: Group | undefined,
  take: (parameter: Parameter, start: number, values: Tensor) => void,
): void {
  const ranges = shareResults(group, 'stream: regions', () =>
    parameters.map((one): Range => (group || one.placed ? [one.region.start, one.region.length] : [0, one.size])),
  );
  const plan = parameters.flatMap((parameter, index) =>
    piecesOf(
      parameter,
      ranges.map((ofRank) => ofRank[index]),
    ).map((piece) => ({ parameter, piece })),
  );
  for (const { parameter, piece } of plan) {
    scope(() => {
      const values = bringToFirstRank(parameter, piece, group);
      allOrNone(group, 'stream: piece', () => {
        if (!group || group.rank === 0) take(parameter, piece.start, values);
      });
    });
  }
}
