import type { z } from 'zod';
import { splitExamples } from '../../data/split.js';
import { addInOrder } from '../../distributed/loss/counts.js';
import type { KeepWhole } from '../../distributed/sharding/keep-whole.js';
import { resolveModel } from '../../models/resolve.js';
import { asFlags, option } from '../../native/index.js';
import { loadObjective } from '../../objectives/load.js';
import { PLAN_SCHEMA } from '../../options/commands.js';
import { trainSettings } from '../../options/options.js';
import { badOption, parseOptions } from '../../options/parse-options.js';
import { choosePlacement, defaultPrecision } from '../../options/placement.js';
import type { TrainOptions } from '../../options/published.js';
import { fetching, type Reporter } from '../../reporters/events.js';
import { withTemplate } from '../../run/chat-settings.js';
import { withBase } from '../setup/adapter-as-model.js';
import { readExamples } from '../setup/data/examples.js';
import { planRows } from '../setup/data/token-rows.js';
import { importModules } from '../setup/imports.js';
import { checkRanks } from '../setup/mesh.js';
import { modesThatFit, settledMode } from './keep-whole.js';
import { type Machine, thisMachine } from './machine.js';
import { type Estimate, Planner } from './planner.js';
import type { Run } from './rehearsal.js';
import { type Remedy, remediesFor } from './remedies.js';

/** The flags of `shardline plan`, in camel case. */
export type PlanOptions = z.input<typeof PLAN_SCHEMA>;

/** Sizes are in bytes, and for the rank with the most. */
export interface Plan extends Estimate, Pick<Run, 'device' | 'precision' | 'ranks' | 'hosts'> {
  /** How many ranks divide each of the workload's microbatches. */
  readonly contextParallel: number;
  readonly parameters: number;
  readonly trained: number;
  /** What each rank would keep whole between microbatches. The other figures are for that. */
  readonly keptWhole: KeepWhole;
  /** The length that every example is taken to have. Null if the data's own lengths were used. */
  readonly assumedLength: number | null;
  /** The memory of a host or, for CUDA, of a GPU. This and `fits` are null if there is no such GPU here. */
  readonly available: number | null;
  /** The memory of a host that is offloaded to. Null if it is taken to have enough. */
  readonly hostAvailable: number | null;
  readonly fits: boolean | null;
  readonly remedies: readonly Remedy[];
  /** What a save adds, on the device and on the host. */
  readonly checkpoint: 0;
  readonly snapshot: 0;
}

const inBytes = (gib: number): number => Math.round(gib * 2 ** 30);

/** Checks the options as `train` does, except that the machine need not have what they ask for. */
function runOf(options: PlanOptions): { run: Run; memory?: number; hostMemory?: number } {
  const { hosts, memory, hostMemory, ranks = hosts, transport, ...settings } = parseOptions(PLAN_SCHEMA, options);
  const asked = settings.device === 'auto' && transport === 'nccl' ? 'cuda' : settings.device;
  const device = asked === 'auto' ? choosePlacement({ device: asked }).device : asked;
  if (device === 'cpu' && transport === 'nccl')
    throw badOption(`${option('transport')} nccl needs ${option('device')} cuda`);
  if (device === 'cpu' && hostMemory)
    throw badOption(`${option('hostMemory')} is for ${option('device')} cuda; on the CPU, give ${option('memory')}`);
  if (ranks % hosts !== 0)
    throw badOption(`${option('hosts')} ${hosts} must divide the number of ranks, which is ${ranks}`);
  const { hosts: _, memory: __, hostMemory: ___, ...given } = options;
  const precision = settings.precision ?? defaultPrecision(device);
  const anywhere = { data: settings.data ?? '-', out: '-', device: 'cpu', transport: 'auto', ranks: 1, precision };
  const checked = trainSettings({ ...given, ...anywhere } as TrainOptions, () => undefined);
  const replicas = checked.replicas === 'hosts' ? hosts : checked.replicas;
  checkRanks({ ...checked, ranks, replicas }, ranks);
  return {
    run: { ...checked, device, transport: transport === 'auto' ? 'shm' : transport, ranks, hosts },
    memory,
    hostMemory,
  };
}

/** Does what `shardline plan` does. */
export async function plan(options: PlanOptions, { onEvent = () => {} }: { onEvent?: Reporter } = {}): Promise<Plan> {
  const { run, memory, hostMemory } = runOf(withBase(options));
  const { device, precision, ranks, hosts } = run;
  const machine: Machine = {
    ...(memory === undefined ? thisMachine(device, run.transport) : { memory: inBytes(memory) }),
    ...(hostMemory && { hostMemory: inBytes(hostMemory) }),
  };
  await importModules(run);
  const folder = await resolveModel(run.model, { ...fetching(onEvent), revision: run.revision, weights: false });
  const planner = await Planner.open(run, folder, machine);
  const [{ decoder }, maxLength] = [planner, planner.maxLengthOf(run)];
  const reading = options.data && (await withTemplate(run, decoder.folder, { report: onEvent }));
  using examples = reading ? await readExamples(reading, decoder, onEvent) : undefined;
  const { evalData, evalSplit, seed } = run;
  using heldOut = reading && evalData ? await readExamples(reading, decoder, () => {}, 'evalData') : undefined;
  if (examples) {
    const splits = evalSplit !== undefined && examples.length > 1;
    planner.data = {
      ...(splits ? splitExamples(examples, evalSplit, seed) : { training: examples, heldOut }),
      maxLength,
    };
    await planRows(decoder, planner.data.training, run);
  }
  const { name } = await loadObjective(run);
  if ((await planner.objectiveOf(run)).name !== name)
    onEvent({ type: 'note', message: `planning for supervised tuning on as many tokens; "${name}" may need more` });
  const keptWhole = settledMode(run, folder) ?? (await modesThatFit(planner, run))[0] ?? 'none';
  const estimate = await planner.estimate({ ...run, keepWhole: keptWhole });
  const available = machine.memory ?? null;
  const hostAvailable = machine.hostMemory ?? null;
  const fits =
    available === null ? null : estimate.needed <= available && estimate.hostNeeded <= (hostAvailable ?? Infinity);
  const remedies = fits === false ? await remediesFor(planner, run) : [];
  return {
    ...{ device, precision, ranks, hosts },
    contextParallel: run.contextParallel,
    parameters: addInOrder([...decoder.names.parts.keys()].map(({ size }) => size)),
    trained: addInOrder(decoder.parameters().map(({ trainable, size }) => (trainable ? size : 0))),
    keptWhole,
    assumedLength: examples ? null : maxLength,
    ...estimate,
    ...{ checkpoint: 0, snapshot: 0 },
    available,
    hostAvailable,
    fits,
    remedies: remedies.map((remedy) => ({ ...remedy, flags: asFlags(remedy.flags) })),
  };
}
