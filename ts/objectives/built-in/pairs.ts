// What objectives on pairs of answers have in common. A pair's chosen sequence comes before its rejected one.
import type { Tensor } from '../../tensor/index.js';
import * as ops from '../../tensor/ops/general.js';
import type { Figure } from '../sums.js';

function sidesOf(values: Tensor): [chosen: Tensor, rejected: Tensor] {
  const pairs = values.size / 2;
  const side = (at: number): Tensor => ops.slice(values.reshape([pairs, 2]), 1, at, at + 1).reshape([pairs]);
  return [side(0), side(1)];
}

/** From a value for each sequence to [pairs]: the chosen answer's minus the rejected one's. */
export const leadsOf = (values: Tensor): Tensor => ops.sub(...sidesOf(values));

/** From a reward for each sequence. A tie counts as wrong, as in TRL. */
export function pairFigures(rewards: Tensor): Record<string, Figure> {
  const [chosen, rejected] = sidesOf(rewards.detach());
  return {
    accuracy: ops.sum(ops.cast(ops.gt(chosen, rejected), 'f32')),
    margin: ops.sum(ops.sub(chosen, rejected)),
    chosenReward: ops.sum(chosen),
    rejectedReward: ops.sum(rejected),
  };
}
