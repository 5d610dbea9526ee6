// Writes what a run has made: its adapter if it has one, and otherwise its model.
import { resolve } from 'node:path';
import { allOrNone } from '../distributed/job/all-or-none.js';
import type { Group } from '../distributed/job/group.js';
import { isAdapterFile, saveAdapter } from '../models/adapters/save.js';
import type { PretrainedDecoder } from '../models/pretrained.js';
import { isModelFile, saveDecoder } from '../models/save.js';
import { type SaveTextOptions, usableTokenizer } from '../models/text-files.js';
import { lossByRounding } from '../models/weights/rounding.js';
import { option } from '../native/index.js';
import { type AdapterSettings, usesAdapter } from '../options/model-options.js';
import type { Reporter } from '../reporters/events.js';
import { isFolder } from '../support/files.js';
import { checkReplaceable } from '../support/folder-draft.js';
import type { DType } from '../tensor/index.js';
import { type ChatSettings, endTokens, savedTemplateOf } from './chat-settings.js';

export interface ResultSettings extends AdapterSettings, Omit<ChatSettings, keyof AdapterSettings> {
  readonly model: string;
  readonly revision?: string;
  /** The type of a model, unless another is asked for or this one would lose too much. */
  readonly precision: DType;
  readonly exportDtype?: DType;
}

/** The name of the folder in which a run leaves its result. */
export const resultName = (settings: AdapterSettings): 'adapter' | 'model' =>
  usesAdapter(settings) ? 'adapter' : 'model';

export const isResultFile = (settings: AdapterSettings, name: string): boolean =>
  usesAdapter(settings) ? isAdapterFile(name) : isModelFile(name);

/** Refuses, before any training, a folder that the result could not replace. */
export function checkResultFolder(settings: AdapterSettings, folder: string): void {
  checkReplaceable(folder, (name) => isResultFile(settings, name));
}

/** A Hub id as it is, or a folder's path that holds from any working directory. */
export const portableName = (model: string): string => (isFolder(model) ? resolve(model) : model);

/** The type in which a result will run. An adapter's own type has no say in that. */
export const computingType = (settings: ResultSettings): DType =>
  (usesAdapter(settings) ? undefined : settings.exportDtype) ?? settings.precision;

export function textOptionsOf(decoder: PretrainedDecoder, settings: ResultSettings): SaveTextOptions {
  const chatTemplateSource = savedTemplateOf(settings, decoder.folder);
  const tokenizer = usableTokenizer(decoder);
  return { chatTemplateSource, stopTokens: tokenizer ? endTokens(tokenizer, chatTemplateSource) : [] };
}

interface SaveContext {
  readonly group?: Group;
  readonly report?: Reporter;
}

export function defaultType(decoder: PretrainedDecoder, usual: DType, { group, report }: SaveContext): DType {
  const cause = lossByRounding(decoder, usual, group);
  if (cause)
    report?.({ type: 'note', message: `writing f32, since ${cause}; ${option('exportDtype')} overrides that` });
  return cause ? 'f32' : usual;
}

/** Every rank of `group` calls this. Returns which of the two it wrote. */
export function saveResult(
  decoder: PretrainedDecoder,
  settings: ResultSettings,
  folder: string,
  context: SaveContext = {},
): 'adapter' | 'model' {
  const { model, revision, precision, exportDtype } = settings;
  const { group } = context;
  // No plan counts what an export takes, so it gets the room that it would have had.
  for (const parameter of decoder.parameters()) parameter.kept = undefined;
  const texts = allOrNone(group, 'save: template', () => (group?.rank ? {} : textOptionsOf(decoder, settings)));
  if (usesAdapter(settings)) {
    saveAdapter(decoder, folder, { ...texts, group, dtype: exportDtype, baseModel: portableName(model), revision });
    return 'adapter';
  }
  saveDecoder(decoder, folder, { ...texts, group, dtype: exportDtype ?? defaultType(decoder, precision, context) });
  return 'model';
}
