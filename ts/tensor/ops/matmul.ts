// Written by scripts/list-ops.js, in each build.
export { type CrossEntropyOptions, linearCrossEntropy, linearCrossEntropyRows, tokenLogProbabilities } from './matmul/cross-entropy.js';
export { type LogitFactors, type DivergenceOptions, linearDivergence } from './matmul/divergence.js';
export { type GroupedOptions, groupedLinear } from './matmul/grouped-linear.js';
export { type LinearOptions, linear } from './matmul/linear.js';
export * from './matmul/matmul.js';
