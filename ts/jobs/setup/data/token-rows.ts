// The rows of the embedding and the head that a run's data calls for.
import { z } from 'zod';
import { type Examples, MASKED } from '../../../data/index.js';
import { shareResults } from '../../../distributed/job/all-or-none.js';
import type { Group } from '../../../distributed/job/group.js';
import { hasAdapter } from '../../../models/adapters/adapter.js';
import { loadDecoder } from '../../../models/load.js';
import type { PretrainedDecoder } from '../../../models/pretrained.js';
import { isRewardModel } from '../../../models/score-head.js';
import { usableTokenizer } from '../../../models/text-files.js';
import { addRows } from '../../../models/vocabulary/add-tokens.js';
import { type RowIds, type Table, tablesOf, trainedRowIds, trainRows } from '../../../models/vocabulary/tables.js';
import { untrainedRows } from '../../../models/vocabulary/untrained-rows.js';
import { option } from '../../../native/index.js';
import type { TrainSettings } from '../../../options/options.js';
import { badOption } from '../../../options/parse-options.js';
import type { Reporter } from '../../../reporters/events.js';
import type { RankTask } from '../../../run/rank-task.js';
import { optionsOfCheckpoint } from '../../../run/resume/stored-options.js';
import { readTokenizerFiles } from '../../../text/tokenizer-files.js';
import { applyAdapterSettings } from '../adapters.js';

const MOST_NAMED_TOKENS = 6;

const ids = z.array(z.int().nonnegative()).readonly();
/** The tables' size, and the rows that are trained beside an adapter. These decide a checkpoint's tensors. */
const RUN_ROWS = z.object({ size: z.int().positive(), embedding: ids, head: ids, mayGrow: z.boolean() });

export type RunRows = z.output<typeof RUN_ROWS>;

/** Undefined for a run from before rows were chosen, which has what its flags give it. */
export const storedRows = (options: Readonly<Record<string, unknown>>): RunRows | undefined =>
  RUN_ROWS.safeParse(options.tokenRows).data;

/** In order. Ids must lie below `limit`. */
function idsIn(examples: Examples, limit: number): number[] {
  const isUsed = new Uint8Array(limit);
  for (let index = 0; index < examples.length; index++) {
    const { tokens, labels } = examples.get(index);
    for (const id of tokens) isUsed[id] = 1;
    for (const id of labels) if (id !== MASKED) isUsed[id] = 1;
  }
  return [...isUsed.keys()].filter((id) => isUsed[id]);
}

function namesOf(decoder: PretrainedDecoder, all: readonly number[]): string {
  const tokenizer = usableTokenizer(decoder);
  const names = all.slice(0, MOST_NAMED_TOKENS).map((id) => JSON.stringify(tokenizer?.decode([id]) || id));
  return names.join(', ') + (all.length > names.length ? ` and ${all.length - names.length} more` : '');
}

/**
 * The number of ids that data may use. Models are published with tokens that were added to the tokenizer, but given no
 * rows. A tokenizer that is too large otherwise is another model's.
 */
export function idLimitOf(decoder: PretrainedDecoder): number {
  const [{ vocabularySize: rows }, tokenizer] = [decoder.config, usableTokenizer(decoder)];
  if (!decoder.mayGrow || !tokenizer || tokenizer.vocabularySize <= rows) return rows;
  const added = [...readTokenizerFiles(decoder.tokenizerSource).addedTokens.keys()];
  const beyond = added.filter((token) => (tokenizer.idOf(token) ?? 0) >= rows);
  return rows + beyond.length === tokenizer.vocabularySize ? tokenizer.vocabularySize : rows;
}

function grow(decoder: PretrainedDecoder, size: number): void {
  addRows(decoder, size);
  if (hasAdapter(decoder)) trainRows(decoder, { embedding: decoder.addedIds, head: decoder.addedIds });
}

/** Gives such tokens rows if the data uses any. Until then the model stays as transformers has it. */
export function growForData(decoder: PretrainedDecoder, examples: Examples, report: Reporter): void {
  const [{ vocabularySize: rows }, limit] = [decoder.config, idLimitOf(decoder)];
  const beyond = limit > rows ? idsIn(examples, limit).filter((id) => id >= rows) : [];
  if (beyond.length === 0) return;
  grow(decoder, limit);
  const cause = `the model has no rows for ${namesOf(decoder, beyond)}, which its tokenizer has and the data uses`;
  report({ type: 'note', message: `${cause}; growing it from ${rows} to ${limit} rows` });
}

const learnsTokens = (decoder: PretrainedDecoder, { freezeUntrainedRows }: TrainSettings): boolean =>
  hasAdapter(decoder) && !freezeUntrainedRows;

/** Training has pushed an untrained row's logit far down, so the mean saves many steps. But an adapter knows it as it is. */
const startsAtMean = ({ adapter }: TrainSettings): boolean => adapter === undefined;

/** The tokens of the data whose rows were never trained, and would stay frozen. */
function untrainedIn(decoder: PretrainedDecoder, examples: Examples): RowIds {
  const [embedding, head] = tablesOf(decoder);
  const { tied, paddingIndex, vocabularySize } = decoder.config;
  const used = idsIn(examples, vocabularySize);
  const search = ({ weight, trainedRows }: Table, among: readonly number[], padding?: number): number[] => {
    const trained = new Set(trainedRows?.ids);
    return weight.trainable ? [] : untrainedRows(weight, among, padding).filter((id) => !trained.has(id));
  };
  if (tied && head) {
    const found = embedding.trainedRows === head.trainedRows ? search(embedding, used, paddingIndex) : [];
    return { embedding: found, head: found };
  }
  // Only a head can train a padding row.
  const lookedUp = used.filter((id) => id !== paddingIndex);
  return { embedding: search(embedding, lookedUp), head: head ? search(head, used) : [] };
}

/** Gives a decoder the rows that a run has had. `atMean` is as for `trainRows`. */
export function applyRows(decoder: PretrainedDecoder, rows: RunRows | undefined, atMean = false): void {
  if (!rows) return;
  if (rows.size > decoder.config.vocabularySize) grow(decoder, rows.size);
  trainRows(decoder, rows, atMean);
}

function onFirstRank<T>(group: Group, body: () => T): T | undefined {
  return shareResults(group, "the tokens' rows", () => (group.rank === 0 ? body() : undefined) ?? null)[0] ?? undefined;
}

export const rowsOf = (decoder: PretrainedDecoder): RunRows => ({
  size: decoder.config.vocabularySize,
  ...trainedRowIds(decoder),
  mayGrow: decoder.mayGrow,
});

/** Gives the decoder of a run that goes on the rows of its checkpoint, before any data is read. Collective. */
export function resumeRows(
  decoder: PretrainedDecoder,
  { settings, group }: RankTask<TrainSettings>,
): RunRows | undefined {
  const stored = settings.resume ? onFirstRank(group, () => optionsOfCheckpoint(settings.out)) : undefined;
  if (!stored) return undefined;
  const rows = storedRows(stored);
  // They start as they did at first, since an objective may take the starting model for its reference.
  applyRows(decoder, rows, startsAtMean(settings));
  // To a run of the first release, tokens beyond the tables are bad data, which it may have been skipping.
  decoder.mayGrow = rows?.mayGrow ?? false;
  return rowsOf(decoder);
}

/** Decides the rows that a run trains: those that it has `resumed` with, or else by its data. Collective. */
export function settleRows(
  decoder: PretrainedDecoder,
  examples: Examples,
  resumed: RunRows | undefined,
  { settings, group, report }: RankTask<TrainSettings>,
): RunRows {
  if (resumed && resumed.size < decoder.config.vocabularySize) {
    const problem = `cannot resume: the data has tokens from id ${resumed.size} on, which the run's model lacks`;
    const fix = 'Give the data as before, or export the checkpoint and start a new run from that';
    throw badOption(`${problem}. ${fix}`);
  }
  if (resumed || !learnsTokens(decoder, settings)) return rowsOf(decoder);
  const { embedding = [], head = [] } = onFirstRank(group, () => untrainedIn(decoder, examples)) ?? {};
  trainRows(decoder, { embedding, head }, startsAtMean(settings));
  const all = [...new Set([...head, ...embedding])];
  if (all.length > 0 && group.rank === 0) {
    const action = `training those rows beside the adapter, which ${option('freezeUntrainedRows')} turns off`;
    report({ type: 'note', message: `the model never learnt ${namesOf(decoder, all)}; ${action}` });
  }
  return rowsOf(decoder);
}

/** Gives a plan's decoder, which has no weights, the rows that a new run would find in the files, if those are here. */
export async function planRows(decoder: PretrainedDecoder, examples: Examples, run: TrainSettings): Promise<void> {
  if (!learnsTokens(decoder, run)) return;
  using stored = await loadDecoder(decoder.folder).catch(() => undefined);
  if (!stored) return;
  applyAdapterSettings(stored, run, isRewardModel(decoder) ? 'score' : undefined);
  applyRows(stored, rowsOf(decoder));
  trainRows(decoder, untrainedIn(stored, examples));
}
