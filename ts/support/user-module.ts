// Modules of the user's own, which ranks import by their paths.
import { realpathSync } from 'node:fs';
import { resolve } from 'node:path';
import { fileURLToPath, pathToFileURL } from 'node:url';
import { messageOf, option, ShardlineError } from '../native/index.js';
import { isFile } from './files.js';

/** `optionName` is the option that names it. */
export function importUserModule(path: string, optionName: string): Promise<Record<string, unknown>> {
  return import(pathToFileURL(resolve(path)).href).catch((cause: unknown) => {
    const isTypeScript = (cause as NodeJS.ErrnoException)?.code === 'ERR_UNKNOWN_FILE_EXTENSION';
    const fix = isTypeScript
      ? '. Compile it, and give the JavaScript file. Node 22.18 and later load TypeScript as it is'
      : '';
    throw new ShardlineError('input', `${option(optionName)} ${path} cannot be loaded: ${messageOf(cause)}${fix}`, {
      cause,
    });
  });
}

/** Whether a module's URL is that of the script which this process runs. */
export function isMainScript(url: string): boolean {
  const [, script = ''] = process.argv;
  return isFile(script) && realpathSync(script) === fileURLToPath(url);
}
