// Llama, and the families that differ little from it.
import { settingsOf } from '../../models/families/common/rotary.js';
import { granite, granite4, graniteMoe } from '../../models/families/granite.js';
import { lfm2 } from '../../models/families/lfm2.js';
import { headSizeOf, type LlamaConfig, llama } from '../../models/families/llama.js';
import { ministral3 } from '../../models/families/mistral/ministral.js';
import { mistral, mixtral } from '../../models/families/mistral/mistral.js';
import { phi3 } from '../../models/families/phi.js';
import { smollm3 } from '../../models/families/smollm.js';
import { rotariesIn } from '../../nn/mixers/rotary.js';
import { float, type Metadata } from '../file.js';
import {
  type Architecture,
  attentionsOf,
  conversion,
  expertsOf,
  gateAndUp,
  inPairs,
  NAMES,
  onlyEvenHeads,
  onlySilu,
  sizesOf,
} from './architecture.js';
import { rotarySettings } from './rotary.js';

/** These architectures rotate neighbours together. */
function likeLlama(name: string, config: LlamaConfig, settings?: Metadata): Architecture {
  const rows = inPairs(headSizeOf(config));
  return {
    name,
    names: {
      ...NAMES,
      'attention.query': { name: 'attn_q', rows },
      'attention.key': { name: 'attn_k', rows },
      'feedForward.gateUp': gateAndUp(''),
    },
    settings: { ...sizesOf(config), ...settings },
    rotary: rotarySettings(config, headSizeOf(config), ['linear', 'yarn', 'longrope', 'table']),
    lacks: onlySilu(config),
  };
}

type Factor = `${'embedding' | 'attention' | 'residual'}_multiplier` | 'logits_scaling';

const graniteFactors = (config: Partial<Record<Factor, number | null>>): Metadata => ({
  embedding_scale: float(config.embedding_multiplier ?? 1),
  'attention.scale': float(config.attention_multiplier ?? 1),
  residual_scale: float(config.residual_multiplier ?? 1),
  logit_scale: float(config.logits_scaling ?? 1),
});

export const LLAMA_CONVERSIONS = [
  conversion(llama, (config) => likeLlama('llama', config)),
  conversion(mistral, (config) => likeLlama('llama', config)),
  conversion(mixtral, (config) => likeLlama('llama', config, expertsOf(config.experts, config.num_experts_per_tok))),

  conversion(ministral3, (config) => {
    const { scaling, originalPositions } = settingsOf(config);
    return likeLlama('mistral3', config, {
      'attention.temperature_scale': float(Number(scaling.given.llama_4_scaling_beta ?? 0)),
      'rope.scaling.original_context_length': originalPositions,
    });
  }),

  conversion(smollm3, (config, { layers }) => ({
    ...likeLlama('smollm3', config),
    rotary: rotarySettings(config, headSizeOf(config)),
    lacks: {
      ...onlySilu(config),
      'attention_bias or mlp_bias': config.attention_bias || config.mlp_bias,
      'no_rope_layers other than every fourth': layers.some(
        (layer, index) => (rotariesIn(layer).length === 0) !== (index % 4 === 3),
      ),
    },
  })),

  conversion(granite, (config) => likeLlama('granite', config, graniteFactors(config))),
  conversion(graniteMoe, (config) =>
    likeLlama('granitemoe', config, {
      ...graniteFactors(config),
      ...expertsOf(config.num_local_experts, config.num_experts_per_tok),
    }),
  ),
  conversion(granite4, (config) =>
    likeLlama('granite', config, {
      ...graniteFactors(config),
      feed_forward_length: config.shared_intermediate_size,
      // For Granite, this says whether there are rotary positions at all.
      'rope.scaling.finetuned': Boolean(config.position_embedding_type),
    }),
  ),

  conversion(phi3, (config) => ({
    name: 'phi3',
    names: { ...NAMES, 'feedForward.gateUp': 'ffn_up' },
    settings: sizesOf(config),
    rotary: rotarySettings(config, headSizeOf(config), ['longrope']),
    lacks: { ...onlySilu(config), ...onlyEvenHeads(config) },
  })),

  conversion(lfm2, (config, decoder) => ({
    name: 'lfm2',
    names: {
      ...NAMES,
      'head.norm': 'token_embd_norm',
      'attention.up': 'shortconv.in_proj',
      'attention.convolution': 'shortconv.conv',
      'attention.down': 'shortconv.out_proj',
    },
    settings: {
      ...sizesOf(config),
      // A layer without keys convolves.
      'attention.head_count_kv': Int32Array.from(attentionsOf(decoder), (has) =>
        has ? config.num_key_value_heads : 0,
      ),
      'shortconv.l_cache': config.conv_L_cache,
    },
    rotary: rotarySettings(config, headSizeOf(config)),
    lacks: { ...onlyEvenHeads(config), conv_bias: config.conv_bias, 'a conv_L_cache of 1': config.conv_L_cache === 1 },
  })),
];
