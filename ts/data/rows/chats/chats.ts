// Rows that are chats, or a request and its answer, with the fields that may stand beside them.

import { option } from '../../../native/index.js';
import { badInput, quoted } from '../../../support/bad-input.js';
import { isRecord } from '../../../support/files.js';
import { holdsAPart } from '../../remarks.js';
import { asList, asText, checkUnicode, type Field, isEmpty, isMessagesAsJson, roleIn, structured } from '../fields.js';
import type { Reading, RowField } from '../reading.js';
import type { ChatRow, Row } from '../row.js';
import { applyRowMarks, markedOut, TURN_MASKS } from './marks.js';
import { asMessage, checkCount, readTurns } from './messages.js';
import { textIn } from './parts.js';
import { OTHER_TOOL_FIELDS, readTools } from './tools.js';
import type { Turn } from './turns.js';

const SYSTEM = new Set(['system', 'system_prompt', 'system_message', 'system_instruction', 'preamble']);
/** OpenAI's Responses have `instructions` beside their `input`. */
const RESPONSES_SYSTEM = new Set([...SYSTEM, 'instructions']);
const TEMPLATE_ARGS = new Set(['chat_template_kwargs', 'chat_template_args', 'template_kwargs']);
export const CONTEXT = new Set(['input', 'context']);

/** Names that mean a request or its answer wherever they stand together. `input` is last, as it may be a passage. */
export const REQUESTS = ['instruction', 'question', 'query', 'prompt', 'problem', 'user', 'input_text', 'input'];
/** A worked `solution` comes before the bare `answer` that it ends in. */
export const ANSWERS = ['response', 'output', 'completion', 'solution', 'answer', 'assistant', 'output_text'];
const ANSWER_SET = new Set(ANSWERS);

/** The fields that any chat may have beside it. */
export const CHAT_EXTRAS = [
  ...[...RESPONSES_SYSTEM, 'tools', ...OTHER_TOOL_FIELDS, ...TEMPLATE_ARGS],
  ...['context', 'documents', 'reasoning_content', 'mask', ...TURN_MASKS],
];
/** And those of a request with its answer. */
export const PAIR_EXTRAS = ['input', 'history', ...CHAT_EXTRAS];

export const ONLY_IN_CHATS = new Set([
  ...[...SYSTEM, ...CONTEXT, 'history', 'reasoning_content', 'tools', ...OTHER_TOOL_FIELDS],
  ...[...TEMPLATE_ARGS, ...TURN_MASKS],
]);

function withSystem(turns: Turn[], reading: Reading, names: ReadonlySet<string>): Turn[] {
  const system = reading.agreed(names, ({ name, value }) => textIn(name, value, reading));
  if (!system?.value) return turns;
  const [first] = turns;
  if (first?.role === 'system' && `${first.content}`.includes(system.value.trim())) return turns;
  if (first?.role === 'system' && first.content !== '') {
    const fix = `Put both in that turn, or keep only the turn with ${reading.without(system.field)}`;
    throw badInput(`the row has ${system.name}, but its chat opens with another system turn. ${fix}`);
  }
  if (system.field !== 'system' || first?.role === 'system')
    reading.remark('joined', `has ${system.name}, read as its system turn`);
  if (first?.role !== 'system') return [{ role: 'system', content: system.value, sources: [] }, ...turns];
  first.content = system.value;
  return turns;
}

function addReasoning(last: Turn | undefined, reading: Reading): void {
  if (last?.role !== 'assistant' || last.reasoning || isEmpty(reading.peek('reasoning_content'))) return;
  const field = reading.take('reasoning_content');
  const reasoning = textIn(field.name, field.value, reading);
  if (`${last.content}`.includes(reasoning.trim())) return;
  last.reasoning = reasoning;
  reading.remark('renamed', `has ${field.name}, read as the reasoning of its answer`);
}

/** A switch or a setting may have the name of a part, as `reasoning` has in Nemotron's rows and OpenAI's Responses. */
const isSetting = (value: unknown): boolean =>
  typeof value === 'boolean' || value === 'on' || value === 'off' || (isRecord(value) && 'effort' in value);

/** Only the user knows whether such a field holds the answer's reasoning, or a judge's. */
const mayBeReasoning = (name: string, value: unknown): boolean =>
  /(^|_)(reasoning|thinking|thought|cot|rationale)s?$/i.test(name) && typeof value === 'string' && !isSetting(value);

/** Nothing says which of several messages a passage goes with. */
function checkNoPassageIsLeft(turns: readonly Turn[], reading: Reading, from: string): void {
  for (const { field, name, value } of reading.filled(CONTEXT)) {
    const passages = [value].flat().filter((passage) => typeof passage === 'string');
    const isHeld = (passage: string) =>
      turns.some(({ content }) => typeof content === 'string' && content.includes(passage.trim()));
    if (field === from || passages.length === 0 || isHeld(passages[0] ?? '')) continue;
    const fix = `Put it into the message that it belongs to, or train without it with ${reading.without(field)}`;
    throw badInput(`the row has ${name} beside its messages, none of which holds it. ${fix}`);
  }
}

/** Arguments of `apply_chat_template` that would make another chat of the row, or a prompt. */
const NOT_VARIABLES = ['messages', 'conversation', 'chat_template', 'add_generation_prompt', 'continue_final_message'];

/** The object is changed in place, where its numbers keep their spelling. */
function asVariables(field: Field): Record<string, unknown> {
  const given = structured(field);
  if (!isRecord(given)) throw badInput(`${field.name} is ${quoted(given)}, but must be an object of variables`);
  for (const [key, value] of Object.entries(given)) {
    if (value && NOT_VARIABLES.includes(key))
      throw badInput(`${field.name} sets "${key}", which is not a variable that a row can give. Remove it`);
    if (value === null || key === 'tokenize' || NOT_VARIABLES.includes(key)) delete given[key];
  }
  checkUnicode(field.name, given);
  return given;
}

function readTemplateArgs(reading: Reading): Record<string, unknown> | undefined {
  const given = reading.agreed(TEMPLATE_ARGS, asVariables);
  let variables = given?.value;
  if (given) reading.remark('arguments', `gives the template the variables in ${given.name}`);
  const documents = reading.peek('documents');
  if (Array.isArray(documents) && documents.length > 0 && documents.every(isRecord) && !variables?.documents) {
    checkUnicode(reading.take('documents').name, documents);
    variables = Object.assign(variables ?? {}, { documents });
    reading.remark('arguments', 'gives the template its "documents"');
  }
  return variables;
}

interface ChatOptions {
  readonly isShareGpt?: boolean;
  /** How many of the turns stand in the prompt. */
  readonly inPrompt?: number;
  /** The field that holds the turns, or the request. */
  readonly from: string;
  /** The turns are a prompt, so fields about answers mean nothing, and a passage beside them may be for a reward. */
  readonly isPrompt?: boolean;
}

export function chat(given: Turn[], reading: Reading, options: ChatOptions): ChatRow {
  const { from, isShareGpt = false, inPrompt = 0, isPrompt = false } = options;
  if (given.length === 0) throw badInput('the chat has no messages. Remove the row');
  checkCount(given.length);
  if (!isPrompt) {
    addReasoning(given.at(-1), reading);
    applyRowMarks(given, reading);
  }
  const turns = withSystem(given, reading, from === 'input' ? RESPONSES_SYSTEM : SYSTEM);
  if (!isPrompt) checkNoPassageIsLeft(turns, reading, from);
  const context = isPrompt ? [] : markedOut(turns, reading);
  const promptEnd = reading.options.trainOn === 'all' ? 0 : inPrompt + turns.length - given.length;
  for (let at = 0; at < promptEnd; at++) {
    if (turns[at]?.role !== 'assistant' || turns[at]?.mark) continue;
    reading.remark('masked', 'has an answer in its prompt, which is only context');
    context.push(at);
  }
  let tools = readTools(reading, isShareGpt);
  const templateArgs = readTemplateArgs(reading);
  if (templateArgs && 'tools' in templateArgs) {
    if (tools?.length) throw badInput('the row has tools both beside its chat and among its variables. Remove one');
    tools = asList({ name: '"tools" among the variables', value: templateArgs.tools }, 'tools');
    delete templateArgs.tools;
  }
  const contextTurns = context.length > 0 ? new Set(context) : undefined;
  return { form: 'chat', messages: turns.map(asMessage), tools, contextTurns, templateArgs };
}

export function readChat(reading: Reading, from: string): Row {
  if (from !== 'messages' && from !== 'conversations') reading.remark('form', `has "${from}", read as its messages`);
  const field = reading.take(from);
  const turns = readTurns(field, reading);
  const [answer] = turns.length > 0 && turns.at(-1)?.role !== 'assistant' ? reading.filled(ANSWER_SET) : [];
  if (answer) {
    const reasoning = reading.layout.keys.find((key) => reading.row[key] && mayBeReasoning(key, reading.row[key]));
    const sides = { prompt: from, completion: answer.field };
    const mapping = reading.columnsWith(reasoning ? { ...sides, reasoning_content: reasoning } : sides);
    const fix = `If that is its answer${reasoning ? `, reasoned in ${quoted(reasoning)}` : ''}, give ${mapping}; if not, give ${reading.without(answer.field)}`;
    throw badInput(`${field.name} ends without an answer, and the row has ${answer.name}. ${fix}`);
  }
  return chat(turns, reading, { from, isShareGpt: from === 'conversations' });
}

function earlierTurns(reading: Reading): Turn[] {
  const history = reading.take('history');
  if (history.value === undefined || history.value === '') return [];
  const pairs = asList(history, '[request, answer] pairs');
  if (pairs.every(isRecord)) return readTurns({ ...history, value: pairs }, reading);
  checkCount(2 * pairs.length);
  return pairs.flatMap((pair, at) => {
    const name = `${history.name}[${at}]`;
    if (!Array.isArray(pair) || pair.length !== 2) throw badInput(`${name} must be a pair: [request, answer]`);
    return ['user', 'assistant'].map((role, side) => ({
      role,
      content: asText({ name, value: pair[side] }),
      sources: [2 * at + side],
    }));
  });
}

function passageOf({ field, name, value }: RowField, reading: Reading): string {
  const passages = [value].flat();
  if (passages.every((passage) => typeof passage !== 'object'))
    return passages.map((passage) => asText({ name, value: passage })).join('\n\n');
  const fix = `Write it as a string, or train without it with ${reading.without(field)}`;
  throw badInput(`${name} is ${quoted(value)}, but must be text to become a part of the request. ${fix}`);
}

/** The request, and after a blank line each passage that goes with it. */
function requestOf(request: RowField, reading: Reading): string {
  const parts = [asText(request)];
  const isAlpaca = request.field === 'instruction';
  if (isAlpaca && reading.peek('input') !== undefined) parts.push(passageOf(reading.take('input'), reading));
  for (const { field, name } of reading.filled(CONTEXT)) {
    if (field === request.field || (isAlpaca && field === 'input')) continue;
    const passage = passageOf(reading.take(field), reading);
    if (parts.some((part) => part.includes(passage.trim()))) continue;
    reading.remark('joined', `has ${name}, which follows its request`);
    parts.push(passage);
  }
  return parts.filter((part) => part !== '').join('\n\n');
}

/** A field as a list if it holds messages, which `mayBeJson` lets it do in a string. */
export function listed(field: RowField, reading: Reading, mayBeJson = true): RowField {
  if (roleIn(field.value)) return { ...field, value: [field.value] };
  if (!mayBeJson || !isMessagesAsJson(field.value)) return field;
  reading.remark('renamed', `has JSON in ${field.name}, read as messages`);
  return { ...field, value: structured(field) };
}

/** The two sides of a pair, each as a list if it holds messages. */
function sidesOf(reading: Reading, from: string, to: string): [RowField, RowField] {
  const sides = [reading.take(from), reading.take(to)];
  const isInStrings = from !== 'instruction' && isMessagesAsJson(sides[0]?.value);
  return sides.map((side) => listed(side, reading, isInStrings)) as [RowField, RowField];
}

const nextSource = (turns: readonly Turn[]): number => (turns.at(-1)?.sources.at(-1) ?? -1) + 1;

/** The turns of a request, after those of the row's history. */
export function requestTurns(reading: Reading, request: RowField): Turn[] {
  const turns = earlierTurns(reading);
  if (turns.length > 0 && request.field !== 'instruction') reading.remark('joined', 'has "history" before its request');
  if (Array.isArray(request.value)) return turns.concat(readTurns(request, reading, nextSource(turns)));
  return [...turns, { role: 'user', content: requestOf(request, reading), sources: [nextSource(turns)] }];
}

export function withAnswer(turns: readonly Turn[], answer: RowField, reading: Reading): Turn[] {
  if (Array.isArray(answer.value)) return turns.concat(readTurns(answer, reading, nextSource(turns)));
  return [...turns, { role: 'assistant', content: asText(answer), sources: [nextSource(turns)] }];
}

function readExchange(reading: Reading, request: RowField, answer: RowField): ChatRow {
  const turns = requestTurns(reading, request);
  // Alpaca's trainers train on the answers in its history.
  const inPrompt = request.field === 'prompt' || Array.isArray(request.value) ? turns.length : 0;
  return chat(withAnswer(turns, answer, reading), reading, { from: request.field, inPrompt });
}

export function readJoined(reading: Reading, prompt: string, completion: string): Row {
  const text = prompt + completion;
  for (const { field, name, value } of reading.filled(ONLY_IN_CHATS)) {
    if (typeof value === 'string' && text.includes(value.trim())) continue;
    const fix = `Add ${option('asChat')}, or train without it with ${reading.without(field)}`;
    throw badInput(`the row has ${name}, which has no place where prompt and completion are joined as text. ${fix}`);
  }
  return { form: 'text', prompt, text };
}

export function readPair(reading: Reading): Row {
  const [prompt, completion] = sidesOf(reading, 'prompt', 'completion');
  const isText = !reading.options.asChat && !Array.isArray(prompt.value) && !Array.isArray(completion.value);
  return isText ? readJoined(reading, asText(prompt), asText(completion)) : readExchange(reading, prompt, completion);
}

export const readAlpaca = (reading: Reading): Row =>
  readExchange(reading, ...sidesOf(reading, 'instruction', 'output'));

/** Such names say what their fields are only if the row has nothing else that could belong to the request or answer. */
export function readQuestion(reading: Reading, from: string, to: string): Row {
  const [request, answer] = sidesOf(reading, from, to);
  const row = readExchange(reading, request, answer);
  const said = row.messages.map(({ content }) => content).filter((text) => typeof text === 'string');
  for (const { remark, value } of reading.unread()) {
    const { field } = remark;
    if (field === undefined || !(holdsAPart(field) || REQUESTS.includes(field)) || isSetting(value)) continue;
    if (typeof value === 'string' && said.some((text) => text.includes(value))) continue;
    const cause = `the row has ${request.name} and ${answer.name}, but also ${quoted(field)}, which may belong to either`;
    const place = mayBeReasoning(field, value)
      ? `If it is the answer's reasoning, give ${reading.columnsWith({ reasoning_content: field })}`
      : 'Put it where it belongs';
    throw badInput(`${cause}. ${place}, or if it is not needed give ${reading.without(field)}`);
  }
  reading.remark('form', `has ${request.name} and ${answer.name}, read as a user's and an assistant's turn`);
  return row;
}
