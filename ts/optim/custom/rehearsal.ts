/*
 * Note: a program's algorithm runs twice
 * It may fail on any piece, and what was written cannot be taken back without a second copy. So it is first rehearsed on
 * every piece, with the very values of the step, and the results are dropped. Only when that has worked on all ranks is
 * anything written.
 */
import { allOrNone } from '../../distributed/job/all-or-none.js';
import type { Group } from '../../distributed/job/group.js';
import { native } from '../../native/index.js';
import { scope } from '../../tensor/index.js';
import type { Algorithm } from '../algorithms.js';
import { zeros } from '../state.js';
import { blockPass, firstSlots } from './blocks.js';
import { checkIndependence } from './independence.js';
import { keptMatrixPass, matrixPass } from './matrices.js';
import { DROP, type Job, type Pass, updateElements } from './pieces.js';
import { LABEL } from './transfers.js';

function elementPass(ranks: Group | undefined, jobs: readonly Job[]): Pass {
  return (write) =>
    allOrNone(ranks, LABEL, () => {
      for (const job of jobs) updateElements(job, job.parameter.region, write);
    });
}

function passFor({ blocks, matrices }: Algorithm): typeof elementPass {
  if (matrices) return matrices.keepTransformed ? keptMatrixPass : matrixPass;
  return blocks ? blockPass : elementPass;
}

/** Takes as much memory as the state that the step is about to make. */
function reserveState({ group, parameter, state }: Job): void {
  const { size, dtype, device } = parameter.shard;
  const master = Number(group.masterWeights && dtype !== 'f32');
  const missing = state?.step ? 0 : (group.algorithm.blocks ? 0 : group.algorithm.slots.length) + master;
  const { blocks, update } = group.algorithm;
  if (blocks && !update && !state) firstSlots(parameter, blocks);
  for (let count = 0; count < missing; count++) zeros([size], 'f32', device);
}

/**
 * Computes all that the `jobs` will, with no more memory to spare than they will have; `all` includes built-in ones.
 * Returns what does so again and writes, which works until the open scope ends. Both fail on all ranks or on none.
 */
export function rehearse(ranks: Group | undefined, jobs: readonly Job[], all: readonly Job[]): () => void {
  const kindOf = ({ group }: Job): typeof elementPass => passFor(group.algorithm);
  const passes = [...new Set(jobs.map(kindOf))].map((kind) =>
    kind(
      ranks,
      jobs.filter((job) => kindOf(job) === kind),
    ),
  );
  scope(() => {
    allOrNone(ranks, LABEL, () => all.forEach(reserveState));
    for (const pass of passes) pass(DROP);
  });
  allOrNone(ranks, LABEL, () => {
    for (const { group, parameter, step } of jobs) checkIndependence(group.algorithm, parameter.shard.device, step);
  });
  return () => {
    for (const pass of passes) pass((target, values) => native.copyInto(target.handle, values.handle));
  };
}
