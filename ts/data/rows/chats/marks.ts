// Other trainers' ways to say which turns are trained.

import { option } from '../../../native/index.js';
import { badInput, quoted } from '../../../support/bad-input.js';
import { isRecord } from '../../../support/files.js';
import { plainName } from '../../remarks.js';
import { asList, type Field, isEmpty, isTruthValue, numberIn, structured } from '../fields.js';
import { isGood } from '../foreign-fields.js';
import type { Reading } from '../reading.js';

export interface Mark {
  readonly trains: boolean;
  /** The field that says so. */
  readonly key: string;
  readonly value: unknown;
  /** What has that field. */
  readonly owner: string;
}

/** 1 trains a turn and 0 does not: OpenAI's, Axolotl's, ms-swift's, Tinker's and slime's, and their like. */
const TRAINS: ReadonlySet<string> = new Set([
  ...['weight', 'train', 'training', 'loss', 'loss_scale', 'trainable', 'step_loss_mask'],
  ...['loss_mask', 'loss_weight', 'train_on', 'train_on_turn', 'compute_loss', 'has_loss', 'output_with_loss', 'learn'],
]);
/** The other way round, as in torchtune. */
const MASKS: ReadonlySet<string> = new Set(['masked', 'mask', 'is_mask', 'is_masked', 'no_loss', 'ignore_loss']);
/** Axolotl's ranges of characters. */
const RANGES: ReadonlySet<string> = new Set([
  ...['train_detail', 'train_details', 'training_detail', 'training_details'],
  ...['reasoning_train_detail', 'reasoning_training_detail'],
]);

export const isMark = (key: string): boolean => TRAINS.has(key) || MASKS.has(key) || RANGES.has(key);

/** Refuses zeros and ones that nothing read, under a name that sounds like a mark's. */
export function checkIsNoMark(key: string, { name, value }: Field, reading: Reading): void {
  if (![value].flat().every((flag) => numberIn(flag) === 0 || numberIn(flag) === 1)) return;
  if (key === 'attention_mask' || !/(^|_)(loss|train|trainable|mask|masked|weight)s?(_|$)/.test(plainName(key))) return;
  const fix = `Write "weight": 0 in each answer to leave out, or if it is no mark give ${reading.without(key)}`;
  throw badInput(`${name} may say what is trained, but is no mark that Shardline knows. ${fix}`);
}

export const WHOLE_TURNS = `Only whole turns can be trained or left out. Write "weight": 0 in place of the turn's marks, or leave such rows out with ${option('skipBadRows')}`;

/** Whether `--train-on all` is given, which sets every mark aside. One that would have left something out gets a hint. */
function isOverridden(key: string, trains: boolean, reading: Reading): boolean {
  if (reading.options.trainOn !== 'all') return false;
  const text = `has text that "${key}" leaves out or weighs, which is trained like the rest`;
  const hint = `has text that "${key}" leaves out or weighs, which ${option('trainOn')} all trains like the rest`;
  if (!trains) reading.remarks.add({ kind: 'unread', text, hint, mayMatter: true });
  return true;
}

/** `length` is that of the text that ranges refer to. */
function rangesTrain(field: Field, length: number): boolean {
  const ranges = asList(field, 'ranges').filter((range) => !isRecord(range) || numberIn(range.train) !== 0);
  const spans = ranges.map((range) => (isRecord(range) ? [range.begin_offset, range.end_offset].map(numberIn) : []));
  let covered = 0;
  // A range includes its end.
  for (const [begin = Number.NaN, end = Number.NaN] of spans.sort(([a = 0], [b = 0]) => a - b))
    if (begin <= covered) covered = Math.max(covered, end + 1);
  if (ranges.length === 0 || covered >= length) return ranges.length > 0;
  throw badInput(`${field.name} trains only a part of the turn. ${WHOLE_TURNS}`);
}

function flagOf(key: string, { name, value }: Field, reading: Reading): boolean {
  const numbers = [value].flat().map(numberIn);
  const [number] = numbers;
  if (numbers.some((other) => other !== number)) throw badInput(`${name} differs within the turn. ${WHOLE_TURNS}`);
  if (number !== 0 && number !== 1) {
    const fix = `Write 0 or 1, or train on every answer, even one that "${key}" leaves out, with ${reading.without(key)}`;
    throw badInput(`${name} is ${quoted(value)}, but a turn is either trained in full or not at all. ${fix}`);
  }
  if (key === 'mask' && !isTruthValue(value))
    throw badInput(`${name} is ${quoted(value)}, which trainers read in opposite ways. Write "weight": 0 or 1 instead`);
  return (number === 1) !== MASKS.has(key);
}

/** The mark that one field of a turn or a part gives. `text` is what it is about. */
export function markOf(owner: string, key: string, value: unknown, text: string, reading: Reading): Mark | undefined {
  if (isEmpty(value) || reading.ignores(key)) return undefined;
  if (isOverridden(key, numberIn(value) === Number(!MASKS.has(key)), reading)) return undefined;
  const field = { name: `"${key}" in ${owner}`, value };
  // Python counts code points.
  const trains = RANGES.has(key) ? rangesTrain(field, [...text].length) : flagOf(key, field, reading);
  return { trains, key, value, owner };
}

/** The mark of a part or a call. */
export function markIn(owner: string, part: unknown, text: string, reading: Reading): Mark | undefined {
  const fields = Object.entries(isRecord(part) ? part : {}).filter(([key]) => isMark(key));
  return fields.map(([key, value]) => markOf(owner, key, value, text, reading)).reduce(bothMarks, undefined);
}

/** The mark of a turn that two marks are about. */
export function bothMarks(first: Mark | undefined, second: Mark | undefined): Mark | undefined {
  if (!first || !second || first.trains === second.trains) return first ?? second;
  // ms-swift scales only a loss that there is.
  if (first.owner === second.owner && [first.key, second.key].sort().join() === 'loss,loss_scale')
    return first.trains ? second : first;
  const [one, other] = [first, second].map(({ key, owner }) => `"${key}" in ${owner}`);
  throw badInput(`${one} and ${other} disagree on whether one turn is trained. ${WHOLE_TURNS}`);
}

/** The mark of a turn that is made of parts, of which one without a mark is trained. */
export function markOfParts(marks: readonly (Mark | undefined)[]): Mark | undefined {
  const mark = marks.reduce(bothMarks, undefined);
  if (mark?.trains === false && marks.includes(undefined))
    throw badInput(`"${mark.key}" in ${mark.owner} leaves out only a part of its turn. ${WHOLE_TURNS}`);
  return mark;
}

/** The mark of a field that rates an answer. NeMo's SteerLM has a list of ratings in `label`, which its prompt states. */
export function ratingOf(owner: string, key: string, value: unknown, reading: Reading): Mark | undefined {
  if (reading.ignores(key)) return undefined;
  if (key === 'label' && typeof value === 'string' && /^\w+:\s*\d/.test(value)) {
    const cause = `"label" in ${owner} rates the answer for SteerLM, an objective that Shardline does not have`;
    throw badInput(`${cause}. To train on every answer, whatever its rating, give ${reading.without('label')}`);
  }
  const trains = isGood(key, value);
  return trains === undefined || isOverridden(key, trains, reading) ? undefined : { trains, key, value, owner };
}

export interface MarkedTurn {
  readonly role: string;
  mark?: Mark;
  /** The entries of the row's list that it was made from. */
  readonly sources: number[];
}

/** Lists beside a chat, with a 0 or a 1 for each message or for each answer. */
export const TURN_MASKS: ReadonlySet<string> = new Set([
  ...['loss_mask', 'loss_masks', 'step_loss_mask', 'message_loss_mask', 'turn_mask', 'train_mask'],
  ...['weights', 'loss_weights', 'message_weights', 'turn_weights'],
]);

/** NeMo's `mask` names the roles that are not trained. */
function applyRoleMask(turns: readonly MarkedTurn[], reading: Reading): void {
  if (!reading.peek('mask') || isEmpty(reading.peek('mask'))) return;
  const { name, value } = reading.take('mask');
  const given = [structured({ name, value })].flat();
  if (!given.every((role) => typeof role === 'string')) {
    const mapping = reading.columnsWith({ loss_mask: 'mask' });
    const fix = `If a 1 in it marks a turn to train, give ${mapping}; to train on every answer, ${reading.without('mask')}`;
    throw badInput(`${name} may mark the turns to train or those to leave out. ${fix}`);
  }
  const roles = given.flatMap((list) => list.toLowerCase().split(',')).map((role) => role.trim());
  if (!roles.some((role) => ['assistant', 'gpt', 'bot', 'model'].includes(role))) return;
  if (isOverridden('mask', false, reading)) return;
  const masksUser = roles.includes('user') || roles.includes('human');
  for (const turn of turns) {
    if (turn.role !== 'assistant' && turn.role !== 'user') continue;
    const trains = turn.role === 'user' && !masksUser;
    turn.mark = bothMarks(turn.mark, { trains, key: 'mask', value, owner: 'the row' });
  }
}

/** Puts the marks that stand beside a chat on its turns. */
export function applyRowMarks(turns: readonly MarkedTurn[], reading: Reading): void {
  applyRoleMask(turns, reading);
  for (const { field } of reading.filled(TURN_MASKS)) {
    const given = reading.take(field);
    const flags = asList(given, 'zeros and ones');
    const entries = (turns.at(-1)?.sources.at(-1) ?? 0) + 1;
    const answers = turns.filter(({ role }) => role === 'assistant');
    const isForEach = flags.length === entries;
    if (!isForEach && flags.length !== answers.length) {
      const fix = `Give it one for each message or for each answer, or train on every answer with ${reading.without(field)}`;
      const sizes = `${flags.length} entries, but the chat has ${entries} messages and ${answers.length} answers`;
      throw badInput(`${given.name} has ${sizes}. ${fix}`);
    }
    for (const [place, turn] of (isForEach ? turns : answers).entries())
      for (const at of isForEach ? turn.sources : [place])
        turn.mark = bothMarks(turn.mark, markOf(`the row, at ${at},`, field, flags[at], '', reading));
  }
}

/** Marks on the turns of others than the assistant cannot be followed one by one. */
function checkOtherTurns(turns: readonly MarkedTurn[]): void {
  // In slime that mark only ever takes targets away.
  const others = turns.filter(({ role, mark }) => role !== 'assistant' && mark && mark.key !== 'step_loss_mask');
  const asked = others.find(({ mark }) => mark?.trains);
  if (!asked?.mark) return;
  const { key, owner } = asked.mark;
  const leavesOut = turns.some(({ mark }) => mark?.trains === false);
  const fix = leavesOut ? '' : `, or train on every turn, whatever its mark, with ${option('trainOn')} all`;
  const cause = `"${key}" in ${owner} asks to train a turn of ${quoted(asked.role)}`;
  throw badInput(`${cause}, but only the assistant's turns can be chosen one by one. Remove that mark${fix}`);
}

/** The places of the assistant's turns that their marks leave out. */
export function markedOut(turns: readonly MarkedTurn[], reading: Reading): number[] {
  if (!turns.some(({ mark }) => mark)) return [];
  checkOtherTurns(turns);
  return turns.flatMap(({ role, mark }, at) => {
    if (role !== 'assistant' || mark?.trains !== false) return [];
    const { key, value, owner } = mark;
    const isOpenAis = (key === 'weight' && value === 0) || (key === 'train' && value === false);
    // The kinds tell the marks that have always been followed from the others, which a resume has to name.
    if (isOpenAis && !owner.startsWith('the '))
      reading.remark('context', `has an answer that is only context, by "${key}": ${value}`);
    else reading.remark('masked', `has an answer that is only context, by "${key}"`);
    return at;
  });
}
