import { setImmediate } from 'node:timers/promises';
import { exchangeJson } from '../../distributed/job/exchange-json.js';
import { abandon } from '../../distributed/job/failure.js';
import { checkOptions, type ErrorCode, messageOf, ShardlineError } from '../../native/index.js';
import { Decoder } from '../decoder.js';
import { ShardedDecoder } from '../sharded/sharded-decoder.js';
import { checkPrompt, checkRules, countRule, listRule, SAMPLING_OPTIONS, samplingRules } from './checks.js';
import { Passes } from './passes.js';
import { Scheduler } from './scheduler.js';
import type { Sequence, SequenceOptions } from './sequence.js';

/** Options of `Sampler`. Each limit is that of one rank. */
export interface SamplerOptions {
  /** The most tokens whose keys are kept at once. By default 32768, or what a single sequence needs if that is more. */
  readonly cacheTokens?: number;
  /** The most sequences that decode at once. By default 64 on the CPU, and 256 on a GPU. */
  readonly maxSequences?: number;
  /** Whether sequences note the experts of their tokens. */
  readonly recordsExperts?: boolean;
  /** Whether a sharded model's weights are gathered once for a `serve`, and not for each token. By default, if they fit. */
  readonly keepsWeights?: boolean;
  /** @internal */
  readonly passTokens?: number;
}

/** @internal The most that a rank is asked for at once. */
export interface Load {
  readonly prompts: number;
  readonly samples: number;
  readonly promptTokens: number;
  readonly maxTokens: number;
  /** The memory of the device that is planned for, which decides whether weights are kept. */
  readonly memoryLimit?: number;
}

/** What a rank tells the others before each pass. */
type Status = 'busy' | 'idle' | 'done' | { readonly code: ErrorCode; readonly message: string };

/** While no rank has work, they ask each other this often, in milliseconds. */
const IDLE_INTERVAL = 10;

/** Decodes many sequences at once. What a sequence gets does not depend on the others, on the limits or on the ranks. */
export class Sampler implements Disposable {
  readonly #passes: Passes;
  readonly #scheduler: Scheduler;
  readonly #keepsWeights: boolean | undefined;
  #isServing = false;
  /** Why `open` refuses: the sampler is disposed of, or the work of a `serve` that failed has yet to notice. */
  #refusal: { readonly error: unknown } | undefined;
  #isDisposed = false;

  constructor(model: ShardedDecoder | Decoder, options: SamplerOptions = {}) {
    checkOptions('Sampler', options, ['cacheTokens', 'maxSequences', 'recordsExperts', 'keepsWeights', 'passTokens']);
    const { recordsExperts, keepsWeights, ...limits } = options;
    checkRules(
      'Sampler',
      Object.entries(limits).map(([name, limit = 1]) => countRule(name, limit, { least: 1 })),
    );
    const isWhole = model instanceof Decoder && model.parameters().every(({ region, size }) => region.length === size);
    if (!isWhole && !(model instanceof ShardedDecoder)) {
      throw new ShardlineError('argument', 'Sampler takes a decoder that is not sharded, or what shardDecoder returns');
    }
    this.#passes = new Passes(model, recordsExperts);
    const runsAlone = model instanceof ShardedDecoder && model.mesh.reproducible && this.#passes.device !== 'cpu';
    this.#scheduler = new Scheduler(this.#passes, { ...limits, runsAlone });
    this.#keepsWeights = keepsWeights;
  }

  /** Starts a sequence on this rank. Those with equal prompts that are open together compute it once. */
  open(prompt: ArrayLike<number>, options: SequenceOptions): Sequence {
    if (this.#refusal) throw this.#refusal.error;
    const tokens = Array.from(prompt);
    checkOptions('open', options, [...SAMPLING_OPTIONS, 'seed', 'key', 'maxTokens']);
    checkRules('open', [
      countRule('maxTokens', options?.maxTokens, { orInfinity: true }),
      countRule('seed', options?.seed),
      listRule('key', options?.key, 'whole numbers, 0 or more'),
      ...samplingRules(options ?? {}),
    ]);
    checkPrompt('open', tokens, this.#passes.decoder.config);
    return this.#scheduler.open(tokens, { ...options, key: [...options.key] });
  }

  /**
   * Collective. Decodes until `work` has settled on every rank, and turns the event loop between passes. If `work` rejects
   * on one rank, this rejects on all, closes all sequences, and leaves the job usable. `work` must call no collective, and
   * must not change the weights.
   */
  async serve<T>(work: () => Promise<T>): Promise<T> {
    if (this.#isDisposed) throw this.#refusal?.error;
    if (this.#isServing) throw new ShardlineError('state', 'this sampler serves already; await that first');
    [this.#isServing, this.#refusal] = [true, undefined];
    let outcome: PromiseSettledResult<T> | undefined;
    const settled = Promise.allSettled([(async () => work())()]).then(([result]) => {
      outcome = result;
    });
    try {
      await this.#decodeUntil(settled, () => outcome);
      return (outcome as PromiseFulfilledResult<T>).value;
    } catch (error) {
      const refusal = this.#refusal ?? { error };
      this.#refusal = refusal;
      this.#scheduler.fail(error);
      const lift = (): void => {
        if (this.#refusal === refusal && !this.#isDisposed) this.#refusal = undefined;
      };
      if (outcome) lift();
      else settled.then(lift);
      throw error;
    } finally {
      this.#isServing = false;
      this.#scheduler.clear();
    }
  }

  /** @internal Takes all memory that `serve` may take for this load, and frees it. It is synchronous, for a meta device. */
  rehearse({ prompts, samples, promptTokens, maxTokens, memoryLimit }: Load): void {
    const [scheduler, { vocabularySize }] = [this.#scheduler, this.#passes.decoder.config];
    this.#passes.hold(this.#keepsWeights, memoryLimit);
    const sequences = Array.from({ length: prompts * samples }, (_, index) => {
      // The prompt's number in its first digits makes it differ from the others.
      const digit = (at: number): number =>
        Math.floor(Math.floor(index / samples) / vocabularySize ** at) % vocabularySize;
      const sequence = scheduler.open(
        Array.from({ length: promptTokens }, (_, at) => digit(at)),
        { seed: 0, key: [], maxTokens },
      );
      sequence.append(new Int32Array(Math.max(0, sequence.limit - promptTokens - 2)));
      return sequence;
    });
    // The first turn fills the places of as many as fit, and in the second they all decode in one pass.
    const sampleOne = (): void => {
      for (const sequence of sequences)
        sequence.begin(
          { stopTokens: [], onToken: () => true },
          () => {},
          () => {},
        );
    };
    sampleOne();
    scheduler.step();
    for (const sequence of scheduler.waiting) sequences.splice(sequences.indexOf(sequence), 1)[0]?.[Symbol.dispose]();
    while (scheduler.hasWork) scheduler.step();
    sampleOne();
    while (scheduler.hasWork) scheduler.step();
    scheduler[Symbol.dispose]();
  }

  /** Ends all turns, closes all sequences, and frees the cache. A `serve` goes on until the other ranks are done. */
  dispose(): void {
    this.#isDisposed = true;
    this.#refusal = { error: new ShardlineError('state', 'this sampler was disposed of') };
    this.#scheduler.close();
    // Ranks let go of whole weights together, which a `serve` does when it ends.
    if (!this.#isServing) this.#scheduler.clear();
  }

  /** Calls `dispose`, for `using`. */
  [Symbol.dispose](): void {
    this.dispose();
  }

  async #decodeUntil(
    settled: Promise<void>,
    outcomeOf: () => PromiseSettledResult<unknown> | undefined,
  ): Promise<void> {
    const { group } = this.#passes;
    const hasPeers = group !== undefined && group.size > 1;
    let wake = (): void => {};
    this.#scheduler.onWork = () => wake();
    settled.then(() => wake());
    this.#passes.hold(this.#keepsWeights);
    for (;;) {
      await setImmediate();
      const outcome = outcomeOf();
      const own = this.#statusAt(outcome);
      const all = hasPeers ? exchangeJson(group, 'the state of sampling', own) : [own];
      if (outcome?.status === 'rejected') throw outcome.reason;
      for (const [rank, status] of all.entries()) {
        if (typeof status === 'string') continue;
        throw new ShardlineError(status.code, `rank ${group?.ranks[rank]} failed: ${status.message}`);
      }
      if (all.every((status) => status === 'done')) return;
      if (all.includes('busy')) {
        this.#step();
        continue;
      }
      let timer: NodeJS.Timeout | undefined;
      await new Promise<void>((resolve) => {
        wake = resolve;
        if (hasPeers) timer = setTimeout(resolve, IDLE_INTERVAL);
      });
      clearTimeout(timer);
    }
  }

  #statusAt(outcome: PromiseSettledResult<unknown> | undefined): Status {
    if (!outcome) return this.#scheduler.hasWork ? 'busy' : 'idle';
    if (outcome.status === 'fulfilled') return 'done';
    const { reason } = outcome;
    return { code: reason instanceof ShardlineError ? reason.code : 'internal', message: messageOf(reason) };
  }

  /** Peers wait in the pass's collectives, so an error here ends the job. */
  #step(): void {
    try {
      this.#scheduler.step();
    } catch (error) {
      if (this.#passes.group) abandon(this.#passes.group, error);
      throw error;
    }
  }
}
