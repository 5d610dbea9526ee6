import { Template } from '@huggingface/jinja';
import type { Tokenizer } from '../models/tokenizer.js';
import { messageOf } from '../native/index.js';
import { redirectStripCalls, STRIP_FUNCTIONS } from './jinja-strip.js';
import { badInput } from './problems.js';

export interface ChatMessage {
  readonly role: string;
  readonly content: string;
  /** Such as `tool_calls`; the template decides what it uses. */
  readonly [field: string]: unknown;
}

export interface RenderOptions {
  readonly tools?: readonly unknown[];
  /** Ends the text with the opening of an assistant's turn. */
  readonly generationPrompt?: boolean;
}

/** Renders chats as transformers' `apply_chat_template` does. */
export class ChatTemplate {
  readonly #template: Template;
  readonly #namedTokens: Readonly<Record<string, string>>;

  constructor(tokenizer: Tokenizer, source = tokenizer.chatTemplate) {
    if (source === undefined) {
      const fix = 'Give one with --chat-template, or use an instruction-tuned model or plain text in place of chats';
      throw badInput(`the model has no chat template. ${fix}`);
    }
    this.#namedTokens = tokenizer.namedTokens;
    try {
      // Python's Jinja reads every line ending as LF.
      this.#template = new Template(source.replace(/\r\n?/g, '\n'));
      redirectStripCalls(this.#template.parsed);
    } catch (error) {
      throw badInput(`the chat template is not valid Jinja: ${messageOf(error)}. Give another with --chat-template`);
    }
  }

  render(messages: readonly ChatMessage[], { tools, generationPrompt = false }: RenderOptions = {}): string {
    try {
      const chat = { messages, tools: tools ?? null, documents: null, add_generation_prompt: generationPrompt };
      return this.#template.render({ ...STRIP_FUNCTIONS, ...this.#namedTokens, ...chat });
    } catch (error) {
      throw badInput(`the chat template rejects this chat: ${messageOf(error)}`);
    }
  }
}

export interface PromptOptions {
  /** Jinja source to use in place of the model's template. */
  readonly chatTemplate?: string;
  readonly tools?: readonly unknown[];
}

/** The token ids of a chat and the generation prompt after it, from which a model writes the assistant's turn. */
export function renderPrompt(
  tokenizer: Tokenizer,
  messages: readonly ChatMessage[],
  { chatTemplate, tools }: PromptOptions = {},
): Int32Array {
  const text = new ChatTemplate(tokenizer, chatTemplate).render(messages, { tools, generationPrompt: true });
  return tokenizer.encode(text, { addSpecialTokens: false });
}
