// Distillation: at each target, the student learns the teacher's whole distribution of the next token.
import { MASKED } from '../data/examples.js';
import type { PretrainedDecoder } from '../models/pretrained.js';
import type { HeadInput, ShardedDecoder } from '../models/sharded/sharded-decoder.js';
import { usableTokenizer } from '../models/text-files.js';
import { checkSameTokens } from '../models/vocabulary/same-tokens.js';
import { option } from '../native/index.js';
import { badInput } from '../support/bad-input.js';
import { summedDivergence } from '../tensor/ops/matmul/divergence.js';
import type { Objective } from './objective.js';
import { type ObjectiveSettings, withDefaults } from './settings.js';

interface Teaching {
  readonly teacher: ShardedDecoder;
  /** How many first ids the two distributions are over. */
  readonly classes: number;
}

const BETAS = { forward: 0, reverse: 1 };

const endsOf = (model: PretrainedDecoder): number[] => [...model.eosTokens, usableTokenizer(model)?.eosId ?? []].flat();

const factorsOf = ({ hidden, head, softcap }: HeadInput) => ({ hidden, weight: head, softcap });

export function distill(settings: ObjectiveSettings): Objective<Teaching> {
  const { teacher: name, divergence, temperature, onPolicy } = withDefaults(settings);
  if (name === undefined)
    throw badInput(`${option('objective')} distill needs a model to learn from; add ${option('teacher')} M`);
  if (onPolicy) throw badInput(`${option('onPolicy')} is not implemented; leave it out`);
  const beta = typeof divergence === 'number' ? divergence : BETAS[divergence];
  return {
    name: 'distill',
    unit: 'target',

    async prepare({ decoder, loadModel }) {
      const teacher = await loadModel(name);
      const classes = checkSameTokens(decoder, teacher.model, `the teacher ${name}`);
      // The student learns to end where the teacher does. Its own ends stay first, since some readers take only one.
      decoder.stopAlsoAt([decoder, teacher.model].flatMap(endsOf));
      return { teacher, classes };
    },

    loss: (microbatch, { teacher, classes }) =>
      microbatch.with(teacher).atHead((taught) =>
        microbatch.atHead((own) => {
          const options = { beta, temperature, classes, mask: own.targets.map((target) => Number(target !== MASKED)) };
          return summedDivergence(factorsOf(own), factorsOf(taught), options, microbatch.earlyHeadSum());
        }),
      ),
  };
}
