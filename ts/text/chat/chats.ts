// The chats of one model: a template with its variables, which each chat may add to.
import { checkOptions, option } from '../../native/index.js';
import { badInput, isBadInput } from '../../support/bad-input.js';
import type { Tokenizer } from '../tokenizer.js';
import { ChatFormat } from './format.js';
import type { Targets } from './layout/layout.js';
import { LostReasoning } from './layout/refusals.js';
import type { ChatExample } from './layout/substitution.js';
import type { Literals } from './literals.js';
import type { Note } from './probes/translator.js';
import { type Chat, type ChatMessage, ChatTemplate, checkTemplateArgs, type TemplateArgs } from './template.js';
import { type Vocabulary, vocabularyOf } from './vocabulary.js';

/** The variables with which templates turn thinking on. */
const THINKING_SWITCHES = ['enable_thinking', 'thinking'];
const MOST_FORMATS = 32;
/** Marks where the model takes over. */
const OPEN_END = '4620739158';

/** A date, an instruction or a passage differs from chat to chat, and unlike a setting does not change a template's ways. */
const isData = (name: string, value: unknown): boolean =>
  name === 'documents' || (typeof value === 'string' && /^(?!<).*[\d\s]/.test(value));

export class Chats {
  readonly template: ChatTemplate;
  readonly #vocabulary: Vocabulary;
  readonly #templateArgs: TemplateArgs | undefined;
  readonly #formats = new Map<string, ChatFormat>();

  constructor(tokenizer: Tokenizer, source?: string, templateArgs?: TemplateArgs, date?: Date) {
    checkTemplateArgs(templateArgs);
    this.template = new ChatTemplate(tokenizer, source, date);
    this.#vocabulary = vocabularyOf(tokenizer);
    this.#templateArgs = templateArgs;
  }

  formatFor({ tools, templateArgs }: Omit<Chat, 'messages'>): ChatFormat {
    const read = Object.entries(this.#read(templateArgs) ?? {});
    const settings = read.filter(([name, value]) => !isData(name, value));
    const shared = this.#format(tools !== undefined, settings);
    return shared.rejectsAll && settings.length < read.length ? this.#format(tools !== undefined, read) : shared;
  }

  /** Refuses a template with which no chat can be trained. With its own variables, a chat may be the only one to fail. */
  check({ tools, templateArgs }: Chat, isAll: boolean, spellsOutFrames = false): void {
    const format = this.formatFor({ tools, templateArgs });
    if (!spellsOutFrames) format.framing.checkTokens();
    if (!templateArgs) format.check(isAll);
  }

  prompt(chat: Chat): string {
    return this.text(chat, true);
  }

  /**
   * A prompt from data, which is refused if the template loses a part of it. A last turn of the assistant's is left
   * open, as with transformers' `continue_final_message`.
   */
  checkedPrompt(chat: Chat, note: Note): string {
    const last = chat.messages.at(-1);
    const isOpen = last?.role === 'assistant';
    const turn = isOpen
      ? { ...last, content: `${last.content}${OPEN_END} ` }
      : { role: 'assistant', content: OPEN_END };
    const answered = { ...chat, messages: [...chat.messages.slice(0, isOpen ? -1 : undefined), turn] };
    const targets = { turns: [answered.messages.length - 1], isAll: false };
    this.examples(answered, targets, (kind, text) => kind !== 'split' && kind !== 'closed' && note(kind, text));
    if (!isOpen) return this.prompt(chat);
    const text = this.text(answered, false);
    const end = text.lastIndexOf(OPEN_END);
    if (end < 0 || last.tool_calls)
      throw badInput("the prompt's last turn is the assistant's, but cannot be continued. End it with a user's turn");
    // A template that trims its texts would never have shown the model white space there.
    return text[end + OPEN_END.length] === ' ' ? text.slice(0, end) : text.slice(0, end).trimEnd();
  }

  text(chat: Chat, isPrompt: boolean, literals?: Literals): string {
    return this.formatFor(chat).text({ ...chat, templateArgs: this.#merged(chat.templateArgs) }, isPrompt, literals);
  }

  examples(chat: Chat, targets: Targets, note: Note): ChatExample[] {
    const documents = chat.templateArgs?.documents;
    if (Array.isArray(documents) && documents.length > 0 && !this.template.mentions('documents')) {
      throw badInput('the chat template has no place for "documents". Move their text into a message, or remove them');
    }
    try {
      return this.#examples(chat, targets, note);
    } catch (error) {
      if (!(error instanceof LostReasoning)) throw error;
      const name = THINKING_SWITCHES.find((one) => this.#worksWith(one, chat, targets));
      if (name === undefined) throw error;
      const isRows = chat.templateArgs !== undefined && name in chat.templateArgs;
      const fix = isRows
        ? `Set "${name}" to true in the row's "chat_template_kwargs"`
        : `Give ${option('templateArgs')} '${JSON.stringify({ ...this.#templateArgs, [name]: true })}'`;
      throw badInput(`${error.reason}. ${fix}, or remove the reasoning`);
    }
  }

  #examples(chat: Chat, targets: Targets, note: Note): ChatExample[] {
    const { messages, tools, templateArgs } = chat;
    return this.formatFor(chat).examples(
      { messages, tools, templateArgs: this.#merged(this.#read(templateArgs)) },
      targets,
      note,
    );
  }

  #worksWith(name: string, chat: Chat, targets: Targets): boolean {
    if (!this.template.mentions(name)) return false;
    try {
      this.#examples({ ...chat, templateArgs: { ...chat.templateArgs, [name]: true } }, targets, () => {});
      return true;
    } catch (error) {
      if (isBadInput(error)) return false;
      throw error;
    }
  }

  #format(hasTools: boolean, variables: [string, unknown][]): ChatFormat {
    const key = `${hasTools}${variables.length > 0 ? JSON.stringify(variables) : ''}`;
    const known = this.#formats.get(key);
    if (known) return known;
    if (this.#formats.size >= MOST_FORMATS) this.#formats.clear();
    const format = new ChatFormat(
      this.#vocabulary,
      this.template,
      this.#merged(Object.fromEntries(variables)),
      hasTools,
    );
    this.#formats.set(key, format);
    return format;
  }

  /** Those of a chat's variables that the template names. */
  #read(own: TemplateArgs | undefined): TemplateArgs | undefined {
    return own && Object.fromEntries(Object.entries(own).filter(([name]) => this.template.mentions(name)));
  }

  #merged(own: TemplateArgs | undefined): TemplateArgs | undefined {
    return own && this.#templateArgs ? { ...this.#templateArgs, ...own } : (own ?? this.#templateArgs);
  }
}

/** Options of `renderPrompt`. */
export interface PromptOptions {
  /** Jinja source to use in place of the model's template. */
  readonly chatTemplateSource?: string;
  /** The tools that the model may call, as the template takes them. */
  readonly tools?: readonly unknown[];
  /** Variables for the template, such as `{ enable_thinking: false }`. */
  readonly templateArgs?: Readonly<Record<string, unknown>>;
}

/**
 * The token ids of a chat and the generation prompt after it, from which a model writes the assistant's turn. As in
 * training, a message's text never becomes a token that frames turns.
 */
export function renderPrompt(
  tokenizer: Tokenizer,
  messages: readonly ChatMessage[],
  options: PromptOptions = {},
): Int32Array {
  checkOptions('renderPrompt', options, ['chatTemplateSource', 'tools', 'templateArgs']);
  const { chatTemplateSource, tools, templateArgs } = options;
  const text = new Chats(tokenizer, chatTemplateSource, templateArgs, new Date()).prompt({ messages, tools });
  return tokenizer.encodeEscaped(text).ids;
}

export interface TurnTokens {
  /** Every token with which a trained turn can end, the usual one first. */
  readonly ends: string[];
  /** Every token that frames turns, those included. */
  readonly frames: string[];
  /** The tokens that part a turn's reasoning from its answer, other than tags such as `</think>`. */
  readonly channels: string[];
  /** What frames turns and looks like a token, but is not in the tokenizer. */
  readonly missing: string[];
}

/** The lists are empty where there is no template, or a broken one. `source` replaces the model's templates. */
export function turnTokens(tokenizer: Tokenizer, source: string | undefined, templateArgs?: TemplateArgs): TurnTokens {
  try {
    const chats = new Chats(tokenizer, source, templateArgs);
    const framings = [undefined, []].map((tools) => chats.formatFor({ tools }).framing);
    const all = (list: keyof TurnTokens) => [...new Set(framings.flatMap((framing) => framing[list]))];
    return { ends: all('ends'), frames: all('frames'), channels: all('channels'), missing: all('missing') };
  } catch (error) {
    if (isBadInput(error)) return { ends: [], frames: [], channels: [], missing: [] };
    throw error;
  }
}
