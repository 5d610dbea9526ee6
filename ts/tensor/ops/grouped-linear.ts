import { native } from '../../native/index.js';
import { withGradient } from '../function.js';
import type { GradientTarget } from '../graph.js';
import type { Tensor } from '../tensor.js';
import { deliver, hostNumbers } from './product-support.js';

/**
 * Multiplies the first `counts[0]` rows of `x [rows, in]` by the first matrix of `weight [groups, out, in]`, the next
 * `counts[1]` by the second, and so on: `[rows, out]`. A group without rows gets a gradient of zeros.
 */
export function groupedLinear(x: Tensor, weight: Tensor, counts: ArrayLike<number>): Tensor {
  const sizes = hostNumbers('groupedLinear', 'counts', counts);
  const apply = (rows: Tensor, matrices: Tensor, transposed: boolean, target?: GradientTarget) =>
    deliver(rows, target, (to) => native.groupedLinear(rows.handle, matrices.handle, transposed, sizes, to));
  return withGradient({
    name: 'groupedLinear',
    inputs: [x, weight],
    forward: ([needsX, needsWeight]) => ({
      output: apply(x, weight, true),
      saved: { x: needsWeight ? x : undefined, weight: needsX ? weight : undefined },
    }),
    backward: ({ grad, saved: { x, weight } }) => [
      (target) => weight && apply(grad, weight, false, target),
      (target) => x && deliver(x, target, (to) => native.groupedWeightGradient(x.handle, grad.handle, sizes, to)),
    ],
  });
}
