import { full } from '../tensor/ops/general.js';
import { randomKey, randomNormal, randomUniform } from '../tensor/ops/layers.js';
import type { Initializer } from './parameter.js';

/** Every element is `value`. */
export function constant(value: number): Initializer {
  return ({ length, dtype, device }) => full([length], value, { dtype, device });
}

/** Normally distributed. An element depends only on the seed, the parameter's path and its own position. */
export function normal(std: number, mean = 0): Initializer {
  return ({ start, length, device, seed, path }) =>
    randomNormal([length], { key: randomKey(seed, path), start, mean, std, device });
}

/** Uniformly distributed, and keyed like `normal`. */
export function uniform(low: number, high: number): Initializer {
  return ({ start, length, device, seed, path }) =>
    randomUniform([length], { key: randomKey(seed, path), start, low, high, device });
}

/** PyTorch's default for a linear layer's weight and bias. */
export function defaultLinear(inputs: number): Initializer {
  const bound = 1 / Math.sqrt(Math.max(inputs, 1));
  return uniform(-bound, bound);
}
