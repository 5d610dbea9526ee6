// The values in a row, as the types that its form needs.
/// <reference lib="es2024.string" />
import { messageOf, option } from '../../native/index.js';
import { badInput, quoted } from '../../support/bad-input.js';
import { isRecord } from '../../support/files.js';
import { parseWithSpelling } from '../../text/jinja/json.js';
import { MAX_DEPTH, TOO_DEEP } from '../files/raw-row.js';

export interface Field {
  /** As the file spells it, for messages. */
  readonly name: string;
  readonly value: unknown;
}

/** Few rows have enough brackets to nest too deeply, and counting them is much quicker than following them. */
function hasManyBrackets(json: string): boolean {
  let count = 0;
  for (const bracket of '[{')
    for (let at = json.indexOf(bracket); at >= 0; at = json.indexOf(bracket, at + 1))
      if (++count > MAX_DEPTH) return true;
  return false;
}

function checkDepth(json: string): void {
  let [depth, inString] = [0, false];
  for (let at = 0; at < json.length; at++) {
    const character = json[at];
    if (character === '"') inString = !inString;
    else if (inString) at += Number(character === '\\');
    else if (character === ']' || character === '}') depth--;
    else if ((character === '[' || character === '{') && ++depth > MAX_DEPTH) throw badInput(TOO_DEEP);
  }
}

/** Python writes a missing number as NaN, which is not JSON, and which must not stop a row that does not use it. */
const withNulls = (json: string): string =>
  json.replace(/("[^"\\]*(?:\\.[^"\\]*)*"?)|NaN|-?Infinity/g, (_, string) => string ?? 'null');

function parseAsPythonWrites(json: string): unknown {
  try {
    return parseWithSpelling(json);
  } catch {
    return parseWithSpelling(withNulls(json));
  }
}

/** What `parseJson` has taken, as one line that any reader of JSON takes. */
export const asJsonLine = (json: string): string =>
  (/NaN|Infinity/.test(json) ? withNulls(json) : json).replace(/[\r\n]\s*/g, '');

export function parseJson(name: string, json: string, fix: string): unknown {
  if (hasManyBrackets(json)) checkDepth(json);
  try {
    return parseAsPythonWrites(json);
  } catch (error) {
    throw badInput(`${name} is not valid JSON (${messageOf(error).replace(/\s+/g, ' ')}). ${fix}`);
  }
}

/** Tables keep lists and objects as JSON in a string, and some exports encode that string once more. */
export function structured({ name, value }: Field): unknown {
  if (typeof value !== 'string' || !/^\s*("[\\"]*\s*)?[[{]/.test(value)) return value;
  return structured({ name, value: parseJson(name, value, "Write it with json.dumps, or another of JSON's writers") });
}

/** Whether a value holds nothing, in any of the ways that tables and exports write that. */
export function isEmpty(value: unknown): boolean {
  if (Array.isArray(value)) return value.every(isEmpty);
  if (isRecord(value)) return Object.values(value).every((field) => field === null);
  return value === undefined || value === null || value === '' || value === '[]' || value === '{}';
}

/** Whether a value is a list of messages as JSON in a string, as a table has it. */
export const isMessagesAsJson = (value: unknown): boolean =>
  typeof value === 'string' && /^\s*\[\s*\{\s*"(role|content|from)"\s*:/.test(value);

/** The role that a message states. */
export function roleIn(message: unknown): string | undefined {
  const role = isRecord(message) ? (message.role ?? message.from) : undefined;
  return typeof role === 'string' ? role : undefined;
}

export const isTruthValue = (value: unknown): boolean =>
  typeof value === 'boolean' || (typeof value === 'string' && /^(true|false)$/i.test(value));

/** A truth value or a number as a number, however it is spelled. */
export function numberIn(value: unknown): number | undefined {
  if (typeof value === 'boolean' || typeof value === 'number') return Number(value);
  if (typeof value !== 'string' || value.length > 32) return undefined;
  const word = value.trim().toLowerCase();
  if (word === 'true' || word === 'yes') return 1;
  if (word === 'false' || word === 'no') return 0;
  return word === '' || Number.isNaN(Number(word)) ? undefined : Number(word);
}

/** Refuses half of a surrogate pair anywhere in a value: a tokenizer would take it as U+FFFD. */
export function checkUnicode(name: string, value: unknown): void {
  if (typeof value === 'string') {
    if (value.isWellFormed()) return;
    const half = JSON.stringify(/\p{Surrogate}/u.exec(value)?.[0]).slice(1, -1);
    const fix = `Restore or remove that character, or leave such rows out with ${option('skipBadRows')}`;
    throw badInput(`${name} has the lone surrogate ${half}, which is half of a character that was cut in two. ${fix}`);
  }
  if (Array.isArray(value)) for (const item of value) checkUnicode(name, item);
  else if (isRecord(value)) for (const key of Object.keys(value)) checkUnicode(name, [key, value[key]]);
}

export function asText({ name, value }: Field): string {
  // A whole number has one spelling. Others (1.50, 1e3) have lost theirs in parsing.
  if (Number.isSafeInteger(value)) return String(value);
  if (typeof value !== 'string') throw badInput(`${name} is ${quoted(value)}, but must be a string`);
  checkUnicode(name, value);
  return value;
}

export function asList(field: Field, of: string): unknown[] {
  const list = structured(field);
  if (!Array.isArray(list)) throw badInput(`${field.name} is ${quoted(list)}, but must be a list of ${of}`);
  return list;
}
