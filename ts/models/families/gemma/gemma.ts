// Gemma 2: norms before and after each branch, a scaled embedding, a window in every other layer, and caps on scores and
// logits. Gemma 3 has norms on queries and keys in place of the caps, and five local layers to a global one.

import { z } from 'zod';
import { Block, type BlockOutput } from '../../../nn/layers/block.js';
import type { FeedForward } from '../../../nn/layers/feed-forward.js';
import { type Norm, ZeroCenteredNorm } from '../../../nn/layers/norm.js';
import { inTiles } from '../../../nn/layers/tiles.js';
import { Attention, type AttentionOptions } from '../../../nn/mixers/attention.js';
import type { Documents } from '../../../nn/mixers/mixer.js';
import type { Tensor } from '../../../tensor/index.js';
import { addBeforeNorm } from '../../../tensor/ops/layers/norm.js';
import type { ActivationKind } from '../../../tensor/ops/layers.js';
import { between, flag, integer, off, partCount, positive, size } from '../../config-file.js';
import type { DecoderParts } from '../../decoder-parts.js';
import { byLayerType, checkLayerRotary, LAYER_ROTARY_FIELDS, layerRotaryFields } from '../common/layer-rotary.js';
import { activation, styleOf } from '../common/layers.js';
import { rotaryFields, rotaryOf } from '../common/rotary.js';
import { checkWindows, layerTypes, windowAt } from '../common/windows.js';
import { below, defineFamily } from '../family.js';
import { checkLlama, decoderConfigOf, eachLayer, headsOf, LLAMA_FIELDS, LLAMA_FILES, mlpOf } from '../llama.js';
import type { Multimodal } from '../multimodal.js';
import { Qwen3Attention } from '../qwen/qwen.js';

const { hidden_act: _, ...SHARED_FIELDS } = LLAMA_FIELDS;

export const GEMMA_FIELDS = {
  ...SHARED_FIELDS,
  vocab_size: size.default(256000),
  hidden_size: size.default(2304),
  intermediate_size: size.default(9216),
  num_hidden_layers: partCount.default(26),
  num_attention_heads: size.default(8),
  num_key_value_heads: size.default(4),
  head_dim: between(1, 2 ** 16).default(256),
  hidden_activation: activation.prefault('gelu_pytorch_tanh'),
  max_position_embeddings: size.default(8192),
  tie_word_embeddings: flag(true),
  pad_token_id: integer.nullable().default(0),
  attention_bias: flag(),
  query_pre_attn_scalar: positive.default(256),
  sliding_window: size.nullable().default(4096),
  layer_types: layerTypes,
  final_logit_softcapping: positive.nullable().default(30),
  use_bidirectional_attention: off(false, 'Use a causal model'),
};

export const withActivation = <Config extends { hidden_activation: ActivationKind }>(config: Config) => ({
  ...config,
  hidden_act: config.hidden_activation,
});
type GemmaConfig = ReturnType<typeof withActivation<z.output<z.ZodObject<typeof GEMMA_FIELDS>>>>;

const normOf = (config: GemmaConfig, size = config.hidden_size): Norm =>
  new ZeroCenteredNorm(size, { eps: config.rms_norm_eps });

const gemmaHeads = (config: GemmaConfig): AttentionOptions => ({
  ...headsOf(config),
  scale: config.query_pre_attn_scalar ** -0.5,
});

class GemmaBlock extends Block {
  static override readonly batches = true;
  readonly attentionNorm: Norm;
  readonly afterAttention: Norm;
  readonly feedForwardNorm: Norm;
  readonly feedForward: FeedForward;
  readonly afterFeedForward: Norm;

  constructor(
    config: GemmaConfig,
    readonly attention: Attention,
  ) {
    super();
    this.attentionNorm = normOf(config);
    this.afterAttention = normOf(config);
    this.feedForwardNorm = normOf(config);
    this.feedForward = mlpOf(config);
    this.afterFeedForward = normOf(config);
    this.attentionNorm.redoes = this.feedForwardNorm.redoes = true;
  }

  protected forward(hidden: Tensor, documents: Documents): BlockOutput {
    const attended = this.attention.call(this.attentionNorm.call(hidden), documents);
    return inTiles(hidden, attended, documents, (x, mixed, keys) => {
      const [normed, residual] = this.feedForwardNorm.addAndCall(this.afterAttention.call(mixed), x);
      return { hidden: addBeforeNorm(residual, this.afterFeedForward.call(this.feedForward.call(normed, keys))) };
    });
  }
}

const gemmaDecoder = (config: GemmaConfig, attentionOf: (layer: number) => Attention): DecoderParts => ({
  config: decoderConfigOf(config),
  embedding: { scale: Math.sqrt(config.hidden_size) },
  layers: eachLayer(config, (layer) => new GemmaBlock(config, attentionOf(layer))),
  head: { norm: normOf(config), softcap: config.final_logit_softcapping ?? undefined },
});

export const GEMMA_FILES = {
  ...LLAMA_FILES,
  names: {
    ...LLAMA_FILES.names,
    ...below('layers.#', 'layers.#', {
      afterAttention: 'post_attention_layernorm',
      feedForwardNorm: 'pre_feedforward_layernorm',
      afterFeedForward: 'post_feedforward_layernorm',
    }),
  },
};

export const gemma2 = defineFamily({
  modelType: 'gemma2',
  architecture: 'Gemma2ForCausalLM',
  schema: z
    .object({ ...GEMMA_FIELDS, attn_logit_softcapping: positive.nullable().default(50) })
    .transform(withActivation)
    .superRefine(checkLlama)
    .superRefine(checkWindows),
  build(config) {
    const heads = { ...gemmaHeads(config), softcap: config.attn_logit_softcapping ?? undefined };
    return gemmaDecoder(config, (layer) => {
      const window = windowAt(config, layer, layer % 2 === 0);
      return new Attention(config.hidden_size, { ...heads, window }, styleOf(config));
    });
  },
  ...GEMMA_FILES,
});

export const gemma3Text = defineFamily({
  modelType: 'gemma3_text',
  architecture: 'Gemma3ForCausalLM',
  // Its config has attn_logit_softcapping too, which transformers does not apply.
  schema: z
    .object({
      ...GEMMA_FIELDS,
      ...LAYER_ROTARY_FIELDS,
      vocab_size: size.default(262208),
      max_position_embeddings: size.default(131072),
      rope_theta: positive.nullable().default(1e6),
      rope_local_base_freq: positive.default(10000),
      sliding_window_pattern: size.default(6),
      final_logit_softcapping: positive.nullable().default(null),
    })
    .transform((config) => withActivation(byLayerType(config, config.rope_local_base_freq)))
    .superRefine(checkLlama)
    .superRefine(checkWindows)
    .superRefine((config, context) => checkLayerRotary(config, config.head_dim, context)),
  build(config) {
    const global = gemmaHeads(config);
    const local = { ...global, rotary: rotaryOf(config.sliding, config.head_dim) };
    return gemmaDecoder(config, (layer) => {
      const window = windowAt(config, layer, (layer + 1) % config.sliding_window_pattern !== 0);
      return new Qwen3Attention(config, window ? { ...local, window } : global, (size) => normOf(config, size));
    });
  },
  ...GEMMA_FILES,
  savedFields: (config) => ({
    ...layerRotaryFields(config),
    rope_local_base_freq: rotaryFields(config.sliding).rope_theta,
  }),
});

export const gemma3: Multimodal = {
  modelType: 'gemma3',
  architecture: 'Gemma3ForConditionalGeneration',
  textTypes: ['gemma3_text'],
  towers: ['vision_tower', 'multi_modal_projector'],
  tied: true,
  overrides: { final_logit_softcapping: null },
};
