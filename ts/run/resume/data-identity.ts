// What a run knows of its data, and how it says that the data is no longer the same.
import { join } from 'node:path';
import { fingerprintOf } from '../../data/index.js';
import type { RunExamples } from '../../data/mixture.js';
import { placeText } from '../../data/problems.js';
import type { RemarkKind } from '../../data/remarks.js';
import { option } from '../../native/index.js';
import { DATA_OPTIONS, type DataSettings } from '../../options/data-options.js';
import { counted } from '../../reporters/figures.js';
import { isFile } from '../../support/files.js';
import { tokenizerDifferences } from '../../text/pretrained/differences.js';
import type { TokenizerSource } from '../../text/tokenizer-files.js';
import { type Identity, isOfFirstRelease } from '../checkpoints/checkpoint-state.js';

type DataIdentity = Identity['data'];

const DATA_FLAGS = Object.keys(DATA_OPTIONS) as (keyof typeof DATA_OPTIONS)[];
export const DEFAULT_DATA_FLAGS = Object.fromEntries(
  DATA_FLAGS.map((name) => [name, DATA_OPTIONS[name].safeParse(undefined).data ?? null]),
);
/** No release has given such a row other tokens. */
const SETTLED_KINDS: readonly RemarkKind[] = ['form', 'context', 'unread'];
const MOST_NAMED = 5;

export function dataIdentity(examples: RunExamples, settings: DataSettings): DataIdentity {
  const flags = Object.fromEntries(DATA_FLAGS.map((name) => [name, settings[name] ?? null]));
  const remarks = examples.found.remarks.filter(({ kind }) => !SETTLED_KINDS.includes(kind));
  const treatments = remarks.map(({ text, rows, first }) => ({
    what: text,
    where: `the row at ${placeText(first)}${rows > 1 ? `, like ${counted(rows - 1, 'other')},` : ''}`,
  }));
  return { examples: examples.length, ...fingerprintOf(examples), flags, treatments };
}

/** What is done to rows now, and was not when the checkpoint was written. */
function newTreatments(before: DataIdentity, { treatments = [] }: DataIdentity): string[] {
  const known = new Set(before.treatments?.map(({ what }) => what));
  const named = treatments.filter(({ what }) => !known.has(what)).map(({ what, where }) => `${where} ${what}`);
  const rest = named.length > MOST_NAMED ? ['`shardline data` lists the rest'] : [];
  return [...named.slice(0, MOST_NAMED), ...rest];
}

/** A checkpoint of the first release was made with tokenizer.json alone. */
function newTokenizing(before: DataIdentity, source: TokenizerSource): string[] {
  return isOfFirstRelease(before) && isFile(join(source.folder, 'tokenizer.json')) ? tokenizerDifferences(source) : [];
}

/** `changedFlags` describes the data flags that differ. */
export function dataDifference(
  before: DataIdentity,
  now: DataIdentity,
  changedFlags: string[],
  tokenizer: TokenizerSource,
): string | undefined {
  if (before.hash === now.hash) return undefined;
  const [was, is] = [before, now].map(
    (data) => `${counted(data.examples, 'example')} of ${counted(data.tokens, 'token')}`,
  );
  const sizes = was === is ? 'it has other tokens, targets or another order' : `it had ${was}, and has ${is}`;
  // A path that differs is no cause in itself, since files may move.
  const hasCause = changedFlags.some((change) => !change.startsWith(option('data')));
  const treated = [...newTokenizing(before, tokenizer), ...newTreatments(before, now)];
  const causes = [sizes, ...changedFlags];
  if (treated.length > 0) causes.push(`it is now read differently: ${treated.join('; ')}`);
  else if (isOfFirstRelease(before) && !hasCause)
    causes.push('if the files are the same, this release reads them differently, as "Data" in CHANGELOG.md lists');
  return `the data differs (${causes.join('; ')})`;
}
