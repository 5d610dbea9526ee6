// Checks options against any command's schema, and words what is wrong with them as flags.
import type { z } from 'zod';
import { type ErrorCode, ShardlineError } from '../native/index.js';
import { nearest, snakeCase } from './nearest-name.js';
import { adviceOn } from './other-names.js';

export const flagOf = (name: string): string => `--${name.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`)}`;
export const badOption = (message: string): ShardlineError => new ShardlineError('input', message);

const USERS_MISTAKES: readonly ErrorCode[] = ['input', 'argument', 'format', 'unsupported', 'hub', 'index'];
export const isUsersMistake = ({ code }: ShardlineError): boolean => USERS_MISTAKES.includes(code);

/** Checks options and fills in the defaults. The error names the first option that is wrong. */
export function parseOptions<S extends z.ZodObject>(schema: S, options: unknown): z.output<S> {
  const result = schema.safeParse(options);
  if (result.success) return result.data;
  const { issues } = result.error;
  const [unknown] = issues.flatMap((issue) => (issue.code === 'unrecognized_keys' ? issue.keys : []));
  if (unknown !== undefined) {
    const flags = Object.keys(schema.shape).map(flagOf);
    const advice = adviceOn(snakeCase(unknown), flags) ?? `the nearest is ${nearest(unknown, flags)}`;
    throw badOption(`there is no option \`${unknown}\`; ${advice}`);
  }
  const name = issues[0]?.path[0];
  if (typeof name !== 'string') throw badOption('the options must be an object');
  const given = (options as Record<string, unknown>)[name];
  if (given === undefined) throw badOption(`${flagOf(name)} is required`);
  throw badOption(`${flagOf(name)} is ${JSON.stringify(given)}, but takes ${issues[0]?.message}`);
}
