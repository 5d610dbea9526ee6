import { ShardlineError } from '../native/index.js';
import type { ChatMessage } from '../text/chat/index.js';

/** One answer to a prompt, over all its turns. */
export interface Episode {
  /** The prompt, the sampled ids, and between turns the template's text with the tools' results. */
  readonly tokens: Int32Array;
  /** Only sampled tokens are targets. */
  readonly labels: Int32Array;
  /** The sampler's, aligned with `labels`, and 0 where there is no target. */
  readonly logProbabilities: Float32Array;
  readonly experts?: Int32Array;
  /** The model's own text. */
  readonly completion: string;
  /** The model's turns and the tools' results. */
  readonly messages: ChatMessage[];
  /** Whether the budget ran out before the model had ended its answer. */
  readonly isCut: boolean;
  readonly toolCalls: number;
  readonly toolErrors: number;
  /** By name. Empty without rewards. */
  readonly rewards: Record<string, number>;
}

export const rewardOf = ({ rewards }: Pick<Episode, 'rewards'>): number =>
  Object.values(rewards).reduce((sum, reward) => sum + reward, 0);

/** A sample could not be finished or scored. All ranks throw it together, so the job can still save. */
export class RolloutError extends ShardlineError {
  constructor(message: string) {
    super('objective', message);
  }
}
