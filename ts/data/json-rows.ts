// Splits JSON text into rows without holding the whole file.
import { messageOf } from '../native/index.js';
import { badRow, type Place, quoted } from './problems.js';

export interface RawRow extends Place {
  readonly value: unknown;
  /** Roughly how many characters the row has. */
  readonly size: number;
}

/** Tokenizing takes some hundred bytes per character of a row, so a row needs a limit. */
const MAX_ROW_CHARACTERS = 1 << 24;

function checkLength(place: Place, text: string): void {
  if (text.length <= MAX_ROW_CHARACTERS) return;
  throw badRow(place, `the row is longer than ${MAX_ROW_CHARACTERS} characters. Split it, or give it as a text file`);
}

/** Python writes a missing number as NaN, which is not JSON, and which must not stop a row that does not use it. */
function parseAsPythonWrites(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return JSON.parse(text.replace(/("[^"\\]*(?:\\.[^"\\]*)*")|NaN|-?Infinity/g, (_, string) => string ?? 'null'));
  }
}

function parseRow(place: Place, text: string, fix: string): RawRow {
  try {
    return { ...place, value: parseAsPythonWrites(text), size: text.length };
  } catch (error) {
    throw badRow(place, `the row is not valid JSON (${messageOf(error).replace(/\s+/g, ' ')}). ${fix}`);
  }
}

/** One row per line. Only LF ends a line: JSON strings may hold U+2028 and its like. */
export async function* jsonLines(file: string, chunks: AsyncIterable<string>): AsyncGenerator<RawRow> {
  let line = 1;
  let rest = '';
  function* rowIn(text: string) {
    // Trimming also takes off CR, and the byte-order marks of files that were joined.
    const row = text.trim();
    if (row !== '') yield parseRow({ file, line }, row, 'Each line must hold one whole JSON object');
    line++;
  }
  for await (const chunk of chunks) {
    const [first, ...others] = chunk.split('\n');
    rest += first;
    checkLength({ file, line }, rest);
    for (const next of others) {
      yield* rowIn(rest);
      rest = next;
    }
  }
  yield* rowIn(rest);
}

/** Finds the objects of a JSON array, or objects that simply follow each other, however they are spread over lines. */
class ObjectScanner {
  readonly #file: string;
  #line = 1;
  #rowLine = 1;
  /** The part of the present row that came in earlier chunks. */
  #carried = '';
  #depth = 0;
  #inArray = false;
  #inString = false;
  #escaped = false;

  constructor(file: string) {
    this.#file = file;
  }

  *scan(chunk: string): Generator<RawRow> {
    let rowStart = 0;
    for (let at = 0; at < chunk.length; at++) {
      const character = chunk.charAt(at);
      if (this.#inString) this.#withinString(character);
      else if (character === '\n') this.#line++;
      else if (this.#depth === 0) {
        rowStart = at;
        this.#betweenRows(character, chunk, at);
      } else if (character === '"') this.#inString = true;
      else if (character === '{') this.#depth++;
      else if (character === '}' && --this.#depth === 0) {
        yield parseRow(
          this.#rowPlace,
          this.#carried + chunk.slice(rowStart, at + 1),
          'Mend the object that starts here',
        );
        this.#carried = '';
      }
    }
    if (this.#depth > 0) this.#carried += chunk.slice(rowStart);
    checkLength(this.#rowPlace, this.#carried);
  }

  finish(): void {
    if (this.#depth > 0)
      throw badRow(this.#rowPlace, 'the object that starts here never closes. Is the file cut short?');
    if (this.#inArray) throw badRow(this.#place, 'the array never closes. Is the file cut short?');
  }

  get #place(): Place {
    return { file: this.#file, line: this.#line };
  }

  get #rowPlace(): Place {
    return { file: this.#file, line: this.#rowLine };
  }

  #withinString(character: string): void {
    if (character === '\n') throw badRow(this.#place, 'a string does not close on its line. Write a line break as \\n');
    this.#inString = this.#escaped || character !== '"';
    this.#escaped = !this.#escaped && character === '\\';
  }

  #betweenRows(character: string, chunk: string, at: number): void {
    if (character === '{') [this.#depth, this.#rowLine] = [1, this.#line];
    else if (character === (this.#inArray ? ']' : '[')) this.#inArray = !this.#inArray;
    else if (!/[\s,]/.test(character)) {
      const [found] = chunk.slice(at).split('\n', 1);
      throw badRow(
        this.#place,
        `each row must be a JSON object, such as {"text": "..."}, but here is ${quoted(found)}`,
      );
    }
  }
}

export async function* jsonObjects(file: string, chunks: AsyncIterable<string>): AsyncGenerator<RawRow> {
  const scanner = new ObjectScanner(file);
  for await (const chunk of chunks) yield* scanner.scan(chunk);
  scanner.finish();
}
