// Which rank holds which range of each parameter.
import { shareResults } from '../distributed/job/all-or-none.js';
import type { Group } from '../distributed/job/group.js';
import { replicaOf } from '../distributed/sharding/replicas.js';
import { native, ShardlineError } from '../native/index.js';
import type { Parameter } from '../nn/parameter.js';
import { ELEMENT_BYTES } from '../safetensors/header.js';
import type { Tensor } from '../tensor/index.js';
import { coverage, type Piece } from './format/manifest.js';

/** What a rank tells the others about its part of one parameter. */
export interface Holding {
  readonly start: number;
  readonly length: number;
  /** False where sharding keeps a copy of another rank's part. */
  readonly counted: boolean;
  readonly replica: number;
  readonly checksum?: number;
}

/** The checksum of the first `length` elements. A slot that is kept by blocks may have fewer. */
function checksumOf(tensor: Tensor, length: number): number {
  using values = tensor.view(0, [Math.min(length, tensor.size)]);
  return native.checksumOf(values.handle);
}

export function holdingOf(parameter: Parameter, withChecksum = false): Holding {
  const { start, length, counted } = parameter.region;
  const checksum = withChecksum ? checksumOf(parameter.shard, length) : undefined;
  return { start, length, counted, replica: replicaOf(parameter).index, checksum };
}

/** The ranges that are `wanted`, in order. Of ranks that hold the same one, the first is taken. */
export function distinctPieces<H extends Holding>(byRank: readonly H[], wanted: (holding: H) => boolean): Piece[] {
  return byRank
    .flatMap((holding, rank): Piece[] =>
      holding.length > 0 && wanted(holding) ? [[rank, holding.start, holding.length]] : [],
    )
    .sort(([, a], [, b]) => a - b)
    .filter(([, start, length], i, all) => start !== all[i - 1]?.[1] || length !== all[i - 1]?.[2]);
}

/** Each element once, in order. */
export function piecesOf(parameter: Parameter, byRank: readonly Holding[]): Piece[] {
  const pieces = distinctPieces(byRank, ({ counted }) => counted);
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

/** Values of which several ranks may hold the same range, while only one rank's will be used. */
export interface Copies {
  readonly what: string;
  readonly fix: string;
  /** This rank's range is at the start. */
  readonly values: Tensor | undefined;
  /** By rank. Those of length 0 are not compared. */
  readonly ranges: readonly Pick<Holding, 'start' | 'length'>[];
}

/** Sharding keeps its own copies equal. Nothing does so for a parameter that several ranks hold unsharded. */
export function unshardedCopies(
  { size }: Parameter,
  byRank: readonly Holding[],
  named: readonly (readonly [what: string, values: Tensor | undefined])[],
): Copies[] {
  const ranges = byRank.map(({ start, length, counted }) => ({ start, length: counted ? length : 0 }));
  if (ranges.reduce((total, { length }) => total + length, 0) === size) return [];
  const fix = 'each rank has a copy of its own, so make the parameter a part of the model that is sharded';
  return named.map(([what, values]) => ({ what, fix, values, ranges }));
}

/** For each rank, the first that holds the same range. */
export function firstHolders(ranges: Copies['ranges']): number[] {
  const firsts = new Map<string, number>();
  return ranges.map(({ start, length }, rank) => {
    const range = `${start} ${length}`;
    if (length > 0 && !firsts.has(range)) firsts.set(range, rank);
    return firsts.get(range) ?? rank;
  });
}

/** Refuses copies that differ. All ranks call this with the same list. Only values that do have copies are read. */
export function checkCopies(caller: string, group: Group | undefined, all: readonly Copies[]): void {
  const doubled = all.filter((copies) => firstHolders(copies.ranges).some((first, rank) => first !== rank));
  if (!group || doubled.length === 0) return;
  const checksums = shareResults(group, `${caller}: copies`, () =>
    doubled.map(({ values, ranges }) => (values ? checksumOf(values, ranges[group.rank]?.length ?? 0) : null)),
  );
  for (const [index, copies] of doubled.entries()) {
    for (const [rank, first] of firstHolders(copies.ranges).entries()) {
      if (checksums[rank]?.[index] === checksums[first]?.[index]) continue;
      const ranks = `rank ${group.ranks[first]} and rank ${group.ranks[rank]}`;
      throw new ShardlineError('collective', `${caller}: ${copies.what} differs between ${ranks}; ${copies.fix}`);
    }
  }
}
