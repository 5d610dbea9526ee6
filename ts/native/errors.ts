/** What kind of thing went wrong. The library guide describes each code. Later releases may add codes. */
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
    super(message, options);
  }
}

/** The binary is missing or does not load, so nothing else in the package can be imported. */
export class AddonError extends ShardlineError {
  constructor(message: string, options?: ErrorOptions) {
    super('unsupported', message, options);
  }
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
