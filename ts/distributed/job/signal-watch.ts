import { native } from '../../native/index.js';
import { listen, outliveTerminal, SAVE_SIGNALS, STOP_SIGNALS, signalsHeard, statusOf } from './process-signals.js';

export { statusOf };

/** How long a rank may outlive its launcher, to finish a microbatch and save. */
const ORPHAN_GRACE_SECONDS = 1800;

/** A run ended early, on a signal or an abort. `status` is 128 plus the signal's number, and 143 for an abort. */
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

/**
 * Whether a run takes its process's signals. With 'unclaimed', the program keeps those to stop that it listens for
 * itself, and the others still end it, but only once the run has saved. With 'saves', it keeps all those to stop.
 */
export type SignalHandling = boolean | 'unclaimed' | 'saves';

/** Those of all runs in this process. */
const stopListeners = new WeakSet<object>();

const isUnclaimed = (signal: NodeJS.Signals): boolean =>
  process.listeners(signal).every((one) => stopListeners.has(one));

/** What this process has been asked to do. Node delivers signals only while the event loop turns. */
export class SignalWatch implements AsyncDisposable {
  readonly #listening: Disposable[] = [];
  #stopSignal: NodeJS.Signals | undefined;
  #save = false;
  #holds = false;

  /** Until `noteStops`, a signal to stop ends the process as usual, since there is nothing to save. */
  constructor(
    readonly abort: AbortSignal | undefined,
    readonly listens: SignalHandling,
  ) {
    this.#listen(SAVE_SIGNALS, (signal) => {
      if (signal === 'SIGHUP') outliveTerminal();
      this.#save = true;
    });
  }

  /** The exit status that a request to stop calls for. */
  get stop(): number | undefined {
    const signal = this.#stopSignal ?? (this.abort?.aborted ? 'SIGTERM' : undefined);
    return signal && statusOf(signal);
  }

  noteStops(): void {
    const note = (signal: NodeJS.Signals): void => {
      this.#stopSignal ??= signal;
    };
    stopListeners.add(note);
    this.#listen(
      STOP_SIGNALS.filter((signal) => this.#takes(signal)),
      note,
    );
  }

  /** For a rank, which a second SIGINT ends even inside a kernel. */
  holdStops(): void {
    if (this.#holds) return;
    this.#holds = true;
    this.noteStops();
    if (this.listens) native.setOrphanGrace(ORPHAN_GRACE_SECONDS);
    if (this.#takes('SIGINT')) native.exitOnSecondInterrupt();
  }

  throwIfAborted(): void {
    if (this.abort?.aborted) throw new Interrupted(statusOf('SIGTERM'));
  }

  /** Whether a save was asked for since the last call. */
  takeSave(): boolean {
    const save = this.#save;
    this.#save = false;
    return save;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    // One may have come while the result was written.
    if (this.listens === 'unclaimed') await signalsHeard();
    if (this.listens && this.listens !== 'saves') native.leaveInterruptsToHost();
    for (const listening of this.#listening) listening[Symbol.dispose]();
    const signal = this.listens === 'unclaimed' && this.#stopSignal;
    // Of several runs, the last to have saved does this.
    if (signal && process.listenerCount(signal) === 0) process.kill(process.pid, signal);
  }

  #takes(signal: NodeJS.Signals): boolean {
    return this.listens === 'unclaimed' ? isUnclaimed(signal) : this.listens === true;
  }

  #listen(...args: Parameters<typeof listen>): void {
    if (this.listens) this.#listening.push(listen(...args));
  }
}
