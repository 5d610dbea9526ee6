// Settles what a run that starts keeps whole.
import { exchangeJson } from '../../distributed/job/exchange-json.js';
import { withoutTimeout } from '../../distributed/job/world.js';
import { type KeepWhole, keepsGradients } from '../../distributed/sharding/keep-whole.js';
import type { PretrainedDecoder } from '../../models/pretrained.js';
import { native, option } from '../../native/index.js';
import type { TrainSettings } from '../../options/options.js';
import type { CheckpointState } from '../../run/checkpoints/checkpoint-state.js';
import type { RankTask } from '../../run/rank-task.js';
import { applyRows, rowsOf } from '../setup/data/token-rows.js';
import { modesThatFit, settledMode } from './keep-whole.js';
import { thisMachine } from './machine.js';
import { Planner } from './planner.js';
import type { Run } from './rehearsal.js';

/** With the same ranks, these decide whether a resume can have the bits of a run that never stopped. */
const LAYOUT = ['device', 'replicas', 'expertParallel', 'microBatchTokens'] as const;

/** Collective. The first rank plans for the GPU that has the least memory free. */
async function modesForJob(run: Run, decoder: PretrainedDecoder, task: RankTask<TrainSettings>): Promise<KeepWhole[]> {
  const { group, modelFolder } = task;
  const memory = Math.min(...exchangeJson(group, 'the free memory', native.freeGpuMemory()));
  const planModes = async (): Promise<KeepWhole[]> => {
    const planner = await Planner.open(run, modelFolder, { ...thisMachine(run.device, run.transport), memory });
    applyRows(planner.decoder, rowsOf(decoder));
    return await modesThatFit(planner, run);
  };
  // A model or a flag that cannot be planned for is left to the run to refuse.
  const own = group.rank === 0 ? await withoutTimeout(planModes).catch(() => null) : null;
  return exchangeJson(group, 'what fits whole', own)[0] ?? ['none'];
}

/**
 * Collective. Returns what gives the mode for a new run, or for one that goes on from a checkpoint. On its old layout,
 * that treats its gradients as before, since they would otherwise round differently.
 */
export async function keepWholeChoice(
  decoder: PretrainedDecoder,
  task: RankTask<TrainSettings>,
): Promise<(resumed?: CheckpointState) => KeepWhole> {
  const { settings, group, modelFolder, report } = task;
  const run = { ...settings, ranks: group.size, hosts: group.hostCount };
  const settled = settledMode(run, modelFolder);
  const modes = settled ? [settled] : await modesForJob(run, decoder, task);
  const [best = 'none'] = modes;
  return (resumed) => {
    const before = resumed?.keptWhole;
    if (before?.ranks !== group.size || LAYOUT.some((name) => resumed?.options[name] !== settings[name])) return best;
    if ((resumed?.options.contextParallel ?? 1) !== settings.contextParallel) return best;
    const alike = modes.find((mode) => keepsGradients(mode) === keepsGradients(before.mode));
    if (alike) return alike;
    const cause = settled ? `${option('keepWhole')} was ${before.mode}` : 'whole gradients no longer fit';
    report({
      type: 'warning',
      message: `this run will round differently from here: ${cause}, and it now keeps ${best}`,
    });
    return best;
  };
}
