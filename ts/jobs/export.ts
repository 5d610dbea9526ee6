// Turns a checkpoint into a Hugging Face model or a PEFT adapter, and any of the three into a GGUF file.
import { existsSync, readdirSync, realpathSync } from 'node:fs';
import { join } from 'node:path';
import { z } from 'zod';
import type { NumberType } from '../gguf/number-types.js';
import { describeGguf, saveGguf } from '../gguf/save.js';
import { isQuantized } from '../models/adapters/adapter.js';
import { mergeLazily } from '../models/adapters/lazy-merge.js';
import { isAdapterFolder } from '../models/adapters/save.js';
import { type LoadDecoderOptions, loadDecoder } from '../models/load.js';
import type { PretrainedDecoder } from '../models/pretrained.js';
import { notSaved } from '../models/weights/magnitude.js';
import { ModelWeights } from '../models/weights/model-weights.js';
import { probeLayerByLayer } from '../models/weights/probe.js';
import { messageOf, option, reword, ShardlineError } from '../native/index.js';
import { assignPaths } from '../nn/module.js';
import { EXPORT_SCHEMA, TRAIN_SCHEMA } from '../options/commands.js';
import { usesAdapter } from '../options/model-options.js';
import type { TrainSettings } from '../options/options.js';
import { badOption, parseOptions } from '../options/parse-options.js';
import type { ExportOptions } from '../options/published.js';
import { checkFrozenBase, pairParameters } from '../records/compare.js';
import { buffersOf } from '../records/format/buffers.js';
import { StoredRecord } from '../records/format/stored-record.js';
import { fetching, type Reporter } from '../reporters/events.js';
import { checkExportedTemplate, savedTemplateOf, withTemplate } from '../run/chat-settings.js';
import { CHECKPOINTS_FOLDER, CheckpointFolder, findCheckpoint } from '../run/checkpoints/checkpoint-folder.js';
import { type CheckpointState, checkpointState } from '../run/checkpoints/checkpoint-state.js';
import { adapterIdentity, modelDifference, modelIdentity } from '../run/resume/identity.js';
import {
  computingType,
  defaultType,
  type ResultSettings,
  resultName,
  saveResult,
  textOptionsOf,
} from '../run/trained-model.js';
import { isFile, isFolder, withIoErrors } from '../support/files.js';
import type { DType } from '../tensor/index.js';
import { isFloat } from '../tensor/tensor.js';
import { withBase } from './setup/adapter-as-model.js';
import { applyAdapterSettings } from './setup/adapters.js';
import { applyRows, storedRows } from './setup/data/token-rows.js';
import { importModules } from './setup/imports.js';

type ExportSettings = z.output<typeof EXPORT_SCHEMA>;

/** The ids at which a run's model stops, of which a teacher may have added some. */
const END_TOKENS = z.array(z.int()).catch([]);

/** q8_0 is made from the unrounded values. */
const floatTypeOf = ({ exportDtype }: ExportSettings) => (exportDtype === 'q8_0' ? 'f32' : exportDtype);

function checkNew(out: string): void {
  const isEmpty = isFolder(out) && withIoErrors(`list ${out}`, () => readdirSync(out)).length === 0;
  // An empty folder is replaced, which would strand a shell that is in it.
  if (!existsSync(out) || (isEmpty && realpathSync(out) !== process.cwd())) return;
  throw badOption(`${option('out')} ${out} exists already; give a new folder`);
}

function loadBase(model: string, options: LoadDecoderOptions, report: Reporter): Promise<PretrainedDecoder> {
  return loadDecoder(model, { ...options, ...fetching(report) }).catch((error: Error) => {
    if (error instanceof ShardlineError && error.code === 'unsupported') throw error;
    const fix = `The export needs the model that the run started from; if it has moved, give ${option('model')}`;
    throw reword(error, `${messageOf(error)}. ${fix}`);
  });
}

/** A checkpoint holds no config, tokenizer or frozen weights, so these come from the run's base model. */
async function openBase(
  settings: TrainSettings,
  state: CheckpointState,
  { manifest }: StoredRecord,
  report: Reporter,
): Promise<PretrainedDecoder> {
  const { model, revision, fromScratch, precision } = settings;
  const isWhereItWas = model === state.options.model && isFolder(state.modelFolder);
  const options = { fromScratch, dtype: precision, revision: isWhereItWas ? undefined : revision };
  const decoder = await loadBase(isWhereItWas ? state.modelFolder : model, options, report);
  const difference = modelDifference(state.identity.model, modelIdentity(decoder, model, !fromScratch));
  if (difference) throw badOption(`${difference}; give the run's model with ${option('model')}`);
  const scores = manifest.parameters.some(({ path, shape }) => path === 'head.weight' && shape[0] === 1);
  applyAdapterSettings(decoder, settings, scores ? 'score' : undefined);
  decoder.stopAlsoAt(END_TOKENS.parse(state.options.endTokens));
  if (adapterIdentity(settings.adapter) !== state.identity.adapter) {
    throw badOption(
      `${settings.adapter} is not the adapter that the run started from; give that one with ${option('adapter')}`,
    );
  }
  applyRows(decoder, storedRows(state.options));
  return decoder;
}

/** The settings of the run that wrote a checkpoint, with the export's own flags in their place. */
function settingsOf(state: CheckpointState, own: ExportSettings) {
  const { out: _out, format: _format, merge, quantize, ...changes } = { ...own, exportDtype: floatTypeOf(own) };
  const { templateSource: kept, tokenRows: _rows, endTokens: _ends, ...options } = state.options;
  const given = Object.entries(changes).filter(([, value]) => value !== undefined);
  const stored = parseOptions(TRAIN_SCHEMA, { ...options, ...Object.fromEntries(given) });
  const had = state.identity.flags.quantize ? 'nf4' : 'none';
  if (quantize && quantize !== had) {
    throw badOption(
      `the run's quantization was ${had}; leave ${option('quantize')} out, or merge its adapter's folder`,
    );
  }
  const templateSource = changes.chatTemplate === undefined && typeof kept === 'string' ? kept : undefined;
  // The run's own --export-dtype was meant for its adapter.
  const exportDtype = merge ? changes.exportDtype : stored.exportDtype;
  const placement = { device: 'cpu', transport: 'shm', precision: stored.precision ?? 'f32' } as const;
  return { ...stored, ...placement, templateSource, quantize: had, exportDtype } as const;
}

/** The decoder has no values, so the weights stream from its files to the new ones. */
function checkAndSave(
  decoder: PretrainedDecoder,
  settings: ResultSettings,
  given: ExportSettings,
  report: Reporter,
): void {
  const probe = (dtype: DType): void => {
    const fault = probeLayerByLayer(decoder, dtype);
    if (fault) throw notSaved(resultName(settings), fault);
  };
  if (given.format === 'safetensors') {
    probe(computingType(settings));
    saveResult(decoder, settings, given.out, { report });
    return;
  }
  const files = describeGguf(decoder, textOptionsOf(decoder, settings), (message) =>
    report({ type: 'warning', message }),
  );
  // llama.cpp keeps the hidden state in f32, whatever the weights' type.
  probe('f32');
  const usual = () => (usesAdapter(settings) ? 'f32' : defaultType(decoder, settings.precision, { report }));
  saveGguf(files, given.out, (given.exportDtype ?? settings.exportDtype ?? usual()) as NumberType);
  if (usesAdapter(settings)) {
    const message = `the Modelfile expects the base beside it, as the model.gguf of an export of ${settings.model}`;
    report({ type: 'note', message });
  }
}

/** The values that NF4's codes stand for are f32, and a half type would round every one of them. */
function typeOfBase(decoder: PretrainedDecoder): DType {
  using weights = new ModelWeights(decoder);
  const [embedding] = [...decoder.names.parts.values()].flat().flatMap(({ name }) => weights.tensors.get(name) ?? []);
  return (!isQuantized(decoder) && (['bf16', 'f16'] as const).find((half) => half === embedding?.dtype)) || 'f32';
}

/** Both ways to merge end here, so that nothing but the adapter and the base decides the model. */
function saveMerged(
  decoder: PretrainedDecoder,
  settings: Omit<ResultSettings, 'precision'>,
  given: ExportSettings,
  report: Reporter,
): void {
  const { model, exportDtype } = settings;
  const templateSource = savedTemplateOf(settings, decoder.folder);
  const precision = typeOfBase(decoder);
  if (isQuantized(decoder) && !exportDtype) {
    report({
      type: 'note',
      message: `writing f32, which keeps the NF4 base's values; ${option('exportDtype')} overrides that`,
    });
  }
  using _ = mergeLazily(decoder);
  checkAndSave(decoder, { model, templateSource, precision, exportDtype }, given, report);
}

async function exportRecord(path: string, given: ExportSettings, report: Reporter): Promise<void> {
  const { out, merge } = given;
  using record = new StoredRecord(path);
  const state = checkpointState(path, record.state);
  const settings = settingsOf(state, given);
  if (merge && !usesAdapter(settings))
    throw badOption(`${option('merge')} is for adapters, and ${path} has none; leave it out`);
  using decoder = await openBase(settings, state, record, report);
  const templated = await withTemplate(settings, decoder.folder, { report });
  if (given.chatTemplate !== undefined) checkExportedTemplate(templated, decoder);

  assignPaths(decoder);
  for (const [parameter, stored] of pairParameters(decoder, record.manifest, false)) {
    if (stored.fingerprint === undefined) {
      const { weight, master } = buffersOf(stored);
      const buffer = master ?? weight;
      parameter.reset({ initializer: (range) => record.readRange(buffer, range) });
    } else if (merge) {
      parameter.place({ device: settings.device });
      checkFrozenBase([[parameter, stored]], undefined);
    }
    parameter.reset({ dtype: isFloat(parameter.dtype) ? 'f32' : parameter.dtype });
  }
  (merge ? saveMerged : checkAndSave)(decoder, templated, given, report);
  report({ type: 'note', message: `saved the ${merge ? 'model' : resultName(settings)} of ${path} to ${out}` });
}

/** Needs no checkpoint. */
async function exportAdapter(adapter: string, given: ExportSettings, report: Reporter): Promise<void> {
  const { out, format, merge, quantize, chatTemplate } = given;
  if (!merge && format === 'safetensors')
    throw badOption(`${adapter} is an exported adapter already; add ${option('merge')} to make a whole model of it`);
  const { model, revision } = withBase({ model: given.model ?? adapter, adapter, revision: undefined });
  using decoder = await loadBase(model, { revision }, report);
  const settings = { model, adapter, quantize, chatTemplate, exportDtype: floatTypeOf(given) };
  applyAdapterSettings(decoder, settings);
  const templated = await withTemplate(settings, decoder.folder, { report });
  if (chatTemplate !== undefined) checkExportedTemplate(templated, decoder);
  (merge ? saveMerged : checkAndSave)(decoder, { ...templated, precision: 'f32' }, given, report);
  report({ type: 'note', message: `saved ${merge ? 'the model with ' : ''}the adapter ${adapter} to ${out}` });
}

/** A model's folder or Hub id, to GGUF. */
async function convertModel(model: string, given: ExportSettings, report: Reporter): Promise<void> {
  const { out, chatTemplate } = given;
  const odd = (['merge', 'model', 'adapter', 'quantize'] as const).find((name) => given[name]);
  if (odd)
    throw badOption(
      `${option(odd)} is for runs and adapters, and ${model} is a model; leave it out, or export an adapter's folder`,
    );
  using decoder = await loadDecoder(model, fetching(report));
  const precision = typeOfBase(decoder);
  const settings = { model, chatTemplate, precision, exportDtype: floatTypeOf(given) ?? precision };
  const templated = await withTemplate(settings, decoder.folder, { report });
  if (chatTemplate !== undefined) checkExportedTemplate(templated, decoder);
  checkAndSave(decoder, templated, given, report);
  report({ type: 'note', message: `saved the model ${model} to ${out}` });
}

/** Does what `shardline export` does. `checkpoint` may also be a run's folder, an adapter's to merge, or for GGUF any model or adapter. */
export async function exportCheckpoint(
  checkpoint: string,
  options: ExportOptions,
  { onEvent: report = () => {} }: { onEvent?: Reporter } = {},
): Promise<void> {
  const given = parseOptions(EXPORT_SCHEMA, options);
  const isGguf = given.format === 'gguf';
  if (given.exportDtype === 'q8_0' && !isGguf)
    throw badOption(`${option('exportDtype')} q8_0 is a type of GGUF files; give ${option('format')} gguf too`);
  checkNew(given.out);
  await importModules(given);
  const hasCheckpoints = new CheckpointFolder(join(checkpoint, CHECKPOINTS_FOLDER)).list().length > 0;
  const find = (inner: string, fits: (folder: string) => boolean) =>
    hasCheckpoints ? undefined : [checkpoint, join(checkpoint, inner)].find(fits);
  const adapter = find('adapter', isAdapterFolder);
  const model = existsSync(checkpoint) ? find('model', (folder) => isFile(join(folder, 'config.json'))) : checkpoint;
  if (adapter) await exportAdapter(adapter, given, report);
  else if (isGguf && model) await convertModel(model, given, report);
  else await exportRecord(findCheckpoint(checkpoint), withBase(given), report);
}
