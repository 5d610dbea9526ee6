// A job as one rank sees it.

import type { SignalWatch } from '../distributed/job/signal-watch.js';
import { withoutTimeout, world } from '../distributed/job/world.js';
import type { ErrorCode } from '../native/index.js';
import type { EvalSettings, TrainSettings } from '../options/options.js';
import type { EvalResult, Reporter, RewardResult, RunEvent } from '../reporters/events.js';
import type { TrainResult } from '../run/outcome.js';
import { evaluateOnRank } from './evaluate.js';
import { evaluateRewardsOnRank, scoresRewards } from './sampling/evaluate-rewards.js';
import { type GenerateRowsResult, type GenerateRowsSettings, generateOnRank } from './sampling/generate-rows.js';
import { checkRegistered, importModules } from './setup/imports.js';
import { trainOnRank } from './train.js';

export type JobRequest =
  | { kind: 'train'; settings: TrainSettings }
  | { kind: 'eval'; settings: EvalSettings }
  | { kind: 'generate'; settings: GenerateRowsSettings };

export type Job = JobRequest & {
  modelFolder: string;
  /** The model's type, if the program that started the job has registered a family for it. */
  registeredType: string | undefined;
  /** After these events, training waits until they are handled. */
  awaited: readonly RunEvent['type'][];
};

export type JobResult = TrainResult | EvalResult | RewardResult | GenerateRowsResult;

/** What a rank tells its launcher, which answers 'ready' with the job, and 'waiting' with whether it is aborted. */
export type RankMessage =
  | { kind: 'ready' }
  | { kind: 'event'; event: RunEvent }
  | { kind: 'waiting' }
  | { kind: 'result'; result: JobResult }
  | { kind: 'interrupted'; status: number }
  | { kind: 'error'; code: ErrorCode; message: string };

export interface Listener {
  readonly onEvent: Reporter;
  /** Resolves once the events so far are dealt with. */
  handled(): Promise<void>;
}

export async function runOnThisRank(job: Job, listener: Listener, signals: SignalWatch): Promise<JobResult> {
  const group = world({ timeoutSeconds: job.settings.timeout, transport: job.settings.transport });
  let mustWait = false;
  const report: Reporter = (event) => {
    if (group.rank !== 0) return;
    mustWait ||= job.awaited.includes(event.type);
    // The run keeps its metrics, and a listener may edit what it gets.
    listener.onEvent('metrics' in event ? structuredClone(event) : event);
    // Several ranks are stopped by their launcher.
    if (event.type === 'tokenizing' && group.size === 1) signals.throwIfAborted();
  };
  const handled = async (): Promise<void> => {
    if (mustWait) await withoutTimeout(listener.handled);
    mustWait = false;
  };
  await withoutTimeout(() => importModules(job.settings));
  checkRegistered(job.registeredType);
  const task = { modelFolder: job.modelFolder, group, report };
  if (job.kind === 'generate') return await generateOnRank({ ...task, settings: job.settings }, signals);
  if (job.kind === 'eval' && scoresRewards(job.settings))
    return await evaluateRewardsOnRank({ ...task, settings: job.settings }, signals);
  if (job.kind === 'eval') return await evaluateOnRank({ ...task, settings: job.settings }, signals);
  return await trainOnRank({ ...task, settings: job.settings }, { signals, handled });
}
