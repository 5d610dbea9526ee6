import { redoable } from '../../tensor/autograd/redo.js';
import type { Tensor } from '../../tensor/index.js';
import { mul } from '../../tensor/ops/general.js';

/** A product, which the backward pass computes again from the factors that it keeps anyway. */
export const gated = (gate: Tensor, x: Tensor): Tensor => redoable(mul(gate, x), () => [gate, x], mul);
