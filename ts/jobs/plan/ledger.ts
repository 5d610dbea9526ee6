// Says what a device's memory was for. It looks at the allocator after each call into the addon, and is told later what
// became of each tensor, so it needs to know no op and no layer.
import { type Handle, native, watchCalls } from '../../native/index.js';
import type { Device, Tensor } from '../../tensor/index.js';

const NOTHING = {
  weights: 0,
  masters: 0,
  optimizer: 0,
  gradients: 0,
  /** Whole units, and their gradients before those are reduced. */
  gathered: 0,
  activations: 0,
  logits: 0,
  scratch: 0,
};

export type Term = keyof typeof NOTHING;

/** Bytes of tensors, by what they hold. */
export type Breakdown = Readonly<Record<Term, number>>;

export interface Account {
  /** At the moment with the most. */
  readonly tensors: Breakdown;
  readonly tensorPeak: number;
  /** The most of each term, at whatever moment. */
  readonly largest: Breakdown;
}

interface Storage {
  label?: Term;
  /** What it counts as if it never gets a label. */
  readonly otherwise: Term;
  readonly isOnHost: boolean;
  /** Known once it is freed. */
  bytes: number;
}

/** A call that allocated or freed. */
interface Moment {
  /** The bytes in use after it, and the most during it. */
  readonly live: number;
  readonly peak: number;
  /** What the difference of the two is. */
  readonly transient: Term;
  readonly made: Storage[];
  freed?: Storage;
}

export class Ledger implements Disposable {
  /** What tensors count as that are made from now on, and get no label. */
  phase: Term = 'scratch';
  readonly #moments: Moment[];
  readonly #storages = new Map<number, Storage>();
  readonly #storageIds = new Map<Handle, number>();
  readonly #additions: [sum: Storage | undefined, term: Storage | undefined][] = [];
  readonly #watch: Disposable;

  /** It takes over the device's peak. A matrix with a column for each of `vocabularySize` tokens counts as logits. */
  constructor(device: Device, vocabularySize: number) {
    const { memoryUse, resetPeakMemory, describe, view } = native;
    const { live } = memoryUse(device);
    this.#moments = [{ live, peak: live, transient: 'scratch', made: [] }];
    this.#watch = watchCalls((name) => {
      const [{ live, peak }, before] = [memoryUse(device), this.#latest.live];
      if (live === before && peak === before) return;
      const transient = /crossEntropy|divergence/i.test(name) ? 'logits' : 'scratch';
      this.#moments.push({ live, peak: peak > before ? peak : live, transient, made: [] });
      resetPeakMemory(device);
    });
    const { free, emptyStorage, refillStorage, addInto, startTransfer } = native;
    Object.assign(native, {
      describe: (handle, into) => {
        describe(handle, into);
        const [id = 0, , isOnGpu, dimensions, , columns] = into;
        this.#meet(handle, id, dimensions === 2 && columns === vocabularySize ? 'logits' : this.phase, !isOnGpu);
      },
      view: (handle, start, shape) => {
        const viewed = view(handle, start, shape);
        this.#storageIds.set(viewed, this.#idOf(handle));
        return viewed;
      },
      free: (handle) => this.#freeing(handle, free),
      emptyStorage: (handle) => this.#freeing(handle, emptyStorage),
      refillStorage: (handle, source) => {
        refillStorage(handle, source);
        this.#storages.set(this.#idOf(handle), this.#storageOf(source) as Storage);
      },
      addInto: (sum, term, scale) => {
        addInto(sum, term, scale);
        this.#additions.push([this.#storageOf(sum), this.#storageOf(term)]);
      },
      // A copy on the GPU is what its twin on the host is.
      startTransfer: (source, target) => {
        const [from, to] = [this.#storageOf(source), this.#storageOf(target)];
        this.#additions.push(from?.isOnHost ? [from, to] : [to, from]);
        return startTransfer(source, target);
      },
    } satisfies Partial<typeof native>);
  }

  /** Says what these tensors have been since they were made. So is whatever was added into them. */
  label(term: Term, tensors: Iterable<Tensor | undefined>): void {
    for (const tensor of tensors) {
      const storage = tensor && this.#storages.get(tensor.storage);
      if (storage) storage.label = term;
    }
  }

  /** For when all tensors have been freed. */
  account(): Account {
    for (const [sum, term] of this.#additions.toReversed()) if (term) term.label ??= sum?.label;
    const [held, largest] = [{ ...NOTHING }, { ...NOTHING }];
    const [terms, start] = [Object.keys(NOTHING) as Term[], this.#moments[0]?.live ?? 0];
    let most = { tensors: NOTHING, tensorPeak: 0 };
    for (const { live, peak, transient, made, freed } of this.#moments) {
      for (const { label, otherwise, bytes } of made) held[label ?? otherwise] += bytes;
      if (freed) held[freed.label ?? freed.otherwise] -= freed.bytes;
      const tensors = { ...held };
      tensors.scratch += terms.reduce((unexplained, term) => unexplained - held[term], live - start);
      tensors[transient] += peak - live;
      for (const term of terms) largest[term] = Math.max(largest[term], tensors[term]);
      if (peak - start > most.tensorPeak) most = { tensors, tensorPeak: peak - start };
    }
    return { ...most, largest };
  }

  [Symbol.dispose](): void {
    this.#watch[Symbol.dispose]();
  }

  get #latest(): Moment {
    return this.#moments.at(-1) as Moment;
  }

  #idOf(handle: Handle): number {
    return this.#storageIds.get(handle) ?? -1;
  }

  #storageOf(handle: Handle): Storage | undefined {
    return this.#storages.get(this.#idOf(handle));
  }

  #meet(handle: Handle, id: number, otherwise: Term, isOnHost: boolean): void {
    this.#storageIds.set(handle, id);
    if (this.#storages.has(id)) return;
    const storage = { otherwise, isOnHost, bytes: 0 };
    this.#storages.set(id, storage);
    this.#latest.made.push(storage);
  }

  #freeing(handle: Handle, free: (handle: Handle) => void): void {
    const [before, storage] = [this.#latest, this.#storageOf(handle)];
    free(handle);
    if (!storage || this.#latest === before) return;
    storage.bytes = before.live - this.#latest.live;
    this.#latest.freed = storage;
  }
}
