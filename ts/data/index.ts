export { Batches, type BatchItem, type BatchOptions, cutMicrobatches, type PackedExamples, pack } from './batches.js';
export { loadCachedExamples } from './cache.js';
export { type ChatMessage, type PromptOptions, renderPrompt } from './chat-template.js';
export { type Example, type Examples, MASKED } from './examples.js';
export type { LoadedExamples } from './load.js';
export { defaultMaxLength, type LoadExamplesOptions, loadExamples } from './load-examples.js';
export type { DataReport } from './report.js';
export { fingerprintOf } from './token-file.js';
