import { checkOptions, native } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { Tensor } from '../../tensor.js';

/** Options of `clampedSwiglu`. */
export interface SwigluOptions {
  /** Multiplies the gate inside its sigmoid. */
  alpha: number;
  /** The most that the gate can be, and the greatest magnitude of the other factor. */
  limit: number;
}

/**
 * gpt-oss's `g × σ(alpha × g) × (u + 1)`, with g and u clamped first. Each row of `pairs [..., 2 × width]` holds a g and
 * its u in turns, and the result is `[..., width]`.
 */
export function clampedSwiglu(pairs: Tensor, options: SwigluOptions): Tensor {
  checkOptions('clampedSwiglu', options, ['alpha', 'limit']);
  const settings = [options?.alpha, options?.limit] as const;
  return withGradient({
    name: 'clampedSwiglu',
    inputs: [pairs],
    forward: () => ({ output: new Tensor(native.clampedSwiglu(pairs.handle, ...settings)), saved: { pairs } }),
    backward: ({ grad, saved }) => [
      new Tensor(native.clampedSwigluBackward(saved.pairs.handle, ...settings, grad.handle)),
    ],
  });
}
