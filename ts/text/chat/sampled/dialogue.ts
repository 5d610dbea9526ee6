// Note: going on with a sampled chat
// A sampled turn is never rendered or tokenized again: a template may write it otherwise once it is past, and the same
// text has many tokenizations. It is only read, by the form in which the template writes probes. What follows it is cut
// from a rendering in which a stand-in takes its place.
import { option } from '../../../native/index.js';
import { badInput } from '../../../support/bad-input.js';
import { isRecord } from '../../../support/files.js';
import type { Tokenizer } from '../../tokenizer.js';
import { Chats } from '../chats.js';
import type { ChatFormat } from '../format.js';
import { anyOf } from '../layout/sketch.js';
import { Literals } from '../literals.js';
import type { Chat, ChatMessage, TemplateArgs } from '../template.js';
import { type Vocabulary, vocabularyOf } from '../vocabulary.js';
import type { ReadCall } from './call-form.js';
import { callId, TurnForm } from './turn-form.js';

export type ToolCall = { readonly id: string; readonly name: string } & (
  | { readonly arguments: Record<string, unknown> }
  /** It cannot be read. This tells the model why. */
  | { readonly error: string }
);

export interface SampledTurn {
  /** The model's own text, with added tokens and an opening tag that the prompt wrote, without the end token. */
  readonly text: string;
  /** With its reasoning and its calls apart. A call that cannot be read stays in the content. */
  readonly message: ChatMessage;
  readonly calls: readonly ToolCall[];
}

export interface DialogueOptions {
  /** Jinja source to use in place of the model's template. */
  readonly chatTemplateSource?: string;
  readonly templateArgs?: TemplateArgs;
}

type Setting = Omit<Chat, 'messages'>;

/** Enough tokens to hold the tag that opens the reasoning, even where it is spelled in bytes. */
const PROMPT_END = 32;
/** In the stand-in, the last text before its end. */
const ANCHOR = 'probe_anchor_7391';

const OTHER_TEMPLATE = `Give ${option('chatTemplate')} another template, such as chatml`;

const functionOf = (tool: unknown): unknown => (isRecord(tool) && isRecord(tool.function) ? tool.function : tool);

function schemaIn(tools: readonly unknown[], name: string, argument: string): unknown {
  const tool = tools.map(functionOf).find((one) => isRecord(one) && one.name === name);
  const properties = isRecord(tool) && isRecord(tool.parameters) ? tool.parameters.properties : undefined;
  return isRecord(properties) ? properties[argument] : undefined;
}

function asToolCall({ id: own, name = 'unknown', arguments: given = {}, error }: ReadCall, number: number): ToolCall {
  const id = typeof own === 'string' && /^[a-zA-Z\d]{9}$/.test(own) ? own : callId(number);
  return error === undefined
    ? { id, name, arguments: given }
    : { id, name, error: `The call cannot be read: ${error}` };
}

/** The chat with, for each turn that results follow, one that makes just those calls and that any template takes. */
function withStandIns(messages: readonly ChatMessage[], writesCalls: boolean): ChatMessage[] {
  const last = messages.findLastIndex(({ role }) => role === 'assistant');
  return messages.map((message, at) => {
    let end = at + 1;
    while (message.role === 'assistant' && messages[end]?.role === 'tool') end++;
    if (end === at + 1) return message;
    const calls = messages.slice(at + 1, end).map(({ tool_call_id: id, name = 'unknown' }, place) => {
      const key = at === last && at + place + 2 === end ? ANCHOR : 'key';
      return { id, type: 'function', function: { name, arguments: { key } } };
    });
    if (writesCalls) return { role: 'assistant', content: '', tool_calls: calls };
    return { role: 'assistant', content: at === last ? ANCHOR : 'call' };
  });
}

/** Reads the turns that a model samples, and answers its calls, in the ways of its chat template. */
export class Dialogue {
  readonly #tokenizer: Tokenizer;
  readonly #chats: Chats;
  readonly #vocabulary: Vocabulary;
  /** A tool's result comes from outside, so nothing in it may become any tag. */
  readonly #literals: Literals;
  readonly #forms = new WeakMap<ChatFormat, TurnForm>();

  constructor(tokenizer: Tokenizer, { chatTemplateSource, templateArgs }: DialogueOptions = {}) {
    this.#tokenizer = tokenizer;
    this.#chats = new Chats(tokenizer, chatTemplateSource, templateArgs);
    this.#vocabulary = vocabularyOf(tokenizer);
    const { added, special } = this.#vocabulary;
    this.#literals = new Literals([...added].filter((token) => special.has(token) || /^[<[].+[>\]]$/.test(token)));
  }

  /** The template's tokens that end a turn, or its calls. */
  stopTokens(chat: Setting): number[] {
    return this.#idsOf(this.#chats.formatFor(chat).framing.ends);
  }

  /** Refuses a template that does not show these tools, or whose calls cannot be read and answered. */
  checkTools(setting: Setting): void {
    const chat = { ...setting, messages: [{ role: 'user', content: 'Call' }] };
    this.#chats.checkedPrompt(chat, () => {});
    if (!this.#formFor(chat).calls)
      throw badInput(`the chat template does not show how a model calls a tool. ${OTHER_TEMPLATE}`);
    const [calls, result] = [[asToolCall({ name: 'find' }, 0)], 'found'];
    if (!this.#tokenizer.decode(this.after(chat, { calls }, [result], -1).tokens).includes(result))
      throw badInput(`the chat template has no place for a tool's result. ${OTHER_TEMPLATE}`);
  }

  /** `prompt` is the tokens before the turn, and `chat` their messages. Only a chat with tools has calls. */
  read(chat: Chat, prompt: ArrayLike<number>, turn: ArrayLike<number>): SampledTurn {
    const before = Array.from(
      { length: Math.min(PROMPT_END, prompt.length) },
      (_, at) => prompt[prompt.length - 1 - at],
    );
    const [context, own] = [before.reverse() as number[], Array.from(turn)];
    if (this.#isEnd(chat, own.at(-1))) own.pop();
    // A token's text can depend on the one before it, as a leading space does.
    const promptEnd = this.#tokenizer.decode(context);
    const text = this.#tokenizer.decode(context.concat(own)).slice(promptEnd.length);
    return this.readText(chat, this.openingIn(chat, promptEnd) + text);
  }

  /** What a prompt's text has written of the turn: the tag that opens its reasoning, or nothing. */
  openingIn(chat: Setting, prompt: string): string {
    return this.#formFor(chat).openingIn(prompt);
  }

  /** The text to put after a prompt so that the model must call a tool, or the one with this `name`. */
  startOfCall(chat: Setting, prompt: string, name?: string): string {
    return this.#formFor(chat).startOfCall(prompt, name);
  }

  /** The parts of a turn that goes on, as far as what follows cannot change them. */
  readSoFar(chat: Setting, text: string): { reasoning_content?: string; content: string } {
    const { reasoning, content } = this.#formFor(chat).settled(text, Boolean(chat.tools?.length));
    return { reasoning_content: reasoning, content };
  }

  /** `read`, for a turn's text with its opening. */
  readText(chat: Chat, text: string): SampledTurn {
    const form = this.#formFor(chat);
    const { reasoning, rest } = form.split(text);
    const { tools = [], messages } = chat;
    const found = tools.length > 0 ? form.calls?.read(rest, (...names) => schemaIn(tools, ...names)) : undefined;
    const earlier = messages.filter(({ role }) => role === 'tool').length;
    const calls = found?.calls.map((call, at) => asToolCall(call, earlier + at)) ?? [];
    const listed = calls.flatMap(({ id, ...call }) =>
      'error' in call ? [] : { id, type: 'function', function: call },
    );
    const message = {
      role: 'assistant',
      content: form.contentOf(found?.rest ?? rest, listed.length > 0),
      ...(reasoning && { reasoning_content: reasoning }),
      ...(listed.length > 0 && { tool_calls: listed }),
    };
    return { text, message, calls };
  }

  /**
   * The tokens that the template puts after a turn's last token, `endToken`: the results of its calls, and the next
   * generation prompt. `chat` has the messages before that turn.
   */
  after(
    chat: Chat,
    { calls }: Pick<SampledTurn, 'calls'>,
    results: readonly string[],
    endToken: number,
  ): { tokens: Int32Array; messages: ChatMessage[] } {
    const format = this.#chats.formatFor(chat);
    const messages = calls.map(({ id, name }, at) => ({
      role: 'tool',
      content: (results[at] ?? '').toWellFormed(),
      name: name.toWellFormed(),
      tool_call_id: id,
    }));
    const all = [...chat.messages, { role: 'assistant', content: '' }, ...messages];
    // A turn that the prompt had begun is the sampled one.
    if (chat.messages.at(-1)?.role === 'assistant') all.splice(chat.messages.length - 1, 1);
    const { writesCalls } = this.#formFor(chat);
    const render = (count: number, isPrompt: boolean) =>
      this.#chats.text({ ...chat, messages: withStandIns(all, writesCalls).slice(0, count) }, isPrompt, this.#literals);
    const text = render(all.length, true);
    // Any text may hold the anchor too, so it is told by its number.
    const place = render(all.length - messages.length, false).split(ANCHOR).length - 1;
    const tail = place > 0 ? text.split(ANCHOR).slice(place).join(ANCHOR) : '';
    const end = anyOf(format.framing.ends).exec(tail);
    if (!end) throw badInput(`the chat template does not close a call before its result. ${OTHER_TEMPLATE}`);
    const { ids } = this.#tokenizer.encodeEscaped(tail.slice(end.index));
    // Another end serves for the template's own, unless that one also opens the results.
    const isClosed =
      ids[0] === endToken || (this.#isEnd(chat, endToken) && format.samples.afterEarlier.includes(end[0]));
    return { tokens: ids.slice(Number(isClosed)), messages };
  }

  #isEnd(chat: Setting, token: number | undefined): boolean {
    return (
      token !== undefined && [...this.stopTokens(chat), ...this.#idsOf(this.#vocabulary.boundaries)].includes(token)
    );
  }

  #idsOf(tokens: readonly string[]): number[] {
    return tokens.flatMap((token) => this.#tokenizer.idOf(token) ?? []);
  }

  #formFor(chat: Setting): TurnForm {
    const format = this.#chats.formatFor(chat);
    const form = this.#forms.get(format) ?? new TurnForm(format, this.#vocabulary);
    this.#forms.set(format, form);
    return form;
  }
}
