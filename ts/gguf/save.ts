// Writes a model or an adapter for llama.cpp, with a Modelfile for Ollama.
import { join } from 'node:path';
import { hasAdapter, isQuantized } from '../models/adapters/adapter.js';
import type { PretrainedDecoder } from '../models/pretrained.js';
import type { SaveTextOptions } from '../models/text-files.js';
import { option } from '../native/index.js';
import { assignPaths } from '../nn/module.js';
import { FolderDraft } from '../support/folder-draft.js';
import { unpackTemplates } from '../text/pretrained/template-set.js';
import { TEMPLATE_FILE } from '../text/tokenizer-files.js';
import { architectureOf, modelSettings } from './families/index.js';
import { float, type GgufFile, writeGguf } from './file.js';
import type { NumberType } from './number-types.js';
import { adapterTensors, modelTensors } from './tensors.js';
import { textsOf } from './text/index.js';
import { modelfileOf } from './text/modelfile.js';

const FILES = { model: 'model.gguf', adapter: 'adapter.gguf' };

export interface GgufFolder {
  readonly weights: GgufFile;
  /** The other files, by name. */
  readonly texts: Readonly<Record<string, string>>;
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
  const Modelfile = modelfileOf({ model: FILES.model, adapter: adapter && FILES.adapter, form, stops });
  if (!adapter) {
    const all = { ...general, ...modelSettings(decoder, architecture, warn), ...metadata };
    const tensors = modelTensors(decoder, architecture);
    return { weights: { kind: 'model', metadata: all, tensors }, texts: { Modelfile } };
  }

  if (isQuantized(decoder))
    warn(`the adapter was trained on NF4 values, which a GGUF base does not have; ${option('merge')} keeps them`);
  const { chatTemplateSource: source } = options;
  const template = source === undefined ? undefined : unpackTemplates(source).default;
  if (template !== undefined) {
    const fix = `export the base with ${option('chatTemplate')} and this folder's ${TEMPLATE_FILE}, or it may never stop`;
    warn(`llama.cpp takes the template and the end tokens from the base, and this adapter has its own; ${fix}`);
  }
  const lora = { ...general, 'adapter.type': 'lora', 'adapter.lora.alpha': float(adapter.alpha) };
  return {
    weights: { kind: 'adapter', metadata: lora, tensors: adapter.tensors },
    texts: { Modelfile, ...(template !== undefined && { [TEMPLATE_FILE]: template }) },
  };
}

/** The new folder appears whole or not at all. */
export function saveGguf({ weights, texts }: GgufFolder, folder: string, type: NumberType): void {
  using draft = new FolderDraft(folder, () => false);
  for (const [name, text] of Object.entries(texts)) draft.write(name, text);
  writeGguf(join(draft.path, FILES[weights.kind]), weights, type);
  draft.finish();
}
