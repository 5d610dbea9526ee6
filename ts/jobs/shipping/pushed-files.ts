// Which files of a folder are uploaded: only those that a loader reads, and their configs without what is local.
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { isLosslessNumber, parse, stringify } from 'lossless-json';
import { ADAPTER_CONFIG_FILE } from '../../models/adapters/config.js';
import { isAdapterFile, isAdapterFolder } from '../../models/adapters/save.js';
import { isModelFile } from '../../models/save.js';
import { badInput } from '../../support/bad-input.js';
import { isFile, isRecord, readJsonObject, readText, withIoErrors } from '../../support/files.js';
import { withFields } from '../../support/json-fields.js';
import { TEMPLATES_FOLDER, templateFiles } from '../../text/tokenizer-files.js';
import type { HubBase } from './training-facts.js';

export type ResultKind = 'model' | 'adapter' | 'gguf';

const MODELFILE = 'Modelfile';
const isGguf = (name: string): boolean => /^[^./][^/]*\.gguf$/.test(name);
const isTemplate = (name: string): boolean => name.startsWith(`${TEMPLATES_FOLDER}/`) && name.endsWith('.jinja');

/** Whether a path, in a folder or a repository, is one of such a result's. */
export function isFileOf(kind: ResultKind, path: string): boolean {
  if (kind === 'gguf') return isGguf(path) || path === MODELFILE;
  return isTemplate(path) || (kind === 'model' ? isModelFile : isAdapterFile)(path);
}

const namesIn = (folder: string): string[] => withIoErrors(`list ${folder}`, () => readdirSync(folder).sort());

export function kindOf(folder: string): ResultKind | undefined {
  const names = namesIn(folder);
  if (isAdapterFolder(folder)) return 'adapter';
  if (names.includes('config.json')) return 'model';
  return names.some(isGguf) ? 'gguf' : undefined;
}

/** transformers records where it has loaded from, and older releases the token that they used. */
const LOCAL_KEY = /(^|_)(path|file|dir|folder)$|^(token|(use_auth|hf|hub|access)_token)$/;
/** A token or a template may well look like a path. */
const TEXT_KEY = /token|content|template/;
const PATH = /^((~|\.{0,2})\/[^\s/]+\/|[A-Za-z]:\\)/;

function withoutLocal(value: unknown, key = ''): unknown {
  if (typeof value === 'string')
    return LOCAL_KEY.test(key) || (PATH.test(value) && !TEXT_KEY.test(key)) ? undefined : value;
  if (Array.isArray(value)) return value.map((one) => withoutLocal(one, key)).filter((one) => one !== undefined);
  if (!isRecord(value) || isLosslessNumber(value)) return value;
  return Object.fromEntries(Object.entries(value).map(([name, one]) => [name, withoutLocal(one, name)]));
}

function configText(path: string): string {
  // This says what is wrong with a damaged file.
  readJsonObject(path);
  const text = readText(path);
  const fields = parse(text, null, { onDuplicateKey: ({ newValue }) => newValue });
  const kept = withoutLocal(fields);
  return stringify(kept) === stringify(fields) ? text : `${stringify(kept, null, 2)}\n`;
}

/** An adapter's Modelfile may name its base by a path on this machine. */
const namesLocalFile = (modelfile: string): boolean =>
  /^\s*(FROM|ADAPTER)\s+"?(\/|~|\.\.|\.\/\S*\/|[A-Za-z]:\\)/im.test(modelfile);

/** The files to upload, by their paths in the repository, and the names of all else in the folder. */
export function filesOf(folder: string, kind: ResultKind, base: HubBase | undefined) {
  const isSent = (name: string): boolean =>
    isFileOf(kind, name) &&
    isFile(join(folder, name)) &&
    !(name === MODELFILE && namesLocalFile(readText(join(folder, name))));
  const names = namesIn(folder);
  const sent = [...new Set([...names, ...templateFiles(folder).map(([, path]) => path)])].filter(isSent);
  if (!sent.some((name) => /\.(safetensors|gguf)$/.test(name)))
    throw badInput(`${folder} has no weights as safetensors; give the folder that a run or an export has written`);
  const contentOf = (name: string): Blob | URL => {
    if (!name.endsWith('config.json')) return pathToFileURL(join(folder, name));
    const text = configText(join(folder, name));
    const ofBase = { base_model_name_or_path: base?.id ?? null, revision: base?.revision ?? null };
    return new Blob([name === ADAPTER_CONFIG_FILE ? withFields(text, ofBase) : text]);
  };
  return {
    files: new Map(sent.map((name) => [name, contentOf(name)])),
    others: names.filter((name) => !sent.some((path) => path.split('/')[0] === name)),
  };
}
