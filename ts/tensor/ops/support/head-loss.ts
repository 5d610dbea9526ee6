import { type Handle, type HeadLoss, native, type WantedGradients } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import type { InputGradient } from '../../autograd/graph.js';
import { Tensor } from '../../tensor.js';

const optional = (handle: Handle | undefined) => (handle === undefined ? undefined : new Tensor(handle));

/** What a native loss at the head gives, in f32. */
export function tensorsOf({ losses, sum, count, hiddenGradient, weightGradient }: HeadLoss) {
  const gradients = { dHidden: optional(hiddenGradient), dWeight: optional(weightGradient) };
  return { losses: new Tensor(losses), sum: new Tensor(sum), count, gradients };
}

/** A gradient that only this node holds, times a factor. */
function scaled(gradient: Tensor | undefined, factor: Tensor): InputGradient {
  return ({ existing }) => {
    if (gradient && existing) native.addInto(existing.handle, gradient.handle, factor.handle);
    else if (gradient) native.scaleInto(gradient.handle, factor.handle);
    return existing ?? gradient;
  };
}

/**
 * A summed loss whose gradients are computed with it. With `earlySum`, the weight's is added to that at once and takes
 * no memory of its own. The caller then vouches that the sum will go into a backward pass as it is, with a factor of 1.
 */
export function summedLoss(
  name: string,
  inputs: readonly [hidden: Tensor, weight: Tensor],
  compute: (wanted: WantedGradients) => Omit<ReturnType<typeof tensorsOf>, 'losses'>,
  earlySum?: Tensor,
): { sum: Tensor; count: number } {
  let count = 0;
  const sum = withGradient({
    name,
    inputs,
    forward: ([hidden = false, weight = false]) => {
      const result = compute({ hidden, weight, addWeightTo: earlySum?.handle });
      count = result.count;
      return { output: result.sum, saved: result.gradients };
    },
    backward: ({ grad, saved }) => [scaled(saved.dHidden, grad), scaled(saved.dWeight, grad)],
  });
  return { sum, count };
}
