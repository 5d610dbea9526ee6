// What the options for adapters and quantized bases do to a model.
import {
  addAdapter,
  isQuantized,
  keepStoredCodes,
  quantizeBase,
  selectModules,
  selectTargets,
} from '../../models/adapters/adapter.js';
import { loadAdapter } from '../../models/adapters/load.js';
import { allTargetsOf, targetsOf } from '../../models/adapters/names.js';
import { absorbRows, partTables } from '../../models/adapters/tables.js';
import { tokenizerOfAdapter } from '../../models/adapters/tokenizer.js';
import type { PretrainedDecoder } from '../../models/pretrained.js';
import { useScoreHead } from '../../models/score-head.js';
import { addTokens } from '../../models/vocabulary/add-tokens.js';
import { resizeTables, tablesOf } from '../../models/vocabulary/tables.js';
import { option, type ShardlineError } from '../../native/index.js';
import { Nf4Weight } from '../../nn/adapters/quantized.js';
import type { AdapterSettings } from '../../options/model-options.js';
import { badOption } from '../../options/parse-options.js';

/** The adapter decides its own shape, so a flag that says otherwise is a mistake. */
function checkAgreement(decoder: PretrainedDecoder, settings: AdapterSettings): void {
  const { adapter, loraRank, loraAlpha, rslora, loraTargets } = settings;
  const all = allTargetsOf(decoder).filter(({ layer }) => layer.lora || !layer.weight.trainable);
  const first = all.find(({ layer }) => layer.lora)?.layer.lora;
  const disagrees = (name: string, has: string): ShardlineError =>
    badOption(`${option(name)} differs from the adapter ${adapter}, which has ${has}; leave it out`);
  if (loraRank !== undefined && loraRank !== first?.rank) throw disagrees('loraRank', `rank ${first?.rank}`);
  if (loraAlpha !== undefined && loraAlpha !== first?.alpha) throw disagrees('loraAlpha', `alpha ${first?.alpha}`);
  if (rslora && !first?.rslora) throw disagrees('rslora', 'the plain scale');
  const chosen = loraTargets && new Set(selectTargets(all, loraTargets));
  const odd = chosen && all.find((target) => chosen.has(target) !== (target.layer.lora !== undefined));
  if (odd) throw disagrees('loraTargets', `${odd.layer.lora ? '' : 'no '}matrices for ${odd.key}`);
}

function continueAdapter(decoder: PretrainedDecoder, folder: string, settings: AdapterSettings, head?: 'score'): void {
  const { loraDropout: dropout, quantize, addTokens } = settings;
  loadAdapter(decoder, folder, { dropout, quantize: quantize !== 'none', addTokens });
  checkAgreement(decoder, settings);
  // Only now, since a causal model's adapter may have parts for the head that goes.
  if (head) useScoreHead(decoder);
  const trained = selectModules(decoder, settings.trainModules ?? []);
  const both = allTargetsOf(decoder).find(({ layer }) => layer.lora && trained.has(layer.weight));
  if (both)
    throw badOption(
      `${option('trainModules')} includes ${both.key}, which has LoRA matrices in ${folder}; leave it out`,
    );
  for (const { layer } of targetsOf(decoder)) {
    // Its training starts from the values that the adapter knows.
    if (layer.weight instanceof Nf4Weight && trained.has(layer.weight)) layer.weight = layer.weight.unpack();
  }
  if (tablesOf(decoder).some(({ weight }) => trained.has(weight))) partTables(decoder);
  const whole = selectModules(decoder, settings.trainModules ?? []);
  absorbRows(tablesOf(decoder).filter(({ weight }) => whole.has(weight)));
  for (const parameter of whole) parameter.trainable = true;
}

/**
 * Adds tokens, adds or loads the adapter, and quantizes the base, as the settings or else the adapter say. With `head` the
 * result is a reward model. It reads no weights yet.
 */
export function applyAdapterSettings(decoder: PretrainedDecoder, settings: AdapterSettings, head?: 'score'): void {
  const { adapter, loraRank: rank, loraAlpha: alpha, loraDropout: dropout, loraTargets: targets } = settings;
  const { rslora, trainModules, quantize } = settings;
  if (adapter === undefined && head) useScoreHead(decoder);
  if (adapter === undefined) addTokens(decoder, settings.addTokens);
  if (adapter !== undefined) continueAdapter(decoder, adapter, settings, head);
  else if (rank !== undefined) addAdapter(decoder, { rank, alpha, dropout, targets, rslora, trainModules });
  else if (quantize === 'nf4') decoder.freeze();
  if (quantize === 'nf4' && !isQuantized(decoder)) quantizeBase(decoder);
  if (quantize !== 'none') keepStoredCodes(decoder);
}

/** For a job that trains nothing: without an adapter too, what the model's files have in NF4 stays packed. */
export function keepPacked(decoder: PretrainedDecoder, { adapter, quantize }: AdapterSettings): void {
  if (adapter === undefined && quantize === undefined && decoder.fileQuantization?.format === 'nf4')
    keepStoredCodes(decoder.freeze());
}

/** Gives a decoder the tokenizer that `applyAdapterSettings` would, and room for its ids, from the text files alone. */
export function applyTokenSettings(
  decoder: PretrainedDecoder,
  settings: Pick<AdapterSettings, 'adapter' | 'addTokens'>,
) {
  const own = settings.adapter === undefined ? undefined : tokenizerOfAdapter(decoder, settings.adapter);
  if (own) {
    decoder.tokenizerSource = own.source;
    if (own.neededRows) resizeTables(decoder, own.neededRows);
  }
  addTokens(decoder, settings.addTokens);
}
