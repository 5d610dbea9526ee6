// How a template writes the parts of an assistant's turn, so that a sampled one can be taken apart again.
import type { ChatFormat } from '../format.js';
import { anyOf } from '../layout/sketch.js';
import { ANSWER, ANSWERING, ASKING, between, CALLING, QUESTION, REASONING } from '../probes/probe.js';
import type { ChatMessage } from '../template.js';
import type { Vocabulary } from '../vocabulary.js';
import { CallForm } from './call-form.js';
import { EXAMPLE } from './call-syntax.js';
import { beyond, tagsIn, withoutStartOf } from './cursor.js';

interface Tags {
  readonly open: string;
  readonly close: string;
}

const THINK: Tags = { open: '<think>', close: '</think>' };

const AS_JSON = JSON.stringify(EXAMPLE);
const AS_PYTHON = `${EXAMPLE.name}(${Object.entries(EXAMPLE.arguments).map(([key, value]) => `${key}=${JSON.stringify(value)}`)})`;

/** Some templates leave calls to a message's text. Their tokenizers still have the token that opens one of these forms. */
const CONVENTIONS: readonly ((count: number) => string)[] = [
  (count) => `<|tool_call_start|>[${Array(count).fill(AS_PYTHON)}]<|tool_call_end|>`,
  (count) => `<|tool_call|>[${Array(count).fill(AS_JSON)}]`,
  (count) => `<tool_call>${AS_JSON}</tool_call>`.repeat(count),
];

/** Nine letters and digits, as Mistral's templates demand. */
export const callId = (number: number): string => `call${String(number % 1e5).padStart(5, '0')}`;

export class TurnForm {
  /** Undefined if neither the template nor the tokenizer shows how to call. */
  readonly calls: CallForm | undefined;
  /** Whether the template writes a message's `tool_calls`. */
  readonly writesCalls: boolean;
  readonly #format: ChatFormat;
  readonly #reasoning: Tags | undefined;
  /** Finds the texts of a turn that is a row of messages with headers, as in channels. */
  readonly #bodies: RegExp | undefined;
  /** A tag that closes an answer's text before the token that ends its turn. */
  readonly #trailer: string | undefined;

  constructor(format: ChatFormat, { added }: Vocabulary) {
    this.#format = format;
    const prompt = between(format.probe.render([ASKING], true), QUESTION) ?? '';
    const [beforeAnswer = ''] = this.#written(ANSWERING)?.split(ANSWER) ?? [];
    const header = beyond(beforeAnswer, prompt)
      .replace(/^\s*(<think>)?\s*<\/think>/, '')
      .trim();
    this.#reasoning = this.#reasoningTags(prompt, header);
    this.#trailer = tagsIn(format.samples.afterLast?.split(anyOf(format.framing.ends))[0] ?? '')[0];
    const [bodyStart, bodyEnd] = [tagsIn(header).at(-1), tagsIn(this.#reasoning?.close ?? '')[0]];
    if (bodyStart && bodyEnd && bodyStart !== bodyEnd)
      this.#bodies = new RegExp(`${anyOf([bodyStart]).source}(.*?)(?:${anyOf([bodyEnd]).source}|$)`, 'gs');

    const [once, twice] = [1, 2].map((count) => {
      const calls = Array.from({ length: count }, (_, at) => ({ id: callId(at), type: 'function', function: EXAMPLE }));
      const text = this.#written({ ...CALLING, tool_calls: calls });
      if (!text?.includes(EXAMPLE.name)) return undefined;
      const turn = this.split(beyond(text, beforeAnswer)).rest;
      const last = turn.lastIndexOf(EXAMPLE.name);
      return turn.slice(0, last) + turn.slice(last).split(anyOf(format.framing.ends))[0];
    });
    this.writesCalls = once !== undefined;
    const convention = CONVENTIONS.find((write) => added.has(tagsIn(write(1))[0] ?? ''));
    if (once !== undefined) this.calls = CallForm.learn(once, twice);
    else if (convention) this.calls = CallForm.learn(convention(1), convention(2));
  }

  /** The end of a prompt from the tag on with which it opens the reasoning, or nothing. */
  openingIn(prompt: string): string {
    const { open } = this.#reasoning ?? THINK;
    return prompt.trimEnd().endsWith(open) ? prompt.slice(prompt.lastIndexOf(open)) : '';
  }

  /** Reasoning that never closes is all of its turn. */
  split(turn: string): { reasoning?: string; rest: string } {
    if (!this.#reasoning) return { rest: turn };
    const { open, close } = this.#reasoning;
    const [text, isOpened] = [turn.trimStart(), turn.trimStart().startsWith(open)];
    const end = text.indexOf(close);
    // A prompt may have gone beyond the opening tag.
    const goesOn = close === THINK.close && end >= 0 && !text.slice(0, end).includes(open);
    if (!isOpened && !goesOn) return { rest: turn };
    const reasoning = text.slice(isOpened ? open.length : 0, end < 0 ? undefined : end).trim();
    return { reasoning, rest: end < 0 ? '' : text.slice(end + close.length).trimStart() };
  }

  /** The text of what is left of a turn without its reasoning and its calls. */
  contentOf(rest: string, hasCalls: boolean): string {
    const bodies = this.#bodies ? Array.from(rest.matchAll(this.#bodies), ([, body]) => body) : [];
    if (bodies.length > 0 || (this.#bodies && hasCalls)) return bodies.join('\n');
    if (hasCalls) return rest.trim();
    return this.#trailer && rest.endsWith(this.#trailer) ? rest.slice(0, -this.#trailer.length) : rest;
  }

  /** Of a turn that goes on, what is sure to begin its reasoning and its content. It holds back what may become a tag. */
  settled(turn: string, hasTools: boolean): { reasoning?: string; content: string } {
    const { open = '', close = '' } = this.#reasoning ?? {};
    if (open.startsWith(turn.trimStart())) return { content: '' };
    const { reasoning, rest } = this.split(turn);
    if (reasoning !== undefined && !turn.includes(close))
      return { reasoning: withoutStartOf(reasoning, close).trimEnd(), content: '' };
    const said = withoutStartOf(hasTools && this.calls ? this.calls.before(rest) : rest, close);
    const content = this.#bodies ? this.contentOf(said, true) : withoutStartOf(said, this.#trailer ?? '');
    return { reasoning, content: content.trimEnd() };
  }

  /** See `Dialogue`. Reasoning that the prompt has opened is closed first. */
  startOfCall(prompt: string, name: string | undefined): string {
    const call = this.calls?.start(name) ?? '';
    if (this.openingIn(prompt) !== '') return `\n${(this.#reasoning ?? THINK).close}\n\n${call.trimStart()}`;
    return /\s$/.test(prompt) ? call.trimStart() : call;
  }

  /** All that follows the question where this turn ends the chat. */
  #written(turn: ChatMessage): string | undefined {
    return between(this.#format.probe.render([ASKING, turn]), QUESTION);
  }

  #reasoningTags(prompt: string, header: string): Tags | undefined {
    const { translator, samples } = this.#format;
    const { form, isStripped } = translator.reasoning;
    if (!form) return isStripped ? THINK : undefined;
    const turns = [ANSWERING, CALLING].map((turn) => this.#written(form.put(turn, REASONING)));
    const [before = '', after = ''] = turns.find((text) => text?.includes(REASONING))?.split(REASONING) ?? [];
    if (after === '' || after.trimStart().startsWith(THINK.close)) return THINK;
    // The turn's header is what the prompt and an earlier turn both have.
    const [open = ''] = [prompt, samples.afterQuestion]
      .map((other) => beyond(before, other).trim())
      .sort((a, b) => b.length - a.length);
    const upToAnswer = after.includes(ANSWER) ? after.slice(0, after.indexOf(ANSWER)).trim() : (tagsIn(after)[0] ?? '');
    const close =
      (upToAnswer.endsWith(header) && upToAnswer.slice(0, upToAnswer.length - header.length).trim()) || upToAnswer;
    return open && close ? { open, close } : undefined;
  }
}
