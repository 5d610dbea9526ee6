import { checkOptions } from '../native/index.js';
import type { Lora } from '../nn/adapters/lora.js';
import type { TrainedRows } from '../nn/adapters/trained-rows.js';
import { normal } from '../nn/initializers.js';
import { times } from '../nn/layers/block.js';
import type { RowKeys } from '../nn/layers/dropout.js';
import type { Norm } from '../nn/layers/norm.js';
import { Module } from '../nn/module.js';
import { Parameter } from '../nn/parameter.js';
import type { Accumulator } from '../optim/accumulator.js';
import { scope, type Tensor } from '../tensor/index.js';
import { cast, div, mul, tanh } from '../tensor/ops/general.js';
import { summedCrossEntropy, type UntemperedOptions } from '../tensor/ops/matmul/cross-entropy.js';
import { linear } from '../tensor/ops/matmul.js';
import { multiply } from '../tensor/ops/support/gemm.js';
import type { DecoderConfig, HeadParts } from './decoder-parts.js';

export const HEAD_TENSOR = 'lm_head.weight';

/** `softcap · tanh(logits / softcap)`, which is rounded to their type only once. */
export const capped = (logits: Tensor, softcap?: number): Tensor =>
  softcap ? scope(() => cast(mul(tanh(div(cast(logits, 'f32'), softcap)), softcap), logits.dtype)) : logits;

/** @internal In f32, and without a gradient. */
export const wideLogits = (rows: Tensor, weight: Tensor, softcap?: number): Tensor =>
  capped(multiply([rows, false], [weight, true], { dtype: 'f32', existing: undefined }), softcap);

/** @internal */
export type EarlySums = Pick<Accumulator, 'earlySum'>;

/** The last norm and the output weight. Calling it gives logits. */
export class Head extends Module<[hidden: Tensor, keys?: RowKeys]> {
  /** Comes before the projection. */
  readonly norm: Norm;
  /** [vocabulary, hidden], or in a reward model [1, hidden]. */
  readonly weight: Parameter;
  /** @internal What transformers calls the weight. */
  readonly tensorName: string = HEAD_TENSOR;
  /** If there is one, each logit z becomes `softcap · tanh(z / softcap)`. */
  readonly softcap: number | undefined;
  /** @internal Of an adapter: rows in place of the weight's. They are the embedding's if those are tied too. */
  trainedRows: TrainedRows | undefined;
  /** @internal Of an adapter. */
  lora: Lora | undefined;
  readonly #scale: number | undefined;

  /** @internal */
  constructor(config: DecoderConfig, parts: HeadParts, embedding: Parameter) {
    checkOptions("a decoder's head", parts, ['norm', 'scale', 'softcap']);
    super();
    this.norm = parts.norm;
    this.weight = config.tied ? embedding : new Parameter(embedding.shape, normal(config.initializerRange));
    this.#scale = parts.scale;
    this.softcap = parts.softcap;
  }

  /** Gives `use` the rows and the weight whose product is the logits before any `softcap`, so that it need not form them all. */
  project<T>(hidden: Tensor, use: (rows: Tensor, weight: Tensor) => T, keys?: RowKeys): T {
    return this.#withWeight(hidden, (rows, weight) => use(...(this.lora?.widen(rows, weight, keys) ?? [rows, weight])));
  }

  /** @internal For a loss on what `project` gives: the window's sum that may take the weight's gradient at once. */
  earlySumIn(window: EarlySums | undefined): Tensor | undefined {
    return this.lora || this.trainedRows ? undefined : window?.earlySum(this.weight);
  }

  /** @internal `linearCrossEntropy` of what `project` gives. With a `window`, it must go into that one's loss as it is. */
  crossEntropy(hidden: Tensor, labels: Int32Array, given: UntemperedOptions, keys?: RowKeys, window?: EarlySums) {
    const { trainedRows, lora, weight, softcap } = this;
    const options = { ...given, softcap };
    if (trainedRows && !lora && !(softcap && given.labelSmoothing))
      return this.withParameters(() => trainedRows.crossEntropy(this.#normed(hidden), weight.value, labels, options));
    const loss = (rows: Tensor, whole: Tensor) =>
      summedCrossEntropy(rows, whole, labels, options, this.earlySumIn(window));
    return this.project(hidden, loss, keys);
  }

  /**
   * @internal The logits that a loss sees, in f32 and without a gradient. On the CPU they have its bits. An adapter's
   * widened weight is left in `held` for later calls; its owner disposes of that before the weights change.
   */
  exactLogits(hidden: Tensor, held?: { weight?: Tensor }): Tensor {
    const { lora, softcap } = this;
    if (!lora || !held) return this.project(hidden, (rows, weight) => wideLogits(rows, weight, softcap));
    return this.#withWeight(hidden, (rows, weight) => {
      held.weight ??= lora.widenWeight(weight).keep();
      return wideLogits(lora.widenRows(rows), held.weight, softcap);
    });
  }

  /** Takes [tokens, hidden], and gives [tokens, vocabulary]. */
  protected forward(hidden: Tensor, keys?: RowKeys): Tensor {
    return this.project(hidden, (rows, weight) => capped(linear(rows, weight), this.softcap), keys);
  }

  #normed(hidden: Tensor): Tensor {
    return times(this.norm.call(hidden), this.#scale);
  }

  #withWeight<T>(hidden: Tensor, use: (rows: Tensor, weight: Tensor) => T): T {
    return this.withParameters(() => {
      const [rows, { value }] = [this.#normed(hidden), this.weight];
      return this.trainedRows ? this.trainedRows.inTable(value, (weight) => use(rows, weight)) : use(rows, value);
    });
  }
}
