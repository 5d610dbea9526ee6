import { redoable } from '../../tensor/autograd/redo.js';
import type { Tensor } from '../../tensor/index.js';
import { type ActivationKind, gatedActivation } from '../../tensor/ops/layers.js';
import { Module } from '../module.js';
import type { RowKeys } from './dropout.js';
import { Linear, type LinearOptions } from './linear.js';

/** A gated `FeedForward` whose gate and up projections are one layer, and so share one adapter. */
export class JoinedFeedForward extends Module<[x: Tensor, keys?: RowKeys]> {
  /** The gate's rows come first. */
  readonly gateUp: Linear;
  readonly down: Linear;

  constructor(
    size: number,
    width: number,
    readonly activation: ActivationKind,
    options: LinearOptions,
  ) {
    super();
    this.gateUp = new Linear(size, 2 * width, options);
    this.down = new Linear(width, size, options);
  }

  protected forward(x: Tensor, keys?: RowKeys): Tensor {
    const both = this.gateUp.call(x, keys);
    const activate = (gateUp: Tensor): Tensor => gatedActivation(gateUp, this.activation);
    const gated = redoable(activate(both), () => [both], activate);
    return this.down.call(gated, keys);
  }
}
