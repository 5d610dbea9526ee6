// Errors in the form that OpenAI's clients read.
import { asFlags, messageOf } from '../native/index.js';
import { isBadInput } from '../support/bad-input.js';

export class ApiError extends Error {
  constructor(
    readonly status: number,
    readonly code: string,
    message: string,
    /** The request's field that is at fault. */
    readonly param: string | null = null,
  ) {
    super(asFlags(message));
  }

  get body(): { error: Record<string, string | null> } {
    const { status, message, param, code } = this;
    const type = status >= 500 ? 'server_error' : status === 429 ? 'rate_limit_error' : 'invalid_request_error';
    return { error: { message, type, param, code } };
  }
}

export const invalid = (param: string | null, message: string): ApiError =>
  new ApiError(400, 'invalid_value', message, param);

export const unsupported = (param: string, fix = 'leave it out'): ApiError =>
  new ApiError(400, 'unsupported_parameter', `this server does not implement ${param}; ${fix}`, param);

/** Runs `read` on a request's field, whose faults are the client's. */
export function blaming<T>(param: string, read: () => T): T {
  try {
    return read();
  } catch (error) {
    if (isBadInput(error)) throw invalid(param, messageOf(error));
    if (error instanceof RangeError) throw invalid(param, 'the request is nested too deeply');
    throw error;
  }
}
