// Runs a job in this process, or on ranks of its own whose events and errors come back here.

import { launch } from '../distributed/launch.js';
import { isLaunched, world } from '../distributed/world.js';
import { resolveModel } from '../models/hub.js';
import { type ErrorCode, ShardlineError } from '../native/index.js';
import { type Evaluation, evaluateOnRank } from './evaluate.js';
import type { Reporter, RunEvent } from './events.js';
import {
  type EvalOptions,
  type EvalSettings,
  evalSettings,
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
  const { status, failure } = await launch({
    ranks,
    script,
    args: [JSON.stringify(job)],
    onMessage,
    signal: signals.abort,
  });
  if (status === statusOf('SIGINT') || status === statusOf('SIGTERM')) throw new Interrupted(status);
  if (failure) {
    throw (
      errors.get(failure.rank) ?? new ShardlineError('transport', `rank ${failure.rank} failed: ${failure.message}`)
    );
  }
  if (interrupted !== undefined) throw new Interrupted(interrupted);
  return result;
}

async function start(
  request: Omit<Job, 'modelFolder'>,
  given: EvalOptions,
  options: JobOptions,
): Promise<Evaluation | undefined> {
  const { settings } = request;
  const { onEvent = () => {}, signal } = options;
  using signals = new SignalWatch(signal);
  const ranks = isLaunched() ? world().size : (settings.ranks ?? 1);
  checkRanks(settings, ranks);
  const warning = given.device !== 'cpu' && (!isLaunched() || world().rank === 0) && unusedGpuWarning();
  if (warning) onEvent({ type: 'warning', message: warning });
  const modelFolder = await resolveModel(settings.model, {
    revision: settings.revision,
    weights: !('fromScratch' in settings && settings.fromScratch),
    onProgress: (progress) => onEvent({ type: 'download', ...progress }),
  });
  const job = { ...request, modelFolder } as Job;
  if (isLaunched()) return await runOnThisRank(job, onEvent, signals);
  if (signal?.aborted) throw new Interrupted(statusOf('SIGTERM'));
  return await (ranks === 1 ? runOnThisRank(job, onEvent, signals) : runOnNewRanks(job, ranks, onEvent, signals));
}

/** Does what `shardline train` does. */
export async function train(options: TrainOptions, hooks: JobOptions = {}): Promise<void> {
  const settings = trainSettings(options, precisionOfRun);
  // Under another launcher, rank 0 may have started the run by the time a slower rank looks.
  if (!isLaunched()) checkUsable(settings);
  await start({ kind: 'train', settings }, options, hooks);
}

/** Does what `shardline eval` does. */
export async function evaluate(options: EvalOptions, hooks: JobOptions = {}): Promise<Evaluation> {
  return (await start({ kind: 'eval', settings: evalSettings(options) }, options, hooks)) as Evaluation;
}
