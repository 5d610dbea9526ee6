// Ministral 3 is Mistral with YaRN, and with queries that grow with each multiple of the original context's length.
import { z } from 'zod';
import { Attention, type AttentionOptions } from '../../../nn/mixers/attention.js';
import { type Documents, positionsOf } from '../../../nn/mixers/mixer.js';
import { type Tensor, tensor } from '../../../tensor/index.js';
import { cast, mul } from '../../../tensor/ops/general.js';
import { between, integer, malformed, notNegative, partCount, size } from '../../config-file.js';
import { styleOf } from '../common/layers.js';
import { ROTARY_SECTION, settingsOf } from '../common/rotary.js';
import { defineFamily } from '../family.js';
import { checkLlama, headsOf, LLAMA_FILES, type LlamaConfig, llamaDecoder, mlpOf } from '../llama.js';
import type { Multimodal } from '../multimodal.js';
import { MISTRAL_FIELDS } from './mistral.js';

const USUAL_ROTARY = {
  rope_type: 'yarn',
  rope_theta: 1e6,
  factor: 16,
  original_max_position_embeddings: 16384,
  mscale: 1,
  mscale_all_dim: 1,
  llama_4_scaling_beta: 0.1,
};

const betaOf = (config: LlamaConfig): unknown => settingsOf(config).scaling.given.llama_4_scaling_beta ?? 0;

class MinistralAttention extends Attention {
  static override readonly batches = true;
  readonly beta: number;
  readonly period: number;

  constructor(config: LlamaConfig, options: AttentionOptions) {
    super(config.hidden_size, options, styleOf(config));
    this.beta = Number(betaOf(config));
    this.period = settingsOf(config).originalPositions;
  }

  protected override attend(query: Tensor, key: Tensor, value: Tensor, documents: Documents) {
    const rows = query.dim(0);
    const positions = positionsOf(documents.boundaries, rows, this.keyBoundaries(key, documents));
    if (positions.every((position) => position < this.period)) return super.attend(query, key, value, documents);
    const factors = Float32Array.from(positions, (at) => 1 + this.beta * Math.log(1 + Math.floor(at / this.period)));
    const column = cast(tensor(factors, { device: query.device }), query.dtype).reshape([rows, 1, 1]);
    return super.attend(mul(query, column), key, value, documents);
  }
}

export const ministral3 = defineFamily({
  modelType: 'ministral3',
  architecture: 'Ministral3ForCausalLM',
  schema: z
    .object({
      ...MISTRAL_FIELDS,
      vocab_size: size.default(131072),
      num_hidden_layers: partCount.default(34),
      head_dim: between(1, 2 ** 16)
        .nullable()
        .default(128),
      max_position_embeddings: size.default(262144),
      rms_norm_eps: notNegative.default(1e-5),
      pad_token_id: integer.nullable().default(11),
      sliding_window: size.nullish(),
      rope_parameters: ROTARY_SECTION.transform((given) => given ?? ROTARY_SECTION.parse(USUAL_ROTARY)),
    })
    .superRefine(checkLlama)
    .superRefine((config, context) => {
      if (typeof betaOf(config) !== 'number')
        malformed(context, settingsOf(config).name, 'must have a number as llama_4_scaling_beta');
    }),
  build(config) {
    const heads = { ...headsOf(config), window: config.sliding_window ?? undefined };
    return llamaDecoder(config, () => ({
      attention: new MinistralAttention(config, heads),
      feedForward: mlpOf(config),
    }));
  },
  ...LLAMA_FILES,
});

/** It holds Ministral 3, and Mistral Small 3.1 and 3.2. */
export const mistral3: Multimodal = {
  modelType: 'mistral3',
  architecture: 'Mistral3ForConditionalGeneration',
  textTypes: ['mistral', 'ministral3'],
  towers: ['vision_tower', 'multi_modal_projector'],
  tied: true,
};
