// Runs a job in this process, or on ranks of its own whose events and errors come back here.

import { hostname } from 'node:os';
import { type LaunchOptions, launch } from '../distributed/job/launch.js';
import { isStatusOf, SAVE_SIGNALS, STOP_SIGNALS } from '../distributed/job/process-signals.js';
import { clusterSeat } from '../distributed/job/seat.js';
import { meetIn } from '../distributed/job/secret-folders.js';
import { Interrupted, type SignalHandling, SignalWatch } from '../distributed/job/signal-watch.js';
import { isLaunched, joinedWorld, oneCoreWarning, withoutTimeout } from '../distributed/job/world.js';
import { resolveModel } from '../models/resolve.js';
import type { Spelling } from '../native/index.js';
import { asFlags, messageOf, option, reword, ShardlineError } from '../native/index.js';
import { loadObjective } from '../objectives/load.js';
import { evalSettings, trainSettings } from '../options/options.js';
import { badOption, isUsersMistake } from '../options/parse-options.js';
import { unusedGpuWarning } from '../options/placement.js';
import type { EvalOptions, GenerateRowsOptions, TrainOptions } from '../options/published.js';
import {
  type EvalResult,
  fetching,
  type Reporter,
  type RewardResult,
  type RunEvent,
  spelledEvent,
} from '../reporters/events.js';
import { withTemplate } from '../run/chat-settings.js';
import type { TrainResult } from '../run/outcome.js';
import { optionsOfCheckpoint, precisionOfRun, rememberedOptions, storedOptions } from '../run/resume/stored-options.js';
import { checkUsable } from '../run/run-folder.js';
import { adviseOn } from './plan/warning.js';
import {
  type Job,
  type JobRequest,
  type JobResult,
  type Listener,
  type RankMessage,
  runOnThisRank,
} from './rank-job.js';
import { checkOut, type GenerateRowsResult, generateRowsSettings } from './sampling/generate-rows.js';
import { withBase } from './setup/adapter-as-model.js';
import { checkSameOptions } from './setup/agreement.js';
import { withCommits } from './setup/data/data-sources.js';
import { importModules, registeredTypeOf } from './setup/imports.js';
import { checkRanks } from './setup/mesh.js';
import { precisionFor } from './setup/precision.js';

/** `Trainer` describes these. Here, the defaults are the command line's. */
export interface JobOptions {
  onEvent?: Reporter;
  /** For the options that warnings and notes name. */
  spelling?: Spelling;
  signal?: AbortSignal;
  inProcess?: boolean;
  handleSignals?: SignalHandling;
  /** After events of these types, training waits until `handled` resolves. */
  awaited?: { types: readonly RunEvent['type'][]; handled(): Promise<void> };
}

async function runOnNewRanks(job: Job, ranks: number, listener: Listener, signals: SignalWatch): Promise<JobResult> {
  let result: JobResult | undefined;
  let interrupted: number | undefined;
  const errors = new Map<number, ShardlineError>();
  const onMessage: LaunchOptions['onMessage'] = (received, rank, reply) => {
    const message = received as RankMessage;
    if (message.kind === 'ready') reply(job);
    else if (message.kind === 'event') listener.onEvent(message.event);
    else if (message.kind === 'waiting') void listener.handled().then(() => reply({ aborted: signals.abort?.aborted }));
    else if (message.kind === 'result') result = message.result;
    else if (message.kind === 'interrupted') interrupted = message.status;
    else errors.set(rank, new ShardlineError(message.code, message.message));
  };
  signals.throwIfAborted();
  const { status, failure } = await launch({
    ranks,
    script: new URL('rank-main.js', import.meta.url),
    onMessage,
    // JSON would turn a loss that is not finite into null.
    serialization: 'advanced',
    signal: signals.abort,
    handleSignals: signals.listens === true,
    passSaves: signals.listens !== false,
  });
  const isStop = isStatusOf(STOP_SIGNALS, status);
  // Node stops listening as it exits, so a signal may still end a rank whose work is done.
  if (result && (isStop || isStatusOf(SAVE_SIGNALS, status))) return result;
  if (isStop) throw new Interrupted(signals.stop ?? status);
  if (failure) {
    const error = errors.get(failure.rank);
    if (!error) throw new ShardlineError('transport', `rank ${failure.rank} failed: ${failure.message}`);
    if (ranks > 1 && !isUsersMistake(error) && !error.message.includes('rank '))
      reword(error, `${messageOf(error)} (on rank ${failure.rank})`);
    throw error;
  }
  if (interrupted !== undefined) throw new Interrupted(signals.stop ?? interrupted);
  return result as JobResult;
}

/** A user's mistake, or a run that has diverged, would only fail again. */
const mayPass = (error: unknown): error is ShardlineError =>
  error instanceof ShardlineError && !isUsersMistake(error) && error.code !== 'state';

const hasWeights = (job: JobRequest): boolean => job.kind !== 'train' || !job.settings.fromScratch;

const mostRestarts = (job: JobRequest): number => (job.kind === 'train' ? job.settings.maxRestarts : 0);

/** Starts a training job that fails again, from its last checkpoint. */
async function runWithRestarts(job: Job, ranks: number, listener: Listener, signals: SignalWatch): Promise<JobResult> {
  const most = mostRestarts(job);
  signals.noteStops();
  for (let restarts = 0; ; restarts++) {
    try {
      const attempt = restarts > 0 ? ({ ...job, settings: { ...job.settings, resume: true } } as Job) : job;
      return await runOnNewRanks(attempt, ranks, listener, signals);
    } catch (error) {
      if (restarts === most || signals.stop !== undefined || !mayPass(error)) throw error;
      listener.onEvent({
        type: 'warning',
        message: `${messageOf(error)}; starting again (${restarts + 1} of ${most})`,
      });
    }
  }
}

/** Downloads what a job names on the Hub, and settles what every rank must then read alike. */
async function fetchInputs(request: JobRequest, onEvent: Reporter, signals: SignalWatch | undefined) {
  const { kind, settings } = request;
  const report: Reporter = (event) => {
    onEvent(event);
    // The download goes on from here the next time.
    signals?.throwIfAborted();
  };
  const options = { ...fetching(report), signal: signals?.abort };
  const resumed = kind === 'train' && settings.resume ? settings.out : undefined;
  const [latest, stored] = resumed ? [storedOptions(resumed), optionsOfCheckpoint(resumed)] : [];
  try {
    await importModules(settings);
    // Only this process can tell whether a value that it gave is what the ranks will import.
    await loadObjective(settings);
    const { model, revision } = settings;
    const modelFolder = await resolveModel(model, { ...options, revision, weights: hasWeights(request) });
    const withText = await withTemplate(settings, modelFolder, { report, stored, signal: options.signal });
    return { modelFolder, pinned: await withCommits(withText, latest, options) };
  } catch (error) {
    signals?.throwIfAborted();
    throw error;
  }
}

async function start(request: JobRequest, given: EvalOptions, options: JobOptions): Promise<JobResult> {
  const { kind, settings } = request;
  const { inProcess = true, handleSignals = true, awaited = { types: [], handled: async () => {} } } = options;
  const isRank = isLaunched() || (inProcess && (settings.ranks ?? 1) === 1 && mostRestarts(request) === 0);
  // Ranks in other processes save even if a signal ends this one.
  await using signals = new SignalWatch(
    options.signal,
    !isRank && handleSignals === 'unclaimed' ? 'saves' : handleSignals,
  );
  const group = isLaunched() ? joinedWorld() : undefined;
  const onEvent: Reporter = (event) => {
    if (!group?.rank) options.onEvent?.(spelledEvent(event, options.spelling ?? asFlags));
  };
  const ranks = group?.size ?? settings.ranks ?? 1;
  checkRanks(settings, ranks);
  if (group) checkSameOptions(group, kind, settings);
  for (const message of [given.device !== 'cpu' && unusedGpuWarning(), group && oneCoreWarning(group)])
    if (message) onEvent({ type: 'warning', message });
  if (kind === 'train' && ranks > 1 && clusterSeat()?.variable === 'OMPI_COMM_WORLD_RANK') {
    const fix = `send SIGTERM to rank 0 instead (process ${process.pid} on ${hostname()})`;
    onEvent({ type: 'note', message: `stopping Open MPI's mpirun leaves no time to save; ${fix}` });
  }
  // A launcher stops its ranks itself.
  const { modelFolder, pinned } = await withoutTimeout(() =>
    fetchInputs(request, onEvent, group ? undefined : signals),
  );
  const isSettled = given.precision || (kind === 'train' && settings.resume && precisionOfRun(settings.out));
  const precision =
    isSettled || !hasWeights(request)
      ? settings.precision
      : precisionFor(modelFolder, settings.adapter, settings.precision, onEvent);
  const registeredType = registeredTypeOf(modelFolder);
  const job = { kind, settings: { ...pinned, precision }, modelFolder, registeredType, awaited: awaited.types } as Job;
  const listener = { onEvent, handled: awaited.handled };
  if (!group) signals.throwIfAborted();
  try {
    return await (isRank ? runOnThisRank(job, listener, signals) : runWithRestarts(job, ranks, listener, signals));
  } catch (error) {
    if (job.kind === 'train') await adviseOn(error, job.settings, modelFolder, ranks);
    throw error;
  }
}

export async function train(options: TrainOptions, hooks: JobOptions = {}): Promise<TrainResult> {
  meetIn(options?.out);
  const given = trainSettings(withBase(options), precisionOfRun);
  const settings = given.resume ? { ...given, ...rememberedOptions(options) } : given;
  if (settings.maxRestarts > 0 && isLaunched()) {
    const launcher = clusterSeat()?.launcher ?? 'the launcher';
    const examples = '`torchrun --max-restarts` and `sbatch --requeue`';
    const fix = `give ${option('resume')}, and have the launcher restart the job, as ${examples} do`;
    throw badOption(`${option('maxRestarts')} cannot restart ranks that ${launcher} started; ${fix}`);
  }
  if (settings.maxRestarts > 0 && !settings.checkpoints)
    throw badOption(
      `${option('maxRestarts')} goes on from a checkpoint; leave it or ${option('checkpoints', false)} out`,
    );
  // Under another launcher, rank 0 may have started the run by the time a slower rank looks.
  if (!isLaunched()) checkUsable(settings);
  return (await start({ kind: 'train', settings }, options, hooks)) as TrainResult;
}

export async function evaluate(options: EvalOptions, hooks: JobOptions = {}): Promise<EvalResult | RewardResult> {
  const result = await start({ kind: 'eval', settings: evalSettings(withBase(options)) }, options, hooks);
  return result as EvalResult | RewardResult;
}

export async function generateRows(options: GenerateRowsOptions, hooks: JobOptions = {}): Promise<GenerateRowsResult> {
  const settings = generateRowsSettings(withBase(options));
  // Under another launcher, rank 0 may have begun by the time a slower rank looks.
  if (!isLaunched()) checkOut(settings);
  return (await start({ kind: 'generate', settings }, options, hooks)) as GenerateRowsResult;
}
