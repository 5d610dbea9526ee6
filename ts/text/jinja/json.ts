// JSON into and out of templates, as Python's json module reads and writes it.
import { isLosslessNumber, parse } from 'lossless-json';
import { build, joined, spend } from './budget.js';
import { integer } from './builtins/numbers.js';
import { floatText, replacing, textOf } from './builtins/printing.js';
import { compare, Float, isDict, kindOf, sequenceIn, unmarked, type Value } from './values.js';

/** What `JSON.parse` loses and Python keeps: 1.0 is no int, an int has any size, and the key "2" may precede "1". */
interface Spelling {
  readonly keys: readonly string[];
  readonly numbers: ReadonlyMap<string, string>;
}

/** Only objects and lists that lose something have this field. `{ ...object }` copies it, and JSON leaves it out. */
const SPELLING = Symbol('spelling');
type Spelt = Record<string, unknown> & { [SPELLING]?: Spelling };

const MAY_LOSE = /[:,[]\s*-?\d+(?:\.0+\s*[,\]}]|(?:\.\d+)?[eE][+-]?\d|[\d.]{15})|"\d+"\s*:/;
const STRINGS = /"[^"\\]*(?:\\.[^"\\]*)*"(\s*:)?/g;

/** Whether a template would take the nearest JavaScript number for something else. */
function needsSpelling(numeral: string): boolean {
  return Number.isSafeInteger(Number(numeral)) === /[.eE]/.test(numeral);
}

const NUMERAL = '#numeral';

/** A number for a template, in a form that JSON and structured clones keep, since options go to ranks and checkpoints. */
export const speltNumber = (numeral: string): unknown =>
  needsSpelling(numeral) ? { [NUMERAL]: numeral } : Number(numeral);

/** `outline` is the same JSON with exact numbers, and with a letter before each key so that none is sorted as a number. */
function noteSpellings(parsed: unknown, outline: unknown): void {
  if (typeof parsed !== 'object' || parsed === null) return;
  const [keys, numbers] = [[] as string[], new Map<string, string>()];
  for (const [marked, value] of Object.entries(outline as object)) {
    const key = Array.isArray(parsed) ? marked : marked.slice(1);
    keys.push(key);
    if (!isLosslessNumber(value)) noteSpellings((parsed as Spelt)[key], value);
    else if (needsSpelling(value.value)) numbers.set(key, value.value);
  }
  const isReordered = Object.keys(parsed).some((key, at) => key !== keys[at]);
  if (isReordered || numbers.size > 0) (parsed as Spelt)[SPELLING] = { keys, numbers };
}

/** `JSON.parse`, whose objects and lists a chat template then prints with the numbers and key order of the text. */
export function parseWithSpelling(text: string): unknown {
  const parsed: unknown = JSON.parse(text);
  if (!MAY_LOSE.test(text)) return parsed;
  // The library reads strings a character at a time, so it gets none but the keys.
  const outline = text.replace(STRINGS, (string, colon) => (colon ? `"k${string.slice(1)}` : '""'));
  noteSpellings(parsed, parse(outline, null, { onDuplicateKey: ({ newValue }) => newValue }));
  return parsed;
}

/** Turns the bigints within an object or a list into numbers that keep their spelling, as `parseWithSpelling` gives them. */
export function spellBigints<T>(data: T): T {
  if (typeof data !== 'object' || data === null) return data;
  const [fields, numbers] = [data as Spelt, new Map<string, string>()];
  for (const [key, value] of Object.entries(fields)) {
    if (typeof value === 'bigint') numbers.set(key, String(value));
    else spellBigints(value);
  }
  for (const [key, numeral] of numbers) fields[key] = Number(numeral);
  if (numbers.size > 0) fields[SPELLING] = { keys: Object.keys(fields), numbers };
  return data;
}

function numberOf(value: string): Value {
  return /[.eE]/.test(value) ? new Float(Number(value)) : integer(BigInt(value));
}

/** A copy may have lost fields, gained some or changed them. */
function speltValue(data: Spelt, { keys, numbers }: Spelling): Value {
  const field = (key: string): Value => {
    const exact = numbers.get(key);
    return exact && Number(exact) === data[key] ? numberOf(exact) : templateValue(data[key]);
  };
  if (Array.isArray(data)) return data.map((_, at) => field(String(at)));
  const present = [...new Set([...keys, ...Object.keys(data)])].filter((key) => data[key] !== undefined);
  return new Map(present.map((key) => [key, field(key)]));
}

/** Parsed data as a template's value. A number may also be a bigint, or come from `speltNumber`. */
export function templateValue(data: unknown): Value {
  if (typeof data === 'number') return Number.isSafeInteger(data) ? data + 0 : new Float(data);
  if (typeof data === 'bigint') return integer(data);
  if (typeof data !== 'object' || data === null) return data as Value;
  const spelling = (data as Spelt)[SPELLING];
  if (spelling) return speltValue(data as Spelt, spelling);
  if (Array.isArray(data)) return data.map(templateValue);
  const numeral = (data as Spelt)[NUMERAL];
  if (typeof numeral === 'string') return numberOf(numeral);
  const dict = new Map<Value, Value>();
  for (const key of Object.keys(data)) {
    const value = (data as Spelt)[key];
    if (value !== undefined) dict.set(key, typeof value === 'string' ? value : templateValue(value));
  }
  return dict;
}

export interface JsonStyle {
  readonly asciiOnly: boolean;
  readonly indent: string | undefined;
  readonly itemSeparator: string;
  readonly keySeparator: string;
  readonly sortKeys: boolean;
}

// biome-ignore lint/suspicious/noControlCharactersInRegex: JSON escapes these
const ESCAPED = /["\\\x00-\x1f]/;
const unitEscape = (unit: string): string => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`;

function scalarJson(value: Value, { asciiOnly }: JsonStyle): string {
  if (typeof value === 'string') {
    build(value.length);
    const json = ESCAPED.test(value) ? JSON.stringify(value) : `"${value}"`;
    return asciiOnly ? replacing(json, /[^ -~]/g, unitEscape) : json;
  }
  if (value instanceof Float) return Number.isFinite(value.value) ? floatText(value.value) : String(value.value);
  if (value === null || typeof value === 'boolean') return String(value);
  if (typeof value === 'number' || typeof value === 'bigint') return textOf(value);
  throw new Error(`tojson cannot write ${kindOf(value)}`);
}

/** Python's `json.dumps`. */
export function toJson(value: Value, style: JsonStyle, margin = style.indent === undefined ? '' : '\n'): string {
  spend(8);
  const inner = joined(margin, style.indent ?? '');
  let text = '';
  if (isDict(value)) {
    if (style.sortKeys) spend(32 * value.size);
    for (const key of style.sortKeys ? [...value.keys()].sort(compare) : value.keys()) {
      const name = scalarJson(typeof key === 'string' ? key : scalarJson(key, style), style);
      const before = (text && text + style.itemSeparator) + inner + name + style.keySeparator;
      text = joined(before, toJson(value.get(key), style, inner));
    }
    return text ? `{${text}${margin}}` : '{}';
  }
  const items = sequenceIn(value);
  if (!items) return scalarJson(unmarked(value), style);
  for (const item of items) text = joined((text && text + style.itemSeparator) + inner, toJson(item, style, inner));
  return text ? `[${text}${margin}]` : '[]';
}
