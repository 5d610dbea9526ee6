import { native } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { sizeOf, Tensor } from '../../tensor.js';
import { zeros } from '../general/create.js';
import { asMatrix } from '../support/gemm.js';

/**
 * Cuts the last dimension of `x` into parts of these widths, and applies `rotary` to the heads in the first
 * `rotation.parts` of them. On a GPU that is one pass.
 * @internal
 */
export function splitColumns(
  x: Tensor,
  widths: readonly number[],
  rotation?: { readonly angles: Tensor; readonly parts: number },
): readonly Tensor[] {
  const { dtype, device } = x;
  const leading = x.shape.slice(0, -1);
  const by = (angles?: Tensor) => angles && rotation && { angles: angles.handle, parts: rotation.parts };
  return withGradient({
    name: 'splitColumns',
    inputs: [x],
    forward: () => ({
      output: native
        .splitColumns(asMatrix(x).handle, [...widths], by(rotation?.angles))
        .map((handle, i) => new Tensor(handle).view(0, [...leading, widths[i] as number])),
      saved: { angles: rotation?.angles },
    }),
    backward({ grad, saved }) {
      const parts = widths.map((width, i) => asMatrix(grad[i] ?? zeros([sizeOf(leading), width], { dtype, device })));
      const handles = parts.map(({ handle }) => handle);
      return [new Tensor(native.joinColumns(handles, by(saved.angles)))];
    },
  });
}
