import { native } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { Tensor } from '../../tensor.js';

/** 'gelu' is exact, and 'gelu-tanh' is GPT-2's approximation. */
export type ActivationKind = 'silu' | 'gelu' | 'gelu-tanh' | 'relu';

/** A gated activation without `up` finds it in the second half of each row of `x`. */
function activate(kind: ActivationKind, gated: boolean, x: Tensor, up?: Tensor): Tensor {
  return withGradient({
    name: gated ? 'gatedActivation' : 'activation',
    inputs: [x, up],
    forward: () => ({ output: new Tensor(native.activation(kind, x.handle, up?.handle, gated)), saved: { x, up } }),
    backward: ({ grad, saved }) =>
      native
        .activationBackward(kind, saved.x.handle, saved.up?.handle, gated, grad.handle)
        .map((handle) => new Tensor(handle)),
  });
}

/** Applies an activation to each element. */
export function activation(x: Tensor, kind: ActivationKind): Tensor {
  return activate(kind, false, x);
}

/** `activation(gate) × up`, in one pass. */
export function gatedActivation(gate: Tensor, up: Tensor, kind: ActivationKind): Tensor;
/** The same for `gateUp [..., 2 × width]`, each row of which holds the gate and then what it multiplies. */
export function gatedActivation(gateUp: Tensor, kind: ActivationKind): Tensor;
export function gatedActivation(gate: Tensor, ...rest: [Tensor, ActivationKind] | [ActivationKind]): Tensor {
  return rest.length === 2 ? activate(rest[1], true, gate, rest[0]) : activate(rest[0], true, gate);
}
