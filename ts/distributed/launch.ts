import { type ChildProcess, type Serializable, type SerializationType, spawn } from 'node:child_process';
import { existsSync } from 'node:fs';
import { constants } from 'node:os';
import { createInterface } from 'node:readline';
import type { Readable, Writable } from 'node:stream';
import { fileURLToPath } from 'node:url';
import { type ExternalObject, type NativeJob, native, ShardlineError } from '../native/index.js';
import { SEAT_MODULE, SEAT_VARIABLE } from './seat.js';

/** What `launch` runs, and how. */
export interface LaunchOptions {
  /** The number of processes. */
  readonly ranks: number;
  /** A path, or a file URL such as `import.meta.url`. */
  readonly script: string | URL;
  /** The script's arguments. */
  readonly args?: readonly string[];
  /** Variables to set on top of this process's. */
  readonly env?: Readonly<Record<string, string | undefined>>;
  /** Where the ranks' standard output and error go. The default is this process's; 'tagged' adds each line's rank. */
  readonly output?: 'inherit' | 'tagged' | 'ignore';
  /** @internal More signals to pass on to the ranks, beside SIGINT and SIGTERM. */
  readonly passOn?: readonly NodeJS.Signals[];
  /** False leaves this process's SIGINT and SIGTERM alone. */
  readonly handleSignals?: boolean;
  /**
   * Receives what a rank passes to `process.send`, and may `reply` to that rank. If it throws, the job is ended and
   * `launch` rejects.
   * @internal
   */
  readonly onMessage?: (message: unknown, rank: number, reply: (answer: Serializable) => void) => void;
  /** @internal How messages are encoded, as in `child_process`. */
  readonly serialization?: SerializationType;
  /** Sends the ranks SIGTERM. */
  readonly signal?: AbortSignal;
}

/** How a job ended. */
export interface LaunchResult {
  /** 0, or the exit status of the rank that failed first: 128 plus the number of a signal, and 1 if it has none. */
  readonly status: number;
  /** The first cause. There is none when the ranks succeed, or end on a signal that was passed on to them. */
  readonly failure?: { readonly rank: number; readonly message: string };
  /** @internal Whether the ranks were told to stop, so that a failure is no reason to start them again. */
  readonly wasStopped?: true;
}

/** How long ranks have to exit by themselves after a failure. */
const GRACE_MILLISECONDS = 3000;
const POLL_MILLISECONDS = 100;
const STOP_SIGNALS = ['SIGINT', 'SIGTERM', 'SIGHUP'] as const;

const statusOfSignal = (signal: NodeJS.Signals): number => 128 + constants.signals[signal];

function pathOf(script: string | URL): string {
  const path = script instanceof URL || script.startsWith('file:') ? fileURLToPath(script) : script;
  if (!existsSync(path)) throw new ShardlineError('input', `cannot launch ${path}: there is no such file`);
  return path;
}

/** Passes on whole lines, so that those of different ranks never mix. */
function tagLines(input: Readable | null, output: Writable, rank: number): void {
  if (input)
    createInterface({ input, crlfDelay: Infinity }).on('line', (line) => output.write(`[rank ${rank}] ${line}\n`));
}

/** The processes of one job. */
class Ranks {
  readonly #children: ChildProcess[] = [];
  /** By rank; none for a rank that the launcher had to kill. */
  readonly #statuses: (number | undefined)[] = [];
  readonly #passedOn = new Set<number>();
  #failedAt: number | undefined;
  #killed = false;

  constructor(readonly job: ExternalObject<NativeJob>) {}

  /** Resolves when the rank has ended and its messages have been delivered. */
  run(rank: number, path: string, options: LaunchOptions): Promise<void> {
    const { args = [], env, output = 'inherit', onMessage, serialization } = options;
    return new Promise((resolve, reject) => {
      const stream = output === 'tagged' ? 'pipe' : output;
      const child = spawn(process.execPath, ['--import', SEAT_MODULE, '--', path, ...args], {
        env: { ...process.env, ...env, [SEAT_VARIABLE]: `${rank}:${process.pid}` },
        stdio: ['ignore', stream, stream, native.jobDescriptor(this.job), onMessage ? 'ipc' : 'ignore'],
        // Outside the terminal's process group, a rank gets Ctrl-C once, from the launcher, rather than twice.
        detached: true,
        serialization,
      });
      this.#children.push(child);
      tagLines(child.stdout, process.stdout, rank);
      tagLines(child.stderr, process.stderr, rank);
      child.on('message', (message) => {
        try {
          // A reply fails only if the rank has ended, which its exit reports.
          onMessage?.(message, rank, (answer) => child.send(answer, () => {}));
        } catch (error) {
          this.kill();
          child.on('close', () => reject(error));
        }
      });
      child.on('error', (error) => native.reportExit(this.job, rank, `it could not run: ${error.message}`));
      child.on('exit', (code, signal) => this.#exited(rank, code, signal));
      // Later than any rejection above.
      child.on('close', () => setImmediate(resolve));
    });
  }

  passOn(signal: NodeJS.Signals): void {
    this.#passedOn.add(statusOfSignal(signal));
    for (const child of this.#children) child.kill(signal);
  }

  kill(): void {
    this.#killed = true;
    for (const child of this.#children) child.kill('SIGKILL');
  }

  /** Ranks that wait in a collective learn of a failure at once. This ends those that are busy with something else. */
  enforceGrace(): void {
    if (!native.jobFailure(this.job)) return;
    this.#failedAt ??= performance.now();
    if (performance.now() - this.#failedAt >= GRACE_MILLISECONDS) this.kill();
  }

  result(): LaunchResult {
    const failure = native.jobFailure(this.job);
    if (!failure) return { status: 0 };
    const status = this.#statuses[failure.rank] || 1;
    if (this.#passedOn.has(status)) return { status };
    const wasStopped = STOP_SIGNALS.some((signal) => this.#passedOn.has(statusOfSignal(signal)));
    return { status, failure, ...(wasStopped && { wasStopped }) };
  }

  #exited(rank: number, code: number | null, signal: NodeJS.Signals | null): void {
    const status = signal ? statusOfSignal(signal) : (code ?? 1);
    if (!(this.#killed && signal === 'SIGKILL')) this.#statuses[rank] = status;
    const cause = signal ? `it was killed by ${signal}` : `it exited with status ${status}`;
    native.reportExit(this.job, rank, status === 0 ? undefined : cause);
  }
}

/**
 * Runs a Node script as the ranks of a new job, each in a child process in which `world()` is that job.
 *
 * SIGINT and SIGTERM are passed on. When a rank fails, the others end within seconds; so they do if this process dies.
 */
export async function launch(options: LaunchOptions): Promise<LaunchResult> {
  options.signal?.throwIfAborted();
  const path = pathOf(options.script);
  const ranks = new Ranks(native.createJob(options.ranks));
  const passOn = (signal: NodeJS.Signals) => ranks.passOn(signal);
  const terminate = () => passOn('SIGTERM');
  const timer = setInterval(() => ranks.enforceGrace(), POLL_MILLISECONDS);
  const stops = options.handleSignals === false ? [] : (['SIGINT', 'SIGTERM'] as const);
  const signals = [...stops, ...(options.passOn ?? [])];
  for (const signal of signals) process.on(signal, passOn);
  options.signal?.addEventListener('abort', terminate);
  try {
    const runs = Array.from({ length: options.ranks }, (_, rank) => ranks.run(rank, path, options));
    await Promise.all(runs).catch(async (error: unknown) => {
      ranks.kill();
      await Promise.allSettled(runs);
      throw error;
    });
    return ranks.result();
  } finally {
    clearInterval(timer);
    for (const signal of signals) process.off(signal, passOn);
    options.signal?.removeEventListener('abort', terminate);
    native.closeJob(ranks.job);
  }
}
