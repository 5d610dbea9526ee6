// The command line's jobs, for programs. Their messages name options where the command line's name flags.
import { asKeys, checkOptions, messageOf, reword, ShardlineError } from '../native/index.js';
import {
  EXPORT_SCHEMA,
  GENERATE_ROWS_SCHEMA,
  GENERATE_SCHEMA,
  SERVE_SCHEMA,
  TRAIN_SCHEMA,
} from '../options/commands.js';
import { withoutThoseOf } from '../options/parse-options.js';
import type {
  EvalOptions,
  ExportOptions,
  GenerateRowsOptions,
  GenerateTextOptions,
  PushOptions,
  ServeOptions,
  TrainOptions,
} from '../options/published.js';
import type { EvalResult, RewardResult } from '../reporters/events.js';
import { type Reporter, spelledEvent } from '../reporters/events.js';
import type { TrainResult } from '../run/outcome.js';
import { type TrainerCallbacks, withCallbacks } from './callbacks.js';
import * as jobs from './jobs.js';
import * as sampling from './sampling/generate.js';
import type { GenerateRowsResult } from './sampling/generate-rows.js';
import type { PushResult } from './shipping/push.js';
import type { ModelServer } from './shipping/serve.js';

function rethrow(error: unknown): never {
  throw error instanceof ShardlineError ? reword(error, asKeys(messageOf(error))) : error;
}

type Listeners = Pick<TrainerCallbacks, 'onWarning' | 'onEvent'>;

const LISTENERS = ['onWarning', 'onEvent'] as const;
const RUN_OPTIONS = ['signal', 'inProcess', 'handleSignals'] as const;

/** Unless the program has asked for warnings, Node shows them. */
const showingWarnings =
  (report: Reporter | undefined, { onWarning }: Listeners): Reporter =>
  (event) => {
    if (event.type === 'warning' && !onWarning) process.emitWarning(event.message, 'ShardlineWarning');
    report?.(event);
  };

/** For the jobs that have nothing to save or to wait for. */
function reporterFor(caller: string, hooks: Listeners): Reporter {
  checkOptions(caller, hooks, LISTENERS);
  const report = showingWarnings((event) => {
    hooks.onEvent?.(event);
    if (event.type === 'warning') hooks.onWarning?.(event.message);
  }, hooks);
  return (event) => report(spelledEvent(event, asKeys));
}

/** How a training or an evaluation runs. */
export interface RunOptions {
  /** Stops the job after its next microbatch. Training saves first. The job then rejects with `Interrupted`. */
  readonly signal?: AbortSignal;
  /** Runs a job of one rank in this process, whose event loop then turns only between microbatches. */
  readonly inProcess?: boolean;
  /**
   * Until the job ends, this process's signals stop it or make it save, as on the command line. By default, training
   * honours a signal to save, and a signal to stop has its usual effect; if that is to end a process which itself
   * trains, the run saves first.
   */
  readonly handleSignals?: boolean;
}

function run<Result>(
  job: (hooks: jobs.JobOptions) => Promise<Result>,
  callbacks: TrainerCallbacks,
  { signal, inProcess = false, handleSignals = false }: Pick<jobs.JobOptions, keyof RunOptions>,
): Promise<Result> {
  return withCallbacks(callbacks, signal, (hooks) =>
    job({
      ...hooks,
      onEvent: showingWarnings(hooks.onEvent, callbacks),
      spelling: asKeys,
      inProcess,
      handleSignals,
    }).catch(rethrow),
  );
}

/** Does what `shardline train` does. Its ranks are child processes, which save and stop if this one dies. */
export class Trainer {
  constructor(
    /** What to train, and how. They are checked by `run`. */
    readonly options: TrainOptions,
    /** What is told of the run's progress. */
    readonly callbacks: TrainerCallbacks = {},
  ) {
    checkOptions("Trainer's second argument", callbacks, ['onStep', 'onEvaluation', 'onCheckpoint', ...LISTENERS]);
  }

  /** Trains to the end. With the option `resume`, it can be called again after a stop, and goes on from there. */
  async run(how: RunOptions = {}): Promise<TrainResult> {
    checkOptions('Trainer.run', how, RUN_OPTIONS);
    const { signal, inProcess, handleSignals = 'unclaimed' } = how;
    return await run((hooks) => jobs.train(this.options, hooks), this.callbacks, { signal, inProcess, handleSignals });
  }
}

/** Does what `shardline eval --reward` does: the model answers each row, and the rewards score that. */
export function evaluate(
  options: EvalOptions & { reward: string | readonly string[]; objective?: undefined },
  hooks?: Pick<TrainerCallbacks, 'onWarning' | 'onEvent'> & RunOptions,
): Promise<RewardResult>;
/** Does what `shardline eval` does. It takes a run's options too, and passes over those that only training needs. */
export function evaluate(
  options: EvalOptions,
  hooks?: Pick<TrainerCallbacks, 'onWarning' | 'onEvent'> & RunOptions,
): Promise<EvalResult>;
export async function evaluate(
  options: EvalOptions,
  hooks: Pick<TrainerCallbacks, 'onWarning' | 'onEvent'> & RunOptions = {},
): Promise<EvalResult | RewardResult> {
  checkOptions("evaluate's second argument", hooks, [...RUN_OPTIONS, ...LISTENERS]);
  return await run((own) => jobs.evaluate(options, own), hooks, hooks);
}

/** Does what `shardline generate --data` does. It passes over those of a run's options that only training needs. */
export async function generateRows(
  options: GenerateRowsOptions,
  hooks: Pick<TrainerCallbacks, 'onWarning' | 'onEvent'> & RunOptions = {},
): Promise<GenerateRowsResult> {
  checkOptions("generateRows's second argument", hooks, [...RUN_OPTIONS, ...LISTENERS]);
  const own = withoutThoseOf(TRAIN_SCHEMA, GENERATE_ROWS_SCHEMA, options);
  return await run((ownHooks) => jobs.generateRows(own, ownHooks), hooks, hooks);
}

/** Does what `shardline export` does. `checkpoint` may also be a run's folder, an adapter's to merge, or for GGUF any model or adapter. */
export async function exportCheckpoint(
  checkpoint: string,
  options: ExportOptions,
  hooks: Pick<TrainerCallbacks, 'onWarning' | 'onEvent'> = {},
): Promise<void> {
  const onEvent = reporterFor("exportCheckpoint's third argument", hooks);
  const own = withoutThoseOf(TRAIN_SCHEMA, EXPORT_SCHEMA, options);
  // A Hub id without its revision would name other weights than those that the run has recorded.
  if ((options as Partial<TrainOptions>)?.revision !== undefined) delete own.model;
  await (await import('./export.js')).exportCheckpoint(checkpoint, own, { onEvent }).catch(rethrow);
}

/** Does what `shardline generate --prompt` does, in this process, and yields the text in pieces of whole characters. */
export async function* generateText(
  options: GenerateTextOptions,
  hooks: Pick<TrainerCallbacks, 'onWarning' | 'onEvent'> = {},
): AsyncGenerator<string, void> {
  try {
    const own = withoutThoseOf(TRAIN_SCHEMA, GENERATE_SCHEMA, options);
    yield* sampling.generateText(own, { onEvent: reporterFor("generateText's second argument", hooks) });
  } catch (error) {
    rethrow(error);
  }
}

/** Does what `shardline serve` does, in this process, and resolves once the server answers. It leaves signals alone. */
export async function serve(
  options: ServeOptions,
  hooks: Pick<TrainerCallbacks, 'onWarning' | 'onEvent'> & {
    /** The key that clients must send. Default: that in SHARDLINE_API_KEY. */
    readonly apiKey?: string;
  } = {},
): Promise<ModelServer> {
  checkOptions("serve's second argument", hooks, [...LISTENERS, 'apiKey']);
  const { apiKey, ...listeners } = hooks;
  const onEvent = reporterFor("serve's second argument", listeners);
  const serving = await import('./shipping/serve.js');
  return await serving.serve(withoutThoseOf(TRAIN_SCHEMA, SERVE_SCHEMA, options), { onEvent, apiKey }).catch(rethrow);
}

/** Does what `shardline push` does. `folder` is a model's, an adapter's or a GGUF export's, or a finished run's. */
export async function pushToHub(
  folder: string,
  options: PushOptions,
  hooks: Pick<TrainerCallbacks, 'onWarning' | 'onEvent'> = {},
): Promise<PushResult> {
  const report = reporterFor("pushToHub's third argument", hooks);
  return await (await import('./shipping/push.js')).pushToHub(folder, options, report).catch(rethrow);
}
