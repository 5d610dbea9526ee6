// What `shardline eval --reward` does: the means of the rewards, over the answers to some prompts.
import type { SourceRange } from '../../data/examples.js';
import type { SignalWatch } from '../../distributed/job/signal-watch.js';
import { withDefaults } from '../../objectives/settings.js';
import type { EvalSettings } from '../../options/options.js';
import type { RewardResult, RewardScore } from '../../reporters/events.js';
import { type Episode, rewardOf } from '../../rollouts/episode.js';
import type { RankTask } from '../../run/rank-task.js';
import { sampleRows } from './sampled-rows.js';

/** With an objective that samples, the evaluation is that objective's own. */
export const scoresRewards = ({ reward, objective }: EvalSettings): boolean =>
  reward !== undefined && objective !== 'grpo';

class Means {
  readonly #sums = new Map<string, number>();
  #episodes = 0;
  #rows = 0;

  constructor(readonly hasTools: boolean) {}

  add(ofRow: readonly Episode[]): void {
    this.#rows++;
    for (const episode of ofRow) {
      const { rewards, labels, isCut, toolCalls, toolErrors } = episode;
      const figures = {
        reward: rewardOf(episode),
        ...Object.fromEntries(Object.entries(rewards).map(([name, value]) => [`reward/${name}`, value])),
        length: labels.filter((label) => label >= 0).length,
        cutShare: Number(isCut),
        ...(this.hasTools && { toolCalls, toolErrors }),
      };
      for (const [name, value] of Object.entries(figures)) this.#sums.set(name, (this.#sums.get(name) ?? 0) + value);
      this.#episodes++;
    }
  }

  score(): RewardScore {
    const means = Object.fromEntries([...this.#sums].map(([name, sum]) => [name, sum / this.#episodes]));
    return { ...means, tokens: this.#sums.get('length') ?? 0, examples: this.#rows } as RewardScore;
  }
}

/** One rank's part. */
export async function evaluateRewardsOnRank(task: RankTask<EvalSettings>, signals: SignalWatch): Promise<RewardResult> {
  const settings = { ...task.settings, maxNewTokens: withDefaults(task.settings).maxNewTokens };
  const newMeans = (): Means => new Means(settings.tools !== undefined);
  const total = newMeans();
  let sources: (SourceRange & { means: Means })[] = [];
  await sampleRows({ ...task, settings }, signals, {
    activity: 'evaluating',
    start(examples) {
      sources = (examples.sources ?? [])
        .filter(({ length }) => length > 0)
        .map((one) => ({ ...one, means: newMeans() }));
      return 0;
    },
    take(first, episodes) {
      for (const [at, ofRow] of episodes.entries()) {
        total.add(ofRow);
        sources.findLast(({ start }) => start <= first + at)?.means.add(ofRow);
      }
    },
  });
  const bySource = sources.map(({ name, means }) => ({ name, ...means.score() }));
  return { ...total.score(), ...(sources.length > 1 && { sources: bySource }) };
}
