import { CompletedLoss } from '../distributed/loss/completed-loss.js';
import { addInOrder, exactCount, MAX_COUNT } from '../distributed/loss/counts.js';
import { reduceRest } from '../distributed/sharding/gradient-reductions.js';
import { isFirstReplica, sumOverReplicas } from '../distributed/sharding/replicas.js';
import { checkOptions, native, ShardlineError } from '../native/index.js';
import type { Parameter } from '../nn/parameter.js';
import { type Leaf, Reach } from '../tensor/autograd/graph.js';
import { backward, Gradients, Owned, scope, Tensor } from '../tensor/index.js';
import { detachSnapshotsFromGradients } from '../tensor/snapshots.js';

/** Options of `Accumulator`. */
export interface AccumulatorOptions {
  /** Divide by the sum of weights, in place of the count. */
  weighted?: boolean;
  /** Gradients are those of `lossScale × loss` until the window is finished. */
  lossScale?: number;
  /** The type of the sums, whatever the parameters are stored in; f32 by default. */
  precision?: 'f32' | 'f64';
}

/** How much a microbatch adds to the denominator. The weight is by default the count. */
export interface MicrobatchShare {
  /** Its targets. A window that is not weighted needs this. */
  readonly count?: number | bigint;
  /** For a weighted window. */
  readonly weight?: number;
}

/** A microbatch's loss without a loss context: a sum, or a mean that its share multiplies. */
export type MicrobatchLoss = MicrobatchShare & ({ readonly sum: Tensor } | { readonly mean: Tensor });

/** What a window has taken in. */
export interface WindowTotals {
  /** The calls of `backward` and `add`. */
  readonly microbatches: number;
  /** The sum of their counts. */
  readonly count: bigint;
  /** The sum of their weights. */
  readonly weight: number;
}

/** What `finish` hands over. */
export interface FinishedWindow extends WindowTotals {
  /** For `optimizer.step`. They belong to the scope that is open. */
  readonly gradients: Gradients;
  /** The denominator is zero: there is no mean, and the caller should skip the step. */
  readonly empty: boolean;
}

function checkLoss(loss: MicrobatchShare & { readonly sum?: Tensor; readonly mean?: Tensor }): void {
  checkOptions('backward', loss, ['sum', 'mean', 'count', 'weight']);
  if (typeof loss === 'object' && 'sum' in loss !== 'mean' in loss) return;
  throw new ShardlineError('argument', 'backward: give a completed loss, or a count with either `sum` or `mean`');
}

/** Sums gradient shards over the microbatches of a window, and divides once at its end. */
export class Accumulator extends Owned {
  /** Whether it divides by the weight, and not by the count. */
  readonly weighted: boolean;
  /** The factor on each loss. */
  readonly lossScale: number;
  /** The type of the sums. */
  readonly precision: 'f32' | 'f64';
  /** @internal While it is set, on all ranks alike, each rank sums its own whole gradients and sends nothing. */
  defersReductions = false;
  readonly #parameters: readonly Parameter[];
  /** How each parameter was placed when the window opened; undefined for a frozen one. */
  #leaves: (Leaf | undefined)[] = [];
  #sums: Gradients | undefined;
  #totals: WindowTotals = { microbatches: 0, count: 0n, weight: 0 };
  #broken = false;
  /** Whether the sums have a part of a microbatch whose backward pass is still to come. */
  #isAhead = false;

  constructor(parameters: Iterable<Parameter>, options: AccumulatorOptions = {}) {
    checkOptions('Accumulator', options, ['weighted', 'lossScale', 'precision']);
    const { weighted = false, lossScale = 1, precision = 'f32' } = options;
    super();
    this.#parameters = [...parameters];
    this.weighted = weighted;
    this.lossScale = lossScale;
    this.precision = precision;
    if (!(Number.isFinite(lossScale) && lossScale > 0)) {
      throw new ShardlineError('argument', `the loss scale is ${lossScale}, but must be finite and above 0`);
    }
    if (precision !== 'f32' && precision !== 'f64') {
      throw new ShardlineError('argument', `a window's precision is ${precision}, but must be f32 or f64`);
    }
  }

  /** How many it has taken in since it was last finished. */
  get microbatches(): number {
    return this.#totals.microbatches;
  }

  /** The sum of their counts. */
  get count(): bigint {
    return this.#totals.count;
  }

  /** The sum of their weights. */
  get weight(): number {
    return this.#totals.weight;
  }

  /** Runs a microbatch's backward pass straight into the window. */
  backward(loss: CompletedLoss | MicrobatchLoss): void {
    if (!(loss instanceof CompletedLoss)) checkLoss(loss);
    if (loss instanceof CompletedLoss && loss.weighted && !this.weighted) {
      throw new ShardlineError(
        'argument',
        'this loss has weights, but the window only counts; make it with { weighted: true }',
      );
    }
    const value = 'sum' in loss ? loss.sum : loss.mean;
    const weights = loss instanceof CompletedLoss ? loss.weightTerms() : undefined;
    const share = this.#checkShare(weights ? { count: loss.count, weight: addInOrder(weights) } : loss);
    if (!(value instanceof Tensor) || value.size !== 1 || !value.needsGradient) {
      throw new ShardlineError(
        'argument',
        `the loss is ${value}, but must be a tensor of one element that needs a gradient`,
      );
    }
    this.#checkLeaves([...new Reach(value.edge).edges].filter((edge) => !edge.node));
    const scale = this.lossScale * ('sum' in loss ? 1 : this.weighted ? share.weight : Number(share.count));
    // A mean of nothing is usually NaN, which a zero factor would not remove.
    this.#change(share.count, weights ?? [share.weight], (into) => scale === 0 || backward(value, { into, scale }));
  }

  /**
   * @internal The sum that a forward pass may add a gradient of the parameter's whole value to, if there is one. That
   * pass's loss must come to `backward` next, as a sum: until then the window can be neither finished nor saved.
   */
  earlySum(parameter: Parameter): Tensor | undefined {
    this.#checkSound();
    const { leaf, wholeLeaf, trainable, placement } = parameter;
    if (!this.#sums || !trainable || leaf.takesWholeTerms || this.lossScale !== 1) return undefined;
    const { sums, unreduced } = this.#sums;
    const isDirect = (placement.ranks ?? 1) === 1 && !parameter.isOffloaded;
    const [holder, edge] = isDirect ? [sums, leaf] : [unreduced, wholeLeaf];
    if (holder.peek(edge)?.dtype !== 'f32') return undefined;
    detachSnapshotsFromGradients();
    this.#isAhead = true;
    return holder.writable(edge);
  }

  /** Adds gradients that were computed elsewhere: those of a microbatch's sum, without the loss scale. */
  add(gradients: Gradients, share: MicrobatchShare): void {
    // What another window's `finish` gave is a share too.
    if (!('gradients' in Object(share))) checkOptions('add', share, ['count', 'weight']);
    const { count, weight } = this.#checkShare(share);
    const leaves = [...gradients.sums.keys()];
    this.#checkLeaves(leaves);
    // These are the sums of all replicas already.
    const copies = new Set(this.#parameters.filter((one) => !isFirstReplica(one)).map(({ leaf }) => leaf));
    this.#change(count, [weight], ({ sums }) => {
      for (const leaf of leaves.filter((one) => !copies.has(one))) {
        const target = sums.writable(leaf) ?? sums.zeroed(leaf);
        native.addInto(target.handle, (gradients.sums.peek(leaf) as Tensor).handle, {
          value: gradients.scale * this.lossScale,
        });
      }
    });
  }

  /**
   * Hands over the gradients and starts a new window. 'mean' divides by the loss scale and the denominator; 'sum'
   * leaves both in. Absent gradients stay absent. Replicas add theirs up here, so all of them must call it.
   */
  finish(as: 'mean' | 'sum' = 'mean'): FinishedWindow {
    if (as !== 'mean' && as !== 'sum') {
      throw new ShardlineError('argument', `a window is finished as 'mean' or 'sum', not as ${JSON.stringify(as)}`);
    }
    this.#checkWhole();
    detachSnapshotsFromGradients();
    const totals = this.#totals;
    this.#broken = true;
    if (this.#sums) reduceRest(this.#parameters, this.#sums);
    const denominator = this.weighted ? totals.weight : Number(totals.count);
    const gradients = new Gradients({ precision: this.precision });
    const { sums } = this.#sums ?? gradients;
    for (const leaf of [...sums.keys()]) gradients.sums.add(leaf, sums.peek(leaf) as Tensor);
    this.reset();
    sumOverReplicas(this.#parameters, gradients);
    if (as === 'mean') gradients.scale = denominator === 0 ? 0 : 1 / (this.lossScale * denominator);
    return { ...totals, gradients, empty: denominator === 0 };
  }

  /** @internal The sums so far, for a record. They still belong to the window. */
  pending(): Gradients | undefined {
    this.#checkWhole();
    return this.#sums;
  }

  /** @internal Takes over the sums and totals of a window from a record. */
  reopen(sums: Gradients, totals: WindowTotals): this {
    this.reset();
    this.#checkLeaves([...sums.sums.keys()]);
    this.#sums = sums.keep();
    this.#totals = totals;
    return this;
  }

  /** Drops what the window holds. */
  reset(): void {
    this.#sums?.dispose();
    this.#sums = undefined;
    this.#totals = { microbatches: 0, count: 0n, weight: 0 };
    this.#broken = this.#isAhead = false;
  }

  #change(count: bigint, weights: readonly number[], write: (sums: Gradients) => unknown): void {
    detachSnapshotsFromGradients();
    this.#sums ??= new Gradients({ precision: this.precision }).keep();
    const sums = this.#sums;
    sums.isWindow = true;
    sums.defersReductions = this.defersReductions;
    this.#broken = true;
    scope(() => void write(sums));
    this.#broken = this.#isAhead = false;
    this.#totals = {
      microbatches: this.microbatches + 1,
      count: this.count + count,
      weight: addInOrder([this.weight, ...weights]),
    };
  }

  #checkShare({ count, weight = Number(count) }: MicrobatchShare): { count: bigint; weight: number } {
    if (count === undefined && !this.weighted)
      throw new ShardlineError('argument', "a counted window needs each microbatch's count");
    const exact = count === undefined ? 0n : exactCount(count);
    if (exact === undefined || this.count + exact > MAX_COUNT) {
      throw new ShardlineError(
        'argument',
        `the count is ${count}, but must be a whole number from 0 that fits in 64 bits`,
      );
    }
    if (!(weight >= 0 && Number.isFinite(this.weight + weight))) {
      throw new ShardlineError('argument', `the weight is ${weight}, but must be finite and not negative`);
    }
    return { count: exact, weight };
  }

  #checkWhole(): void {
    this.#checkSound();
    if (this.#isAhead) throw new ShardlineError('state', 'a microbatch failed halfway through this window; reset() it');
  }

  #checkSound(): void {
    if (this.disposed) throw new ShardlineError('freed', 'this window was used after it was freed');
    if (this.#broken)
      throw new ShardlineError('state', 'a backward pass failed halfway through this window; reset() it');
    const current = this.#parameters.map((parameter) => (parameter.trainable ? parameter.leaf : undefined));
    if (this.microbatches === 0) this.#leaves = current;
    const changed = this.#parameters.find((_, i) => current[i] !== this.#leaves[i]);
    if (changed) {
      throw new ShardlineError(
        'state',
        `${changed} was moved, frozen or thawed inside a window; finish() or reset() it first`,
      );
    }
  }

  /** Throws unless the window is sound, and all of `leaves` belong to its trainable parameters or to results of ops. */
  #checkLeaves(leaves: readonly Leaf[]): void {
    this.#checkSound();
    const known = new Set(this.#leaves);
    const stray = leaves.find((leaf) => !known.has(leaf) && !leaf.isIntermediate);
    if (!stray) return;
    const frozen = this.#parameters.find((parameter) => parameter.leaf === stray);
    const whose = frozen ? `${frozen}, which is frozen` : "something that is not one of this window's parameters";
    throw new ShardlineError('argument', `there is a gradient for ${whose}`);
  }

  /** @internal */
  protected override release(): void {
    this.reset();
  }
}
