// What TRL, transformers and Axolotl call the options.

const IN_PIECES = 'which counts the examples of a whole step, over all ranks; --micro-batch-tokens cuts it into passes';

/** Our flag, their names, and what to know when changing over. */
const COUNTERPARTS: readonly (readonly [flag: string, names: string, note?: string])[] = [
  ['--model', 'model_name_or_path base_model model_name model_id'],
  ['--revision', 'model_revision revision_of_model'],
  ['--data', 'dataset dataset_name datasets train_file train_dataset data_files', 'which takes files'],
  ['--columns', 'dataset_text_field', 'as in text=FIELD'],
  ['--chat-template', 'chat_template_path chat_template_jinja'],
  ['--train-on', 'assistant_only_loss completion_only_loss train_on_inputs roles_to_train'],
  ['--max-length', 'max_seq_length max_seq_len sequence_len block_size'],
  ['--out', 'output_dir output'],
  ['--lr', 'learning_rate'],
  ['--epochs', 'num_train_epochs num_epochs'],
  ['--steps', 'max_steps'],
  ['--batch-size', 'per_device_train_batch_size gradient_accumulation_steps micro_batch_size', IN_PIECES],
  ['--micro-batch-tokens', 'per_device_eval_batch_size eval_batch_size', 'the most tokens in one forward pass'],
  ['--optimizer', 'optim'],
  ['--betas', 'adam_beta1 adam_beta2'],
  ['--eps', 'adam_epsilon'],
  ['--schedule', 'lr_scheduler_type lr_scheduler'],
  ['--min-lr-ratio', 'cosine_min_lr_ratio'],
  ['--clip-norm', 'max_grad_norm'],
  ['--label-smoothing', 'label_smoothing_factor'],
  ['--router-aux-loss', 'router_aux_loss_coef'],
  ['--seed', 'data_seed'],
  ['--precision', 'bf16 fp16 dtype torch_dtype mixed_precision', 'which takes f32 or bf16'],
  ['--recompute', 'gradient_checkpointing'],
  ['--lora-rank', 'lora_r r use_peft lora'],
  ['--lora-targets', 'lora_target_modules target_modules lora_target_linear', 'which is all linear layers by default'],
  ['--train-modules', 'lora_modules_to_save modules_to_save'],
  ['--rslora', 'use_rslora peft_use_rslora'],
  ['--adapter', 'lora_model_dir'],
  ['--quantize', 'load_in_4bit load_in_8bit bnb_4bit_quant_type qlora', 'which takes nf4'],
  ['--save-every', 'save_steps save_strategy saves_per_epoch'],
  ['--keep', 'save_total_limit'],
  ['--resume', 'resume_from_checkpoint auto_resume_from_checkpoints'],
  ['--eval-data', 'eval_dataset test_datasets validation_file'],
  ['--eval-split', 'val_set_size'],
  ['--eval-every', 'eval_steps eval_strategy evaluation_strategy evals_per_epoch'],
  [
    '--ranks',
    'num_processes gpus num_gpus nproc_per_node fsdp fsdp_config deepspeed',
    'over which the model is always sharded',
  ],
  ['--device', 'use_cpu no_cuda'],
  ['--timeout', 'ddp_timeout'],
];

const NEEDLESS: readonly (readonly [names: string, reason: string])[] = [
  ['packing sample_packing padding_free pad_to_sequence_len group_by_length', 'examples are always packed'],
  ['logging_steps logging_strategy logging_dir report_to', 'every step goes to metrics.jsonl and tensorboard/'],
  ['flash_attention attn_implementation use_liger_kernel torch_compile', 'the kernels are always fused'],
  ['load_best_model_at_end', 'a run that evaluates keeps its best model'],
];

/** What to do in place of another trainer's option, if it is one. `flags` are the command's. */
export function adviceOn(snakeCase: string, flags: readonly string[]): string | undefined {
  const isAmong = (names: string): boolean => names.split(' ').includes(snakeCase);
  const [flag, , note] = COUNTERPARTS.find(([, names]) => isAmong(names)) ?? [];
  if (flag && !flags.includes(flag)) return `its counterpart, ${flag}, does not apply here`;
  if (flag) return note ? `use ${flag}, ${note}` : `use ${flag}`;
  const [, reason] = NEEDLESS.find(([names]) => isAmong(names)) ?? [];
  return reason && `leave it out, since ${reason}`;
}
