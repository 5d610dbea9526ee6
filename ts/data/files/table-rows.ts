// CSV and TSV. Every cell stays the text that it is.
import { type CsvError, Parser } from 'csv-parse';
import { countLines } from '../../support/text.js';
import { badRow, type Place } from '../problems.js';
import type { ColumnReader } from '../rows/forms.js';
import { checkColumns } from './columns.js';
import { MAX_ROW_CHARACTERS, type RawRow, TOO_LONG } from './raw-row.js';
import { filledCells, type Header, TABLE_OPTIONS, type TableRecord } from './table-header.js';

const QUOTING = 'Put the whole cell in quotes, and write each quote within it twice';
const UNCLOSED = `a quote opens a cell and does not close it. ${QUOTING}`;
/** Valid UTF-8 can hold this noncharacter, but text has no use for it. */
const NO_DELIMITER = '\uFFFF';

const inQuotes = (cell: string): string => `"${cell.replaceAll('"', '""')}"`;

function delimitersOf({ names, delimiter, isSpaced }: Header): string[] {
  // With one column there is nothing to separate, and a spreadsheet that uses semicolons leaves commas bare.
  if (names.length === 1) return [NO_DELIMITER];
  return isSpaced ? [`${delimiter} `, delimiter] : [delimiter];
}

/** The records that end in each chunk. */
async function* recordsOf(chunks: AsyncIterable<string>, delimiter: string[]): AsyncGenerator<TableRecord[]> {
  // Taken as they are parsed, since a stream that fails drops what it still holds.
  const records: TableRecord[] = [];
  const on_record = (record: unknown) => void records.push(record as TableRecord);
  const parser = new Parser({ ...TABLE_OPTIONS, delimiter, on_record }).on('error', () => {});
  async function* feed(chunk?: string) {
    const error = await new Promise((done) => (chunk === undefined ? parser.end(done) : parser.write(chunk, done)));
    yield records.splice(0);
    if (error) throw error;
  }
  for await (const chunk of chunks) yield* feed(chunk);
  yield* feed();
}

function rowOf(place: Place, { record, raw }: TableRecord, { names, used, delimiter, titles }: Header): RawRow {
  const refuse = (problem: string): RawRow => ({ place, size: 0, problem });
  if (titles > 0 && raw.trim() === '```')
    return refuse('the table stands in a Markdown fence. Remove both lines of ```');
  // The parser hands over a cell whose quotes do not pair up with its opening quote still on.
  const stray = record.find((cell) => cell.startsWith('"') && !raw.includes(inQuotes(cell)));
  // There is no telling how many rows such a cell has swallowed, so it cannot be skipped.
  if (stray?.includes('\n')) throw badRow(place, UNCLOSED);
  // Many writers of TSV never quote, so there a quote is text.
  const isLiteral = delimiter === '\t' && stray !== undefined && raw.includes(stray);
  if (stray !== undefined && !isLiteral) return refuse(`a cell goes on after its closing quote. ${QUOTING}`);
  if (raw.length > MAX_ROW_CHARACTERS) return refuse(TOO_LONG);
  const width = names.findLastIndex((name) => name.trim() !== '') + 1;
  if (record.length < width || filledCells(record.slice(width)) > 0) {
    const fix = `Put a cell that holds ${JSON.stringify(delimiter)} or a line break in quotes`;
    return refuse(`the header has ${width} cells, but the row has ${record.length}. ${fix}`);
  }
  const lines = raw.trimEnd().split('\n');
  if (
    delimiter === '\t' &&
    width > 1 &&
    lines.length > 1 &&
    lines.every((line) => line.split('\t').length === names.length)
  )
    return refuse(`a quoted cell spans ${lines.length} lines that each look like a row. If they are rows: ${QUOTING}`);
  const cells = used.flatMap((name, at) => (name === null ? [] : [[name, record[at]]]));
  return { place, size: raw.length, fields: Object.fromEntries(cells) };
}

/** `chunks` must end lines with LF alone. */
export async function* tableRows(
  file: string,
  chunks: AsyncIterable<string>,
  header: Header,
  reader: ColumnReader,
): AsyncGenerator<RawRow[]> {
  const { names } = header;
  checkColumns({ file, line: header.line }, names, reader, header.matches > 0);
  // Files that were joined repeat their header, where a byte order mark keeps the parser from taking quotes off.
  const bare = (cell = '') =>
    cell
      .replace(/^\uFEFF"(.*)"$/, '$1')
      .trim()
      .toLowerCase();
  const isHeader = (cells: string[]) =>
    cells.length > 1 && cells.every((cell, at) => at < names.length && bare(cell) === bare(names[at]));
  let [line, unfinished] = [1, 0];
  async function* limited() {
    for await (const chunk of chunks) {
      yield chunk;
      unfinished += chunk.length;
      if (unfinished > 2 * MAX_ROW_CHARACTERS) throw badRow({ file, line }, `${TOO_LONG}, unless ${UNCLOSED}`);
    }
  }
  try {
    for await (const records of recordsOf(limited(), delimitersOf(header))) {
      if (records.length > 0) unfinished = 0;
      yield records.flatMap((found) => {
        const place = { file, line };
        line += countLines(found.raw);
        const isData = place.line > header.line && filledCells(found.record) > 0 && !isHeader(found.record);
        return isData ? rowOf(place, found, header) : [];
      });
    }
  } catch (error) {
    throw (error as CsvError).code === 'CSV_QUOTE_NOT_CLOSED' ? badRow({ file, line }, UNCLOSED) : error;
  }
}
