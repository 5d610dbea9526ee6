import { native } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import type { GradientTarget } from '../../autograd/graph.js';
import type { Tensor } from '../../tensor.js';
import { cast } from '../general/create.js';
import { type DropoutOptions, dropout } from '../layers/random.js';
import type { ExpertCounts } from '../support/expert-counts.js';
import { type GroupedOptions, groupedMatmuls, rowGroups } from './grouped-linear.js';
import { denseMatmuls } from './linear.js';

interface LowRankOptions extends Pick<GroupedOptions, 'independent'> {
  scale: number;
  /** Applied to `x`. */
  mask?: DropoutOptions;
  /** The rows of each group, if `a` and `b` are stacks with one matrix per group. */
  counts?: ExpertCounts | ArrayLike<number>;
}

/**
 * `scale × dropout(x)·aᵀ·bᵀ` for `a [rank, in]` and `b [out, rank]`, computed in the type of `x`. Besides the inputs,
 * only `[rows, rank]` is saved.
 * @internal
 */
export function lowRankProduct(x: Tensor, a: Tensor, b: Tensor, options: LowRankOptions): Tensor {
  const { scale, mask, counts } = options;
  const groups = counts && rowGroups(counts, x.device, options);
  const matmulsWith = (offsets?: Tensor) => (groups ? groupedMatmuls({ ...groups, offsets }) : denseMatmuls());
  const drop = (values: Tensor, rowKeys?: Tensor): Tensor =>
    mask && rowKeys ? dropout(values.reshape(x.shape), { ...mask, rowKeys }) : values;
  const scaled = (values: Tensor): Tensor => {
    native.scaleInto(values.handle, { value: scale });
    return values;
  };
  return withGradient({
    name: 'lowRankProduct',
    inputs: [x, a, b],
    forward() {
      const [rowKeys, offsets] = [mask?.rowKeys, groups?.offsets];
      const matmuls = matmulsWith(offsets);
      const narrow = scaled(matmuls.forward(drop(x, rowKeys), cast(a, x.dtype)));
      return { output: matmuls.forward(narrow, cast(b, x.dtype)), saved: { x, a, b, narrow, rowKeys, offsets } };
    },
    backward({ grad, saved: { x, a, b, narrow, rowKeys, offsets } }) {
      const matmuls = matmulsWith(offsets);
      const dNarrow = scaled(matmuls.inputGradient(grad, cast(b, x.dtype)));
      const spread = (target?: GradientTarget): Tensor => matmuls.inputGradient(dNarrow, cast(a, x.dtype), target);
      return [
        (target) => (mask ? drop(spread(), rowKeys) : spread(target)),
        (target) => matmuls.weightGradient(drop(x, rowKeys), dNarrow, target),
        (target) => matmuls.weightGradient(narrow, grad, target),
      ];
    },
  });
}
