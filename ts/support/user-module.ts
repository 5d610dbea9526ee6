// Modules of the user's own, which ranks import by their paths.
import { realpathSync } from 'node:fs';
import { resolve } from 'node:path';
import { fileURLToPath, pathToFileURL } from 'node:url';
import { messageOf, option, ShardlineError } from '../native/index.js';
import { isFile } from './files.js';

function whyNotLoaded(path: string, cause: unknown): string {
  // Node's own message would name this module as the importer.
  if (!isFile(path)) return 'there is no such file';
  if ((cause as NodeJS.ErrnoException)?.code !== 'ERR_UNKNOWN_FILE_EXTENSION') return messageOf(cause);
  return `${messageOf(cause)}. Compile it, and give the JavaScript file. Node 22.18 and later load TypeScript as it is`;
}

/** `optionName` is the option that names it. */
export function importUserModule(path: string, optionName: string): Promise<Record<string, unknown>> {
  return import(pathToFileURL(resolve(path)).href).catch((cause: unknown) => {
    const message = `${option(optionName)} ${path} cannot be loaded: ${whyNotLoaded(path, cause)}`;
    throw new ShardlineError('input', message, { cause });
  });
}

/** Whether a module's URL is that of the script which this process runs. */
export function isMainScript(url: string): boolean {
  const [, script = ''] = process.argv;
  return isFile(script) && realpathSync(script) === fileURLToPath(url);
}
