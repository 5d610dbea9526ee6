// gpt-oss alternates sliding and full attention, whose heads each have a sink. All its layers have experts, with biases
// and a clamped SwiGLU.
import { z } from 'zod';
import { constant, normal } from '../../../nn/initializers.js';
import { MixtureOfExperts } from '../../../nn/layers/experts.js';
import { Attention, type AttentionOptions } from '../../../nn/mixers/attention.js';
import { inHeads } from '../../../nn/mixers/attention-mixer.js';
import type { Documents } from '../../../nn/mixers/mixer.js';
import { Parameter } from '../../../nn/parameter.js';
import { asFloat } from '../../../support/json-fields.js';
import { redoable } from '../../../tensor/autograd/redo.js';
import type { Tensor } from '../../../tensor/index.js';
import { clampedSwiglu } from '../../../tensor/ops/experts.js';
import { cast, mul, sigmoid, sub } from '../../../tensor/ops/general.js';
import { between, choice, flag, notNegative, number, partCount, positive, size } from '../../config-file.js';
import { checkTopK, expertCountFields, mixtureNames, STACKED } from '../common/experts.js';
import { styleOf } from '../common/layers.js';
import { ROTARY_SECTION, rotaryFields, settingsOf } from '../common/rotary.js';
import { checkWindows, layerTypes, windowAt } from '../common/windows.js';
import { defineFamily } from '../family.js';
import { checkLlama, headsOf, LLAMA_FIELDS, LLAMA_FILES, llamaDecoder } from '../llama.js';

const USUAL_ROTARY = { rope_type: 'yarn', factor: 32, truncate: false, original_max_position_embeddings: 4096 };
const USUAL_BALANCING = 0.001;

const schema = z
  .object({
    ...LLAMA_FIELDS,
    vocab_size: size.default(201088),
    hidden_size: size.default(2880),
    intermediate_size: size.default(2880),
    num_hidden_layers: partCount.default(36),
    num_attention_heads: size.default(64),
    num_key_value_heads: size.nullable().default(8),
    head_dim: between(1, 2 ** 16)
      .nullable()
      .default(64),
    attention_bias: flag(true),
    sliding_window: size.nullable().default(128),
    layer_types: layerTypes,
    max_position_embeddings: size.default(131072),
    rope_theta: positive.nullable().default(150000),
    rope_parameters: ROTARY_SECTION.transform((given) => given ?? ROTARY_SECTION.parse(USUAL_ROTARY)),
    rms_norm_eps: notNegative.default(1e-5),
    num_experts: partCount.optional(),
    num_local_experts: partCount.default(128),
    num_experts_per_tok: size.default(4),
    router_aux_loss_coef: notNegative.nullable().default(USUAL_BALANCING),
    output_router_logits: flag(),
    hidden_act: choice({ silu: 'silu', swish: 'silu' } as const).prefault('silu'),
    swiglu_alpha: number.default(1.702),
    swiglu_limit: positive.default(7),
  })
  .transform((config) => ({ ...config, num_experts: config.num_experts ?? config.num_local_experts }))
  .superRefine(checkLlama)
  .superRefine(checkWindows)
  .superRefine((config, context) => checkTopK(config, config.num_experts, context));
type GptOssConfig = z.output<typeof schema>;

/** A sink is one more score in a head's softmax, which has no value. It leaves the keys σ(logSumExp − sink) of the weight. */
class SinkAttention extends Attention {
  static override readonly batches = true;
  readonly sinks: Parameter;

  constructor(config: GptOssConfig, options: AttentionOptions) {
    super(config.hidden_size, options, styleOf(config));
    this.sinks = new Parameter([options.heads], normal(config.initializer_range));
  }

  protected override attend(query: Tensor, key: Tensor, value: Tensor, documents: Documents) {
    const [mixed, logSumExp] = super.attend(query, key, value, documents);
    const share = cast(sigmoid(sub(logSumExp, cast(this.sinks.value, 'f32'))), mixed.dtype);
    const { headSize } = this.options;
    const weigh = (heads: Tensor, by: Tensor): Tensor =>
      mul(inHeads(heads, headSize), by.reshape([...by.shape, 1])).reshape(heads.shape);
    return [redoable(weigh(mixed, share), () => [mixed, share], weigh), logSumExp] as const;
  }
}

function expertsOf(config: GptOssConfig): MixtureOfExperts {
  const { num_experts: experts, intermediate_size: width, swiglu_alpha: alpha, swiglu_limit: limit } = config;
  const options = {
    experts,
    width,
    activation: (pairs: Tensor) => clampedSwiglu(pairs, { alpha, limit }),
    // Its softmax over the chosen experts equals a softmax over all, renormalized.
    routing: { topK: config.num_experts_per_tok, renormalize: true },
    routerLayer: { bias: normal(config.initializer_range) },
    expertLayers: { bias: constant(0), weightLayout: 'in-out' },
  } as const;
  return new MixtureOfExperts(config.hidden_size, options, styleOf(config));
}

/** The released configs have 0.9, which transformers ignores without `output_router_logits`. It would swamp the loss. */
const balancingOf = ({ router_aux_loss_coef: given, output_router_logits }: GptOssConfig): number | null =>
  given === null || output_router_logits ? given : Math.min(given, USUAL_BALANCING);

/** YaRN's ramp is spelled out, for readers that have no defaults for it. */
function savedFields(config: GptOssConfig): Record<string, unknown> {
  const fields: Record<string, unknown> = { ...rotaryFields(config), ...expertCountFields(config.num_experts) };
  if (settingsOf(config).scaling.kind !== 'yarn') return fields;
  const withRamp = (name: string) => ({ beta_fast: asFloat(32), beta_slow: asFloat(1), ...Object(fields[name]) });
  return { ...fields, rope_scaling: withRamp('rope_scaling'), rope_parameters: withRamp('rope_parameters') };
}

export const gptOss = defineFamily({
  modelType: 'gpt_oss',
  architecture: 'GptOssForCausalLM',
  schema,
  build(config) {
    const heads = headsOf(config);
    return llamaDecoder({ ...config, router_aux_loss_coef: balancingOf(config) }, (layer) => ({
      attention: new SinkAttention(config, { ...heads, window: windowAt(config, layer, layer % 2 === 0) }),
      feedForward: expertsOf(config),
    }));
  },
  ...LLAMA_FILES,
  names: {
    ...mixtureNames('mlp', 'router', {
      ...STACKED,
      'experts.gateUp.bias': 'experts.gate_up_proj_bias',
      'experts.down.bias': 'experts.down_proj_bias',
    }),
    'layers.#.attention.sinks': 'layers.#.self_attn.sinks',
  },
  savedFields,
});
