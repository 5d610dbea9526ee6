export { type ErrorCode, ShardlineError } from './native/index.js';
export { Module } from './nn/module.js';
export { type Initializer, type InitialRange, Parameter, type Region } from './nn/parameter.js';
export * from './tensor/index.js';
