// Turns an option schema into a command's flags, and the flags and a config file back into options.
import { type Command, Option } from 'commander';
import type { z } from 'zod';
import { messageOf } from '../native/index.js';
import { isRecord, readText } from '../records/files.js';
import { flagHelp } from '../trainer/option-types.js';
import { badOption, flagOf } from '../trainer/options.js';

function flagFor(name: string, type: z.ZodType): Option {
  const { placeholder, help = '' } = flagHelp.get(type) ?? {};
  const fallback = type.safeParse(undefined).data;
  if (!placeholder) return new Option(fallback === true ? flagOf(name).replace('--', '--no-') : flagOf(name), help);
  return new Option(
    `${flagOf(name)} <${placeholder}>`,
    fallback === undefined ? help : `${help} (default: ${fallback})`,
  );
}

export function addFlags(command: Command, schema: z.ZodObject): Command {
  for (const [name, type] of Object.entries(schema.shape)) command.addOption(flagFor(name, type));
  return command.option('--config <FILE>', 'YAML or JSON with the same options; flags override it');
}

const camelCase = (name: string): string => name.replace(/[-_]([a-z])/g, (_, letter: string) => letter.toUpperCase());

async function readConfig(path: string): Promise<Record<string, unknown>> {
  const { parse } = await import('yaml');
  let config: unknown;
  try {
    config = parse(readText(path)) ?? {};
  } catch (error) {
    throw badOption(`cannot read --config ${path}: ${messageOf(error)}`);
  }
  if (!isRecord(config)) throw badOption(`--config ${path} must hold options by name, such as "batch-size: 8"`);
  const entries = Object.entries(config).map(([key, value]) => {
    const negated = /^no[-_A-Z]/.test(key) && typeof value === 'boolean';
    const name = camelCase(key);
    return negated ? [name.charAt(2).toLowerCase() + name.slice(3), !value] : [name, value ?? undefined];
  });
  return Object.fromEntries(entries);
}

/** A flag on the left replaces a config file's choice of the one on the right, and the other way round. */
export type Alternatives = readonly (readonly [string, string])[];

/** The options that were given, as yet unchecked. */
export async function givenOptions(
  command: Command,
  alternatives: Alternatives = [],
): Promise<Record<string, unknown>> {
  const { config, ...values } = command.opts();
  const flags = Object.fromEntries(
    Object.entries(values).filter(([name]) => command.getOptionValueSource(name) === 'cli'),
  );
  const stored = config === undefined ? {} : await readConfig(config);
  for (const pair of alternatives) if (pair.some((name) => name in flags)) for (const name of pair) delete stored[name];
  return { ...stored, ...flags };
}
