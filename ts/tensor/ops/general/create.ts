import { checkOptions, native } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { defaultDevice } from '../../device.js';
import { type Device, type DType, type Shape, Tensor } from '../../tensor.js';
import { handleOf } from '../support/arguments.js';

/** A tensor serves as options too, to make another of its type on its device. */
export interface CreateOptions {
  /** The type of the elements. */
  readonly dtype?: DType;
  /** By default the one of `setDefaultDevice`. */
  readonly device?: Device;
}

const CREATE_OPTIONS = ['dtype', 'device'] as const;
const RANGE_OPTIONS = ['step', ...CREATE_OPTIONS] as const;

/** A tensor, its spec, and the range that an initializer is given all have further fields by right. */
const describesTensor = (options: CreateOptions): boolean =>
  options?.dtype !== undefined && ('shape' in options || 'length' in options);

function filled(op: string, shape: Shape, value: number, options: CreateOptions = {}): Tensor {
  if (!describesTensor(options)) checkOptions(op, options, CREATE_OPTIONS);
  const { dtype = 'f32', device = defaultDevice() } = options;
  return new Tensor(native.full(shape as number[], value, dtype, device));
}

/** A tensor of one value, by default f32. */
export function full(shape: Shape, value: number, options?: CreateOptions): Tensor {
  return filled('full', shape, value, options);
}

/** A tensor of zeros, by default f32. */
export const zeros = (shape: Shape, options?: CreateOptions): Tensor => filled('zeros', shape, 0, options);

/** A tensor of ones, by default f32. */
export const ones = (shape: Shape, options?: CreateOptions): Tensor => filled('ones', shape, 1, options);

/** Options of `arange`. */
export interface RangeOptions extends CreateOptions {
  /** 1 by default. */
  readonly step?: number;
}

/** The numbers from `start` up to, and not including, `end`. By default they are i32 if all are whole, or else f32. */
export function arange(start: number, end: number, options: RangeOptions = {}): Tensor {
  if (!describesTensor(options)) checkOptions('arange', options, RANGE_OPTIONS);
  const { step = 1, dtype, device = defaultDevice() } = options;
  const natural = Number.isInteger(start) && Number.isInteger(step) ? 'i32' : 'f32';
  return new Tensor(native.arange(start, end, step, dtype ?? natural, device));
}

/** A copy in memory of its own, which no optimizer step changes. The gradient passes; clone `x.detach()` for none. */
export function clone(x: Tensor): Tensor {
  const handle = handleOf('clone', x);
  return withGradient({
    name: 'clone',
    inputs: [x],
    forward: () => ({ output: new Tensor(native.cast(handle, x.dtype)) }),
    backward: ({ grad }) => [grad],
  });
}

/**
 * Converts to another type; for the same type, nothing is copied. Floats round to the nearest float, but toward zero to
 * an integer, within the range of its type and with NaN as zero.
 */
export function cast(x: Tensor, dtype: DType): Tensor {
  const handle = handleOf('cast', x);
  if (x.dtype === dtype) return x.reshape(x.shape);
  return withGradient({
    name: 'cast',
    inputs: [x],
    forward: () => ({ output: new Tensor(native.cast(handle, dtype)) }),
    // The backward pass converts a gradient to the type that it is kept in.
    backward: ({ grad }) => [grad],
  });
}

/** Copies to another device; on the same device, nothing is copied. The gradient comes back to the device of `x`. */
export function to(x: Tensor, device: Device): Tensor {
  const handle = handleOf('to', x);
  const source = x.device;
  if (source === device) return x.reshape(x.shape);
  return withGradient({
    name: 'to',
    inputs: [x],
    forward: () => ({ output: new Tensor(native.toDevice(handle, device)) }),
    backward: ({ grad }) => [new Tensor(native.toDevice(grad.handle, source))],
  });
}
