import { existsSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import type { Examples } from '../data/examples.js';
import type { PretrainedDecoder } from '../models/pretrained.js';
import { option, ShardlineError } from '../native/index.js';
import { bestFigureOf, type Objective } from '../objectives/objective.js';
import { type AdapterSettings, usesAdapter } from '../options/model-options.js';
import type { TrainSettings } from '../options/options.js';
import { badOption } from '../options/parse-options.js';
import type { EvalMetrics, EvalResult } from '../reporters/events.js';
import { BEST_FOLDER, BestFolder, stampedAmong } from '../run/best-folder.js';
import type { Identity } from '../run/checkpoints/checkpoint-state.js';
import type { Checkpointer, Moment } from '../run/checkpoints/checkpointer.js';
import { EVAL_FILE, evaluationsIn, optionsOfRun, otherBestWarning } from '../run/outcome.js';
import type { RankTask } from '../run/rank-task.js';
import type { RunFolder } from '../run/run-folder.js';
import { isResultFile, saveResult } from '../run/trained-model.js';
import { isFolder, withIoErrors } from '../support/files.js';
import { Answers } from './answers.js';
import { exportFault } from './non-finite.js';
import { scoreExamples } from './score.js';
import type { StepRunner } from './step-runner.js';

export interface HeldOut {
  readonly examples: Examples;
  /** Losses compare only if their data has the same one. */
  fingerprint(run: Identity): string;
}

/** Even step 0 of an attempt that left no checkpoint is void, since nothing says that it had the same flags. */
export function forgetEvaluations(folder: RunFolder): void {
  const path = join(folder.path, EVAL_FILE);
  folder.onFirstRank('forget evaluations', () => withIoErrors(`remove ${path}`, () => rmSync(path, { force: true })));
}

/** Refuses a best/ that is not the run's to replace. */
export function checkOwnBest(settings: TrainSettings): void {
  const { out } = settings;
  const path = join(out, BEST_FOLDER);
  const before = optionsOfRun(out);
  const { keepBest, evalData, evalSplit } = before ?? {};
  // Such a run may have been killed before it logged its best model.
  const wasKeeping = keepBest && (evalData ?? evalSplit) && isFolder(path);
  // A model's files would pass for a user's in an adapter's folder, and the other way round.
  const isSameKind = !before || usesAdapter(before as AdapterSettings) === usesAdapter(settings);
  if (existsSync(path) && !(isSameKind && (wasKeeping || stampedAmong(out, evaluationsIn(out)))))
    throw badOption(
      `this run would replace ${path}, which it has no record of writing; move it elsewhere, or add ${option('keepBest', false)}`,
    );
}

/** By the figure that the objective names. */
function beats(objective: Objective, result: EvalResult, best: EvalMetrics | undefined): boolean {
  const { name, sign } = bestFigureOf(objective);
  const [value, toBeat] = [result[name], best?.[name]];
  if (typeof value !== 'number') {
    const fix = `return it among the figures of its loss, or name another in its \`best\``;
    throw new ShardlineError('objective', `the objective "${objective.name}" has no held-out figure "${name}"; ${fix}`);
  }
  return Number.isFinite(result.loss) && sign * value < (typeof toBeat === 'number' ? sign * toBeat : Infinity);
}

/**
 * Evaluates a run as it trains, and keeps its best model. All ranks call it at the same points. eval.jsonl is its whole
 * state: an evaluation is done once its line is there, and a resume makes up for one that is due and has none.
 */
export class Validation {
  readonly #bestFolder: BestFolder;
  readonly #fingerprint: string | undefined;
  readonly #bestSteps: number[];
  readonly #answers: Answers;
  #latest: EvalMetrics | undefined;
  #best: EvalMetrics | undefined;
  #hasWarnedOfBest = false;

  /** The folder must have forgotten the steps that the run will take again. */
  constructor(
    readonly task: RankTask<TrainSettings>,
    readonly decoder: PretrainedDecoder,
    readonly heldOut: HeldOut | undefined,
    readonly checkpointer: Checkpointer,
    identity: Identity,
  ) {
    const { folder } = checkpointer;
    const lines = folder.onFirstRank('evaluations', () => evaluationsIn(folder.path));
    this.#bestSteps = lines.filter(({ best }) => best).map(({ step }) => step);
    this.#latest = lines.at(-1);
    this.#best = lines.findLast(({ best }) => best);
    this.#answers = new Answers(task, decoder, heldOut?.examples, this.#latest?.step);
    this.#bestFolder = new BestFolder(folder.path, folder.checkpoints, (name) => isResultFile(task.settings, name));
    folder.onFirstRank('rewind the best model', () => this.#bestFolder.rewind(this.#bestSteps));
    this.#fingerprint = heldOut && folder.onFirstRank('held-out data', () => heldOut.fingerprint(identity));
    // Otherwise the first evaluation is about to replace best/.
    if (this.#best || !heldOut) this.#warnOfOtherBest();
    if (heldOut && this.#best) this.#checkStanding(this.#best);
  }

  /** Whether the run evaluates, and the last loss was not finite. */
  get isLatestBad(): boolean {
    return this.heldOut !== undefined && !Number.isFinite(this.#latest?.loss);
  }

  /** Evaluates if that is due after the runner's finished steps. A stop is honoured between any two waves. */
  async catchUp(runner: StepRunner, ends: { epoch: boolean; run: boolean }, moment: Moment): Promise<void> {
    const { heldOut, checkpointer, task } = this;
    const [{ step }, { evalEvery }] = [moment, task.settings];
    const isScheduled = evalEvery === undefined ? ends.epoch : step % evalEvery === 0;
    const isFirst = this.#latest?.data !== this.#fingerprint;
    if (!heldOut || this.#latest?.step === step || !(isFirst || isScheduled || ends.run)) return;
    const began = performance.now();
    const warn = (message: string): void => task.report({ type: 'warning', message });
    const result = await scoreExamples(runner.prepared, heldOut.examples, task, {
      betweenWaves: () => checkpointer.atBoundary(moment),
      onFault: (fault) => warn(`after step ${step}, the held-out ${fault}`),
    });
    // Whichever rank was told to stop says so again at the boundary.
    if (await this.#answers.give(step, runner.prepared, checkpointer.controls)) await checkpointer.atBoundary(moment);
    const isAhead = beats(runner.prepared.objective, result, this.#best);
    const fault = isAhead && exportFault(runner, task.settings);
    if (fault) warn(`the model of step ${step} does not count as the best: ${fault}`);
    const isBest = isAhead && !fault;
    const seconds = (performance.now() - began) / 1000;
    await this.#record({ step, ...result, seconds, data: this.#fingerprint, ...(isBest && { best: true }) });
    await checkpointer.atBoundary(moment);
  }

  /** Removes the former best models that no checkpoint can bring back. */
  prune(): void {
    this.checkpointer.folder.onFirstRank('prune best models', () => this.#bestFolder.prune(this.#bestSteps));
  }

  #checkStanding({ step, data }: EvalMetrics): void {
    const warn = (message: string): void => this.task.report({ type: 'warning', message });
    const { path } = this.#bestFolder;
    if (data !== this.#fingerprint) {
      this.#best = undefined;
      warn(`the held-out data is not that of the best evaluation, at step ${step}, so the best is chosen afresh`);
    } else if (this.task.settings.keepBest && this.task.group.rank === 0 && !existsSync(path)) {
      warn(`${path} is missing, and will be saved only when an evaluation beats that of step ${step}`);
    }
  }

  #warnOfOtherBest(): void {
    const { settings, group, report } = this.task;
    const message = group.rank === 0 && !this.#hasWarnedOfBest && otherBestWarning(settings.out, this.#best);
    if (!message) return;
    this.#hasWarnedOfBest = true;
    report({ type: 'warning', message });
  }

  async #record(metrics: EvalMetrics): Promise<void> {
    const { settings, group, report } = this.task;
    const { folder } = this.checkpointer;
    if (metrics.best && settings.keepBest) {
      // A checkpoint that is still being written may need the model that is beaten now.
      await this.checkpointer.settle();
      await this.checkpointer.persist(() => saveResult(this.decoder, settings, this.#bestFolder.candidate, { group }));
      await this.checkpointer.persist(() =>
        folder.onFirstRank('replace the best model', () => this.#bestFolder.promote(metrics, this.#bestSteps)),
      );
    }
    folder.appendEvaluation(metrics);
    this.#latest = metrics;
    if (metrics.best) {
      this.#best = metrics;
      this.#bestSteps.push(metrics.step);
      this.#warnOfOtherBest();
    }
    this.prune();
    report({ type: 'evaluation', metrics });
  }
}
