import { native, ShardlineError } from '../../native/index.js';
import { withGradient } from '../function.js';
import { Tensor } from '../tensor.js';
import { asMatrix, multiply, sumRows } from './product-support.js';

export interface LinearOptions {
  /** The weight's shape: `[out, in]` by default, or `[in, out]` as in GPT-2. */
  weightLayout?: 'out-in' | 'in-out';
}

/** `x [..., in]` times a weight, plus `bias [out]`: `[..., out]`. */
export function linear(
  x: Tensor,
  weight: Tensor,
  bias?: Tensor,
  { weightLayout = 'out-in' }: LinearOptions = {},
): Tensor {
  const outIn = weightLayout === 'out-in';
  if (!outIn && weightLayout !== 'in-out') {
    throw new ShardlineError('argument', `linear: weightLayout is "${weightLayout}"; use "out-in" or "in-out"`);
  }
  return withGradient({
    name: 'linear',
    inputs: [x, weight, bias],
    forward: ([needsX, needsWeight]) => ({
      output: new Tensor(native.linear(x.handle, weight.handle, outIn, bias?.handle)),
      saved: { x: needsWeight ? x : undefined, weight: needsX ? weight : undefined },
    }),
    backward: ({ grad, saved: { x, weight } }) => {
      const dy = asMatrix(grad);
      return [
        (target) => weight && multiply([dy, false], [weight, !outIn], target),
        (target) => x && multiply([outIn ? dy : asMatrix(x), true], [outIn ? asMatrix(x) : dy, false], target),
        (target) => sumRows(dy, target),
      ];
    },
  });
}
