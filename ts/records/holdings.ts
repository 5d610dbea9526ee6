// Which rank holds which range of each parameter.
import { native, ShardlineError } from '../native/index.js';
import type { Parameter } from '../nn/parameter.js';
import { coverage, type Piece } from './manifest.js';
import { ELEMENT_BYTES } from './safetensors-header.js';

/** What a rank tells the others about its part of one parameter. */
export interface Holding {
  readonly start: number;
  /** Zero on a replica. */
  readonly length: number;
  readonly checksum?: number;
}

export function holdingOf({ region, shard }: Parameter, withChecksum: boolean): Holding {
  const length = region.counted ? region.length : 0;
  using values = shard.view(0, [length]);
  return { start: region.start, length, checksum: withChecksum ? native.checksumOf(values.handle) : undefined };
}

/** Each element once, in order. Of ranks that hold the same range, the first is taken. */
export function piecesOf(parameter: Parameter, byRank: readonly Holding[]): Piece[] {
  const pieces = byRank
    .map(({ start, length }, rank): Piece => [rank, start, length])
    .filter(([, , length]) => length > 0)
    .sort(([, a], [, b]) => a - b)
    .filter(([, start, length], i, all) => start !== all[i - 1]?.[1] || length !== all[i - 1]?.[2]);
  if (coverage(pieces, parameter.size) === parameter.size) return pieces;
  const fix = 'pass the group of all ranks that hold the model, and call this on each';
  throw new ShardlineError('argument', `${parameter} is sharded, and these ranks do not hold all of it; ${fix}`);
}

/** The checksum of a parameter's logical bytes, which no layout changes. */
export function fingerprintOf(parameter: Parameter, byRank: readonly Holding[]): number {
  const pieces = piecesOf(parameter, byRank);
  return native.joinChecksums(
    pieces.map(([rank]) => byRank[rank]?.checksum ?? 0),
    pieces.map(([, , length]) => length * ELEMENT_BYTES[parameter.dtype]),
  );
}
