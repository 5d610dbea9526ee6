// Reading a sampled turn by the texts that a template was seen to write.
import { anyOf } from '../layout/sketch.js';

/** A call is not in the template's form. The message is for the model that wrote it. */
export class Malformed extends Error {}

const TAG = String.raw`<[^\s<>]{1,40}>|\[\/?[A-Z_]{3,}\]`;
const WORDS = new RegExp(String.raw`${TAG}|\w+|\S`, 'g');

export const tagsIn = (text: string): string[] => text.match(new RegExp(TAG, 'g')) ?? [];

/** The tags, words and signs of a text. */
export const wordsIn = (text: string): string[] => text.match(WORDS) ?? [];

/** The source of a pattern for a text, with any white space between its words. */
export const loosely = (text: string): string =>
  wordsIn(text)
    .map((word) => anyOf([word]).source)
    .join('\\s*');

/** What is left of a text after the whole words that another starts with too. */
export function beyond(text: string, other: string): string {
  let shared = 0;
  for (const { 0: word, index } of text.matchAll(WORDS)) {
    if (!other.startsWith(text.slice(0, index + word.length))) break;
    shared = index + word.length;
  }
  return text.slice(shared);
}

/** A text without an end of it that is `tag`, or could become it. */
export function withoutStartOf(text: string, tag: string): string {
  let length = Math.min(text.length, tag.length);
  while (!text.endsWith(tag.slice(0, length))) length--;
  return text.slice(0, text.length - length);
}

export class Cursor {
  constructor(
    readonly text: string,
    public at = 0,
  ) {}

  get isAtEnd(): boolean {
    return this.text.slice(this.at).trim() === '';
  }

  /** Passes white space and then a pattern, if that comes next, and gives what the pattern matched. */
  take(source: string): string | undefined {
    const pattern = new RegExp(`\\s*(${source})`, 'y');
    pattern.lastIndex = this.at;
    const found = pattern.exec(this.text);
    if (found) this.at = pattern.lastIndex;
    return found?.[1];
  }

  expect(source: string, what: string): string {
    const found = this.take(source);
    if (found !== undefined) return found;
    const next = this.isAtEnd ? 'the end' : JSON.stringify(this.text.slice(this.at).trimStart().slice(0, 20));
    throw new Malformed(`expected ${what}, but found ${next}`);
  }

  /** Passes the next occurrence of a text, and gives what stands before it. */
  through(end: string): string {
    const [start, found] = [this.at, this.text.indexOf(end, this.at)];
    if (found < 0) throw new Malformed(`${end} is missing`);
    this.at = found + end.length;
    return this.text.slice(start, found);
  }
}
