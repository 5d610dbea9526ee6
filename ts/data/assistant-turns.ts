// Note: finding assistant turns
// A turn's targets are what follows its generation prompt, through its end-of-turn token. Stock templates mark neither,
// so both come from rendering the chat up to that turn. Usually such a rendering is a prefix of the whole. But some
// templates treat the latest turns differently: Qwen3 drops earlier reasoning, and Mistral moves the system message.
// That changes text but not the special tokens that frame the turns, so a place is then found by counting those.
import type { ChatMessage, ChatTemplate } from './chat-template.js';
import { badInput, quoted } from './problems.js';

/** A range of characters, without `end`. */
export interface Span {
  readonly start: number;
  readonly end: number;
}

/** Contents that no template has of its own. */
const [QUESTION, ANSWER, FOLLOW_UP] = ['@question@', '@answer@', '@follow-up@'];

function refusal(reason: string): Error {
  const fix = 'Give another template with --chat-template, or use --train-on all';
  return badInput(`the assistant's turns cannot be told from the rest, because the chat template ${reason}. ${fix}`);
}

/** The place after occurrence number `count` of `token` in `text`, looking from `from` on. */
function afterOccurrence(text: string, token: string, count: number, from = 0): number | undefined {
  let at = from;
  for (let seen = 0; seen < count; seen++) {
    const found = text.indexOf(token, at);
    if (found < 0) return undefined;
    at = found + token.length;
  }
  return at;
}

/** Finds the assistant's turns in rendered chats. */
export class AssistantTurns {
  readonly #template: ChatTemplate;
  readonly #specialTokens: RegExp;
  /** What the template writes after the end-of-turn token when a chat ends with the assistant. */
  readonly #trailer: string;

  constructor(template: ChatTemplate, specialTokens: readonly string[]) {
    this.#template = template;
    const longestFirst = specialTokens.toSorted((a, b) => b.length - a.length);
    const patterns = longestFirst.map((token) => token.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&'));
    this.#specialTokens = new RegExp(patterns.join('|') || '(?!)', 'g');
    this.#trailer = this.#probe();
  }

  /** The spans in `whole`, the rendering of `messages`, of the assistant's turns at these increasing indices. */
  locate(
    whole: string,
    messages: readonly ChatMessage[],
    turns: readonly number[],
    tools?: readonly unknown[],
  ): Span[] {
    let reached = 0;
    return turns.map((turn) => {
      const prompt = this.#template.render(messages.slice(0, turn), { tools, generationPrompt: true });
      const isLast = turn === messages.length - 1;
      const upToTurn = isLast ? whole : this.#template.render(messages.slice(0, turn + 1), { tools });
      const start = this.#afterPrompt(prompt, whole);
      const text = upToTurn.slice(this.#afterPrompt(prompt, upToTurn), upToTurn.length - this.#trailer.length);
      const { token, count, tail } = this.#lastSpecialToken(text);
      const closed = count > 0 && tail === '' && upToTurn.endsWith(this.#trailer);
      const end = closed ? afterOccurrence(whole, token, count, start) : undefined;
      if (end === undefined || start < reached) throw refusal(`does not close message ${turn + 1} with its own token`);
      reached = end;
      return { start, end };
    });
  }

  /** Checks on a small chat that the template closes the assistant's turns, and returns what follows the last. */
  #probe(): string {
    const chat = [QUESTION, ANSWER, FOLLOW_UP].map((content, at) => ({
      role: at === 1 ? 'assistant' : 'user',
      content,
    }));
    const [, ending] = this.#template.render(chat.slice(0, 2)).split(ANSWER);
    if (ending === undefined) throw refusal("does not write the assistant's text");
    const [closer] = ending.matchAll(this.#specialTokens);
    const closing = closer && ending.slice(0, closer.index + closer[0].length);
    if (!closing || !this.#template.render(chat).includes(ANSWER + closing)) {
      throw refusal('does not close each of them with a special token, such as {{ eos_token }}');
    }
    return ending.slice(closing.length);
  }

  /** The last special token in a text, how often it occurs there, and the text after it. */
  #lastSpecialToken(text: string): { token: string; count: number; tail: string } {
    const found: readonly string[] = text.match(this.#specialTokens) ?? [];
    const token = found.at(-1) ?? '';
    const tail = token === '' ? text : text.slice(text.lastIndexOf(token) + token.length);
    return { token, count: found.filter((other) => other === token).length, tail };
  }

  /** The place in `whole` that corresponds to the end of `prompt`, a rendering of its first messages. */
  #afterPrompt(prompt: string, whole: string): number {
    if (whole.startsWith(prompt)) return prompt.length;
    const { token, count, tail } = this.#lastSpecialToken(prompt);
    const anchor = afterOccurrence(whole, token, count);
    if (anchor !== undefined && whole.startsWith(tail, anchor)) return anchor + tail.length;
    throw refusal(`does not open them with its generation prompt, which ends in ${quoted(prompt.slice(-40))}`);
  }
}
