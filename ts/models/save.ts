import { allOrNone } from '../distributed/job/all-or-none.js';
import type { Group } from '../distributed/job/group.js';
import { checkOptions, ShardlineError } from '../native/index.js';
import { WeightsWriter } from '../safetensors/reader.js';
import { FolderDraft } from '../support/folder-draft.js';
import type { DType } from '../tensor/index.js';
import { hasAdapter, isQuantized } from './adapters/adapter.js';
import { torchDType } from './load.js';
import { savedConfig } from './model-config.js';
import { PretrainedDecoder } from './pretrained.js';
import { isRewardModel } from './score-head.js';
import { isTextFile, type SaveTextOptions, writeTextFiles } from './text-files.js';
import { checkStorable } from './weights/magnitude.js';
import { ModelWeights } from './weights/model-weights.js';
import { copyProcessorFiles, copyTensor, entriesOf, PROCESSOR_FILES } from './weights/passed-through.js';
import { lossByRounding } from './weights/rounding.js';
import { overlaps, type StoredNames } from './weights/stored-names.js';
import { streamParameters } from './weights/stream-parameters.js';

/** Options of `saveDecoder`. */
export interface SaveDecoderOptions extends SaveTextOptions {
  /** All ranks that hold parts of the model. The first writes the files. */
  readonly group?: Group;
  /** 'f32', 'bf16' or 'f16'; by default the parameters' own type, or f32 if that would round away what their masters have learnt. */
  readonly dtype?: DType;
  /** Beyond this the weights are split over several files. Default: 5 GB. */
  readonly maxFileBytes?: number;
}

export const isModelFile = (name: string): boolean =>
  isTextFile(name) ||
  PROCESSOR_FILES.includes(name) ||
  /^(config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?)$/.test(name);

/** Beside a score head, transformers does not take a bare base model's names. It computes the buffers itself. */
function savedNames(decoder: PretrainedDecoder): StoredNames {
  const { names, head } = decoder;
  if (!isRewardModel(decoder) || !names.missingPrefix) return names;
  const parts = [...names.parts].map(([parameter, own]) => {
    const prefix = parameter === head.weight ? '' : names.missingPrefix;
    return [parameter, own.map((part) => ({ ...part, name: prefix + part.name }))] as const;
  });
  return { ...names, parts: new Map(parts), buffers: [] };
}

/** Starts the weights files, and copies into them the input's tensors that are not parameters. */
function startWeights(decoder: PretrainedDecoder, folder: string, dtype: DType, maxFileBytes?: number): WeightsWriter {
  const { parts, buffers, passed } = savedNames(decoder);
  using input = buffers.length + passed.length > 0 ? new ModelWeights(decoder) : undefined;
  const copied = input ? entriesOf(input, [...buffers, ...passed], dtype) : [];
  const entries = [...parts].flatMap(([parameter, own]) =>
    own.map(({ name, shape }) => ({ name, shape, dtype: parameter.typeIn(dtype) })),
  );
  const writer = new WeightsWriter(folder, [...entries, ...copied], { maxFileBytes });
  try {
    if (input) for (const entry of copied) copyTensor(entry, input, writer);
  } catch (error) {
    writer.dispose();
    throw error;
  }
  return writer;
}

/**
 * Writes a folder that transformers loads, with the input's tensor names, config and tokenizer. Every rank of `group`
 * calls this. The folder appears whole or not at all, in place of an earlier save, and a failure throws on all ranks.
 * A weight's values are its f32 master's, while an optimizer keeps one. Those not finite in the saved type are refused.
 */
export function saveDecoder(decoder: PretrainedDecoder, folder: string, options: SaveDecoderOptions = {}): void {
  if (!(decoder instanceof PretrainedDecoder)) {
    throw new ShardlineError('argument', 'saveDecoder needs a decoder from loadDecoder; of a sharded one, its `model`');
  }
  if (hasAdapter(decoder) || isQuantized(decoder)) {
    const fix = 'call mergeAdapter first, or save an adapter with saveAdapter';
    throw new ShardlineError('state', `a model's folder cannot hold an adapter or a quantized layer; ${fix}`);
  }
  allOrNone(options?.group, 'save: options', () =>
    checkOptions('saveDecoder', options, ['group', 'dtype', 'maxFileBytes', 'chatTemplateSource', 'stopTokens']),
  );
  const { group, maxFileBytes } = options;
  const own = decoder.head.weight.dtype;
  const dtype = options.dtype ?? (lossByRounding(decoder, own, group) ? 'f32' : own);
  const { parts } = savedNames(decoder);
  allOrNone(group, 'save: type', () => torchDType(dtype));
  using draft = allOrNone(group, 'save: folder', () =>
    group?.rank ? undefined : new FolderDraft(folder, isModelFile),
  );
  using writer = allOrNone(group, 'save: start', () => {
    if (!draft) return undefined;
    draft.write('config.json', savedConfig(decoder, torchDType(dtype), writeTextFiles(decoder, draft, options)));
    if (decoder.multimodal) copyProcessorFiles(decoder.folder, draft);
    return startWeights(decoder, draft.path, dtype, maxFileBytes);
  });
  streamParameters([...parts.keys()], group, (parameter, start, values) => {
    for (const { name, inRange, size } of overlaps(parts.get(parameter) ?? [], start, values.size)) {
      const part = values.view(inRange, [size]);
      checkStorable('model', name, part, parameter.typeIn(dtype));
      writer?.append(name, part);
    }
  });
  allOrNone(group, 'save: finish', () => {
    writer?.finish();
    draft?.finish();
  });
}
