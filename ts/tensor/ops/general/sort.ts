// Orders along one dimension. NaN counts as the greatest value, and of equal values the lower index comes first.
import { checkOptions, native, ShardlineError } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { scope } from '../../ownership.js';
import { Tensor } from '../../tensor.js';
import { lineOf } from '../support/arguments.js';

/** Options of `sort` and `argsort`. */
export interface SortOptions {
  /** Puts the greatest value first. */
  descending?: boolean;
}

/** Options of `topK`. */
export interface TopKOptions {
  /** With false, the least values are taken, the least first. */
  largest?: boolean;
}

/** What `sort` and `topK` return. */
export interface Sorted {
  /** In order. Each one's gradient goes back to where it came from. */
  readonly values: Tensor;
  /** Where each value was along the dimension, as i64. */
  readonly indices: Tensor;
}

const SORT_OPTIONS = ['descending'] as const;
const TOP_K_OPTIONS = ['largest'] as const;

/** The first `count` values in the order along `dim`; by default all. */
function ordered(name: string, x: Tensor, dim: number, descending: boolean, count?: number): Sorted {
  return scope(() => {
    const { values: line, along } = lineOf(name, x, dim);
    const length = line.dim(along);
    if (count !== undefined && count > length) {
      throw new ShardlineError('shape', `${name}: k is ${count}, but dimension ${dim} of ${x} has only ${length}`);
    }
    const indices = new Tensor(native.argsort(line.handle, along, count ?? length, descending));
    const values = withGradient({
      name,
      inputs: [x],
      forward: () => ({ output: new Tensor(native.gather(line.handle, along, indices.handle)), saved: { indices } }),
      backward: ({ grad, saved }) => [
        new Tensor(native.scatterAdd(length, along, saved.indices.handle, grad.handle, true)),
      ],
    });
    const shape = x.shape.length === 0 && count !== 0 ? [] : indices.shape;
    return { values: values.reshape(shape), indices: indices.reshape(shape) };
  });
}

/** Sorts along `dim`, the least first. The sort is stable, and NaN counts as the greatest value. */
export function sort(x: Tensor, dim = -1, options?: SortOptions): Sorted {
  checkOptions('sort', options, SORT_OPTIONS);
  return ordered('sort', x, dim, options?.descending ?? false);
}

/** The `indices` of `sort` alone. */
export function argsort(x: Tensor, dim = -1, options?: SortOptions): Tensor {
  checkOptions('argsort', options, SORT_OPTIONS);
  return scope(() => {
    const { values, along } = lineOf('argsort', x, dim);
    const handle = native.argsort(values.handle, along, values.dim(along), options?.descending ?? false);
    return new Tensor(handle).reshape(x.shape);
  });
}

/** The `k` greatest values along `dim`, the greatest first. NaN counts as the greatest, and the lower index wins a tie. */
export function topK(x: Tensor, k: number, dim = -1, options?: TopKOptions): Sorted {
  checkOptions('topK', options, TOP_K_OPTIONS);
  if (!Number.isInteger(k) || k < 0) {
    throw new ShardlineError('argument', `topK: k is ${k}, but must be a whole number that is not negative`);
  }
  return ordered('topK', x, dim, options?.largest ?? true, k);
}
