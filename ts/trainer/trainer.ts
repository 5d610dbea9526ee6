// The command line's jobs, for programs. Their messages name options where the command line's name flags.
import { rethrowWithOptionNames, withOptionNames } from '../data/option-names.js';
import { type TrainerCallbacks, withCallbacks } from './callbacks.js';
import type { EvalResult } from './evaluate.js';
import type { Reporter, RunEvent } from './events.js';
import * as exporting from './export.js';
import type { EvalOptions, ExportOptions, GenerateTextOptions, TrainOptions } from './job-options.js';
import * as jobs from './jobs.js';
import { TRAIN_SCHEMA } from './options.js';
import type { TrainResult } from './run-result.js';
import * as sampling from './sample.js';

const OPTION_NAMES = [TRAIN_SCHEMA, exporting.EXPORT_SCHEMA, sampling.GENERATE_SCHEMA].flatMap(({ shape }) =>
  Object.keys(shape),
);

const rethrow = (error: unknown): never => rethrowWithOptionNames(error, OPTION_NAMES);

const reworded =
  (report?: Reporter): Reporter =>
  (event) =>
    report?.('message' in event ? { ...event, message: withOptionNames(event.message, OPTION_NAMES) } : event);

/** How a training or an evaluation runs. */
export interface RunOptions {
  /** Stops the job after its next microbatch. Training saves first. The job then rejects with `Interrupted`. */
  readonly signal?: AbortSignal;
  /** Runs a job of one rank in this process, whose event loop then turns only between microbatches. */
  readonly inProcess?: boolean;
  /** Until the job ends, this process's SIGINT and SIGTERM stop it, and SIGUSR2 saves, as on the command line. */
  readonly handleSignals?: boolean;
}

function run<Result>(
  job: (hooks: jobs.JobOptions) => Promise<Result>,
  callbacks: TrainerCallbacks,
  { signal, inProcess = false, handleSignals = false }: RunOptions,
): Promise<Result> {
  return withCallbacks(callbacks, signal, (hooks) =>
    job({ ...hooks, onEvent: reworded(hooks.onEvent), inProcess, handleSignals }).catch(rethrow),
  );
}

/** Does what `shardline train` does. Its ranks are child processes, which end if this one does. */
export class Trainer {
  constructor(
    /** What to train, and how. They are checked by `run`. */
    readonly options: TrainOptions,
    /** What is told of the run's progress. */
    readonly callbacks: TrainerCallbacks = {},
  ) {}

  /** Trains to the end. With the option `resume`, it can be called again after a stop, and goes on from there. */
  run(how: RunOptions = {}): Promise<TrainResult> {
    return run((hooks) => jobs.train(this.options, hooks), this.callbacks, how);
  }
}

/** Does what `shardline eval` does. It takes a run's options too, and passes over those that only training needs. */
export function evaluate(
  options: EvalOptions,
  hooks: Pick<TrainerCallbacks, 'onWarning' | 'onEvent'> & RunOptions = {},
): Promise<EvalResult> {
  return run((own) => jobs.evaluate(options, own), hooks, hooks);
}

/** Does what `shardline export` does. `checkpoint` may also be a run's folder, or an adapter's to merge. */
export function exportCheckpoint(
  checkpoint: string,
  options: ExportOptions,
  hooks: { onEvent?(event: RunEvent): void } = {},
): Promise<void> {
  return exporting.exportCheckpoint(checkpoint, options, { onEvent: reworded(hooks.onEvent) }).catch(rethrow);
}

/** Does what `shardline generate` does, in this process, and yields the text in pieces of whole characters. */
export async function* generateText(
  options: GenerateTextOptions,
  hooks: { onEvent?(event: RunEvent): void } = {},
): AsyncGenerator<string, void> {
  try {
    yield* sampling.generateText(options, { onEvent: reworded(hooks.onEvent) });
  } catch (error) {
    rethrow(error);
  }
}
