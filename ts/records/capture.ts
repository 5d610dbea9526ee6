import { resolve } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import { allOrNone, shareResults } from '../distributed/job/all-or-none.js';
import type { Group } from '../distributed/job/group.js';
import { ShardlineError } from '../native/index.js';
import { FolderDraft } from '../support/folder-draft.js';
import { scope } from '../tensor/index.js';
import { attachedSnapshots, type Snapshot } from '../tensor/snapshots.js';
import type { CaptureOptions, RecordContents } from './contents.js';
import { MANIFEST_FILE, manifestText } from './format/manifest.js';
import { ShardWriter } from './format/shard-file.js';
import { copiedToHost } from './host-copy.js';
import { type Contents, planRecord, tensorsToWrite } from './plan.js';

/** Ranks wait for the disk in short turns, so that a slow one is not taken for a stalled peer. */
const BLOCKING_TURN_MILLISECONDS = 100;
const POLL_MILLISECONDS = 5;

const uncommitted = new Set<PendingRecord>();

function reportUncommitted(): void {
  for (const { folder } of uncommitted) {
    console.error(`Shardline: the record ${folder} was never committed, so it was not saved; await its commit()`);
    process.exitCode ||= 1;
  }
}

/**
 * A record that is being written while training goes on. It exists once it is committed. Committing is collective: all
 * ranks do it at the same point of their programs, and a write that failed on one throws on all.
 */
export class PendingRecord implements Disposable {
  readonly #group: Group | undefined;
  readonly #contents: Contents;
  readonly #draft: FolderDraft | undefined;
  #writer: ShardWriter | undefined;
  #isCommitted = false;
  readonly #snapshot: Snapshot;

  /** @internal */
  constructor(
    /** Where the record will be. */
    readonly folder: string,
    training: RecordContents,
    options: CaptureOptions,
    trainingGoesOn: boolean,
  ) {
    const group = options?.group;
    const rank = group?.rank ?? 0;
    this.#group = group;
    const plan = planRecord(folder, training, options);
    this.#contents = plan.contents;
    this.#snapshot = {
      readsFrozen: options.frozen !== 'fingerprint',
      awaitReads: (part) => {
        using _ = group?.excuse();
        this.#writer?.awaitReads(part);
      },
    };
    let draft: FolderDraft | undefined;
    const [draftPath = ''] = shareResults(group, 'capture: folder', () => {
      if ([...uncommitted].some((other) => resolve(other.folder) === resolve(folder))) {
        throw new ShardlineError('state', `the record ${folder} is being written already; choose a new folder`);
      }
      if (rank === 0) draft = new FolderDraft(folder, () => false);
      return draft?.path;
    });
    this.#draft = draft;
    this.#orGiveUp(() =>
      allOrNone(group, 'capture: start', () =>
        scope(() => {
          const live = tensorsToWrite(plan, rank);
          const copies = trainingGoesOn ? copiedToHost(live, group) : undefined;
          this.#writer = new ShardWriter(draftPath, rank, copies ?? live);
          if (!copies) attachedSnapshots.add(this.#snapshot);
        }),
      ),
    );
    if (uncommitted.size === 0) process.on('exit', reportUncommitted);
    uncommitted.add(this);
  }

  /** Commits if every rank has finished writing, and says whether the record is committed. It does not wait. */
  tryCommit(): boolean {
    return this.commitWithin(0);
  }

  /** Waits for the writing without blocking the event loop, and commits. Call no other collective meanwhile. */
  async commit(): Promise<void> {
    while (!this.tryCommit()) await setTimeout(POLL_MILLISECONDS);
  }

  /** @internal */
  commitWithin(milliseconds: number): boolean {
    if (this.#isCommitted) return true;
    const writer = this.#writer;
    if (!writer) throw new ShardlineError('state', `the record ${this.folder} has failed or was given up`);
    return this.#orGiveUp(() => {
      const files = shareResults(this.#group, 'capture: files', () => writer.outcome(milliseconds));
      if (!files.every((file) => file !== null)) return false;
      allOrNone(this.#group, 'capture: commit', () => {
        this.#draft?.write(MANIFEST_FILE, manifestText({ files, ...this.#contents }));
        this.#draft?.finish();
      });
      this.#isCommitted = true;
      this.dispose();
      return true;
    });
  }

  /** Gives the record up and removes its files, unless it is committed. */
  dispose(): void {
    if (uncommitted.delete(this) && uncommitted.size === 0) process.off('exit', reportUncommitted);
    attachedSnapshots.delete(this.#snapshot);
    this.#writer?.cancel();
    this.#writer = undefined;
    if (!this.#isCommitted) this.#draft?.[Symbol.dispose]();
  }

  /** Calls `dispose`, for `using`. */
  [Symbol.dispose](): void {
    this.dispose();
  }

  #orGiveUp<T>(body: () => T): T {
    try {
      return body();
    } catch (error) {
      this.dispose();
      throw error;
    }
  }
}

/**
 * Writes a record of this moment to a new folder, which appears whole or not at all. It never steps, normalizes or
 * clears anything, so it may be called in the middle of a window.
 */
export function capture<State>(folder: string, training: RecordContents<State>, options: CaptureOptions = {}): void {
  const record = new PendingRecord(folder, training, options, false);
  while (!record.commitWithin(BLOCKING_TURN_MILLISECONDS));
}

/**
 * Like `capture`, but returns once the moment is fixed. Training may go on while the files are written. A GPU's tensors
 * are copied to the host if it has ample room. Otherwise a pass or a step waits rather than change what is not written yet.
 */
export function captureAsync<State>(
  folder: string,
  training: RecordContents<State>,
  options: CaptureOptions = {},
): PendingRecord {
  return new PendingRecord(folder, training, options, true);
}
