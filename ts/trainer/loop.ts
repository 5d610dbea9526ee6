import type { Batches, BatchItem } from '../data/index.js';
import { remainingWaves } from '../data/waves.js';
import { keepsGradients } from '../distributed/sharding/keep-whole.js';
import { notSaved } from '../models/weights/magnitude.js';
import { option, ShardlineError } from '../native/index.js';
import type { StepMetrics } from '../reporters/events.js';
import { Trace } from '../reporters/trace.js';
import type { CheckpointState } from '../run/checkpoints/checkpoint-state.js';
import type { Checkpointer, Moment } from '../run/checkpoints/checkpointer.js';
import { wordsOfSamples } from '../run/checkpoints/stored-samples.js';
import { resultName } from '../run/trained-model.js';
import { tensor } from '../tensor/index.js';
import { exportFault, placesOf } from './non-finite.js';
import type { StepRunner } from './step-runner.js';
import type { Validation } from './validation.js';

const MAX_SKIPPED_IN_A_ROW = 5;
/** A run whose samples have had no signal warns after so many steps. Sparse rewards may yet give one. */
const PATIENT_STEPS = 3;

/** What is the same in all checkpoints of one start. */
type RunFacts = Pick<
  CheckpointState,
  'identity' | 'options' | 'modelFolder' | 'steps' | 'processor' | 'kernels' | 'keptWhole'
>;

/** Takes a run from its data position to its last step. */
export class TrainingLoop {
  #position: number;
  #skippedInARow: number;
  #withoutSignal: string | undefined;

  constructor(
    readonly runner: StepRunner,
    readonly batches: Batches,
    readonly checkpointer: Checkpointer,
    readonly validation: Validation,
    readonly facts: RunFacts,
    resumed: CheckpointState | undefined,
  ) {
    this.#position = resumed?.position ?? 0;
    this.#skippedInARow = resumed?.skippedInARow ?? 0;
    this.#withoutSignal = resumed?.withoutSignal;
    if (!(resumed?.stepSoFar.samples && runner.samples)) return;
    // In that form of a checkpoint, the position has moved on with the samples.
    const { used } = batches.locate(this.#position);
    [this.#position, runner.samples] = [this.#position - used, { ...runner.samples, used }];
  }

  /** The examples that all ranks have used. */
  get position(): number {
    return this.#position;
  }

  async run(): Promise<void> {
    const { runner, checkpointer } = this;
    const { mesh, settings, prepared } = runner;
    using trace = settings.profile ? new Trace(settings.out, mesh.world.rank) : undefined;
    if (prepared.objective.sample) checkpointer.folder.rewindSamples(runner.step + (runner.samples ? 1 : 0));
    prepared.signals = checkpointer.controls.signals;
    try {
      await this.#evaluate();
      while (runner.step < this.facts.steps) {
        await this.#takeStep((name, body) => (trace ? trace.span(name, body) : body()));
        await this.#evaluate();
      }
    } catch (error) {
      await checkpointer.endWith(error, () => this.moment());
    }
    await this.#checkResult();
  }

  moment(): Moment {
    const { model, optimizer, schedule, accumulator, step, samples } = this.runner;
    const progress = {
      ...{ step, position: this.#position },
      ...{ skippedInARow: this.#skippedInARow, withoutSignal: this.#withoutSignal },
    };
    return {
      step,
      microbatches: samples || accumulator.microbatches > 0 ? accumulator.microbatches : undefined,
      isSuspect: this.#skippedInARow > 0,
      isBulky: accumulator.microbatches > 0 && keepsGradients(model.keepsWhole),
      training: () => ({
        ...{ model, optimizer, schedule, window: accumulator },
        state: { ...this.facts, ...progress, stepSoFar: this.runner.stepSoFar() },
        tensors: samples && { samples: tensor(wordsOfSamples(samples), { device: 'cpu' }) },
      }),
    };
  }

  /** Or the rest of one. */
  async #takeStep(traced: Trace['span']): Promise<void> {
    const { runner, checkpointer } = this;
    const { batch, used } = runner.prepared.objective.sample
      ? await this.#sampledBatch()
      : this.#batchAt(this.#position);
    const end = this.#position - used + batch.length;
    const [items, done] = [runner.itemsOf(batch), runner.samples?.used ?? used];
    const waves = remainingWaves(items, done, runner.examples, runner.mesh.batches.size, runner.settings);
    for (const wave of waves) {
      const isLast = wave === waves.at(-1);
      traced('microbatch', () => runner.runWave(wave, isLast));
      if (isLast) break;
      if (!runner.samples) this.#position += wave.flat().length;
      await checkpointer.atBoundary(this.moment());
    }
    this.#position = end;
    await this.#recordStep(traced('optimizer step', () => runner.finishStep(items)));
    await checkpointer.atBoundary(this.moment());
  }

  #batchAt(position: number): { batch: readonly BatchItem[]; used: number } {
    const { step, used } = this.batches.locate(position);
    return { batch: this.batches.batch(step), used };
  }

  /** The step's prompts, once they have samples. Those of a checkpoint hold even if the batch size has changed since. */
  async #sampledBatch(): Promise<{ batch: readonly BatchItem[]; used: 0 }> {
    const kept = this.runner.samples?.examples.length;
    const prompts: BatchItem[] = [];
    do {
      const { batch, used } = this.#batchAt(this.#position + prompts.length);
      prompts.push(...batch.slice(used));
    } while (prompts.length < (kept ?? 0));
    if (kept === undefined) await this.#sample(prompts);
    return { batch: prompts.slice(0, kept), used: 0 };
  }

  async #sample(batch: readonly BatchItem[]): Promise<void> {
    const { runner, checkpointer } = this;
    const step = runner.step + 1;
    const { lines = [], withoutSignal } = await runner.sample(batch);
    checkpointer.folder.appendSamples(step, lines);
    if (step === 1 || this.#withoutSignal !== undefined) this.#withoutSignal = withoutSignal;
    if (this.#withoutSignal !== undefined && step === PATIENT_STEPS && step < this.facts.steps)
      checkpointer.report({
        type: 'warning',
        message: `there has been nothing to learn from so far: ${withoutSignal}`,
      });
    await checkpointer.atBoundary(this.moment());
  }

  #evaluate(): Promise<void> {
    const { runner } = this;
    const ends = { epoch: this.#position % runner.training.length === 0, run: runner.step === this.facts.steps };
    return this.validation.catchUp(runner, ends, this.moment());
  }

  /** Fails a run whose model may not be exported. Its checkpoint is saved, and replaces no older one. */
  async #checkResult(): Promise<void> {
    const { runner, checkpointer } = this;
    const unlearned =
      this.#withoutSignal && `it has learned nothing, since no step had a signal: ${this.#withoutSignal}`;
    const fault = unlearned ?? exportFault(runner, runner.settings) ?? (await this.#lossFault());
    if (!fault) return;
    await checkpointer.saveNow({ ...this.moment(), isSuspect: true });
    const { settings, step } = runner;
    const sequel = settings.checkpoints ? '. The checkpoints are kept, for `shardline export`' : '';
    throw notSaved(resultName(settings), `after step ${step}, ${fault}${sequel}`);
  }

  /** Whether the finished model is known to give a loss that is not finite on the run's own data. */
  async #lossFault(): Promise<string | undefined> {
    const { runner, validation } = this;
    const fix = `Lower ${option('lr')}, or export an earlier checkpoint`;
    if (validation.isLatestBad) return `its held-out loss is not finite. ${fix}`;
    if (this.#skippedInARow === 0) return undefined;
    const { batch } = this.#batchAt(this.#position - 1);
    if (runner.prepared.objective.sample) await runner.sample(batch);
    const bad = runner.withBadLoss(runner.itemsOf(batch));
    runner.samples = undefined;
    return bad.length > 0 ? `its loss is not finite on ${placesOf(bad, runner.examples)}. ${fix}` : undefined;
  }

  async #recordStep({ metrics, fault }: { metrics: StepMetrics; fault?: string }): Promise<void> {
    this.checkpointer.folder.appendMetrics(metrics);
    this.checkpointer.report({ type: 'step', metrics, steps: this.facts.steps });
    this.#countSkipped(metrics, fault);
    if (this.#skippedInARow < MAX_SKIPPED_IN_A_ROW) return;
    await this.checkpointer.settle();
    const fix = `lower ${option('lr')} or add ${option('warmupSteps')}, and start from weights that are sound: a new run, or an earlier checkpoint`;
    const problem = `the gradient was not finite in ${MAX_SKIPPED_IN_A_ROW} steps in a row`;
    throw new ShardlineError('state', `${problem}; ${fix}. In step ${metrics.step}, ${fault}`);
  }

  /** Warns of a step that updated nothing, or whose loss is not finite. */
  #countSkipped({ step, loss, skipped }: StepMetrics, fault: string | undefined): void {
    const warn = (message: string): void => this.checkpointer.report({ type: 'warning', message });
    if (loss === null) warn(`step ${step} has no targets, so it updates nothing`);
    else this.#skippedInARow = skipped ? this.#skippedInARow + 1 : 0;
    if (skipped) warn(`step ${step} was skipped, because its gradient is not finite: ${fault}`);
    else if (fault) warn(`step ${step} has a finite gradient, but no finite loss: ${fault}`);
  }
}
