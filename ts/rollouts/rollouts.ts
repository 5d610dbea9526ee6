// Samples and scores the answers to some prompts, on all ranks.
import { deserialize, serialize } from 'node:v8';
import type { Example } from '../data/examples.js';
import { exchangeJson } from '../distributed/job/exchange-json.js';
import type { Group } from '../distributed/job/group.js';
import { Interrupted } from '../distributed/job/signal-watch.js';
import { withoutTimeout } from '../distributed/job/world.js';
import type { Mesh } from '../distributed/mesh.js';
import { Sampler, type SamplerOptions } from '../models/generation/sampler.js';
import type { SamplingOptions } from '../models/generation/sampling.js';
import type { PretrainedDecoder } from '../models/pretrained.js';
import type { ShardedDecoder } from '../models/sharded/sharded-decoder.js';
import { type ErrorCode, messageOf, option, ShardlineError } from '../native/index.js';
import { badInput } from '../support/bad-input.js';
import type { Tokenizer } from '../text/tokenizer.js';
import { type Episode, RolloutError } from './episode.js';
import { Player, type PlayerSettings, type Question } from './player.js';
import { type OtherModel, RewardModel } from './reward-model.js';
import { isRewardModule, RewardFunctions, type Scored } from './rewards.js';
import { isModule, type ToolSettings, Tools } from './tools.js';

export interface RolloutSetup {
  readonly model: ShardedDecoder;
  readonly mesh: Mesh;
  readonly decoder: PretrainedDecoder;
  readonly tokenizer: Tokenizer;
  /** For reward models, which stay the caller's to dispose of. */
  loadModel?(name: string): Promise<OtherModel>;
}

export interface RolloutSettings extends SamplingOptions, SamplerOptions, PlayerSettings, ToolSettings {
  /** Modules, or reward models. */
  readonly reward?: readonly string[];
  /** One budget for all turns and results. */
  readonly maxNewTokens: number;
  readonly seed: number;
}

export interface RolloutOptions {
  /** For each prompt. A sample's random numbers are keyed by this and its own number. */
  readonly keys: readonly (readonly number[])[];
  readonly samples: number;
  /** Where each prompt is in the data, for errors. */
  readonly places?: readonly (string | undefined)[];
  /** Once `stop` is set on any rank, all throw `Interrupted` with that status. */
  readonly signals?: { readonly stop: number | undefined };
  /** Told what share of this rank's episodes is done. */
  onProgress?(share: number): void;
}

/** An episode with its functions' rewards, and for each reward model the tokens that it has yet to score. */
interface Played {
  readonly episode: Episode;
  readonly about: Scored;
  readonly toScore: readonly Int32Array[];
}

/** An error on its way between ranks. */
type Failure = { status: number } | { code: ErrorCode; message: string };

const STOP_POLL_MILLISECONDS = 50;

function failureOf(error: unknown): Failure {
  if (error instanceof Interrupted) return { status: error.status };
  return { code: error instanceof ShardlineError ? error.code : 'internal', message: messageOf(error) };
}

function errorOf(failure: Failure): Error {
  if ('status' in failure) return new Interrupted(failure.status);
  const { code, message } = failure;
  return code === 'objective' ? new RolloutError(message) : new ShardlineError(code, message);
}

/** Arrays come out of a message as views of it. */
function detached(episode: Episode): Episode {
  const { tokens, labels, logProbabilities, experts } = episode;
  const arrays = { tokens: tokens.slice(), labels: labels.slice(), logProbabilities: logProbabilities.slice() };
  return { ...episode, ...arrays, experts: experts?.slice() };
}

/** It holds no cache between two runs. */
export class Rollouts implements Disposable {
  readonly #group: Group;
  readonly #settings: RolloutSettings;
  readonly #maxPositions: number;
  readonly #sampler: Sampler;
  readonly #player: Player;
  readonly #tools: Tools | undefined;
  readonly #functions: RewardFunctions;
  readonly #models: RewardModel[] = [];
  readonly #tokenizer: Tokenizer;

  private constructor(on: RolloutSetup, settings: RolloutSettings, functions: RewardFunctions, tools?: Tools) {
    const { cacheTokens, recordsExperts, keepsWeights, passTokens, stopTokens = [] } = settings;
    [this.#group, this.#settings, this.#functions, this.#tools] = [on.mesh.world, settings, functions, tools];
    this.#maxPositions = on.decoder.config.maxPositions;
    this.#tokenizer = on.tokenizer;
    const ends = [...stopTokens, ...on.decoder.eosTokens];
    this.#player = new Player(on.tokenizer, { ...settings, stopTokens: ends }, tools);
    this.#sampler = new Sampler(on.model, { cacheTokens, recordsExperts, keepsWeights, passTokens });
  }

  /** Collective. */
  static async open(on: RolloutSetup, settings: RolloutSettings): Promise<Rollouts> {
    const { reward = [], tools: path, callTimeout } = settings;
    const started: Disposable[] = [];
    try {
      const functions = await withoutTimeout(() => RewardFunctions.open(reward.filter(isRewardModule), callTimeout));
      started.push(functions);
      const tools = path && isModule(path) ? await withoutTimeout(() => Tools.open(path, callTimeout)) : undefined;
      if (tools) started.push(tools);
      const rollouts = new Rollouts(on, settings, functions, tools);
      for (const name of reward.filter((one) => !isRewardModule(one)))
        rollouts.#models.push(new RewardModel(name, (await on.loadModel?.(name)) as OtherModel, on.mesh));
      rollouts.#checkNames();
      return rollouts;
    } catch (error) {
      for (const one of started) one[Symbol.dispose]();
      throw error;
    }
  }

  /** In the order of an episode's `rewards`. */
  get rewardNames(): string[] {
    return [...this.#functions.names, ...this.#models.map(({ name }) => name)];
  }

  /**
   * Collective. Gives every rank the episodes of each prompt. If it throws a `RolloutError` or `Interrupted`, it does so
   * on all ranks, and the job can go on.
   */
  async run(prompts: readonly Example[], options: RolloutOptions): Promise<Episode[][]> {
    const { samples } = options;
    const { rank, size } = this.#group;
    // A prompt's samples stay on one rank where they can, which then computes it once.
    const [first, end] = [rank, rank + 1].map((at) => Math.ceil((at * prompts.length * samples) / size));
    const indices = Array.from({ length: (end as number) - (first as number) }, (_, at) => (first as number) + at);
    const played = await this.#serve(options, (signal) => {
      let done = 0;
      return indices.map(async (index) => {
        const at = Math.floor(index / samples);
        const key = [...(options.keys[at] ?? []), index % samples];
        const episode = await this.#episode(prompts[at] as Example, key, options.places?.[at], signal);
        options.onProgress?.(++done / indices.length);
        return episode;
      });
    });
    const own = played.map(({ episode }) => episode);
    for (const [index, model] of this.#models.entries()) {
      const scores = model.score(played.map(({ about, toScore }) => ({ about, tokens: toScore[index] as Int32Array })));
      for (const [at, { rewards }] of own.entries()) rewards[model.name] = scores[at] as number;
    }
    const all = size === 1 ? own : this.#share(own);
    return prompts.map((_, at) => all.slice(at * samples, (at + 1) * samples));
  }

  [Symbol.dispose](): void {
    this.#sampler.dispose();
    this.#endCalls();
  }

  #checkNames(): void {
    const names = this.rewardNames;
    const twin = names.find((name, at) => names.indexOf(name) < at);
    if (twin) throw badInput(`${option('reward')} gives two rewards that are named "${twin}"; rename one`);
    const byRank = exchangeJson(this.#group, 'the rewards', names.join(', '));
    const odd = byRank.findIndex((one) => one !== byRank[0]);
    if (odd >= 0)
      throw badInput(
        `rank ${odd} has the rewards ${byRank[odd]}, but rank 0 has ${byRank[0]}; give all the same files`,
      );
  }

  #endCalls(): void {
    this.#functions[Symbol.dispose]();
    this.#tools?.[Symbol.dispose]();
  }

  async #episode(example: Example, key: number[], place: string | undefined, signal: AbortSignal): Promise<Played> {
    const { tokens, prompt: given = { row: '{}' } } = example;
    // A prompt may have come as token ids.
    const prompt = given.messages ? given : { ...given, text: given.text ?? this.#tokenizer.decode(tokens) };
    const budget = Math.min(this.#settings.maxNewTokens, this.#maxPositions - tokens.length);
    const episode = await this.#play({ tokens, prompt, budget }, key, signal);
    const about = { prompt, place };
    const toScore = this.#models.map((model) => model.tokensOf(episode, about));
    return { episode: { ...episode, rewards: await this.#functions.score(episode, about) }, about, toScore };
  }

  async #play(question: Question, key: number[], signal: AbortSignal): Promise<Episode> {
    const { temperature, topK, topP, repetitionPenalty, seed } = this.#settings;
    const sampling = { temperature, topK, topP, repetitionPenalty, seed, key, maxTokens: Math.max(0, question.budget) };
    using sequence = this.#sampler.open(question.tokens, sampling);
    return await this.#player.play(sequence, question, signal);
  }

  /** Decodes until the episodes that `start` gives have ended on all ranks, or one has failed on any. */
  async #serve({ signals }: RolloutOptions, start: (signal: AbortSignal) => Promise<Played>[]): Promise<Played[]> {
    const over = new AbortController();
    const heedStop = () => signals?.stop && over.abort(new Interrupted(signals.stop));
    const work = () =>
      new Promise<Played[]>((resolve, reject) => {
        over.signal.addEventListener('abort', () => reject(over.signal.reason));
        heedStop();
        if (!over.signal.aborted) Promise.all(start(over.signal)).then(resolve, (error) => over.abort(error));
      });
    const poll = setInterval(heedStop, STOP_POLL_MILLISECONDS);
    try {
      return await this.#sampler.serve(work);
    } catch (error) {
      over.abort(error);
      this.#endCalls();
      throw this.#agreedOn(error);
    } finally {
      clearInterval(poll);
    }
  }

  /** The sampler tells the other ranks of a failure, but not of its class. */
  #agreedOn(error: unknown): unknown {
    const isOwn = !/^rank \d+ failed: /.test(messageOf(error));
    try {
      const failures = exchangeJson(this.#group, 'why sampling ended', isOwn ? failureOf(error) : null);
      // What went wrong counts for more than a request to stop.
      const first = failures.find((one) => one && 'code' in one) ?? failures.find(Boolean);
      return !first || first === failures[this.#group.rank] ? error : errorOf(first);
    } catch {
      // The job itself has failed, and this is the cause.
      return error;
    }
  }

  #share(own: readonly Episode[]): Episode[] {
    const byRank = this.#group.exchange('the episodes', serialize(own));
    return byRank.flatMap((bytes) => (deserialize(bytes) as Episode[]).map(detached));
  }
}
