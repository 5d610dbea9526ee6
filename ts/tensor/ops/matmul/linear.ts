import { checkOptions, native, ShardlineError } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { Tensor } from '../../tensor.js';
import { asMatrix, type LinearMatmuls, multiply, sumRows } from '../support/gemm.js';

/** Options of `linear`. */
export interface LinearOptions {
  /** The weight's shape: `[out, in]` by default, or `[in, out]` as in GPT-2. */
  weightLayout?: 'out-in' | 'in-out';
}

const OPTIONS = ['weightLayout'] as const;

function matmulsFor(outIn: boolean): LinearMatmuls {
  return {
    forward: (x, weight, target) => multiply([asMatrix(x), false], [weight, outIn], target),
    inputGradient: (dy, weight, target) => multiply([asMatrix(dy), false], [weight, !outIn], target),
    weightGradient: (x, dy, target) =>
      multiply([asMatrix(outIn ? dy : x), true], [asMatrix(outIn ? x : dy), false], target),
  };
}

const [OUT_IN, IN_OUT] = [matmulsFor(true), matmulsFor(false)];

/** @internal */
export const denseMatmuls = (outIn = true): LinearMatmuls => (outIn ? OUT_IN : IN_OUT);

/** `x [..., in]` times a weight, plus `bias [out]`: `[..., out]`. */
export function linear(x: Tensor, weight: Tensor, bias?: Tensor, options: LinearOptions = {}): Tensor {
  checkOptions('linear', options, OPTIONS);
  const { weightLayout = 'out-in' } = options;
  const outIn = weightLayout === 'out-in';
  if (!outIn && weightLayout !== 'in-out') {
    throw new ShardlineError('argument', `linear: weightLayout is "${weightLayout}"; use "out-in" or "in-out"`);
  }
  return withGradient({
    name: 'linear',
    inputs: [x, weight, bias],
    forward: (needs) => ({
      output: new Tensor(native.linear(x.handle, weight.handle, outIn, bias?.handle)),
      saved: { x: needs[1] ? x : undefined, weight: needs[0] ? weight : undefined },
    }),
    backward: ({ grad, saved: { x, weight } }) => [
      (target) => weight && denseMatmuls(outIn).inputGradient(grad, weight, target),
      (target) => x && denseMatmuls(outIn).weightGradient(x, grad, target),
      (target) => sumRows(asMatrix(grad), target),
    ],
  });
}
