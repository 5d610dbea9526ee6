// A reward model, by Bradley and Terry's loss: it learns to score each pair's chosen answer above the rejected one.
import { PAIR_FORMS } from '../../data/rows/groups.js';
import { tensor } from '../../tensor/index.js';
import * as ops from '../../tensor/ops/general.js';
import type { Objective } from '../objective.js';
import { leadsOf, pairFigures } from './pairs.js';

export const reward = (): Objective => ({
  name: 'reward',
  unit: 'example',
  head: 'score',
  rowForms: PAIR_FORMS,
  dropout: false,
  loss(microbatch) {
    const { examples, device } = microbatch;
    const scores = microbatch.scores();
    const margins = Float32Array.from(examples, ({ numbers }) => numbers.margin ?? 0);
    const losses = ops.neg(ops.logSigmoid(ops.sub(leadsOf(scores), tensor(margins, { device }))));
    return { sum: ops.sum(losses), count: examples.length, figures: pairFigures(scores) };
  },
});
