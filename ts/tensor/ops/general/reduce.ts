import { checkOptions, ShardlineError } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { isFloat, type Shape, sizeOf, type Tensor } from '../../tensor.js';
import { handleOf, resolveDim } from '../support/arguments.js';
import * as raw from '../support/raw.js';
import { div, mul, sub } from './binary.js';
import { cast } from './create.js';
import { eq, logicalOr, ne, where } from './logic.js';
import { exp } from './unary.js';

/** One dimension or several; negative numbers count from the end. Undefined means all. */
export type Dims = number | readonly number[] | undefined;

/** Options of the reductions. */
export interface ReduceOptions {
  /** Leaves the reduced dimensions in the result, with size 1. */
  keepDims?: boolean;
}

const OPTIONS = ['keepDims'] as const;

/** `grad` and `y` have size 1 in the reduced dimensions, so that they broadcast against the input. */
type Rule =
  | { keeps: false; gradient(grad: Tensor, shape: Shape, count: number): Tensor }
  | { keeps: true; gradient(grad: Tensor, x: Tensor, y: Tensor, dims: number[]): Tensor };

/** Equal extremes share the gradient. A NaN is the extreme wherever there is one. */
const extreme: Rule = {
  keeps: true,
  gradient(grad, x, y, dims) {
    const chosen = logicalOr(eq(x, y), ne(x, x));
    const precise = cast(grad, grad.dtype === 'f64' ? 'f64' : 'f32');
    const share = div(precise, cast(raw.reduce('sum', chosen, dims, true), precise.dtype));
    return where(chosen, cast(share, grad.dtype), 0);
  },
};

type Differentiable = Exclude<raw.ReductionName, 'argmax'>;

const RULES: Record<Differentiable, Rule> = {
  sum: { keeps: false, gradient: (grad, shape) => raw.broadcastTo(grad, shape) },
  mean: { keeps: false, gradient: (grad, shape, count) => raw.broadcastTo(div(grad, count), shape) },
  max: extreme,
  min: extreme,
  logSumExp: {
    keeps: true,
    // Normalizing again removes the error of rounding `y`, which is large in a half type.
    gradient(grad, x, y, dims) {
      const terms = exp(sub(x, y));
      return mul(terms, div(grad, raw.reduce('sum', terms, dims, true)));
    },
  },
};

function resolveDims(op: string, x: Tensor, dims: Dims): number[] {
  handleOf(op, x);
  return dims === undefined ? [...x.shape.keys()] : [dims].flat().map((dim) => resolveDim(op, x, dim));
}

function reduction(name: Differentiable): (x: Tensor, dims?: Dims, options?: ReduceOptions) => Tensor {
  const rule = RULES[name];
  return (x, over, options = {}) => {
    checkOptions(name, options, OPTIONS);
    const { keepDims = false } = options;
    const dims = resolveDims(name, x, over);
    const { shape, size } = x;
    return withGradient({
      name,
      inputs: [x],
      forward() {
        const output = raw.reduce(name, x, dims, keepDims);
        return { output, saved: rule.keeps ? { x, y: output } : {} };
      },
      backward({ grad, saved }) {
        const kept = shape.map((length, dim) => (dims.includes(dim) ? 1 : length));
        if (!rule.keeps) return [rule.gradient(grad.reshape(kept), shape, size / grad.size)];
        return [saved.x && saved.y && rule.gradient(grad.reshape(kept), saved.x, saved.y.reshape(kept), dims)];
      },
    });
  };
}

/** The sum over `dims`. Half types are summed in f32; integers and bool give i64. */
export const sum = reduction('sum');
/** The mean of floats over `dims`. */
export const mean = reduction('mean');
/** The greatest value over `dims`, or NaN if there is one. Equal values share the gradient. */
export const max = reduction('max');
/** The least value over `dims`, or NaN if there is one. Equal values share the gradient. */
export const min = reduction('min');
/** log(Σ eˣ) over `dims`, without overflow. */
export const logSumExp = reduction('logSumExp');

/** The first position of the greatest value, as i64. Over several dimensions, it counts through them row-major. */
export function argmax(x: Tensor, dims?: Dims, options?: ReduceOptions): Tensor {
  checkOptions('argmax', options, OPTIONS);
  return raw.reduce('argmax', x, resolveDims('argmax', x, dims), options?.keepDims ?? false);
}

/** Options of `variance`. */
export interface VarianceOptions extends ReduceOptions {
  /** The squares' sum is divided by their number less this: 1 by default, for a sample, or 0 for a whole population. */
  correction?: number;
}

const VARIANCE_OPTIONS = ['correction', ...OPTIONS] as const;

/** `x` less its mean, in f32 or f64. The second pass removes the first mean's rounding, which can exceed the spread. */
function deviations(x: Tensor, dims: number[]): Tensor {
  const centred = (values: Tensor) => sub(values, raw.reduce('mean', values, dims, true));
  using wide = cast(x, x.dtype === 'f64' ? 'f64' : 'f32');
  using rough = centred(wide);
  return centred(rough);
}

/** The variance of floats over `dims`. With no more values than `correction`, it is NaN or infinite. */
export function variance(x: Tensor, dims?: Dims, options: VarianceOptions = {}): Tensor {
  checkOptions('variance', options, VARIANCE_OPTIONS);
  const { correction = 1, keepDims = false } = options;
  handleOf('variance', x);
  const { shape } = x;
  const over = shape.length === 0 && (dims === 0 || dims === -1) ? [] : resolveDims('variance', x, dims);
  if (!isFloat(x.dtype)) throw new ShardlineError('dtype', `variance: x is ${x.dtype}; cast it to a float type`);
  if (!Number.isFinite(correction)) {
    throw new ShardlineError('argument', `variance: correction is ${correction}, but must be a finite number`);
  }
  const freedom = Math.max(0, sizeOf(over.map((dim) => x.dim(dim))) - correction);
  return withGradient({
    name: 'variance',
    inputs: [x],
    forward() {
      const squares = raw.reduce('sum', raw.unary('square', deviations(x, over)), over, keepDims);
      return { output: cast(div(squares, freedom), x.dtype), saved: { x } };
    },
    backward({ grad, saved }) {
      const spread = deviations(saved.x, over);
      const kept = grad.reshape(shape.map((length, dim) => (over.includes(dim) ? 1 : length)));
      return [mul(spread, mul(cast(kept, spread.dtype), 2 / freedom))];
    },
  });
}
