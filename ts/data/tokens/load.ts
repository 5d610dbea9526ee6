import { statSync } from 'node:fs';
import { option } from '../../native/index.js';
import { badInput } from '../../support/bad-input.js';
import type { Tokenizer } from '../../text/tokenizer.js';
import type { Example, Examples } from '../examples.js';
import { piecesOf } from '../files/plain-text.js';
import type { RawRow } from '../files/raw-row.js';
import { withSource } from '../files/sources.js';
import type { Place } from '../problems.js';
import type { Remark } from '../remarks.js';
import { type DataReport, Tally } from '../report.js';
import { ChunkEncoder, type EncodedChunk, type EncodeOptions } from './chunk-encoder.js';
import type { EncoderPool } from './encoder-pool.js';

export interface LoadOptions extends EncodeOptions {
  /** Called at most once, and only if a row needs a tokenizer. */
  readonly tokenizer: () => Tokenizer;
  /** Told how much of the files has been read. The total leaves pipes out. What it throws ends the loading. */
  readonly onProgress?: (bytes: number, totalBytes: number) => void;
}

/** What `loadExamples` gives. */
export interface LoadedExamples {
  /** In the order of the files and their rows. */
  readonly examples: Examples & Disposable;
  /** What was found in them, with the warnings to show. */
  readonly report: DataReport;
}

export type AddExample = (example: Example, place?: Place, remarks?: readonly Remark[]) => void;

/** Enough to keep the tokenizer's threads busy, and little enough to keep its memory small. */
const CHARACTERS_AT_ONCE = 1 << 18;
/** Even a row without text has a cost. */
const ROW_OVERHEAD = 32;
/** Small data is done before a worker could start. */
const CHUNKS_WITHOUT_WORKERS = 4;

/** Reads files in order, and hands their examples on in order, wherever they were encoded. */
class Loader {
  readonly #tally = new Tally();
  readonly #encoder: ChunkEncoder;
  readonly #underway: Promise<EncodedChunk>[] = [];
  #rows: RawRow[] = [];
  #characters = 0;
  #chunks = 0;
  #bytes = 0;
  #totalBytes = 0;
  #hasRows = false;

  constructor(
    readonly options: LoadOptions,
    readonly add: AddExample,
    readonly pool?: EncoderPool,
  ) {
    this.#encoder = new ChunkEncoder(options.tokenizer, options);
  }

  async load(files: readonly string[]): Promise<DataReport> {
    this.#totalBytes = files.reduce((total, file) => total + (statSync(file, { throwIfNoEntry: false })?.size ?? 0), 0);
    try {
      for (const file of files) await this.#addFile(file);
    } finally {
      // Also when reading fails, so that the first fault in the data is the one reported.
      await this.#finishRows();
    }
    const { columns = {}, asChat } = this.options;
    if (!this.#hasRows && (asChat || Object.keys(columns).length > 0)) {
      const fix = `Check the names in ${option('columns')} and the first line, or leave these options out`;
      throw badInput(
        `${option('columns')} and ${option('asChat')} need rows, but ${files.join(', ')} reads as plain text. ${fix}`,
      );
    }
    const report = this.#tally.report(files, this.options.maxLength);
    this.options.onProgress?.(this.#totalBytes, this.#totalBytes);
    return report;
  }

  #addFile(file: string): Promise<void> {
    const { maxLength, skipBadRows = false, encoding } = this.options;
    const onBytes = (count: number) => {
      this.#bytes += count;
    };
    return withSource(file, { reader: this.#encoder.reader, skipBadRows, encoding, onBytes }, async (source) => {
      for (const hint of source.hints ?? []) this.#tally.hint(hint);
      if ('rows' in source) {
        this.#hasRows = true;
        for await (const rows of source.rows) await this.#addRows(rows, source.remarks);
        return;
      }
      await this.#finishRows();
      for await (const { tokens, line } of piecesOf(source.text, () => this.#encoder.tokenizer, maxLength)) {
        this.#take(this.#encoder.encodePiece({ file, line }, tokens));
        this.#characters += tokens.length;
        if (this.#characters >= CHARACTERS_AT_ONCE) await this.#dispatch(0);
      }
    });
  }

  async #addRows(rows: readonly RawRow[], ofFile: readonly Remark[] = []): Promise<void> {
    for (const row of rows) {
      this.#rows.push(ofFile.length === 0 ? row : { ...row, remarks: row.remarks?.concat(ofFile) ?? ofFile });
      this.#characters += row.size + ROW_OVERHEAD;
      if ('problem' in row && !this.options.skipBadRows) await this.#finishRows();
      else if (this.#characters >= CHARACTERS_AT_ONCE) await this.#dispatch(2 * (this.pool?.size ?? 0));
    }
  }

  #finishRows(): Promise<void> {
    return this.#dispatch(0);
  }

  /** Starts on the rows that wait, and takes in results until at most `mayRemain` chunks are under way. */
  async #dispatch(mayRemain: number): Promise<void> {
    const rows = this.#rows;
    [this.#rows, this.#characters] = [[], 0];
    if (rows.length > 0 && this.pool && this.#chunks++ >= CHUNKS_WITHOUT_WORKERS) {
      const chunk = this.pool.encodeRows(rows);
      // Its failure is thrown when its turn comes.
      chunk.catch(() => {});
      this.#underway.push(chunk);
    } else if (rows.length > 0) {
      this.#take(this.#encoder.encodeRows(rows));
    }
    try {
      while (this.#underway.length > mayRemain) this.#take(await (this.#underway.shift() as Promise<EncodedChunk>));
      if (this.#bytes < this.#totalBytes - 1) this.options.onProgress?.(Math.floor(this.#bytes), this.#totalBytes);
    } catch (error) {
      this.#underway.length = 0;
      throw error;
    }
  }

  #take({ tokens, labels, rows, counts }: EncodedChunk): void {
    let end = 0;
    for (const { place, lengths, numbers, prompt, remarks } of rows) {
      this.#tally.addRow(place, lengths.length, remarks);
      for (const sequences of lengths) {
        const [start, boundaries] = [end, [0]];
        for (const length of sequences) {
          end += length;
          boundaries.push(end - start);
        }
        const example = { tokens: tokens.subarray(start, end), labels: labels.subarray(start, end), numbers, prompt };
        this.add(sequences.length > 1 ? { ...example, boundaries } : example, place, remarks);
      }
    }
    this.#tally.add(counts);
  }
}

/** Tokenizes files, and passes each example to `add`. It closes the pool. */
export async function tokenizeFiles(
  files: readonly string[],
  options: LoadOptions,
  add: AddExample,
  pool?: EncoderPool,
): Promise<DataReport> {
  try {
    return await new Loader(options, add, pool).load(files);
  } finally {
    await pool?.close();
  }
}
