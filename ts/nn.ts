// The `nn` namespace: modules, initializers and loss terms.
export { ColumnParallelLinear, RowParallelLinear } from './distributed/tensor-parallel.js';
export { Attention, type AttentionOptions, type Documents } from './nn/attention.js';
export { Dropout, type RowKeys } from './nn/dropout.js';
export { Embedding } from './nn/embedding.js';
export { Experts, MixtureOfExperts, type MixtureOptions, type Routing } from './nn/experts.js';
export { FeedForward, type FeedForwardOptions } from './nn/feed-forward.js';
export { constant, normal, uniform } from './nn/initializers.js';
export { Linear, type LinearOptions } from './nn/linear.js';
export type { Lora, LoraOptions } from './nn/lora.js';
export { crossEntropyTerms, type LossTerms, regressionTerms } from './nn/losses.js';
export { Module } from './nn/module.js';
export { Norm, type NormOptions } from './nn/norm.js';
export { type Initializer, Parameter } from './nn/parameter.js';
