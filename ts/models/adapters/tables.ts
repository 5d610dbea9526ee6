// An adapter's part in the embedding and the head: how it is added, saved and merged.

import { Lora, type LoraOptions } from '../../nn/adapters/lora.js';
import { constant, normal } from '../../nn/initializers.js';
import { Embedding } from '../../nn/layers/embedding.js';
import type { Projection } from '../../nn/layers/linear.js';
import type { Parameter } from '../../nn/parameter.js';
import { scope, type Tensor } from '../../tensor/index.js';
import { clone, to } from '../../tensor/ops/general.js';
import type { PretrainedDecoder } from '../pretrained.js';
import { readWhole, type Table, tablesOf, untieHead } from '../vocabulary/tables.js';
import { rowsName, tableMatrixNames, tableTargetsOf } from './names.js';
import type { Entry } from './save.js';

export const isEmbedding = (table: Table): table is Embedding => table instanceof Embedding;

/** As in PEFT, an embedding's adapter has no dropout, and it is its A that starts at zero. */
export function addTableLora(table: Table, options: LoraOptions): Lora {
  const [rows = 0, width = 0] = table.weight.shape;
  const lora = isEmbedding(table)
    ? new Lora([], rows, width, { ...options, dropout: 0 })
    : new Lora([], width, rows, options);
  if (isEmbedding(table)) {
    lora.a.reset({ initializer: constant(0) });
    lora.b.reset({ initializer: normal(1) });
  }
  table.lora = lora.train(table.training);
  return lora;
}

const fromAdapters = new WeakSet<Parameter>();

/** Says that a table's values are an adapter's, so that it is saved with the adapter even if it is frozen. */
export const markStored = (weight: Parameter): void => void fromAdapters.add(weight);

/**
 * PEFT cannot train rows in a module that has LoRA matrices, nor in an embedding whose tied head it trains in full. It
 * does load a whole table, so there the rows are saved in one.
 */
function foldsRows(decoder: PretrainedDecoder, table: Table): boolean {
  if (!table.trainedRows) return false;
  const [embedding, head] = [decoder.input.tokens, decoder.head];
  if (embedding.trainedRows === head.trainedRows) return embedding.lora !== undefined;
  return table.lora !== undefined || (table === embedding && decoder.tiedInFiles && head.weight.trainable);
}

/** The tensors that an adapter saves for the tables, besides those that are trained in full, and the ids of its rows. */
export function tableEntries(decoder: PretrainedDecoder) {
  const entries = new Map<Parameter, Entry>();
  const trainedRows: Record<string, readonly number[]> = {};
  /** Tied tables come twice, and are saved under the embedding's name. */
  const add = (parameter: Parameter, name: string, rows?: Entry['rows']): void => {
    if (!entries.has(parameter)) entries.set(parameter, { parameter, name, shape: parameter.shape, rows });
  };
  for (const target of tableTargetsOf(decoder)) {
    const { weight, lora, trainedRows: rows } = target.layer;
    const [[a, b], folds] = [tableMatrixNames(target), foldsRows(decoder, target.layer)];
    if (lora) add(lora.a, a);
    if (lora) add(lora.b, b);
    if (rows && !folds && !entries.has(rows)) {
      add(rows, rowsName(target));
      trainedRows[target.module.slice(target.module.lastIndexOf('.') + 1)] = rows.ids;
    }
    const wrapper = lora ? 'base_layer.' : rows && !folds ? 'token_adapter.base_layer.' : '';
    if (!weight.trainable && (folds || fromAdapters.has(weight)))
      add(weight, `${target.module}.${wrapper}weight`, folds ? rows : undefined);
  }
  // PEFT takes a plain list to be the embedding's.
  const [only, ...more] = Object.entries(trainedRows);
  const isList = more.length === 0 && only?.[1] === decoder.input.tokens.trainedRows?.ids;
  return { entries: [...entries.values()], trainedRows: isList || !only ? only?.[1] : trainedRows };
}

/** Unties tables that the adapter changes in different ways, so that each can take its own change. */
export function partTables(decoder: PretrainedDecoder): void {
  const [embedding, head] = [decoder.input.tokens, decoder.head];
  if (!decoder.config.tied || (!embedding.lora && !head.lora && embedding.trainedRows === head.trainedRows)) return;
  untieHead(decoder);
  if (fromAdapters.has(embedding.weight)) markStored(head.weight);
}

/** The tables that have LoRA matrices, as the linear layers that they are. */
export const tableLayers = (decoder: PretrainedDecoder): Pick<Projection, 'weight' | 'lora' | 'weightLayout'>[] =>
  tablesOf(decoder)
    .filter(({ lora }) => lora)
    .map((table) => ({
      weight: table.weight,
      lora: table.lora,
      weightLayout: isEmbedding(table) ? 'in-out' : 'out-in',
    }));

/** One table for each weight. */
const distinct = (tables: readonly Table[]): Table[] => [...new Map(tables.map((one) => [one.weight, one])).values()];

/** Makes the trained rows of these tables, which have no values yet, a part of their weights' first values. */
export function absorbRows(tables: readonly Table[]): void {
  for (const { weight, trainedRows: rows } of distinct(tables)) {
    if (!rows) continue;
    const { initializer } = weight;
    weight.reset({
      initializer: (range) => {
        const values = clone(to(initializer(range), range.device));
        rows.writeInto(values, range, to(readWhole(rows), range.device));
        return values;
      },
    });
  }
  for (const table of tables) table.trainedRows = undefined;
}

/** Puts the trained rows and the matrices' products into this rank's part of the tables, after `partTables`. */
export function mergeTables(decoder: PretrainedDecoder, whole: (parameter: Parameter) => Tensor): void {
  for (const table of distinct(tablesOf(decoder))) {
    const { weight, trainedRows: rows, lora } = table;
    if (!rows && !lora) continue;
    scope(() => {
      // Neither views of the weight nor a save in flight may see the change.
      weight.replaceShard(clone(weight.shard), 'merging an adapter');
      rows?.writeInto(weight.shard, weight.region, whole(rows));
      lora?.addTo(weight, isEmbedding(table), whole);
    });
  }
  for (const table of tablesOf(decoder)) {
    table.trainedRows?.dispose();
    table.lora?.dispose();
    table.trainedRows = table.lora = undefined;
  }
  decoder.addedIds = [];
}
