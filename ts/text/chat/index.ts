export { Chats, type PromptOptions, renderPrompt, turnTokens } from './chats.js';
export type { ChatExample } from './layout/substitution.js';
export { Dialogue, type SampledTurn, type ToolCall } from './sampled/dialogue.js';
export type { ChatMessage } from './template.js';
