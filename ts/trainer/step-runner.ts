import { type BatchItem, type Examples, pack } from '../data/index.js';
import { addInOrder } from '../distributed/counts.js';
import { exchangeJson } from '../distributed/exchange-json.js';
import type { Mesh } from '../distributed/mesh.js';
import { Accumulator } from '../optim/accumulator.js';
import type { Optimizer, Schedule } from '../optim/index.js';
import type { ShardedDecoder } from '../parallel/sharded-decoder.js';
import { memoryUse, scope, type Tensor, tensor } from '../tensor/index.js';
import { LaterValues } from '../tensor/later-values.js';
import * as ops from '../tensor/ops/general.js';
import type { StepSoFar } from './checkpoint-state.js';
import type { StepMetrics } from './events.js';
import { makeOptimizer, makeSchedule, peakRate } from './optimization.js';
import type { TrainSettings } from './options.js';
import type { Load } from './reporters/expert-balance.js';
import type { Resumed } from './resume.js';
import { tokensIn, type Wave } from './waves.js';

const addLoads = (a: number[][], b: Load): number[][] =>
  b.length === 0 ? a : b.map((layer, i) => layer.map((rows, expert) => rows + (a[i]?.[expert] ?? 0)));

/** Accumulates waves of microbatches, and turns them into optimizer steps. */
export class StepRunner implements Disposable {
  readonly optimizer: Optimizer;
  readonly schedule: Schedule;
  readonly window: Accumulator;
  /** The microbatches' loss sums, in order. They stay on the device until the step ends. */
  #lossTerms: Tensor | undefined;
  #expertLoad: number[][] = [];
  #inputTokens = 0;
  #seconds = 0;

  constructor(
    readonly model: ShardedDecoder,
    readonly mesh: Mesh,
    readonly examples: Examples,
    readonly settings: TrainSettings,
    steps: number,
    resumed?: Resumed,
  ) {
    this.schedule = makeSchedule(settings, steps);
    this.optimizer = (resumed?.optimizer ?? makeOptimizer(model.parameters(), settings, mesh.world)).keep();
    this.window = (resumed?.window ?? new Accumulator(model.parameters())).keep();
    if (!resumed) return;
    const { lossSum, expertLoad, inputTokens, seconds } = resumed.state.stepSoFar;
    this.schedule.position = resumed.state.step;
    this.#lossTerms = tensor([lossSum], { dtype: 'f64', device: settings.device }).keep();
    [this.#inputTokens, this.#seconds] = [inputTokens, seconds];
    if (mesh.data.rank === 0) this.#expertLoad = expertLoad;
  }

  /** The number of finished steps. */
  get step(): number {
    return this.schedule.position;
  }

  /** Collective. */
  stepSoFar(): StepSoFar {
    const { expertLoad } = this.#overRanks();
    return {
      lossSum: addInOrder(this.#lossTerms?.toArray() ?? []),
      expertLoad,
      inputTokens: this.#inputTokens,
      seconds: this.#seconds,
    };
  }

  runWave(wave: Wave): void {
    const began = performance.now();
    const { labelSmoothing, routerAuxLoss } = this.settings;
    const own: readonly BatchItem[] = wave[this.mesh.data.rank] ?? [];
    const onExpertLoad = (load: Load): void => {
      this.#expertLoad = addLoads(this.#expertLoad, load);
    };
    scope(() => {
      const loss = this.model.loss(this.mesh.lossContext(), pack(own, this.examples), {
        labelSmoothing,
        routerAuxLoss,
        onExpertLoad,
      });
      this.window.backward(loss);
      using before = this.#lossTerms;
      this.#lossTerms = ops.concat([...(before ? [before] : []), loss.rankSums('crossEntropy')]).keep();
    });
    this.#inputTokens += tokensIn(wave.flat(), this.examples);
    this.#seconds += (performance.now() - began) / 1000;
  }

  /** Updates the model, unless the step had no targets or its gradient is not finite. The schedule moves on anyway. */
  finishStep(): StepMetrics {
    const began = performance.now();
    const { factor } = this.schedule;
    // They arrive with the gradient's norm, so that the step waits for the device only once.
    using terms = this.#lossTerms && new LaterValues(this.#lossTerms);
    const { result, count } = scope(() => {
      const { gradients, count, empty } = this.window.finish();
      return { result: empty ? undefined : this.optimizer.step(gradients, { lrFactor: factor }), count: Number(count) };
    });
    this.schedule.advance();
    const lossSum = addInOrder(terms?.read() ?? []);
    const { expertLoad, peakMemory } = this.#overRanks();
    const seconds = this.#seconds + (performance.now() - began) / 1000;
    const metrics: StepMetrics = {
      step: this.schedule.position,
      loss: result ? lossSum / count : null,
      gradNorm: result?.gradNorm ?? null,
      lr: peakRate(this.settings) * factor,
      tokens: count,
      seconds,
      tokensPerSecond: this.#inputTokens / seconds,
      peakMemory,
      ...(result?.applied === false && { skipped: true }),
      ...(expertLoad.length > 0 && { expertLoad }),
    };
    this.#lossTerms?.dispose();
    [this.#lossTerms, this.#expertLoad, this.#inputTokens, this.#seconds] = [undefined, [], 0, 0];
    return metrics;
  }

  [Symbol.dispose](): void {
    this.#lossTerms?.dispose();
    this.window.dispose();
    this.optimizer.dispose();
  }

  /** What each rank knows on the host, in one exchange. */
  #overRanks(): { expertLoad: number[][]; peakMemory: number } {
    const own = { load: this.#expertLoad, peak: memoryUse(this.settings.device).peak };
    const all = exchangeJson(this.mesh.data, 'the expert load and the memory', own);
    return {
      expertLoad: all.map(({ load }) => load).reduce(addLoads),
      peakMemory: Math.max(...all.map(({ peak }) => peak)),
    };
  }
}
