// Qwen3.5: three layers in four mix by a gated delta-net, and the fourth by attention with a gate on its output, which
// rotates a quarter of each head. Norms multiply by 1 + w. The models with experts also have a gated shared one.
import { z } from 'zod';
import { PreNormBlock, type PreNormParts } from '../../../nn/layers/block.js';
import { MixtureOfExperts } from '../../../nn/layers/experts.js';
import { gated } from '../../../nn/layers/gated.js';
import { callLinears } from '../../../nn/layers/joined.js';
import { Linear } from '../../../nn/layers/linear.js';
import { type Norm, ZeroCenteredNorm } from '../../../nn/layers/norm.js';
import { AttentionMixer, inHeads } from '../../../nn/mixers/attention-mixer.js';
import { GatedDeltaNet } from '../../../nn/mixers/delta-net.js';
import type { Documents } from '../../../nn/mixers/mixer.js';
import type { Rotary } from '../../../nn/mixers/rotary.js';
import type { Tensor } from '../../../tensor/index.js';
import { sigmoid, split } from '../../../tensor/ops/general.js';
import { between, choice, count, flag, malformed, notNegative, off, partCount, size } from '../../config-file.js';
import type { DecoderParts } from '../../decoder-parts.js';
import { checkTopK, MLP_EXPERT_NAMES } from '../common/experts.js';
import { styleOf } from '../common/layers.js';
import { partialRotaryFields, rotaryOf } from '../common/rotary.js';
import { checkLayerKinds, layerTypes } from '../common/windows.js';
import { below, defineFamily, type TensorNames } from '../family.js';
import { checkLlama, decoderConfigOf, eachLayer, LLAMA_FIELDS, LLAMA_FILES, LLAMA_NAMES, mlpOf } from '../llama.js';
import type { Multimodal } from '../multimodal.js';

const headCount = between(1, 2 ** 14);

// Its mrope_section changes nothing for text, which has the same position along all three axes.
const QWEN3_5_FIELDS = {
  ...LLAMA_FIELDS,
  ...partialRotaryFields(0.25),
  vocab_size: size.default(248320),
  intermediate_size: size.default(12288),
  num_attention_heads: size.default(16),
  num_key_value_heads: size.default(4),
  head_dim: between(1, 2 ** 16).default(256),
  max_position_embeddings: size.default(32768),
  attention_bias: flag(),
  layer_types: layerTypes,
  full_attention_interval: size.default(4),
  linear_conv_kernel_dim: size.default(4),
  linear_key_head_dim: headCount.default(128),
  linear_value_head_dim: headCount.default(128),
  linear_num_key_heads: headCount.default(16),
  linear_num_value_heads: headCount.default(32),
  // Transformers ignores these, but the makers' code and vLLM would compute something else.
  attn_output_gate: off(true, 'Attention must have its gate'),
  output_gate_type: choice({ swish: 'silu', silu: 'silu' }).nullish(),
};
type Qwen35Config = z.output<z.ZodObject<typeof QWEN3_5_FIELDS>>;

function checkQwen35(config: Qwen35Config, context: z.RefinementCtx): void {
  checkLlama(config, context);
  checkLayerKinds(config, ['linear_attention', 'full_attention'], context);
  if (config.linear_num_value_heads % config.linear_num_key_heads !== 0)
    malformed(context, 'linear_num_key_heads', `must divide the ${config.linear_num_value_heads} value heads`);
}

const normOf = (config: Qwen35Config, size = config.hidden_size): Norm =>
  new ZeroCenteredNorm(size, { eps: config.rms_norm_eps });

class GatedAttention extends AttentionMixer {
  static override readonly batches = true;
  /** To each head's query, and then its gate. */
  readonly query: Linear;
  readonly key: Linear;
  readonly value: Linear;
  readonly output: Linear;
  readonly queryNorm: Norm;
  readonly keyNorm: Norm;
  readonly #headSize: number;

  constructor(
    config: Qwen35Config,
    readonly rotary: Rotary,
  ) {
    super({ dropout: config.attention_dropout ?? 0 });
    const { hidden_size: size, head_dim: headSize } = config;
    const [queries, keys] = [config.num_attention_heads * headSize, config.num_key_value_heads * headSize];
    const style = styleOf(config)(config.attention_bias);
    this.query = new Linear(size, 2 * queries, style);
    this.key = new Linear(size, keys, style);
    this.value = new Linear(size, keys, style);
    this.output = new Linear(queries, size, style);
    this.queryNorm = normOf(config, headSize);
    this.keyNorm = normOf(config, headSize);
    this.#headSize = headSize;
  }

  protected forward(x: Tensor, documents: Documents): Tensor {
    const size = this.#headSize;
    const [both, keys, values] = callLinears([this.query, this.key, this.value], x, documents.keys);
    const [queries, gate] = split(inHeads(both, 2 * size), [size, size], -1);
    const query = this.rotary.rotate(this.queryNorm.call(queries), documents);
    const key = this.rotary.rotate(this.keyNorm.call(inHeads(keys, size)), documents);
    const [mixed] = this.attend(query, ...this.withEarlier(key, inHeads(values, size), documents), documents);
    return this.output.call(gated(sigmoid(gate.reshape(mixed.shape)), mixed), documents.keys);
  }
}

function qwen35Decoder(config: Qwen35Config, feedForwardOf: () => PreNormParts['feedForward']): DecoderParts {
  const { layer_types: types, full_attention_interval: interval } = config;
  const attends = (layer: number) => (types ? types[layer] === 'full_attention' : (layer + 1) % interval === 0);
  const rotary = rotaryOf(config, config.head_dim);
  const deltaNet = {
    heads: config.linear_num_value_heads,
    keyHeads: config.linear_num_key_heads,
    keySize: config.linear_key_head_dim,
    valueSize: config.linear_value_head_dim,
    taps: config.linear_conv_kernel_dim,
    activation: config.hidden_act,
    eps: config.rms_norm_eps,
  };
  const blockOf = (layer: number) =>
    new PreNormBlock({
      attentionNorm: normOf(config),
      attention: attends(layer)
        ? new GatedAttention(config, rotary)
        : new GatedDeltaNet(config.hidden_size, deltaNet, styleOf(config)),
      feedForwardNorm: normOf(config),
      feedForward: feedForwardOf(),
    });
  return { config: decoderConfigOf(config), layers: eachLayer(config, blockOf), head: { norm: normOf(config) } };
}

const DELTA_NET_NAMES = below('layers.#.attention', 'layers.#.linear_attn', {
  queryKeyValue: 'in_proj_qkv',
  gate: 'in_proj_z',
  strength: 'in_proj_b',
  step: 'in_proj_a',
  stepBias: 'dt_bias',
  logRate: 'A_log',
  convolution: 'conv1d',
  norm: 'norm',
  down: 'out_proj',
});

/** A text model that transformers has taken out of a nested one is saved under the nested names. */
const asIfNested = (names: TensorNames): TensorNames =>
  Object.fromEntries(
    Object.entries(names).map(([path, own]) => [path, [own].flat().map((name) => `language_model.${name}`)]),
  );

function filesOf(usual: TensorNames, ...others: TensorNames[]) {
  const all = [usual, ...others].map((names) => ({ ...names, ...DELTA_NET_NAMES }));
  return {
    ...LLAMA_FILES,
    names: { ...usual, ...DELTA_NET_NAMES },
    otherNames: [...all.slice(1), ...all.map(asIfNested)],
    // The layer that predicts a further token.
    passesThrough: (name: string) => name.startsWith('mtp.'),
  };
}

export const qwen35Text = defineFamily({
  modelType: 'qwen3_5_text',
  architecture: 'Qwen3_5ForCausalLM',
  schema: z.object(QWEN3_5_FIELDS).superRefine(checkQwen35),
  build: (config) => qwen35Decoder(config, () => mlpOf(config)),
  ...filesOf(LLAMA_NAMES),
});

export const qwen35MoeText = defineFamily({
  modelType: 'qwen3_5_moe_text',
  architecture: 'Qwen3_5MoeForCausalLM',
  schema: z
    .object({
      ...QWEN3_5_FIELDS,
      hidden_size: size.default(2048),
      num_hidden_layers: partCount.default(40),
      num_key_value_heads: size.default(2),
      num_experts: partCount.default(256),
      num_experts_per_tok: size.default(8),
      moe_intermediate_size: size.default(512),
      shared_expert_intermediate_size: count.default(512),
      router_aux_loss_coef: notNegative.nullable().default(0.001),
      // Transformers ignores these too.
      mlp_only_layers: off([], 'Every layer must have experts'),
      norm_topk_prob: off(true, "The chosen experts' weights must add up to 1"),
    })
    .superRefine(checkQwen35)
    .superRefine((config, context) => checkTopK(config, config.num_experts, context)),
  build(config) {
    const options = {
      experts: config.num_experts,
      width: config.moe_intermediate_size,
      activation: config.hidden_act,
      routing: { topK: config.num_experts_per_tok, renormalize: true },
      shared: { width: config.shared_expert_intermediate_size, gated: true },
    };
    return qwen35Decoder(config, () => new MixtureOfExperts(config.hidden_size, options, styleOf(config)));
  },
  ...filesOf(MLP_EXPERT_NAMES.names, ...MLP_EXPERT_NAMES.otherNames),
});

export const qwen35: Multimodal = {
  modelType: 'qwen3_5',
  architecture: 'Qwen3_5ForConditionalGeneration',
  textTypes: ['qwen3_5_text'],
  towers: ['visual'],
  tied: false,
};

export const qwen35Moe: Multimodal = {
  ...qwen35,
  modelType: 'qwen3_5_moe',
  architecture: 'Qwen3_5MoeForConditionalGeneration',
  textTypes: ['qwen3_5_moe_text'],
};
