import { attentionBias, denseFeedForward, layerWindow, llamaLike, queryKeyNorm } from './llama-like.js';
import { COUNT, type Settings, SIZE } from './settings.js';

export const MISTRAL_DEFAULTS = { intermediate_size: 14336, num_key_value_heads: 8, max_position_embeddings: 131072 };

export const QWEN_DEFAULTS = {
  vocab_size: 151936,
  intermediate_size: 22016,
  num_key_value_heads: 32,
  max_position_embeddings: 32768,
  sliding_window: 4096,
  max_window_layers: 28,
};

export const qwenWindow = (settings: Settings): number | undefined =>
  settings.flag('use_sliding_window') ? settings.optional('sliding_window', SIZE) : undefined;

const lateLayersWindow = (settings: Settings, layer: number): number | undefined =>
  layerWindow(settings, layer, qwenWindow(settings), layer >= (settings.optional('max_window_layers', COUNT) ?? 0));

export const llama = llamaLike({
  architecture: 'LlamaForCausalLM',
  attention: attentionBias,
  feedForward: (settings) => ({ ...denseFeedForward(settings), bias: settings.flag('mlp_bias') }),
});

export const mistral = llamaLike({
  architecture: 'MistralForCausalLM',
  defaults: { ...MISTRAL_DEFAULTS, sliding_window: 4096 },
  attention: (settings, layer) => ({
    window: layerWindow(settings, layer, settings.optional('sliding_window', SIZE), true),
  }),
});

export const qwen2 = llamaLike({
  architecture: 'Qwen2ForCausalLM',
  defaults: QWEN_DEFAULTS,
  attention: (settings, layer) => ({ inputBias: true, window: lateLayersWindow(settings, layer) }),
});

export const qwen3 = llamaLike({
  architecture: 'Qwen3ForCausalLM',
  defaults: { ...QWEN_DEFAULTS, head_dim: 128 },
  attention: (settings, layer) => ({
    ...attentionBias(settings),
    ...queryKeyNorm(settings, 'head'),
    window: lateLayersWindow(settings, layer),
  }),
});
