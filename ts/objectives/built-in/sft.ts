// Supervised tuning: the cross-entropy of the next token, over the rows' targets.
import { addInOrder } from '../../distributed/loss/counts.js';
import { scoreTargets } from '../../models/sharded/score-targets.js';
import type { Objective } from '../objective.js';

export const sft = ({ labelSmoothing }: { readonly labelSmoothing?: number }): Objective => ({
  name: 'sft',
  unit: 'target',
  loss(microbatch) {
    if (microbatch.isTraining) return microbatch.crossEntropyAsLoss({ labelSmoothing });
    const count = addInOrder(microbatch.targetCounts);
    return microbatch.atOwnRows((rows, share) => {
      const { lossSum, correct } = scoreTargets(rows);
      return { sum: share.total(lossSum), count, figures: { accuracy: share.total(correct) } };
    });
  },
  summarize: ({ loss }) => ({ perplexity: Math.exp(loss) }),
});
