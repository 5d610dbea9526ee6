import { existsSync, lstatSync, readdirSync, renameSync } from 'node:fs';
import { basename, join } from 'node:path';
import { ShardlineError } from '../../native/index.js';
import { MANIFEST_FILE } from '../../records/format/manifest.js';
import { isFile, isFolder, removeOwnFiles, unusedPath, withIoErrors } from '../../support/files.js';

export const RUN_FILE = 'run.json';
export const CHECKPOINTS_FOLDER = 'checkpoints';

const NAME = /^step-(\d+)(?:-microbatch-(\d+))?$/;
const LEFTOVER = /^\.(step-.*)\.(partial|replaced|pruned)$/;
const SHARD = /^rank-\d+\.safetensors$/;

export const padded = (step: number): string => String(step).padStart(6, '0');

function momentOf(name: string): [step: number, microbatches: number | undefined] {
  const [, step, microbatches] = NAME.exec(name) ?? [];
  return [Number(step ?? 0), microbatches === undefined ? undefined : Number(microbatches)];
}

function newestFirst(a: string, b: string): number {
  const [[stepOfA, waveOfA = -1], [stepOfB, waveOfB = -1]] = [momentOf(a), momentOf(b)];
  return stepOfB - stepOfA || waveOfB - waveOfA;
}

const isRecordFile = (name: string): boolean => name === MANIFEST_FILE || SHARD.test(name);

/** What pruning leaves of a checkpoint in which a user has put files. */
function isRemnant(path: string): boolean {
  if (isFile(join(path, MANIFEST_FILE)) || !isFolder(path)) return false;
  const names = withIoErrors(`list ${path}`, () => readdirSync(path));
  return names.length > 0 && !names.some(isRecordFile);
}

/** A run's checkpoints. Only a committed one has a name like theirs. */
export class CheckpointFolder {
  constructor(readonly path: string) {}

  /** After `step` whole steps, and `microbatches` on each rank of the next if that has begun. With 0 it has its samples. */
  pathFor(step: number, microbatches: number | undefined): string {
    return join(this.path, `step-${padded(step)}${microbatches === undefined ? '' : `-microbatch-${microbatches}`}`);
  }

  /** Their paths, the newest first. */
  list(): string[] {
    const names = this.entries().filter((name) => NAME.test(name) && !isRemnant(join(this.path, name)));
    return names.sort(newestFirst).map((name) => join(this.path, name));
  }

  /** The finished steps of each. */
  steps(): number[] {
    return this.list().map((path) => momentOf(basename(path))[0]);
  }

  /** Removes only what a run wrote: no link, no folder that a user has named, and no other file in its own. */
  prune(keep: number): void {
    for (const path of this.list().slice(keep)) {
      const [step, microbatches] = momentOf(basename(path));
      // Renamed first, so that a kill leaves no half of a checkpoint under its name.
      const doomed = join(this.path, `.${basename(path)}.pruned`);
      withIoErrors(`remove ${path}`, () => {
        if (path !== this.pathFor(step, microbatches) || !lstatSync(path).isDirectory()) return;
        renameSync(path, doomed);
        this.#remove(doomed, path);
      });
    }
  }

  /** Frees a name without deleting what has it, and returns where that is now. */
  setAside(path: string, suffix: 'damaged' | 'kept'): string {
    const aside = unusedPath(`${path}.${suffix}`);
    withIoErrors(`rename ${path}`, () => renameSync(path, aside));
    return aside;
  }

  /** A run that has gone back may come to a pruned checkpoint's moment again. */
  freeName(path: string): void {
    if (isRemnant(path)) this.setAside(path, 'kept');
  }

  /** Removes what a killed run was writing or pruning. */
  clearLeftovers(): void {
    for (const entry of this.entries()) {
      const [path, name] = [join(this.path, entry), LEFTOVER.exec(entry)?.[1]];
      if (name) withIoErrors(`remove ${path}`, () => this.#remove(path, join(this.path, name)));
    }
  }

  /** A user's files go back to where they were, at `home`. */
  #remove(path: string, home: string): void {
    if (removeOwnFiles(path, isRecordFile).length === 0) return;
    renameSync(path, existsSync(home) ? unusedPath(`${home}.kept`) : home);
  }

  entries(): string[] {
    return isFolder(this.path) ? withIoErrors(`list ${this.path}`, () => readdirSync(this.path)) : [];
  }
}

/** A checkpoint's own folder, or the newest in a run's folder or its checkpoints. */
export function findCheckpoint(path: string): string {
  const [newest] = [path, join(path, CHECKPOINTS_FOLDER)].flatMap((folder) => new CheckpointFolder(folder).list());
  if (newest || !isFile(join(path, RUN_FILE))) return newest ?? path;
  throw new ShardlineError('input', `the run in ${path} has no checkpoint`);
}
