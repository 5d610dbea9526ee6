// Advice on what TRL, transformers, PEFT, Axolotl and LLaMA-Factory call options. The names that have a counterpart
// here stand in its declaration, and the lists below hold the rest.
import { existsSync } from 'node:fs';
import { asFlags, option } from '../../native/index.js';
import { SCHEMAS } from '../commands.js';
import { asGiven, type Declaration, declarationsOf } from '../declaration.js';
import { nearest, snakeCase } from './nearest-name.js';
import { sourcesAdvice } from './other-sources.js';

const FOR_CHATS = 'for every token of a chat; to train a plain prompt too, join it and its completion in "text"';

/** A name that ends in `*` stands for all that start so. */
const NEEDLESS: readonly (readonly [names: string, reason: string])[] = [
  [
    'packing* sample_packing* eval_packing eval_sample_packing neat_packing padding_free pad_to_* group_by_length',
    'examples are always packed',
  ],
  ['logging_* report_to use_tensorboard plot_loss', 'every step goes to metrics.jsonl, tensorboard/ and report.html'],
  [
    'flash_attention flash_attn* sdp_attention xformers_attention attn_implementation use_liger* enable_liger_kernel liger_* torch_compile* lora_mlp_kernel lora_qkv_kernel lora_o_kernel',
    'the kernels are always fused',
  ],
  ['load_best_model_at_end', 'a run that evaluates keeps its best model'],
  ['eval_on_start', 'a run that evaluates starts with an evaluation'],
  ['model_type tokenizer_type', "the model's files say what it is"],
  [
    'dataset_prepared_path tokenized_path overwrite_cache dataset_num_proc dataset_processes preprocessing_* dataloader_num_workers',
    'rows are tokenized on all cores, and cached',
  ],
  ['resize_vocab', `the embedding grows for the tokens of ${option('addTokens')}`],
  ['eot_tokens', 'the chat template shows which tokens end a turn'],
  ['do_train do_eval', `the command and ${option('evalData')} or ${option('evalSplit')} say what to do`],
  ['use_vllm vllm vllm_*', 'the model that is trained does its own sampling'],
  ['precompute_ref_*', "the reference's log-probabilities are always computed once, and kept"],
  ['disable_dropout', 'objectives that compare probabilities turn dropout off themselves'],
  ['log_completions num_completions_to_print', "samples always go to the run's folder"],
  ['save_safetensors', 'weights are always saved as safetensors'],
];

/** Those that need a reason, or that a slip would turn into one of ours. */
const UNSUPPORTED: readonly (readonly [names: string, instead?: string])[] = [
  ['load_in_8bit', `${option('quantize')} nf4 stores the base in 4 bits`],
  ['wandb_* use_wandb', 'every step goes to metrics.jsonl and tensorboard/'],
  ['mlflow_* use_mlflow', 'set MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME'],
  ['push_to_hub', 'upload the result with `shardline push`'],
  ['overwrite_output_dir', 'a run is never overwritten'],
  ['special_tokens', `the tokenizer's files name its special tokens, and ${option('addTokens')} adds new ones`],
  ['lr_scheduler_kwargs', `${option('minLrRatio')} and ${option('decaySteps')} shape the schedule`],
  ['sync_ref_model ref_model_mixup_alpha ref_model_sync_steps', 'the reference stays as the run started'],
  [
    'num_iterations steps_per_generation generation_batch_size',
    'each step samples afresh, from the weights that it trains',
  ],
  ['reward_weights', 'the rewards are summed, so multiply inside their functions'],
  ['max_prompt_length', `${option('maxLength')} limits a prompt, and ${option('maxNewTokens')} its answer`],
  ['label_smoothing dpo_label_smoothing', `${option('labelSmoothing')} is for supervised tuning alone`],
  ['delta min_p'],
];

function isAmong(names: string, name: string): boolean {
  return names.split(' ').some((one) => (one.endsWith('*') ? name.startsWith(one.slice(0, -1)) : one === name));
}

const DEFAULT = 'leave it out, since that is the default';

/** Their names, the values as text for which the counterpart would mislead, and what to do. */
const BY_VALUE: readonly (readonly [names: string, values: RegExp, advice: string])[] = [
  [
    'load_in_* fp16 float16 pure_bf16 use_peft lora qlora use_rslora peft_use_rslora gradient_checkpointing activation_checkpointing',
    /^false$/,
    DEFAULT,
  ],
  [
    'train_on_* mask_history disable_shuffling curriculum_sampling train_from_scratch reinit_weights full_determinism',
    /^false$/,
    DEFAULT,
  ],
  ['save_only_model resume_from_checkpoint auto_resume_from_checkpoints use_cpu no_cuda do_sample', /^false$/, DEFAULT],
  ['assistant_only_loss completion_only_loss lora_target_linear shuffle_*', /^true$/, DEFAULT],
  [
    'assistant_only_loss',
    /^false$/,
    `use ${option('trainOn')} all for a chat's every token; the default is the assistant's turns`,
  ],
  ['completion_only_loss', /^false$/, `use ${option('trainOn')} all ${FOR_CHATS}`],
  ['lora_target', /^all$/, DEFAULT],
  ['val_set_size val_size', /^0$/, DEFAULT],
  [
    'eval_strategy evaluation_strategy',
    /^no$/,
    `leave it out, and give no ${option('evalData')} or ${option('evalSplit')}`,
  ],
  ['save_strategy', /^no$/, `use ${option('checkpoints', false)}`],
  ['stage', /^(sft|pt)$/, 'leave it out, since the rows decide what is trained'],
  ['stage rl', /^dpo$/, `use ${option('objective')} dpo`],
  ['stage', /^rm$/, `use ${option('objective')} reward`],
  ['rl', /^ipo$/, `use ${option('objective')} dpo and ${option('preferenceLoss')} ipo`],
  [
    'stage rl',
    /^(?!grpo$)/,
    `not supported; ${option('objective')} takes sft, dpo, reward, distill, grpo, or a module`,
  ],
  ['reward_model', /^true$/, `use ${option('objective')} reward`],
  ['loss_type', /^(nll|chunked_nll)$/, DEFAULT],
  ['loss_type', /^(dapo|dr_grpo)$/, `use ${option('grpoLoss')}, which takes dapo and dr-grpo`],
  [
    'loss_type pref_loss dpo_loss_type',
    /^(?!(sigmoid|ipo|hinge)$)/,
    `not supported; ${option('preferenceLoss')} takes sigmoid, ipo or hinge, and ${option('grpoLoss')} dapo, dr-grpo or gspo`,
  ],
  ['finetuning_type', /^full$/, `leave out both it and ${option('loraRank')}, to train all weights`],
  [
    'finetuning_type',
    /^(?!lora$)/,
    `not supported; ${option('loraRank')} trains adapters, and without it all weights are trained`,
  ],
  ['quantization_bit', /^(?!4$)/, `not supported; ${option('quantize')} nf4 stores the base in 4 bits`],
];

/** Where what to do depends on the value. A flag comes without one. */
function adviceByValue(name: string, value: unknown): string | undefined {
  if (value === undefined) return undefined;
  if (value === null) return 'leave it out, since it is empty';
  if (name === 'datasets' || name === 'test_datasets')
    return sourcesAdvice(option(name === 'datasets' ? 'data' : 'evalData'), value);
  return BY_VALUE.find(([names, values]) => isAmong(names, name) && values.test(String(value)))?.[2];
}

/** Our option for one of their names, in whichever command has it. */
function counterpartOf(theirs: string): { name: string; declared: Declaration; note?: string } | undefined {
  for (const [name, declared] of Object.values(SCHEMAS).flatMap(({ shape }) => declarationsOf(shape))) {
    for (const entry of declared.otherNames ?? []) {
      const [names, note] = typeof entry === 'string' ? [entry] : entry;
      if (isAmong(names, theirs)) return { name, declared, note };
    }
  }
  return undefined;
}

/** Says too what becomes of the value, which the counterpart would otherwise refuse in its turn. */
function counterpartAdvice(theirs: string, known: readonly string[], value: unknown): string | undefined {
  const counterpart = counterpartOf(theirs);
  if (!counterpart) return adviceByValue(theirs, value);
  const { name, declared, note } = counterpart;
  const ours = asGiven(name, declared);
  if (!known.includes(ours) && !known.includes(option(name))) return `its counterpart, ${ours}, does not apply here`;
  const onValue = adviceOnValue(declared, value);
  const advice = `use ${ours}${note ? `, ${note}` : ''}${onValue ? `; as for ${value}, ${onValue}` : ''}`;
  return adviceByValue(theirs, value) ?? advice;
}

/** What to write in place of an option that a command does not have. `known` has its own, as `option` names them. */
export function adviceOn(given: string, known: readonly string[], value?: unknown): string {
  const name = snakeCase(given);
  const spellings = known.map((one) => snakeCase(asFlags(one)));
  const find = (wanted: string): string | undefined => known[spellings.indexOf(wanted)];
  const own = find(name);
  if (own) return `the nearest is ${own}`;
  const opposite = find(`no_${name}`);
  if (opposite) return `that is the default, which ${opposite} turns off`;
  const advice = counterpartAdvice(name, known, value);
  if (advice) return advice;
  const [, reason] = NEEDLESS.find(([names]) => isAmong(names, name)) ?? [];
  if (reason) return `leave it out, since ${reason}`;
  const [isKnown, instead] = UNSUPPORTED.find(([names]) => isAmong(names, name)) ?? [];
  const near = !isKnown && nearest(given, spellings);
  const meant = near && find(near);
  return meant ? `the nearest is ${meant}` : instead ? `not supported; ${instead}` : 'not supported';
}

/** What to write in place of a value that one of our options does not take. */
export const adviceOnValue = ({ otherValues }: Declaration, value: unknown): string | undefined =>
  otherValues?.find(([values]) => values.test(String(value)))?.[1];

/** Values that would pass for a path or a name here, where another trainer means something else by them. */
export function misreadValue(name: string, value: unknown): string | undefined {
  if (name === 'loraTargets' && String(value) === 'all')
    return 'takes names of layers; leave it out for all linear ones';
  if (typeof value !== 'string') return undefined;
  if (name === 'adapter' && /^q?lora$/.test(value) && !existsSync(value)) {
    const quantized = value === 'qlora' ? ` and ${option('quantize')} nf4` : '';
    return `takes a saved adapter's folder; to train a new one, use ${option('loraRank')}${quantized}`;
  }
  if (name === 'chatTemplate' && /\{[{%].*[%}]\}/s.test(value) && !existsSync(value))
    return "takes a file's path, and not the template itself; save the text in a file, and give that";
  if (name === 'chatTemplate' && /^(?!chatml$)\w+$/i.test(value) && !existsSync(value))
    return "takes a Jinja file, chatml, or a model's id or folder; leave it out for the model's own";
  return undefined;
}

/** One message for all that is wrong, so that nobody has to try once for each. */
export const allOf = (faults: readonly string[]): string =>
  faults.length === 1 ? String(faults[0]) : [`${faults.length} options need a change:`, ...faults].join('\n  ');
