// Runs a job in this process, or on ranks of its own whose events and errors come back here.

import { hostname } from 'node:os';
import { launch } from '../distributed/launch.js';
import { clusterSeat } from '../distributed/seat.js';
import { excused, isLaunched, joinedWorld, world } from '../distributed/world.js';
import { resolveModel } from '../models/hub.js';
import { type ErrorCode, ShardlineError } from '../native/index.js';
import { checkSameOptions } from './agreement.js';
import { type Evaluation, evaluateOnRank } from './evaluate.js';
import type { Reporter, RunEvent } from './events.js';
import {
  badOption,
  type EvalOptions,
  type EvalSettings,
  evalSettings,
  isUsersMistake,
  type TrainOptions,
  type TrainSettings,
  trainSettings,
} from './options.js';
import { unusedGpuWarning } from './placement.js';
import { precisionOfRun } from './resume.js';
import { checkUsable } from './run-folder.js';
import { checkRanks } from './session.js';
import { Interrupted, SignalWatch, statusOf } from './signals.js';
import { trainOnRank } from './train.js';

export type Job = { modelFolder: string } & (
  | { kind: 'train'; settings: TrainSettings }
  | { kind: 'eval'; settings: EvalSettings }
);

/** What a rank tells the process that launched it. */
export type RankMessage =
  | { kind: 'listening'; pid: number }
  | { kind: 'event'; event: RunEvent }
  | { kind: 'result'; result: Evaluation | undefined }
  | { kind: 'interrupted'; status: number }
  | { kind: 'error'; code: ErrorCode; message: string };

export interface JobOptions {
  onEvent?: Reporter;
  /** Acts like SIGTERM: training saves at the next microbatch boundary, and the job rejects with `Interrupted`. */
  signal?: AbortSignal;
}

export async function runOnThisRank(
  job: Job,
  onEvent: Reporter,
  signals: SignalWatch,
): Promise<Evaluation | undefined> {
  const group = world({ timeoutSeconds: job.settings.timeout, transport: job.settings.transport });
  const task = { modelFolder: job.modelFolder, group, report: group.rank === 0 ? onEvent : () => {} };
  if (job.kind === 'eval') return await evaluateOnRank({ ...task, settings: job.settings }, signals.abort);
  await trainOnRank({ ...task, settings: job.settings }, signals);
  return undefined;
}

async function runOnNewRanks(
  job: Job,
  ranks: number,
  onEvent: Reporter,
  signals: SignalWatch,
): Promise<Evaluation | undefined> {
  let result: Evaluation | undefined;
  let interrupted: number | undefined;
  const errors = new Map<number, ShardlineError>();
  const onMessage = (received: unknown, rank: number): void => {
    const message = received as RankMessage;
    if (message.kind === 'listening') signals.passSavesTo(message.pid);
    else if (message.kind === 'event') onEvent(message.event);
    else if (message.kind === 'result') result = message.result;
    else if (message.kind === 'interrupted') interrupted = message.status;
    else errors.set(rank, new ShardlineError(message.code, message.message));
  };
  const script = new URL('rank-main.js', import.meta.url);
  const { status, failure, wasStopped } = await launch({
    ranks,
    script,
    args: [JSON.stringify(job)],
    onMessage,
    signal: signals.abort,
  });
  if (status === statusOf('SIGINT') || status === statusOf('SIGTERM')) throw new Interrupted(status);
  if (failure) {
    if (wasStopped) signals.forbidRestarts();
    const error = errors.get(failure.rank);
    if (!error) throw new ShardlineError('transport', `rank ${failure.rank} failed: ${failure.message}`);
    if (ranks > 1 && !isUsersMistake(error) && !error.message.includes('rank '))
      error.message += ` (on rank ${failure.rank})`;
    throw error;
  }
  if (interrupted !== undefined) throw new Interrupted(interrupted);
  return result;
}

/** A user's mistake, or a run that has diverged, would only fail again. */
const mayPass = (error: unknown): error is ShardlineError =>
  error instanceof ShardlineError && !isUsersMistake(error) && error.code !== 'state';

/** Starts a training job that fails again, from its last checkpoint. */
async function runWithRestarts(
  job: Job,
  ranks: number,
  onEvent: Reporter,
  signals: SignalWatch,
): Promise<Evaluation | undefined> {
  const most = job.kind === 'train' ? job.settings.maxRestarts : 0;
  if (ranks === 1 && most === 0) return await runOnThisRank(job, onEvent, signals);
  for (let restarts = 0; ; restarts++) {
    try {
      const attempt = restarts > 0 ? ({ ...job, settings: { ...job.settings, resume: true } } as Job) : job;
      return await runOnNewRanks(attempt, ranks, onEvent, signals);
    } catch (error) {
      if (restarts === most || !signals.allowsRestarts || !mayPass(error)) throw error;
      onEvent({ type: 'warning', message: `${error.message}; starting again (${restarts + 1} of ${most})` });
    }
  }
}

async function start(
  request: Omit<Job, 'modelFolder'>,
  given: EvalOptions,
  options: JobOptions,
): Promise<Evaluation | undefined> {
  const { kind, settings } = request;
  using signals = new SignalWatch(options.signal);
  const group = isLaunched() ? joinedWorld() : undefined;
  const onEvent: Reporter = (!group?.rank && options.onEvent) || (() => {});
  const ranks = group?.size ?? settings.ranks ?? 1;
  checkRanks(settings, ranks);
  if (group) checkSameOptions(group, kind, settings);
  const warning = given.device !== 'cpu' && unusedGpuWarning();
  if (warning) onEvent({ type: 'warning', message: warning });
  if (kind === 'train' && ranks > 1 && clusterSeat()?.variable === 'OMPI_COMM_WORLD_RANK') {
    const fix = `send SIGTERM to rank 0 instead (process ${process.pid} on ${hostname()})`;
    onEvent({ type: 'note', message: `stopping Open MPI's mpirun leaves no time to save; ${fix}` });
  }
  const modelFolder = await excused(() =>
    resolveModel(settings.model, {
      revision: settings.revision,
      weights: !('fromScratch' in settings && settings.fromScratch),
      onProgress: (progress) => onEvent({ type: 'download', ...progress }),
    }),
  );
  const job = { ...request, modelFolder } as Job;
  if (group) return await runOnThisRank(job, onEvent, signals);
  if (options.signal?.aborted) throw new Interrupted(statusOf('SIGTERM'));
  return await runWithRestarts(job, ranks, onEvent, signals);
}

/** Does what `shardline train` does. */
export async function train(options: TrainOptions, hooks: JobOptions = {}): Promise<void> {
  const settings = trainSettings(options, precisionOfRun);
  if (settings.maxRestarts > 0 && isLaunched()) {
    const launcher = clusterSeat()?.launcher ?? 'the launcher';
    const fix =
      'give --resume, and have the launcher restart the job, as `torchrun --max-restarts` and `sbatch --requeue` do';
    throw badOption(`--max-restarts cannot restart ranks that ${launcher} started; ${fix}`);
  }
  if (settings.maxRestarts > 0 && !settings.checkpoints)
    throw badOption('--max-restarts goes on from a checkpoint; leave it or --no-checkpoints out');
  // Under another launcher, rank 0 may have started the run by the time a slower rank looks.
  if (!isLaunched()) checkUsable(settings);
  await start({ kind: 'train', settings }, options, hooks);
}

/** Does what `shardline eval` does. */
export async function evaluate(options: EvalOptions, hooks: JobOptions = {}): Promise<Evaluation> {
  return (await start({ kind: 'eval', settings: evalSettings(options) }, options, hooks)) as Evaluation;
}
