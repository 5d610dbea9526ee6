// What decides a run's result, so that a resume can tell whether it continues the same run.
import { createHash } from 'node:crypto';
import { join } from 'node:path';
import type { RunExamples } from '../../data/mixture.js';
import { isQuantized } from '../../models/adapters/adapter.js';
import { ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE } from '../../models/adapters/config.js';
import { ADAPTER_EXTRAS_FILE } from '../../models/adapters/extras.js';
import type { PretrainedDecoder } from '../../models/pretrained.js';
import { ModelWeights } from '../../models/weights/model-weights.js';
import { option, ShardlineError } from '../../native/index.js';
import { trainsOnSamples, withDefaults as withObjectiveDefaults } from '../../objectives/settings.js';
import { TRAIN_SCHEMA } from '../../options/commands.js';
import { DATA_OPTIONS } from '../../options/data-options.js';
import { type Declared, declarationsOf } from '../../options/declaration.js';
import { batchSizeOf, type EvalSettings, type TrainSettings } from '../../options/options.js';
import { SAMPLING_OPTIONS } from '../../options/sampling-options.js';
import { isKnownDType } from '../../safetensors/header.js';
import { Weights } from '../../safetensors/reader.js';
import { isFile, isRecord, readJsonObject } from '../../support/files.js';
import { zeros } from '../../tensor/ops/general.js';
import { bytesOf, isFloat, sizeOf } from '../../tensor/tensor.js';
import { type Identity, isOfFirstRelease } from '../checkpoints/checkpoint-state.js';
import { optimizerFlags, peakLearningRate } from '../optimization.js';
import { DEFAULT_DATA_FLAGS, dataDifference, dataIdentity } from './data-identity.js';

const SAMPLED_ELEMENTS = 256;

/** A sample is enough: a checkpoint replaces trained weights, and has a checksum of every frozen one. */
function sampleHash(weights: Weights | ModelWeights): string {
  const hash = createHash('sha256');
  for (const [name, { shape, dtype }] of [...weights.tensors].sort(([a], [b]) => (a < b ? -1 : 1))) {
    if (!isKnownDType(dtype) || !isFloat(dtype)) continue;
    using sample = zeros([Math.min(SAMPLED_ELEMENTS, sizeOf(shape))], { device: 'cpu' });
    weights.readInto(name, Math.floor((sizeOf(shape) - sample.size) / 2), sample);
    hash.update(`${name} ${shape}`).update(bytesOf(sample.read()));
  }
  return hash.digest('hex');
}

/** The order of the fields, and the version of what wrote them, make no difference. */
function configHash(config: Readonly<Record<string, unknown>>): string {
  const fields = Object.entries(config).filter(([name]) => !['transformers_version', 'peft_version'].includes(name));
  return createHash('sha256')
    .update(JSON.stringify(fields.sort(([a], [b]) => (a < b ? -1 : 1))))
    .digest('hex');
}

export function modelIdentity(decoder: PretrainedDecoder, name: string, hasWeights: boolean): Identity['model'] {
  using weights = hasWeights ? new ModelWeights(decoder) : undefined;
  return { name, config: configHash(decoder.rawConfig), weights: weights ? sampleHash(weights) : null };
}

export function adapterIdentity(folder: string | undefined): Identity['adapter'] {
  if (folder === undefined) return null;
  using weights = Weights.openFile(join(folder, ADAPTER_WEIGHTS_FILE));
  const configs = [ADAPTER_CONFIG_FILE, ADAPTER_EXTRAS_FILE].map((name) => join(folder, name)).filter(isFile);
  return [...configs.map((path) => configHash(readJsonObject(path))), sampleHash(weights)].join(' ');
}

/** Undefined for an option that only a later release has. */
const declared = (name: string): Declared | undefined => new Map(declarationsOf(TRAIN_SCHEMA.shape)).get(name);

/** The options that decide the result. A checkpoint keeps those of the data apart, beside the data's fingerprint. */
const decidingOptions = (): [string, Declared][] =>
  declarationsOf(TRAIN_SCHEMA.shape).filter(
    ([name, { role }]) => (role === 'fixed' || role === 'result') && !(name in DATA_OPTIONS),
  );

/** Defaults that depend on other things are filled in, so that giving one is no change. */
function resultFlags(settings: TrainSettings, decoder: PretrainedDecoder): Identity['flags'] {
  const quantize = isQuantized(decoder) ? 'nf4' : undefined;
  const { loraRank, loraAlpha, warmupSteps, warmupRatio, routerAuxLoss } = settings;
  const filled: Record<string, unknown> = {
    ...{ ...withObjectiveDefaults(settings), quantize, ...optimizerFlags(settings) },
    lr: peakLearningRate(settings),
    loraTargets: settings.loraTargets?.toSorted(),
    trainModules: settings.trainModules?.toSorted(),
    batchSize: batchSizeOf(settings),
    loraAlpha: loraAlpha ?? (loraRank && 2 * loraRank),
    warmupSteps: warmupSteps ?? (warmupRatio === undefined ? 0 : undefined),
    routerAuxLoss: routerAuxLoss ?? decoder.config.routerAuxLoss,
  };
  const decides = (name: string, { onlyWith: [choice, takers] = ['', []] }: Declared): boolean =>
    (choice !== 'objective' || takers.includes(settings.objective ?? 'sft')) &&
    (!(name in SAMPLING_OPTIONS) || trainsOnSamples(settings));
  return Object.fromEntries(
    decidingOptions().map(([name, declared]) => [name, decides(name, declared) ? (filled[name] ?? null) : null]),
  );
}

export function inputsIdentity(
  settings: EvalSettings & { fromScratch?: boolean },
  decoder: PretrainedDecoder,
  examples: RunExamples,
): Omit<Identity, 'flags'> {
  return {
    data: dataIdentity(examples, settings),
    model: modelIdentity(decoder, settings.model, !settings.fromScratch),
    adapter: adapterIdentity(settings.adapter),
  };
}

export function identityOf(settings: TrainSettings, decoder: PretrainedDecoder, examples: RunExamples): Identity {
  return { flags: resultFlags(settings, decoder), ...inputsIdentity(settings, decoder, examples) };
}

/** A run from before an option existed had its default, which may depend on other options. */
function withDefaults(stored: Identity, settings: TrainSettings, decoder: PretrainedDecoder): Identity {
  const absent = decidingOptions().filter(([name]) => !Object.hasOwn(stored.flags, name));
  const defaults = Object.fromEntries(absent.map(([name, { type }]) => [name, type.parse(undefined)]));
  const flags = resultFlags({ ...settings, ...defaults }, decoder);
  const data = { ...stored.data, flags: { ...DEFAULT_DATA_FLAGS, ...stored.data.flags } };
  return { ...stored, data, flags: { ...flags, precision: 'f32', quantize: null, ...stored.flags } };
}

export function shown(value: unknown): string {
  if (value === null || value === undefined) return 'not set';
  if (typeof value === 'boolean') return value ? 'on' : 'off';
  if (Array.isArray(value)) return value.map(shown).join(',');
  return typeof value === 'object' ? JSON.stringify(value) : String(value);
}

const changedFlags = (before: Identity['flags'], now: Identity['flags']): string[] =>
  Object.keys(before).filter((name) => shown(before[name]) !== shown(now[name]));

/** The options whose files differ. */
export const changedHashes = (before: Identity['flags'] = {}, now: Identity['flags'] = {}): string[] =>
  Object.keys({ ...before, ...now }).filter((name) => before[name] !== now[name]);

function describeChange(name: string, before: Identity['flags'], now: Identity['flags']): string {
  const isNegated = declared(name)?.type.safeParse(undefined).data === true;
  const [was, is] = [before[name], now[name]].map((value) => shown(isNegated ? !value : value));
  return `${option(name, !isNegated)} was ${was}, and is ${is}`;
}

export function modelDifference(before: Identity['model'], now: Identity['model']): string | undefined {
  const part = (['config', 'weights'] as const).find((name) => before[name] !== now[name]);
  return part && `the base model ${now.name} differs in its ${part} from ${before.name} as the run found it`;
}

/** The first release took YaRN's `truncate: null` for true. */
function rotaryDifference(before: Identity, { rawConfig }: PretrainedDecoder): string | undefined {
  const rotary = rawConfig.rope_scaling ?? rawConfig.rope_parameters;
  const isNull = isRecord(rotary) && (rotary.rope_type ?? rotary.type) === 'yarn' && rotary.truncate === null;
  if (!isNull || !isOfFirstRelease(before.data)) return undefined;
  return `YaRN's "truncate": null in config.json now means false, as in transformers, and the run took it for true`;
}

/** Every way in which a resume would not continue the same run. It throws if no resume could bridge one. */
export function differences(
  stored: Identity,
  now: Identity,
  settings: TrainSettings,
  decoder: PretrainedDecoder,
): string[] {
  const before = withDefaults(stored, settings, decoder);
  const flags = changedFlags(before.flags, now.flags);
  const switchesMomentum = !before.flags.momentum !== !now.flags.momentum;
  const [were, are] = [
    { ...before.data.flags, ...before.flags },
    { ...now.data.flags, ...now.flags },
  ];
  const isFixed = (name: string): boolean =>
    declared(name)?.role === 'fixed' || (name === 'momentum' && switchesMomentum);
  const fixed = changedFlags(were, are).find(isFixed);
  if (fixed) {
    const fix = 'give it as before, or export the checkpoint and start a new run from that';
    const change = describeChange(fixed, were, are);
    throw new ShardlineError('input', `cannot resume: ${change}. It cannot change within a run; ${fix}`);
  }
  const dataFlags = changedFlags(before.data.flags, now.data.flags);
  return [
    modelDifference(before.model, now.model),
    rotaryDifference(before, decoder),
    before.adapter === now.adapter ? undefined : `the ${option('adapter')} is not the one that the run started from`,
    dataDifference(
      before.data,
      now.data,
      dataFlags.map((name) => describeChange(name, before.data.flags, now.data.flags)),
      decoder.tokenizerSource,
    ),
    ...flags.map((name) => describeChange(name, before.flags, now.flags)),
  ].filter((difference) => difference !== undefined);
}
