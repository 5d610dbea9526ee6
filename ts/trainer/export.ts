// Turns a checkpoint into a Hugging Face model or a PEFT adapter.
import { existsSync, readdirSync, realpathSync } from 'node:fs';
import { join } from 'node:path';
import { z } from 'zod';
import { baseOfAdapter, isAdapterFolder } from '../models/adapter-save.js';
import { type LoadDecoderOptions, loadDecoder, torchDType } from '../models/load.js';
import type { PretrainedDecoder } from '../models/pretrained.js';
import { assignPaths } from '../nn/module.js';
import { buffersOf } from '../records/buffers.js';
import { checkFrozenBase, pairParameters } from '../records/compare.js';
import { isFile, isFolder, withIoErrors } from '../records/files.js';
import { StoredRecord } from '../records/stored-record.js';
import { ADAPTER_OPTIONS, applyAdapterSettings, usesAdapter } from './adapters.js';
import { CHECKPOINTS_FOLDER, CheckpointFolder, findCheckpoint } from './checkpoint-folder.js';
import { type CheckpointState, checkpointState } from './checkpoint-state.js';
import type { Reporter } from './events.js';
import { adapterIdentity, modelDifference, modelIdentity } from './identity.js';
import type { ExportOptions } from './job-options.js';
import { described, text, toggle } from './option-types.js';
import { EXPORT_DTYPE, TRAIN_SCHEMA, type TrainSettings } from './options.js';
import { badOption, parseOptions } from './parse-options.js';
import { exportsMasters, saveResult } from './save-result.js';

export const EXPORT_SCHEMA = z.strictObject({
  out: described(text, 'DIR', 'the folder to write'),
  merge: described(toggle.default(false), undefined, 'write a whole model, with the adapter added into its weights'),
  exportDtype: EXPORT_DTYPE,
  model: described(text.optional(), 'M', "the run's base model, if it has moved"),
  adapter: described(text.optional(), 'DIR', 'the adapter that the run started from, if it has moved'),
  chatTemplate: described(text.optional(), 'FILE', "a Jinja template to save in place of the run's"),
  quantize: described(
    ADAPTER_OPTIONS.quantize,
    'nf4',
    "merge an adapter's folder into the 4-bit values that it was trained on",
  ),
});

type ExportSettings = z.output<typeof EXPORT_SCHEMA>;

function checkNew(out: string): void {
  const isEmpty = isFolder(out) && withIoErrors(`list ${out}`, () => readdirSync(out)).length === 0;
  // An empty folder is replaced, which would strand a shell that is in it.
  if (!existsSync(out) || (isEmpty && realpathSync(out) !== process.cwd())) return;
  throw badOption(`--out ${out} exists already; give a new folder`);
}

function loadBase(model: string, options: LoadDecoderOptions, report: Reporter): Promise<PretrainedDecoder> {
  const onProgress: LoadDecoderOptions['onProgress'] = (progress) => report({ type: 'download', ...progress });
  return loadDecoder(model, { ...options, onProgress }).catch((error: Error) => {
    error.message += '. The export needs the model that the run started from; if it has moved, give --model';
    throw error;
  });
}

/** A checkpoint holds no config, tokenizer or frozen weights, so these come from the run's base model. */
async function openBase(settings: TrainSettings, state: CheckpointState, report: Reporter): Promise<PretrainedDecoder> {
  const { model, revision, fromScratch, precision } = settings;
  const isWhereItWas = model === state.options.model && isFolder(state.modelFolder);
  const options = { fromScratch, dtype: precision, revision: isWhereItWas ? undefined : revision };
  const decoder = await loadBase(isWhereItWas ? state.modelFolder : model, options, report);
  const difference = modelDifference(state.identity.model, modelIdentity(decoder, model, !fromScratch));
  if (difference) throw badOption(`${difference}; give the run's model with --model`);
  applyAdapterSettings(decoder, settings);
  if (adapterIdentity(settings.adapter) !== state.identity.adapter) {
    throw badOption(`${settings.adapter} is not the adapter that the run started from; give that one with --adapter`);
  }
  return decoder;
}

/** The settings of the run that wrote a checkpoint, with the export's own flags in their place. */
function settingsOf(state: CheckpointState, { out: _, merge: __, quantize, ...changes }: ExportSettings) {
  const { templateSource: kept, ...options } = state.options;
  const given = Object.entries(changes).filter(([, value]) => value !== undefined);
  const stored = parseOptions(TRAIN_SCHEMA, { ...options, ...Object.fromEntries(given) });
  if (quantize && !stored.quantize) throw badOption('the run was trained without --quantize; leave it out');
  const templateSource = changes.chatTemplate === undefined && typeof kept === 'string' ? kept : undefined;
  if (templateSource === undefined && stored.chatTemplate !== undefined && !isFile(stored.chatTemplate)) {
    throw badOption(`the chat template ${stored.chatTemplate} is not there; give its place with --chat-template`);
  }
  return { ...stored, templateSource, device: 'cpu', transport: 'shm', precision: stored.precision ?? 'f32' } as const;
}

async function exportRecord(path: string, given: ExportSettings, report: Reporter): Promise<void> {
  const { out, merge } = given;
  using record = new StoredRecord(path);
  const state = checkpointState(path, record.state);
  const settings = settingsOf(state, given);
  if (merge && !usesAdapter(settings)) throw badOption(`--merge is for adapters, and ${path} has none; leave it out`);
  using decoder = await openBase(settings, state, report);

  assignPaths(decoder);
  const pairs = pairParameters(decoder, record.manifest, false);
  for (const [parameter, stored] of pairs.filter(([, { fingerprint }]) => fingerprint === undefined)) {
    const { weight, master } = buffersOf(stored);
    const buffer = (exportsMasters(settings) && master) || weight;
    parameter.reset({ dtype: buffer.dtype, initializer: (range) => record.readRange(buffer, range) });
  }
  // Otherwise no parameter is placed, and the weights stream from the checkpoint's files to the model's.
  if (merge) {
    decoder.initialize({ seed: settings.seed, device: settings.device });
    checkFrozenBase(pairs, undefined);
  }
  const kind = saveResult(decoder, settings, out, { merge });
  report({ type: 'note', message: `saved the ${kind} of ${path} to ${out}` });
}

/** Needs no checkpoint. The model keeps its base's type unless --export-dtype says otherwise. */
async function mergeFolder(adapter: string, given: ExportSettings, report: Reporter): Promise<void> {
  const { out, merge, quantize, chatTemplate } = given;
  if (!merge) throw badOption(`${adapter} is an exported adapter already; add --merge to make a whole model of it`);
  const { model, revision } = given.model === undefined ? baseOfAdapter(adapter) : { model: given.model };
  using probe = await loadBase(model, { revision }, report);
  const { dtype, torch_dtype } = probe.rawConfig;
  const own = (['bf16', 'f16'] as const).find((one) => torchDType(one) === (dtype ?? torch_dtype)) ?? 'f32';
  const { exportDtype = own } = given;
  // A change of type goes through f32, so that the sum is rounded only once.
  const precision = exportDtype === own ? own : 'f32';
  using decoder = await loadDecoder(probe.folder, { dtype: precision });
  const settings = { model, adapter, quantize, chatTemplate, precision, exportDtype } as const;
  applyAdapterSettings(decoder, settings);
  saveResult(decoder.initialize({ device: 'cpu' }), settings, out, { merge });
  report({ type: 'note', message: `saved the model with the adapter ${adapter} to ${out}` });
}

/** Does what `shardline export` does. `checkpoint` may also be a run's folder, or an adapter's to merge. */
export async function exportCheckpoint(
  checkpoint: string,
  options: ExportOptions,
  { onEvent: report = () => {} }: { onEvent?: Reporter } = {},
): Promise<void> {
  const given = parseOptions(EXPORT_SCHEMA, options);
  checkNew(given.out);
  const hasCheckpoints = new CheckpointFolder(join(checkpoint, CHECKPOINTS_FOLDER)).list().length > 0;
  const adapter = hasCheckpoints ? undefined : [checkpoint, join(checkpoint, 'adapter')].find(isAdapterFolder);
  await (adapter ? mergeFolder(adapter, given, report) : exportRecord(findCheckpoint(checkpoint), given, report));
}
