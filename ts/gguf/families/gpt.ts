import { gptOss } from '../../models/families/gpt/gpt-oss.js';
import { gpt2 } from '../../models/families/gpt/gpt2.js';
import { headSizeOf } from '../../models/families/llama.js';
import { float } from '../file.js';
import { conversion, expertsOf, NAMES, orderBy, periodicWindows, sizesOf } from './architecture.js';
import { rotarySettings } from './rotary.js';

export const GPT_CONVERSIONS = [
  conversion(gpt2, (config) => ({
    name: 'gpt2',
    names: { ...NAMES, 'input.positions': 'position_embd' },
    settings: {
      feed_forward_length: config.n_inner ?? 4 * config.n_embd,
      'attention.head_count': config.n_head,
      'attention.layer_norm_epsilon': float(config.layer_norm_epsilon),
    },
    lacks: {
      'an activation_function other than gelu_new': config.activation_function !== 'gelu-tanh',
      'scale_attn_weights turned off': !config.scale_attn_weights,
      scale_attn_by_inverse_layer_idx: config.scale_attn_by_inverse_layer_idx,
    },
  })),

  conversion(gptOss, (config, decoder) => {
    const windows = periodicWindows(decoder, 2);
    return {
      name: 'gpt-oss',
      names: {
        ...NAMES,
        'attention.sinks': 'attn_sinks.weight',
        feedForwardNorm: 'post_attention_norm',
        'feedForward.experts.gateUp': [
          { name: 'ffn_gate_exps', rows: orderBy((at) => 2 * at, 0.5) },
          { name: 'ffn_up_exps', rows: orderBy((at) => 2 * at + 1, 0.5) },
        ],
      },
      settings: {
        ...sizesOf(config),
        ...windows.settings,
        ...expertsOf(config.num_experts, config.num_experts_per_tok, config.intermediate_size),
      },
      rotary: rotarySettings(config, headSizeOf(config), ['linear', 'yarn', 'rounding']),
      lacks: {
        ...windows.lacks,
        'attention_bias turned off': !config.attention_bias,
        'a swiglu_alpha other than 1.702': config.swiglu_alpha !== 1.702,
        'a swiglu_limit other than 7': config.swiglu_limit !== 7,
      },
      needsHead: true,
    };
  }),
];
