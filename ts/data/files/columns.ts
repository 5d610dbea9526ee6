// What the names of a table's columns decide, before any row is read.
import { atPlace, type Place } from '../problems.js';
import { type Remark, unreadField } from '../remarks.js';
import type { ColumnReader } from '../rows/forms.js';

/** Each is counted for every row, and a table may have thousands of columns. */
const MAX_REMARKS = 32;

/** `names` are respelled. Throws unless they make up a form, with no field twice. */
export function checkColumns(place: Place, names: readonly string[], reader: ColumnReader, hasForm: boolean): void {
  atPlace(place, () => {
    if (!hasForm) throw reader.unknownForm(Object.fromEntries(names.map((name) => [name, ''])));
    reader.checkDistinct(names);
  });
}

/** The name under which each column is handed over, or null. `names` are the `given` ones respelled. */
export function usedColumns(
  given: readonly string[],
  names: readonly string[],
  reader: ColumnReader,
): (string | null)[] {
  const { keeps } = reader;
  if (keeps) return given.map((name) => (keeps(name) ? name : null));
  return names.map((name) => (reader.names.includes(name) ? name : null));
}

export function unreadColumns(names: readonly string[], reader: ColumnReader): Remark[] {
  if (reader.keeps) return [];
  const unread = [...new Set(names)].filter((name) => name.trim() !== '' && !reader.names.includes(name));
  const remarks = unread.map((name) => unreadField(name));
  return remarks.filter(({ mayMatter }, at) => mayMatter || at < MAX_REMARKS).slice(0, 2 * MAX_REMARKS);
}
