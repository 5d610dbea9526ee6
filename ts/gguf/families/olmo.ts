import { settingsOf } from '../../models/families/common/rotary.js';
import { headSizeOf } from '../../models/families/llama.js';
import { olmo3 } from '../../models/families/olmo/olmo3.js';
import { olmoe } from '../../models/families/olmo/olmoe.js';
import { conversion, expertsOf, NAMES, onlyEvenHeads, onlySilu, periodicWindows, sizesOf } from './architecture.js';
import { isScaled, rotarySettings } from './rotary.js';

export const OLMO_CONVERSIONS = [
  conversion(olmo3, (config, decoder) => {
    const windows = periodicWindows(decoder, 4);
    return {
      name: 'olmo2',
      names: NAMES,
      settings: { ...sizesOf(config), ...windows.settings },
      rotary: rotarySettings(config, headSizeOf(config)),
      lacks: {
        ...onlySilu(config),
        ...onlyEvenHeads(config),
        ...windows.lacks,
        attention_bias: config.attention_bias,
        'a sliding_attention that is scaled, or has its own rope_theta':
          isScaled(config.sliding) || settingsOf(config.sliding).theta !== settingsOf(config).theta,
      },
      needsHead: true,
    };
  }),

  conversion(olmoe, (config) => ({
    name: 'olmoe',
    names: NAMES,
    settings: { ...sizesOf(config), ...expertsOf(config.experts, config.num_experts_per_tok) },
    rotary: rotarySettings(config, headSizeOf(config)),
    lacks: {
      ...onlySilu(config),
      ...onlyEvenHeads(config),
      attention_bias: config.attention_bias,
      clip_qkv: config.clip_qkv,
      norm_topk_prob: config.norm_topk_prob,
      'fewer num_key_value_heads than heads': (config.num_key_value_heads ?? Infinity) < config.num_attention_heads,
    },
    needsHead: true,
  })),
];
