// Writes what a run has made: its adapter if it has one, and otherwise its model.
import { resolve } from 'node:path';
import { allOrNone } from '../distributed/all-or-none.js';
import type { Group } from '../distributed/group.js';
import { mergeAdapter } from '../models/adapter.js';
import { isAdapterFile, saveAdapter } from '../models/adapter-save.js';
import type { PretrainedDecoder } from '../models/pretrained.js';
import { isModelFile, saveDecoder } from '../models/save.js';
import type { SaveTextOptions } from '../models/text-files.js';
import { ShardlineError } from '../native/index.js';
import { isFolder } from '../records/files.js';
import { checkReplaceable } from '../records/folder-draft.js';
import type { DType } from '../tensor/index.js';
import { type AdapterSettings, usesAdapter } from './adapters.js';
import { endTokens, templateSourceOf } from './chat-settings.js';

export interface ResultSettings extends AdapterSettings {
  readonly chatTemplate?: string;
  readonly model: string;
  readonly revision?: string;
  readonly precision: DType;
  readonly exportDtype?: DType;
  /** The text that the run read from --chat-template, where a checkpoint has kept it. */
  readonly templateSource?: string;
}

/** The name of the folder in which a run leaves its result. */
export const resultName = (settings: AdapterSettings): 'adapter' | 'model' =>
  usesAdapter(settings) ? 'adapter' : 'model';

/** Refuses, before any training, a folder that the result could not replace. */
export function checkResultFolder(settings: AdapterSettings, folder: string, extraFile?: string): void {
  const isResultFile = usesAdapter(settings) ? isAdapterFile : isModelFile;
  checkReplaceable(folder, (name) => name === extraFile || isResultFile(name));
}

/** A Hub id as it is, or a folder's path that holds from any working directory. */
export const portableName = (model: string): string => (isFolder(model) ? resolve(model) : model);

/** A result in another type than the run's comes from the f32 masters, so that it is rounded only once. */
export const exportsMasters = ({ precision, exportDtype = precision }: ResultSettings): boolean =>
  exportDtype !== precision;

function textOptionsOf(decoder: PretrainedDecoder, settings: ResultSettings): SaveTextOptions {
  const chatTemplateSource = settings.templateSource ?? templateSourceOf(settings, decoder.folder);
  try {
    return { chatTemplateSource, stopTokens: endTokens(decoder.tokenizer(), chatTemplateSource) };
  } catch (error) {
    // A run on input_ids needs no tokenizer.
    if (error instanceof ShardlineError) return { chatTemplateSource, stopTokens: [] };
    throw error;
  }
}

/**
 * `merge` first turns the decoder itself into a plain model. Every rank of `group` calls this. Returns which of the two
 * it wrote.
 */
export function saveResult(
  decoder: PretrainedDecoder,
  settings: ResultSettings,
  folder: string,
  { group, merge = false }: { group?: Group; merge?: boolean } = {},
): 'adapter' | 'model' {
  const { model, revision, precision, exportDtype } = settings;
  const texts = allOrNone(group, 'save: template', () => (group?.rank ? {} : textOptionsOf(decoder, settings)));
  if (usesAdapter(settings) && !merge) {
    saveAdapter(decoder, folder, { ...texts, group, dtype: exportDtype, baseModel: portableName(model), revision });
    return 'adapter';
  }
  if (usesAdapter(settings)) mergeAdapter(decoder, { group });
  saveDecoder(decoder, folder, { ...texts, group, dtype: exportDtype ?? precision });
  return 'model';
}
