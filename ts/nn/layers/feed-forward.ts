import { checkOptions } from '../../native/index.js';
import { redoable } from '../../tensor/autograd/redo.js';
import type { Tensor } from '../../tensor/index.js';
import { type ActivationKind, activation, gatedActivation } from '../../tensor/ops/layers.js';
import { Module } from '../module.js';
import type { RowKeys } from './dropout.js';
import { callJoined, callLinears } from './joined.js';
import { Linear, type LinearStyle } from './linear.js';

/** Options of `FeedForward`. */
export interface FeedForwardOptions {
  /** The inner size. */
  readonly width: number;
  /** 'silu' by default. */
  readonly activation?: ActivationKind;
  /** True by default: `down(activation(gate(x)) × up(x))`. Otherwise `down(activation(up(x)))`. */
  readonly gated?: boolean;
  /** Whether the projections have a bias; false by default. */
  readonly bias?: boolean;
}

/** In one tensor where one product gives them, since the activation takes either form. */
function gateAndUp(layers: readonly [Linear, Linear], x: Tensor, keys?: RowKeys): [Tensor, Tensor] | [Tensor] {
  const both = callJoined(layers, x, keys);
  return both ? [both] : callLinears(layers, x, keys);
}

/** A transformer's dense feed-forward part; by default SwiGLU. */
export class FeedForward extends Module<[x: Tensor, keys?: RowKeys]> {
  /** Absent unless it is gated. */
  readonly gate: Linear | undefined;
  /** From the layer's size to the inner one. */
  readonly up: Linear;
  /** Back to the layer's size. */
  readonly down: Linear;
  /** Applied to the gate, or without one to `up`. */
  readonly activation: ActivationKind;

  constructor(size: number, options: FeedForwardOptions, style: LinearStyle = (bias) => ({ bias })) {
    checkOptions('FeedForward', options, ['width', 'activation', 'gated', 'bias']);
    super();
    const { width, gated = true, bias = false } = options;
    this.gate = gated ? new Linear(size, width, style(bias)) : undefined;
    this.up = new Linear(size, width, style(bias));
    this.down = new Linear(width, size, style(bias));
    this.activation = options.activation ?? 'silu';
  }

  /** Takes and gives [..., size]. */
  protected forward(x: Tensor, keys?: RowKeys): Tensor {
    const { gate, up, activation: kind } = this;
    const inputs: [Tensor, Tensor] | [Tensor] = gate ? gateAndUp([gate, up], x, keys) : [up.call(x, keys)];
    const activate = (first: Tensor, second?: Tensor): Tensor => {
      if (second) return gatedActivation(first, second, kind);
      return gate ? gatedActivation(first, kind) : activation(first, kind);
    };
    return this.down.call(
      redoable(activate(inputs[0], inputs[1]), () => inputs, activate),
      keys,
    );
  }
}
