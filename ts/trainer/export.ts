// Turns a checkpoint into a Hugging Face model or a PEFT adapter.
import { existsSync, readdirSync, realpathSync } from 'node:fs';
import { z } from 'zod';
import { loadDecoder } from '../models/load.js';
import type { PretrainedDecoder } from '../models/pretrained.js';
import { assignPaths } from '../nn/module.js';
import { buffersOf } from '../records/buffers.js';
import { checkFrozenBase, pairParameters } from '../records/compare.js';
import { isFolder, withIoErrors } from '../records/files.js';
import { StoredRecord } from '../records/stored-record.js';
import { applyAdapterSettings, exportsMasters, saveResult, usesAdapter } from './adapters.js';
import { findCheckpoint } from './checkpoint-folder.js';
import { type CheckpointState, checkpointState } from './checkpoint-state.js';
import type { Reporter } from './events.js';
import { adapterIdentity, modelDifference, modelIdentity } from './identity.js';
import { described, text, toggle } from './option-types.js';
import { badOption, EXPORT_DTYPE, parseOptions, TRAIN_SCHEMA, type TrainSettings } from './options.js';

export const EXPORT_SCHEMA = z.strictObject({
  out: described(text, 'DIR', 'the folder to write'),
  merge: described(toggle.default(false), undefined, 'write a whole model, with the adapter added into its weights'),
  exportDtype: EXPORT_DTYPE,
  model: described(text.optional(), 'M', "the run's base model, if it has moved"),
  adapter: described(text.optional(), 'DIR', 'the adapter that the run started from, if it has moved'),
});

/** The flags of `shardline export`, in camel case. */
export type ExportOptions = z.input<typeof EXPORT_SCHEMA>;

function checkNew(out: string): void {
  const isEmpty = isFolder(out) && withIoErrors(`list ${out}`, () => readdirSync(out)).length === 0;
  // An empty folder is replaced, which would strand a shell that is in it.
  if (!existsSync(out) || (isEmpty && realpathSync(out) !== process.cwd())) return;
  throw badOption(`--out ${out} exists already; give a new folder`);
}

/** A checkpoint holds no config, tokenizer or frozen weights, so these come from the run's base model. */
async function openBase(settings: TrainSettings, state: CheckpointState, report: Reporter): Promise<PretrainedDecoder> {
  const { model, revision, fromScratch, precision } = settings;
  const isWhereItWas = model === state.options.model && isFolder(state.modelFolder);
  const decoder = await loadDecoder(isWhereItWas ? state.modelFolder : model, {
    ...{ fromScratch, dtype: precision, revision: isWhereItWas ? undefined : revision },
    onProgress: (progress) => report({ type: 'download', ...progress }),
  }).catch((error: Error) => {
    error.message += '. The export needs the model that the run started from; if it has moved, give --model';
    throw error;
  });
  const difference = modelDifference(state.identity.model, modelIdentity(decoder, model, !fromScratch));
  if (difference) throw badOption(`${difference}; give the run's model with --model`);
  applyAdapterSettings(decoder, settings);
  if (adapterIdentity(settings.adapter) !== state.identity.adapter) {
    throw badOption(`${settings.adapter} is not the adapter that the run started from; give that one with --adapter`);
  }
  return decoder;
}

/** Does what `shardline export` does. `checkpoint` may also be a run's folder, for its newest one. */
export async function exportCheckpoint(
  checkpoint: string,
  options: ExportOptions,
  { onEvent: report = () => {} }: { onEvent?: Reporter } = {},
): Promise<void> {
  const { out, merge, ...changes } = parseOptions(EXPORT_SCHEMA, options);
  checkNew(out);
  const path = findCheckpoint(checkpoint);
  using record = new StoredRecord(path);
  const state = checkpointState(path, record.state);
  const given = Object.entries(changes).filter(([, value]) => value !== undefined);
  const stored = parseOptions(TRAIN_SCHEMA, { ...state.options, ...Object.fromEntries(given) });
  const settings = { ...stored, device: 'cpu', transport: 'shm', precision: stored.precision ?? 'f32' } as const;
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
