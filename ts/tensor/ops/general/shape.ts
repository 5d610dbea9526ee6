// Ops that rearrange elements. Tensors are always contiguous, so these copy. Negative dimensions count from the end.
import { native, ShardlineError } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { scope } from '../../ownership.js';
import { type Shape, sameShape, Tensor } from '../../tensor.js';
import { handleOf, resolveDim } from '../support/arguments.js';
import * as raw from '../support/raw.js';
import { zeros } from './create.js';

const resized = (shape: Shape, dim: number, size: number): Shape => shape.map((old, i) => (i === dim ? size : old));

/** One function per consecutive part of `x`, which copies that part. */
function cuts(x: Tensor, sizes: readonly number[], dim: number): (() => Tensor)[] {
  let end = 0;
  return sizes.map((size) => {
    const start = end;
    end += size;
    return () => new Tensor(native.slice(x.handle, dim, start, start + size));
  });
}

function firstOf(op: string, parts: readonly Tensor[]): Tensor {
  if (Array.isArray(parts) && parts.every((part) => part instanceof Tensor) && parts[0]) return parts[0];
  throw new ShardlineError('argument', `${op}: expected an array of one or more tensors`);
}

/** The positions from `start` up to `end` along `dim`. Negative ones count from the end; none may lie outside. */
export function slice(x: Tensor, dim: number, start: number, end?: number): Tensor {
  const along = resolveDim('slice', x, dim);
  const [{ shape }, length] = [x, x.dim(along)];
  const resolve = (position: number): number => {
    if (position < -length)
      throw new ShardlineError('index', `slice: ${position} is not within dimension ${dim} of ${x}`);
    return position < 0 ? position + length : position;
  };
  const [from, to] = [resolve(start), resolve(end ?? length)];
  return withGradient({
    name: 'slice',
    inputs: [x],
    forward: () => ({ output: new Tensor(native.slice(x.handle, along, from, to)) }),
    backward({ grad }) {
      const padding = (size: number) => zeros(resized(shape, along, size), grad);
      return [concat([padding(from), grad, padding(length - to)], along)];
    },
  });
}

/** Cuts `x` along `dim` into parts of the given sizes, which must add up to its own. */
export function split<const Sizes extends readonly number[]>(
  x: Tensor,
  sizes: Sizes,
  dim = 0,
): { -readonly [K in keyof Sizes]: Tensor } {
  const along = resolveDim('split', x, dim);
  const { shape, dtype, device } = x;
  const whole = Array.isArray(sizes) && sizes.every((size) => Number.isInteger(size) && size >= 0);
  if (!whole || sizes.reduce((total, size) => total + size, 0) !== x.dim(along)) {
    throw new ShardlineError(
      'shape',
      `split: the sizes [${sizes}] must be a list that adds up to dimension ${dim} of ${x}`,
    );
  }
  const shapes = sizes.map((size) => resized(shape, along, size));
  const parts = withGradient({
    name: 'split',
    inputs: [x],
    forward: () => ({ output: cuts(x, sizes, along).map((cut) => cut()) }),
    backward: ({ grad }) => [
      concat(
        shapes.map((part, i) => grad[i] ?? zeros(part, { dtype, device })),
        along,
      ),
    ],
  });
  return parts as { -readonly [K in keyof Sizes]: Tensor };
}

/** Joins tensors of one type along `dim`. */
export function concat(parts: readonly Tensor[], dim = 0): Tensor {
  const along = resolveDim('concat', firstOf('concat', parts), dim);
  const handles = parts.map((part) => part.handle);
  const sizes = parts.map((part) => part.shape[along] ?? 0);
  return withGradient({
    name: 'concat',
    inputs: parts,
    forward: () => ({ output: new Tensor(native.concat(handles, along)) }),
    backward: ({ grad }) => cuts(grad, sizes, along),
  });
}

/** Joins tensors of one shape and type along a new dimension. */
export function stack(parts: readonly Tensor[], dim = 0): Tensor {
  const first = firstOf('stack', parts);
  const along = resolveDim('stack', first, dim, 1);
  const odd = parts.find((part) => !sameShape(part.shape, first.shape) || part.dtype !== first.dtype);
  if (odd) {
    const code = odd.dtype === first.dtype ? 'shape' : 'dtype';
    throw new ShardlineError(code, `stack: ${first} and ${odd} must have the same type and shape`);
  }
  const shape = [...first.shape.slice(0, along), 1, ...first.shape.slice(along)];
  return scope(() =>
    concat(
      parts.map((part) => part.reshape(shape)),
      along,
    ),
  );
}

/** Dimension `i` of the result is dimension `order[i]` of `x`. */
export function permute(x: Tensor, order: readonly number[]): Tensor {
  const dims = [order].flat().map((dim) => resolveDim('permute', x, dim));
  return withGradient({
    name: 'permute',
    inputs: [x],
    forward: () => ({ output: new Tensor(native.permute(handleOf('permute', x), dims)) }),
    backward: ({ grad }) => [
      permute(
        grad,
        dims.map((_, dim) => dims.indexOf(dim)),
      ),
    ],
  });
}

/** Swaps two dimensions, by default the last two. */
export function transpose(x: Tensor, first = -2, second = -1): Tensor {
  const [a, b] = [resolveDim('transpose', x, first), resolveDim('transpose', x, second)];
  const order = [...x.shape.keys()];
  [order[a], order[b]] = [b, a];
  return permute(x, order);
}

/** Repeats `x` along its dimensions of size 1, and along new leading ones. */
export function broadcastTo(x: Tensor, shape: Shape): Tensor {
  return withGradient({
    name: 'broadcastTo',
    inputs: [x],
    forward: () => ({ output: raw.broadcastTo(x, shape) }),
    backward: ({ grad }) => [raw.sumTo(grad, x.shape)],
  });
}
