import { exchangeJson } from '../distributed/job/exchange-json.js';
import type { Group } from '../distributed/job/group.js';
import type { WaveLoss } from '../objectives/prepared.js';
import { addTerms, type Sums } from '../objectives/sums.js';
import type { StepSoFar } from '../run/checkpoints/checkpoint-state.js';
import { type Device, memoryUse, type Tensor } from '../tensor/index.js';
import { LaterValues } from '../tensor/later-values.js';
import * as ops from '../tensor/ops/general.js';
import { addLoads, ExpertLoad } from './expert-load.js';

/** What the waves of one step have given so far, but for their gradients. */
export class StepTally implements Disposable {
  inputTokens = 0;
  seconds = 0;
  /** Those that a checkpoint held, or else those of the step's samples. */
  #firstSums: Sums = { loss: 0 };
  /** The later terms of the sums, in order. They stay on the device until the step ends. */
  #terms: Tensor | undefined;
  readonly #keys: string[] = [];
  readonly expertLoad: ExpertLoad;

  constructor(
    readonly group: Group,
    readonly device: Device,
    resumed?: StepSoFar,
  ) {
    this.expertLoad = new ExpertLoad(group.rank === 0 ? resumed?.expertLoad : []);
    if (!resumed) return;
    this.#firstSums = { loss: resumed.lossSum, ...resumed.sums };
    [this.inputTokens, this.seconds] = [resumed.inputTokens, resumed.seconds];
  }

  /** Before any wave. */
  startFrom(sums: Sums): void {
    this.#firstSums = { loss: 0, ...sums };
  }

  addLoss({ terms, keys }: WaveLoss): void {
    using before = this.#terms;
    this.#terms = ops.concat([...(before ? [before] : []), terms]).keep();
    this.#keys.push(...keys);
  }

  /** Starts the load on its way to the host, and the terms, for `sumsOf`. */
  download(): LaterValues | undefined {
    this.expertLoad.download();
    return this.#terms && new LaterValues(this.#terms);
  }

  sumsOf(terms: LaterValues | undefined): Sums {
    return addTerms(this.#firstSums, this.#keys, (terms?.read() as Float64Array | undefined) ?? []);
  }

  /** Collective. All ranks' figures, in one exchange. */
  overRanks(): { expertLoad: number[][]; peakMemory: number } {
    const own = { load: this.expertLoad.read(), peak: memoryUse(this.device).peak };
    const all = exchangeJson(this.group, 'the expert load and the memory', own);
    return {
      expertLoad: all.map(({ load }) => load).reduce(addLoads),
      peakMemory: Math.max(...all.map(({ peak }) => peak)),
    };
  }

  /** Collective. For a checkpoint. */
  soFar(): StepSoFar {
    const { inputTokens, seconds } = this;
    const { loss: lossSum = 0, ...sums } = addTerms(this.#firstSums, this.#keys, this.#terms?.toArray() ?? []);
    return { lossSum, sums, expertLoad: this.overRanks().expertLoad, inputTokens, seconds };
  }

  [Symbol.dispose](): void {
    this.#terms?.dispose();
    this.expertLoad[Symbol.dispose]();
  }
}
