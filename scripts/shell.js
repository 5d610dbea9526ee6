// What the scripts share. It imports nothing but Node, since some run before anything is installed or built.
import { execFileSync, spawnSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { homedir, tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

export const ROOT = fileURLToPath(new URL('..', import.meta.url));

/** Holds the tools that scripts install. An empty variable counts as unset, as it does in scripts/install-launchers. */
export const CACHE = join(process.env.XDG_CACHE_HOME || join(homedir(), '.cache'), 'shardline');

export const hostTriple = () => execFileSync('rustc', ['--print', 'host-tuple'], { encoding: 'utf8' }).trim();

/** An empty folder that is removed when this script ends. */
export function scratchFolder(name) {
  const folder = mkdtempSync(join(tmpdir(), `shardline-${name}-`));
  process.on('exit', () => rmSync(folder, { recursive: true, force: true }));
  return folder;
}

/** Runs a program in the project's root, and ends this script with its status if it fails. */
export function run(program, args, ifMissing = `Install ${program}`) {
  const { status, error } = spawnSync(program, args, { cwd: ROOT, stdio: 'inherit' });
  if (error) console.error(`Cannot run ${program}: ${error.message}. ${ifMissing}.`);
  if (status !== 0) process.exit(status ?? 1);
}
