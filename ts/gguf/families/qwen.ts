import type { Decoder } from '../../models/decoder.js';
import { headSizeOf, type LlamaConfig } from '../../models/families/llama.js';
import { qwen2, qwen3 } from '../../models/families/qwen/qwen.js';
import { qwen2Moe, qwen3Moe } from '../../models/families/qwen/qwen-moe.js';
import { qwen35MoeText, qwen35Text } from '../../models/families/qwen/qwen3-5.js';
import { exp, neg } from '../../tensor/ops/general.js';
import type { Metadata } from '../file.js';
import {
  type Architecture,
  attentionsOf,
  type ConfigOf,
  conversion,
  expertsOf,
  type Lacks,
  NAMES,
  type Order,
  onlyEvenHeads,
  onlySilu,
  orderBy,
  periodOf,
  sizesOf,
} from './architecture.js';
import { rotarySettings } from './rotary.js';

function qwen(name: string, config: LlamaConfig & { attention_bias?: boolean }, lacks?: Lacks, settings?: Metadata) {
  return {
    name,
    names: NAMES,
    settings: { ...sizesOf(config), ...settings },
    rotary: rotarySettings(config, headSizeOf(config)),
    lacks: { ...onlySilu(config), attention_bias: config.attention_bias, ...lacks },
  };
}

type MixtureConfig = Record<'num_experts' | 'num_experts_per_tok' | 'moe_intermediate_size', number> & {
  shared_expert_intermediate_size?: number;
};

const mixtureOf = (config: MixtureConfig): Metadata => ({
  ...expertsOf(config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size),
  expert_shared_feed_forward_length: config.shared_expert_intermediate_size,
});

const onlyMixtures = (config: MixtureConfig, { routers, layers }: Decoder): Lacks => ({
  'layers without experts': routers.length < layers.length,
  'a shared_expert_intermediate_size of 0': config.shared_expert_intermediate_size === 0,
});

type Qwen35Config = ConfigOf<typeof qwen35Text>;

function qwen35(name: string, config: Qwen35Config, decoder: Decoder, lacks?: Lacks, more?: Metadata): Architecture {
  const { linear_num_key_heads: keyHeads, linear_num_value_heads: heads, linear_value_head_dim: size } = config;
  /** Here neighbouring heads share a key, and in llama.cpp they take the keys in turn. The heads' rows come last. */
  const inTurn = (rowsEach: number): Order =>
    orderBy((at, count) => {
      const head = Math.floor((at - count) / rowsEach) + heads;
      const source = (head % keyHeads) * (heads / keyHeads) + Math.floor(head / keyHeads);
      return head < 0 ? at : at + (source - head) * rowsEach;
    });
  const interval = periodOf(attentionsOf(decoder).map(Boolean), 4);
  const deltaNet = {
    full_attention_interval: interval,
    'ssm.conv_kernel': config.linear_conv_kernel_dim,
    'ssm.state_size': size,
    'ssm.group_count': keyHeads,
    'ssm.time_step_rank': heads,
    'ssm.inner_size': heads * size,
    // The frequencies of an image's three axes, along all of which a text has the same position.
    'rope.dimension_sections': Int32Array.of(11, 11, 10, 0),
  };
  const shapes = {
    'layer_types that do not repeat evenly': !interval,
    'a linear_key_head_dim other than linear_value_head_dim': config.linear_key_head_dim !== size,
  };
  return {
    ...qwen(name, config, { ...shapes, ...lacks }, { ...deltaNet, ...more }),
    names: {
      ...NAMES,
      feedForwardNorm: 'post_attention_norm',
      'attention.queryKeyValue': { name: 'attn_qkv', rows: inTurn(size) },
      'attention.convolution': { name: 'ssm_conv1d', rows: inTurn(size) },
      'attention.gate': { name: 'attn_gate', rows: inTurn(size) },
      'attention.strength': { name: 'ssm_beta', rows: inTurn(1) },
      'attention.step': { name: 'ssm_alpha', rows: inTurn(1) },
      'attention.stepBias': { name: 'ssm_dt.bias', rows: inTurn(1) },
      'attention.logRate': { name: 'ssm_a', rows: inTurn(1), change: (logRate) => neg(exp(logRate)) },
      'attention.norm': 'ssm_norm',
      'attention.down': { name: 'ssm_out', columns: inTurn(size) },
    },
  };
}

export const QWEN_CONVERSIONS = [
  conversion(qwen2, (config) => qwen('qwen2', config, onlyEvenHeads(config))),
  conversion(qwen3, (config) => qwen('qwen3', config)),
  conversion(qwen2Moe, (config, decoder) => {
    const lacks = { ...onlyEvenHeads(config), ...onlyMixtures(config, decoder), norm_topk_prob: config.norm_topk_prob };
    return { ...qwen('qwen2moe', config, lacks, mixtureOf(config)), needsHead: true };
  }),
  conversion(qwen3Moe, (config, decoder) => {
    const lacks = { ...onlyMixtures(config, decoder), 'norm_topk_prob turned off': !config.norm_topk_prob };
    return qwen('qwen3moe', config, lacks, mixtureOf(config));
  }),
  conversion(qwen35Text, (config, decoder) => qwen35('qwen35', config, decoder)),
  conversion(qwen35MoeText, (config, decoder) =>
    qwen35('qwen35moe', config, decoder, onlyMixtures(config, decoder), mixtureOf(config)),
  ),
];
