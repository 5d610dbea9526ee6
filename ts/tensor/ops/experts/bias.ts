import { native } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { Tensor } from '../../tensor.js';
import { rowGroups } from '../matmul/grouped-linear.js';
import type { ExpertCounts } from '../support/expert-counts.js';

/**
 * Adds the first row of `bias [groups, width]` to the first `counts[0]` rows of `x`, and so on. The sum is written over
 * `x`, which nothing else may use.
 * @internal
 */
export function addGroupBias(x: Tensor, bias: Tensor, counts: ExpertCounts | ArrayLike<number>): Tensor {
  const groups = rowGroups(counts, x.device);
  const groupsWith = (offsets?: Tensor) => ({ ...groups, offsets: offsets?.handle });
  return withGradient({
    name: 'addGroupBias',
    inputs: [x, bias],
    forward() {
      native.addGroupBias(x.handle, bias.handle, groupsWith(groups.offsets));
      return { output: x, saved: { offsets: groups.offsets } };
    },
    backward: ({ grad, saved }) => [
      grad,
      ({ existing }) => {
        const sums = existing?.dtype === 'f32' ? existing : undefined;
        const fresh = native.sumGroupRows(grad.handle, groupsWith(saved.offsets), sums?.handle);
        return fresh === null ? sums : new Tensor(fresh);
      },
    ],
  });
}
