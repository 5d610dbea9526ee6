// How a model's own answers are sampled and scored, in a run and in its evaluation.
import { z } from 'zod';
import { DEFAULT_CALL_SECONDS } from '../rollouts/tools.js';
import { runOptions } from './declaration.js';
import { amount, fraction, paths, positive, text, wholeFrom } from './option-types.js';

const GRPO = ['objective', ['grpo']] as const;
/** Supervised tuning samples the answers that its evaluations show. */
const ANY_THAT_SAMPLES = ['objective', ['grpo', 'distill', 'sft']] as const;

export const SAMPLING_OPTIONS = runOptions('Sampling', {
  reward: {
    type: paths.optional(),
    role: 'input',
    perRank: true,
    onlyWith: GRPO,
    value: 'FILE...',
    help: "ES modules whose functions score an answer, or reward models' folders; the rewards are summed",
    otherNames: ['reward_funcs reward_model reward_model_name_or_path'],
  },
  tools: {
    type: text.optional(),
    role: 'input',
    perRank: true,
    onlyWith: GRPO,
    value: 'FILE',
    help: 'an ES module of tools that the model can call while it samples, or a JSON list of their schemas',
  },
  samples: {
    type: wholeFrom(1).optional(),
    role: 'result',
    onlyWith: GRPO,
    value: 'N',
    help: 'answers to each prompt',
    defaultText: '8 for grpo, and otherwise 1',
    otherNames: ['num_generations'],
  },
  maxNewTokens: {
    type: wholeFrom(1).optional(),
    role: 'result',
    onlyWith: ANY_THAT_SAMPLES,
    value: 'N',
    help: "the most tokens after a prompt, with all turns and tools' results",
    defaultText: '512, or up to 64 for the answers of a supervised run',
    otherNames: ['max_completion_length'],
  },
  temperature: {
    type: amount.optional(),
    role: 'result',
    onlyWith: ANY_THAT_SAMPLES,
    value: 'X',
    help: 'divides the logits before sampling, and before a distillation compares them',
    defaultText: '1 in training; otherwise 0, unless another option asks for sampling',
  },
  topK: {
    type: wholeFrom(0).optional(),
    role: 'result',
    onlyWith: ANY_THAT_SAMPLES,
    value: 'N',
    help: 'sample among this many of the likeliest tokens; 0 keeps all',
  },
  topP: {
    type: fraction.refine((value) => value > 0, { error: 'a number above 0 and at most 1' }).optional(),
    role: 'result',
    onlyWith: ANY_THAT_SAMPLES,
    value: 'X',
    help: 'sample among the likeliest tokens that add up to this probability',
  },
  stop: {
    type: z.union([text, z.array(text).readonly()], { error: 'texts that are not empty' }).optional(),
    role: 'result',
    onlyWith: ANY_THAT_SAMPLES,
    value: 'TEXT...',
    help: 'also end an answer at any of these texts or special tokens',
  },
  callTimeout: {
    type: positive.optional(),
    role: 'layout',
    onlyWith: GRPO,
    value: 'SECONDS',
    help: 'the time that one call of a reward or a tool may take',
    defaultText: String(DEFAULT_CALL_SECONDS),
  },
  cacheTokens: {
    type: wholeFrom(1).optional(),
    role: 'layout',
    onlyWith: ANY_THAT_SAMPLES,
    value: 'N',
    help: "the most tokens in a rank's cache while it samples",
    defaultText: '32768, or what one sample needs',
  },
});

export const ANSWER_OPTIONS = runOptions('Evaluation', {
  evalAnswers: {
    type: wholeFrom(0).optional(),
    role: 'layout',
    onlyWith: ['objective', ['sft']],
    value: 'N',
    help: 'the held-out prompts that are answered at each evaluation, for the report',
    defaultText: '3',
  },
});
