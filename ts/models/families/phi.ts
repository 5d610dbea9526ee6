// Phi-3 is Llama with one projection for queries, keys and values, and one for gate and up. Its heads may turn only in
// part, and by LongRoPE. Phi-3.5 and Phi-4 are of this family too.
import { z } from 'zod';
import { JoinedFeedForward } from '../../nn/layers/joined-feed-forward.js';
import { Linear } from '../../nn/layers/linear.js';
import { AttentionMixer, inHeads } from '../../nn/mixers/attention-mixer.js';
import type { Documents } from '../../nn/mixers/mixer.js';
import type { Rotary } from '../../nn/mixers/rotary.js';
import type { Tensor } from '../../tensor/index.js';
import { split } from '../../tensor/ops/general.js';
import { integer, notNegative, probability, size, unsupported } from '../config-file.js';
import { styleOf } from './common/layers.js';
import { partialRotaryFields, rotaryFields, rotaryOf, settingsOf } from './common/rotary.js';
import { below, defineFamily } from './family.js';
import { checkLlama, headSizeOf, LLAMA_FIELDS, LLAMA_FILES, LLAMA_NAMES, llamaDecoder } from './llama.js';

// Its config has embd_pdrop too, which transformers does not apply.
const schema = z
  .object({
    ...LLAMA_FIELDS,
    ...partialRotaryFields(1, { su: 'longrope', yarn: 'longrope' }),
    vocab_size: size.default(32064),
    hidden_size: size.default(3072),
    intermediate_size: size.default(8192),
    max_position_embeddings: size.default(4096),
    original_max_position_embeddings: size.default(4096),
    rms_norm_eps: notNegative.default(1e-5),
    pad_token_id: integer.nullable().default(32000),
    resid_pdrop: probability.default(0),
    sliding_window: size.nullish(),
  })
  .superRefine(checkLlama)
  .superRefine((config, context) => {
    const { name, scaling } = settingsOf(config);
    if (scaling.kind !== 'default' && scaling.kind !== 'longrope')
      unsupported(context, name, 'Phi-3 has only longrope');
  });
type PhiConfig = z.output<typeof schema>;

class PhiAttention extends AttentionMixer {
  static override readonly batches = true;
  readonly joined: Linear;
  readonly output: Linear;
  readonly headSize: number;
  /** Of the queries, the keys and the values. */
  readonly widths: readonly [number, number, number];

  constructor(
    config: PhiConfig,
    readonly rotary: Rotary,
  ) {
    super({ window: config.sliding_window ?? undefined, dropout: config.attention_dropout ?? 0 });
    const { hidden_size: hidden, num_attention_heads: heads } = config;
    this.headSize = headSizeOf(config);
    const [queries, keys] = [heads * this.headSize, (config.num_key_value_heads ?? heads) * this.headSize];
    this.widths = [queries, keys, keys];
    this.joined = new Linear(hidden, queries + 2 * keys, styleOf(config)(false));
    this.output = new Linear(queries, hidden, styleOf(config)(false));
  }

  protected forward(x: Tensor, documents: Documents): Tensor {
    const heads = (all: Tensor): Tensor => inHeads(all, this.headSize);
    const rotated = (all: Tensor): Tensor => this.rotary.rotate(heads(all), documents);
    const [query, key, value] = split(this.joined.call(x, documents.keys), this.widths, -1);
    const [mixed] = this.attend(rotated(query), ...this.withEarlier(rotated(key), heads(value), documents), documents);
    return this.output.call(mixed, documents.keys);
  }
}

/** Transformers 4 takes LongRoPE only as its type and two lists, and reads the rest beside them. */
function savedFields(config: PhiConfig): Record<string, unknown> {
  const [fields, { scaling }] = [rotaryFields(config), settingsOf(config)];
  if (scaling.kind !== 'longrope' || scaling.factor || scaling.attention_factor) return fields;
  const { short_factor, long_factor } = scaling;
  const { original_max_position_embeddings } = config;
  return { ...fields, original_max_position_embeddings, rope_scaling: { type: 'longrope', short_factor, long_factor } };
}

export const phi3 = defineFamily({
  modelType: 'phi3',
  architecture: 'Phi3ForCausalLM',
  schema,
  build(config) {
    const { hidden_size: hidden, intermediate_size: width } = config;
    const rotary = rotaryOf(config, headSizeOf(config));
    return llamaDecoder(config, () => ({
      attention: new PhiAttention(config, rotary),
      feedForward: new JoinedFeedForward(hidden, width, config.hidden_act, styleOf(config)(false)),
      dropout: config.resid_pdrop,
    }));
  },
  ...LLAMA_FILES,
  names: {
    ...LLAMA_NAMES,
    ...below('layers.#', 'layers.#', {
      'attention.joined': 'self_attn.qkv_proj',
      'feedForward.gateUp': 'mlp.gate_up_proj',
    }),
  },
  savedFields,
});
