import { type Handle, type Norm, native } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import type { GradientTarget } from '../../autograd/graph.js';
import { isFloat, sameShape, Tensor } from '../../tensor.js';
import { add } from '../general/binary.js';

type Target = GradientTarget | undefined;

const wanted = (target: Target) => target && { existing: target.existing?.handle };

/** The gradients of the input, the weight and the bias, for those that have a target. */
function differentiate(
  settings: Norm,
  saved: { input: Tensor; weight: Tensor },
  [normedGrad, sumGrad]: readonly [Tensor, Tensor?],
  targets: readonly [input: Target, weight: Target, bias: Target],
): (Tensor | undefined)[] {
  const [input, weight, bias] = targets.map(wanted);
  return native
    .normBackward(settings, saved.input.handle, saved.weight.handle, normedGrad.handle, sumGrad?.handle, {
      input,
      weight,
      bias,
    })
    .map((handle, i) => (typeof handle === 'number' ? new Tensor(handle) : targets[i]?.existing));
}

function norm(settings: Norm, x: Tensor, weight: Tensor, bias?: Tensor): Tensor {
  return withGradient({
    name: settings.centered ? 'layerNorm' : 'rmsNorm',
    inputs: [x, weight, bias],
    forward() {
      const { terms } = x;
      const first = terms?.[0] ?? x;
      const { normed, sum } = native.normForward(
        settings,
        first.handle,
        terms?.[1].handle,
        weight.handle,
        bias?.handle,
      );
      if (terms) x.settle(new Tensor(sum as Handle));
      return { output: new Tensor(normed), saved: { input: x, weight } };
    },
    backward: ({ grad, saved, target }) => differentiate(settings, saved, [grad], [target(0), target(1), target(2)]),
  });
}

function addNorm(settings: Norm, x: Tensor, residual: Tensor, weight: Tensor, bias?: Tensor) {
  return withGradient({
    name: settings.centered ? 'addLayerNorm' : 'addRmsNorm',
    inputs: [x, residual, weight, bias],
    forward: () => {
      const handles = native.normForward(settings, x.handle, residual.handle, weight.handle, bias?.handle);
      const sum = new Tensor(handles.sum as Handle);
      return { output: [new Tensor(handles.normed), sum] as const, saved: { input: sum, weight } };
    },
    backward: ({ grad: [normedGrad, sumGrad], saved, target }) => {
      if (!normedGrad) return [sumGrad, sumGrad];
      const [first, second] = [target(0), target(1)];
      // The two terms share one gradient, which therefore cannot be added to either's sum in place.
      const terms = first && second ? { ...first, existing: undefined } : (first ?? second);
      const [shared, ...rest] = differentiate(settings, saved, [normedGrad, sumGrad], [terms, target(2), target(3)]);
      return [first && shared, second && shared, ...rest];
    },
  });
}

/** `x / sqrt(mean(x²) + eps) × weight` over the last dimension. The result has the type of `x`. */
export function rmsNorm(x: Tensor, weight: Tensor, eps: number): Tensor {
  return norm({ centered: false, eps }, x, weight);
}

/** `(x - mean) / sqrt(variance + eps) × weight + bias` over the last dimension. The result has the type of `x`. */
export function layerNorm(x: Tensor, weight: Tensor, bias: Tensor | undefined, eps: number): Tensor {
  return norm({ centered: true, eps }, x, weight, bias);
}

/** `rmsNorm` of `x + residual`, and that sum, in one pass. */
export function addRmsNorm(
  x: Tensor,
  residual: Tensor,
  weight: Tensor,
  eps: number,
): readonly [normed: Tensor, sum: Tensor] {
  return addNorm({ centered: false, eps }, x, residual, weight);
}

/** `layerNorm` of `x + residual`, and that sum, in one pass. */
export function addLayerNorm(
  x: Tensor,
  residual: Tensor,
  weight: Tensor,
  bias: Tensor | undefined,
  eps: number,
): readonly [normed: Tensor, sum: Tensor] {
  return addNorm({ centered: true, eps }, x, residual, weight, bias);
}

/** @internal `add`, for a sum that a norm is likely to read next. That norm then computes it, in its own pass. */
export function addBeforeNorm(x: Tensor, residual: Tensor): Tensor {
  const areAlike = x.dtype === residual.dtype && x.device === residual.device && sameShape(x.shape, residual.shape);
  // A term with a version could be written before the sum is read.
  if (!areAlike || !isFloat(x.dtype) || x.version || residual.version) return add(x, residual);
  return withGradient({
    name: 'add',
    inputs: [x, residual],
    forward: () => ({ output: Tensor.deferredSum(x, residual) }),
    backward: ({ grad }) => [grad, grad],
  });
}
