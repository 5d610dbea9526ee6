import { spawnSync } from 'node:child_process';
import { fileURLToPath } from 'node:url';

export const ROOT = fileURLToPath(new URL('..', import.meta.url));

/** Runs a program in the project's root, and ends this script with its status if it fails. */
export function run(program, args, ifMissing = `Install ${program}`) {
  const { status, error } = spawnSync(program, args, { cwd: ROOT, stdio: 'inherit' });
  if (error) console.error(`Cannot run ${program}: ${error.message}. ${ifMissing}.`);
  if (status !== 0) process.exit(status ?? 1);
}
