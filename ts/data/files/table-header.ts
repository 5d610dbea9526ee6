// Finds a table's header and delimiter by the names that rows need, so that neither is guessed from its cells.
import { type Options, parse } from 'csv-parse/sync';
import { countLines } from '../../support/text.js';
import type { ColumnReader } from '../rows/forms.js';
import { usedColumns } from './columns.js';

/** Quotes and counts of cells are checked row by row, where the line is known and the row can be skipped. */
export const TABLE_OPTIONS: Options = {
  raw: true,
  relax_quotes: true,
  relax_column_count: true,
  record_delimiter: '\n',
};

export interface TableRecord {
  readonly record: string[];
  /** Its text in the file. */
  readonly raw: string;
}

export interface Header {
  readonly delimiter: string;
  /** Whether a space follows each delimiter, in the rows as in the header, and so is no part of a cell. */
  readonly isSpaced: boolean;
  readonly line: number;
  /** In the spelling of the fields that they match. */
  readonly names: readonly string[];
  /** The name under which each column is handed over, or null. */
  readonly used: readonly (string | null)[];
  /** How many of the names are fields that rows may have; 0 unless they make up a form. */
  readonly matches: number;
  /** How many lines with text stand above it. */
  readonly titles: number;
}

const SEARCHED_RECORDS = 30;

export const filledCells = (cells: readonly string[]): number => cells.filter((cell) => cell.trim() !== '').length;

const startSpaced = (cells: readonly string[]): boolean => cells.slice(1).every((cell) => /^( |$)/.test(cell));

/** Takes the header and the rows after it. A row with quotes may not have been split rightly, so it has no say. */
function isSpaced([header, ...rows]: readonly TableRecord[]): boolean {
  const plain = rows.filter(({ record, raw }) => filledCells(record) > 1 && !raw.includes('"'));
  return (
    header?.record[1]?.[0] === ' ' && [header, ...plain].every(({ record }) => startSpaced(record)) && plain.length > 0
  );
}

function candidates(start: string, delimiter: string, reader: ColumnReader): Header[] {
  const options = { ...TABLE_OPTIONS, delimiter, to: SEARCHED_RECORDS, skip_records_with_error: true };
  let [next, titles, widest] = [1, 0, 0];
  const records = parse(start, options) as unknown as TableRecord[];
  return records.flatMap(({ record, raw }, at) => {
    const [line, filled, names] = [next, filledCells(record), reader.respell(record)];
    next += countLines(raw);
    if (filled === 0 || /^sep=.?$/.test(raw.trim())) return [];
    const known = reader.accepts(names) ? names.filter((name) => reader.names.includes(name)).length : 0;
    // One known word under a line that is as wide is more likely a cell than a header.
    const matches = known === 1 && widest >= Math.max(2, filled) ? 0 : known;
    widest = Math.max(widest, filled);
    return {
      delimiter,
      isSpaced: isSpaced(records.slice(at)),
      line,
      names,
      used: usedColumns(record, names, reader),
      matches,
      titles: titles++,
    };
  });
}

/** The line that names most fields, or else the first with several cells. Earlier lines, and then delimiters, win a tie. */
export function findHeader(start: string, delimiters: readonly string[], reader: ColumnReader): Header | undefined {
  const lines = delimiters.flatMap((delimiter) => candidates(start, delimiter, reader));
  const [named] = lines.filter(({ matches }) => matches > 0).sort((a, b) => b.matches - a.matches || a.line - b.line);
  const [firstWide] = lines.filter(({ names }) => filledCells(names) > 1).sort((a, b) => a.line - b.line);
  return named ?? firstWide ?? lines[0];
}
