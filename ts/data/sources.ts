// The one place that tells file types apart.
import { peek, textOf } from './decode.js';
import { jsonLines, jsonObjects, type RawRow } from './json-rows.js';
import { badInput } from './problems.js';

/** A file holds rows, or is one long text that comes in chunks. */
export type Source = { readonly rows: AsyncIterable<RawRow> } | { readonly text: AsyncIterable<string> };

const SNIFFED_CHARACTERS = 4096;
/** An array, or a first line that ends in a way that no whole row does. */
const SPREAD_ROWS = /^\[|^[^\n]*([{[,]\r?\n|\r[^\r\n])/;

/** Goes by content where it can, since JSON Lines are often named .json, or .txt by an editor. */
export async function openSource(file: string): Promise<Source> {
  const text = textOf(file);
  const [head, chunks] = await peek(text, (parts) => parts.join('').length >= SNIFFED_CHARACTERS);
  const start = head.join('').trimStart();
  const name = file.toLowerCase().replace(/\.gz$/, '');
  const refuse = async (cause: string) => {
    await text.return(undefined);
    throw badInput(`${file} ${cause}`);
  };
  if (start.startsWith('version https://git-lfs')) return refuse('is a Git LFS pointer. Run `git lfs pull` beside it');
  if (/\.(json|jsonl|ndjson)$/.test(name) || /^(\[\s*)?\{\s*"/.test(start)) {
    return { rows: SPREAD_ROWS.test(start) ? jsonObjects(file, chunks) : jsonLines(file, chunks) };
  }
  if (/\.(csv|tsv)$/.test(name)) return refuse('is a table; convert it to JSON Lines');
  if (start.includes('\0') && !name.endsWith('.txt')) return refuse('is not text; give JSON Lines or plain text');
  return { text: chunks };
}
