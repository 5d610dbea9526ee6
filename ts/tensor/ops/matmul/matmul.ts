import { checkOptions } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import type { GradientTarget } from '../../autograd/graph.js';
import type { Tensor } from '../../tensor.js';
import { asMatrix, type Factor, multiply, sumRows } from '../support/gemm.js';

/** Options of `matmul`. */
export interface MatmulOptions {
  /** Swaps the last two dimensions of `a`, without a copy. */
  transposeA?: boolean;
  /** Likewise for `b`. */
  transposeB?: boolean;
}

const OPTIONS = ['transposeA', 'transposeB'] as const;

/** The gradient `left · right` of an input. One that all of a batch shares gets the sum over the batch. */
function gradient(shared: boolean, left: Factor, right: Factor, target: GradientTarget): Tensor {
  if (!shared) return multiply(left, right, target);
  // Where both sides are summed over their rows, the batch is just more rows.
  if (left[1] && !right[1]) return multiply([asMatrix(left[0]), true], [asMatrix(right[0]), false], target);
  return sumRows(asMatrix(multiply(left, right, { dtype: target.dtype, existing: undefined }), 2), target);
}

/** `a [..., rows, depth] · b [..., depth, columns]`. The leading sizes are equal, or one side is a single matrix. */
export function matmul(a: Tensor, b: Tensor, options: MatmulOptions = {}): Tensor {
  checkOptions('matmul', options, OPTIONS);
  const { transposeA = false, transposeB = false } = options;
  const extraInA = a.shape.length - b.shape.length;
  return withGradient({
    name: 'matmul',
    inputs: [a, b],
    forward: ([needsA, needsB]) => ({
      output: multiply([a, transposeA], [b, transposeB]),
      saved: { a: needsB ? a : undefined, b: needsA ? b : undefined },
    }),
    backward: ({ grad, saved: { a, b } }) => [
      (target) =>
        b &&
        (transposeA
          ? gradient(extraInA < 0, [b, transposeB], [grad, true], target)
          : gradient(extraInA < 0, [grad, false], [b, !transposeB], target)),
      (target) =>
        a &&
        (transposeB
          ? gradient(extraInA > 0, [grad, true], [a, transposeA], target)
          : gradient(extraInA > 0, [a, !transposeA], [grad, false], target)),
    ],
  });
}
