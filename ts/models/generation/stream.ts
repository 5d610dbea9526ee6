// Many prompts in, and their answers out as they grow.
import { checkOptions, ShardlineError } from '../../native/index.js';
import type { Tokenizer } from '../../text/tokenizer.js';
import type { Decoder } from '../decoder.js';
import { PretrainedDecoder } from '../pretrained.js';
import { ShardedDecoder } from '../sharded/sharded-decoder.js';
import { checkRules, countRule, SAMPLING_OPTIONS, samplingRules, stopRule } from './checks.js';
import type { GenerateOptions } from './generate.js';
import { Sampler, type SamplerOptions } from './sampler.js';
import { TextUntil } from './stop-texts.js';

/** Options of `generateMany`. */
export interface GenerateManyOptions
  extends GenerateOptions,
    Pick<SamplerOptions, 'cacheTokens' | 'maxSequences' | 'keepsWeights'> {
  /** How many answers each prompt gets. Default: 1. */
  readonly samples?: number;
  /** Encodes prompts that are text, and gives the pieces their text. */
  readonly tokenizer?: Tokenizer;
  /** An answer's text ends before the first of these. */
  readonly stop?: readonly string[];
}

/** The next part of one answer. */
export interface AnswerPiece {
  /** The prompt's place among all. */
  readonly prompt: number;
  /** Which of its answers this is. */
  readonly sample: number;
  /** The new token, unless this is the answer's last piece. */
  readonly token?: number;
  /** Whole characters. It is empty without a tokenizer, and while the text may be the start of a stop string. */
  readonly text: string;
  /** Only in an answer's last piece: whether a stop token or string ended it, or its length. */
  readonly ended?: 'stop' | 'length';
}

type PromptInput = string | ArrayLike<number>;

const LIMITS = ['cacheTokens', 'maxSequences', 'keepsWeights'] as const;
const OPTIONS = [
  'maxNewTokens',
  ...SAMPLING_OPTIONS,
  'seed',
  'stopTokens',
  'samples',
  'tokenizer',
  'stop',
  ...LIMITS,
] as const;

/** Prompts are read this many sequences ahead, unless `maxSequences` is more. */
const OPEN_SEQUENCES = 512;
const UNREAD_PIECES = 1024;

function checkSettings(prompts: Iterable<PromptInput>, options: GenerateManyOptions): void {
  checkOptions('generateMany', options, OPTIONS);
  const { maxNewTokens = 0, seed = 0, samples = 1, stopTokens = [], stop = [], tokenizer } = options;
  const areTexts = Array.isArray(stop) && stop.every((text) => typeof text === 'string' && text !== '');
  checkRules('generateMany', [
    ['prompts', prompts, typeof prompts === 'object' && Symbol.iterator in Object(prompts), 'a list of prompts'],
    countRule('maxNewTokens', maxNewTokens, { orInfinity: true }),
    ...samplingRules(options),
    countRule('seed', seed),
    countRule('samples', samples, { least: 1 }),
    stopRule(stopTokens),
    ['stop', JSON.stringify(stop), areTexts, 'a list of texts that are not empty'],
    ['tokenizer', tokenizer, tokenizer !== undefined || !stop?.length, 'given with stop strings'],
  ]);
}

function tokensOf(prompt: PromptInput, tokenizer: Tokenizer | undefined): ArrayLike<number> {
  if (typeof prompt !== 'string') return prompt;
  if (tokenizer) return tokenizer.encode(prompt);
  throw new ShardlineError('argument', 'generateMany: a prompt is text; give a tokenizer, or token ids');
}

/** Makes what samples one answer, and tells `emit` of its pieces. */
function answering(sampler: Sampler, decoder: Decoder, options: GenerateManyOptions) {
  const { maxNewTokens = 128, seed = 0, tokenizer, stop = [], temperature, topK, topP, repetitionPenalty } = options;
  const settings = { temperature, topK, topP, repetitionPenalty, seed, maxTokens: maxNewTokens };
  // Special tokens have no text, so a stop string that is one is known by its id.
  const special = stop.flatMap((text) => (tokenizer?.specialTokens.includes(text) ? (tokenizer.idOf(text) ?? []) : []));
  const ends = decoder instanceof PretrainedDecoder ? decoder.eosTokens : [];
  const stopTokens = [...(options.stopTokens ?? []), ...ends, ...special];
  return async (input: PromptInput, prompt: number, sample: number, emit: (piece: AnswerPiece) => void) => {
    const tokens = tokensOf(input, tokenizer);
    using sequence = sampler.open(tokens, { ...settings, key: [prompt, sample] });
    const stream = tokenizer?.decodeStream({ skipSpecialTokens: true });
    // Some tokenizers drop the space before a text's first word, which a continuation needs.
    if (typeof input === 'string') for (const token of Array.from(tokens)) stream?.push(token);
    const text = stream && new TextUntil(stream, stop);
    const onToken = (token: number): boolean => {
      emit({ prompt, sample, token, text: text?.push(token) ?? '' });
      return text?.isStopped === true;
    };
    const { ended } = await sequence.turn({ stopTokens, onToken });
    emit({ prompt, sample, text: text?.flush() ?? '', ended: ended === 'length' ? 'length' : 'stop' });
  };
}

async function* piecesOf(
  model: ShardedDecoder | Decoder,
  prompts: Iterable<PromptInput>,
  options: GenerateManyOptions,
): AsyncGenerator<AnswerPiece, void> {
  const { samples = 1, cacheTokens, maxSequences, keepsWeights } = options;
  const [decoder, { rank, size }] =
    model instanceof ShardedDecoder ? [model.model, model.mesh.data] : [model, { rank: 0, size: 1 }];
  using sampler = new Sampler(model, { cacheTokens, maxSequences, keepsWeights });
  const ready: AnswerPiece[] = [];
  const answer = answering(sampler, decoder, options);
  let [wake, isOver] = [(): void => {}, false];
  // No further prompt starts while many pieces wait, so a slow reader holds up the sampling.
  const paused: (() => void)[] = [];
  const resume = (): void => {
    for (const go of paused.splice(0)) go();
  };
  const emit = (piece: AnswerPiece): void => {
    ready.push(piece);
    wake();
  };
  const own = (function* () {
    let index = 0;
    for (const input of prompts) if (index++ % size === rank) yield [input, index - 1] as const;
  })();
  const takePrompts = async (): Promise<void> => {
    for (const [input, index] of own) {
      await Promise.all(Array.from({ length: samples }, (_, sample) => answer(input, index, sample, emit)));
      if (!isOver && ready.length > UNREAD_PIECES) await new Promise<void>((go) => paused.push(go));
    }
  };
  const takers = Math.ceil(Math.max(OPEN_SEQUENCES, maxSequences ?? 0) / samples);
  const serving = sampler.serve(() => Promise.all(Array.from({ length: takers }, takePrompts)));
  const end = (): void => {
    isOver = true;
    wake();
  };
  serving.then(end, end);
  try {
    while (!isOver || ready.length > 0) {
      resume();
      if (ready.length > 0) yield* ready.splice(0);
      else {
        await new Promise<void>((resolve) => {
          wake = resolve;
        });
      }
    }
  } finally {
    own.return();
    isOver = true;
    resume();
    sampler.dispose();
    // Other ranks may still need this one's shards.
    await serving;
  }
}

/**
 * Answers many prompts at once, and yields each token as soon as it is chosen. The pieces of different answers interleave.
 * With a sharded model it is collective: every rank gives the same prompts, and yields the answers to its own share.
 */
export function generateMany(
  model: ShardedDecoder | Decoder,
  prompts: Iterable<string | ArrayLike<number>>,
  options: GenerateManyOptions = {},
): AsyncGenerator<AnswerPiece, void> {
  checkSettings(prompts, options);
  return piecesOf(model, prompts, { ...options });
}
