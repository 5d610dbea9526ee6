import type { Tensor } from '../tensor/index.js';
import { addLayerNorm, addRmsNorm, layerNorm, rmsNorm } from '../tensor/ops/layers.js';
import { constant } from './initializers.js';
import { Module } from './module.js';
import { Parameter } from './parameter.js';

export interface NormOptions {
  /** 'rms' by default. A 'layer' norm also subtracts the mean, and has a bias. */
  kind?: 'rms' | 'layer';
  eps?: number;
}

/** Normalizes over the last dimension. */
export class Norm extends Module {
  readonly weight: Parameter;
  readonly bias: Parameter | undefined;
  readonly eps: number;

  constructor(size: number, { kind = 'rms', eps = 1e-5 }: NormOptions = {}) {
    super();
    this.weight = new Parameter([size], constant(1));
    this.bias = kind === 'layer' ? new Parameter([size], constant(0)) : undefined;
    this.eps = eps;
  }

  /** Adds and normalizes in one pass. */
  addAndCall(x: Tensor, residual: Tensor): readonly [normed: Tensor, sum: Tensor] {
    return this.withParameters(() =>
      this.bias
        ? addLayerNorm(x, residual, this.weight.value, this.bias.value, this.eps)
        : addRmsNorm(x, residual, this.weight.value, this.eps),
    );
  }

  protected forward(x: Tensor): Tensor {
    return this.bias
      ? layerNorm(x, this.weight.value, this.bias.value, this.eps)
      : rmsNorm(x, this.weight.value, this.eps);
  }
}
