// Fields that belong to other objectives than predicting the next token. Without them a row would teach the wrong thing.

import { option } from '../../native/index.js';
import { badInput, quoted } from '../../support/bad-input.js';
import { isRecord } from '../../support/files.js';
import { isMessagesAsJson, isTruthValue, numberIn, roleIn, structured } from './fields.js';
import { type Reading, type RowField, UNREAD } from './reading.js';
import type { Row, SegmentedRow } from './row.js';

const NOT_YET = 'which Shardline does not have yet';
export const NEEDS_OTHER_SENSES = 'needs multimodal training, and Shardline trains only on text so far';

const ATTACHED = ['image', 'images', 'audio', 'audios', 'video', 'videos', 'pixel_values', 'input_features'];
/** Beside a document these only say where its pictures were. */
const LINKED = ['image', 'audio', 'video'].flatMap((medium) =>
  ['url', 'urls', 'path', 'paths', 'file', 'files'].map((how) => `${medium}_${how}`),
);
export const MEDIA: ReadonlySet<string> = new Set([...ATTACHED, ...LINKED, 'img', 'imgs', 'speech', 'wav']);

export const sided = (sides: string[]) =>
  sides.flatMap((side) => [
    side,
    ...['response', 'messages', 'completion', 'output', 'answer'].flatMap((what) => [
      `${side}_${what}`,
      `${what}_${side}`,
    ]),
  ]);
const CHOSEN: ReadonlySet<string> = new Set(sided(['chosen', 'preferred']));
const REJECTED: ReadonlySet<string> = new Set(sided(['rejected', 'non_preferred', 'dispreferred']));
const RATINGS: ReadonlySet<string> = new Set(['label', 'kto_tag', 'kto_label', 'desirable', 'is_desirable']);
/** These rate an answer only with a truth value: a number in them may be a score, or the place of a choice. */
const VERDICTS: ReadonlySet<string> = new Set([
  ...CHOSEN,
  ...REJECTED,
  'correct',
  'is_correct',
  'is_good',
  'thumbs_up',
]);
const BAD_RATINGS = /^(bad|undesirable|rejected|thumbs[ _-]?down|dislike|wrong|incorrect)$/i;
const WEIGHTS: ReadonlySet<string> = new Set(['weight', 'sample_weight', 'loss_weight', 'loss_scale', 'loss', 'train']);

/** Every field that is looked at only to refuse a row. */
export const FOREIGN_FIELDS = [...MEDIA, ...VERDICTS, ...RATINGS, ...WEIGHTS];

export const holdPreferences = (names: readonly string[]): boolean =>
  [CHOSEN, REJECTED].every((side) => names.some((name) => side.has(name)));

export function refuseMedia({ field, name }: RowField, reading: Reading): Error {
  const alone = `To train on the text alone, with any placeholder such as <image> as text, give ${reading.without(field)}`;
  return badInput(`${name} ${NEEDS_OTHER_SENSES}. Leave such rows out with ${option('skipBadRows')}. ${alone}`);
}

/** The text of an answer, or of the last turn of a chat. */
function lastText(value: unknown): unknown {
  const last = Array.isArray(value) ? value.at(-1) : value;
  return isRecord(last) ? (last.content ?? last.value) : last;
}

const parsed = (field: RowField): unknown => (isMessagesAsJson(field.value) ? structured(field) : field.value);

const PROMPTS = new Set(['messages', 'conversations', 'instruction', 'prompt', 'question', 'query', 'input']);
const BESIDE_A_CHAT = new Set(['system', 'system_prompt', 'context', 'input', 'history', 'tools']);

/** The flags that train on the chosen side alone, where the row's shape leaves no doubt about them. */
function chosenAlone(chosen: RowField, reading: Reading): string | undefined {
  if (Object.values(reading.options.columns ?? {}).some((name) => name !== UNREAD)) return undefined;
  const [{ field }, answer] = [chosen, parsed(chosen)];
  if (Array.isArray(answer) && /^(system|user|human)$/.test(roleIn(answer[0]) ?? ''))
    return reading.columnsWith({ messages: field });
  const [prompt, ...others] = reading
    .filled(PROMPTS)
    .toSorted((a, b) => Number(a.field === 'input') - Number(b.field === 'input'));
  if (!prompt || others.some((other) => other.field !== 'input')) return undefined;
  const request = parsed(prompt);
  const isList = Array.isArray(request);
  if (isRecord(request) || (isList && /^(assistant|gpt)$/.test(roleIn(request.at(-1)) ?? ''))) return undefined;
  // Beside a prompt that is a plain text, JSON in a string would be taken for the answer's text.
  if (answer !== chosen.value && request === prompt.value) return undefined;
  if (prompt.field === 'instruction') return reading.columnsWith({ output: field });
  const isChat = !isList && (prompt.field !== 'prompt' || reading.filled(BESIDE_A_CHAT).length > 0);
  return reading.columnsWith({ prompt: prompt.field, completion: field }) + (isChat ? ` ${option('asChat')}` : '');
}

function endsIn(row: Row | SegmentedRow | undefined, text: unknown): boolean {
  if (typeof text !== 'string') return false;
  if (row?.form === 'text') {
    if (row.prompt === undefined) return row.text.includes(text.trim());
    return [row.text, row.text.slice(row.prompt.length)].some((own) => own.trim() === text.trim());
  }
  return row?.form === 'chat' && row.messages.at(-1)?.content === text;
}

/** A number or a truth value under such a name is a score or a verdict, and not an answer. */
const isAnswer = ({ value }: RowField): boolean => typeof value !== 'number' && !isTruthValue(value);

/** `row` is what the other fields give, if they have a form. */
export function checkPreferences(reading: Reading, row?: Row | SegmentedRow): void {
  if (reading.filled(VERDICTS).length === 0) return;
  const [chosen] = reading.filled(CHOSEN).filter(isAnswer);
  const rejected = reading.filled(REJECTED).filter(isAnswer);
  const [first = chosen] = rejected;
  if (!first || row?.form === 'tokens') return;
  // Who maps a side to a field has chosen what to train on, and so has a data set that repeats its chosen side.
  const isChosen = Object.values(reading.options.columns ?? {}).some((name) => /chosen|rejected|preferred/i.test(name));
  if (isChosen || (chosen && endsIn(row, lastText(parsed(chosen))))) return;
  const names = [chosen, rejected[0]].flatMap((side) => side?.name ?? []).join(' and ');
  const flags = chosen ? chosenAlone(chosen, reading) : row && reading.without(...rejected.map(({ field }) => field));
  const fix = flags ? `give ${flags}` : 'write them as "messages"';
  const cause = `the row has ${names}, for preference training with ${option('objective')} dpo or reward`;
  throw badInput(`${cause}. To train on the preferred answers alone, ${fix}`);
}

/** How a field of a row or a message rates the answer, if it does. */
export function isGood(field: string, value: unknown): boolean | undefined {
  const number = numberIn(value);
  if (VERDICTS.has(field)) return isTruthValue(value) ? (number === 1) !== REJECTED.has(field) : undefined;
  if (!RATINGS.has(field)) return undefined;
  if (number === 0 || number === -1 || (typeof value === 'string' && BAD_RATINGS.test(value))) return false;
  return number === 1 ? true : undefined;
}

function checkRatings(reading: Reading, isAnswered: boolean): void {
  // A document's label is its class, and so is one that has a name beside it.
  const hasClass = !isAnswered || reading.layout.keys.some((key) => /^label_(text|name)$/.test(key));
  for (const { field, name, value } of [...reading.filled(RATINGS), ...(isAnswered ? reading.filled(VERDICTS) : [])]) {
    const rating = field === 'label' && hasClass ? undefined : isGood(field, value);
    if (rating) reading.take(field);
    if (rating !== false) continue;
    const cause = `${name} is ${quoted(value)}, which rates the answer as bad, for an objective such as KTO, ${NOT_YET}`;
    const fix = `To train on the good answers alone, add ${option('skipBadRows')}; if it is no rating, give ${reading.without(field)}`;
    throw badInput(`${cause}. ${fix}`);
  }
}

export function checkWeights(reading: Reading, isAnswered: boolean): void {
  for (const { field, name, value } of reading.filled(WEIGHTS)) {
    // A document may have a weight in kilograms, and a row's loss may have been measured.
    if (field === 'weight' && !isAnswered) continue;
    if (!isTruthValue(value) && (field === 'loss' || (field === 'train' && !isAnswered))) continue;
    const weights = [value].flat().map(numberIn);
    if (weights.includes(undefined)) continue;
    reading.take(field);
    if (weights.every((weight) => weight === 1)) continue;
    const skip = weights.every((weight) => weight === 0) ? `Leave such rows out with ${option('skipBadRows')}. ` : '';
    const fix = `${skip}To train on all rows alike, give ${reading.without(field)}`;
    throw badInput(`${name} is ${quoted(value)}, but rows have no weights of their own. ${fix}`);
  }
}

export function checkMedia(reading: Reading, isAnswered: boolean): void {
  const medium = reading
    .filled(MEDIA)
    .find(({ field, value }) => value !== false && value !== 0 && (isAnswered || ATTACHED.includes(field)));
  if (medium) throw refuseMedia(medium, reading);
}

/** Refuses a row whose other fields say that it is not to be trained on as it is. */
export function checkForeignFields(reading: Reading, row: Row | SegmentedRow): void {
  const isAnswered = row.form === 'chat' || (row.form === 'text' && row.prompt !== undefined);
  checkMedia(reading, isAnswered);
  checkPreferences(reading, row);
  checkRatings(reading, isAnswered);
  checkWeights(reading, isAnswered);
}
