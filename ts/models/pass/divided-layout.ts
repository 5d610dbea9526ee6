// A pass that has only this rank's pieces of the documents.
import type { DividedTokens } from '../../distributed/context/divided-tokens.js';
import { boundariesOfSpans } from '../../distributed/context/division.js';
import { option, ShardlineError } from '../../native/index.js';
import type { Block } from '../../nn/layers/block.js';
import type { Routing } from '../../nn/layers/experts.js';
import { batches, Mixer } from '../../nn/mixers/mixer.js';
import type { AnyModule } from '../../nn/module.js';
import { scope, type Tensor } from '../../tensor/index.js';
import { balancingLoss } from '../../tensor/ops/experts.js';
import { add, concat } from '../../tensor/ops/general.js';
import { type Layout, lengthsOf } from './documents.js';

export function dividedLayout(tokens: Int32Array, divided: DividedTokens): Layout {
  const [{ pieces }, lengths] = [divided, lengthsOf(divided.boundaries)];
  return {
    tokens: divided.own(tokens),
    boundaries: boundariesOfSpans(pieces),
    wholeBoundaries: divided.reached,
    lengths: pieces.map(({ document }) => lengths[document] as number),
    places: divided.tokens,
    sources: pieces.map(({ document }) => document),
    earlier: () => ({ divided }),
  };
}

/** Any other block or mixer would take a piece for a whole document. */
export function checkDivisible(layers: readonly Block[]): void {
  const refuse = (part: AnyModule, layer: number, cause: string): never => {
    const which = `${option('contextParallel')} cannot divide the tokens of ${part.constructor.name} in layer ${layer}`;
    throw new ShardlineError('unsupported', `${which}, ${cause}`);
  };
  for (const [layer, block] of layers.entries()) {
    for (const part of block.modules().filter((module) => module === block || module instanceof Mixer)) {
      if (part instanceof Mixer && !part.isCausal) refuse(part, layer, 'which is not causal; leave it out');
      const fix = 'leave it out, or if rows meet only in `attend` and built-in mixers, set `static batches = true`';
      if (!batches(part)) refuse(part, layer, `which needs whole documents; ${fix}`);
    }
  }
}

/** That loss is linear in the probabilities, so the layers' sum stands for them, and only it travels. */
export function dividedBalancingLoss(
  routings: readonly Routing[],
  divided: DividedTokens,
  weights: readonly number[],
): Tensor {
  return scope(() => {
    const chosen = routings.map((routing) => routing.experts);
    const experts = divided.whole(concat(chosen, 1));
    const probabilities = divided.whole(routings.map((routing) => routing.probabilities).reduce((a, b) => add(a, b)));
    const scaled = Array.from(weights, (weight) => weight / routings.length ** 2);
    return balancingLoss([{ experts, probabilities }], divided.boundaries, scaled);
  });
}
