// At each evaluation of a supervised run, the model answers a few held-out prompts, for a person to read.
import { join } from 'node:path';
import { type Examples, lastExchangeOf, MASKED } from '../data/examples.js';
import { exchangeJson } from '../distributed/job/exchange-json.js';
import { Interrupted } from '../distributed/job/signal-watch.js';
import { addInOrder } from '../distributed/loss/counts.js';
import { Sampler, type SamplerOptions } from '../models/generation/sampler.js';
import type { PretrainedDecoder } from '../models/pretrained.js';
import type { ShardedDecoder } from '../models/sharded/sharded-decoder.js';
import { usableTokenizer } from '../models/text-files.js';
import { messageOf, ShardlineError } from '../native/index.js';
import type { ModelOnMesh } from '../objectives/prepared.js';
import type { TrainSettings } from '../options/options.js';
import { Appender } from '../reporters/appender.js';
import { isOwnLog, rewind } from '../reporters/metrics-file.js';
import { ANSWERS_FILE, type Answer } from '../reporters/samples.js';
import { Rollouts } from '../rollouts/rollouts.js';
import type { Checkpointer } from '../run/checkpoints/checkpointer.js';
import type { RankTask } from '../run/rank-task.js';
import { isFile } from '../support/files.js';

const USUAL = { answers: 3, promptTokens: 1024, newTokens: 64 };
/** The examples that are looked through for each prompt. */
const MOST_CANDIDATES = 64;

interface Questions {
  readonly chosen: readonly { index: number; prompt: Int32Array; answer: Int32Array }[];
  readonly maxNewTokens: number;
  readonly sampler: SamplerOptions;
}

/** The same at each evaluation and on any ranks, and spread over the data so that a mixture's sources show. */
function questionsIn(examples: Examples, settings: TrainSettings, maxPositions: number): Questions | undefined {
  const { objective = 'sft', evalAnswers, microBatchTokens } = settings;
  if (objective !== 'sft') return undefined;
  const count = Math.min(evalAnswers ?? USUAL.answers, examples.length);
  const longest = Math.min(maxPositions - 1, evalAnswers === undefined ? USUAL.promptTokens : Infinity);
  const chosen = Array.from({ length: count }).flatMap((_, at) => {
    const [start = 0, end = 0] = [at, at + 1].map((part) => Math.floor((part * examples.length) / count));
    for (let index = start; index < Math.min(end, start + MOST_CANDIDATES); index++) {
      const exchange = lastExchangeOf(examples.get(index));
      if (exchange && exchange.prompt.length <= longest) return { index, ...exchange };
    }
    return [];
  });
  if (chosen.length === 0) return undefined;
  // A model that has yet to learn where to stop is not waited for.
  const twice = 2 * Math.max(...chosen.map(({ answer }) => answer.length));
  const { maxNewTokens = Math.min(USUAL.newTokens, twice) } = settings;
  const lengths = chosen.map(({ prompt }) => prompt.length + maxNewTokens);
  const { cacheTokens = Math.max(...lengths, Math.min(microBatchTokens, addInOrder(lengths))) } = settings;
  // Whole weights would be memory that the run itself does not take.
  const sampler = { cacheTokens, keepsWeights: false, passTokens: Math.min(microBatchTokens, 256) };
  return { chosen, maxNewTokens, sampler };
}

/** For `plan`: takes the memory that the answers would. */
export function rehearseAnswers(model: ShardedDecoder, heldOut: Examples, settings: TrainSettings): void {
  const questions = questionsIn(heldOut, settings, model.model.config.maxPositions);
  if (!questions) return;
  const { chosen, maxNewTokens: maxTokens } = questions;
  const promptTokens = Math.max(...chosen.map(({ prompt }) => prompt.length));
  const { cacheTokens = 0 } = questions.sampler;
  // Here all prompts are as long as the longest, which must not keep out one that would fit.
  const slack = addInOrder(chosen.map(({ prompt }) => promptTokens - prompt.length));
  using sampler = new Sampler(model, { ...questions.sampler, cacheTokens: cacheTokens + slack });
  sampler.rehearse({ prompts: chosen.length, samples: 1, promptTokens, maxTokens });
}

/** Keeps the answers in the run's folder. They are not worth the run, so what goes wrong with them is only a warning. */
export class Answers {
  readonly #questions: Questions | undefined;
  /** Rank 0's, unless that name has a file of the user's. */
  #file: Appender | undefined;
  #hasWarned = false;

  /** Forgets the answers after those of `step`, which is that of the latest evaluation that stands. */
  constructor(
    readonly task: RankTask<TrainSettings>,
    readonly decoder: PretrainedDecoder,
    readonly heldOut: Examples | undefined,
    step = -1,
  ) {
    const { settings, group } = task;
    this.#questions = heldOut && questionsIn(heldOut, settings, decoder.config.maxPositions);
    const path = join(settings.out, ANSWERS_FILE);
    if (group.rank !== 0) return;
    this.#attempt(() => {
      if (isFile(path) && !isOwnLog(path, 'id')) throw new Error(`${path} is not this run's; move it elsewhere`);
      if (isFile(path)) rewind(path, step);
      this.#file = new Appender(path);
    });
  }

  /** Collective. Comes before the evaluation's own line, so that a kill between the two has both made again. */
  async give(step: number, on: ModelOnMesh, { signals }: Checkpointer['controls']): Promise<'stopped' | undefined> {
    const { decoder, task } = this;
    if (!this.#questions) return undefined;
    const tokenizer = usableTokenizer(decoder);
    const canDecode = exchangeJson(task.group, 'whether there is a tokenizer', tokenizer !== undefined);
    if (!tokenizer || canDecode.includes(false)) return undefined;
    const { chosen, maxNewTokens, sampler } = this.#questions;
    const settings = { ...task.settings, ...sampler, maxNewTokens };
    const temperature = settings.temperature ?? ((settings.topK ?? settings.topP) === undefined ? 0 : 1);
    using rollouts = await Rollouts.open(
      { model: on.model, mesh: on.mesh, decoder, tokenizer },
      { ...settings, temperature },
    );
    try {
      const prompts = chosen.map(({ prompt }) => ({ tokens: prompt, labels: prompt.map(() => MASKED) }));
      const episodes = await rollouts.run(prompts, {
        keys: chosen.map(({ index }) => [0, index]),
        samples: 1,
        signals,
      });
      const lines = chosen.map(({ index, prompt, answer }, at): Answer => {
        const { completion = '', isCut = false } = episodes[at]?.[0] ?? {};
        const expected = tokenizer.decode(answer, { skipSpecialTokens: true });
        const place = this.heldOut?.placeOf?.(index);
        return { step, id: index, place, prompt: tokenizer.decode(prompt), expected, completion, isCut };
      });
      this.#file?.add(lines.map((line) => `${JSON.stringify(line)}\n`).join(''));
      this.#attempt(() => this.#file?.write(true));
    } catch (error) {
      if (error instanceof Interrupted) return 'stopped';
      // Weights that have diverged are for the evaluation to report.
      if (!(error instanceof ShardlineError && error.code === 'model')) throw error;
    }
    return undefined;
  }

  #attempt(write: () => void): void {
    try {
      write();
    } catch (error) {
      const message = `cannot keep the answers to held-out prompts: ${messageOf(error)}`;
      if (this.#questions && !this.#hasWarned) this.task.report({ type: 'warning', message });
      this.#hasWarned = true;
    }
  }
}
