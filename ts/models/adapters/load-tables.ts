// What an adapter's folder holds for the embedding and the head: whole tables, single rows and LoRA matrices.
import { ShardlineError } from '../../native/index.js';
import { TrainedRows } from '../../nn/adapters/trained-rows.js';
import type { Initializer, Parameter } from '../../nn/parameter.js';
import { Tokenizer } from '../../text/tokenizer.js';
import type { PretrainedDecoder } from '../pretrained.js';
import { addTokens, withTokens } from '../vocabulary/add-tokens.js';
import { resizeTables, type Table, untieHead } from '../vocabulary/tables.js';
import type { AdapterConfig } from './config.js';
import { liesIn, rowsName, type Target, tableMatrixNames, tableTargetsOf } from './names.js';
import { addTableLora, isEmbedding, markStored } from './tables.js';
import { type AdapterTokenizer, tokenizerOfAdapter } from './tokenizer.js';
import type { AdapterFile } from './weights-file.js';

/** PEFT saves a table that has grown, or that it wraps, under a name that depends on the wrappers. */
const FROZEN_NAMES = ['weight', 'base_layer.weight', 'token_adapter.base_layer.weight'];
const COPY_NAMES = ['original_module.weight', 'modules_to_save.weight', 'modules_to_save.default.weight'];
/** Rows that neither a stored table nor a tokenizer vouches for, beyond which an id is taken for a mistake. */
const MOST_UNNAMED_ROWS = 2 ** 16;

/** What the folder says of one table, before anything is checked. */
interface Found {
  readonly target: Target<Table>;
  /** Whether it is trained in full. */
  readonly trained: boolean;
  /** The tensor that holds all of it. */
  readonly whole: string | undefined;
  readonly ids: readonly number[] | undefined;
  readonly hasMatrices: boolean;
}

function findTables(decoder: PretrainedDecoder, config: AdapterConfig, file: AdapterFile): Found[] {
  const targets = tableTargetsOf(decoder);
  const ids = config.trainedRows(targets.map(({ module }) => module));
  const listed = targets.map(({ module }) => config.trainedModules.some((name) => liesIn(`${module}.`, name)));
  const trainsBoth = decoder.config.tied && config.keepsTies && listed.includes(true);
  const hasTensor = (name: string): boolean => file.shapeOf(name) !== undefined;
  const storesEither = targets.some(({ module }) => hasTensor(`${module}.weight`));
  return targets.map((target, index) => {
    const stored = FROZEN_NAMES.map((name) => `${target.module}.${name}`).find(hasTensor);
    const mustBeStored = listed[index] && !(trainsBoth && storesEither);
    const trained = trainsBoth || listed[index] === true;
    return {
      target,
      trained,
      whole: mustBeStored ? `${target.module}.weight` : stored,
      ids: ids[index],
      hasMatrices: !trained && (config.lists(target) || tableMatrixNames(target).some(hasTensor)),
    };
  });
}

/** The number of rows that the tables had in training. */
function sizeOf(
  decoder: PretrainedDecoder,
  found: readonly Found[],
  file: AdapterFile,
  own?: AdapterTokenizer,
): number {
  const [stored] = found.flatMap(({ target, whole, hasMatrices }) => {
    const [a, b] = tableMatrixNames(target);
    const ofMatrix = isEmbedding(target.layer) ? file.shapeOf(a)?.[1] : file.shapeOf(b)?.[0];
    return (whole === undefined ? undefined : file.shapeOf(whole)?.[0]) || (hasMatrices && ofMatrix) || [];
  });
  const highest = found.flatMap(({ ids = [] }) => ids).reduce((most, id) => Math.max(most, id), -1);
  const { vocabularySize } = decoder.config;
  const known = own?.neededRows ?? vocabularySize;
  const limit = stored ?? known + MOST_UNNAMED_ROWS;
  if (highest >= limit) throw file.misfit(`it trains the row ${highest}, but the tables have ${stored ?? known}`);
  return stored ?? (highest < known ? known : Math.max(highest + 1, own?.size ?? 0));
}

/** Tokens that `loadDecoder` has added must be the same ones in the adapter's tokenizer, and keep their rows. */
function checkAdded(decoder: PretrainedDecoder, size: number, folder: string, own?: AdapterTokenizer): void {
  const { addTokens: added = [] } = decoder.tokenizerSource;
  if (added.length === 0) return;
  using theirs = own && Tokenizer.from(withTokens(own.source, added));
  const ours = decoder.tokenizer();
  if (
    size >= decoder.config.vocabularySize &&
    added.every((token) => (theirs ?? ours).idOf(token) === ours.idOf(token))
  )
    return;
  const fix = 'give addTokens to loadAdapter, not to loadDecoder';
  throw new ShardlineError('state', `the adapter ${folder} has a vocabulary of its own; ${fix}`);
}

interface Claimed {
  readonly whole: Initializer | undefined;
  readonly rows: TrainedRows | undefined;
  readonly matrices: readonly [a: Initializer, b: Initializer] | undefined;
}

function claim(found: Found, size: number, width: number, config: AdapterConfig, file: AdapterFile): Claimed {
  const { target, whole, ids, hasMatrices } = found;
  for (const name of COPY_NAMES) if (found.trained) file.passOver(`${target.module}.${name}`);
  const [[a, b], { rank }] = [tableMatrixNames(target), config.optionsFor(target)];
  const [inputs, outputs] = isEmbedding(target.layer) ? [size, width] : [width, size];
  return {
    whole: whole === undefined ? undefined : file.claim(whole, [size, width]),
    rows: ids && new TrainedRows(ids, width, file.claim(rowsName(target), [ids.length, width])),
    matrices: hasMatrices ? [file.claim(a, [rank, inputs]), file.claim(b, [outputs, rank])] : undefined,
  };
}

/** Checks the adapter's part for the tables. `apply` changes the decoder, and returns the weights to train in full. */
export function planTables(
  decoder: PretrainedDecoder,
  config: AdapterConfig,
  file: AdapterFile,
  options: { dropout?: number; addTokens?: readonly string[] },
): { hasMatrices: boolean; apply(): Parameter[] } {
  const { tied, hiddenSize, vocabularySize } = decoder.config;
  const tables = findTables(decoder, config, file) as [Found, ...Found[]];
  const [embedding, head] = tables;
  const own = tokenizerOfAdapter(decoder, file.folder);
  const size = sizeOf(decoder, tables, file, own);
  checkAdded(decoder, size, file.folder, own);
  const source = own ? withTokens(own.source, decoder.tokenizerSource.addTokens) : decoder.tokenizerSource;
  // What is wrong with these must show before the decoder changes.
  if (withTokens(source, options.addTokens) !== source) Tokenizer.from(withTokens(source, options.addTokens)).dispose();
  const sharesRows = tied && head && embedding.ids && String(head.ids ?? embedding.ids) === String(embedding.ids);
  if (sharesRows) file.passOver(rowsName(head.target));
  const plans = (sharesRows ? [embedding, { ...head, ids: undefined }] : tables).map((found) => ({
    ...found,
    ...claim(found, size, hiddenSize, config, file),
  }));
  const unties = tied && tables.some(({ trained }) => trained) && !config.keepsTies;

  const apply = (): Parameter[] => {
    decoder.tokenizerSource = source;
    if (size !== vocabularySize) resizeTables(decoder, size);
    if (unties) untieHead(decoder);
    for (const { target, whole, rows, matrices } of plans) {
      const { layer } = target;
      if (whole) {
        layer.weight.reset({ initializer: whole });
        markStored(layer.weight);
      }
      layer.trainedRows = sharesRows ? plans[0]?.rows : rows;
      if (!matrices) continue;
      const settings = config.optionsFor(target);
      const { a, b } = addTableLora(layer, { ...settings, dropout: options.dropout ?? settings.dropout });
      a.reset({ initializer: matrices[0] });
      b.reset({ initializer: matrices[1] });
    }
    // Without its tokenizer, nothing tells which of a stored table's rows had tokens.
    addTokens(decoder, options.addTokens, !own && plans.some(({ whole }) => whole));
    return plans.filter(({ trained }) => trained).map(({ target }) => target.layer.weight);
  };
  return { hasMatrices: tables.some(({ hasMatrices }) => hasMatrices), apply };
}
