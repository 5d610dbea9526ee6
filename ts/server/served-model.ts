// One name that the server answers to: its decoder, and the sequences that wait for it.
//
// Note: each model has a sampler of its own
// A sampler turns the event loop after every pass, so the models that have work take turns, a pass each.
import { randomInt } from 'node:crypto';
import { Sampler } from '../models/generation/sampler.js';
import type { TextUntil } from '../models/generation/stop-texts.js';
import type { PretrainedDecoder } from '../models/pretrained.js';
import { option } from '../native/index.js';
import type { TemplateArgs } from '../text/chat/template.js';
import { ApiError, invalid } from './errors.js';
import type { SamplingRequest } from './requests.js';

export interface ModelSettings {
  readonly name: string;
  readonly decoder: PretrainedDecoder;
  /** Gives the decoder its values, unless it has them. */
  readonly load: () => void;
  /** The ids that end any text. */
  readonly endTokens: readonly number[];
  readonly templateSource: string | undefined;
  readonly templateArgs?: TemplateArgs;
  readonly maxNewTokens: number;
  readonly cacheTokens: number;
  readonly maxQueue: number;
}

/** One sequence of a request. */
export interface Draft {
  readonly prompt: ArrayLike<number>;
  readonly maxTokens: number;
  readonly stopTokens: readonly number[];
  readonly text: TextUntil;
  /** Gets the text as it grows, up to a stop string. */
  onText(piece: string): void;
}

export interface Sampled {
  /** The number of tokens, with one that ends the turn. */
  readonly tokens: number;
  readonly isCut: boolean;
}

/** A sampler from the first request until there is none left, when its cache is freed. */
class Shift {
  readonly sampler: Sampler;
  readonly ended: Promise<void>;
  sequences = 0;
  isOver = false;
  #release = (): void => {};

  constructor(decoder: PretrainedDecoder, cacheTokens: number) {
    this.sampler = new Sampler(decoder, { cacheTokens });
    const released = new Promise<void>((resolve) => {
      this.#release = resolve;
    });
    // A pass that fails has rejected the turns, whose requests report it.
    this.ended = this.sampler.serve(() => released).catch(() => this.end());
  }

  end(): void {
    this.isOver = true;
    this.#release();
  }
}

export class ServedModel {
  /** The most tokens of a prompt with its answer. */
  readonly context: number;
  #shift: Shift | undefined;

  constructor(readonly settings: ModelSettings) {
    this.context = Math.min(settings.decoder.config.maxPositions, settings.cacheTokens);
  }

  /** How many tokens may follow a prompt. What a client has `asked` for is never lowered in silence. */
  roomAfter(prompt: ArrayLike<number>, param: string, asked: number | undefined, usual: number): number {
    const { maxPositions, vocabularySize } = this.settings.decoder.config;
    if (prompt.length === 0) throw invalid(param, 'the prompt is empty');
    const odd = Array.from(prompt).find((token) => token >= vocabularySize);
    if (odd !== undefined) throw invalid(param, `the prompt has the token ${odd}, but the model has ${vocabularySize}`);
    const room = this.context - prompt.length;
    if (room >= (asked ?? 1)) return asked ?? Math.min(usual, room);
    const size = `the prompt has ${prompt.length}${asked ? `, and ${asked} more are asked for` : ''}`;
    const fix = `Shorten the prompt${room > 0 ? `, or ask for ${room} at most` : ''}`;
    const other = this.context < maxPositions ? `, or start the server with a higher ${option('cacheTokens')}` : '';
    const message = `this model's maximum context length is ${this.context} tokens, but ${size}. ${fix}${other}`;
    throw new ApiError(400, 'context_length_exceeded', message, param);
  }

  /** Throws unless there is a place for so many sequences now. */
  checkQueue(sequences: number): void {
    const { maxQueue, name } = this.settings;
    const limit = `${option('maxQueue')} is ${maxQueue}`;
    if (sequences > maxQueue) throw invalid('n', `the request asks for ${sequences} answers, but ${limit}`);
    const taken = this.#shift?.isOver === false ? this.#shift.sequences : 0;
    if (taken + sequences <= maxQueue) return;
    throw new ApiError(429, 'queue_full', `${name} has ${taken} answers under way, and ${limit}; try again later`);
  }

  /** Takes the drafts' places at once. `onEnd` hears of each as it ends. An abort frees them all, and rejects. */
  async sample(
    request: SamplingRequest,
    drafts: readonly Draft[],
    signal: AbortSignal,
    onEnd: (index: number, sampled: Sampled) => void,
  ): Promise<void> {
    signal.throwIfAborted();
    const { temperature, top_k, top_p, repetition_penalty: repetitionPenalty, n } = request;
    const { seed = randomInt(2 ** 47) } = request;
    const cut = top_p === 0 ? { topK: 1 } : { topK: Math.max(0, top_k), topP: top_p };
    // OpenAI's seeds are signed, and have 64 bits.
    const options = { temperature, ...cut, repetitionPenalty, seed: Number(BigInt.asUintN(52, BigInt(seed))) };
    const shift = this.#currentShift();
    const open: Disposable[] = [];
    let hasLeft = false;
    const leave = (): void => {
      hasLeft = true;
      for (const sequence of open) sequence[Symbol.dispose]();
    };
    const sampleOne = async ({ prompt, maxTokens, stopTokens, text, onText }: Draft, index: number): Promise<void> => {
      using sequence = shift.sampler.open(prompt, { ...options, maxTokens, key: [index % n] });
      open.push(sequence);
      const onToken = (token: number): boolean => {
        onText(text.push(token));
        return text.isStopped;
      };
      const { tokens, ended } = await sequence.turn({ stopTokens, onToken });
      signal.throwIfAborted();
      // Another of the request's sequences has failed.
      if (hasLeft) return;
      onText(text.flush());
      onEnd(index, { tokens: tokens.length, isCut: ended === 'length' });
    };
    shift.sequences += drafts.length;
    signal.addEventListener('abort', leave);
    try {
      await Promise.all(drafts.map(sampleOne));
    } finally {
      signal.removeEventListener('abort', leave);
      leave();
      shift.sequences -= drafts.length;
      if (shift.sequences === 0) shift.end();
    }
  }

  /** Resolves once no pass will run. All requests must have been aborted. */
  async idle(): Promise<void> {
    await this.#shift?.ended;
  }

  #currentShift(): Shift {
    if (this.#shift && !this.#shift.isOver) return this.#shift;
    const { load, decoder, cacheTokens } = this.settings;
    load();
    this.#shift = new Shift(decoder, cacheTokens);
    return this.#shift;
  }
}
