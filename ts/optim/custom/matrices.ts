/*
 * Note: whole matrices go round by round
 * Each matrix belongs to one of the ranks that hold a part of it, and in a round no rank has more than one. The parts
 * go to that rank, which transforms the whole and sends them back; a matrix that one rank holds, as an expert's often
 * is, does not travel. The rounds follow from the vote and the regions, which all ranks know, so a rank that has only
 * padding or no gradient joins the same collectives as the others.
 */
import { allOrNone } from '../../distributed/job/all-or-none.js';
import type { Group } from '../../distributed/job/group.js';
import { ShardlineError } from '../../native/index.js';
import type { Region } from '../../nn/parameter.js';
import { scope, type Tensor } from '../../tensor/index.js';
import { to } from '../../tensor/ops/general.js';
import { sameShape, sizeOf } from '../../tensor/tensor.js';
import { overlap, type Range } from '../slot-layout.js';
import { zeros } from '../state.js';
import {
  checkResult,
  DROP,
  inAlgorithm,
  inputOf,
  type Job,
  type Pass,
  pieceSizeOf,
  piecesOf,
  updateElements,
  viewOf,
} from './pieces.js';
import { copyInto, LABEL, regionsOf, type Transfer, transfer } from './transfers.js';

/** A rank's elements of a matrix. */
interface Part extends Range {
  readonly rank: number;
  readonly counted: boolean;
  /** How many earlier ranks hold the same elements. */
  readonly copy: number;
}

interface Matrix extends Range {
  readonly job: Job;
  readonly parts: readonly Part[];
}

/** By the rank that transforms it. */
type Round = ReadonlyMap<number, Matrix>;

/** Takes this rank's part of a transformed matrix. */
type Use = (job: Job, range: Range, values: Tensor) => void;

const matrixShape = ({ parameter }: Job): number[] => parameter.shape.slice(-2);

function matricesOf(job: Job, regions: readonly Region[]): Matrix[] {
  return [...piecesOf({ start: 0, length: job.parameter.size }, sizeOf(matrixShape(job)))].map((matrix) => {
    const copies = new Map<number, number>();
    const parts = regions.flatMap((region, rank) => {
      const { start, length } = overlap(region, matrix);
      if (length === 0) return [];
      const copy = copies.get(start) ?? 0;
      copies.set(start, copy + 1);
      return { start, length, rank, counted: region.counted, copy };
    });
    return { ...matrix, job, parts };
  });
}

/** The largest come first, so that the ranks of a round have about the same work. */
function roundsOf(ranks: Group | undefined, jobs: readonly Job[]): Round[] {
  const regions = regionsOf(ranks, jobs);
  const matrices = jobs.flatMap((job, index) => matricesOf(job, regions[index] ?? []));
  const [rounds, taken] = [[] as Map<number, Matrix>[], new Map<number, number>()];
  const takenBy = (rank: number): number => taken.get(rank) ?? 0;
  for (const matrix of matrices.sort((a, b) => b.length - a.length)) {
    const holders = matrix.parts.filter(({ counted }) => counted).map(({ rank }) => rank);
    const owner = holders.reduce((best, rank) => (takenBy(rank) < takenBy(best) ? rank : best));
    const round = takenBy(owner);
    rounds[round] = (rounds[round] ?? new Map()).set(owner, matrix);
    taken.set(owner, round + 1);
  }
  return rounds;
}

function prepare({ job, ...part }: Transfer, target: Tensor): void {
  for (const piece of piecesOf(part, pieceSizeOf(job))) {
    inAlgorithm(job, () => {
      const current = inputOf(job, piece);
      const prepared = job.group.algorithm.matrices?.prepare(current);
      copyInto(viewOf(target, part, piece), checkResult('prepare', prepared, current.weight));
    });
  }
}

function transform(job: Job, whole: Tensor): Tensor {
  return inAlgorithm(job, () => {
    const matrix = whole.view(0, matrixShape(job));
    const result = checkResult('transform', job.group.algorithm.matrices?.transform(matrix, job.parameter), matrix);
    if (sameShape(result.shape, matrix.shape)) return result.detach();
    throw new ShardlineError('shape', `it returned ${result} for transform, which must be ${matrix}`);
  });
}

function runRound(ranks: Group | undefined, round: Round, use: Use): void {
  const parts = [...round].flatMap(([owner, { job, parts }]) => parts.map((part) => ({ ...part, job, owner })));
  const mine = round.get(ranks?.rank ?? 0);
  let whole: Tensor | undefined;
  const partOf = (range: Range): Tensor => viewOf(whole as Tensor, mine as Matrix, range);
  allOrNone(ranks, LABEL, () => {
    whole = mine && zeros([mine.length], 'f32', mine.job.parameter.shard.device);
  });

  const gathered = parts.filter(({ counted }) => counted).map((part) => ({ ...part, from: part.rank, to: part.owner }));
  transfer(ranks, gathered, prepare, (part, values) => copyInto(partOf(part), values));
  allOrNone(ranks, LABEL, () => {
    using given = whole;
    whole = mine && given && transform(mine.job, given);
  });

  // Replicas are served one after another, or the owner would hold the matrix once for each.
  for (const copy of new Set(parts.map((part) => part.copy))) {
    transfer(
      ranks,
      parts.filter((part) => part.copy === copy).map((part) => ({ ...part, from: part.owner, to: part.rank })),
      (part, target) => copyInto(target, partOf(part)),
      ({ job, ...part }, values) => use(job, part, to(values, job.parameter.shard.device)),
    );
  }
}

function runRounds(ranks: Group | undefined, rounds: readonly Round[], use: Use): void {
  for (const round of rounds) scope(() => runRound(ranks, round, use));
}

/** Leaves out each round that would need the same memory as another, and can fail in no other way. */
function worthRehearsing(rounds: readonly Round[]): Round[] {
  const outline = ([owner, { job, parts }]: [number, Matrix]): unknown => [
    [owner, matrixShape(job), job.parameter.dtype, job.group.masterWeights, job.group.clip?.by],
    parts.map(({ rank, length }) => [rank, length]),
  ];
  const keyOf = (round: Round): Round | string =>
    [...round.values()].every(({ job }) => job.group.algorithm.matrices?.failsByShape)
      ? JSON.stringify([...round].map(outline))
      : round;
  return [...new Map(rounds.map((round) => [keyOf(round), round])).values()];
}

/** Transforms the matrices anew each time. A round reads only its own, so it does not see what earlier ones wrote. */
export function matrixPass(ranks: Group | undefined, jobs: readonly Job[]): Pass {
  const rounds = roundsOf(ranks, jobs);
  return (write) =>
    runRounds(ranks, write === DROP ? worthRehearsing(rounds) : rounds, (job, range, values) =>
      updateElements(job, range, write, values),
    );
}

/** Transforms the matrices now, and keeps this rank's parts of the results. */
export function keptMatrixPass(ranks: Group | undefined, jobs: readonly Job[]): Pass {
  const room = ({ parameter: { region, shard } }: Job): Tensor => zeros([region.length], 'f32', shard.device);
  const kept = allOrNone(ranks, LABEL, () => new Map(jobs.map((job) => [job, room(job)])));
  runRounds(ranks, roundsOf(ranks, jobs), (job, range, values) =>
    copyInto(viewOf(kept.get(job) as Tensor, job.parameter.region, range), values),
  );
  return (write) =>
    allOrNone(ranks, LABEL, () => {
      for (const [job, values] of kept) updateElements(job, job.parameter.region, write, values);
    });
}
