// One process that runs a user's module. Unlike a thread, it can be ended inside `execSync` or an addon.
import { type ChildProcess, spawn } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { option } from '../../native/index.js';
import { badInput } from '../../support/bad-input.js';
import { type Call, delayOf, type ModuleSetup, type Offer, type Outcome, type Reply } from './protocol.js';

/** What came of a call. 'again' says that another call was at fault, and 'alone' that it cannot be told which was. */
export type Attempt = Outcome | 'again' | 'alone';

interface Pending {
  readonly resolve: (attempt: Attempt) => void;
  /** Whether another call has been under way at the same time. */
  state: 'waiting' | 'running' | 'shared';
}

const SCRIPT = fileURLToPath(new URL('module-main.js', import.meta.url));
const LEAST_LOADING_SECONDS = 60;
/** For replies that came while this process was busy, and for a process to exit by itself. */
const GRACE_MILLISECONDS = 250;

export class ModuleProcess implements Disposable {
  /** Rejects if the module cannot be used. */
  readonly offers: Promise<Offer[]>;
  readonly #setup: ModuleSetup;
  readonly #child: ChildProcess;
  readonly #pending = new Map<number, Pending>();
  #loading: { resolve(offers: Offer[]): void; reject(error: Error): void } | undefined;
  #silence: NodeJS.Timeout | undefined;
  #calls = 0;
  #crash: string | undefined;
  /** A call is still under way after its limit. The process takes no new ones, and ends after its others. */
  #hasStraggler = false;
  #hasEnded = false;

  constructor(setup: ModuleSetup) {
    this.#setup = setup;
    this.offers = new Promise((resolve, reject) => {
      this.#loading = { resolve, reject };
    });
    // What the module prints must not mix with a command's own output.
    this.#child = spawn(process.execPath, [SCRIPT, JSON.stringify(setup), String(process.pid)], {
      stdio: ['ignore', 2, 2, 'ipc'],
      detached: true,
    });
    this.#child.on('message', (reply: Reply) => this.#hear(reply));
    this.#child.on('error', (error) => this.#lose(`could not be started: ${error.message}`));
    this.#child.on('exit', () => this.#killGroup());
    this.#child.on('close', (status, signal) => {
      const ending = signal ? `was killed by ${signal}` : `ended its process with status ${status}`;
      this.#lose(this.#crash === undefined ? ending : `threw ${this.#crash}`);
    });
    this.#watch();
  }

  get hasEnded(): boolean {
    return this.#hasEnded;
  }

  get takesCalls(): boolean {
    return !this.#hasEnded && !this.#hasStraggler;
  }

  async attempt(call: Call): Promise<Attempt> {
    await this.offers;
    // A module that ends its process right after loading must not be started for ever.
    if (!this.takesCalls) return this.#calls > 0 ? 'again' : { failure: 'could not be called, as its process ended' };
    return await new Promise((resolve) => {
      const id = this.#calls++;
      this.#pending.set(id, { resolve, state: 'waiting' });
      if (this.#pending.size === 1) this.#watch();
      // If this fails, the process has ended, which its exit reports.
      this.#child.send({ id, call }, () => {});
    });
  }

  /** The module's listeners for its process's exit still run. */
  [Symbol.dispose](): void {
    if (this.#hasEnded) return;
    this.#end('was cancelled', () => ({ failure: 'was cancelled' }));
    if (this.#child.connected) this.#child.disconnect();
    setTimeout(() => this.#isRunning && this.#killGroup(), 4 * GRACE_MILLISECONDS).unref();
  }

  get #isRunning(): boolean {
    return this.#child.exitCode === null && this.#child.signalCode === null;
  }

  get #lateness(): string {
    return `took more than ${this.#setup.seconds} s`;
  }

  #hear(reply: Reply): void {
    if (this.#hasEnded) return;
    if (reply.kind === 'loaded') {
      this.#loading?.resolve(reply.offers);
      this.#loading = undefined;
    } else if (reply.kind === 'refused') {
      this.#loading?.reject(badInput(reply.message));
      this[Symbol.dispose]();
    } else if (reply.kind === 'crashing') this.#crash = reply.message;
    else if (reply.kind === 'started') this.#noteStart(reply.id);
    else if (reply.kind === 'ended') this.#settle(reply.id, reply.outcome);
    else if (reply.kind === 'late') {
      this.#hasStraggler = true;
      const isAtFault = reply.wasIdle || this.#pending.get(reply.id)?.state === 'running';
      this.#settle(reply.id, isAtFault ? { failure: this.#lateness, isLate: true } : 'alone');
    }
    this.#watch();
  }

  #noteStart(id: number): void {
    const started = [...this.#pending].filter(([other, { state }]) => other === id || state !== 'waiting');
    for (const [, call] of started) call.state = started.length > 1 || this.#hasStraggler ? 'shared' : 'running';
  }

  #settle(id: number, attempt: Attempt): void {
    this.#pending.get(id)?.resolve(attempt);
    this.#pending.delete(id);
    if (this.#hasStraggler && this.#pending.size === 0) this[Symbol.dispose]();
  }

  /** The process itself reports a call that is late, so it is silent for that long only if its thread is held. */
  #watch(): void {
    clearTimeout(this.#silence);
    if (this.#hasEnded || (!this.#loading && this.#pending.size === 0)) return;
    const seconds = Math.max(this.#setup.seconds, this.#loading ? LEAST_LOADING_SECONDS : 0);
    const failure = this.#loading ? `took more than ${seconds} s; raise ${option('callTimeout')}` : this.#lateness;
    this.#silence = setTimeout(() => {
      this.#silence = setTimeout(() => this.#lose(failure, true), GRACE_MILLISECONDS);
    }, delayOf(seconds));
  }

  #lose(failure: string, isLate = false): void {
    if (this.#hasEnded) return;
    if (this.#isRunning) this.#killGroup();
    const isAnyStarted = [...this.#pending.values()].some(({ state }) => state !== 'waiting');
    this.#end(failure, ({ state }) => {
      // A crash may be the late work of a call that has returned, unless there has been no other.
      if (this.#calls === 1 || (isLate && state === 'running')) return { failure, isLate };
      return state === 'waiting' && isAnyStarted ? 'again' : 'alone';
    });
  }

  #end(cause: string, verdict: (call: Pending) => Attempt): void {
    const { kind, path } = this.#setup;
    this.#hasEnded = true;
    clearTimeout(this.#silence);
    this.#loading?.reject(badInput(`${option(kind)} ${path} cannot be loaded: it ${cause}`));
    for (const call of this.#pending.values()) call.resolve(verdict(call));
    this.#pending.clear();
  }

  #killGroup(): void {
    try {
      if (this.#child.pid) process.kill(-this.#child.pid, 'SIGKILL');
    } catch {
      // All of it has ended.
    }
  }
}
