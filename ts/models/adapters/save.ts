import { join } from 'node:path';
import { z } from 'zod';
import { allOrNone } from '../../distributed/job/all-or-none.js';
import type { Group } from '../../distributed/job/group.js';
import { checkOptions, native } from '../../native/index.js';
import type { TrainedRows } from '../../nn/adapters/trained-rows.js';
import { BufferParameter } from '../../nn/buffer.js';
import type { Parameter } from '../../nn/parameter.js';
import { WeightsWriter } from '../../safetensors/reader.js';
import { isFile, readJsonObject } from '../../support/files.js';
import { FolderDraft } from '../../support/folder-draft.js';
import { type DType, scope, type Tensor } from '../../tensor/index.js';
import { cast, clone, permute, zeros } from '../../tensor/ops/general.js';
import type { Shape } from '../../tensor/tensor.js';
import { parseConfig, text } from '../config-file.js';
import { torchDType } from '../load.js';
import type { PretrainedDecoder } from '../pretrained.js';
import { isRewardModel } from '../score-head.js';
import { isTextFile, type SaveTextOptions, writeTextFiles } from '../text-files.js';
import { checkStorable } from '../weights/magnitude.js';
import { streamParameters } from '../weights/stream-parameters.js';
import { ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, describeAdapter, TENSOR_PREFIX } from './config.js';
import { ADAPTER_EXTRAS_FILE, describeExtras } from './extras.js';
import { allTargetsOf, baseParameters, matrixNames, ownerOf, type Target, targetsOf, towerTensors } from './names.js';
import { tableEntries } from './tables.js';

/** Options of `saveAdapter`. */
export interface SaveAdapterOptions extends SaveTextOptions {
  /** All ranks that hold parts of the model. The first writes the files. */
  readonly group?: Group;
  /** 'f32' (the default), 'bf16' or 'f16'. */
  readonly dtype?: DType;
  /** The folder or Hub id from which PEFT's auto classes load the base model. Default: the decoder's folder. */
  readonly baseModel?: string;
  /** The base model's branch, tag or commit on the Hub. */
  readonly revision?: string;
}

export const isAdapterFile = (name: string): boolean =>
  [ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, ADAPTER_EXTRAS_FILE].includes(name) || isTextFile(name);

export const isAdapterFolder = (folder: string): boolean =>
  isFile(join(folder, ADAPTER_CONFIG_FILE)) && !isFile(join(folder, 'config.json'));

/** The model that a saved adapter names as its base. */
export function baseOfAdapter(folder: string): { model: string; revision: string | undefined } {
  const path = join(folder, ADAPTER_CONFIG_FILE);
  const schema = z.object({ base_model_name_or_path: text, revision: text.nullish() });
  const config = parseConfig(path, readJsonObject(path), schema);
  return { model: config.base_model_name_or_path, revision: config.revision ?? undefined };
}

export interface Entry {
  readonly parameter: Parameter;
  readonly name: string;
  readonly shape: Shape;
  /** PEFT's B is [outputs, rank, experts]. */
  readonly expertsLast?: boolean;
  /** Written in place of the parameter's own. */
  readonly rows?: TrainedRows;
}

function matrixEntries(targets: readonly Target[]): Entry[] {
  return [...matrixNames(targets.filter(({ layer }) => layer.lora))].flatMap(([{ layer }, [a, b]]) => {
    const {
      lora,
      inputs,
      outputs,
      stack: [experts = 1],
    } = layer;
    if (!lora) return [];
    return [
      { parameter: lora.a, name: a, shape: [experts * lora.rank, inputs] },
      { parameter: lora.b, name: b, shape: [outputs, lora.rank * experts], expertsLast: experts > 1 },
    ];
  });
}

/** All of a small parameter, on the first rank. */
function wholeOf(parameter: Parameter, group: Group | undefined): Tensor {
  const whole = zeros(parameter.shape, { device: parameter.placed ? parameter.shard.device : 'cpu' });
  streamParameters([parameter], group, (_, start, values) =>
    native.copyInto(whole.view(start, values.shape).handle, values.handle),
  );
  return whole;
}

function writeEntries(
  entries: readonly Entry[],
  dtype: DType,
  group: Group | undefined,
  writer: WeightsWriter | undefined,
): void {
  for (const { parameter, name, expertsLast, rows } of entries) {
    scope(() => {
      const like = parameter.placed ? parameter.shard : ({ dtype: parameter.dtype, device: 'cpu' } as const);
      const whole = writer && expertsLast ? zeros(parameter.shape, like) : undefined;
      const append = (values: Tensor): void => writer?.append(TENSOR_PREFIX + name, values);
      const inPlace = rows && wholeOf(rows, group);
      streamParameters([parameter], group, (_, start, own) => {
        const values = inPlace ? clone(cast(own, 'f32')) : own;
        if (inPlace) rows.writeInto(values, { start, length: values.size }, inPlace);
        checkStorable('adapter', name, values, parameter.typeIn(dtype));
        if (!whole) return append(values);
        native.copyInto(whole.view(start, values.shape).handle, values.handle);
        if (start + values.size === whole.size) append(permute(whole, [1, 2, 0]));
      });
    });
  }
}

/**
 * Writes a decoder's adapters, and the modules and rows that it trains in full, as a folder that PEFT loads, with the tokenizer.
 * Every rank of `group` calls this. The folder appears whole or not at all, in place of an earlier save, and a failure
 * throws on all ranks. It records the base's quantization, and refuses weights that are not finite in the saved type.
 */
export function saveAdapter(decoder: PretrainedDecoder, folder: string, options: SaveAdapterOptions = {}): void {
  allOrNone(options?.group, 'save adapter: options', () =>
    checkOptions('saveAdapter', options, [
      'group',
      'dtype',
      'baseModel',
      'revision',
      'chatTemplateSource',
      'stopTokens',
    ]),
  );
  const [targets, parameters] = [targetsOf(decoder), baseParameters(decoder)];
  const { group, dtype = 'f32', baseModel = decoder.folder, revision } = options;
  // PEFT wants all that a trained module holds, its buffers too.
  const owners = new Set([...parameters].flatMap(([name, { trainable }]) => (trainable ? ownerOf(name) : [])));
  const score = isRewardModel(decoder) && decoder.head.weight;
  const trained = [...parameters].filter(
    ([name, parameter]) =>
      parameter.trainable || parameter === score || (parameter instanceof BufferParameter && owners.has(ownerOf(name))),
  );
  const tables = tableEntries(decoder);
  const config = describeAdapter(allTargetsOf(decoder), {
    name: baseModel,
    revision,
    parameters: [...parameters.keys(), ...towerTensors(decoder)],
    trained: trained.map(([name]) => name),
    trainsTiedWeight: decoder.config.tied && decoder.head.weight.trainable,
    isRewardModel: isRewardModel(decoder),
    trainedRows: tables.trainedRows,
  });
  const entries = [
    ...matrixEntries(targets),
    ...tables.entries,
    ...trained.map(([name, parameter]) => ({ parameter, name, shape: parameter.shape })),
  ];
  allOrNone(group, 'save adapter: type', () => torchDType(dtype));
  using draft = allOrNone(group, 'save adapter: folder', () =>
    group?.rank ? undefined : new FolderDraft(folder, isAdapterFile),
  );
  using writer = allOrNone(group, 'save adapter: start', () => {
    draft?.write(ADAPTER_CONFIG_FILE, config);
    draft?.write(ADAPTER_EXTRAS_FILE, describeExtras(targets));
    if (draft) writeTextFiles(decoder, draft, options);
    const stored = entries.map(({ parameter, name, shape }) => ({
      name: TENSOR_PREFIX + name,
      shape,
      dtype: parameter.typeIn(dtype),
    }));
    return (
      draft &&
      new WeightsWriter(draft.path, stored, { fileName: ADAPTER_WEIGHTS_FILE, maxFileBytes: Number.MAX_SAFE_INTEGER })
    );
  });
  writeEntries(entries, dtype, group, writer);
  allOrNone(group, 'save adapter: finish', () => {
    writer?.finish();
    draft?.finish();
  });
}
