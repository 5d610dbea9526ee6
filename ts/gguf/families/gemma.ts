import type { Decoder } from '../../models/decoder.js';
import { settingsOf } from '../../models/families/common/rotary.js';
import { gemma2, gemma3Text } from '../../models/families/gemma/gemma.js';
import { gemma4Text, gemma4UnifiedText } from '../../models/families/gemma/gemma4.js';
import type { Gemma4Config } from '../../models/families/gemma/gemma4-config.js';
import { headSizeOf, type LlamaConfig } from '../../models/families/llama.js';
import { float } from '../file.js';
import {
  type Architecture,
  conversion,
  expertsOf,
  gateAndUp,
  type Lacks,
  NAMES,
  periodicWindows,
  sizesOf,
} from './architecture.js';
import { isScaled, rotarySettings } from './rotary.js';

type GemmaConfig = LlamaConfig & { attention_bias: boolean };

const gemmaLacks = (config: GemmaConfig): Lacks => ({
  'a hidden_activation other than gelu_pytorch_tanh': config.hidden_act !== 'gelu-tanh',
  attention_bias: config.attention_bias,
});

/** llama.cpp reads no scale for the scores. It knows the 27B model, which has another, by its number of layers. */
function onlyUsualScale(config: GemmaConfig & { query_pre_attn_scalar: number }, layersOf27B: number): Lacks {
  const is27B = config.num_hidden_layers === layersOf27B;
  const usual = is27B ? Math.floor(config.hidden_size / config.num_attention_heads) : headSizeOf(config);
  return { [`a query_pre_attn_scalar other than ${usual}`]: config.query_pre_attn_scalar !== usual };
}

function gemma4(config: Gemma4Config, decoder: Decoder): Architecture {
  const { types, byType, firstSharing, intermediate_size: width, hidden_size_per_layer_input: ownWidth } = config;
  const { sliding_attention: local, full_attention: global } = byType;
  const rotary = rotarySettings(global, headSizeOf(global), ['table']);
  const sources = types.slice(0, firstSharing).slice(-2).join();
  return {
    name: 'gemma4',
    names: {
      ...NAMES,
      'input.sideInputs.table': 'per_layer_token_embd',
      'input.sideInputs.projection': { name: 'per_layer_model_proj', ignoresAdapter: true },
      'input.sideInputs.norm': 'per_layer_proj_norm',
      afterDense: 'post_ffw_norm_1',
      'mixture.routerNorm.weight': 'ffn_gate_inp.scale',
      'mixture.router': 'ffn_gate_inp',
      'mixture.before': 'pre_ffw_norm_2',
      'mixture.experts.gateUp': gateAndUp('_exps'),
      'mixture.experts.down': 'ffn_down_exps',
      'mixture.expertScales': 'ffn_down_exps.scale',
      'mixture.after': 'post_ffw_norm_2',
      'embeddingBranch.gate': 'inp_gate',
      'embeddingBranch.projection': 'proj',
      'embeddingBranch.norm': 'post_norm',
      scale: 'layer_output_scale.weight',
    },
    settings: {
      ...sizesOf(global),
      ...(config.enable_moe_block &&
        expertsOf(config.num_experts ?? 0, config.top_k_experts ?? 0, config.moe_intermediate_size ?? 0)),
      feed_forward_length: Int32Array.from(types, (_, layer) =>
        config.use_double_wide_mlp && layer >= firstSharing ? 2 * width : width,
      ),
      embedding_length_per_layer_input: ownWidth ?? 0,
      final_logit_softcapping: float(config.final_logit_softcapping ?? 0),
      'attention.head_count_kv': Int32Array.from(types, (type) => byType[type].num_key_value_heads ?? 1),
      'attention.shared_kv_layers': config.num_kv_shared_layers,
      'attention.sliding_window': config.sliding_window,
      'attention.sliding_window_pattern': types.map((type) => type === 'sliding_attention'),
      'attention.key_length_swa': headSizeOf(local),
      'attention.value_length_swa': headSizeOf(local),
      'rope.dimension_count_swa': headSizeOf(local),
      'rope.freq_base_swa': float(settingsOf(local).theta),
    },
    rotary,
    lacks: {
      ...gemmaLacks(config),
      'a scaled sliding_attention': isScaled(local),
      'an attention_factor for full_attention alone': rotary.settings['rope.scaling.attn_factor'],
      'keys that are shared by other layers than the last two with their own':
        config.num_kv_shared_layers > 0 && sources !== 'sliding_attention,full_attention',
      'a vocab_size_per_layer_input above vocab_size':
        ownWidth && config.vocab_size_per_layer_input > decoder.config.vocabularySize,
    },
  };
}

export const GEMMA_CONVERSIONS = [
  conversion(gemma2, (config, decoder) => {
    const [windows, { attn_logit_softcapping: scoreCap, final_logit_softcapping: logitCap }] = [
      periodicWindows(decoder, 2),
      config,
    ];
    return {
      name: 'gemma2',
      names: NAMES,
      settings: {
        ...sizesOf(config),
        ...windows.settings,
        attn_logit_softcapping: float(scoreCap ?? 0),
        final_logit_softcapping: float(logitCap ?? 0),
      },
      rotary: rotarySettings(config, config.head_dim),
      lacks: {
        ...gemmaLacks(config),
        ...onlyUsualScale(config, 46),
        ...windows.lacks,
        'scores or logits without softcapping': !scoreCap || !logitCap,
        'a head that is not the embedding': !decoder.config.tied,
      },
    };
  }),

  conversion(gemma3Text, (config, decoder) => {
    const windows = periodicWindows(decoder, 6);
    return {
      name: 'gemma3',
      names: NAMES,
      settings: {
        ...sizesOf(config),
        ...windows.settings,
        final_logit_softcapping: float(config.final_logit_softcapping ?? 0),
        'rope.freq_base_swa': float(settingsOf(config.sliding).theta),
      },
      rotary: rotarySettings(config, config.head_dim, ['linear']),
      lacks: {
        ...gemmaLacks(config),
        ...onlyUsualScale(config, 62),
        ...windows.lacks,
        'a scaled sliding_attention': isScaled(config.sliding),
      },
    };
  }),

  conversion(gemma4Text, gemma4),
  conversion(gemma4UnifiedText, gemma4),
];
