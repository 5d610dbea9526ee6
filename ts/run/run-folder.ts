import { accessSync, constants, existsSync, mkdirSync, renameSync, writeFileSync } from 'node:fs';
import { hostname } from 'node:os';
import { dirname, join, resolve } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import { z } from 'zod';
import { shareResults } from '../distributed/job/all-or-none.js';
import { exchangeJson } from '../distributed/job/exchange-json.js';
import type { Group } from '../distributed/job/group.js';
import type { SignalWatch } from '../distributed/job/signal-watch.js';
import type { KeepWhole } from '../distributed/sharding/keep-whole.js';
import { messageOf, option, type ShardlineError } from '../native/index.js';
import type { Parameter } from '../nn/parameter.js';
import { isBuiltIn } from '../objectives/load.js';
import { trainsOnSamples } from '../objectives/settings.js';
import type { TrainSettings } from '../options/options.js';
import { badOption } from '../options/parse-options.js';
import { Appender } from '../reporters/appender.js';
import type { EvalMetrics, Reporter, StepMetrics } from '../reporters/events.js';
import { History } from '../reporters/history.js';
import { isOwnLog, rewind } from '../reporters/metrics-file.js';
import { Monitor, REPORT_FILE, TENSORBOARD_FOLDER } from '../reporters/monitor.js';
import type { RunDescription } from '../reporters/page/page.js';
import { SAMPLES_FILE } from '../reporters/samples.js';
import { isFile, isFolder, withIoErrors } from '../support/files.js';
import { processorOf } from '../tensor/device.js';
import { BEST_FOLDER, isFormerBest } from './best-folder.js';
import { CHECKPOINTS_FOLDER, CheckpointFolder, RUN_FILE } from './checkpoints/checkpoint-folder.js';
import { IDENTITY, type Identity, type Kernels } from './checkpoints/checkpoint-state.js';
import { FolderLock } from './folder-lock.js';
import { Outage } from './outage.js';
import { EVAL_FILE, METRICS_FILE, optionsOfRun } from './outcome.js';
import type { RankTask } from './rank-task.js';
import { readIfValid } from './read-if-valid.js';
import { portableName } from './trained-model.js';

const LOGS = [METRICS_FILE, EVAL_FILE];
const RESULTS = [RUN_FILE, ...LOGS, REPORT_FILE, TENSORBOARD_FOLDER, 'model', 'adapter', BEST_FOLDER];
/** A run that was killed takes a moment to let go. */
const LOCK_ATTEMPTS = 30;
const LOCK_PAUSE_MILLISECONDS = 100;
const LOCK_CHECK_MILLISECONDS = 1000;

const FINISHED_RUN = z.object({ finished: z.literal(true), steps: z.int(), position: z.int(), identity: IDENTITY });

/** In any other run's folder, a file of that name is the user's. */
const mayLogSamples = (settings: TrainSettings): boolean => trainsOnSamples(settings) || !isBuiltIn(settings);

/** Runs `body`, whose failure shows that `out` is no place for a run. */
function blamingOut<T>(out: string, body: () => T): T {
  try {
    return body();
  } catch (error) {
    throw badOption(
      `${option('out')} ${out} cannot be written: ${messageOf(error)}. Give a folder that you can write to`,
    );
  }
}

/** Creates nothing, so that it can come before the model and the data are read. */
function checkWritable(out: string): void {
  let nearest = resolve(out);
  while (!existsSync(nearest)) nearest = dirname(nearest);
  if (!isFolder(nearest)) {
    const what = nearest === resolve(out) ? 'a file' : `under ${nearest}, which is a file`;
    throw badOption(`${option('out')} ${out} is ${what}; give a folder`);
  }
  blamingOut(out, () => accessSync(nearest, constants.W_OK | constants.X_OK));
}

/** Refuses a folder that this run cannot write, or whose content it would overwrite. */
export function checkUsable(settings: TrainSettings): void {
  const { out, resume } = settings;
  const samples = mayLogSamples(settings) ? [SAMPLES_FILE] : [];
  checkWritable(out);
  const checkpoints = new CheckpointFolder(join(out, CHECKPOINTS_FOLDER));
  const isRun = optionsOfRun(out) !== undefined || checkpoints.list().length > 0;
  if (isRun && !resume)
    throw badOption(
      `${out} holds a run already; add ${option('resume')} to go on with it, or give another ${option('out')}`,
    );
  const formerBests = checkpoints
    .entries()
    .filter(isFormerBest)
    .map((name) => join(CHECKPOINTS_FOLDER, name));
  const result = [...RESULTS, ...samples, ...formerBests].find((name) => existsSync(join(out, name)));
  if (result && !isRun)
    throw badOption(`${out} has ${result}, which this run would replace; give another ${option('out')}`);
  const isForeign = (name: string): boolean =>
    isFile(join(out, name)) && !isOwnLog(join(out, name), name === SAMPLES_FILE ? 'id' : 'loss');
  const foreign = [...LOGS, ...samples].find(isForeign);
  if (foreign)
    throw badOption(`${join(out, foreign)} is not this run's log, and a resume would replace it; move it elsewhere`);
}

/** The files of a run. Every rank calls these methods, and rank 0 reads and writes. */
export class RunFolder implements Disposable {
  readonly checkpoints: CheckpointFolder;
  /** Rank 0's, once the logs could not be written for so long that the run must end. */
  logFailure: string | undefined;
  readonly #lock: FolderLock;
  readonly #metrics: Appender;
  readonly #evaluations: Appender;
  readonly #samples: Appender;
  readonly #logOutage: Outage;
  #hasUnsyncedSamples = false;
  #lockCheckedAt = 0;
  #orphanSeenAt: number | undefined;
  #run: Record<string, unknown> = {};
  #kernels = (): Kernels => ({});
  /** Rank 0's, while the run goes on. */
  #monitor: Monitor | undefined;

  private constructor(
    readonly path: string,
    readonly group: Group,
    readonly report: Reporter,
    timeoutSeconds: number,
  ) {
    this.checkpoints = new CheckpointFolder(join(path, CHECKPOINTS_FOLDER));
    this.#lock = new FolderLock(path);
    this.#metrics = new Appender(join(path, METRICS_FILE));
    this.#evaluations = new Appender(join(path, EVAL_FILE));
    this.#samples = new Appender(join(path, SAMPLES_FILE));
    this.#logOutage = new Outage(timeoutSeconds, report);
  }

  /** Takes the folder for this run alone, until it is disposed of or the process ends. */
  static async claim({ settings, group, report }: RankTask<TrainSettings>, signals: SignalWatch): Promise<RunFolder> {
    const folder = new RunFolder(settings.out, group, report, settings.timeout);
    try {
      for (let attempts = 0; attempts < LOCK_ATTEMPTS; await setTimeout(LOCK_PAUSE_MILLISECONDS)) {
        const state = folder.onFirstRank('lock', () => folder.#tryLock(settings));
        if (state === 'taken') return folder;
        if (state === 'held') attempts++;
        // Several ranks are stopped by their launcher.
        if (group.size === 1) signals.throwIfAborted();
      }
      throw badOption(
        `another run is writing ${folder.path}; stop it and let it save, or give another ${option('out')}`,
      );
    } catch (error) {
      folder[Symbol.dispose]();
      throw error;
    }
  }

  /** Without the system's locks, a run that is paused for long looks like one that has ended. */
  checkStillOwn(): void {
    if (performance.now() - this.#lockCheckedAt < LOCK_CHECK_MILLISECONDS) return;
    this.#lockCheckedAt = performance.now();
    if (!this.#lock.isLost()) return;
    this.#monitor = undefined;
    throw badOption(`another run has taken ${this.path} while this one was paused or cut off; this one ends here`);
  }

  /** Gives every rank the result of `body`, or its error. */
  onFirstRank<T>(label: string, body: () => T): T {
    const results = shareResults(this.group, `the run's folder: ${label}`, () =>
      this.group.rank === 0 ? body() : null,
    );
    return results[0] as T;
  }

  /** The run that was finished here, if there is one. */
  finishedRun(): z.output<typeof FINISHED_RUN> | undefined {
    return this.onFirstRank('read', () => readIfValid(join(this.path, RUN_FILE), FINISHED_RUN));
  }

  /** Describes the run, and forgets the steps after `step`, which it will take again. */
  start(
    options: TrainSettings,
    parameters: readonly Parameter[],
    {
      objective,
      kernels,
      ...run
    }: Pick<RunDescription, 'objective' | 'steps'> & {
      identity: Identity;
      kernels: () => Kernels;
      keptWhole: KeepWhole;
    },
    step: number,
  ): void {
    const { group } = this;
    const held = parameters.reduce((total, { region }) => total + region.length, 0);
    const own = { rank: group.rank, host: hostname(), pid: process.pid, parameters: held };
    const ranks = exchangeJson(group, 'the ranks of a run', own);
    const { device, transport, expertParallel } = options;
    const base = portableName(options.model);
    this.#run = { options, base, device, processor: processorOf(device), transport, expertParallel, ranks, ...run };
    this.#kernels = kernels;
    this.#describe(false);
    this.#write(CHECKPOINTS_FOLDER, () => this.checkpoints.clearLeftovers());
    const history = new History();
    this.#write(METRICS_FILE, (path) => isFile(path) && rewind(path, step, history.addStep.bind(history)));
    this.#write(EVAL_FILE, (path) => isFile(path) && rewind(path, step, history.addEvaluation.bind(history)));
    if (group.rank === 0)
      this.#monitor = new Monitor(
        { options, ranks: group.size, steps: run.steps, objective },
        history,
        step,
        this.report,
      );
  }

  appendMetrics(metrics: StepMetrics): void {
    this.#log(this.#metrics, `${JSON.stringify(metrics)}\n`, false);
    this.#monitor?.addStep(metrics);
  }

  /** `step` must be the line's first field. */
  appendEvaluation(metrics: EvalMetrics): void {
    this.#log(this.#evaluations, `${JSON.stringify(metrics)}\n`, true);
    this.#monitor?.addEvaluation(metrics);
  }

  /** Forgets the samples of the steps after `step`, which will be sampled again. */
  rewindSamples(step: number): void {
    this.#write(SAMPLES_FILE, (path) => isFile(path) && rewind(path, step));
  }

  /** Each line starts with `step`, and then its prompt's `id` if it has one. */
  appendSamples(step: number, lines: readonly object[]): void {
    if (lines.length === 0 || this.group.rank !== 0) return;
    const text = lines.map((line) => `${JSON.stringify(Object.assign({ step, id: null }, line, { step }))}\n`);
    this.#log(this.#samples, text.join(''), false);
    this.#hasUnsyncedSamples = true;
  }

  /** Syncs the logs, so that a power cut leaves no checkpoint without the lines of its steps, and frees its name. */
  prepareCheckpoint(path: string): void {
    this.#log(this.#metrics, '', true);
    this.onFirstRank('free a name', () => this.checkpoints.freeName(path));
  }

  finish(position: number): void {
    this.#run.position = position;
    this.onFirstRank('finish', () => {
      this.#syncLogs();
      // The page comes first, since nothing is written once the run counts as finished.
      this.#monitor?.end('finished');
      this.#describe(true);
    });
    this.#monitor = undefined;
  }

  /** For a run that ends because it was asked to. */
  stop(): void {
    this.onFirstRank('stop', () => this.#syncLogs());
    this.#monitor?.end('stopped');
    this.#monitor = undefined;
  }

  /** A run that has neither finished nor stopped by now has failed. */
  [Symbol.dispose](): void {
    this.#monitor?.end('failed');
    this.#monitor = undefined;
    this.#lock[Symbol.dispose]();
  }

  #tryLock(settings: TrainSettings): ReturnType<FolderLock['tryTake']> {
    const state = blamingOut(this.path, () => {
      mkdirSync(this.path, { recursive: true });
      return this.#lock.tryTake();
    });
    // Another run may have started since the launcher looked.
    checkUsable(settings);
    return state === 'held' && this.#waitsForOrphan(settings.timeout) ? 'unsure' : state;
  }

  /** The ranks of a killed launcher finish a microbatch and save, which may take minutes. */
  #waitsForOrphan(timeoutSeconds: number): boolean {
    const orphan = this.#lock.orphanedOwner();
    if (!orphan) return false;
    if (this.#orphanSeenAt === undefined)
      this.report({ type: 'note', message: `waiting for process ${orphan} to save, since its launcher has died` });
    this.#orphanSeenAt ??= performance.now();
    return performance.now() - this.#orphanSeenAt < 1000 * timeoutSeconds;
  }

  /** Lines that cannot be written wait for the next. */
  #log(log: Appender, line: string, durably: boolean): void {
    if (this.group.rank !== 0) return;
    this.checkStillOwn();
    log.add(line);
    try {
      this.#writeLogs(durably);
      this.#logOutage.end();
    } catch (error) {
      try {
        this.#logOutage.endure(error as ShardlineError);
      } catch (lasting) {
        this.logFailure = messageOf(lasting);
      }
    }
  }

  #syncLogs(): void {
    this.#metrics.add('');
    this.#writeLogs(true);
  }

  #writeLogs(durably: boolean): void {
    if (durably && this.#hasUnsyncedSamples) {
      this.#samples.add('');
      this.#hasUnsyncedSamples = false;
    }
    for (const log of [this.#metrics, this.#evaluations, this.#samples])
      withIoErrors(`write ${log.path}`, () => log.write(durably));
  }

  #describe(finished: boolean): void {
    this.#write(RUN_FILE, (path) => {
      const draft = join(this.path, `.${RUN_FILE}.partial`);
      const run = { ...this.#run, kernels: this.#kernels(), finished };
      writeFileSync(draft, `${JSON.stringify(run, null, 2)}\n`, { flush: true });
      renameSync(draft, path);
    });
  }

  #write(name: string, write: (path: string) => void): void {
    const path = join(this.path, name);
    if (this.group.rank === 0) withIoErrors(`write ${path}`, () => write(path));
  }
}
