// Writes a model or an adapter for llama.cpp, with a Modelfile for Ollama.
import { join } from 'node:path';
import { hasAdapter, isQuantized } from '../models/adapters/adapter.js';
import type { PretrainedDecoder } from '../models/pretrained.js';
import type { SaveTextOptions } from '../models/text-files.js';
import { option } from '../native/index.js';
import { assignPaths } from '../nn/module.js';
import { FolderDraft } from '../support/folder-draft.js';
import { architectureOf, modelSettings } from './families/index.js';
import { float, type GgufFile, writeGguf } from './file.js';
import type { NumberType } from './number-types.js';
import { adapterTensors, modelTensors, needsMerging } from './tensors.js';
import { chatsLikeBase, textsOf } from './text/index.js';
import { modelfileOf } from './text/modelfile.js';

const FILES = { model: 'model.gguf', adapter: 'adapter.gguf' };

export interface GgufFolder {
  readonly weights: GgufFile;
  readonly modelfile: string;
}

/** What to write for a decoder without values: its adapter if it has one. All refusals but those of values come here. */
export function describeGguf(
  decoder: PretrainedDecoder,
  options: SaveTextOptions,
  warn: (message: string) => void,
): GgufFolder {
  assignPaths(decoder);
  const architecture = architectureOf(decoder);
  const general = { 'general.architecture': architecture.name };
  const adapter = hasAdapter(decoder) ? adapterTensors(decoder, architecture) : undefined;
  const { metadata, form, stops } = textsOf(decoder, architecture.name, options, warn);
  const modelfile = modelfileOf({ model: FILES.model, adapter: adapter && FILES.adapter, form, stops });
  if (!adapter) {
    const all = { ...general, ...modelSettings(decoder, architecture, warn), ...metadata };
    const tensors = modelTensors(decoder, architecture);
    return { weights: { kind: 'model', metadata: all, tensors }, modelfile };
  }

  if (!chatsLikeBase(decoder, options))
    throw needsMerging(
      'llama.cpp takes the chat template and the end tokens from the base, and this adapter has its own',
    );
  if (isQuantized(decoder))
    warn(`the adapter was trained on NF4 values, which a GGUF base does not have; ${option('merge')} keeps them`);
  const lora = { ...general, 'adapter.type': 'lora', 'adapter.lora.alpha': float(adapter.alpha) };
  return { weights: { kind: 'adapter', metadata: lora, tensors: adapter.tensors }, modelfile };
}

/** The new folder appears whole or not at all. */
export function saveGguf({ weights, modelfile }: GgufFolder, folder: string, type: NumberType): void {
  using draft = new FolderDraft(folder, () => false);
  draft.write('Modelfile', modelfile);
  writeGguf(join(draft.path, FILES[weights.kind]), weights, type);
  draft.finish();
}
