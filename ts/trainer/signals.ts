import { constants } from 'node:os';
import { native } from '../native/index.js';

export const statusOf = (signal: 'SIGINT' | 'SIGTERM'): number => 128 + constants.signals[signal];

/** A run ended early, on a signal or an abort. `status` is 130 for SIGINT, and otherwise 143. */
export class Interrupted extends Error {
  /** For logs. */
  override readonly name = 'Interrupted';

  constructor(
    /** The exit status that a command would have. */
    readonly status: number,
  ) {
    super('the run was interrupted');
  }
}

/** What this process has been asked to do. Node delivers signals only while the event loop turns. */
export class SignalWatch implements Disposable {
  /** The exit status that a request to stop calls for. */
  #stop: number | undefined;
  #save = false;
  #firstRank: number | undefined;

  /**
   * Unless it `listens`, it leaves the process's signals alone. Until `holdStops`, SIGINT and SIGTERM end the process as
   * usual, since there is nothing to save.
   */
  constructor(
    readonly abort: AbortSignal | undefined,
    readonly listens: boolean,
  ) {
    if (listens) process.on('SIGUSR2', this.#onSave);
  }

  holdStops(): void {
    if (!this.listens) return;
    process.on('SIGINT', this.#onStop).on('SIGTERM', this.#onStop);
    native.exitOnSecondInterrupt();
  }

  /** For a launcher, once that process listens: until then SIGUSR2 would kill it. */
  passSavesTo(pid: number): void {
    this.#firstRank = pid;
    if (this.take().save) this.#onSave();
  }

  /** For a launcher whose ranks were told to stop. */
  forbidRestarts(): void {
    this.#stop ??= statusOf('SIGTERM');
  }

  get allowsRestarts(): boolean {
    return this.#stop === undefined && !this.abort?.aborted;
  }

  throwIfAborted(): void {
    if (this.abort?.aborted) throw new Interrupted(statusOf('SIGTERM'));
  }

  /** The requests so far. One to save is returned once. */
  take(): { save: boolean; stop: number | undefined } {
    const save = this.#save;
    this.#save = false;
    return { save, stop: this.#stop ?? (this.abort?.aborted ? statusOf('SIGTERM') : undefined) };
  }

  [Symbol.dispose](): void {
    if (!this.listens) return;
    native.leaveInterruptsToHost();
    process.off('SIGUSR2', this.#onSave).off('SIGINT', this.#onStop).off('SIGTERM', this.#onStop);
  }

  readonly #onSave = (): void => {
    try {
      if (this.#firstRank === undefined) this.#save = true;
      else process.kill(this.#firstRank, 'SIGUSR2');
    } catch {
      // The rank has ended, so there is nothing left to save.
    }
  };

  readonly #onStop = (signal: 'SIGINT' | 'SIGTERM'): void => {
    this.#stop ??= statusOf(signal);
  };
}
