import { checkOptions, ShardlineError } from '../../native/index.js';
import type { Decoder } from '../decoder.js';
import { PretrainedDecoder } from '../pretrained.js';
import { checkPrompt, checkRules, countRule, SAMPLING_OPTIONS, samplingRules, stopRule } from './checks.js';
import { inEvaluation, Passes } from './passes.js';
import type { SamplingOptions } from './sampling.js';
import { Scheduler } from './scheduler.js';

/** Options of `generate`. */
export interface GenerateOptions extends SamplingOptions {
  /** Default: 128. */
  readonly maxNewTokens?: number;
  /** The same seed gives the same sample. Default: 0. */
  readonly seed?: number;
  /** Ids that end the text, besides the model's own EOS ids. */
  readonly stopTokens?: readonly number[];
}

/** Evaluation mode lasts for `body` only, so the caller may train between two tokens. */
export const evaluating = <T>(decoder: Decoder, body: () => T): T => inEvaluation(decoder.modules(), body);

function* continuation(decoder: Decoder, prompt: readonly number[], options: GenerateOptions): Generator<number, void> {
  const { maxNewTokens = 128, seed = 0, stopTokens = [], ...sampling } = options;
  const stops = [...stopTokens, ...(decoder instanceof PretrainedDecoder ? decoder.eosTokens : [])];
  using scheduler = new Scheduler(new Passes(decoder));
  const sequence = scheduler.open(prompt, { ...sampling, seed, key: [], maxTokens: maxNewTokens });
  const [fresh, failures]: [number[], unknown[]] = [[], []];
  sequence.begin(
    { stopTokens: stops, onToken: (token) => void fresh.push(token) },
    () => {},
    (error) => failures.push(error),
  );
  while (scheduler.hasWork) {
    scheduler.step();
    yield* fresh.splice(0);
  }
  if (failures.length > 0) throw failures[0];
}

/**
 * Continues a prompt token by token, on a decoder that is initialized and not sharded. It ends before an EOS or stop
 * token, or when the model's positions are full. To stop early, leave the `for` loop or call `return()`.
 */
export function generate(
  decoder: Decoder,
  promptTokens: ArrayLike<number>,
  options: GenerateOptions = {},
): Generator<number, void> {
  const prompt = Array.from(promptTokens);
  checkOptions('generate', options, ['maxNewTokens', ...SAMPLING_OPTIONS, 'seed', 'stopTokens']);
  const { maxNewTokens = 0, seed = 0, stopTokens = [] } = options;
  checkRules('generate', [
    countRule('maxNewTokens', maxNewTokens, { orInfinity: true }),
    ...samplingRules(options),
    countRule('seed', seed),
    stopRule(stopTokens),
  ]);
  checkPrompt('generate', prompt, decoder.config);
  if (decoder.parameters().some(({ region, size }) => region.length !== size)) {
    throw new ShardlineError('state', 'generate needs the whole model on this rank; use a Sampler on a sharded one');
  }
  return continuation(decoder, prompt, { ...options });
}
