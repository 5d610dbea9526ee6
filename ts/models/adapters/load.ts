import { checkOptions, ShardlineError } from '../../native/index.js';
import type { LoraOptions } from '../../nn/adapters/lora.js';
import { Nf4Weight } from '../../nn/adapters/quantized.js';
import type { Initializer } from '../../nn/parameter.js';
import { permute } from '../../tensor/ops/general.js';
import { generationEnds } from '../model-config.js';
import type { PretrainedDecoder } from '../pretrained.js';
import { useScoreHead } from '../score-head.js';
import { tablesOf } from '../vocabulary/tables.js';
import { checkAdaptable, trainOnly } from './adapter.js';
import { AdapterConfig } from './config.js';
import { readExtras } from './extras.js';
import { planTables } from './load-tables.js';
import { baseParameters, liesIn, matrixNames, type Target, targetsOf } from './names.js';
import { AdapterFile } from './weights-file.js';

/** Whether the file has matrices for a layer. Where it has one pair for a layer's experts, its shapes tell whose it is. */
function isAdapted({ module, kind, layer }: Target, file: AdapterFile): boolean {
  const [a, b] = [file.shapeOf(`${module}.lora_A.weight`), file.shapeOf(`${module}.lora_B.weight`)];
  if (kind !== 'experts') return a !== undefined || b !== undefined;
  if (file.shapeOf(`${module}.base_layer.lora_A.weight`)) return true;
  return a?.[1] === layer.inputs && b?.[0] === layer.outputs;
}

function claimMatrices({ layer }: Target, [a, b]: readonly [string, string], { rank }: LoraOptions, file: AdapterFile) {
  const {
    inputs,
    outputs,
    stack: [experts = 1],
  } = layer;
  const [readA, readB] = [file.claim(a, [experts * rank, inputs]), file.claim(b, [outputs, rank * experts])];
  // PEFT's B is [outputs, rank, experts].
  const readExpertsFirst: Initializer = (range) => {
    const stored = readB({ ...range, start: 0, length: outputs * rank * experts });
    return permute(stored.reshape([outputs, rank, experts]), [2, 0, 1]).view(range.start, [range.length]);
  };
  return { a: readA, b: experts > 1 ? readExpertsFirst : readB };
}

/** What reads each parameter that the adapter replaces, other than the embedding and the head. */
function claimTrained(decoder: PretrainedDecoder, config: AdapterConfig, file: AdapterFile) {
  const replaced = [...baseParameters(decoder)].filter(
    ([full, parameter]) =>
      config.trainedModules.some((name) => liesIn(full, name)) &&
      !tablesOf(decoder).some(({ weight }) => weight === parameter),
  );
  return new Map(replaced.map(([name, parameter]) => [parameter, file.claim(name, parameter.shape)]));
}

type LoadOptions = NonNullable<Parameters<typeof loadAdapter>[2]>;

/** Checks all before it changes anything. */
function attach(decoder: PretrainedDecoder, folder: string, config: AdapterConfig, options: LoadOptions): void {
  const { dropout, quantize = true } = options;
  const file = new AdapterFile(folder, decoder.multimodal !== undefined);
  const extras = readExtras(folder);
  const readers = claimTrained(decoder, config, file);
  const tables = planTables(decoder, config, file, options);
  const isTrained = ({ module }: Target): boolean => config.trainedModules.some((name) => liesIn(`${module}.`, name));
  const targets = targetsOf(decoder).filter((one) => !isTrained(one) && (config.lists(one) || isAdapted(one, file)));
  const plans = [...matrixNames(targets)].map(([target, names]) => {
    const lora = config.optionsFor(target);
    return { layer: target.layer, lora, ...claimMatrices(target, names, lora, file) };
  });
  file.checkAllClaimed();
  if (plans.length === 0 && !tables.hasMatrices) throw file.misfit('it has no LoRA matrices');
  const quantized = targetsOf(decoder).filter((one) => quantize && !isTrained(one) && extras.wasQuantized(one));
  if (quantized.some(({ layer: { weight } }) => weight.placed && !(weight instanceof Nf4Weight))) {
    const fix = 'load the adapter before initialize(), or give { quantize: false } to run it on these values';
    throw new ShardlineError(
      'state',
      `${folder} was trained on an NF4 base, but this model has values already; ${fix}`,
    );
  }

  for (const { layer, lora, a, b } of plans) {
    const added = layer.addLora({ ...lora, dropout: dropout ?? (lora.dropout || extras.dropout) });
    added.a.reset({ initializer: a });
    added.b.reset({ initializer: b });
  }
  for (const { layer } of quantized) layer.quantize();
  for (const [parameter, initializer] of readers) parameter.reset({ initializer });
  trainOnly(decoder, new Set([...readers.keys(), ...tables.apply()]));
}

/**
 * Freezes a decoder and gives it the adapter in a folder of PEFT's, to run or to train further. Then initialize or shard
 * the decoder. The base is quantized as it was in training, unless `quantize` is false. `dropout` replaces the adapter's
 * own. The decoder takes the adapter's tokenizer, if the folder has one, and `addTokens` adds further tokens to that. A
 * reward model's adapter brings its head. If the adapter does not fit, the decoder stays as it was.
 */
export function loadAdapter(
  decoder: PretrainedDecoder,
  folder: string,
  options: { dropout?: number; quantize?: boolean; addTokens?: readonly string[] } = {},
): void {
  checkOptions('loadAdapter', options, ['dropout', 'quantize', 'addTokens']);
  const { quantize = true } = options;
  if (typeof quantize !== 'boolean') {
    throw new ShardlineError('argument', `loadAdapter: quantize is ${quantize}, but must be true or false`);
  }
  checkAdaptable(decoder);
  const config = new AdapterConfig(folder);
  const ends = generationEnds(folder);
  const restoreHead = config.scores ? useScoreHead(decoder) : undefined;
  try {
    attach(decoder, folder, config, options);
  } catch (error) {
    restoreHead?.();
    throw error;
  }
  decoder.stopAlsoAt(ends);
}
