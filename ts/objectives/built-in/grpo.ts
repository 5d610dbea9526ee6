// GRPO: the model samples several answers to each prompt, and moves towards those whose reward beats their group's.
// docs/how-to/reinforcement.md has the formulas.
import { type Example, MASKED } from '../../data/examples.js';
import { PROMPT_FORMS } from '../../data/rows/groups.js';
import { addInOrder } from '../../distributed/loss/counts.js';
import { option } from '../../native/index.js';
import { type Episode, rewardOf } from '../../rollouts/episode.js';
import type { Rollouts } from '../../rollouts/rollouts.js';
import { joined } from '../../support/arrays.js';
import { badInput } from '../../support/bad-input.js';
import { type Tensor, tensor } from '../../tensor/index.js';
import * as ops from '../../tensor/ops/general.js';
import type { Microbatch } from '../microbatch.js';
import type { Objective, ObjectiveLoss } from '../objective.js';
import type { Reference } from '../reference.js';
import type { Prompts, Samples } from '../samples.js';
import { type ObjectiveSettings, withDefaults } from '../settings.js';
import type { Figure } from '../sums.js';
import {
  asGroups,
  asSequence,
  lengthFigures,
  linesOf,
  longestEpisode,
  meanOver,
  openRollouts,
  sampledTokensOf,
  sampleEpisodes,
} from './episodes.js';

type Settings = ReturnType<typeof withDefaults<ObjectiveSettings>>;

interface Prepared extends Disposable {
  readonly rollouts: Rollouts | undefined;
  /** With `beta`. */
  readonly reference: Reference | undefined;
}

/** One prompt's episodes. */
interface Group {
  readonly episodes: readonly Episode[];
  readonly advantages: readonly number[];
  /** The sample deviation of its rewards. */
  readonly deviation: number;
  readonly isEqual: boolean;
}

function checkSettings({ reward = [], samples, temperature }: Settings): void {
  const cause = "GRPO learns from the differences between a prompt's answers";
  if (reward.length === 0)
    throw badInput(`GRPO needs ${option('reward')}: a module that exports a function of an answer, or a reward model`);
  if (samples < 2) throw badInput(`${option('samples')} is ${samples}, but ${cause}; give 2 or more`);
  if (temperature === 0)
    throw badInput(`${option('temperature')} 0 makes all answers the same, but ${cause}; leave it out, for 1`);
}

function groupOf(episodes: readonly Episode[], { grpoLoss }: Settings): Group {
  const rewards = episodes.map(rewardOf);
  // The mean of eight times 0.2 is not 0.2, and Adam would make whole steps of the difference.
  const isEqual = rewards.every((reward) => reward === rewards[0]);
  const mean = addInOrder(rewards) / rewards.length;
  const leads = rewards.map((reward) => (isEqual ? 0 : reward - mean));
  const deviation = Math.sqrt(addInOrder(leads.map((lead) => lead * lead)) / (rewards.length - 1));
  const advantages = grpoLoss === 'dr-grpo' ? leads : leads.map((lead) => lead / (deviation + 1e-4));
  return { episodes, advantages, deviation, isEqual };
}

/**
 * The trainer divides by the step's sampled tokens, which is dapo's denominator. The others' are known once the step
 * has sampled, so they are a factor on each token.
 */
function weightOf(episode: Episode, meanLength: number, { grpoLoss, maxNewTokens }: Settings): number {
  if (grpoLoss === 'dapo') return 1;
  return meanLength / (grpoLoss === 'gspo' ? sampledTokensOf(episode) : maxNewTokens);
}

function sequenceOf(episode: Episode, advantage: number, weight: number): Example {
  const onTargets = (value: number) => Float32Array.from(episode.labels, (label) => (label === MASKED ? 0 : value));
  const { logProbabilities } = episode;
  return asSequence(episode, { logProbabilities, advantages: onTargets(advantage), weights: onTargets(weight) });
}

function figuresOf(groups: readonly Group[], { tools }: Settings): Record<string, Figure> {
  const episodes = groups.flatMap((group) => group.episodes);
  const names = Object.keys(episodes[0]?.rewards ?? {});
  const byName = names.map((name) => [`reward/${name}`, meanOver(episodes, ({ rewards }) => rewards[name] ?? 0)]);
  return {
    reward: meanOver(episodes, rewardOf),
    ...(names.length > 1 && Object.fromEntries(byName)),
    rewardDeviation: meanOver(groups, ({ deviation }) => deviation),
    equalShare: meanOver(groups, ({ isEqual }) => Number(isEqual)),
    ...lengthFigures(episodes),
    ...(tools !== undefined && {
      toolCalls: meanOver(episodes, ({ toolCalls }) => toolCalls),
      toolErrors: meanOver(episodes, ({ toolErrors }) => toolErrors),
    }),
  };
}

/** For groups that all have equal rewards. */
function whyNoSignal(groups: readonly Group[], { maxNewTokens }: Settings): string {
  const episodes = groups.flatMap((group) => group.episodes);
  const [only, ...others] = new Set(episodes.map(rewardOf));
  const fact = others.length === 0 ? `every sample has the reward ${only}` : "each prompt's samples have equal rewards";
  if (episodes.every(({ isCut }) => isCut))
    return `${fact}, and all were cut at ${option('maxNewTokens')} ${maxNewTokens}; raise that, or ask for shorter answers`;
  if (groups.every((group) => new Set(group.episodes.map(({ completion }) => completion)).size === 1))
    return `${fact}, and each prompt's are the same text; raise ${option('temperature')}, or leave out ${option('topK')} and ${option('topP')}`;
  return `${fact}; check the reward against samples.jsonl, and have it give credit for answers that are partly right`;
}

function samplesOf(byPrompt: readonly Episode[][], prompts: Prompts, settings: Settings): Samples {
  const groups = byPrompt.map((episodes) => groupOf(episodes, settings));
  const episodes = byPrompt.flat();
  const sampledTokens = addInOrder(episodes.map(sampledTokensOf));
  const hasSignal = groups.some(({ isEqual }) => !isEqual);
  // Without an advantage, a sample has no gradient unless the loss has another term. One is run even so: the optimizer
  // then takes its step on zeros, as it would with all of them, and the gap is measured.
  const needsPass = (episode: Episode, advantage: number): boolean =>
    advantage !== 0 || settings.beta > 0 || prompts.balances || (!hasSignal && episode === episodes[0]);
  const sequences = groups.map((group) =>
    group.episodes.flatMap((episode, sample) => {
      const advantage = group.advantages[sample] as number;
      if (!needsPass(episode, advantage)) return [];
      return sequenceOf(episode, advantage, weightOf(episode, sampledTokens / episodes.length, settings));
    }),
  );
  return {
    examples: sequences.map((own) => asGroups(own, prompts.microBatchTokens)),
    leftOut: sampledTokens - addInOrder(sequences.flat().map(sampledTokensOf)),
    figures: figuresOf(groups, settings),
    lines: linesOf(byPrompt, prompts, (episode, group, sample) => {
      return { reward: rewardOf(episode), rewards: episode.rewards, advantage: groups[group]?.advantages[sample] };
    }),
    withoutSignal: hasSignal ? undefined : whyNoSignal(groups, settings),
  };
}

/** f32 [tokens]: for each row, the value of its target, which is the next token. No sequence's first is a target. */
function ofTargets({ examples, device }: Microbatch, name: string): Tensor {
  const parts = examples.map(({ perToken }) => perToken[name] as Float32Array);
  return tensor(joined(Float32Array, parts).copyWithin(0, 1).fill(0, -1), { device });
}

/** f32 [tokens]: for each row, the mean over the targets of its sequence. Other rows must hold 0. */
function sequenceMeans(values: Tensor, { batch: { boundaries }, targetCounts, device }: Microbatch): Tensor {
  const sequenceOfRow = new Int32Array(values.size);
  for (const sequence of targetCounts.keys())
    sequenceOfRow.fill(sequence, boundaries[sequence], boundaries[sequence + 1]);
  const sequences = tensor(sequenceOfRow, { device });
  const sums = ops.indexAdd(ops.zeros([targetCounts.length], { device }), 0, sequences, values);
  const counts = Float32Array.from(targetCounts, (count) => Math.max(1, count));
  return ops.indexSelect(ops.div(sums, tensor(counts, { device })), 0, sequences);
}

function lossOf(microbatch: Microbatch, reference: Reference | undefined, settings: Settings): ObjectiveLoss {
  const { temperature, grpoLoss, epsilon, epsilonHigh, beta } = settings;
  const atStart = reference && microbatch.with(reference).tokenLogProbabilities({ temperature });
  const now = microbatch.tokenLogProbabilities({ temperature });
  // The weights are those that sampled, so the ratios are 1 but for a GPU's rounding, which they correct for.
  const logRatios = ops.sub(now, ofTargets(microbatch, 'logProbabilities'));
  const ratios = ops.exp(grpoLoss === 'gspo' ? sequenceMeans(logRatios, microbatch) : logRatios);
  const [advantages, weights] = [ofTargets(microbatch, 'advantages'), ofTargets(microbatch, 'weights')];
  const clipped = ops.clamp(ratios, 1 - epsilon, 1 + epsilonHigh);
  const losses = ops.neg(ops.minimum(ops.mul(ratios, advantages), ops.mul(clipped, advantages)));
  const count = addInOrder(microbatch.targetCounts);
  const logprobGap = { max: count > 0 ? ops.max(ops.abs(logRatios.detach())) : 0 };
  if (!atStart) return { sum: ops.sum(ops.mul(losses, weights)), count, figures: { logprobGap } };

  // Schulman's estimate. The factor gives its gradient the part that comes from which tokens are sampled.
  const lead = ops.sub(atStart, now);
  const kl = ops.mul(ops.sub(ops.expm1(lead), lead), ops.exp(logRatios));
  const sum = ops.sum(ops.mul(ops.add(losses, ops.mul(kl, beta)), weights));
  return { sum, count, figures: { logprobGap, kl: ops.sum(kl) } };
}

export function grpo(given: ObjectiveSettings): Objective<Prepared> {
  const settings = withDefaults({ ...given, objective: 'grpo' });
  checkSettings(settings);
  return {
    name: 'grpo',
    unit: 'target',
    rowForms: PROMPT_FORMS,
    dropout: false,
    best: { highest: 'reward' },
    async prepare(preparation) {
      const rollouts = await openRollouts(preparation, settings);
      const reference = settings.beta > 0 ? preparation.reference() : undefined;
      const dispose = (): void => {
        for (const part of [reference, rollouts]) part?.[Symbol.dispose]();
      };
      return { rollouts, reference, [Symbol.dispose]: dispose };
    },
    sample: async (prompts, { rollouts }) =>
      samplesOf(await sampleEpisodes(rollouts, prompts, settings.samples), prompts, settings),
    largestSamples(length, microBatchTokens) {
      const longest = (_: unknown, sample: number) =>
        sequenceOf(longestEpisode(length, settings.maxNewTokens, sample), 1, 1);
      return asGroups(Array.from({ length: settings.samples }, longest), microBatchTokens);
    },
    loss: (microbatch, { reference }) => lossOf(microbatch, reference, settings),
  };
}
