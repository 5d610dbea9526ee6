import { ShardlineError } from '../../native/index.js';
import { nextSequence } from './graph.js';

/*
 * Note: values that are written in place have versions
 * Weights and optimizer state are updated where they lie, and a view of them would change with them. So a view carries
 * the version of the values that it was made from. A write ends that version: the view can no longer be read, and a
 * backward pass that needs it is refused before it begins. The owner goes on with a new version. Nothing is copied.
 */

let lastEnding = 0;

/** Whether any version has ended since the node with this sequence number was made. Most passes stop at this check. */
export const anyEndedAfter = (sequence: number): boolean => lastEnding > sequence;

/** Some values, from one change to the next. */
export class Version {
  /** Whether the memory now holds other values. If they were only replaced, views still have the old ones. */
  overwritten = false;
  #ending: { by: string; sequence: number } | undefined;

  constructor(
    /** Names the values in messages. */
    readonly owner: { toString(): string },
    /** For a gathered copy, which the backward pass fills again from the original. */
    readonly original?: Version,
  ) {}

  /** The owner has left this memory. `by` names the cause. */
  replace(by: string): void {
    lastEnding = nextSequence();
    this.#ending = { by, sequence: lastEnding };
  }

  overwrite(by: string): this {
    this.replace(by);
    this.overwritten = true;
    return this;
  }

  /** The owner has come back to this memory, as after a restore that failed. */
  resume(): void {
    this.#ending = undefined;
  }

  /** What happened, once it has ended. */
  get change(): string {
    return `${this.owner} was changed by ${this.#ending?.by}`;
  }

  /** Throws if these values changed after the node with this sequence number, whose backward rule needs them. */
  checkSince(sequence: number): void {
    this.original?.checkSince(sequence);
    if (!this.#ending || this.#ending.sequence <= sequence) return;
    const fix = 'call backward before the change, run the forward pass again, or compute with a copy from ops.clone';
    throw new ShardlineError('state', `backward: after the forward pass, ${this.change}; ${fix}`);
  }
}
