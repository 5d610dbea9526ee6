// Direct preference optimization (Rafailov et al., 2023), with the losses of IPO (Azar et al., 2023) and SLiC (Zhao et al., 2023).
import { PAIR_FORMS } from '../../data/rows/groups.js';
import type { ShardedDecoder } from '../../models/sharded/sharded-decoder.js';
import { checkSameTokens } from '../../models/vocabulary/same-tokens.js';
import { option } from '../../native/index.js';
import { badInput } from '../../support/bad-input.js';
import { type Tensor, tensor } from '../../tensor/index.js';
import * as ops from '../../tensor/ops/general.js';
import type { Microbatch } from '../microbatch.js';
import type { Objective, Preparation } from '../objective.js';
import { type ObjectiveSettings, withDefaults } from '../settings.js';
import { leadsOf, pairFigures } from './pairs.js';

/** Gives the reference's log-probability of each of a microbatch's answers. */
type Measured = (microbatch: Microbatch) => Tensor;

/** Each pair's loss, from each answer's `gain`: its log-probability less the reference's. */
const LOSSES = {
  sigmoid: (gains, beta) => ops.neg(ops.logSigmoid(ops.mul(leadsOf(gains), beta))),
  hinge: (gains, beta) => ops.relu(ops.sub(1, ops.mul(leadsOf(gains), beta))),
  ipo(gains, beta, { targetCounts, device }) {
    const lengths = Float32Array.from(targetCounts, (count) => Math.max(1, count));
    return ops.square(ops.sub(leadsOf(ops.div(gains, tensor(lengths, { device }))), 1 / (2 * beta)));
  },
} satisfies Record<string, (gains: Tensor, beta: number, microbatch: Microbatch) => Tensor>;

/** The reference, unless that is the model as it starts. Beside itself, an evaluated model would tie on every pair. */
async function otherReference(preparation: Preparation, name?: string): Promise<ShardedDecoder | undefined> {
  if (name !== undefined) {
    const other = await preparation.loadModel(name);
    checkSameTokens(preparation.decoder, other.model, `the reference ${name}`);
    return other;
  }
  if (preparation.out !== undefined) return undefined;
  const base = await preparation.loadBase();
  if (base) return base;
  const fix = `add ${option('reference')} M, with the model that this one was trained from`;
  throw badInput(`dpo's figures compare a model with its reference, and only an adapter says which that is; ${fix}`);
}

export function dpo(settings: ObjectiveSettings): Objective<Measured> {
  const { beta, preferenceLoss, reference } = withDefaults(settings);
  if (beta === 0) throw badInput(`with ${option('beta')} 0, dpo has no gradient; give a number above 0, such as 0.1`);
  return {
    name: 'dpo',
    unit: 'example',
    rowForms: PAIR_FORMS,
    dropout: false,

    async prepare(preparation) {
      using other = await otherReference(preparation, reference);
      const compute = (microbatch: Microbatch): Tensor =>
        (other ? microbatch.with(other) : microbatch).logProbabilities();
      return await preparation.measure(compute, { keepAs: 'reference' });
    },

    loss(microbatch, ofReference) {
      const gains = ops.sub(microbatch.logProbabilities(), ofReference(microbatch));
      return {
        sum: ops.sum(LOSSES[preferenceLoss](gains, beta, microbatch)),
        count: microbatch.examples.length,
        figures: pairFigures(ops.mul(gains.detach(), beta)),
      };
    },
  };
}
