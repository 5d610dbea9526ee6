import type { Decoder } from '../../models/decoder.js';
import { rotaryOf, settingsOf } from '../../models/families/common/rotary.js';
import { deepseekV3 } from '../../models/families/deepseek/deepseek.js';
import { glm4Moe, glm4MoeLite } from '../../models/families/deepseek/glm.js';
import { headSizeOf } from '../../models/families/llama.js';
import { MixtureOfExperts } from '../../nn/layers/experts.js';
import { transpose } from '../../tensor/ops/general.js';
import { float, type Metadata } from '../file.js';
import {
  type Architecture,
  type ConfigOf,
  conversion,
  expertsOf,
  inPairs,
  type Lacks,
  NAMES,
  type Order,
  onlySilu,
  sizesOf,
} from './architecture.js';
import { isScaled, rotarySettings } from './rotary.js';

type LatentConfig = ConfigOf<typeof deepseekV3> | ConfigOf<typeof glm4MoeLite>;

const SIGMOID = 2;

function sigmoidExperts(config: LatentConfig | ConfigOf<typeof glm4Moe>, { layers }: Decoder) {
  const routed = layers.map((layer) => layer.modules().some((module) => module instanceof MixtureOfExperts));
  const dense = routed.lastIndexOf(false) + 1;
  const limitsGroups = config.topk_group < config.n_group;
  const count = config.num_local_experts ?? config.n_routed_experts;
  const settings: Metadata = {
    ...sizesOf(config),
    ...expertsOf(count, config.num_experts_per_tok, config.moe_intermediate_size),
    leading_dense_block_count: dense,
    expert_shared_count: config.n_shared_experts,
    expert_gating_func: SIGMOID,
    expert_group_count: limitsGroups ? config.n_group : 1,
    expert_group_used_count: limitsGroups ? config.topk_group : 1,
    expert_weights_norm: config.norm_topk_prob,
    expert_weights_scale: float(config.routed_scaling_factor),
  };
  const lacks: Lacks = {
    ...onlySilu(config),
    'a dense layer after one with experts': routed.slice(0, dense).includes(true),
    'an n_shared_experts of 0': config.n_shared_experts === 0,
  };
  return { settings, lacks };
}

/** llama.cpp attends to the latent itself, as one head of keys, and has each head's way out of it as two matrices. */
function latent(config: LatentConfig, decoder: Decoder): Architecture {
  const { num_attention_heads: heads, kv_lora_rank: rank, v_head_dim: valueSize, num_hidden_layers: layers } = config;
  const { qk_nope_head_dim: contentSize, qk_rope_head_dim: turning } = config;
  const [experts, { scaling }] = [sigmoidExperts(config, decoder), settingsOf(config)];
  const rotary = rotarySettings(config, turning, ['yarn']);
  const ofEachHead =
    (from: number, length: number): Order =>
    () =>
      Array.from(
        { length: heads * length },
        (_, at) => Math.floor(at / length) * (contentSize + valueSize) + from + (at % length),
      );
  const rotated = (name: string, headSize: number) => ({
    name,
    rows: config.rope_interleave ? undefined : inPairs(headSize, turning),
    ignoresAdapter: true,
  });
  return {
    name: 'deepseek2',
    names: {
      ...NAMES,
      'attention.query': rotated('attn_q', contentSize + turning),
      'attention.queryDown': { name: 'attn_q_a', ignoresAdapter: true },
      'attention.queryNorm': 'attn_q_a_norm',
      'attention.queryUp': rotated('attn_q_b', contentSize + turning),
      'attention.keyValueDown': rotated('attn_kv_a_mqa', rank + turning),
      'attention.keyValueNorm': 'attn_kv_a_norm',
      'attention.keyValueUp': [
        {
          name: 'attn_k_b',
          rows: ofEachHead(0, contentSize),
          change: (keys) => transpose(keys.reshape([heads, contentSize, rank])),
          shape: [heads, rank, contentSize],
          ignoresAdapter: true,
        },
        { name: 'attn_v_b', rows: ofEachHead(contentSize, valueSize), shape: [heads, valueSize, rank] },
      ],
    },
    settings: {
      ...experts.settings,
      'attention.head_count_kv': 1,
      'attention.key_length': rank + turning,
      'attention.value_length': rank,
      'attention.key_length_mla': contentSize + turning,
      'attention.value_length_mla': valueSize,
      'attention.q_lora_rank': config.q_lora_rank ?? 0,
      'attention.kv_lora_rank': rank,
    },
    rotary: {
      ...rotary,
      settings: {
        ...rotary.settings,
        // Here YaRN scales the scores in place of the rotated parts.
        'rope.scaling.attn_factor': undefined,
        'rope.scaling.yarn_log_multiplier': isScaled(config) ? float(0.1 * (scaling.mscale_all_dim ?? 0)) : undefined,
      },
    },
    lacks: {
      ...experts.lacks,
      attention_bias: config.attention_bias,
      'a qk_nope_head_dim of 0': contentSize === 0,
      'YaRN without an mscale that equals mscale_all_dim':
        scaling.kind === 'yarn' && (!scaling.mscale_all_dim || rotaryOf(config, turning).scale !== 1),
      // It takes these for releases that have no such latent.
      [`a q_lora_rank with ${layers} layers`]:
        config.q_lora_rank &&
        ([26, 27].includes(layers) || (layers === 48 && decoder.config.vocabularySize === 128256)),
    },
  };
}

export const DEEPSEEK_CONVERSIONS = [
  conversion(deepseekV3, latent),
  conversion(glm4MoeLite, latent),
  conversion(glm4Moe, (config, decoder) => ({
    name: 'glm4moe',
    names: {
      ...NAMES,
      'attention.output': { name: 'attn_output', ignoresAdapter: true },
      feedForwardNorm: 'post_attention_norm',
      'feedForward.down': { name: 'ffn_down', ignoresAdapter: true },
      'feedForward.shared.down': { name: 'ffn_down_shexp', ignoresAdapter: true },
    },
    rotary: rotarySettings(config, headSizeOf(config)),
    ...sigmoidExperts(config, decoder),
  })),
];
