// What a run is told if it does not fit: before it starts, and when it runs out of memory.
import { totalmem } from 'node:os';
import { isLaunched, joinedWorld } from '../../distributed/job/world.js';
import { messageOf, reword, ShardlineError } from '../../native/index.js';
import type { TrainSettings } from '../../options/options.js';
import { counted, formatBytes } from '../../reporters/figures.js';
import { memoryUse } from '../../tensor/index.js';
import { registeredTypeOf } from '../setup/imports.js';
import { type Machine, PROCESS_BYTES, ranksSharing, thisMachine } from './machine.js';
import { Planner } from './planner.js';
import type { Run } from './rehearsal.js';
import { describeRemedy, remediesFor } from './remedies.js';

const runOf = (settings: TrainSettings, ranks: number): Run => ({
  ...settings,
  ranks,
  hosts: isLaunched() ? joinedWorld().hostCount : 1,
});

/** Undefined if the run fits, or cannot be planned for. */
async function plannerOfMisfit(run: Run, modelFolder: string, machine: Machine): Promise<Planner | undefined> {
  // A program's own layers might keep a tensor of the rehearsal for the real run, or wait for a value that is not zero.
  if (registeredTypeOf(modelFolder) !== undefined) return undefined;
  const planner = await Planner.open(run, modelFolder, machine);
  return machine.memory === undefined || (await planner.neededIfFitting(run)) ? undefined : planner;
}

async function fixesFor(planner: Planner, run: Run): Promise<string | undefined> {
  const fixes = (await remediesFor(planner, run)).map(describeRemedy);
  return fixes.length > 0 ? `It would fit ${fixes.join(', or ')}` : undefined;
}

async function shortage(run: Run, modelFolder: string): Promise<string | undefined> {
  const planner = await plannerOfMisfit(run, modelFolder, thisMachine(run.device, run.transport));
  if (!planner) return undefined;
  const [{ memory = 0, hostMemory = Infinity }, estimate] = [planner.machine, await planner.estimate(run)];
  const [ranks, needed, place, available] =
    estimate.hostNeeded > hostMemory
      ? [Math.ceil(run.ranks / run.hosts), estimate.hostNeeded, 'this host', hostMemory]
      : [estimate.sharing, estimate.needed, run.device === 'cpu' ? 'this host' : 'a GPU', memory];
  const examples = `examples of ${counted(planner.maxLengthOf(run), 'token')}`;
  const need = `${counted(ranks, 'rank')} would need ${formatBytes(needed)} on ${place}, which has ${formatBytes(available)}`;
  const fix = (await fixesFor(planner, run)) ?? 'It needs a machine with more';
  return `this run may not fit in memory: with ${examples}, ${need}. ${fix}; \`shardline plan\` shows the details`;
}

/** Says so if a run would not fit. A model or a flag that cannot be planned for is left to the run to refuse. */
export const planWarning = (settings: TrainSettings, modelFolder: string, ranks: number): Promise<string | undefined> =>
  shortage(runOf(settings, ranks), modelFolder).catch(() => undefined);

/** A limit that a program has set is for one rank's tensors alone. */
function limitedMachine({ device, transport, ranks, hosts }: Run): Machine {
  const machine = thisMachine(device, transport);
  const whole = device === 'cpu' ? Math.min(totalmem(), process.constrainedMemory() || Infinity) : machine.memory;
  const sharing = ranksSharing(device, machine, Math.ceil(ranks / hosts));
  return { ...machine, memory: whole && Math.min(whole, sharing * (memoryUse(device).limit + PROCESS_BYTES[device])) };
}

/** What the allocators advise, since they know nothing of the run. */
const GENERAL_ADVICE = /; (lower|use smaller) .*?(?= \(on rank|$)/;

/** Has an out-of-memory error name the flags with which the run would fit, if its plan explains the error. */
export async function adviseOn(
  error: unknown,
  settings: TrainSettings,
  modelFolder: string,
  ranks: number,
): Promise<void> {
  if (!(error instanceof ShardlineError) || error.code !== 'out-of-memory') return;
  const find = async (run: Run): Promise<string | undefined> => {
    const planner = await plannerOfMisfit(run, modelFolder, limitedMachine(run));
    return planner && (await fixesFor(planner, run));
  };
  const fix = await find(runOf(settings, ranks)).catch(() => undefined);
  if (fix) reword(error, `${messageOf(error).replace(GENERAL_ADVICE, '')}. ${fix}`);
}
