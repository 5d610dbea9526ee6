// Tiny configs of each family, with the settings that change what llama.cpp is told.
const BASE = {
  vocab_size: 400,
  hidden_size: 32,
  intermediate_size: 64,
  num_hidden_layers: 4,
  num_attention_heads: 4,
  num_key_value_heads: 2,
  max_position_embeddings: 1024,
  rope_theta: 100,
  pad_token_id: null,
};
const yarn = (more) => ({ rope_type: 'yarn', factor: 4, original_max_position_embeddings: 256, ...more });
const longRope = (pairs, original) => ({
  original_max_position_embeddings: original,
  rope_scaling: {
    type: 'longrope',
    short_factor: [1, 1.5, 2, 3].slice(0, pairs),
    long_factor: [2, 5, 9, 11].slice(0, pairs),
  },
});
const ROUTED = { num_experts_per_tok: 2, moe_intermediate_size: 16 };
const GRANITE = { embedding_multiplier: 3, attention_multiplier: 0.2, residual_multiplier: 0.7, logits_scaling: 0.5 };
const GRANITE4 = {
  ...GRANITE,
  num_local_experts: 0,
  shared_intermediate_size: 48,
  layer_types: Array(4).fill('attention'),
};
const GEMMA = { head_dim: 16, query_pre_attn_scalar: 16, sliding_window: 5 };
const [LOCAL, GLOBAL] = ['sliding_attention', 'full_attention'];
const GEMMA4 = { head_dim: 8, global_head_dim: 16, sliding_window: 5, layer_types: [LOCAL, GLOBAL, LOCAL, GLOBAL] };
const QWEN35 = {
  head_dim: 64,
  linear_num_key_heads: 2,
  linear_num_value_heads: 6,
  linear_key_head_dim: 32,
  linear_value_head_dim: 32,
};
const SIGMOID = { ...ROUTED, n_routed_experts: 9, n_group: 3, topk_group: 2, first_k_dense_replace: 1 };
const LATENT = { kv_lora_rank: 12, qk_nope_head_dim: 6, qk_rope_head_dim: 8, v_head_dim: 10, q_lora_rank: 14 };

/** A name is the `model_type`, and after a dash what is special. */
const FIELDS = {
  llama: { tie_word_embeddings: true },
  'llama-biases': { attention_bias: true, mlp_bias: true, head_dim: 12 },
  'llama-linear': { rope_scaling: { rope_type: 'linear', factor: 3 } },
  'llama-llama3': {
    rope_scaling: {
      rope_type: 'llama3',
      factor: 8,
      low_freq_factor: 1,
      high_freq_factor: 4,
      original_max_position_embeddings: 32,
    },
  },
  'llama-yarn': { rope_scaling: yarn({ attention_factor: 1.4 }) },
  'llama-ramp': { rope_scaling: yarn({ beta_fast: 8, beta_slow: 4, truncate: false }) },
  'llama-longrope': longRope(4, 512),
  mistral: { sliding_window: 256 },
  mixtral: { num_local_experts: 4 },
  ministral3: {
    head_dim: 8,
    rope_parameters: yarn({
      original_max_position_embeddings: 16,
      mscale: 1,
      mscale_all_dim: 1,
      llama_4_scaling_beta: 0.5,
    }),
  },
  smollm3: {},
  granite: GRANITE,
  granitemoe: { ...GRANITE, num_local_experts: 4 },
  granitemoehybrid: { ...GRANITE4, position_embedding_type: 'rope' },
  'granitemoehybrid-nope': { ...GRANITE4, position_embedding_type: 'nope' },
  phi3: {},
  'phi3-longrope': { partial_rotary_factor: 0.75, ...longRope(3, 8) },
  lfm2: { full_attn_idxs: [1, 3], block_multiple_of: 16 },
  qwen2: {},
  'qwen2-yarn': { rope_scaling: yarn() },
  qwen3: { head_dim: 16 },
  qwen2_moe: { ...ROUTED, num_experts: 4, shared_expert_intermediate_size: 24, tie_word_embeddings: true },
  qwen3_moe: { ...ROUTED, num_experts: 4, norm_topk_prob: true },
  qwen3_5_text: QWEN35,
  qwen3_5_moe_text: {
    ...QWEN35,
    ...ROUTED,
    num_experts: 4,
    shared_expert_intermediate_size: 24,
    full_attention_interval: 2,
  },
  gemma2: { ...GEMMA, attn_logit_softcapping: 2, final_logit_softcapping: 5 },
  gemma3_text: {
    ...GEMMA,
    sliding_window_pattern: 3,
    rope_local_base_freq: 20,
    rope_scaling: { rope_type: 'linear', factor: 4 },
  },
  gemma4_text: {
    ...GEMMA4,
    num_kv_shared_layers: 2,
    use_double_wide_mlp: true,
    vocab_size_per_layer_input: 400,
    hidden_size_per_layer_input: 8,
    final_logit_softcapping: 5,
  },
  'gemma4_text-experts': {
    ...GEMMA4,
    hidden_size_per_layer_input: 0,
    enable_moe_block: true,
    num_experts: 4,
    top_k_experts: 2,
    moe_intermediate_size: 16,
  },
  gemma4_unified_text: { ...GEMMA4, attention_k_eq_v: true, num_global_key_value_heads: 1 },
  deepseek_v3: { ...SIGMOID, ...LATENT, rope_scaling: yarn({ mscale: 0.7, mscale_all_dim: 0.7 }) },
  'deepseek_v3-halves': { ...SIGMOID, ...LATENT, q_lora_rank: null, rope_interleave: false, topk_group: 3 },
  glm4_moe: { ...SIGMOID, head_dim: 16, attention_bias: true, use_qk_norm: true },
  glm4_moe_lite: { ...ROUTED, ...LATENT, n_routed_experts: 4 },
  gpt2: {},
  gpt_oss: { head_dim: 16, sliding_window: 5, num_local_experts: 5, num_experts_per_tok: 2, rope_scaling: yarn() },
  olmo3: { sliding_window: 5, rope_theta: 500000, rope_scaling: yarn({ attention_factor: 1.3 }) },
  olmoe: { num_key_value_heads: 4, num_experts: 4, num_experts_per_tok: 2 },
};

export const CASES = Object.keys(FIELDS);
export const configOf = (name, changes) => ({ model_type: name.split('-')[0], ...BASE, ...FIELDS[name], ...changes });
