import { ShardlineError } from '../../dist/index.js';

/** JavaScript's own complaints, which name no cause even inside a ShardlineError. */
const UNCLEAR = /Cannot (read|convert|destructure)|is not (a function|iterable)|Invalid \w+ (length|value)|call stack/;

/** What `body` gives, or undefined if it refuses its input clearly. */
export async function unlessRefused(body, clear = /^$/) {
  try {
    return await body();
  } catch (error) {
    if (error instanceof ShardlineError && (clear.test(error.message) || !UNCLEAR.test(error.message)))
      return undefined;
    throw error;
  }
}
