// Preference rows. Each side is read as a row of its own, and then the two say where their prompt ends.

import { isDeepStrictEqual } from 'node:util';
import { option } from '../../native/index.js';
import { badInput, quoted } from '../../support/bad-input.js';
import { isRecord } from '../../support/files.js';
import { MASKED } from '../examples.js';
import type { Remark } from '../remarks.js';
import { ANSWERS, chat, listed, PAIR_EXTRAS, REQUESTS, readJoined, requestTurns, withAnswer } from './chats/chats.js';
import { readTurns } from './chats/messages.js';
import type { Turn } from './chats/turns.js';
import { asText, isEmpty, roleIn, structured } from './fields.js';
import { checkMedia, checkWeights, sided } from './foreign-fields.js';
import { type Catalogue, type Form, isFilled, type ReadRow, unreadIn } from './forms.js';
import type { Reading, RowField } from './reading.js';
import type { ChatRow, Row } from './row.js';
import { asIds } from './token-rows.js';

const CHATS = ['messages', 'conversations', 'conversation'];
/** Where a pair's prompt may be. Of several the first counts, since a chat says more than a copy of its question. */
const PROMPT_FIELDS = [...CHATS, ...REQUESTS];
const EXTRAS = [...new Set([...PROMPT_FIELDS, ...PAIR_EXTRAS])];

/** The names of the chosen side and the rejected one. */
type Names = readonly [string, string];

const namesOf = (chosen: string, rejected: string): Names[] =>
  sided([chosen]).map((name, at) => [name, sided([rejected])[at] as string]);

const OTHER_NAMES: readonly Names[] = [
  ...namesOf('chosen', 'rejected').slice(1),
  ...['non_preferred', 'dispreferred', 'rejected'].flatMap((rejected) => namesOf('preferred', rejected)),
  // ms-swift adds the rejected side to a supervised row.
  ...ANSWERS.map((answer): Names => [answer, 'rejected_response']),
  ['messages', 'rejected_messages'],
];

/** How many items two texts or lists start with in common. */
export function sharedLength<T>(a: ArrayLike<T>, b: ArrayLike<T>, equal: (x: T, y: T) => boolean = Object.is): number {
  let length = 0;
  while (length < a.length && length < b.length && equal(a[length] as T, b[length] as T)) length++;
  return length;
}

/** Such a chat beside a pair is a copy of the chosen side. */
const isAnswered = (value: unknown): boolean =>
  Array.isArray(value) && /^(assistant|gpt)$/.test(roleIn(value.at(-1)) ?? '');

/** The field with the prompt. OpenAI's has the messages and the tools in an object. */
function promptIn(reading: Reading, sides: readonly string[]): [Reading, RowField | undefined] {
  const fields = PROMPT_FIELDS.filter((field) => !sides.includes(field) && !isEmpty(reading.peek(field)));
  const field =
    fields.find((one) => one !== 'input' && reading.isMapped(one)) ??
    fields.find((one) => !isAnswered(reading.peek(one))) ??
    fields[0];
  if (field === undefined) return [reading, undefined];
  const given = reading.take(field);
  if (!isRecord(given.value) || !given.value.messages) {
    const isChat = CHATS.includes(field);
    return [reading, listed(isChat ? { ...given, value: structured(given) } : given, reading, field !== 'instruction')];
  }
  const { messages, tools } = given.value;
  return [tools ? reading.including({ tools }) : reading, { ...given, value: messages }];
}

const TRANSCRIPT = /^\s*Human: .*\n\nAssistant:/s;

/** Anthropic's hh-rlhf writes a chat as one text. */
function transcriptTurns(text: string, reading: Reading): Turn[] {
  reading.remark('form', 'has a text of "Human:" and "Assistant:", read as their turns');
  const pieces = `\n\n${text.trimStart()}`.split(/\n\n(Human|Assistant): ?/).slice(1);
  return Array.from({ length: pieces.length / 2 }, (_, at) => ({
    role: pieces[2 * at] === 'Human' ? 'user' : 'assistant',
    content: pieces[2 * at + 1],
    sources: [at],
  }));
}

const isSameTurn = (a: Turn, b: Turn): boolean => a.role === b.role && isDeepStrictEqual(a.content, b.content);

/** Whether a side is a whole chat, with its prompt, and not only what follows the row's. */
function isWhole(side: readonly Turn[], prompt: RowField | undefined, reading: Reading): boolean {
  if (!prompt) return true;
  if (side[0] === undefined || side[0].role === 'assistant') return false;
  if (!Array.isArray(prompt.value)) return true;
  // A list is the chat's start, unless the side repeats a request from it.
  const request = readTurns(prompt, reading).find(({ role }) => role === 'user');
  const own = side.find(({ role }) => role === 'user');
  return request !== undefined && own !== undefined && isSameTurn(request, own);
}

/** A prompt beside whole chats is a copy of their request, as in UltraFeedback. */
function wholeChat(turns: Turn[], from: string, prompt: RowField | undefined, reading: Reading): ChatRow {
  const text = prompt?.value;
  if (prompt && typeof text === 'string' && !turns.some(({ content }) => `${content}`.includes(text.trim()))) {
    const remark = `has ${prompt.name} beside whole chats that do not hold it, so nothing read it`;
    reading.remarks.add({ kind: 'unread', text: remark, mayMatter: true });
  }
  const [system] = Array.isArray(text) && turns[0]?.role !== 'system' ? readTurns(prompt as RowField, reading) : [];
  return chat(system?.role === 'system' ? [system, ...turns] : turns, reading, { from });
}

function answered(asked: Turn[], answer: RowField, from: string, reading: Reading): ChatRow {
  const turns = withAnswer(asked, answer, reading);
  if (!turns.slice(asked.length).some(({ role }) => role === 'assistant')) throw noAnswer(answer.name);
  if (asked.at(-1)?.role === 'assistant' && turns[asked.length]?.role === 'assistant') {
    const fix = "End the prompt with a user's or a tool's turn, and give each answer whole";
    throw badInput(`the prompt ends with the assistant's turn, which ${answer.name} would follow with another. ${fix}`);
  }
  const row = chat(turns, reading, { from, isShareGpt: from === 'conversations', inPrompt: asked.length });
  return { ...row, promptTurns: asked.length + row.messages.length - turns.length };
}

const noAnswer = (name: string): Error =>
  badInput(`${name} has no answer of the assistant's. Leave such rows out with ${option('skipBadRows')}`);

function readSide(given: Reading, names: Names, side: number): Row {
  const sides = names.map((name) => listed(given.take(name), given));
  const answer = sides[side] as RowField;
  const [reading, prompt] = promptIn(given, names);
  if (Array.isArray(answer.value)) {
    const turns = readTurns(answer, reading);
    if (turns.length === 0) throw noAnswer(answer.name);
    if (isWhole(turns, prompt, reading)) return wholeChat(turns, answer.field, prompt, reading);
  } else if (!Array.isArray(prompt?.value)) {
    const start = prompt ? asText(prompt) : '';
    const text = start + asText(answer);
    const isTranscript = TRANSCRIPT.test(text) && (!prompt || /\n\nAssistant:\s*$/.test(start));
    if (isTranscript && reading.options.asChat)
      return chat(transcriptTurns(text, reading), reading, { from: answer.field });
    const isChat = reading.options.asChat || sides.some(({ value }) => Array.isArray(value));
    if (!isChat && (prompt?.field ?? 'prompt') === 'prompt') {
      const row = readJoined(reading, start, asText(answer));
      return prompt ? row : { form: 'text', text };
    }
  }
  if (prompt) return answered(requestTurns(reading, prompt), answer, prompt.field, reading);
  const fix = `Say which field has it with ${option('columns')} prompt=YOUR_NAME, or give both sides as whole chats`;
  throw badInput(`${answer.name} is a text, which needs a prompt to become a turn of a chat. ${fix}`);
}

/** ms-swift's chat ends in the chosen answer, and the rejected one takes its place. */
function readReplaced(reading: Reading, from: string, side: number): Row {
  const [given, rejected] = [reading.take(from), listed(reading.take('rejected_response'), reading)];
  const turns = readTurns(given, reading);
  const asked = turns.slice(0, turns.findLastIndex(({ role }) => role === 'user') + 1);
  if (asked.length === turns.length) throw noAnswer(given.name);
  // A text stands for the last turn, and messages for all that follow the last request.
  const start = Array.isArray(rejected.value) ? asked : turns.slice(0, -1);
  if (side === 1) return answered(start, rejected, from, reading);
  const row = chat(turns, reading, { from, isShareGpt: from === 'conversations', inPrompt: start.length });
  return { ...row, promptTurns: start.length + row.messages.length - turns.length };
}

const ID_NAMES: Names = ['chosen_ids', 'rejected_ids'];

/** TRL's tokenized rows: the answers after `prompt_ids`, or else whole sequences. */
function readIds(reading: Reading, side: number): Row {
  const sides = ID_NAMES.map((name) => asIds(reading.take(name)));
  const [chosen = [], rejected = []] = sides;
  const own = sides[side] ?? [];
  if (own.length === 0) throw noAnswer(quoted(ID_NAMES[side]));
  const hasPrompt = !isEmpty(reading.peek('prompt_ids'));
  const prompt = hasPrompt ? asIds(reading.take('prompt_ids')) : [];
  const masked = hasPrompt
    ? prompt.length
    : Math.min(sharedLength(chosen, rejected), ...sides.map(({ length }) => length - 1));
  const tokens = [...prompt, ...own];
  return { form: 'tokens', tokens, labels: tokens.map((id, at) => (at < masked ? MASKED : id)) };
}

/** A truth value under such a name is a verdict on one answer. */
const isSide = (value: unknown): boolean => typeof value !== 'boolean';

function catalogueOf(side: number): Catalogue {
  const named = (names: Names): Form => ({
    required: names,
    optional: EXTRAS,
    fits: isSide,
    read: (reading) => readSide(reading, names, side),
  });
  const replacing = (from: string): Form => ({
    required: [from, 'rejected_response'],
    optional: PAIR_EXTRAS,
    read: (reading) => readReplaced(reading, from, side),
  });
  return {
    standard: [
      named(['chosen', 'rejected']),
      { required: ID_NAMES, optional: ['prompt_ids'], fits: isFilled, read: (reading) => readIds(reading, side) },
    ],
    others: [...OTHER_NAMES.map(named), ...CHATS.map(replacing)],
    mainFields: 'prompt, chosen, rejected, margin, messages, instruction, input, system, history, tools',
    checkForeign(reading) {
      checkMedia(reading, true);
      checkWeights(reading, true);
    },
    // The scores by which the sides were chosen are no part of them.
    unreadIn: (reading, row) =>
      unreadIn(reading, row).map((remark) =>
        /chosen|rejected/i.test(remark.field ?? '') ? { kind: remark.kind, text: remark.text } : remark,
      ),
  };
}

/** The forms of the chosen side, and of the rejected one. */
export const SIDES: readonly Catalogue[] = [0, 1].map(catalogueOf);

export interface Pair {
  readonly sequences: readonly ReadRow[];
  /** Whether the same text comes before both sides' first targets. */
  readonly sharesPrompt: boolean;
}

/** As in TRL, the prompt is what the texts start with in common, and a space goes with the word after it. */
function sharedPrompt(chosen: string, rejected: string): string {
  return chosen.slice(0, sharedLength(chosen, rejected)).replace(/[ \uD800-\uDBFF]$/, '');
}

const OWN_PROMPTS: Remark = {
  kind: 'form',
  text: 'has sides that differ before their answers, so that each answers a prompt of its own',
  mayMatter: true,
};

const NO_PROMPT: Remark = {
  kind: 'form',
  text: 'has no prompt, since its sides start differently',
  hint: `has no prompt, since its sides start differently. If a field holds one, give ${option('columns')} prompt=YOUR_NAME`,
  mayMatter: true,
};

function chatPair(sides: readonly ReadRow[], rows: readonly [ChatRow, ChatRow]): Pair {
  const lastAnswers = rows.map(({ messages }) => messages.findLastIndex(({ role }) => role === 'assistant'));
  const shared = sharedLength(rows[0].messages, rows[1].messages, isDeepStrictEqual);
  // A chat that is the start of the other keeps its last answer.
  const promptEnd = rows[0].promptTurns ?? rows[1].promptTurns ?? Math.min(shared, ...lastAnswers);
  const firstAnswers: number[] = [];
  const sequences = rows.map((row, side) => {
    const contextTurns = new Set([...(row.contextTurns ?? []), ...Array(Math.max(0, promptEnd)).keys()]);
    const first = row.messages.findIndex(({ role }, at) => role === 'assistant' && at > 0 && !contextTurns.has(at));
    if (first < 0) throw noAnswer(`the ${side === 0 ? 'chosen' : 'rejected'} side, after its prompt,`);
    firstAnswers.push(first);
    return { ...(sides[side] as ReadRow), row: { ...row, contextTurns } };
  });
  if (firstAnswers.some((first) => first > shared))
    return {
      sequences: sequences.map((one) => ({ ...one, remarks: [...one.remarks, OWN_PROMPTS] })),
      sharesPrompt: false,
    };
  const isOneTurn = firstAnswers.every((first, side) => first === firstAnswers[0] && first === lastAnswers[side]);
  return { sequences, sharesPrompt: isOneTurn };
}

/** Masks the prompt of sides that came without one. */
export function pairOf(sides: readonly [ReadRow, ReadRow]): Pair {
  const [{ row: chosen }, { row: rejected }] = sides;
  if (chosen.form === 'chat' && rejected.form === 'chat') return chatPair(sides, [chosen, rejected]);
  if (chosen.form === 'tokens') return { sequences: sides, sharesPrompt: false };
  if (chosen.form !== 'text' || rejected.form !== 'text')
    throw badInput('one side is a chat and the other a text. Write both in the same form');
  const prompt = chosen.prompt ?? sharedPrompt(chosen.text, rejected.text);
  const remarks = prompt.trim() === '' ? [NO_PROMPT] : [];
  const sequences = sides.map((side) => ({
    ...side,
    row: { ...side.row, prompt },
    remarks: [...side.remarks, ...remarks],
  }));
  return { sequences, sharesPrompt: true };
}
