import { native } from '../../native/index.js';
import { withGradient } from '../function.js';
import type { GradientTarget } from '../graph.js';
import type { Tensor } from '../tensor.js';
import { cast } from './create.js';
import { type GroupedOptions, groupedProducts } from './grouped-linear.js';
import { denseProducts } from './linear.js';
import { type DropoutOptions, dropout } from './random.js';

export interface LowRankOptions extends GroupedOptions {
  scale: number;
  /** Applied to `x`. */
  mask?: DropoutOptions;
  /** The rows of each group, if `a` and `b` are stacks with one matrix per group. */
  counts?: ArrayLike<number>;
}

/**
 * `base + scale × dropout(x)·aᵀ·bᵀ` for `a [rank, in]` and `b [out, rank]`, computed in the type of `x`. The sum is
 * written over `base`, which nothing else may use. Besides the inputs, only `[rows, rank]` is saved.
 */
export function addLowRank(base: Tensor, x: Tensor, a: Tensor, b: Tensor, options: LowRankOptions): Tensor {
  const { scale, mask, counts } = options;
  const products = counts ? groupedProducts(counts, options) : denseProducts();
  const drop = (values: Tensor, rowKeys?: Tensor): Tensor =>
    mask && rowKeys ? dropout(values.reshape(x.shape), { ...mask, rowKeys }) : values;
  const scaled = (values: Tensor): Tensor => {
    native.scaleInto(values.handle, { value: scale });
    return values;
  };
  return withGradient({
    name: 'addLowRank',
    inputs: [base, x, a, b],
    forward() {
      const rowKeys = mask?.rowKeys;
      const narrow = scaled(products.forward(drop(x, rowKeys), cast(a, x.dtype)));
      products.forward(narrow, cast(b, x.dtype), { existing: base, dtype: base.dtype });
      return { output: base, saved: { x, a, b, narrow, rowKeys } };
    },
    backward({ grad, saved: { x, a, b, narrow, rowKeys } }) {
      const dNarrow = scaled(products.inputGradient(grad, cast(b, x.dtype)));
      const spread = (target?: GradientTarget): Tensor => products.inputGradient(dNarrow, cast(a, x.dtype), target);
      return [
        grad,
        (target) => (mask ? drop(spread(), rowKeys) : spread(target)),
        (target) => products.weightGradient(drop(x, rowKeys), dNarrow, target),
        (target) => products.weightGradient(narrow, grad, target),
      ];
    },
  });
}
