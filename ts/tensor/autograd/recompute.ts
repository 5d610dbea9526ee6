import { ShardlineError } from '../../native/index.js';
import { Shelf } from '../offload.js';
import { ExpertCounts } from '../ops/support/expert-counts.js';
import { scope } from '../ownership.js';
import { isFloat, Tensor } from '../tensor.js';
import { isRecording, withRecording } from './grad-mode.js';
import type { Leaf, Node, Recomputation, SavedTensors } from './graph.js';
import type { Version } from './version.js';

/*
 * Note: recomputation keeps the graph
 * A recomputed region records its nodes as usual, but drops what they save. When the backward pass first needs one of
 * them, the region runs again and hands each node its tensors. So the graph still tells what a loss reaches, and
 * collectives stay where they were: the second run reuses their results and records nothing.
 *
 * An inner region keeps not even its inputs. The outer one's second run hands it those, and only passes through it. It
 * gives its own nodes their tensors in a run of its own, when the backward pass has come to them.
 */

/** Marks a tensor of the second run as needing a gradient, so that ops save what they saved the first time. */
export const REPLAYED: Leaf = { shape: [], dtype: 'f32', device: 'cpu' };

const holdsTensors = (saved: SavedTensors): boolean => Object.values(saved).some((tensor) => tensor !== undefined);

/** Copies arrays, plain objects and experts' counts, with `change` applied to each tensor in them. */
function mapTensors<T>(value: T, change: (tensor: Tensor) => Tensor): T {
  if (value instanceof Tensor) return change(value) as T;
  if (value instanceof ExpertCounts) return new ExpertCounts(value.known, mapTensors(value.offsets, change)) as T;
  if (Array.isArray(value)) return value.map((part) => mapTensors(part, change)) as T;
  if (typeof value !== 'object' || value === null || Object.getPrototypeOf(value) !== Object.prototype) return value;
  return Object.fromEntries(Object.entries(value).map(([key, part]) => [key, mapTensors(part, change)])) as T;
}

const replayable = (tensor: Tensor, like = tensor): Tensor =>
  tensor.detach().track(like.needsGradient ? REPLAYED : undefined);

/** Whether a tensor goes on the shelf, if there is one. */
type Shelves = (tensor: Tensor) => boolean;

let active: Region | undefined;

export const activeRegion = (): Region | undefined => active;

class Region implements Recomputation {
  replaying = false;
  readonly versions: Set<Version>;
  readonly #outer: Region | undefined;
  /** Where the first argument and the reused results wait, if not on their GPU. */
  readonly #shelf: Shelf | undefined;
  /** Those that wait for their inputs. */
  readonly #inner: Region[] = [];
  readonly #nodes: Node[] = [];
  readonly #reused: unknown[] = [];
  readonly #held: Tensor[] = [];
  #nextReused = 0;
  #again: (() => unknown) | undefined;
  #refills = false;
  #references = 0;

  constructor(outer?: Region, shelf?: Shelf) {
    this.#outer = outer;
    this.#shelf = outer ? outer.#shelf : shelf;
    this.versions = outer?.versions ?? new Set();
    if (outer) outer.#inner.push(this);
  }

  run<A extends unknown[], R>(body: (...args: A) => R, args: A): R {
    const release = this.retain();
    try {
      if (!this.#outer) this.#prepare(body, args, (tensor) => tensor === args[0]);
      const result = this.#enter(() => body(...args));
      if (!this.#outer) this.#shelf?.close();
      return result;
    } finally {
      release();
    }
  }

  /** In the second run, comes to the inner regions of `recomputeApart` again. */
  passThrough<A extends unknown[], R>(body: (...args: A) => R, parts: readonly A[], standIn?: (args: A) => R): R[] {
    const regions = this.#inner.splice(0, parts.length);
    if (regions.length < parts.length) throw this.#diverged('had more parts');
    const isLast = this.#nodes.length === 0 && this.#inner.length === 0;
    return regions.map((region, at) => {
      const args = parts[at] as A;
      using _ = { [Symbol.dispose]: region.retain() };
      region.#prepare(body, args);
      return isLast && standIn ? standIn(args) : scope(() => region.#runAgain(() => body(...args)));
    });
  }

  /** Keeps the region's inputs until the returned function is called. */
  retain(): () => void {
    const releaseOuter = this.#outer?.retain();
    this.#references += 1;
    return () => {
      this.#references -= 1;
      if (this.#references === 0) this.#release();
      releaseOuter?.();
    };
  }

  adopt(node: Node, saved: SavedTensors): void {
    if (!holdsTensors(saved)) return;
    for (const name in saved) this.willRead(saved[name]);
    node.recomputation = this;
    this.#nodes.push(node);
  }

  /** Notes values that must not change before the second run. */
  willRead(tensor: Tensor | undefined): void {
    if (tensor?.version) this.versions.add(tensor.version);
  }

  replay(): void {
    if (!this.#again) this.#outer?.replay();
    this.#shelf?.restore();
    this.#refills = true;
    try {
      scope(() => void this.#runAgain(this.#again as () => unknown));
    } finally {
      this.#dropHeld();
    }
    if (this.#nodes[0]) throw this.#diverged(`left out ${this.#nodes[0].name}`);
  }

  refill(name: string, saved: SavedTensors): void {
    if (!this.#refills || !holdsTensors(saved)) return;
    const node = this.#nodes.shift();
    if (node?.name !== name) throw this.#diverged(`ran ${name} in place of ${node?.name ?? 'nothing'}`);
    node.recomputation = undefined;
    if (!node.spent) node.save(saved);
  }

  reuse<T>(compute: () => T): T {
    if (this.replaying) {
      if (this.#nextReused === this.#reused.length) throw this.#diverged('ran one collective more');
      return mapTensors(this.#reused[this.#nextReused++] as T, replayable);
    }
    const result = this.#enter(compute, true);
    this.#reused.push(this.#hold(result, ({ dtype }) => isFloat(dtype)));
    return result;
  }

  #prepare<A extends unknown[]>(body: (...args: A) => unknown, args: A, shelves?: Shelves): void {
    const held = this.#hold(args, shelves);
    this.#again = () => body(...held);
  }

  #runAgain<T>(body: () => T): T {
    [this.replaying, this.#nextReused] = [true, 0];
    return this.#enter(() => withRecording(true, body));
  }

  #enter<T>(body: () => T, suspended = false): T {
    const before = active;
    active = suspended ? undefined : this;
    try {
      return body();
    } finally {
      active = before;
    }
  }

  #hold<T>(value: T, shelves?: Shelves): T {
    return mapTensors(value, (tensor) => {
      this.willRead(tensor);
      using standIn = tensor.device === 'cuda' && shelves?.(tensor) ? this.#shelf?.put(tensor) : undefined;
      const held = replayable(standIn ?? tensor, tensor).keep();
      this.#held.push(held);
      return held;
    });
  }

  /** What an inner region reuses must last until the outer one has passed through it. */
  #release(): void {
    const waiting = this.#outer ? this.#outer.#inner : [];
    if (waiting.includes(this)) return;
    this.#dropHeld();
    if (!this.#outer) this.#shelf?.dispose();
    for (const region of this.#inner.splice(0)) region.#dropHeld();
  }

  #dropHeld(): void {
    for (const tensor of this.#held.splice(0)) tensor.dispose();
  }

  #diverged(how: string): ShardlineError {
    return new ShardlineError('state', `recompute: the second run ${how}; the function must do the same both times`);
  }
}

/**
 * Calls `body(...args)` without keeping its activations, and calls it again in the backward pass. Every tensor that
 * it uses must be a parameter, be kept, or be in `args` (directly, or in arrays and plain objects).
 */
export function recompute<A extends unknown[], R>(body: (...args: A) => R, ...args: A): R {
  return scope(() => (isRecording() && !active ? new Region().run(body, args) : body(...args)));
}

/** Like `recompute`, but on a GPU the first argument waits in the host's memory, as do the results of collectives. */
export function recomputeOffloaded<A extends unknown[], R>(body: (...args: A) => R, ...args: A): R {
  return scope(() => (isRecording() && !active ? new Region(undefined, new Shelf()).run(body, args) : body(...args)));
}

/**
 * `recompute` for each of `parts`. They are recomputed one at a time even inside a recomputed function. If nothing after
 * them in that function needs its second run, `standIn` gives results of the right shapes in place of `body`.
 */
export function recomputeApart<A extends unknown[], R>(
  body: (...args: A) => R,
  parts: readonly A[],
  standIn?: (args: A) => NoInfer<R>,
): R[] {
  const outer = active;
  if (outer?.replaying && isRecording()) return outer.passThrough(body, parts, standIn);
  return parts.map((args) => scope(() => (isRecording() ? new Region(outer).run(body, args) : body(...args))));
}

/** Runs `compute` once: if the code around it is recomputed, its first result is used again. */
export function onlyOnce<T>(compute: () => T): T {
  return active ? active.reuse(compute) : compute();
}
