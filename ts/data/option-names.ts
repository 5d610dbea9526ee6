// Messages are written for the command line. A program knows `--batch-size` as `batchSize`.
import { ShardlineError } from '../native/index.js';

/** Quoted text is the user's own, or a command to type, so its flags stay. */
const QUOTED_OR_FLAG = /`[^`]*`|"(?:[^"\\]|\\.)*"|(?<=^|[\s(])--(no-)?([a-z][a-z\d]*(?:-[a-z]+)*)/g;

/** Replaces the flags in `message` that stand for one of `options`. */
export function withOptionNames(message: string, options: readonly string[]): string {
  return message.replace(QUOTED_OR_FLAG, (text, negation?: string, flag?: string) => {
    const plain = flag?.replace(/-([a-z])/g, (_, letter: string) => letter.toUpperCase());
    // Where a flag names a file, the option may take its text.
    const name = options.find((option) => option === plain || option === `${plain}Source`);
    if (name === undefined) return text;
    return negation ? `\`${name}: false\`` : `\`${name}\``;
  });
}

/** Throws `error` on, with options in place of the flags in its message. */
export function rethrowWithOptionNames(error: unknown, options: readonly string[]): never {
  if (error instanceof ShardlineError) {
    const message = withOptionNames(error.message, options);
    error.stack = error.stack?.replace(error.message, () => message);
    error.message = message;
  }
  throw error;
}
