// One episode: the model's turns, and between them its calls.
import { MASKED, type Prompt } from '../data/examples.js';
import type { Sequence, Turn } from '../models/generation/sequence.js';
import { turnEnds } from '../models/text-files.js';
import { isBadInput } from '../support/bad-input.js';
import { type ChatMessage, Dialogue, type SampledTurn } from '../text/chat/index.js';
import type { Chat } from '../text/chat/template.js';
import type { Tokenizer } from '../text/tokenizer.js';
import type { Episode } from './episode.js';
import { type Tools, toolError } from './tools.js';

export interface PlayerSettings {
  /** Texts that end an episode, and are left out of its completion. */
  readonly stop?: string | readonly string[];
  /** Ids that end a turn, besides those of the tokenizer and its template. */
  readonly stopTokens?: readonly number[];
  readonly templateArgs?: Readonly<Record<string, unknown>>;
  /** In place of the tokenizer's own template. */
  readonly templateSource?: string;
}

/** What the model is asked. */
export interface Question {
  readonly tokens: Int32Array;
  readonly prompt: Prompt;
  /** The most tokens that may follow. */
  readonly budget: number;
}

/** No token is longer, so results with more than this for each token that is left need not be tokenized. */
const MOST_CHARACTERS_A_TOKEN = 256;
/** Enough to tell whether a text goes on inside a character or after a space. */
const CONTEXT_TOKENS = 8;
const OPENING_TAG = /<think>\s*$/;

/** An episode's tokens, as they come. */
class Transcript {
  readonly tokens: number[] = [];
  readonly labels: number[] = [];
  readonly logProbabilities: number[] = [];

  add(tokens: Iterable<number>, logProbabilities?: readonly number[]): void {
    for (const [at, token] of [...tokens].entries()) {
      this.tokens.push(token);
      this.labels.push(logProbabilities ? token : MASKED);
      this.logProbabilities.push(logProbabilities?.[at] ?? 0);
    }
  }
}

export class Player {
  readonly #tokenizer: Tokenizer;
  readonly #settings: PlayerSettings;
  readonly #tools: Tools | undefined;
  readonly #stops: readonly string[];
  readonly #endTokens: readonly number[];
  #loadedDialogue: Dialogue | undefined;

  constructor(tokenizer: Tokenizer, settings: PlayerSettings, tools?: Tools) {
    const { stop = [], stopTokens = [], templateSource, templateArgs } = settings;
    [this.#tokenizer, this.#settings, this.#tools, this.#stops] = [tokenizer, settings, tools, [stop].flat()];
    const own = [tokenizer.eosId, tokenizer.idOf(tokenizer.namedTokens.eos_token)].filter((id) => id !== undefined);
    this.#endTokens = [...stopTokens, ...own, ...turnEnds(tokenizer, templateSource, templateArgs).map(({ id }) => id)];
    if (tools) this.#dialogue.checkTools({ tools: tools.definitions });
  }

  /** Once `signal` is aborted, this rejects before it calls anything. */
  async play(sequence: Sequence, { tokens, prompt, budget }: Question, signal?: AbortSignal): Promise<Episode> {
    const transcript = new Transcript();
    transcript.add(tokens);
    const left = (): number => tokens.length + budget - transcript.tokens.length;
    const [texts, messages]: [string[], ChatMessage[]] = [[], []];
    const counts = { isCut: false, toolCalls: 0, toolErrors: 0 };
    for (;;) {
      const chat = prompt.messages && { ...prompt, messages: [...prompt.messages, ...messages] };
      const { turn, sampled } = await this.#turn(sequence, transcript.tokens, prompt, chat);
      signal?.throwIfAborted();
      transcript.add(turn.tokens, turn.logProbabilities);
      texts.push(sampled.text);
      messages.push(sampled.message);
      counts.isCut = turn.ended === 'length';
      const tools = this.#tools;
      if (!tools || !chat || turn.ended !== 'stop' || sampled.calls.length === 0) break;

      counts.isCut = true;
      if (left() === 0) break;
      const results = await Promise.all(
        sampled.calls.map((call) =>
          'error' in call ? toolError(call.error) : tools.call(call.name, call.arguments, prompt.row),
        ),
      );
      signal?.throwIfAborted();
      counts.toolCalls += results.length;
      counts.toolErrors += results.filter(({ isError }) => isError).length;
      const contents = results.map(({ content }) => content);
      const next = this.#sequel(chat, sampled, contents, turn, left());
      if (!next) break;
      sequence.append(next.tokens);
      transcript.add(next.tokens);
      messages.push(...next.messages);
    }
    return {
      tokens: Int32Array.from(transcript.tokens),
      labels: Int32Array.from(transcript.labels),
      logProbabilities: Float32Array.from(transcript.logProbabilities),
      experts: sequence.experts,
      ...{ completion: texts.join('\n'), messages, ...counts, rewards: {} },
    };
  }

  /** A model without a template still answers plain text. */
  get #dialogue(): Dialogue {
    const { templateSource: chatTemplateSource, templateArgs } = this.#settings;
    this.#loadedDialogue ??= new Dialogue(this.#tokenizer, { chatTemplateSource, templateArgs });
    return this.#loadedDialogue;
  }

  async #turn(sequence: Sequence, before: readonly number[], prompt: Prompt, chat: Chat | undefined) {
    const stream = this.#tokenizer.decodeStream();
    for (const token of before.slice(-CONTEXT_TOKENS)) stream.push(token);
    let text = '';
    const turn = await sequence.turn({
      stopTokens: chat ? [...this.#endTokens, ...this.#dialogue.stopTokens(chat)] : this.#endTokens,
      onToken: (token) => {
        const from = text.length;
        text += stream.push(token);
        return this.#stops.some((stop) => text.includes(stop, from - stop.length + 1));
      },
    });
    text += stream.flush();
    const surplus = text.slice(this.#untilStop(text).length);
    const cut = (whole: string): string => whole.slice(0, whole.length - surplus.length);
    if (!chat) {
      const content = (prompt.text?.match(OPENING_TAG)?.[0] ?? '') + cut(text);
      return { turn, sampled: { text: content, message: { role: 'assistant', content }, calls: [] } as SampledTurn };
    }
    const read = this.#dialogue.read(chat, before, turn.ended === 'stop' ? turn.tokens.slice(0, -1) : turn.tokens);
    if (surplus === '') return { turn, sampled: read };
    const message = { ...read.message, content: this.#untilStop(read.message.content) };
    return { turn, sampled: { ...read, text: cut(read.text), message } };
  }

  #untilStop(text: string): string {
    return text.slice(0, Math.min(...this.#stops.map((stop) => text.indexOf(stop)).filter((at) => at >= 0)));
  }

  /** What follows a turn's calls, unless it leaves no room for another turn, or the template has no form for them. */
  #sequel(chat: Chat, sampled: SampledTurn, results: readonly string[], { tokens }: Turn, left: number) {
    if (results.reduce((total, { length }) => total + length, 0) > left * MOST_CHARACTERS_A_TOKEN) return undefined;
    try {
      const next = this.#dialogue.after(chat, sampled, results, tokens.at(-1) as number);
      return next.tokens.length < left ? next : undefined;
    } catch (error) {
      // Some templates take only one call a turn. What a model samples must not end its run.
      if (isBadInput(error)) return undefined;
      throw error;
    }
  }
}
