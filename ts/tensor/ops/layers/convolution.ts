import { checkOptions, native } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { Tensor } from '../../tensor.js';
import { hostNumbers } from '../support/gemm.js';
import { stateHandles } from '../support/states.js';

/** Options of `causalConvolution`. */
export interface ConvolutionOptions {
  /** Where each document starts, and then the number of tokens: `[0, ..., tokens]`. Documents may be empty. */
  boundaries: ArrayLike<number>;
  /** `[channels]` */
  bias?: Tensor;
  /** @internal For each document f32 `[taps - 1, channels]`, its earlier rows. They are brought up to date in place. */
  states?: readonly Tensor[];
}

/**
 * Convolves each channel of `x [tokens, channels]` with its row of `weight [channels, taps]`, whose last tap weights the
 * token itself. Before each of the packed documents there are zeros.
 */
export function causalConvolution(x: Tensor, weight: Tensor, options: ConvolutionOptions): Tensor {
  const name = 'causalConvolution';
  checkOptions(name, options, ['boundaries', 'bias', 'states']);
  const boundaries = hostNumbers(name, 'boundaries', options?.boundaries);
  const { bias, states } = options;
  return withGradient({
    name,
    inputs: [x, weight, bias],
    forward: (needs) => {
      const kept = stateHandles(name, needs, states);
      const output = new Tensor(native.causalConvolution(x.handle, weight.handle, bias?.handle, boundaries, kept));
      return { output, saved: { x, weight } };
    },
    backward: ({ grad, saved, target }) => {
      const wantsWeights = target(1) !== undefined || target(2) !== undefined;
      return native
        .causalConvolutionBackward(saved.x.handle, saved.weight.handle, boundaries, grad.handle, wantsWeights)
        .map((handle) => new Tensor(handle));
    },
  });
}
