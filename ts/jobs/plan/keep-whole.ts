// What a run has the memory to keep whole.
import { type KeepWhole, keepsGradients } from '../../distributed/sharding/keep-whole.js';
import { offloadOfParameters } from '../../distributed/sharding/offload.js';
import { isBuiltIn } from '../../objectives/load.js';
import { registeredTypeOf } from '../setup/imports.js';
import type { Planner } from './planner.js';
import type { Run } from './rehearsal.js';
import { shapeOf, worstSample } from './workload.js';

/** Those that send the least come first. */
const BY_TRAFFIC = ['both', 'weights', 'gradients'] as const;

/** Of a GPU's memory for tensors, a choice leaves the rest for the allocator's gaps and NCCL's own buffers. */
const AMPLE_SHARE = 0.85;
/** Free memory varies a little between starts, which must not change how a run that goes on rounds. */
const RESUMED_SHARE = 0.9;

/** The mode of a run that needs no plan for it. A plan knows the worst case only of a built-in objective on a built-in family. */
export function settledMode(run: Run, modelFolder: string): KeepWhole | undefined {
  if (run.ranks === (run.replicas === 'hosts' ? run.hosts : run.replicas)) return 'none';
  if (run.keepWhole !== 'auto') return run.keepWhole;
  if (offloadOfParameters(run.offload)) return 'none';
  const isKnown = isBuiltIn(run) && registeredTypeOf(modelFolder) === undefined;
  return run.device === 'cuda' && isKnown ? undefined : 'none';
}

/** The modes that are safe for any data, the best first. Those after `none` have room enough only for a resume. */
export async function modesThatFit(planner: Planner, run: Run): Promise<KeepWhole[]> {
  const shape = shapeOf(await planner.objectiveOf(run), planner.maxLengthOf(run), run.microBatchTokens);
  const sample = worstSample(run, run.ranks, shape);
  const mayDefer = sample.workload.accumulates && !run.reproducible;
  const [ample, tight]: [KeepWhole[], KeepWhole[]] = [[], []];
  for (const keepWhole of BY_TRAFFIC.filter((mode) => mayDefer || !keepsGradients(mode))) {
    const share = ample[0] === 'both' ? 0 : await planner.worstShare({ ...run, keepWhole }, sample);
    if (share <= RESUMED_SHARE) (share <= AMPLE_SHARE ? ample : tight).push(keepWhole);
  }
  return [...ample, 'none', ...tight];
}
