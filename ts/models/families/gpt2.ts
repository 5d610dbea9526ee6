import type { DecoderConfig } from '../decoder-config.js';
import { ACTIVATIONS, below, type Family } from './family.js';
import { NOT_NEGATIVE, PART_COUNT, PROBABILITY, type Settings, SIZE } from './settings.js';

function configure(settings: Settings): DecoderConfig {
  const hiddenSize = settings.get(settings.spelling('hidden_size', 'n_embd'), SIZE);
  const headsField = settings.spelling('num_attention_heads', 'n_head');
  const heads = settings.get(headsField, SIZE);
  if (hiddenSize % heads !== 0) throw settings.malformed(headsField, `must divide the hidden size, ${hiddenSize}`);
  const headSize = hiddenSize / heads;
  const scale = settings.flag('scale_attn_weights') ? headSize ** -0.5 : 1;
  const layers = settings.get(settings.spelling('num_hidden_layers', 'n_layer'), PART_COUNT);
  return {
    vocabularySize: settings.get('vocab_size', SIZE),
    hiddenSize,
    maxPositions: settings.get(settings.spelling('max_position_embeddings', 'n_positions'), SIZE),
    positions: { kind: 'learned' },
    norm: { kind: 'layer', eps: settings.get('layer_norm_epsilon', NOT_NEGATIVE) },
    layers: Array.from({ length: layers }, (_, layer) => ({
      attention: {
        heads,
        keyValueHeads: heads,
        headSize,
        scale: settings.flag('scale_attn_by_inverse_layer_idx') ? scale / (layer + 1) : scale,
        dropout: settings.get('attn_pdrop', PROBABILITY),
        inputBias: true,
        outputBias: true,
        joinedProjection: true,
      },
      feedForward: {
        width: settings.optional('n_inner', SIZE) ?? 4 * hiddenSize,
        activation: settings.choice('activation_function', ACTIVATIONS),
        gated: false,
        bias: true,
      },
    })),
    tied: settings.flag('tie_word_embeddings'),
    weightLayout: 'in-out',
    embeddingDropout: settings.get('embd_pdrop', PROBABILITY),
    residualDropout: settings.get('resid_pdrop', PROBABILITY),
    initializerRange: settings.get('initializer_range', NOT_NEGATIVE),
  };
}

const modules = {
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
};

export const gpt2: Family = {
  architecture: 'GPT2LMHeadModel',
  base: 'transformer',
  spellings: [{ modules }],
  buffers: /\.attn\.(masked_)?bias$/,
  defaults: {
    vocab_size: 50257,
    n_positions: 1024,
    n_embd: 768,
    n_layer: 12,
    n_head: 12,
    activation_function: 'gelu_new',
    resid_pdrop: 0.1,
    embd_pdrop: 0.1,
    attn_pdrop: 0.1,
    layer_norm_epsilon: 1e-5,
    initializer_range: 0.02,
    scale_attn_weights: true,
    tie_word_embeddings: true,
  },
  scalesResidualWeights: true,
  configure,
};
