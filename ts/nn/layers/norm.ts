import { checkOptions } from '../../native/index.js';
import { copyOf, redoable } from '../../tensor/autograd/redo.js';
import { checkChoice } from '../../tensor/choices.js';
import type { Tensor } from '../../tensor/index.js';
import { add, cast } from '../../tensor/ops/general.js';
import { addLayerNorm, addRmsNorm, layerNorm, rmsNorm } from '../../tensor/ops/layers.js';
import { constant } from '../initializers.js';
import { Module } from '../module.js';
import { Parameter } from '../parameter.js';

/** Options of `Norm`. */
export interface NormOptions {
  /** 'rms' by default. A 'layer' norm also subtracts the mean, and has a bias. */
  kind?: 'rms' | 'layer';
  /** Added under the square root; 1e-5 by default. */
  eps?: number;
}

/** Normalizes over the last dimension. */
export class Norm extends Module {
  /** [size], which starts at 1. */
  readonly weight: Parameter;
  /** Only a layer norm has one. */
  readonly bias: Parameter | undefined;
  /** Added under the square root. */
  readonly eps: number;
  /** @internal Whether the backward pass computes the result again. The input must then never be a parameter. */
  redoes = false;

  constructor(size: number, options: NormOptions = {}) {
    checkOptions('Norm', options, ['kind', 'eps']);
    const { kind = 'rms', eps = 1e-5 } = options;
    checkChoice('Norm', 'kind', kind, ['rms', 'layer']);
    super();
    this.weight = new Parameter([size], constant(1));
    this.bias = kind === 'layer' ? new Parameter([size], constant(0)) : undefined;
    this.eps = eps;
  }

  /** @internal Adds and normalizes in one pass. */
  addAndCall(x: Tensor, residual: Tensor): readonly [normed: Tensor, sum: Tensor] {
    return this.withParameters(() => {
      const [normed, sum] = this.bias
        ? addLayerNorm(x, residual, this.gain(), this.bias.value, this.eps)
        : addRmsNorm(x, residual, this.gain(), this.eps);
      return [this.#redoable(normed, sum), sum] as const;
    });
  }

  /** Takes and gives [..., size]. */
  protected forward(x: Tensor): Tensor {
    return this.#redoable(this.#normalize(x, this.gain(), this.bias?.value), x);
  }

  /** @internal What the normalized rows are multiplied by. */
  protected gain(): Tensor {
    return this.weight.value;
  }

  #normalize(x: Tensor, weight: Tensor, bias?: Tensor): Tensor {
    return bias ? layerNorm(x, weight, bias, this.eps) : rmsNorm(x, weight, this.eps);
  }

  #redoable(normed: Tensor, x: Tensor): Tensor {
    if (!this.redoes) return normed;
    const inputs = (): Tensor[] => [x, copyOf(this.gain()), ...(this.bias ? [copyOf(this.bias.value)] : [])];
    return redoable(normed, inputs, (input, weight, bias) => this.#normalize(input, weight, bias));
  }
}

/** A norm that multiplies by `1 + weight`, as Gemma's do. Its weight starts at 0. */
export class ZeroCenteredNorm extends Norm {
  constructor(size: number, options: NormOptions = {}) {
    super(size, options);
    this.weight.reset({ initializer: constant(0) });
  }

  /** @internal In f32, since bf16 has only steps of 1/128 above 1. */
  protected override gain(): Tensor {
    return add(cast(this.weight.value, 'f32'), 1);
  }
}
