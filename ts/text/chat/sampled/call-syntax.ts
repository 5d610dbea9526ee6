// How one call is written, learned from an example of it.
import { isDeepStrictEqual } from 'node:util';
import { isRecord } from '../../../support/files.js';
import { spellBigints } from '../../jinja/json.js';
import { Cursor, loosely, Malformed, tagsIn } from './cursor.js';
import { type Arguments, jsonObjectAt, literalArgumentsAt, valueOfText } from './values.js';

/** A call as far as it has been read. */
export interface Draft {
  id?: unknown;
  name?: string;
  arguments?: Arguments;
}

/** Gives the schema of an argument of a tool. */
export type SchemaOf = (tool: string, argument: string) => unknown;

export interface CallSyntax {
  /** Where the example's call starts, after what opens it. */
  readonly start: number;
  /** Whether a call is a JSON object that holds its name, and so can be told without anything around it. */
  readonly isObject?: boolean;
  /** Reads a call into `draft`, and stops before what closes it. */
  read(cursor: Cursor, draft: Draft, schemaOf: SchemaOf): void;
}

const [FIRST, SECOND, THIRD] = ['probe_a', 'probe_b', 'probe_c'];
const [TEXT, OTHER_TEXT, AMOUNT] = ['probe_text', 'probe_other', 7391];
/** The example. Some templates sort the arguments. */
export const EXAMPLE = { name: 'probe_name', arguments: { [FIRST]: TEXT, [SECOND]: AMOUNT, [THIRD]: OTHER_TEXT } };
export const NAME = String.raw`[\w.-]{1,128}`;

const readName = (cursor: Cursor): string => cursor.expect(NAME, "a tool's name");

function orNothing<T>(read: () => T): T | undefined {
  try {
    return read();
  } catch (error) {
    if (error instanceof Malformed) return undefined;
    throw error;
  }
}

/** `{"name": ..., "arguments": {...}}`, under the template's names for the two. */
function objectSyntax(text: string, nameAt: number): CallSyntax | undefined {
  const start = text.lastIndexOf('{', nameAt);
  const example = start < 0 ? undefined : orNothing(() => jsonObjectAt(new Cursor(text, start)));
  const keyOf = (value: unknown) => Object.keys(example ?? {}).find((key) => isDeepStrictEqual(example?.[key], value));
  const [nameKey, argumentsKey] = [keyOf(EXAMPLE.name), keyOf(EXAMPLE.arguments)];
  if (nameKey === undefined || argumentsKey === undefined) return undefined;
  return {
    start,
    isObject: true,
    read(cursor, draft) {
      const { id, [nameKey]: name, [argumentsKey]: given, ...rest } = jsonObjectAt(cursor);
      if (typeof name !== 'string') throw new Malformed(`it has no "${nameKey}"`);
      Object.assign(draft, { id, name });
      // A tool without parameters needs no arguments, but those under another key must not be lost.
      const found = given ?? (Object.keys(rest).every((key) => key === 'type') ? {} : undefined);
      if (!isRecord(found)) throw new Malformed(`"${argumentsKey}" must be an object`);
      draft.arguments = found;
    },
  };
}

/** The name, and then the arguments in brackets. */
function bracketSyntax(text: string, nameAt: number): CallSyntax | undefined {
  const after = text.slice(nameAt + EXAMPLE.name.length);
  const [, gap = '', inside] = /^([^({]*)([({]\s*["']?probe_a)/.exec(after) ?? [];
  if (inside === undefined) return undefined;
  const isJson = orNothing(() => jsonObjectAt(new Cursor(after, gap.length))) !== undefined;
  const quote = tagsIn(after).find((tag) => after.includes(tag + TEXT + tag));
  // Models vary a header that has tags, as by adding the arguments' format. Only its last tag is sure to be there.
  const lastTag = tagsIn(gap).at(-1);
  const header = lastTag ? `[^({]{0,128}?${loosely(gap.slice(gap.lastIndexOf(lastTag)))}` : loosely(gap);
  return {
    start: nameAt,
    read(cursor, draft) {
      draft.name = readName(cursor);
      cursor.expect(header, lastTag ?? gap.trim());
      draft.arguments = isJson ? jsonObjectAt(cursor) : literalArgumentsAt(cursor, quote);
    },
  };
}

/** The name, and then each argument between tags. */
function taggedSyntax(text: string, nameAt: number): CallSyntax | undefined {
  const landmarks = [EXAMPLE.name, FIRST, TEXT, SECOND, AMOUNT, THIRD];
  const [, afterName = '', beforeText = '', afterText = '', beforeAmount = ''] =
    new RegExp(landmarks.join('(.*?)'), 's').exec(text.slice(nameAt)) ?? [];
  const [, trailing = '', valueEnd, afterValue = ''] = /^(\s*)(<[^>]*>)(.*)$/s.exec(afterText) ?? [];
  const keyStart = afterValue.trim();
  if (valueEnd === undefined || keyStart === '' || !afterName.trimEnd().endsWith(keyStart)) return undefined;
  const nameEnd = afterName.trimEnd().slice(0, -keyStart.length).trim();
  const leading = beforeText.slice(beforeText.trimEnd().length);
  const marksTexts = beforeText !== beforeAmount;
  return {
    start: nameAt,
    read(cursor, draft, schemaOf) {
      const name = readName(cursor);
      draft.name = name;
      cursor.expect(loosely(nameEnd), nameEnd);
      const entries: [string, unknown][] = [];
      while (cursor.take(loosely(keyStart))) {
        const key = cursor.expect('[^<>"\\n]+', "an argument's name").trim();
        const isText = marksTexts && cursor.take(loosely(beforeText)) !== undefined;
        if (!isText) cursor.expect(loosely(beforeAmount), beforeAmount.trim());
        // Only the template's own white space is no part of the value.
        let value = cursor.through(valueEnd);
        if (value.startsWith(leading)) value = value.slice(leading.length);
        if (value.endsWith(trailing)) value = value.slice(0, value.length - trailing.length);
        entries.push([key, isText ? value : valueOfText(value, marksTexts ? undefined : schemaOf(name, key))]);
      }
      draft.arguments = spellBigints(Object.fromEntries(entries));
    },
  };
}

/** Where the example ends in `text`, if `syntax` reads it back from `start` on. */
export function endOfExample(syntax: CallSyntax, text: string, start = syntax.start): number | undefined {
  const [cursor, draft]: [Cursor, Draft] = [new Cursor(text, start), {}];
  orNothing(() => syntax.read(cursor, draft, () => undefined));
  return draft.name === EXAMPLE.name && isDeepStrictEqual(draft.arguments, EXAMPLE.arguments) ? cursor.at : undefined;
}

/** The syntax of the first example in `text`. A header may have its name too. */
export function syntaxIn(text: string): CallSyntax | undefined {
  const nameAt = text.lastIndexOf(EXAMPLE.name, text.indexOf(FIRST));
  if (nameAt < 0) return undefined;
  return [objectSyntax, bracketSyntax, taggedSyntax]
    .map((learn) => learn(text, nameAt))
    .find((syntax) => syntax && endOfExample(syntax, text) !== undefined);
}
