import { asFlags } from './option-names.js';

/** What kind of thing went wrong. docs/library.md describes each code. Later releases may add codes. */
export type ErrorCode =
  | 'argument'
  | 'shape'
  | 'dtype'
  | 'device'
  | 'index'
  | 'freed'
  | 'out-of-memory'
  | 'format'
  | 'io'
  | 'collective'
  | 'transport'
  | 'internal'
  | 'state'
  | 'input'
  | 'unsupported'
  | 'hub'
  | 'model'
  | 'objective'
  | 'completion'
  | 'statistics';

export const ERROR_CODES: readonly ErrorCode[] = [
  'argument',
  'shape',
  'dtype',
  'device',
  'index',
  'freed',
  'out-of-memory',
  'format',
  'io',
  'collective',
  'transport',
  'internal',
  'state',
  'input',
  'unsupported',
  'hub',
  'model',
  'objective',
  'completion',
  'statistics',
];

/** Errors' messages as they were worded, before their options were spelled. */
const wordings = new WeakMap<Error, string>();

/** Every error that Shardline throws. The message gives the cause and, where there is one, the fix. */
export class ShardlineError extends Error {
  /** For logs; a program tests `code`. */
  override readonly name: string = 'ShardlineError';

  constructor(
    /** What kind of thing went wrong. */
    readonly code: ErrorCode,
    message: string,
    options?: ErrorOptions,
  ) {
    super(asFlags(message), options);
    wordings.set(this, message);
  }
}

/** The binary is missing or does not load, so nothing else in the package can be imported. */
export class AddonError extends ShardlineError {
  constructor(message: string, options?: ErrorOptions) {
    super('unsupported', message, options);
  }
}

/** For passing an error on in another message, with its options still to be spelled. `error.message` has flags. */
export function messageOf(error: unknown): string {
  if (!(error instanceof Error)) return String(error);
  const wording = wordings.get(error);
  // Users' code may have changed the message on its way up.
  return wording !== undefined && asFlags(wording) === error.message ? wording : error.message;
}

/** Gives an error another message, and keeps its class, its cause and its stack. */
export function reword(error: Error, message: string): Error {
  const spelled = asFlags(message);
  error.stack = error.stack?.replace(error.message, () => spelled);
  error.message = spelled;
  wordings.set(error, message);
  return error;
}
