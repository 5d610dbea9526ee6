import { inspect } from 'node:util';
import { type Handle, native, ShardlineError } from '../native/index.js';
import { type Edge, type Leaf, passThrough } from './autograd/graph.js';
import type { Recipe } from './autograd/redo.js';
import type { Version } from './autograd/version.js';
import { Owned } from './ownership.js';
import { printValues } from './print.js';

/** The type of a tensor's elements. */
export type DType = 'f32' | 'bf16' | 'f16' | 'f64' | 'i32' | 'i64' | 'bool';
/** Where a tensor lives. 'cuda' is this rank's GPU. */
export type Device = 'cpu' | 'cuda';
/** The size of each dimension. */
export type Shape = readonly number[];

/** What a tensor is, apart from its values. */
export interface TensorSpec {
  readonly shape: Shape;
  readonly dtype: DType;
  readonly device: Device;
}

/*
 * Note: the code that every op runs uses plain loops
 * A kernel leaves the caches cold, and a step calls most functions too seldom for V8 to optimize them. Each callback,
 * iterator and destructured array then costs several misses, which add up to a percent of a step.
 */

export function sizeOf(shape: Shape): number {
  let product = 1;
  for (let dim = 0; dim < shape.length; dim++) product *= shape[dim] as number;
  return product;
}

export function sameShape(a: Shape, b: Shape): boolean {
  if (a === b) return true;
  if (a.length !== b.length) return false;
  for (let dim = 0; dim < a.length; dim++) if (a[dim] !== b[dim]) return false;
  return true;
}

export const formatShape = (shape: Shape): string => `[${shape.join(', ')}]`;
export const isFloat = (dtype: DType): boolean => dtype !== 'i32' && dtype !== 'i64' && dtype !== 'bool';

export const DTYPE_BYTES: Readonly<Record<DType, number>> = {
  f32: 4,
  bf16: 2,
  f16: 2,
  f64: 8,
  i32: 4,
  i64: 8,
  bool: 1,
};

/** Half types have no typed array, so they cross to and from the host as f32. */
const HOST_ARRAYS = {
  f32: Float32Array,
  bf16: Float32Array,
  f16: Float32Array,
  f64: Float64Array,
  i32: Int32Array,
  i64: BigInt64Array,
  bool: Uint8Array,
} satisfies Record<DType, unknown>;

/** A tensor's elements in JavaScript's memory. */
export type HostArray = Float32Array | Float64Array | Int32Array | BigInt64Array | Uint8Array;

export const hostType = (dtype: DType): DType => (dtype === 'bf16' || dtype === 'f16' ? 'f32' : dtype);
export const bytesOf = (array: HostArray): Uint8Array =>
  new Uint8Array(array.buffer, array.byteOffset, array.byteLength);

export function hostArray(dtype: DType, length: number): HostArray {
  if (!Object.hasOwn(HOST_ARRAYS, dtype)) {
    throw new ShardlineError(
      'dtype',
      `unknown data type "${dtype}"; use one of ${Object.keys(HOST_ARRAYS).join(', ')}`,
    );
  }
  return new HOST_ARRAYS[dtype](length);
}

/** A handle from the addon. Views of one shape share it, as a call into the addon costs more than the rest of a view. */
interface Held extends TensorSpec {
  readonly handle: Handle;
  readonly storage: number;
  users: number;
  /** Of a deferred sum, until its storage is filled. */
  terms: readonly [Tensor, Tensor] | undefined;
}

/*
 * Note: a block's last sum is deferred
 * The next block's norm can add the residual in its own pass, but blocks hand on plain tensors. So such a sum starts
 * with an empty storage, and holds its two terms. A norm fills it, and anything else that reads it adds them first.
 */

/** In the addon's order. */
const DTYPES = Object.keys(HOST_ARRAYS) as DType[];
/** The storage, the type, the device, the number of dimensions, and their sizes. */
const description = new Float64Array(12);

function hold(handle: Handle): Held {
  native.describe(handle, description);
  const shape: number[] = [];
  for (let dim = 0; dim < (description[3] as number); dim++) shape.push(description[4 + dim] as number);
  const dtype = DTYPES[description[1] as number] as DType;
  const device = description[2] ? 'cuda' : 'cpu';
  return { handle, shape, dtype, device, storage: description[0] as number, users: 0, terms: undefined };
}

/** A contiguous, row-major array on a device. `tensor` and the ops make them, and never change their inputs. */
export class Tensor extends Owned {
  /** The size of each dimension. */
  readonly shape: Shape;
  /** The type of its elements. */
  readonly dtype: DType;
  /** Where it lives. */
  readonly device: Device;
  /** @internal The same for all views of one storage. */
  readonly storage: number;
  /** @internal If set, the tape saves this in place of the tensor. */
  recipe: Recipe | undefined;
  /** @internal Set if the memory's owner writes it in place. Views inherit it. */
  version: Version | undefined;
  /** @internal Whether a recorded op, or a reshape, has taken its edge. */
  isUsed = false;
  readonly #held: Held;
  #edge: Edge | undefined;
  /** Whether the edge is that of the tensor that this is a reshape of. */
  #borrowsEdge = false;

  /** Not for programs: `tensor` makes one from values. */
  constructor(useTheTensorFunction: never);
  /** @internal Takes over a handle from the addon. */
  constructor(source: Handle | Held);
  constructor(source: Handle | Held) {
    const held = typeof source === 'number' ? hold(source) : source;
    super();
    held.users += 1;
    this.#held = held;
    this.shape = held.shape;
    this.dtype = held.dtype;
    this.device = held.device;
    this.storage = held.storage;
  }

  /** @internal Whether nothing else can see this memory, so that it may be changed in place. */
  get isExclusive(): boolean {
    return this.#held.users === 1 && native.isExclusive(this.handle);
  }

  /** @internal */
  get handle(): Handle {
    if (this.disposed || this.version?.overwritten) throw this.#unreadable();
    const { handle, terms } = this.#held;
    if (terms) this.settle(new Tensor(native.binary('add', terms[0].handle, terms[1].handle)));
    return handle;
  }

  /** @internal `a + b`, of one shape and type, without a gradient. It is computed when it is first read. */
  static deferredSum(a: Tensor, b: Tensor): Tensor {
    const terms = [a.detach(), b.detach()] as const;
    const sum = new Tensor(native.unfilled([...a.shape], a.dtype, a.device));
    for (const term of terms) term.keep();
    sum.#held.terms = terms;
    return sum;
  }

  /** @internal Those of a deferred sum that has not been computed yet. */
  get terms(): readonly [Tensor, Tensor] | undefined {
    return this.disposed ? undefined : this.#held.terms;
  }

  /** @internal Takes over a tensor with the values of this deferred sum. */
  settle(sum: Tensor): void {
    native.refillStorage(this.#held.handle, sum.handle);
    sum.dispose();
    this.#dropTerms();
  }

  #dropTerms(): void {
    const { terms } = this.#held;
    this.#held.terms = undefined;
    if (terms) for (const term of terms) term.dispose();
  }

  #unreadable(): ShardlineError {
    const { version } = this;
    const copy = version && `to keep the values of ${version.owner}, copy them with ops.clone`;
    if (version?.overwritten) {
      const fix = 'ask for the present values again, or keep the old ones by copying them first with ops.clone';
      return new ShardlineError('state', `the tensor ${this} is stale, because ${version.change}; ${fix}`);
    }
    const fix = `return it from the scope that made it, or call keep()${copy ? `; ${copy}` : ''}`;
    return new ShardlineError('freed', `the tensor ${this} was used after it was freed; ${fix}`);
  }

  /** @internal Where this tensor's gradient goes. */
  get edge(): Edge | undefined {
    return this.#edge;
  }

  /** @internal */
  get leaf(): Leaf | undefined {
    return this.#edge?.node ? this.#edge.reported : this.#edge;
  }

  /** @internal Whether `backward` can pass through this tensor. */
  get needsGradient(): boolean {
    return this.#edge !== undefined;
  }

  /** The number of elements. */
  get size(): number {
    return sizeOf(this.shape);
  }

  /** The size of one dimension; negative numbers count from the end. */
  dim(index: number): number {
    const size = this.shape.at(index);
    if (size === undefined) throw new ShardlineError('shape', `the tensor ${this} has no dimension ${index}`);
    return size;
  }

  /** @internal Sends this tensor's gradient along `edge`. */
  track(edge: Edge | undefined): this {
    edge?.node?.retain();
    this.#edge?.node?.release();
    this.#edge = edge;
    this.#borrowsEdge = false;
    return this;
  }

  /** Has `backward` report this tensor's gradient. A result of ops stays in its graph; `detach()` it first to cut that. */
  requireGradient(): this {
    if (!isFloat(this.dtype))
      throw new ShardlineError('dtype', `the tensor ${this} cannot have a gradient; cast it to f32`);
    const { shape, dtype, device } = this;
    if (this.#borrowsEdge) {
      if (this.isUsed) {
        const problem = `the tensor ${this} is a view of another, and ops have used it already`;
        throw new ShardlineError('state', `requireGradient: ${problem}; call this before them`);
      }
      this.track(passThrough(this));
    }
    const edge = this.#edge;
    if (!edge) return this.track({ shape, dtype, device });
    if (edge.node) edge.reported ??= { shape, dtype: edge.dtype, device, isIntermediate: true };
    return this;
  }

  /** @internal A view, without a gradient, of the elements from `start` on. */
  view(start: number, shape: Shape): Tensor {
    if (this.disposed || this.version?.overwritten) throw this.#unreadable();
    let held = this.#held;
    if (start !== 0 || !sameShape(shape, this.shape)) {
      const { dtype, device, storage } = this;
      const copy = shape.slice();
      const handle = native.view(this.handle, start, copy);
      held = { handle, shape: copy, dtype, device, storage, users: 0, terms: undefined };
    }
    const view = new Tensor(held);
    view.version = this.version;
    return view;
  }

  /** The same memory, cut off from the graph. To keep a parameter's values over a step, use `ops.clone`. */
  detach(): Tensor {
    return this.view(0, this.shape);
  }

  /** The same memory with another shape. One size may be -1, to be worked out from the rest. */
  reshape(shape: Shape): Tensor {
    if (sameShape(shape, this.shape)) return this.#reshaped(this.shape);
    const rest = sizeOf(shape.filter((size) => size !== -1));
    const resolved = shape.map((size) => (size === -1 ? this.size / rest : size));
    const valid = resolved.every((size) => Number.isInteger(size) && size >= 0);
    if (!valid || shape.indexOf(-1) !== shape.lastIndexOf(-1) || sizeOf(resolved) !== this.size) {
      throw new ShardlineError('shape', `reshape: cannot give the tensor ${this} the shape ${formatShape(shape)}`);
    }
    return this.#reshaped(resolved);
  }

  /** Gradients are matched by element count, so a reshape needs no node. */
  #reshaped(shape: Shape): Tensor {
    const view = this.view(0, shape).track(this.#edge);
    if (this.#edge) view.#borrowsEdge = this.isUsed = true;
    return view;
  }

  /** Copies the elements to the host. Half types arrive as a `Float32Array`. */
  read(): HostArray {
    const dtype = hostType(this.dtype);
    using readable = dtype === this.dtype ? this.detach() : new Tensor(native.cast(this.handle, dtype));
    const array = hostArray(dtype, this.size);
    native.readBytes(readable.handle, bytesOf(array));
    return array;
  }

  /** The elements as numbers, in row-major order. */
  toArray(): number[] {
    return Array.from<number | bigint, number>(this.read(), Number);
  }

  /** The value of a tensor with one element. */
  item(): number {
    if (this.size !== 1) throw new ShardlineError('shape', `item: the tensor ${this} must have exactly one element`);
    return Number(this.read()[0]);
  }

  /** Its type and shape, such as `f32[2, 3]`. */
  override toString(): string {
    return `${this.dtype}${formatShape(this.shape)}`;
  }

  /** @internal What `console.log` shows. */
  [inspect.custom](): string {
    return printValues(`Tensor(${this}, ${this.device}${this.needsGradient ? ', needs gradient' : ''})`, this);
  }

  /** @internal */
  protected override release(): void {
    if (--this.#held.users === 0) {
      native.free(this.#held.handle);
      this.#dropTerms();
    }
    this.recipe?.release();
    if (this.#edge) this.track(undefined);
  }
}
