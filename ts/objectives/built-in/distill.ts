// Distillation: at each target, the student learns the teacher's whole distribution of the next token.
import { type Example, MASKED } from '../../data/examples.js';
import { PROMPT_FORMS } from '../../data/rows/groups.js';
import { addInOrder } from '../../distributed/loss/counts.js';
import type { PretrainedDecoder } from '../../models/pretrained.js';
import type { HeadRows, ShardedDecoder } from '../../models/sharded/sharded-decoder.js';
import { usableTokenizer } from '../../models/text-files.js';
import { checkSameTokens } from '../../models/vocabulary/same-tokens.js';
import { option } from '../../native/index.js';
import type { Episode } from '../../rollouts/episode.js';
import type { Rollouts } from '../../rollouts/rollouts.js';
import { badInput } from '../../support/bad-input.js';
import { summedDivergence } from '../../tensor/ops/matmul/divergence.js';
import type { Objective } from '../objective.js';
import { type ObjectiveSettings, withDefaults } from '../settings.js';
import {
  asGroups,
  asSequence,
  lengthFigures,
  linesOf,
  longestEpisode,
  openRollouts,
  sampleEpisodes,
} from './episodes.js';

interface Teaching extends Disposable {
  readonly teacher: ShardedDecoder;
  /** How many first ids the two distributions are over. */
  readonly classes: number;
  /** With `onPolicy`. */
  readonly rollouts: Rollouts | undefined;
}

const BETAS = { forward: 0, reverse: 1 };

const endsOf = (model: PretrainedDecoder): number[] => [...model.eosTokens, usableTokenizer(model)?.eosId ?? []].flat();

const factorsOf = ({ hidden, head, softcap }: HeadRows) => ({ hidden, weight: head, softcap });

/** A student may sample a spare row's id, which its teacher cannot read. No target depends on a sequence's last token. */
function readable(episode: Episode, classes: number): Example {
  const { tokens, labels, experts } = episode;
  const length = tokens.findIndex((token, at) => token >= classes && labels[at] !== MASKED) + 1;
  if (length === 0) return asSequence(episode);
  const cut = (ids: Int32Array): Int32Array => ids.slice(0, length).fill(0, -1);
  const ofTokens = experts?.slice(0, (length * experts.length) / tokens.length);
  return asSequence({ ...episode, tokens: cut(tokens), labels: cut(labels), experts: ofTokens });
}

/** The student answers each prompt itself, and those answers are the targets. */
function onOwnSamples(settings: ObjectiveSettings): Partial<Objective<Teaching>> {
  const { samples, maxNewTokens } = withDefaults(settings);
  return {
    rowForms: PROMPT_FORMS,
    dropout: false,
    async sample(prompts, { rollouts, classes }) {
      const byPrompt = await sampleEpisodes(rollouts, prompts, samples);
      const sequences = byPrompt.map((episodes) => episodes.map((episode) => readable(episode, classes)));
      return {
        examples: sequences.map((own) => asGroups(own, prompts.microBatchTokens)),
        figures: lengthFigures(byPrompt.flat()),
        lines: linesOf(byPrompt, prompts),
      };
    },
    largestSamples: (length) => [asSequence(longestEpisode(length, maxNewTokens, 0))],
  };
}

export function distill(settings: ObjectiveSettings): Objective<Teaching> {
  const { teacher: name, divergence, temperature, onPolicy } = withDefaults(settings);
  if (name === undefined)
    throw badInput(`${option('objective')} distill needs a model to learn from; add ${option('teacher')} M`);
  if (temperature === 0)
    throw badInput(`distillation divides the logits by ${option('temperature')}; give more than 0`);
  const beta = typeof divergence === 'number' ? divergence : BETAS[divergence];
  return {
    name: 'distill',
    unit: 'target',
    ...(onPolicy && onOwnSamples(settings)),

    async prepare(preparation) {
      const { decoder, loadModel } = preparation;
      const teacher = await loadModel(name);
      const classes = checkSameTokens(decoder, teacher.model, `the teacher ${name}`);
      // The student learns to end where the teacher does. Its own ends stay first, since some readers take only one.
      decoder.stopAlsoAt([decoder, teacher.model].flatMap(endsOf));
      const rollouts = onPolicy ? await openRollouts(preparation, settings) : undefined;
      return { teacher, classes, rollouts, [Symbol.dispose]: () => rollouts?.[Symbol.dispose]() };
    },

    loss: (microbatch, { teacher, classes }) =>
      microbatch.with(teacher).atOwnRows((taught) =>
        microbatch.atOwnRows((own, share) => {
          const options = { beta, temperature, classes, mask: own.targets.map((target) => Number(target !== MASKED)) };
          const { sum } = summedDivergence(factorsOf(own), factorsOf(taught), options, microbatch.earlyHeadSum());
          return { sum: share.total(sum), count: addInOrder(microbatch.targetCounts) };
        }),
      ),
  };
}
