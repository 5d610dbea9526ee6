// Finds where a run goes on, and checks that it is the same run.

import { existsSync } from 'node:fs';
import { join } from 'node:path';
import type { KeepWhole } from '../../distributed/sharding/keep-whole.js';
import { offloadOfParameters } from '../../distributed/sharding/offload.js';
import type { ShardedDecoder } from '../../models/sharded/sharded-decoder.js';
import { option, ShardlineError } from '../../native/index.js';
import type { Accumulator } from '../../optim/accumulator.js';
import type { Optimizer } from '../../optim/index.js';
import { TRAIN_SCHEMA } from '../../options/commands.js';
import { namesWhere } from '../../options/declaration.js';
import type { TrainSettings } from '../../options/options.js';
import { badOption } from '../../options/parse-options.js';
import { restore } from '../../records/restore.js';
import type { Reporter } from '../../reporters/events.js';
import { counted } from '../../reporters/figures.js';
import { processorOf } from '../../tensor/device.js';
import { type CheckpointState, checkpointState, type Identity, type Kernels } from '../checkpoints/checkpoint-state.js';
import { makeOptimizer } from '../optimization.js';
import { optionsOfRun } from '../outcome.js';
import type { RunFolder } from '../run-folder.js';
import { resultName } from '../trained-model.js';
import { changedHashes, shown } from './identity.js';
import { stateIfReadable } from './stored-options.js';

/** The run that the user has asked for now. */
export interface WantedRun {
  readonly settings: TrainSettings;
  readonly folder: RunFolder;
  readonly report: Reporter;
  /** Every way in which it would not continue the run that had `stored`. */
  differencesFrom(stored: Identity): string[];
  /** The run's length, if it goes on from `state`. */
  stepsFrom(state?: Pick<CheckpointState, 'step' | 'position'>): number;
}

/** The run, with its kernels and what it keeps whole if it goes on from `state`. */
type Resuming = WantedRun & {
  readonly identity: Identity;
  readonly kernels: Kernels;
  keepWhole(state: CheckpointState): KeepWhole;
};

export interface Resumed {
  readonly path: string;
  readonly state: CheckpointState;
  readonly optimizer: Optimizer;
  readonly window: Accumulator | undefined;
  /** Of the samples that the state describes. */
  readonly sampleWords: Int32Array;
}

/** Refuses differences unless they are meant. */
function checkMeant(changes: readonly string[], { allowChanges, out }: TrainSettings): void {
  if (changes.length === 0 || allowChanges) return;
  const fix = `Give the options and files that the run had, or add ${option('allowChanges')} if this is meant`;
  throw badOption(`cannot resume ${out}: ${changes.join('; ')}. ${fix}`);
}

function checkNotDone(steps: number, done: number, changes: readonly string[]): void {
  if (steps > done || (steps === done && changes.length === 0)) return;
  const problem = steps < done ? `for ${counted(steps, 'step')}` : 'with changes that no step is left for';
  throw badOption(`cannot resume ${problem}, since ${done} are done; raise ${option('steps')} or ${option('epochs')}`);
}

/** The run's length, if the folder holds this very run, finished. */
export function stepsIfFinished(wanted: WantedRun, checkpoints: readonly string[]): number | undefined {
  const { settings, folder } = wanted;
  const finished = folder.finishedRun();
  if (!finished) return undefined;
  const changes = wanted.differencesFrom(finished.identity);
  checkMeant(changes, settings);
  const hasResult = folder.onFirstRank('result', () => existsSync(join(folder.path, resultName(settings))));
  const steps = wanted.stepsFrom({ step: finished.steps, position: finished.position });
  checkNotDone(steps, finished.steps, changes);
  if (hasResult && steps === finished.steps) return steps;
  if (checkpoints.length > 0) return undefined;
  const fix = `start a new run with another ${option('out')}, from the ${resultName(settings)} that it made`;
  throw badOption(`the run in ${folder.path} is finished, and has no checkpoint to go on from; ${fix}`);
}

/** For the flags that a finished run did not have, and has no more use for. */
export function unusedFlagWarnings(settings: TrainSettings): string[] {
  const before = optionsOfRun(settings.out);
  return (
    [
      ['evalData', 'eval'],
      ['exportDtype', 'export'],
    ] as const
  )
    .filter(([name]) => settings[name] !== undefined && shown(settings[name]) !== shown(before?.[name]))
    .map(([name, command]) => `the new ${option(name)} does nothing on a finished run; use \`shardline ${command}\``);
}

function changesSince(state: CheckpointState, wanted: WantedRun): string[] {
  const changes = wanted.differencesFrom(state.identity);
  const steps = wanted.stepsFrom(state);
  const isShorter = steps < state.steps;
  const all = [
    ...changes,
    ...(isShorter ? [`the run had ${counted(state.steps, 'step')}, and would have ${steps}`] : []),
  ];
  checkMeant(all, wanted.settings);
  checkNotDone(steps, state.step, changes);
  return all;
}

/** Collective. Refuses at once what `resumeFrom` would refuse later. Gives the place of each checkpoint that can be read. */
export function checkResumable(
  checkpoints: readonly string[],
  wanted: WantedRun,
): Pick<CheckpointState, 'step' | 'position'>[] {
  return wanted.folder.onFirstRank('the checkpoints', () => {
    const states = checkpoints.flatMap((path) => stateIfReadable(path) ?? []);
    if (states[0]) changesSince(states[0], wanted);
    return states.map(({ step, position }) => ({ step, position }));
  });
}

/** A reward or a tool that stopped the run has to be mended, so a change in one is not refused. */
function callsWarning(
  { identity: { objective: before } }: CheckpointState,
  { objective }: Identity,
): string | undefined {
  const changed = changedHashes(before?.calls, objective?.calls).map((name) => option(name));
  return changed.length > 0 ? `the run goes on with other content in ${changed.join(' and ')}` : undefined;
}

/** The CPU's optimizer rounds in its own way. */
const steppedOnHost = (offload: unknown): string | undefined =>
  Array.isArray(offload) && offloadOfParameters(offload) ? 'optimizer' : undefined;

/** What will make a reproducible run's bits differ from those that it would have had. */
function driftWarning({ options, processor }: CheckpointState, settings: TrainSettings): string | undefined {
  if (options.reproducible !== true) return undefined;
  const before: Record<string, unknown> = { ...options, processor, offload: steppedOnHost(options.offload) };
  const now: Record<string, unknown> = {
    ...settings,
    processor: processorOf(settings.device),
    offload: steppedOnHost(settings.offload),
  };
  const causes = [...namesWhere(TRAIN_SCHEMA.shape, ({ changesBits }) => changesBits), 'processor', 'offload']
    .filter((name) => before[name] !== now[name])
    .map((name) => {
      const subject = name === 'processor' ? 'the processor' : option(name);
      return `${subject} was ${shown(before[name])}, and is ${shown(now[name])}`;
    });
  return causes.length > 0
    ? `this run was reproducible, but will round differently from here: ${causes.join('; ')}`
    : undefined;
}

/** Each kernel rounds in its own way. */
function kernelWarning({ kernels: before = {} }: CheckpointState, now: Kernels): string | undefined {
  const changes = Object.entries(now)
    .filter(([job, kernel]) => (before[job] ?? kernel) !== kernel)
    .map(([job, kernel]) => `${job} was ${before[job]}, and is ${kernel}`);
  if (changes.length === 0) return undefined;
  return `the kernels differ from the checkpoint's, so this run will round differently from here: ${changes.join('; ')}`;
}

async function restoreOne(path: string, model: ShardedDecoder, wanted: Resuming): Promise<Resumed> {
  const { settings, folder, report } = wanted;
  let changes: string[] = [];
  const { state, optimizer, window, tensors } = await restore(path, {
    group: folder.group,
    state: (stored) => {
      const typed = checkpointState(path, stored);
      changes = changesSince(typed, wanted);
      return typed;
    },
    model: (typed) => Object.assign(model, { keepsWhole: wanted.keepWhole(typed) }),
    optimizer: () => makeOptimizer(model.model, settings, folder.group),
    acceptChanged: settings.allowChanges ? ['optimizer', 'base'] : [],
  });
  for (const change of changes) report({ type: 'warning', message: `resuming although ${change}` });
  for (const message of [
    driftWarning(state, settings),
    kernelWarning(state, wanted.kernels),
    callsWarning(state, wanted.identity),
  ])
    if (message) report({ type: 'warning', message });
  using samples = tensors.samples;
  return { path, state, optimizer, window, sampleWords: (samples?.read() as Int32Array) ?? new Int32Array() };
}

/** Loads the newest checkpoint that is whole. */
export async function resumeFrom(
  checkpoints: readonly string[],
  model: ShardedDecoder,
  wanted: Resuming,
): Promise<Resumed> {
  const { folder, report } = wanted;
  const damage = new Map<string, string>();
  for (const path of checkpoints) {
    let resumed: Resumed;
    try {
      resumed = await restoreOne(path, model, wanted);
    } catch (error) {
      if (!(error instanceof ShardlineError && error.code === 'format')) throw error;
      damage.set(path, error.message);
      continue;
    }
    for (const [damaged, problem] of damage) {
      const aside = folder.onFirstRank('set aside', () => folder.checkpoints.setAside(damaged, 'damaged'));
      report({ type: 'warning', message: `passing over a damaged checkpoint, which is now ${aside}: ${problem}` });
    }
    return resumed;
  }
  const fix = `Restore one from a copy, or start over with another ${option('out')}`;
  const problems = [...damage.values()].join('; ');
  throw new ShardlineError('format', `no checkpoint in ${folder.checkpoints.path} is whole: ${problems}. ${fix}`);
}
