// Turns an option schema into a command's flags, and the flags and a config file back into options.
import { type Command, Option } from 'commander';
import type { z } from 'zod';
import { asFlags } from '../native/index.js';
import { asGiven, type Declared, declarationsOf, helpOf, placeholderOf } from '../options/declaration.js';
import type { Reporter } from '../reporters/events.js';
import { type Config, readConfig, untrainedWarning } from './config-file.js';

const MOST_FLAGS_WITHOUT_HEADINGS = 30;

function flagFor(name: string, declared: Declared): Option {
  const placeholder = placeholderOf(declared);
  const flag = asFlags(asGiven(name, declared));
  return new Option(placeholder ? `${flag} <${placeholder}>` : flag, asFlags(helpOf(declared)));
}

const schemas = new WeakMap<Command, z.ZodObject>();

export function addFlags(command: Command, schema: z.ZodObject): Command {
  schemas.set(command, schema);
  const options = declarationsOf(schema.shape);
  for (const [name, declared] of options) {
    const heading = (options.length > MOST_FLAGS_WITHOUT_HEADINGS && declared.heading) || 'Options';
    command.addOption(flagFor(name, declared).helpGroup(`${heading}:`));
  }
  return command.option('--config <FILE>', "YAML or JSON with the same options, or a run's; flags override it");
}

/** What the command line gives, and what its config does. `schema` may be a part of the command's. */
export async function givenParts(
  command: Command,
  schema = schemas.get(command) as z.ZodObject,
): Promise<{ flags: Record<string, unknown>; config: Config }> {
  const { config: path, ...values } = command.opts();
  const flags = Object.fromEntries(
    Object.entries(values).filter(([name]) => command.getOptionValueSource(name) === 'cli'),
  );
  return { flags, config: path === undefined ? { options: {} } : await readConfig(path, command, schema, flags) };
}

/** The options that were given, as yet unchecked. */
export async function givenOptions<Options>(command: Command): Promise<Options> {
  const { flags, config } = await givenParts(command);
  for (const [name, { insteadOf }] of declarationsOf((schemas.get(command) as z.ZodObject).shape)) {
    const pair = insteadOf ? [name, insteadOf] : [];
    if (pair.some((one) => one in flags)) for (const one of pair) delete config.options[one];
  }
  return { ...config.options, ...flags } as Options;
}

/** Those of a command whose result is the model's own, which says so if that is an untrained one. */
export async function givenModelOptions<Options>(
  command: Command,
  report: Reporter,
  schema?: z.ZodObject,
): Promise<Options> {
  const { flags, config } = await givenParts(command, schema);
  const message = untrainedWarning(config, flags);
  if (message) report({ type: 'warning', message });
  return { ...config.options, ...flags } as Options;
}
