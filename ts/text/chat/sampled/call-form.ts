// What opens, parts and closes the calls of a turn, learned from turns with one call and with two.
import { type CallSyntax, type Draft, EXAMPLE, endOfExample, NAME, type SchemaOf, syntaxIn } from './call-syntax.js';
import { Cursor, loosely, Malformed, tagsIn, withoutStartOf, wordsIn } from './cursor.js';

export interface ReadCall extends Draft {
  /** Why it cannot be read. */
  readonly error?: string;
}

const patternOf = (text: string): string => loosely(text).replaceAll(EXAMPLE.name, NAME);

/** Where a call is a bare JSON object, it is the whole turn. A tag such as `<|python_tag|>` may stand before it. */
const BARE_START = String.raw`^\s*(?:<[^\s<>]{1,40}>\s*)?(?=\{\s*"(?:name|type)"[^]*"(?:parameters|arguments)"\s*:)`;

const MAY_BE_BARE = /^\s*(?:<[^\s<>]{0,40}$|(?:<[^\s<>]{1,40}>\s*)?(?:\{|$))/;

export class CallForm {
  /** A turn with the example. */
  readonly #example: string;
  readonly #syntax: CallSyntax;
  /** That the model means to call. */
  readonly #sign: string;
  readonly #opener: string;
  readonly #closer: string;
  /** Undefined if a turn has at most one call. */
  readonly #divider: string | undefined;

  private constructor(syntax: CallSyntax, example: string, divider: string | undefined) {
    const [opener, closer] = [example.slice(0, syntax.start), example.slice(endOfExample(syntax, example))];
    this.#example = example;
    [this.#syntax, this.#opener, this.#closer, this.#divider] = [syntax, opener.trim(), closer.trim(), divider?.trim()];
    const [first = ''] = wordsIn(opener);
    this.#sign = first === '' ? BARE_START : patternOf(tagsIn(first).length > 0 ? first : opener);
  }

  /** Takes turns, without their ends, that hold the example once and twice. */
  static learn(once: string, twice: string | undefined): CallForm | undefined {
    const syntax = syntaxIn(once);
    if (!syntax) return undefined;
    const opener = once.slice(0, syntax.start);
    if (opener.trim() === '' && !syntax.isObject) return undefined;
    const rest = twice?.startsWith(opener) ? twice.slice(endOfExample(syntax, twice) ?? twice.length) : '';
    const second = syntaxIn(rest);
    return new CallForm(syntax, once, second && rest.slice(0, second.start));
  }

  /** A turn up to its first call's name, or through `name` and the sign that ends it. */
  start(name: string | undefined): string {
    const [before = '', after = ''] = this.#example.split(EXAMPLE.name);
    return name === undefined ? before : before + name + (/^\s/.exec(after)?.[0] ?? wordsIn(after)[0] ?? '');
  }

  /** Of a turn that goes on, the text that is sure to be no part of a call. */
  before(text: string): string {
    if (this.#opener === '') return MAY_BE_BARE.test(text) ? '' : text;
    const at = text.search(this.#sign);
    return at < 0 ? withoutStartOf(text, this.#opener.split(EXAMPLE.name)[0] ?? '') : text.slice(0, at);
  }

  /** A turn's calls, and its text without those that could be read. */
  read(text: string, schemaOf: SchemaOf): { calls: ReadCall[]; rest: string } {
    const [cursor, sign] = [new Cursor(text), new RegExp(this.#sign, 'g')];
    const calls: ReadCall[] = [];
    let [rest, kept] = ['', 0];
    for (let found = sign.exec(text); found; found = sign.exec(text)) {
      cursor.at = found.index + (this.#opener === '' ? found[0].length : 0);
      if (this.#readRun(cursor, calls, schemaOf)) {
        rest += text.slice(kept, found.index);
        kept = cursor.at;
      }
      sign.lastIndex = Math.max(sign.lastIndex, cursor.at);
      if (this.#divider === undefined || found[0] === '') break;
    }
    return { calls, rest: rest + text.slice(kept) };
  }

  /** Reads calls that follow each other, and tells whether all of them could be read. */
  #readRun(cursor: Cursor, calls: ReadCall[], schemaOf: SchemaOf): boolean {
    let draft: Draft = {};
    try {
      cursor.expect(patternOf(this.#opener), this.#opener.replaceAll(EXAMPLE.name, 'NAME'));
      for (let goesOn = true; goesOn; draft = {}) {
        this.#syntax.read(cursor, draft, schemaOf);
        goesOn = this.#passEnd(cursor);
        calls.push(draft);
      }
      return true;
    } catch (error) {
      if (!(error instanceof Malformed)) throw error;
      calls.push({ ...draft, error: error.message });
      return false;
    }
  }

  /** Passes what follows a call, and tells whether that leads to another. */
  #passEnd(cursor: Cursor): boolean {
    const [closer, divider] = [this.#closer, this.#divider];
    // Where each call has its own tags, the next is found by them, and one that is malformed spoils no other.
    const isRepeated = divider !== undefined && loosely(divider) === loosely(`${closer} ${this.#opener}`);
    if (divider && !isRepeated && cursor.take(patternOf(divider))) return true;
    if (cursor.take(loosely(closer)) !== undefined || cursor.isAtEnd) return false;
    if (divider !== '') cursor.expect(loosely(closer), closer);
    return divider === '';
  }
}
