// Which model a job runs, and the adapters on it.
import type { z } from 'zod';
import { option } from '../native/option-names.js';
import { runOptions } from './declaration.js';
import { belowOne, listOf, oneOf, paths, positive, text, toggle, wholeFrom } from './option-types.js';

const BASE_OPTIONS = runOptions('Model', {
  model: {
    type: text,
    role: 'input',
    perRank: true,
    value: 'M',
    help: 'a Hugging Face model folder or Hub id',
    otherNames: ['model_name_or_path base_model model_name model_id pretrained_model_name_or_path'],
  },
  revision: {
    type: text.optional(),
    role: 'input',
    value: 'R',
    help: 'a branch, tag or commit on the Hub',
    otherNames: ['model_revision revision_of_model'],
  },
  import: {
    type: paths.optional(),
    role: 'layout',
    perRank: true,
    value: 'FILE...',
    help: 'modules that every rank imports first, such as one that registers a family',
  },
  precision: {
    type: oneOf('f32', 'bf16').optional(),
    role: 'fixed',
    help: 'the type of weights and activations',
    defaultText: 'bf16 on a GPU, unless that would undo a fine-tuning; else f32',
    otherNames: [
      ['bf16 fp16 bfloat16 float16 pure_bf16 dtype torch_dtype infer_dtype mixed_precision', 'which takes f32 or bf16'],
    ],
    otherValues: [
      [/^(torch\.)?bfloat16$/, 'its counterpart is bf16'],
      [/^((torch\.)?float32|fp32)$/, 'its counterpart is f32'],
    ],
  },
});

export const ADAPTER_OPTIONS = runOptions('Adapters', {
  adapter: {
    type: text.optional(),
    role: 'input',
    perRank: true,
    value: 'DIR',
    help: "the folder of a LoRA adapter in PEFT's format, to put on the model",
    otherNames: ['lora_model_dir adapter_name_or_path'],
  },
  quantize: {
    type: oneOf('nf4', 'none').optional(),
    role: 'fixed',
    help: "store the blocks' frozen linear layers in 4 bits",
    defaultText: `as the model is stored, or ${option('adapter')} was trained`,
    otherNames: [
      [
        'load_in_4bit bnb_4bit_quant_type qlora quantization_bit quantization_method quantization_type',
        'which takes only nf4',
      ],
    ],
  },
});

/** For every command that runs a model. */
export const MODEL_OPTIONS = { ...BASE_OPTIONS, ...ADAPTER_OPTIONS };

export const NEW_MODEL_OPTIONS = runOptions('Model', {
  fromScratch: {
    type: toggle.default(false),
    role: 'result',
    help: "start from random weights; only the model's config is read",
    otherNames: ['train_from_scratch reinit_weights'],
  },
});

/** For training an adapter. They are refused without one. */
export const LORA_OPTIONS = runOptions('Adapters', {
  loraRank: {
    type: wholeFrom(1).optional(),
    role: 'fixed',
    value: 'N',
    help: 'freeze the model, and train LoRA adapters of this rank',
    otherNames: ['lora_r r use_peft lora', ['finetuning_type', 'for LoRA; without it, all weights are trained']],
  },
  loraAlpha: {
    type: positive.optional(),
    role: 'result',
    value: 'X',
    help: "the adapters' scale is this over the rank",
    defaultText: 'twice the rank',
  },
  rslora: {
    type: toggle.optional(),
    role: 'result',
    help: `divide ${option('loraAlpha')} by the square root of the rank instead`,
    otherNames: ['use_rslora peft_use_rslora'],
  },
  loraDropout: {
    type: belowOne.optional(),
    role: 'result',
    value: 'X',
    help: "dropout on the adapters' inputs",
    defaultText: '0',
  },
  loraTargets: {
    type: listOf(text).optional(),
    role: 'fixed',
    value: 'A,B',
    help: "endings of transformers' names for layers, such as q_proj",
    defaultText: 'all linear layers of the blocks',
    otherNames: [
      [
        'lora_target_modules target_modules lora_target lora_target_linear lora_target_parameters target_parameters',
        'which is all linear layers by default',
      ],
    ],
  },
  trainModules: {
    type: listOf(text).optional(),
    role: 'fixed',
    value: 'A,B',
    help: 'modules to train in full beside the adapters, such as lm_head',
    otherNames: ['lora_modules_to_save modules_to_save additional_target'],
  },
  freezeUntrainedRows: {
    type: toggle.default(false),
    role: 'fixed',
    help: 'beside an adapter, do not train the rows of tokens that the model never learnt',
  },
});

export type AdapterSettings = Partial<z.output<z.ZodObject<typeof ADAPTER_OPTIONS & typeof LORA_OPTIONS>>> & {
  readonly addTokens?: readonly string[];
};

export const usesAdapter = ({ adapter, loraRank }: AdapterSettings): boolean => (adapter ?? loraRank) !== undefined;
