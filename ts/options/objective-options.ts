// What a run trains for.

import { z } from 'zod';
import { option } from '../native/option-names.js';
import { specifierOf } from '../objectives/load.js';
import { isObjective, type Objective } from '../objectives/objective.js';
import { runOptions } from './declaration.js';
import { amount, belowOne, oneOf, share, text, toggle } from './option-types.js';

const value = z.custom<Objective>(isObjective).meta({ published: 'Objective', from: '../objectives/objective.js' });
const objective = z
  .union([text, value], { error: "a built-in objective's name, a module's path, or what defineObjective gives" })
  .transform(specifierOf);

const divergence = z.union([oneOf('forward', 'reverse'), share], {
  error: 'forward, reverse, or a number between 0 and 1',
});

export const OBJECTIVE_OPTIONS = runOptions('Objective', {
  objective: {
    type: objective.optional(),
    role: 'input',
    perRank: true,
    value: 'NAME|MODULE',
    help: 'what to train for: sft, dpo, reward, distill, grpo, or the default export of an ES module',
    defaultText: 'sft',
    otherNames: ['stage rl'],
  },
  beta: {
    type: amount.optional(),
    role: 'result',
    onlyWith: ['objective', ['dpo', 'grpo']],
    value: 'X',
    help: 'how firmly the model is held to its reference',
    defaultText: '0.1 for dpo; 0 for grpo',
    otherNames: ['rl_beta dpo_beta pref_beta'],
  },
  preferenceLoss: {
    type: oneOf('sigmoid', 'ipo', 'hinge').optional(),
    role: 'result',
    onlyWith: ['objective', ['dpo']],
    help: 'the loss of dpo',
    defaultText: 'sigmoid',
    otherNames: ['pref_loss dpo_loss_type', ['loss_type', `or for GRPO ${option('grpoLoss')}`]],
  },
  reference: {
    type: text.optional(),
    role: 'input',
    perRank: true,
    onlyWith: ['objective', ['dpo']],
    value: 'M',
    help: 'the reference of dpo: a model or an adapter with the same tokens',
    defaultText: "the model that a run starts from; in `eval`, an adapter's base",
    otherNames: ['ref_model ref_model_name_or_path ref_model_adapters'],
  },
  teacher: {
    type: text.optional(),
    role: 'input',
    perRank: true,
    onlyWith: ['objective', ['distill']],
    value: 'M',
    help: 'the model to distil, which has the same tokens',
    otherNames: ['teacher_model teacher_model_name_or_path'],
  },
  divergence: {
    type: divergence.optional(),
    role: 'result',
    onlyWith: ['objective', ['distill']],
    value: 'forward|reverse|X',
    help: "forward is KL(teacher ‖ student), and X is the mixture that TRL's beta gives",
    defaultText: `forward; reverse with ${option('onPolicy')}`,
    otherValues: [
      [/^0(\.0*)?$/, 'its counterpart is forward'],
      [/^1(\.0*)?$/, 'its counterpart is reverse'],
    ],
  },
  onPolicy: {
    type: toggle.default(false),
    role: 'fixed',
    onlyWith: ['objective', ['distill']],
    help: "distil on the student's own samples, in place of the rows' answers",
    otherNames: [['lmbda', "for the student's samples in every step"]],
  },
  grpoLoss: {
    type: oneOf('dapo', 'dr-grpo', 'gspo').optional(),
    role: 'result',
    onlyWith: ['objective', ['grpo']],
    help: "the form of grpo's loss",
    defaultText: 'dapo',
    otherNames: [
      ['importance_sampling_level', 'where gspo has one ratio for a sequence'],
      ['scale_rewards', 'where dr-grpo leaves the rewards unscaled'],
    ],
    otherValues: [[/^dr_grpo$/, 'its counterpart is dr-grpo']],
  },
  epsilon: {
    type: belowOne.optional(),
    role: 'result',
    onlyWith: ['objective', ['grpo']],
    value: 'X',
    help: "clips grpo's probability ratio at 1 - X",
    defaultText: '0.2',
  },
  epsilonHigh: {
    type: amount.optional(),
    role: 'result',
    onlyWith: ['objective', ['grpo']],
    value: 'X',
    help: 'clips it at 1 + X',
    defaultText: `that of ${option('epsilon')}`,
  },
});
