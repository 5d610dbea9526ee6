// Note: who is blamed.
// A module's calls share one process, so that they overlap and share its state, as they would in a server. One that
// holds the thread or ends the process takes the others down with it. So a time-out or a crash counts against a call
// only where no other can have caused it. Each other call that was under way is made again in a process of its own,
// and those that had not started go to the next shared one.
import { messageOf } from '../../native/index.js';
import { RolloutError } from '../episode.js';
import { ModuleProcess } from './module-process.js';
import type { Call, ModuleSetup, Offer, Outcome } from './protocol.js';

const MOST_ALONE = 4;
const CANCELLED: Outcome = { failure: 'was cancelled' };

/** A module of rewards or of tools, whose functions run outside this process, with a time limit. */
export class HostedModule implements Disposable {
  readonly #processes = new Set<ModuleProcess>();
  #shared: ModuleProcess | undefined;
  /** Calls that are made alone wait for each other in these lanes. */
  readonly #lanes = new Array<Promise<unknown>>(MOST_ALONE).fill(Promise.resolve());
  #cancellations = 0;

  constructor(readonly setup: ModuleSetup) {}

  /** Rejects if the module cannot be used. */
  offers(): Promise<Offer[]> {
    return this.#sharedProcess().offers;
  }

  /** Rejects if a process had to be replaced, and the module no longer loads. A run can then still save. */
  async call(call: Call): Promise<Outcome> {
    const before = this.#cancellations;
    const isWanted = (): boolean => this.#cancellations === before;
    try {
      while (isWanted()) {
        const attempt = await this.#sharedProcess().attempt(call);
        if (attempt === 'alone') return await this.#inLane(() => (isWanted() ? this.#alone(call) : CANCELLED));
        if (attempt !== 'again') return attempt;
      }
    } catch (error) {
      throw new RolloutError(`after its process was replaced, ${messageOf(error)}`);
    }
    return CANCELLED;
  }

  /** Ends all calls and processes. A later call would start a new one. */
  [Symbol.dispose](): void {
    this.#cancellations++;
    for (const process of this.#processes) process[Symbol.dispose]();
    this.#processes.clear();
  }

  #start(): ModuleProcess {
    for (const process of this.#processes) if (process.hasEnded) this.#processes.delete(process);
    const process = new ModuleProcess(this.setup);
    this.#processes.add(process);
    return process;
  }

  #sharedProcess(): ModuleProcess {
    if (!this.#shared?.takesCalls) this.#shared = this.#start();
    return this.#shared;
  }

  #inLane(body: () => Outcome | Promise<Outcome>): Promise<Outcome> {
    const outcome = (this.#lanes.shift() as Promise<unknown>).then(body, body);
    this.#lanes.push(outcome);
    return outcome;
  }

  async #alone(call: Call): Promise<Outcome> {
    using process = this.#start();
    // The only call of a process always gets its verdict.
    return (await process.attempt(call)) as Outcome;
  }
}
