// Rows as prompts to sample from. A supervised row gives the prompt of its last answer.

import { option } from '../../native/index.js';
import { badInput } from '../../support/bad-input.js';
import { lastExchangeOf } from '../examples.js';
import type { Remark } from '../remarks.js';
import {
  CHAT_EXTRAS,
  CONTEXT,
  chat,
  listed,
  ONLY_IN_CHATS,
  PAIR_EXTRAS,
  REQUESTS,
  requestTurns,
} from './chats/chats.js';
import { TURN_MASKS } from './chats/marks.js';
import { readTurns } from './chats/messages.js';
import { asText } from './fields.js';
import { checkMedia } from './foreign-fields.js';
import { type Catalogue, type Form, isFilled, isNoSetting, listsObjects, OTHER_CHATS } from './forms.js';
import type { Reading } from './reading.js';
import type { Row, SegmentedRow } from './row.js';
import { asIds, readSegments, readTokens, TOKEN_EXTRAS } from './token-rows.js';

const empty = (): Error => badInput(`the prompt is empty. Leave such rows out with ${option('skipBadRows')}`);

function tokenPrompt(tokens: readonly number[]): Row {
  if (tokens.length === 0) throw empty();
  return { form: 'tokens', tokens, labels: tokens };
}

function readIds(reading: Reading): Row {
  const { tokens, labels } = readTokens(reading);
  const exchange = lastExchangeOf({ tokens: Int32Array.from(tokens), labels: Int32Array.from(labels) });
  return tokenPrompt(tokens.slice(0, exchange?.prompt.length));
}

function readStartOfSegments(reading: Reading): SegmentedRow {
  const { segments } = readSegments(reading);
  const answerEnd = segments.findLastIndex(({ isTarget }) => isTarget);
  const start = segments.slice(0, answerEnd < 0 ? undefined : answerEnd);
  const prompt = start.slice(0, start.findLastIndex(({ isTarget }) => !isTarget) + 1);
  if (prompt.every(({ text }) => text === '')) throw empty();
  return { form: 'segments', segments: prompt };
}

function readUnanswered(reading: Reading, from: string): Row {
  const turns = readTurns(reading.take(from), reading);
  const asked = turns.slice(0, turns.findLastIndex(({ role }) => role !== 'assistant') + 1);
  if (asked.length === 0) throw empty();
  if (asked.length < turns.length) reading.remark('form', 'ends in an answer, which is left out of its prompt');
  return chat(asked, reading, { from, isShareGpt: from === 'conversations', isPrompt: true });
}

/** Fields that shape a chat's prompt, and that a plain text would lose. */
const OF_CHATS: ReadonlySet<string> = new Set(
  [...ONLY_IN_CHATS].filter((field) => !CONTEXT.has(field) && !TURN_MASKS.has(field) && field !== 'reasoning_content'),
);

function textPrompt(text: string, reading: Reading): Row {
  for (const { field, name, value } of reading.filled(OF_CHATS)) {
    if (typeof value === 'string' && text.includes(value.trim())) continue;
    const fix = `Add ${option('asChat')}, or keep it out of the prompt with ${reading.without(field)}`;
    throw badInput(`the row has ${name}, which has no place in a prompt of plain text. ${fix}`);
  }
  return { form: 'text', prompt: text, text };
}

function readRequest(reading: Reading, from: string): Row {
  const request = listed(reading.take(from), reading, from !== 'instruction');
  const isText = !Array.isArray(request.value);
  if (isText && (from === 'prompt' || from === 'text') && !reading.options.asChat) {
    if (request.value === '') throw empty();
    return textPrompt(asText(request), reading);
  }
  const turns = requestTurns(reading, request);
  if (turns.every(({ content }) => content === '')) throw empty();
  if (turns.at(-1)?.role === 'assistant')
    reading.remark('form', 'ends in the start of an answer, which the model goes on with');
  else if (isText && from !== 'prompt') reading.remark('form', `has ${request.name}, read as a user's turn`);
  return chat(turns, reading, { from, isPrompt: true });
}

const chatIn = (field: string, fits: Form['fits']): Form => ({
  required: [field],
  optional: CHAT_EXTRAS,
  fits,
  read: (reading) => readUnanswered(reading, field),
});

/** The answer's field is known so that the same `columns` serve here and in supervised tuning. */
const requestIn = (field: string, answer?: string): Form => ({
  required: [field],
  optional: answer ? [answer, ...PAIR_EXTRAS] : PAIR_EXTRAS,
  fits: isNoSetting,
  read: (reading) => readRequest(reading, field),
});

/** Other fields are the reward's. Only a passage may have been meant for the prompt. */
function passagesLeft(reading: Reading, row: Row | SegmentedRow): Remark[] {
  const said = row.form === 'chat' ? row.messages.map(({ content }) => `${content}`) : 'text' in row ? [row.text] : [];
  const unread = reading.unread().flatMap(({ remark }) => remark.field ?? []);
  return reading
    .filled(CONTEXT)
    .filter(({ field }) => unread.includes(reading.layout.keyOf.get(field) ?? ''))
    .filter(({ value }) => typeof value === 'string' && !said.some((text) => text.includes(value.trim())))
    .map(({ name }) => ({ kind: 'unread', text: `has ${name}, which is no part of its prompt`, mayMatter: true }));
}

export const PROMPTS: Catalogue = {
  standard: [
    { required: ['input_ids'], optional: TOKEN_EXTRAS, fits: isFilled, read: readIds },
    chatIn('messages', isFilled),
    chatIn('conversations', isFilled),
    requestIn('prompt', 'completion'),
    requestIn('instruction', 'output'),
  ],
  others: [
    { required: ['prompt_ids'], optional: [], read: (reading) => tokenPrompt(asIds(reading.take('prompt_ids'))) },
    { required: ['segments'], optional: [], fits: listsObjects, read: readStartOfSegments },
    ...OTHER_CHATS.map((field) => chatIn(field, listsObjects)),
    ...REQUESTS.filter((field) => field !== 'input').map((field) => requestIn(field)),
    chatIn('input', listsObjects),
    requestIn('input'),
    requestIn('text'),
  ],
  mainFields: 'prompt, messages, instruction, input, context, system, tools, input_ids',
  checkForeign: (reading) => checkMedia(reading, true),
  unreadIn: passagesLeft,
};
