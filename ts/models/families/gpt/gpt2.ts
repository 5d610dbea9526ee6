// GPT-2: learned positions, layer norms, one projection for queries, keys and values, and biases everywhere.
import { z } from 'zod';
import { normal } from '../../../nn/initializers.js';
import { PreNormBlock } from '../../../nn/layers/block.js';
import { FeedForward } from '../../../nn/layers/feed-forward.js';
import { Linear } from '../../../nn/layers/linear.js';
import { Norm } from '../../../nn/layers/norm.js';
import { AttentionMixer, inHeads } from '../../../nn/mixers/attention-mixer.js';
import type { Documents } from '../../../nn/mixers/mixer.js';
import type { Tensor } from '../../../tensor/index.js';
import { split } from '../../../tensor/ops/general.js';
import { flag, malformed, notNegative, partCount, probability, size } from '../../config-file.js';
import { activation, styleOf } from '../common/layers.js';
import { below, defineFamily } from '../family.js';

const schema = z
  .object({
    vocab_size: size.default(50257),
    n_positions: size.default(1024),
    n_embd: size.default(768),
    n_layer: partCount.default(12),
    n_head: size.default(12),
    n_inner: size.nullish(),
    activation_function: activation.prefault('gelu_new'),
    resid_pdrop: probability.default(0.1),
    embd_pdrop: probability.default(0.1),
    attn_pdrop: probability.default(0.1),
    layer_norm_epsilon: notNegative.default(1e-5),
    initializer_range: notNegative.default(0.02),
    scale_attn_weights: flag(true),
    scale_attn_by_inverse_layer_idx: flag(),
    tie_word_embeddings: flag(true),
    // The other families' names overrule GPT-2's own.
    max_position_embeddings: size.optional(),
    hidden_size: size.optional(),
    num_hidden_layers: partCount.optional(),
    num_attention_heads: size.optional(),
  })
  .transform((config) => ({
    ...config,
    n_positions: config.max_position_embeddings ?? config.n_positions,
    n_embd: config.hidden_size ?? config.n_embd,
    n_layer: config.num_hidden_layers ?? config.n_layer,
    n_head: config.num_attention_heads ?? config.n_head,
  }))
  .superRefine(({ n_embd, n_head, num_attention_heads }, context) => {
    if (n_embd % n_head !== 0)
      malformed(
        context,
        num_attention_heads ? 'num_attention_heads' : 'n_head',
        `must divide the hidden size, ${n_embd}`,
      );
  });
type Gpt2Config = z.output<typeof schema>;

class Gpt2Attention extends AttentionMixer {
  static override readonly batches = true;
  readonly joined: Linear;
  readonly output: Linear;
  readonly headSize: number;

  constructor(config: Gpt2Config, layer: number) {
    const { n_embd: hidden, n_head: heads } = config;
    const scale = config.scale_attn_weights ? (hidden / heads) ** -0.5 : 1;
    super({ scale: config.scale_attn_by_inverse_layer_idx ? scale / (layer + 1) : scale, dropout: config.attn_pdrop });
    this.joined = new Linear(hidden, 3 * hidden, styleOf(config, 'in-out')(true));
    this.output = new Linear(hidden, hidden, styleOf(config, 'in-out')(true));
    this.headSize = hidden / heads;
  }

  protected forward(x: Tensor, documents: Documents): Tensor {
    const [hidden, heads] = [x.dim(1), (all: Tensor): Tensor => inHeads(all, this.headSize)];
    const [query, key, value] = split(this.joined.call(x, documents.keys), [hidden, hidden, hidden], -1);
    const [mixed] = this.attend(heads(query), ...this.withEarlier(heads(key), heads(value), documents), documents);
    return this.output.call(mixed, documents.keys);
  }
}

const normOf = (config: Gpt2Config): Norm => new Norm(config.n_embd, { kind: 'layer', eps: config.layer_norm_epsilon });

function blockOf(config: Gpt2Config, layer: number): PreNormBlock {
  const { n_embd: hidden, activation_function: activation } = config;
  const attention = new Gpt2Attention(config, layer);
  const mlp = { width: config.n_inner ?? 4 * hidden, activation, gated: false, bias: true };
  const feedForward = new FeedForward(hidden, mlp, styleOf(config, 'in-out'));
  // What writes to the residual stream starts smaller.
  const initializer = normal(config.initializer_range / Math.sqrt(2 * config.n_layer));
  for (const { weight } of [attention.output, feedForward.down]) weight.reset({ initializer });
  const norms = { attentionNorm: normOf(config), feedForwardNorm: normOf(config) };
  return new PreNormBlock({ ...norms, attention, feedForward, dropout: config.resid_pdrop });
}

export const gpt2 = defineFamily({
  modelType: 'gpt2',
  architecture: 'GPT2LMHeadModel',
  schema,
  build: (config) => ({
    config: {
      vocabularySize: config.vocab_size,
      hiddenSize: config.n_embd,
      maxPositions: config.n_positions,
      tied: config.tie_word_embeddings,
      initializerRange: config.initializer_range,
    },
    embedding: { learnedPositions: true, dropout: config.embd_pdrop },
    layers: Array.from({ length: config.n_layer }, (_, layer) => blockOf(config, layer)),
    head: { norm: normOf(config) },
  }),
  base: 'transformer',
  names: {
    'input.tokens': 'wte',
    'input.positions': 'wpe',
    'head.norm': 'ln_f',
    ...below('layers.#', 'h.#', {
      attentionNorm: 'ln_1',
      'attention.joined': 'attn.c_attn',
      'attention.output': 'attn.c_proj',
      feedForwardNorm: 'ln_2',
      'feedForward.up': 'mlp.c_fc',
      'feedForward.down': 'mlp.c_proj',
    }),
  },
  buffers: /\.attn\.(masked_)?bias$/,
});
