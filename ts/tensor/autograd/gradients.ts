import { checkOptions, native, ShardlineError } from '../../native/index.js';
import { checkChoice } from '../choices.js';
import { Owned } from '../ownership.js';
import { type DType, type Shape, sizeOf, Tensor } from '../tensor.js';
import type { Edge, Leaf } from './graph.js';
import { Version } from './version.js';

const ONCE = { value: 1 };

/** Sums of gradients by edge. A sum is changed in place only while nothing else can see its memory. */
export class GradientSums<Key extends Edge> {
  readonly #sums = new Map<Key, Tensor>();
  /** The sums that a program may still hold. */
  #lent: WeakSet<Tensor> | undefined;

  constructor(readonly dtypeOf: (edge: Key) => DType) {}

  keys(): Iterable<Key> {
    return this.#sums.keys();
  }

  peek(edge: Key): Tensor | undefined {
    return this.#sums.get(edge);
  }

  /** The sum itself, which can be read until it is next changed. */
  lend(edge: Key): Tensor | undefined {
    const sum = this.#sums.get(edge);
    this.#lent ??= new WeakSet();
    if (sum) this.#lent.add(sum);
    return sum;
  }

  /** Hands the sum over to the open scope. */
  take(edge: Key): Tensor | undefined {
    const sum = this.#sums.get(edge);
    this.#sums.delete(edge);
    return sum?.join();
  }

  /** The sum, if it may be changed in place. */
  exclusive(edge: Key): Tensor | undefined {
    const sum = this.#recall(edge);
    return sum?.isExclusive ? sum : undefined;
  }

  /** The sum, copied first if its memory is shared. */
  writable(edge: Key): Tensor | undefined {
    const sum = this.#recall(edge);
    if (sum && !sum.isExclusive) this.#replace(edge, new Tensor(native.cast(sum.handle, sum.dtype)));
    return this.#sums.get(edge);
  }

  /** Starts a sum at zero, for a caller that adds to it in place. */
  zeroed(edge: Key): Tensor {
    const zeros = new Tensor(native.full([...edge.shape], 0, this.dtypeOf(edge), edge.device)).keep();
    this.delete(edge);
    this.#sums.set(edge, zeros);
    return zeros;
  }

  add(edge: Key, gradient: Tensor): void {
    const sum = this.writable(edge);
    const dtype = this.dtypeOf(edge);
    if (sum) native.addInto(sum.handle, gradient.handle, ONCE);
    else if (gradient.dtype === dtype) this.#sums.set(edge, gradient.view(0, edge.shape).keep());
    else this.#replace(edge, new Tensor(native.cast(gradient.handle, dtype)));
  }

  /** Adds one backward pass's whole gradient. */
  addTerm(leaf: Key & Leaf, term: Tensor): void {
    if (leaf.startsFromZero && !this.#sums.has(leaf)) this.zeroed(leaf);
    this.add(leaf, term);
  }

  /** Multiplies all sums, or none if memory runs out. */
  multiply(factor: number): void {
    const sums = [...this.#sums.keys()].map((edge) => this.writable(edge) as Tensor);
    for (const sum of sums) native.scaleInto(sum.handle, { value: factor });
  }

  delete(edge: Key): void {
    this.#sums.get(edge)?.dispose();
    this.#sums.delete(edge);
  }

  clear(): void {
    for (const edge of [...this.#sums.keys()]) this.delete(edge);
  }

  /** The sum, in a tensor that was not lent. Views that were made of a lent one share its memory, and so keep it. */
  #recall(edge: Key): Tensor | undefined {
    const sum = this.#sums.get(edge);
    if (!sum || !this.#lent?.has(sum)) return sum;
    this.#replace(edge, sum.detach());
    sum.version = new Version('the gradient').overwrite('a later backward pass or set()');
    return this.#sums.get(edge);
  }

  /** Takes over `values`. */
  #replace(edge: Key, values: Tensor): void {
    this.delete(edge);
    this.#sums.set(edge, values.view(0, edge.shape).keep());
    values.dispose();
  }
}

/** A parameter, or a tensor after `requireGradient()`. */
export interface Variable {
  /** Its logical shape. */
  readonly shape: Shape;
  /** Its storage type. */
  readonly dtype: DType;
  /** @internal */
  readonly leaf: Leaf | undefined;
}

/**
 * The gradients of variables. One that no loss reached is absent, which is not the same as zero. A parameter's
 * gradient is flat, like its shard.
 */
export class Gradients extends Owned {
  /** A factor that is still to be applied to every gradient, so that an optimizer can do it in its own pass. */
  scale = 1;
  /** @internal True for a window's sums, which hold only this replica's terms. */
  isWindow = false;
  /** @internal */
  readonly sums: GradientSums<Leaf>;
  /** @internal This rank's sums of whole gradients, by `wholeLeaf`, which a window has yet to reduce into `sums`. */
  readonly unreduced = new GradientSums<Leaf>(({ dtype }) => dtype);
  /** @internal Whether a backward pass leaves the gradients of sharded parameters in `unreduced`. */
  defersReductions = false;
  /** Whether the values that were read last lack a scale, so that `set` cannot tell if its own do too. */
  #gaveUnscaled = false;

  /** With `precision: 'f64'`, all gradients are summed in f64. */
  constructor(options: { precision?: 'f32' | 'f64' } = {}) {
    checkOptions('Gradients', options, ['precision']);
    const { precision = 'f32' } = options;
    checkChoice('Gradients', 'precision', precision, ['f32', 'f64']);
    super();
    this.sums = new GradientSums((leaf) => (precision === 'f64' ? 'f64' : leaf.dtype));
  }

  /** Whether a loss reached the variable. */
  has(variable: Variable): boolean {
    return this.sums.peek(this.#leafOf(variable)) !== undefined;
  }

  /** A copy of a gradient, with `scale` applied. */
  get(variable: Variable): Tensor | undefined {
    const sum = this.sums.peek(this.#leafOf(variable));
    this.#gaveUnscaled = false;
    const copy = sum && new Tensor(native.cast(sum.handle, sum.dtype));
    if (copy && this.scale !== 1) native.scaleInto(copy.handle, { value: this.scale });
    return copy;
  }

  /** The stored gradient, without `scale`. It still belongs to this object, and is stale once the gradient changes. */
  unscaled(variable: Variable): Tensor | undefined {
    this.#gaveUnscaled = this.scale !== 1;
    return this.sums.lend(this.#leafOf(variable));
  }

  /**
   * Replaces a gradient with values that `get` then gives back: `scale` is applied to the others first, and becomes 1.
   * Undefined makes the gradient absent.
   */
  set(variable: Variable, gradient: Tensor | undefined): this {
    const leaf = this.#leafOf(variable);
    if (gradient && gradient.size !== sizeOf(leaf.shape)) {
      throw new ShardlineError('shape', `the gradient ${gradient} must have ${sizeOf(leaf.shape)} elements`);
    }
    if (gradient && this.#gaveUnscaled && this.scale !== 1) {
      const problem = `it takes values with the scale applied, but those of unscaled() lack the factor ${this.scale}`;
      throw new ShardlineError('state', `set: ${problem}; read the gradients with get() before you set one`);
    }
    using values = gradient?.detach();
    if (values && this.scale !== 1) {
      this.sums.multiply(this.scale);
      this.scale = 1;
    }
    this.sums.delete(leaf);
    if (values) this.sums.add(leaf, values);
    return this;
  }

  #leafOf({ leaf }: Variable): Leaf {
    if (this.disposed) throw new ShardlineError('freed', 'these gradients were used after they were freed');
    if (leaf) return leaf;
    throw new ShardlineError(
      'argument',
      'only parameters, and tensors after requireGradient(), have a gradient to ask for',
    );
  }

  /** @internal */
  protected override release(): void {
    this.sums.clear();
    this.unreduced.clear();
  }
}
