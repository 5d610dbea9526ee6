import type { BatchItem, Examples } from '../data/index.js';
import { dealWaves, tokensIn, type Wave } from '../data/waves.js';
import type { Mesh } from '../distributed/mesh.js';
import { keepsGradients } from '../distributed/sharding/keep-whole.js';
import type { ShardedDecoder } from '../models/sharded/sharded-decoder.js';
import type { MicrobatchSetup } from '../objectives/microbatch.js';
import type { PreparedObjective, WaveLoss } from '../objectives/prepared.js';
import { asDataSet, type Samples, sumsOfSamples } from '../objectives/samples.js';
import { figuresOf } from '../objectives/sums.js';
import { Accumulator } from '../optim/accumulator.js';
import type { Optimizer, Schedule } from '../optim/index.js';
import type { TrainSettings } from '../options/options.js';
import type { StepMetrics } from '../reporters/events.js';
import type { StepSoFar } from '../run/checkpoints/checkpoint-state.js';
import { describeSamples, type StepSamples, storedSamples } from '../run/checkpoints/stored-samples.js';
import { makeOptimizer, makeSchedule, peakLearningRate } from '../run/optimization.js';
import type { Resumed } from '../run/resume/resume.js';
import { Gradients, scope } from '../tensor/index.js';
import { describeGradient, firstBad, placesOf, weightClauses, withBadLoss, worstGradient } from './non-finite.js';
import { StepTally } from './step-tally.js';

/** From here on, a gradient's square overflows in f32. */
const HUGE_GRADIENT = 2 ** 64;

/** Accumulates waves of microbatches, and turns them into optimizer steps. */
export class StepRunner implements Disposable {
  readonly model: ShardedDecoder;
  readonly mesh: Mesh;
  readonly optimizer: Optimizer;
  readonly schedule: Schedule;
  readonly accumulator: Accumulator;
  /** What the items of the step point into: the training data, or else the step's samples. */
  examples: Examples;
  /** Of the step that is under way. Sampling again might give others, to which its finished waves would not belong. */
  samples: StepSamples | undefined;
  #tally: StepTally;

  constructor(
    readonly prepared: PreparedObjective,
    readonly training: Examples,
    readonly settings: TrainSettings,
    steps: number,
    resumed?: Resumed,
  ) {
    const { model, mesh } = prepared;
    [this.model, this.mesh, this.examples] = [model, mesh, training];
    this.schedule = makeSchedule(settings, steps);
    this.schedule.position = resumed?.state.step ?? 0;
    this.optimizer = (resumed?.optimizer ?? makeOptimizer(model.model, settings, mesh.world)).keep();
    this.accumulator = (resumed?.window ?? new Accumulator(model.parameters())).keep();
    this.#tally = new StepTally(mesh.data, settings.device, resumed?.state.stepSoFar);
    this.samples = resumed && storedSamples(resumed.state, resumed.sampleWords);
  }

  /** The number of finished steps. */
  get step(): number {
    return this.schedule.position;
  }

  /** Collective. */
  stepSoFar(): StepSoFar {
    return { ...this.#tally.soFar(), sampled: this.samples && describeSamples(this.samples) };
  }

  /** Has the objective sample for the next step's batch. */
  async sample(batch: readonly BatchItem[]): Promise<Samples> {
    const began = performance.now();
    const { microBatchTokens } = this.settings;
    const samples = await this.prepared.sample(batch, this.training, { step: this.step + 1, microBatchTokens });
    this.samples = { examples: samples.examples, leftOut: samples.leftOut ?? 0, used: 0 };
    this.#tally.startFrom(sumsOfSamples(samples));
    this.#tally.seconds += (performance.now() - began) / 1000;
    return samples;
  }

  /** The items to run for a batch of the training data. Those are its samples, if it has some. */
  itemsOf(batch: readonly BatchItem[]): readonly BatchItem[] {
    if (!this.samples) return batch;
    const { examples, items } = asDataSet(this.samples.examples, batch, this.training);
    this.examples = examples;
    return items;
  }

  /** `isLast` says that the step ends with it. */
  runWave(wave: Wave, isLast: boolean): void {
    const [began, tally] = [performance.now(), this.#tally];
    scope(() => tally.addLoss(this.#accumulate(wave, isLast, (layers) => tally.expertLoad.add(layers))));
    this.samples &&= { ...this.samples, used: this.samples.used + wave.flat().length };
    tally.inputTokens += tokensIn(wave.flat(), this.examples);
    tally.seconds += (performance.now() - began) / 1000;
  }

  /**
   * Updates the model, unless the step's count is 0 or its gradient is not finite. The schedule moves on anyway.
   * `fault` says where in the model and in `batch`, the step's items, the loss or the gradient is not finite.
   */
  finishStep(batch: readonly BatchItem[]): { metrics: StepMetrics; fault?: string } {
    const began = performance.now();
    const { factor } = this.schedule;
    using tally = this.#tally;
    this.#tally = new StepTally(tally.group, tally.device);
    const leftOut = this.samples?.leftOut ?? 0;
    this.samples = undefined;
    // They arrive with the gradient's norm, so that the step waits for the device only once.
    using terms = tally.download();
    const { result, count, worst } = scope(() => {
      if (leftOut > 0) this.accumulator.add(new Gradients(), { count: leftOut });
      const { gradients, count, empty } = this.accumulator.finish();
      const result = empty ? undefined : this.optimizer.step(gradients, { lrFactor: factor });
      const worst = result?.applied === false ? describeGradient(worstGradient(this, gradients)) : undefined;
      return { result, count: Number(count), worst };
    });
    this.schedule.advance();
    const sums = tally.sumsOf(terms);
    const { expertLoad, peakMemory } = tally.overRanks();
    const seconds = tally.seconds + (performance.now() - began) / 1000;
    const metrics: StepMetrics = {
      step: this.schedule.position,
      loss: result ? (sums.loss ?? 0) / count : null,
      ...figuresOf(sums, count),
      gradNorm: result?.gradNorm ?? null,
      lr: peakLearningRate(this.settings) * factor,
      tokens: sums.targets ?? count,
      seconds,
      tokensPerSecond: tally.inputTokens / seconds,
      peakMemory,
      ...(result?.applied === false && { skipped: true }),
      ...(expertLoad.length > 0 && { expertLoad }),
    };
    if (!worst && Number.isFinite(metrics.loss ?? 0)) return { metrics };
    const clauses = [worst ?? [], this.#blameExamples(batch, worst !== undefined), weightClauses(this)];
    return { metrics, fault: clauses.flat().join('; ') };
  }

  /** Collective. The first few of the step's items whose loss is not finite. */
  withBadLoss(items: readonly BatchItem[]): BatchItem[] {
    return withBadLoss(this.prepared, items, this.examples, true);
  }

  [Symbol.dispose](): void {
    this.#tally[Symbol.dispose]();
    this.accumulator.dispose();
    this.optimizer.dispose();
  }

  #accumulate(wave: Wave, isLast: boolean, onExpertCounts?: MicrobatchSetup['onExpertCounts']): WaveLoss {
    const own = this.prepared.lossOf(wave[this.mesh.batches.rank] ?? [], this.examples, {
      isTraining: true,
      onExpertCounts,
      window: this.accumulator,
    });
    this.accumulator.defersReductions = !isLast && keepsGradients(this.model.keepsWhole);
    this.accumulator.backward(own.loss);
    return own;
  }

  /** Runs a step's examples again. If it was skipped, they meet the same weights and the same dropout. */
  #blameExamples(batch: readonly BatchItem[], wasSkipped: boolean): string {
    const { examples, mesh, settings, accumulator } = this;
    const byLoss = this.withBadLoss(batch);
    if (byLoss.length > 0) return `the loss is not finite on ${placesOf(byLoss, examples)}`;
    const hasBadGradient = (items: readonly BatchItem[]): boolean => {
      const waves = dealWaves(items, examples, mesh.batches.size, settings);
      for (const wave of waves) scope(() => void this.#accumulate(wave, wave === waves.at(-1)));
      return !(scope(() => worstGradient(this, accumulator.finish().gradients).magnitude) < HUGE_GRADIENT);
    };
    const byGradient = wasSkipped ? firstBad(batch, hasBadGradient) : [];
    if (byGradient.length > 0) return `the first example to give such a gradient is ${placesOf(byGradient, examples)}`;
    return `no example does that by itself, and the step has ${placesOf(batch, examples)}`;
  }
}
