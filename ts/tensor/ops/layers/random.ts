import { checkOptions, native } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { defaultDevice } from '../../device.js';
import { type Device, type DType, type Shape, Tensor } from '../../tensor.js';

/** The key of the random numbers that `name`, such as a parameter's, draws under `seed`. */
export function randomKey(seed: number, name: string): bigint {
  return native.randomKey(seed, name);
}

/** One key per token (i64 `[tokens]`), so that its dropout masks do not depend on how it is packed or on which rank. */
export function rowKeys(
  exampleIds: ArrayLike<number>,
  positions: ArrayLike<number>,
  device: Device = defaultDevice(),
): Tensor {
  return new Tensor(native.rowKeys(new Float64Array(exampleIds), new Float64Array(positions), device));
}

/** What decides a dropout mask. */
export interface DropoutOptions {
  /** The chance that an element is dropped. */
  probability: number;
  /** From `randomKey`. Each use in a model needs its own. */
  key: bigint;
  /** From `rowKeys`. */
  rowKeys: Tensor;
}

/** @internal */
export const DROPOUT_OPTIONS = ['probability', 'key', 'rowKeys'] as const;

/** Zeroes elements of `x [tokens, ...]` and scales up the rest. The backward pass makes the mask again. */
export function dropout(x: Tensor, options: DropoutOptions): Tensor {
  checkOptions('dropout', options, DROPOUT_OPTIONS);
  const { probability, key, rowKeys } = options;
  if (probability === 0) return x.reshape(x.shape);
  const drop = (values: Tensor, rows: Tensor) =>
    new Tensor(native.dropout(values.handle, probability, key, rows.handle));
  return withGradient({
    name: 'dropout',
    inputs: [x],
    forward: () => ({ output: drop(x, rowKeys), saved: { rowKeys } }),
    backward: ({ grad, saved }) => [drop(grad, saved.rowKeys)],
  });
}

/** Options of `randomNormal` and `randomUniform`. */
export interface RandomOptions {
  /** From `randomKey`. */
  key: bigint;
  /** Element `i` depends only on `key` and `start + i`, so any shard of a tensor can be made alone. */
  start?: number;
  /** f32 (the default), or bf16 or f16, which round the f32 values. */
  dtype?: DType;
  /** By default the one of `setDefaultDevice`. */
  device?: Device;
}

const RANDOM_OPTIONS = ['key', 'start', 'dtype', 'device'] as const;
const NORMAL_OPTIONS = [...RANDOM_OPTIONS, 'mean', 'std'] as const;
const UNIFORM_OPTIONS = [...RANDOM_OPTIONS, 'low', 'high'] as const;

function rangeOf(shape: Shape, { key, start = 0, dtype = 'f32', device = defaultDevice() }: RandomOptions) {
  return { key, start, shape: [...shape], dtype, device };
}

/** Normal values; standard ones by default. */
export function randomNormal(shape: Shape, options: RandomOptions & { mean?: number; std?: number }): Tensor {
  checkOptions('randomNormal', options, NORMAL_OPTIONS);
  return new Tensor(native.randomNormal(rangeOf(shape, options), options.mean ?? 0, options.std ?? 1));
}

/** Uniform values from `low` (0) up to `high` (1). Only rounding can reach `high`. */
export function randomUniform(shape: Shape, options: RandomOptions & { low?: number; high?: number }): Tensor {
  checkOptions('randomUniform', options, UNIFORM_OPTIONS);
  return new Tensor(native.randomUniform(rangeOf(shape, options), options.low ?? 0, options.high ?? 1));
}
