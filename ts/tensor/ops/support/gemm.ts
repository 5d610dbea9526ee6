import { type Handle, type MatmulOut, native, ShardlineError } from '../../../native/index.js';
import type { GradientTarget } from '../../autograd/graph.js';
import { sizeOf, Tensor } from '../../tensor.js';

/** A tensor, and whether its last two dimensions count as swapped. */
export type Factor = readonly [tensor: Tensor, transposed: boolean];

/** `[outputs, inputs]` */
export type MatrixShape = readonly [number, number];

/** The three matmuls of a linear layer, without gradients. Each is added to its target's `existing`, if there is one. */
export interface LinearMatmuls {
  forward(x: Tensor, weight: Tensor, target?: GradientTarget): Tensor;
  inputGradient(dy: Tensor, weight: Tensor, target?: GradientTarget): Tensor;
  weightGradient(x: Tensor, dy: Tensor, target?: GradientTarget): Tensor;
}

/** Where a matmul of tensors like `input` goes. Matmuls do not mix f64 with the other types, so the engine converts then. */
export function destinationOf(input: Tensor, target: GradientTarget | undefined): MatmulOut {
  const usable = (target?.dtype === 'f64') === (input.dtype === 'f64') ? target : undefined;
  return { dtype: usable?.dtype ?? input.dtype, addTo: usable?.existing?.handle };
}

/** Runs a native matmul of tensors like `input`: adds it to the target's gradient if there is one, or makes one. */
export function deliver(
  input: Tensor,
  target: GradientTarget | undefined,
  matmul: (destination: MatmulOut) => Handle | null,
): Tensor {
  const fresh = matmul(destinationOf(input, target));
  return fresh === null ? (target?.existing as Tensor) : new Tensor(fresh);
}

export function multiply(a: Factor, b: Factor, target?: GradientTarget): Tensor {
  return deliver(a[0], target, (destination) => native.matmul(a[0].handle, a[1], b[0].handle, b[1], destination));
}

/** A matrix whose columns are the last `trailing` dimensions. It may be `x` itself. */
export function asMatrix(x: Tensor, trailing = 1): Tensor {
  if (trailing === 1 && x.shape.length === 2) return x;
  return x.view(0, [sizeOf(x.shape.slice(0, -trailing)), sizeOf(x.shape.slice(-trailing))]);
}

/** The sum of a matrix's rows, as a matmul so that it can be added to a gradient of a wider type. */
export function sumRows(matrix: Tensor, target: GradientTarget): Tensor {
  const ones = new Tensor(native.full([1, matrix.dim(0)], 1, matrix.dtype, matrix.device));
  return multiply([ones, false], [matrix, false], target);
}

/** A copy, so that the backward pass sees the values that the forward pass saw. */
export function hostNumbers(op: string, name: string, values: ArrayLike<number>): Float64Array {
  if (values instanceof Int32Array || values instanceof Float64Array) return new Float64Array(values);
  if (typeof values === 'object' && Number.isInteger(values?.length)) return Float64Array.from(values, Number);
  throw new ShardlineError('argument', `${op}: ${name} must be an array of numbers on the host, but is ${values}`);
}
