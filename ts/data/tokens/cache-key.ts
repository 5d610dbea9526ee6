// The name of some tokens in the cache: a hash of everything that could change them.
import { createHash } from 'node:crypto';
import { readdirSync, readFileSync, statSync } from 'node:fs';
import { endianness } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { ADDON_PATH } from '../../native/index.js';
import { isFile, isFolder, withIoErrors } from '../../support/files.js';
import { TOKENIZER_FILES } from '../../text/tokenizer-files.js';
import { unreadable } from '../files/bytes.js';
import type { WorkerSetup } from './encoder-pool.js';

/** More data than this is known by its files' stamps, as reading it would delay every start. */
const HASHED_BYTES = 1 << 24;
const LIBRARIES = ['csv-parse', 'lossless-json'];

const hashOf = (content: string | Buffer): string => createHash('sha256').update(content).digest('hex');

/** No program can set the change time back, as `cp -p` and `touch` do with the modification time. */
function stampOf(path: string): string {
  const { ino, size, mtimeNs, ctimeNs } = statSync(path, { bigint: true });
  return `${ino} ${size} ${mtimeNs} ${ctimeNs}`;
}

/** The contents of a file, or of all those in a folder. */
function contentsOf(path: string): unknown {
  if (isFolder(path))
    return readdirSync(path)
      .sort()
      .map((name) => [name, contentsOf(join(path, name))]);
  return isFile(path) ? hashOf(readFileSync(path)) : null;
}

/** The code itself rather than a version number, which nobody then has to remember to raise. */
function codeVersion(): unknown {
  const pathOf = (specifier: string) => fileURLToPath(import.meta.resolve(specifier));
  const own = ['../', '../../text/', '../../support/'].map(pathOf).map(contentsOf);
  return [own, [ADDON_PATH, ...LIBRARIES.map(pathOf)].map(stampOf), process.versions.unicode, endianness()];
}

/** Taken once: a package manager that links the same files elsewhere changes their stamps under a running process. */
let runningCode: unknown;

function dataVersion(files: readonly string[]): unknown {
  const each = <T>(describe: (file: string) => T): T[] =>
    files.map((file) => {
      try {
        return describe(file);
      } catch (error) {
        throw unreadable(file, error);
      }
    });
  const bytes = each((file) => statSync(file).size).reduce((sum, size) => sum + size);
  return each(bytes > HASHED_BYTES ? stampOf : contentsOf);
}

/** The files' names count, since they tell types apart and stand in the warnings. */
export function cacheKey(files: readonly string[], { tokenizerSource, options }: WorkerSetup): string {
  const { folder, ...changes } = tokenizerSource;
  // A tokenizer whose own files name no special tokens takes them from the config.
  const names = [...TOKENIZER_FILES, 'config.json', 'generation_config.json'];
  const tokenizer = withIoErrors(`read ${folder}`, () => names.map((name) => contentsOf(join(folder, name))));
  runningCode ??= codeVersion();
  return hashOf(JSON.stringify([runningCode, tokenizer, changes, options, files, dataVersion(files)])).slice(0, 32);
}
