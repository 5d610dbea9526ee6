// Reads --config. Every command takes a run's, and passes over what only training needs.
import { isAbsolute, join, relative } from 'node:path';
import type { Command } from 'commander';
import type { z } from 'zod';
import { idleHubFlags } from '../jobs/setup/data/data-sources.js';
import { isAdapterFolder } from '../models/adapters/save.js';
import { messageOf } from '../native/index.js';
import { allOf } from '../options/advice/other-names.js';
import { TRAIN_SCHEMA } from '../options/commands.js';
import { badOption, wrongValues } from '../options/parse-options.js';
import { isFolder, isRecord, readText } from '../support/files.js';
import { speltNumber } from '../text/jinja/json.js';
import { adviceFor } from './advice.js';

type Options = Record<string, unknown>;

export interface Config {
  /** Those that the command has. */
  readonly options: Options;
  /** The run's `out`, if this is a run's config and the command does not train. */
  readonly run?: string;
}

const camelCase = (name: string): string => name.replace(/[-_]([a-z])/g, (_, letter: string) => letter.toUpperCase());
const isTrains = (name: string): boolean => Object.hasOwn(TRAIN_SCHEMA.shape, name);

async function readEntries(path: string): Promise<[key: string, value: unknown][]> {
  const { isPair, parseDocument, visit } = await import('yaml');
  let config: unknown;
  try {
    const document = parseDocument(readText(path));
    if (document.errors[0]) throw document.errors[0];
    visit(document, {
      Scalar(place, node, owners) {
        const isVariable = owners.some((owner) => isPair(owner) && camelCase(String(owner.key)) === 'templateArgs');
        if (isVariable && place !== 'key' && typeof node.value === 'number' && /^[\d.eE+-]+$/.test(node.source ?? ''))
          node.value = speltNumber(node.source as string);
      },
    });
    config = document.toJS() ?? {};
  } catch (error) {
    throw badOption(`cannot read --config ${path}: ${messageOf(error)}`);
  }
  if (!isRecord(config)) throw badOption(`--config ${path} must hold options by name, such as "batch-size: 8"`);
  // The run.json that a run writes.
  if (isRecord(config.options) && Array.isArray(config.ranks))
    return Object.entries(config.options).filter(([name]) => isTrains(name));
  return Object.entries(config);
}

function isWithin(path: string, folder: string): boolean {
  const way = relative(folder, path);
  return !way.startsWith('..') && !isAbsolute(way);
}

/** `flags` are the command line's, which override the file's options. */
export async function readConfig(path: string, command: Command, schema: z.ZodObject, flags: Options): Promise<Config> {
  const [options, passedOver, faults]: [Options, Options, string[]] = [{}, {}, []];
  for (const [key, value] of await readEntries(path)) {
    const isNegated = /^no[-_A-Z]/.test(key) && typeof value === 'boolean';
    const name = camelCase(isNegated ? key.replace(/^no[-_]?(.?)/, (_, letter: string) => letter.toLowerCase()) : key);
    if (name === 'config') throw badOption(`--config ${path} names another config; put all options in one file`);
    const isFlag = command.options.some((option) => option.attributeName() === name);
    const isOwn = isTrains(name) ? Object.hasOwn(schema.shape, name) : isFlag;
    if (isOwn || isTrains(name)) (isOwn ? options : passedOver)[name] = isNegated ? !value : (value ?? undefined);
    else faults.push(`unknown option '${key}' in ${path}; ${adviceFor(command, key, value)}`);
  }
  const wrong = wrongValues(schema, { ...options, ...flags });
  if (faults.length + wrong.length > 0) throw badOption(allOf([...faults, ...wrong]));

  const out = passedOver.out ?? options.out;
  const run = Object.keys(passedOver).length > 0 && typeof out === 'string' ? out : undefined;
  // What a run has made holds the adapter that it started from.
  const { model } = flags;
  if (typeof model === 'string' && (isAdapterFolder(model) || (run && isWithin(model, run)))) {
    delete options.adapter;
    delete options.revision;
  }
  // The file's choices for data on the Hub lapse where this command reads other data.
  const idleInFile = idleHubFlags({ ...passedOver, ...options });
  for (const name of idleHubFlags({ ...options, ...flags })) if (!idleInFile.includes(name)) delete options[name];
  return { options, run };
}

/** A run's config names the model that the run starts from, which is easily taken for the one that it has trained. */
export function untrainedWarning({ run }: Config, flags: Options): string | undefined {
  if (run === undefined || flags.model !== undefined || flags.adapter !== undefined) return undefined;
  const result = ['adapter', 'model', 'best'].map((name) => join(run, name)).find(isFolder);
  const fix = result ? `for the trained one, add --model ${result}` : `${run} holds no trained one yet`;
  return `this is the model that the run starts from, without its training; ${fix}`;
}
