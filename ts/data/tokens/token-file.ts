// A file of tokenized examples, in the host's byte order:
//   for each example   a checksum, its origin in the data, and then its compact form
//   the index          for each example, twice its length, plus 1 if its labels are stored
//   the groups' sizes  for each example, the words of what else it has, up to the last example that has any
//   the summary        JSON
//   the trailer        the number of examples and of those sizes, the summary's bytes, and a checksum of all three parts
import { closeSync, fstatSync, fsyncSync, futimesSync, readSync, rmSync, writeFileSync } from 'node:fs';
import { crc32 } from 'node:zlib';
import { option, ShardlineError } from '../../native/index.js';
import { withIoErrors } from '../../support/files.js';
import { checkIndex, compact, type Example, ExampleHash, type Examples, expand } from '../examples.js';
import { ORIGIN_WORDS, Origins, type OriginTables } from '../origins.js';
import type { Place } from '../problems.js';
import type { Remark } from '../remarks.js';
import type { DataReport } from '../report.js';

interface Summary {
  readonly key: string;
  readonly report: DataReport;
  readonly hash: string;
  readonly origins: OriginTables;
  /** The file's modification time, in seconds. It lies in the past, so any later write shows. */
  readonly stamp: number;
}

const TRAILER_BYTES = 16;
const BUFFERED_WORDS = 1 << 18;
/** Only the place of every so many examples is kept, and the others are found by adding up sizes. */
const STRIDE = 64;

/** The index goes in, so that a whole example in the wrong place is noticed too. */
const checksumOf = (origin: Int32Array, values: Int32Array, index: number): number =>
  (crc32(values, crc32(origin)) ^ index) | 0;

/** Words that are gathered in pages, so that growing never copies them. */
class Pages {
  readonly full: Int32Array[] = [];
  #page = new Int32Array(BUFFERED_WORDS);
  #used = 0;

  add(words: ArrayLike<number>): void {
    if (this.#used + words.length > this.#page.length) {
      this.full.push(this.#page.subarray(0, this.#used));
      [this.#page, this.#used] = [new Int32Array(Math.max(BUFFERED_WORDS, words.length)), 0];
    }
    this.#page.set(words, this.#used);
    this.#used += words.length;
  }

  get all(): Int32Array[] {
    return [...this.full, this.#page.subarray(0, this.#used)];
  }
}

/** Writes to an open, empty file. What the system refuses becomes an 'io' error. */
export class TokenFileWriter {
  readonly #hash = new ExampleHash();
  readonly #body = new Pages();
  readonly #index = new Pages();
  readonly #groupSizes = new Pages();
  readonly #origins = new Origins();
  #count = 0;
  #sized = 0;

  constructor(
    readonly descriptor: number,
    readonly folder: string,
  ) {}

  add(example: Example, place?: Place, remarks?: readonly Remark[]): void {
    const [packed, values] = [Int32Array.from(this.#origins.pack(place, remarks)), compact(example)];
    const { length } = example.tokens;
    this.#hash.add(example);
    this.#body.add([checksumOf(packed, values, this.#count++), ...packed]);
    this.#body.add(values);
    this.#index.add([2 * length + Number(values.length > length)]);
    const groupSize = values.length - 2 * length;
    while (groupSize > 0 && this.#sized < this.#count)
      this.#groupSizes.add([++this.#sized < this.#count ? 0 : groupSize]);
    if (this.#body.full.length > 0) this.#write(this.#body.full.splice(0));
  }

  finish(key: string, report: DataReport): void {
    // Some file systems keep only even seconds.
    const stamp = 2 * Math.floor(Date.now() / 2000) - 2;
    const summary = Buffer.from(
      JSON.stringify({
        key,
        report,
        hash: this.#hash.digest(),
        origins: this.#origins.tables,
        stamp,
      } satisfies Summary),
    );
    const tail = [...this.#index.all, ...this.#groupSizes.all, summary];
    const checksum = tail.reduce((sum, part) => crc32(part, sum), 0);
    this.#write([...this.#body.all, ...tail, Uint32Array.of(this.#count, this.#sized, summary.length, checksum)]);
    withIoErrors(`write to ${this.folder}`, () => {
      fsyncSync(this.descriptor);
      futimesSync(this.descriptor, new Date(), stamp);
    });
  }

  #write(parts: readonly NodeJS.ArrayBufferView[]): void {
    for (const part of parts) withIoErrors(`write to ${this.folder}`, () => writeFileSync(this.descriptor, part));
  }
}

/** Examples that are read from disk when they are needed. */
export class TokenFile implements Examples, Disposable {
  readonly #path: string;
  readonly #index: Uint32Array;
  readonly #groupSizes: Uint32Array;
  readonly #origins: Origins;
  /** In words. */
  readonly #starts: number[] = [];
  #descriptor: number | undefined;

  private constructor(
    descriptor: number,
    path: string,
    index: Uint32Array,
    groupSizes: Uint32Array,
    readonly summary: Summary,
  ) {
    [this.#descriptor, this.#path, this.#index, this.#groupSizes] = [descriptor, path, index, groupSizes];
    this.#origins = new Origins(summary.origins);
    for (let [at, start] = [0, 0]; at < index.length; start += this.#wordsOf(at++)) {
      if (at % STRIDE === 0) this.#starts.push(start);
    }
  }

  /** Takes over an open file, unless it is damaged or holds something else than `key` says. */
  static open(descriptor: number, path: string, key: string): TokenFile | undefined {
    const { size, mtimeMs } = fstatSync(descriptor);
    const trailer = new Uint32Array(4);
    if (size >= TRAILER_BYTES) readSync(descriptor, trailer, 0, TRAILER_BYTES, size - TRAILER_BYTES);
    const [count = 0, sized = 0, summaryBytes = 0, checksum] = trailer;
    const indexStart = size - TRAILER_BYTES - summaryBytes - 4 * (count + sized);
    if (count === 0 || summaryBytes > 2 ** 24 || indexStart < 4 * count) return undefined;
    const [index, text] = [new Uint32Array(count + sized), Buffer.alloc(summaryBytes)];
    readSync(descriptor, index, 0, index.byteLength, indexStart);
    readSync(descriptor, text, 0, summaryBytes, indexStart + index.byteLength);
    if (crc32(text, crc32(index)) !== checksum) return undefined;
    const summary = JSON.parse(text.toString()) as Summary;
    const isWhole = summary.key === key && mtimeMs === summary.stamp * 1000;
    return isWhole
      ? new TokenFile(descriptor, path, index.subarray(0, count), index.subarray(count), summary)
      : undefined;
  }

  get length(): number {
    return this.#descriptor === undefined ? 0 : this.#index.length;
  }

  lengthOf(index: number): number {
    checkIndex(index, this.length);
    return (this.#index[index] ?? 0) >>> 1;
  }

  get(index: number): Example {
    return expand(this.#read(index).values, this.lengthOf(index));
  }

  placeOf(index: number): string | undefined {
    return this.#origins.placeAt(this.#read(index).origin);
  }

  remarksOf(index: number): readonly Remark[] {
    return this.#origins.remarksAt(this.#read(index).origin);
  }

  fingerprint(): { tokens: number; hash: string } {
    return { tokens: this.summary.report.tokens, hash: this.summary.hash };
  }

  #wordsOf(index: number): number {
    const entry = this.#index[index] ?? 0;
    return 1 + ORIGIN_WORDS + (entry >>> 1) * (1 + (entry & 1)) + (this.#groupSizes[index] ?? 0);
  }

  #read(index: number): { origin: Int32Array; values: Int32Array } {
    checkIndex(index, this.length);
    let start = this.#starts[Math.floor(index / STRIDE)] ?? 0;
    for (let at = index - (index % STRIDE); at < index; at++) start += this.#wordsOf(at);
    const words = new Int32Array(this.#wordsOf(index));
    const read = withIoErrors(`read ${this.#path}`, () =>
      readSync(this.#descriptor ?? -1, words, 0, words.byteLength, 4 * start),
    );
    const [origin, values] = [words.subarray(1, 1 + ORIGIN_WORDS), words.subarray(1 + ORIGIN_WORDS)];
    if (read === words.byteLength && words[0] === checksumOf(origin, values, index)) return { origin, values };
    withIoErrors(`remove the damaged ${this.#path}`, () => rmSync(this.#path, { force: true }));
    const fix = `Start again, with ${option('resume')} for a run, and the data is tokenized anew`;
    throw new ShardlineError('io', `the cached tokens in ${this.#path} were damaged, and are now removed. ${fix}`);
  }

  [Symbol.dispose](): void {
    if (this.#descriptor !== undefined) closeSync(this.#descriptor);
    this.#descriptor = undefined;
  }
}

/** The hash of some examples and the number of their tokens. A token file knows both without reading them. */
export function fingerprintOf(examples: Examples): { tokens: number; hash: string } {
  if (examples.fingerprint) return examples.fingerprint();
  const hash = new ExampleHash();
  let tokens = 0;
  for (let index = 0; index < examples.length; index++) {
    hash.add(examples.get(index));
    tokens += examples.lengthOf(index);
  }
  return { tokens, hash: hash.digest() };
}
