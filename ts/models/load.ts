import { resolve } from 'node:path';
import { checkOptions, ShardlineError } from '../native/index.js';
import { checkChoice } from '../tensor/choices.js';
import { type DType, scope } from '../tensor/index.js';
import { full } from '../tensor/ops/general.js';
import { bytesOf, sizeOf } from '../tensor/tensor.js';
import { readSource, withoutTowers } from './model-config.js';
import { type ModelSource, PretrainedDecoder } from './pretrained.js';
import { type DownloadProgress, resolveModel } from './resolve.js';
import { useScoreHead } from './score-head.js';
import { addTokens } from './vocabulary/add-tokens.js';
import { startFromFiles, startFromScratch } from './weights/first-values.js';
import { ModelWeights } from './weights/model-weights.js';
import { checkStoredNames, type StoredPart } from './weights/stored-names.js';

/** Options of `loadDecoder`. */
export interface LoadDecoderOptions {
  /** A branch, tag or commit on the Hub. Default: main. */
  readonly revision?: string;
  /** Told how a download is going. It is not called when everything is in the cache already. */
  readonly onProgress?: (progress: DownloadProgress) => void;
  /** Starts from random weights, so that the model needs only a config. */
  readonly fromScratch?: boolean;
  /** The parameters' storage type, whatever the files have: 'f32' (the default), 'bf16' or 'f16'. */
  readonly dtype?: DType;
  /** Told of long waits for the Hub, and when the cache stands in for it. */
  readonly onNote?: (message: string) => void;
  /** Special tokens to add. Their rows start at the mean of the trained ones, and `addAdapter` trains them too. */
  readonly addTokens?: readonly string[];
  /** Makes a reward model of a causal one, with a new head of one column. A reward model keeps its own. */
  readonly head?: 'score';
}

/** PyTorch's name of each type that a model can have. */
const TORCH_DTYPES: Partial<Record<DType, string>> = { f32: 'float32', bf16: 'bfloat16', f16: 'float16' };
const COMPARED_AT_ONCE = 2 ** 18;

/** PyTorch's name for a model's storage type. Other types are refused. */
export function torchDType(dtype: DType): string {
  const name = Object.hasOwn(TORCH_DTYPES, dtype) && TORCH_DTYPES[dtype];
  if (name) return name;
  throw new ShardlineError('dtype', `a model cannot be stored in ${dtype}; use f32, bf16 or f16`);
}

function sameValues(weights: ModelWeights, a: StoredPart, b: StoredPart): boolean {
  const size = sizeOf(a.shape);
  const read = ({ name }: StoredPart, start: number): Uint8Array =>
    scope(() => {
      const piece = full([Math.min(COMPARED_AT_ONCE, size - start)], 0, { device: 'cpu' });
      weights.readInto(name, start, piece);
      return bytesOf(piece.read());
    });
  for (let start = 0; start < size; start += COMPARED_AT_ONCE) {
    if (Buffer.compare(read(a, start), read(b, start)) !== 0) return false;
  }
  return true;
}

function build(source: ModelSource): PretrainedDecoder {
  const decoder = new PretrainedDecoder(source);
  if (source.isRewardModel) useScoreHead(decoder);
  return decoder;
}

function withStoredWeights(source: ModelSource): PretrainedDecoder {
  using weights = new ModelWeights(source);
  const { tensors } = weights;
  const decoder = build({ ...source, tensors });
  checkStoredNames(decoder.names, tensors, source.folder);
  const [embedding, head] = decoder.names.parts.get(decoder.head.weight) ?? [];
  // As in transformers, two different tensors overrule a config that ties them.
  if (!embedding || !head || sameValues(weights, embedding, head)) return decoder;
  return build({ ...source, tensors, untied: true });
}

/**
 * Builds the decoder of a Hugging Face folder or Hub id, and checks its files. The parameters have no values yet:
 * `initialize()` reads them all, and sharding reads only this rank's part.
 */
export async function loadDecoder(nameOrFolder: string, options: LoadDecoderOptions = {}): Promise<PretrainedDecoder> {
  checkOptions('loadDecoder', options, [
    'dtype',
    'revision',
    'fromScratch',
    'onProgress',
    'onNote',
    'addTokens',
    'head',
  ]);
  const { fromScratch = false, dtype = 'f32', revision, onProgress, onNote, head } = options;
  torchDType(dtype);
  if (head !== undefined) checkChoice('loadDecoder', 'head', head, ['score']);
  const find = async (weights: boolean): Promise<ModelSource> =>
    readSource(resolve(await resolveModel(nameOrFolder, { revision, onProgress, onNote, weights })));
  // The config comes first, so that a model that is not supported is refused before its weights are downloaded.
  const withoutWeights = await find(false);
  const decoder = fromScratch ? build(withoutTowers(withoutWeights)) : withStoredWeights(await find(true));
  if (fromScratch) startFromScratch(decoder);
  else startFromFiles(decoder);
  for (const parameter of decoder.parameters()) parameter.reset({ dtype });
  if (head) useScoreHead(decoder);
  addTokens(decoder, options.addTokens);
  return decoder;
}
