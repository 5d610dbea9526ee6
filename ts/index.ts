export * from './data/index.js';
export { type DownloadProgress, HubError, type ResolveOptions, resolveModel } from './models/hub.js';
export { Weights, type WeightsEntry, WeightsWriter } from './models/safetensors.js';
export { Tokenizer, writeByteTokenizer } from './models/tokenizer.js';
export { type ErrorCode, ShardlineError } from './native/index.js';
export { Module } from './nn/module.js';
export { type Initializer, type InitialRange, Parameter, type Region } from './nn/parameter.js';
export * from './tensor/index.js';
