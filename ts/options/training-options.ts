// How a run trains, and how it is evaluated.
import { option } from '../native/option-names.js';
import { dataEntries } from './data-options.js';
import { runOptions } from './declaration.js';
import { amount, belowOne, fraction, listOf, oneOf, positive, share, text, toggle, wholeFrom } from './option-types.js';

const OPTIMIZERS = ['adamw', 'adamw8bit', 'muon', 'adam', 'sgd', 'adagrad', 'rmsprop', 'adan'] as const;
const SCHEDULES = ['constant', 'linear', 'cosine', 'wsd'] as const;

export const TRAINING_OPTIONS = runOptions('Training', {
  steps: {
    type: wholeFrom(1).optional(),
    role: 'length',
    value: 'N',
    help: 'optimizer steps, running on into further epochs',
    otherNames: ['max_steps'],
    otherValues: [[/^-1$/, `leave it out to train for ${option('epochs')}`]],
  },
  epochs: {
    type: positive.optional(),
    role: 'length',
    insteadOf: 'steps',
    value: 'N',
    help: 'passes over the data',
    defaultText: '1',
    otherNames: ['num_train_epochs num_epochs'],
  },
  batchSize: {
    type: wholeFrom(1).optional(),
    role: 'result',
    value: 'N',
    help: 'examples per step, over all ranks',
    defaultText: '8',
    otherNames: [
      [
        'per_device_train_batch_size gradient_accumulation_steps micro_batch_size train_batch_size',
        `which counts the examples of a whole step, over all ranks; ${option('microBatchTokens')} cuts it into passes`,
      ],
    ],
  },
  batchTokens: {
    type: wholeFrom(1).optional(),
    role: 'result',
    insteadOf: 'batchSize',
    value: 'N',
    help: 'as many whole examples as fit this many tokens',
  },
  seed: {
    type: wholeFrom(0).default(0),
    role: 'result',
    value: 'N',
    help: 'seeds the data order, dropout and new weights',
    otherNames: ['data_seed'],
  },
  shuffle: {
    type: toggle.default(true),
    role: 'result',
    help: "keep the files' order in every epoch",
    otherNames: [
      ['disable_shuffling shuffle_dataset shuffle_merged_datasets curriculum_sampling', 'for the order of the files'],
    ],
  },
  optimizer: {
    type: oneOf(...OPTIMIZERS).default('adamw'),
    role: 'fixed',
    value: 'NAME',
    help: `one of ${OPTIMIZERS.join(', ')}`,
    otherNames: ['optim', ['use_muon', 'which takes muon']],
    otherValues: [
      [/^(paged_?)?adamw_?((bnb|torch)_)?8_?bit$/i, 'its counterpart is adamw8bit'],
      [/^(ao_)?adamw_(torch_)?(4bit|fp8)$/i, 'the nearest is adamw8bit, which keeps its state in 8-bit codes'],
      [/^(adamw(_(torch|hf|apex)(_fused|_xla)?)?|paged_adamw_32bit)$/i, 'its counterpart is adamw'],
    ],
  },
  lr: {
    type: amount.optional(),
    role: 'result',
    value: 'X',
    help: 'the peak learning rate',
    defaultText: '5e-5; 2e-4 for LoRA; 6e-4 from scratch; lower for dpo, reward and on samples',
    otherNames: ['learning_rate'],
  },
  eps: {
    type: amount.optional(),
    role: 'result',
    onlyWith: ['optimizer', OPTIMIZERS.filter((name) => name !== 'sgd')],
    value: 'X',
    help: 'as in torch.optim',
    otherNames: ['adam_epsilon'],
  },
  betas: {
    type: listOf(belowOne).optional(),
    role: 'result',
    onlyWith: ['optimizer', ['adamw', 'adamw8bit', 'muon', 'adam', 'adan']],
    value: 'A,B',
    help: 'two, as in torch.optim, or three for adan',
    otherNames: ['adam_beta1 adam_beta2 adam_beta3'],
  },
  momentum: {
    type: amount.optional(),
    role: 'result',
    onlyWith: ['optimizer', ['sgd', 'rmsprop', 'muon']],
    value: 'X',
    help: 'for sgd, rmsprop and muon',
  },
  weightDecay: {
    type: amount.default(0),
    role: 'result',
    value: 'X',
    help: 'on parameters of two or more dimensions',
  },
  schedule: {
    type: oneOf(...SCHEDULES).default('linear'),
    role: 'result',
    value: 'NAME',
    help: `as in transformers: ${SCHEDULES.join(', ')}`,
    otherNames: ['lr_scheduler_type lr_scheduler scheduler'],
    otherValues: [
      [/^constant_with_warmup$/, `its counterpart is constant, with ${option('warmupSteps')}`],
      [/^cosine(_warmup)?_with_min_lr$/, `its counterpart is cosine, with ${option('minLrRatio')}`],
      [/^warmup_stable_decay$/, 'its counterpart is wsd'],
    ],
  },
  warmupSteps: {
    type: wholeFrom(0).optional(),
    role: 'result',
    value: 'N',
    help: 'steps over which the learning rate rises from 0',
    otherValues: [[/^0\.\d+$/, `for a share of the steps, use ${option('warmupRatio')}`]],
  },
  warmupRatio: {
    type: fraction.optional(),
    role: 'result',
    insteadOf: 'warmupSteps',
    value: 'X',
    help: 'that share of the steps',
  },
  decaySteps: {
    type: wholeFrom(0).optional(),
    role: 'result',
    onlyWith: ['schedule', ['wsd']],
    value: 'N',
    help: "the length of wsd's decay",
    defaultText: 'a tenth of the steps',
  },
  minLrRatio: {
    type: fraction.default(0),
    role: 'result',
    value: 'X',
    help: 'the last learning rate, as a share of the peak',
    otherNames: ['cosine_min_lr_ratio min_lr_rate', ['min_lr', 'which is a share of the peak rate']],
  },
  clipNorm: {
    type: amount.default(1),
    role: 'result',
    value: 'X',
    help: "the limit on the whole gradient's norm; 0 turns it off",
    otherNames: ['max_grad_norm gradient_clipping'],
  },
  labelSmoothing: {
    type: fraction.default(0),
    role: 'result',
    value: 'X',
    help: 'the share of each target that is spread over the vocabulary',
    otherNames: ['label_smoothing_factor'],
  },
  routerAuxLoss: {
    type: amount.optional(),
    role: 'result',
    value: 'X',
    help: "the balancing loss's coefficient",
    defaultText: "the model's",
    otherNames: ['router_aux_loss_coef moe_aux_loss_coef'],
  },
});

export const EVALUATION_OPTIONS = runOptions('Evaluation', {
  evalData: {
    type: dataEntries.optional(),
    role: 'layout',
    perRank: true,
    value: 'FILE...',
    help: `files to evaluate on, which are read as ${option('data')} is`,
    otherNames: ['eval_dataset test_datasets validation_file'],
  },
  evalDataSplit: {
    type: text.optional(),
    role: 'layout',
    value: 'NAME',
    help: `the split of ${option('evalData')} on the Hub`,
    defaultText: 'validation, or else test',
    otherNames: ['dataset_test_split'],
  },
  evalSplit: {
    type: share.optional(),
    role: 'result',
    insteadOf: 'evalData',
    value: 'X',
    help: 'hold this share of the examples out, to evaluate on',
    otherNames: [['val_set_size val_size test_split_size', 'which takes a share of the examples']],
  },
  evalEvery: {
    type: wholeFrom(1).optional(),
    role: 'layout',
    value: 'STEPS',
    help: 'evaluate after every so many steps, and at the start and the end',
    defaultText: 'after each epoch',
    otherNames: [['eval_steps eval_strategy evaluation_strategy evals_per_epoch', 'which counts steps']],
  },
  keepBest: {
    type: toggle.default(true),
    role: 'layout',
    help: "do not keep the model with the lowest held-out loss in the run's best/",
  },
});
