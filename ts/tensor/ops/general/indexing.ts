// Indices are i32 or i64 tensors. One that is negative or too large is an error.
import { native } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { Tensor } from '../../tensor.js';
import { handleOf, resolveDim } from '../support/arguments.js';

const ADJOINTS = { indexSelect: 'indexAddToZeros', gather: 'scatterAdd' } as const;

function pick(name: keyof typeof ADJOINTS, x: Tensor, dim: number, indices: Tensor): Tensor {
  const along = resolveDim(name, x, dim);
  const length = x.dim(along);
  return withGradient({
    name,
    inputs: [x],
    forward: () => ({ output: new Tensor(native[name](x.handle, along, handleOf(name, indices))), saved: { indices } }),
    backward: ({ grad, saved }) => [
      new Tensor(native[ADJOINTS[name]](length, along, saved.indices.handle, grad.handle)),
    ],
  });
}

/** The slices of `x` along `dim` at a list of indices, which may repeat. */
export const indexSelect = (x: Tensor, dim: number, indices: Tensor): Tensor => pick('indexSelect', x, dim, indices);

/**
 * Takes each element's position along `dim` from `indices`: for `dim` 1, `result[i][j] = x[i][indices[i][j]]`. In the
 * other dimensions, `indices` has the shape of `x`.
 */
export const gather = (x: Tensor, dim: number, indices: Tensor): Tensor => pick('gather', x, dim, indices);

/** A copy of `x` in which slice `i` of `source` is added to slice `indices[i]`, along `dim` and in a fixed order. */
export function indexAdd(x: Tensor, dim: number, indices: Tensor, source: Tensor): Tensor {
  const along = resolveDim('indexAdd', x, dim);
  const handles = [handleOf('indexAdd', indices), handleOf('indexAdd', source)] as const;
  return withGradient({
    name: 'indexAdd',
    inputs: [x, source],
    forward: () => ({ output: new Tensor(native.indexAdd(x.handle, along, ...handles)), saved: { indices } }),
    backward: ({ grad, saved }) => [grad, () => indexSelect(grad, along, saved.indices)],
  });
}
