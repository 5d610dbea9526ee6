// The values in a call: JSON, or literals as Python writes them, with or without a token for their quotes.
import { isRecord } from '../../../support/files.js';
import { parseWithSpelling, spellBigints } from '../../jinja/json.js';
import { Cursor, loosely, Malformed } from './cursor.js';

export type Arguments = Record<string, unknown>;

const MAX_DEPTH = 64;
const tooDeep = (): Error => new Malformed('the arguments are nested too deeply');

/** Strict, as servers are, so that no model learns to write what they would refuse. */
export function jsonObjectAt(cursor: Cursor): Arguments {
  cursor.expect('\\{', 'a JSON object');
  const start = cursor.at - 1;
  const pieces = /"[^"\\]*(?:\\.[^"\\]*)*"?|[[\]{}]/gs;
  pieces.lastIndex = cursor.at;
  for (let depth = 1; depth > 0; ) {
    const [piece] = pieces.exec(cursor.text) ?? [];
    if (piece === undefined) throw new Malformed('the JSON object does not close');
    depth += Number(piece === '{' || piece === '[') - Number(piece === '}' || piece === ']');
    if (depth > MAX_DEPTH) throw tooDeep();
  }
  cursor.at = pieces.lastIndex;
  try {
    return parseWithSpelling(cursor.text.slice(start, cursor.at)) as Arguments;
  } catch {
    // The engine's own words differ between versions, and would get into samples.
    throw new Malformed('it is not valid JSON');
  }
}

const CONSTANTS = new Map<string, unknown>([
  ...['true', 'True'].map((word) => [word, true] as const),
  ...['false', 'False'].map((word) => [word, false] as const),
  ...['null', 'None'].map((word) => [word, null] as const),
]);
const NUMBER = String.raw`[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?`;
/** Some templates escape no quotes, so one closes its string only where a value can end. */
const STRING = ['"', "'"].map((quote) => String.raw`${quote}(?:\\[^]|[^\\])*?${quote}(?=\s*(?:[,:)\]}]|$))`).join('|');
const ESCAPES: Readonly<Record<string, string>> = { n: '\n', r: '\r', t: '\t', b: '\b', f: '\f' };

const unescaped = (text: string): string =>
  text.replace(/\\(u[\da-fA-F]{4}|x[\da-fA-F]{2}|[nrtbf\\'"/])/g, (_, code: string) =>
    code.length > 1 ? String.fromCharCode(Number.parseInt(code.slice(1), 16)) : (ESCAPES[code] ?? code),
  );

class LiteralReader {
  #depth = 0;

  /** `quote` is a token that stands on both sides of a string, within which nothing is escaped. */
  constructor(
    readonly cursor: Cursor,
    readonly quote?: string,
  ) {}

  value(): unknown {
    const { cursor } = this;
    const text = this.#string();
    if (text !== undefined) return text;
    if (cursor.take('\\{')) return this.fields('}');
    if (cursor.take('\\[')) return this.#items(']', () => this.value());
    const word = cursor.expect(`${[...CONSTANTS.keys()].join('|')}|${NUMBER}`, 'a value');
    if (CONSTANTS.has(word)) return CONSTANTS.get(word);
    // An id of 64 bits must reach a server's client with all of its digits.
    return /^-?\d+$/.test(word) && !Number.isSafeInteger(Number(word)) ? BigInt(word) : Number(word);
  }

  /** Named values, through the bracket that closes them. */
  fields(close: string): Arguments {
    const field = (): [string, unknown] => {
      const key = this.#string() ?? this.cursor.expect(String.raw`[^\s:=,(){}[\]]+`, "an argument's name");
      this.cursor.expect('[:=]', `a value for ${key}`);
      return [key, this.value()];
    };
    return Object.fromEntries(this.#items(close, field));
  }

  #string(): string | undefined {
    const { cursor, quote } = this;
    if (quote && cursor.take(loosely(quote))) return cursor.through(quote);
    const quoted = cursor.take(STRING);
    return quoted === undefined ? undefined : unescaped(quoted.slice(1, -1));
  }

  #items<T>(close: string, item: () => T): T[] {
    if (++this.#depth > MAX_DEPTH) throw tooDeep();
    const items: T[] = [];
    while (!this.cursor.take(loosely(close))) {
      items.push(item());
      this.cursor.expect(`,|(?=${loosely(close)})`, `a comma or ${close}`);
    }
    this.#depth--;
    return items;
  }
}

/** `(key='text')` or `{key:'text'}`. */
export function literalArgumentsAt(cursor: Cursor, quote?: string): Arguments {
  const open = cursor.expect('[({]', 'the arguments in brackets');
  return spellBigints(new LiteralReader(cursor, quote).fields(open === '(' ? ')' : '}'));
}

/** The types that a JSON schema allows. None if it does not say. */
function typesOf(schema: unknown): unknown[] {
  if (!isRecord(schema)) return [];
  const choices = [schema.anyOf, schema.oneOf].flatMap((list) => (Array.isArray(list) ? list.flatMap(typesOf) : []));
  const listed = Array.isArray(schema.enum) ? schema.enum.map((value) => typeof value) : [];
  return [schema.type ?? listed, choices].flat();
}

/** Between tags a string has no quotes, so only the tool's schema can tell the text 7 from the number. */
export function valueOfText(text: string, schema: unknown): unknown {
  const quoted = /^<!\[CDATA\[(.*)\]\]>$/s.exec(text)?.[1];
  if (quoted !== undefined) return quoted;
  const types = typesOf(schema);
  const cursor = new Cursor(text);
  try {
    const value = new LiteralReader(cursor).value();
    const isText = types.includes('string') && !(value === null && types.includes('null'));
    return cursor.isAtEnd && !isText && typeof value !== 'string' ? value : text;
  } catch (error) {
    if (error instanceof Malformed) return text;
    throw error;
  }
}
