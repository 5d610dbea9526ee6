// From a model's own answers to samples: what GRPO and distillation on the student's samples have in common.
import { cutMicrobatches } from '../../data/batches.js';
import { type Example, MASKED } from '../../data/examples.js';
import type { Episode } from '../../rollouts/episode.js';
import { isRewardModule } from '../../rollouts/rewards.js';
import { Rollouts } from '../../rollouts/rollouts.js';
import { joined, offsetsOf } from '../../support/arrays.js';
import type { Preparation } from '../objective.js';
import type { Prompts } from '../samples.js';
import { type ObjectiveSettings, withDefaults } from '../settings.js';
import type { Figure } from '../sums.js';

type Values = Float32Array | Int32Array;

/** The end tokens are the model's own. Nothing else of its generation_config.json has a say. A plan opens none. */
export async function openRollouts(
  preparation: Preparation,
  settings: ObjectiveSettings,
): Promise<Rollouts | undefined> {
  if (preparation.isPlan) {
    for (const name of settings.reward ?? []) if (!isRewardModule(name)) await preparation.loadModel(name);
    return undefined;
  }
  // On the CPU the training pass has the sampler's bits, and so its experts.
  const recordsExperts = preparation.model.model.head.weight.device !== 'cpu';
  const keepsWeights = settings.keepWhole === 'none' ? false : undefined;
  return await Rollouts.open(preparation, { ...withDefaults(settings), recordsExperts, keepsWeights });
}

/** For each prompt, its episodes. */
export function sampleEpisodes(
  rollouts: Rollouts | undefined,
  prompts: Prompts,
  samples: number,
): Promise<Episode[][]> {
  const { examples, ids, step, places, signals } = prompts;
  return (rollouts as Rollouts).run(examples, { keys: ids.map((id) => [step, id]), samples, places, signals });
}

export const sampledTokensOf = ({ labels }: Pick<Episode, 'labels'>): number =>
  labels.reduce((count, label) => count + Number(label !== MASKED), 0);

/** The sampled token ids, with the experts that the sampler took. */
export const asSequence = ({ tokens, labels, experts }: Episode, perToken: Example['perToken'] = {}): Example => ({
  tokens,
  labels,
  perToken: { ...perToken, ...(experts && { experts }) },
});

function asGroup(sequences: readonly Example[]): Example {
  const boundaries = offsetsOf(sequences.map(({ tokens }) => tokens.length));
  const perToken = Object.entries(sequences[0]?.perToken ?? {}).map(([name, first]) => {
    const parts = sequences.map((sequence) => sequence.perToken?.[name] as Values);
    return [name, joined<Values>(first instanceof Int32Array ? Int32Array : Float32Array, parts)];
  });
  const [tokens, labels] = (['tokens', 'labels'] as const).map((field) =>
    joined(
      Int32Array,
      sequences.map((sequence) => sequence[field]),
    ),
  ) as [Int32Array, Int32Array];
  return { tokens, labels, boundaries, perToken: Object.fromEntries(perToken) };
}

/** One prompt's sequences in as few examples as fit a microbatch. Each of those computes the prompt once. */
export function asGroups(sequences: readonly Example[], microBatchTokens: number): Example[] {
  const at = (index: number): Example => sequences[index] as Example;
  const lengths = { length: sequences.length, lengthOf: (index: number) => at(index).tokens.length };
  const items = sequences.map((_, index) => ({ index, id: index }));
  return cutMicrobatches(items, lengths, microBatchTokens).map((some) => asGroup(some.map(({ index }) => at(index))));
}

/** For `plan`: an episode that reaches the limit. Its answer differs from those of other `sample`s from its first token on. */
export function longestEpisode(length: number, maxNewTokens: number, sample: number): Episode {
  const tokens = new Int32Array(length + maxNewTokens).fill(sample % 2, length);
  return {
    ...{ tokens, labels: tokens.slice().fill(MASKED, 0, length), logProbabilities: new Float32Array(tokens.length) },
    ...{ completion: '', messages: [], isCut: true, toolCalls: 0, toolErrors: 0, rewards: {} },
  };
}

export const meanOver = <Item>(items: readonly Item[], figure: (item: Item) => number): Figure => ({
  sum: items.reduce((total, item) => total + figure(item), 0),
  count: items.length,
});

export const lengthFigures = (episodes: readonly Episode[]): Record<string, Figure> => ({
  length: meanOver(episodes, sampledTokensOf),
  cutShare: meanOver(episodes, ({ isCut }) => Number(isCut)),
});

/** The lines of samples.jsonl, each with what `scoresOf` gives. */
export function linesOf(
  groups: readonly (readonly Episode[])[],
  { examples, ids, places }: Prompts,
  scoresOf: (episode: Episode, group: number, sample: number) => object = () => ({}),
): object[] {
  return groups.flatMap((episodes, group) => {
    const { messages, text } = examples[group]?.prompt ?? {};
    return episodes.map((episode, sample) => ({
      ...{ id: ids[group], sample, place: places[group], prompt: messages ?? text, completion: episode.completion },
      ...(episode.toolCalls > 0 && { messages: episode.messages }),
      ...{ ...scoresOf(episode, group, sample), length: sampledTokensOf(episode), isCut: episode.isCut },
    }));
  });
}
