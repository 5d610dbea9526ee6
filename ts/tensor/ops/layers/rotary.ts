import { native, ShardlineError } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { Tensor } from '../../tensor.js';

function refuseGradient(op: string, name: string, tensor: Tensor): void {
  if (tensor.needsGradient) throw new ShardlineError('argument', `${op}: ${name} cannot be learned; detach() it`);
}

/**
 * The table that `rotary` takes, for i32 `positions [tokens]` and f32 `inverseFrequencies [headSize / 2]`: each token's
 * cosines and then its sines, times `scale` (YaRN's attention factor). One table serves all layers.
 */
export function rotaryAngles(positions: Tensor, inverseFrequencies: Tensor, scale = 1): Tensor {
  refuseGradient('rotaryAngles', 'inverseFrequencies', inverseFrequencies);
  return new Tensor(native.rotaryAngles(positions.handle, inverseFrequencies.handle, scale));
}

/** Rotates `x [tokens, heads, headSize]`, pairing the two halves of each head as transformers does. */
export function rotary(x: Tensor, angles: Tensor): Tensor {
  refuseGradient('rotary', 'angles', angles);
  return withGradient({
    name: 'rotary',
    inputs: [x],
    forward: () => ({ output: new Tensor(native.rotary(x.handle, angles.handle, false)), saved: { angles } }),
    backward: ({ grad, saved }) => [new Tensor(native.rotary(grad.handle, saved.angles.handle, true))],
  });
}
