// Supervised tuning: the cross-entropy of the next token, over the rows' targets.
import { scoreTargets } from '../models/sharded/score-targets.js';
import type { Objective } from './objective.js';

export const sft = ({ labelSmoothing }: { readonly labelSmoothing?: number }): Objective => ({
  name: 'sft',
  unit: 'target',
  loss(microbatch) {
    if (microbatch.isTraining) return microbatch.crossEntropyAsLoss({ labelSmoothing });
    const { lossSum, count, correct } = microbatch.atHead(scoreTargets);
    return { sum: lossSum, count, figures: { accuracy: correct } };
  },
  summarize: ({ loss }) => ({ perplexity: Math.exp(loss) }),
});
