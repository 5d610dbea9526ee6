import { native } from '../../native/index.js';
import { withGradient } from '../function.js';
import type { Tensor } from '../tensor.js';
import type { LayerProducts } from './linear.js';
import { deliver, hostNumbers } from './product-support.js';

export function groupedProducts(counts: ArrayLike<number>): LayerProducts {
  const sizes = hostNumbers('groupedLinear', 'counts', counts);
  const apply =
    (transposed: boolean): LayerProducts['forward'] =>
    (rows, matrices, target) =>
      deliver(rows, target, (to) => native.groupedLinear(rows.handle, matrices.handle, transposed, sizes, to));
  return {
    forward: apply(true),
    inputGradient: apply(false),
    weightGradient: (x, dy, target) =>
      deliver(x, target, (to) => native.groupedWeightGradient(x.handle, dy.handle, sizes, to)),
  };
}

/**
 * Multiplies the first `counts[0]` rows of `x [rows, in]` by the first matrix of `weight [groups, out, in]`, the next
 * `counts[1]` by the second, and so on: `[rows, out]`. A group without rows gets a gradient of zeros.
 */
export function groupedLinear(x: Tensor, weight: Tensor, counts: ArrayLike<number>): Tensor {
  const products = groupedProducts(counts);
  return withGradient({
    name: 'groupedLinear',
    inputs: [x, weight],
    forward: ([needsX, needsWeight]) => ({
      output: products.forward(x, weight),
      saved: { x: needsWeight ? x : undefined, weight: needsX ? weight : undefined },
    }),
    backward: ({ grad, saved: { x, weight } }) => [
      (target) => weight && products.inputGradient(grad, weight, target),
      (target) => x && products.weightGradient(x, grad, target),
    ],
  });
}
