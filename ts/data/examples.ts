import { createHash } from 'node:crypto';
import { ShardlineError } from '../native/index.js';
import { joined } from '../support/arrays.js';
import type { ChatMessage } from '../text/chat/index.js';
import { ORIGIN_WORDS, Origins } from './origins.js';
import type { Place } from './problems.js';
import type { Remark } from './remarks.js';

/** The label of a token that is not a target. */
export const MASKED = -100;

/** What a prompt's tokens were made from. One that came as token ids has neither a text nor messages. */
export interface Prompt {
  /** The whole row as one line of JSON, with its numbers spelled as they were. */
  readonly row: string;
  /** The prompt, if it is plain text. */
  readonly text?: string;
  /** The prompt, if it is a chat. */
  readonly messages?: readonly ChatMessage[];
  /** Set if the last of the messages is the start of the assistant's turn, which the model goes on with. */
  readonly continues?: true;
  /** The row's tools and the run's, as the chat template got them. */
  readonly tools?: readonly unknown[];
  /** The row's variables and the run's, as the chat template got them. */
  readonly templateArgs?: Readonly<Record<string, unknown>>;
}

/** A sequence of tokens, or a group of them end to end. No batch, microbatch or rank gets only a part of one. */
export interface Example {
  /** Its token ids. */
  readonly tokens: Int32Array;
  /** Aligned with `tokens`: label i is predicted from the tokens before i, so a sequence's first is always masked. */
  readonly labels: Int32Array;
  /** Where it has several sequences: where each starts, and then the number of tokens. */
  readonly boundaries?: readonly number[];
  /** What else its objective needs to know of it, such as a margin or a reward. */
  readonly numbers?: Readonly<Record<string, number>>;
  /** Set if it is a prompt to sample from, which has no targets. */
  readonly prompt?: Prompt;
  /** For samples: equally many values for each token, such as the sampler's log-probabilities. */
  readonly perToken?: Readonly<Record<string, Float32Array | Int32Array>>;
}

export const boundariesOf = ({ tokens, boundaries }: Example): readonly number[] => boundaries ?? [0, tokens.length];

/** Parts an example's first sequence where its last run of targets starts. Text that is all targets has no prompt. */
export function lastExchangeOf(example: Example): { prompt: Int32Array; answer: Int32Array } | undefined {
  const labels = example.labels.subarray(0, boundariesOf(example)[1]);
  const end = labels.findLastIndex((label) => label !== MASKED) + 1;
  const start = labels.subarray(0, end).lastIndexOf(MASKED) + 1;
  return start > 1 ? { prompt: example.tokens.slice(0, start), answer: example.tokens.slice(start, end) } : undefined;
}

/** Where a source's examples lie in a data set. */
export interface SourceRange {
  /** What evaluation calls it. */
  readonly name: string;
  /** The index of its first example. */
  readonly start: number;
  /** The number of its examples. */
  readonly length: number;
  /** Its share of the batches' examples. Without shares, an epoch has every example once. */
  readonly share?: number;
}

/** A data set of tokenized examples. */
export interface Examples {
  /** The number of examples. */
  readonly length: number;
  /** A copy of one example. */
  get(index: number): Example;
  /** The number of tokens in all of an example's sequences, without fetching it. */
  lengthOf(index: number): number;
  /** Where an example starts, such as `chats.jsonl, line 7`, if it came from a file. */
  placeOf?(index: number): string | undefined;
  /** @internal What was done to the row that an example came from, and what of it was left unread. */
  remarksOf?(index: number): readonly Remark[];
  /** @internal Where the examples came from, in order and without gaps. */
  readonly sources?: readonly SourceRange[];
  /** @internal The sources were read apart, and are not just files that follow each other. */
  readonly isMixture?: true;
  /** @internal What `fingerprintOf` gives, if it is known without reading the examples. */
  fingerprint?(): { tokens: number; hash: string };
}

type Extras = Omit<Example, 'tokens' | 'labels'>;
/** The values' name, whether they are floats, and their bytes in base64. */
type StoredValues = [string, boolean, string];

function storedValues(perToken: NonNullable<Example['perToken']>): StoredValues[] {
  return Object.entries(perToken)
    .sort(([a], [b]) => (a < b ? -1 : 1))
    .map(([name, values]) => {
      const bytes = Buffer.from(values.buffer, values.byteOffset, values.byteLength);
      return [name, values instanceof Float32Array, bytes.toString('base64')];
    });
}

/** All but an example's tokens and labels, as JSON that fills whole words. Undefined if it has nothing else. */
function extraWords({ boundaries, numbers, prompt, perToken }: Example): Int32Array | undefined {
  if (!boundaries && !numbers && !prompt && !perToken) return undefined;
  const json = Buffer.from(JSON.stringify({ boundaries, numbers, prompt, stored: perToken && storedValues(perToken) }));
  const words = new Int32Array(Math.ceil(json.length / 4));
  json.copy(Buffer.from(words.buffer).fill(' '));
  return words;
}

function extrasIn(words: Int32Array): Extras {
  const json = Buffer.from(words.buffer).toString() || '{}';
  const { stored, ...extras }: Extras & { stored?: StoredValues[] } = JSON.parse(json);
  const perToken = stored?.map(([name, areFloats, bytes]) => {
    const { buffer } = new Uint8Array(Buffer.from(bytes, 'base64'));
    return [name, areFloats ? new Float32Array(buffer) : new Int32Array(buffer)];
  });
  return perToken ? { ...extras, perToken: Object.fromEntries(perToken) } : extras;
}

/**
 * An example at four bytes a token. A label is nearly always its token or masked, so a masked token is stored as its
 * complement. Any other example stores its tokens, its labels, and then whatever else it has.
 */
export function compact(example: Example): Int32Array {
  const [{ tokens, labels }, extras] = [example, extraWords(example)];
  if (extras) return joined(Int32Array, [tokens, labels, extras]);
  const values = tokens.slice();
  for (let at = 0; at < tokens.length; at++) {
    if (labels[at] === MASKED) values[at] = ~(tokens[at] ?? 0);
    else if (labels[at] !== tokens[at]) return joined(Int32Array, [tokens, labels]);
  }
  return values;
}

/** Copies an example of `length` tokens out of what `compact` made. */
export function expand(values: Int32Array, length: number): Example {
  if (values.length > length) {
    const extras = extrasIn(values.slice(2 * length));
    return { tokens: values.slice(0, length), labels: values.slice(length, 2 * length), ...extras };
  }
  return {
    tokens: values.map((value) => (value < 0 ? ~value : value)),
    labels: values.map((value) => (value < 0 ? MASKED : value)),
  };
}

export function checkIndex(index: number, length: number): void {
  if (Number.isInteger(index) && index >= 0 && index < length) return;
  throw new ShardlineError('index', `there is no example ${index} among ${length}`);
}

/** The hash of a sequence of examples. Checkpoints hold it, so it must never change. */
export class ExampleHash {
  readonly #hash = createHash('sha256');

  add(example: Example): void {
    const [{ tokens, labels }, extras] = [example, extraWords(example)];
    this.#hash.update(Int32Array.of(tokens.length)).update(tokens).update(labels);
    // No length is negative, so this cannot pass for a further example.
    if (extras) this.#hash.update(Int32Array.of(-extras.length)).update(extras);
  }

  digest(): string {
    return this.#hash.digest('hex');
  }
}

const PAGE_VALUES = 1 << 18;

/** Examples in memory. */
export class ExampleStore implements Examples, Disposable {
  /** Each example's origin, and then its compact form. */
  readonly #pages: Int32Array[] = [];
  readonly #origins = new Origins();
  /** Four numbers per example: its page, its start there, its length, and how many values it takes. */
  #index = new Int32Array(1024);
  #length = 0;
  #usedInPage = 0;

  get length(): number {
    return this.#length;
  }

  add(example: Example, place?: Place, remarks?: readonly Remark[]): void {
    const values = compact(example);
    const size = ORIGIN_WORDS + values.length;
    let page = this.#pages.at(-1);
    if (!page || this.#usedInPage + size > page.length) {
      page = new Int32Array(Math.max(size, PAGE_VALUES));
      this.#pages.push(page);
      this.#usedInPage = 0;
    }
    const start = this.#usedInPage;
    page.set(this.#origins.pack(place, remarks), start);
    page.set(values, start + ORIGIN_WORDS);
    this.#usedInPage += size;

    if (this.#length * 4 === this.#index.length) {
      const grown = new Int32Array(this.#index.length * 2);
      grown.set(this.#index);
      this.#index = grown;
    }
    this.#index.set([this.#pages.length - 1, start, example.tokens.length, size], this.#length++ * 4);
  }

  [Symbol.dispose](): void {
    this.#pages.length = this.#length = this.#usedInPage = 0;
  }

  get(index: number): Example {
    return expand(this.#wordsOf(index).subarray(ORIGIN_WORDS), this.lengthOf(index));
  }

  lengthOf(index: number): number {
    checkIndex(index, this.#length);
    return this.#index[index * 4 + 2] ?? 0;
  }

  placeOf(index: number): string | undefined {
    return this.#origins.placeAt(this.#wordsOf(index));
  }

  remarksOf(index: number): readonly Remark[] {
    return this.#origins.remarksAt(this.#wordsOf(index));
  }

  #wordsOf(index: number): Int32Array {
    checkIndex(index, this.#length);
    const [page = 0, start = 0, , size = 0] = this.#index.subarray(index * 4, index * 4 + 4);
    return this.#pages[page]?.subarray(start, start + size) ?? new Int32Array();
  }
}
