import { checkOptions, ShardlineError } from '../../native/index.js';
import { joined } from '../../support/arrays.js';
import { randomKey, randomUniform } from '../../tensor/ops/layers.js';
import { ROUTERS_CHOICE } from '../pass/given-experts.js';
import { checkRules, checkTokens, stopRule } from './checks.js';
import type { Choice, Draw, SamplingOptions } from './sampling.js';

/** Options of a sampler's `open`. */
export interface SequenceOptions extends SamplingOptions {
  /** With `key` and a token's position, it decides the token's random number. */
  readonly seed: number;
  /** Whole numbers that tell this sequence from others, such as those of its prompt and its sample. */
  readonly key: readonly number[];
  /** The most tokens that follow the prompt, in all turns and with those that are appended. */
  readonly maxTokens: number;
}

/** Options of a sequence's `turn`. */
export interface TurnOptions {
  /** Ids that end the turn. The model's own end tokens do so only if they are among them. */
  readonly stopTokens: readonly number[];
  /** Gets each token but a stop token, as soon as it is chosen. Returning true ends the turn. */
  onToken?(token: number): unknown;
}

/** What a sequence has sampled in one turn. */
export interface Turn {
  /** With the stop token, if one ended it. */
  readonly tokens: number[];
  /** Of each token, in f32: after the temperature, and before the penalty, top-k and top-p. */
  readonly logProbabilities: number[];
  /** By a stop token; by `maxTokens` or the model's positions; or by `onToken` or `dispose`. */
  readonly ended: 'stop' | 'length' | 'caller';
}

/** A text that a `Sampler` goes on with. Disposing of it gives its place to the next. */
export interface Sequence extends Disposable {
  /** Samples until the turn ends. It makes progress only while the sampler serves. */
  turn(options: TurnOptions): Promise<Turn>;
  /** Adds tokens between two turns, such as a tool's result. */
  append(tokens: ArrayLike<number>): void;
  /** If they are recorded, the experts of all its tokens, as a batch takes them. A token that has not been run has -1. */
  readonly experts?: Int32Array;
}

/** What a sequence needs of its scheduler. */
export interface Host {
  readonly vocabularySize: number;
  /** 0 unless experts are recorded. */
  readonly expertsPerToken: number;
  /** The sequence has begun a turn. */
  wants(sequence: OpenSequence): void;
  /** It has ended one, or has been closed. */
  rests(sequence: OpenSequence): void;
}

interface OpenTurn extends Omit<Turn, 'ended'> {
  readonly options: TurnOptions;
  resolve(turn: Turn): void;
  reject(error: unknown): void;
}

/** Random numbers are made for this many positions at a time. */
const DRAWS = 64;

export class OpenSequence implements Sequence {
  /** The prompt, and all that has followed it. */
  readonly tokens: number[];
  /** The experts of the tokens that have been run, pass by pass. */
  recorded: readonly Int32Array[] = [];
  /** The places in `tokens` of those that were sampled. */
  readonly sampled: number[] = [];
  readonly #host: Host;
  #turn: OpenTurn | undefined;
  #isClosed = false;
  #draws: { readonly start: number; readonly values: number[] } | undefined;

  constructor(
    host: Host,
    prompt: readonly number[],
    readonly options: SequenceOptions,
    /** The length at which it ends. */
    readonly limit: number,
  ) {
    this.#host = host;
    this.tokens = [...prompt];
  }

  /** Whether the model will never run it again. */
  get isOver(): boolean {
    return this.#isClosed || this.tokens.length >= this.limit;
  }

  get experts(): Int32Array | undefined {
    const { expertsPerToken } = this.#host;
    if (expertsPerToken === 0) return undefined;
    const all = new Int32Array(this.tokens.length * expertsPerToken).fill(ROUTERS_CHOICE);
    all.set(joined(Int32Array, this.recorded));
    return all;
  }

  turn(options: TurnOptions): Promise<Turn> {
    return new Promise((resolve, reject) => this.begin(options, resolve, reject));
  }

  /** `turn`, for a caller that steps the scheduler itself. */
  begin(options: TurnOptions, resolve: OpenTurn['resolve'], reject: OpenTurn['reject']): void {
    checkOptions('turn', options, ['stopTokens', 'onToken']);
    checkRules('turn', [stopRule(options?.stopTokens)]);
    this.#requireRest('turn');
    this.#turn = { options, tokens: [], logProbabilities: [], resolve, reject };
    if (this.isOver) this.#end('length');
    else this.#host.wants(this);
  }

  append(tokens: ArrayLike<number>): void {
    const added = Array.from(tokens);
    this.#requireRest('append');
    checkTokens('append', 'the text', added, this.#host.vocabularySize);
    for (const token of added) this.tokens.push(token);
    this.#host.rests(this);
  }

  /** How its next token is chosen. */
  draw(): Draw {
    const [{ options, tokens }, start] = [this, this.tokens.length - (this.tokens.length % DRAWS)];
    if (this.#draws?.start !== start) {
      const key = randomKey(options.seed, ['generate', ...options.key].join(' '));
      using values = randomUniform([DRAWS], { key, start, device: 'cpu' });
      this.#draws = { start, values: values.toArray() };
    }
    return { options, seen: tokens, uniform: this.#draws.values[tokens.length - start] as number };
  }

  /** Takes the token that was chosen for it. */
  accept({ token, logProbability }: Choice): void {
    const turn = this.#turn;
    if (!turn) return;
    try {
      if (Number.isNaN(logProbability)) {
        throw new ShardlineError('model', "the model's logits are not finite, so its weights have probably diverged");
      }
      this.sampled.push(this.tokens.push(token) - 1);
      turn.tokens.push(token);
      turn.logProbabilities.push(logProbability);
      if (turn.options.stopTokens.includes(token)) this.#end('stop');
      else if (turn.options.onToken?.(token) === true) this.#end('caller');
      else if (this.isOver) this.#end('length');
    } catch (error) {
      this.fail(error);
    }
  }

  /** Closes it, and rejects its turn. */
  fail(error: unknown): void {
    this.#turn?.reject(error);
    this[Symbol.dispose]();
  }

  [Symbol.dispose](): void {
    this.#isClosed = true;
    this.#end('caller');
  }

  #end(ended: Turn['ended']): void {
    const turn = this.#turn;
    this.#turn = undefined;
    this.#host.rests(this);
    turn?.resolve({ tokens: turn.tokens, logProbabilities: turn.logProbabilities, ended });
  }

  #requireRest(caller: string): void {
    if (this.#isClosed) throw new ShardlineError('state', `${caller}: this sequence was disposed of, or has failed`);
    if (this.#turn) throw new ShardlineError('state', `${caller}: this sequence is in a turn; await that first`);
  }
}
