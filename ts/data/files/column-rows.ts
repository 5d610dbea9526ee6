// Parquet and Arrow. The addon reads the columns that rows use, and gives each row as the JSON that JSON Lines would have.
import { statSync } from 'node:fs';
import { setImmediate } from 'node:timers/promises';
import { native, option, ShardlineError } from '../../native/index.js';
import { badInput } from '../../support/bad-input.js';
import type { Remark } from '../remarks.js';
import { MEDIA } from '../rows/foreign-fields.js';
import type { ColumnReader } from '../rows/forms.js';
import { checkColumns, unreadColumns, usedColumns } from './columns.js';
import { jsonRow, MAX_ROW_CHARACTERS, type RawRow } from './raw-row.js';

/** Each with its first bytes in hexadecimal. */
export const COLUMN_FORMATS = [
  { name: 'Parquet', magic: /^50415231[01]/, ending: /\.(parquet|parq|pq)$/i },
  { name: 'Arrow', magic: /^(4152524f573100|ffffffff)/, ending: /\.(arrows?|feather|ipc)$/i },
] as const;

export type ColumnFormat = (typeof COLUMN_FORMATS)[number]['name'];

/** In UTF-8 a character takes up to three bytes. */
const MAX_ROW_BYTES = 3 * MAX_ROW_CHARACTERS;

const SPELLED: readonly Remark[] = [
  { kind: 'spelled', text: 'is from a file with typed numbers, dates or JSON, which are spelled as in JSON Lines' },
];

function refusing<T>(file: string, format: ColumnFormat, body: () => T): T {
  try {
    return body();
  } catch (error) {
    if (!(error instanceof ShardlineError)) throw error;
    if (error.code !== 'format') throw badInput(`cannot read ${file}: ${error.message}`);
    // The library's words may quote the file's bytes.
    const cause = error.message.replace(/^(\w+ ?\w*: |\w+ \w+ error: )+|\.$/g, '').replace(/\p{Cc}+/gu, ' ');
    throw badInput(
      `${file} cannot be read as ${format}: ${cause.slice(0, 300)}. It is damaged or cut short; get it again`,
    );
  }
}

export function openColumns(
  file: string,
  format: ColumnFormat,
  reader: ColumnReader,
  onBytes: (count: number) => void,
): { rows: AsyncIterable<RawRow[]>; remarks: Remark[] } {
  const isParquet = format === 'Parquet';
  const given = refusing(file, format, () => native.tableColumns(file, isParquet));
  const names = reader.respell(given);
  checkColumns({ file, row: 1 }, names, reader, reader.accepts(names));
  const used = usedColumns(given, names, reader);
  const withWayOut = (problem: string): string => {
    const name = names[given.findIndex((column) => problem.startsWith(`the column "${column}" holds bytes`))];
    const isOptional = name !== undefined && reader.accepts(names.filter((other) => other !== name));
    return isOptional && (!reader.keeps || MEDIA.has(name))
      ? `${problem}, or leave the column unread with ${option('columns')} ${name}=-`
      : problem;
  };

  async function* rows(): AsyncGenerator<RawRow[]> {
    const { size } = statSync(file);
    const table = refusing(file, format, () => native.openTable(file, isParquet, used, MAX_ROW_BYTES));
    try {
      for (let [row, counted] = [0, 0]; ; ) {
        const found = refusing(file, format, () => native.nextRows(table));
        if (found.rows.length === 0) return;
        onBytes(size * (found.progress - counted));
        counted = found.progress;
        const remarks = found.hasSpellings ? SPELLED : undefined;
        yield found.rows.map((json) => {
          const place = { file, row: ++row };
          return typeof json === 'string'
            ? { ...jsonRow(place, json), remarks }
            : { place, size: 0, problem: withWayOut(json.problem) };
        });
        // Nothing here waits for the disk, and signals and timers need their turn.
        await setImmediate();
      }
    } finally {
      native.closeTable(table);
    }
  }
  return { rows: rows(), remarks: unreadColumns(names, reader) };
}
