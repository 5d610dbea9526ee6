import { inspect } from 'node:util';
import { checkOptions, native, ShardlineError } from '../native/index.js';
import type { Leaf } from '../tensor/autograd/graph.js';
import { activeRegion } from '../tensor/autograd/recompute.js';
import { Version } from '../tensor/autograd/version.js';
import { defaultDevice } from '../tensor/device.js';
import { type Device, type DType, noGrad, type Shape, scope, Tensor } from '../tensor/index.js';
import { to } from '../tensor/ops/general/create.js';
import { printValues } from '../tensor/print.js';
import { formatShape, isFloat, sizeOf } from '../tensor/tensor.js';

/** Asks for the flat elements `start` to `start + length` of a parameter. */
export interface InitialRange {
  /** The first flat element. */
  readonly start: number;
  /** How many are wanted. */
  readonly length: number;
  /** The parameter's storage type. Values of another type are converted. */
  readonly dtype: DType;
  /** Where the shard goes. */
  readonly device: Device;
  /** For random values: the run's seed and the parameter's path, which no layout changes. */
  readonly seed: number;
  /** The parameter's place in the model. */
  readonly path: string;
}

/** An instance of a class passes as options, so an initializer can write `ops.zeros([range.length], range)`. */
class AskedRange {}

/** A larger shard is made in pieces, since a table of billions of elements may not fit twice. */
const MOST_ASKED_AT_ONCE = 2 ** 28;

/** Makes any range of a parameter's first values, so that a rank never needs more than its own shard. */
export type Initializer = (range: InitialRange) => Tensor;

/** Which of a parameter's logical flat elements lead this rank's shard. The rest of the shard is padding. */
export interface Region {
  /** The first flat element. */
  readonly start: number;
  /** The number of elements, which may be 0. */
  readonly length: number;
  /** @internal False on a replica, so that norms count each element once. */
  readonly counted: boolean;
}

/** A range of a parameter's first dimension, such as the experts that a rank owns. */
export interface RowRange {
  readonly first: number;
  readonly count: number;
}

/** One device for all parameters, or each one's own. By default, values stay where they are. */
export type DeviceChoice = Device | ((parameter: Parameter) => Device);

export interface Placement {
  seed?: number;
  device?: DeviceChoice;
  /** The rows that this rank computes with; by default all. */
  rows?: RowRange;
  /** This rank's place among the ranks that those rows are sharded over. */
  rank?: number;
  ranks?: number;
  counted?: boolean;
  reproducible?: boolean;
  /** For a GPU's parameter: keeps the shard on the host. With 'optimizer', the GPU keeps a copy. */
  offload?: 'optimizer' | 'weights';
}

/** Options of `Parameter`. */
export interface ParameterOptions {
  /** The storage type; f32 by default. */
  dtype?: DType;
  /** By default, whether the type is a float. */
  trainable?: boolean;
  /** @internal For a tensor-parallel layer: the rows that this rank computes with. */
  rows?: RowRange;
}

interface Placed {
  readonly shard: Tensor;
  readonly region: Region;
  readonly localShape: Shape;
  readonly leaf: Leaf;
  readonly wholeLeaf: Leaf;
  /** The shard in `localShape`, if it holds all of it. */
  readonly whole: Tensor | undefined;
  /** That of `shard` and `whole`. */
  readonly version: Version;
  shardOnGpu?: Tensor;
}

/** From this many elements on, as in a vocabulary's table, a second copy of a gradient shows in a step's peak. */
const HUGE = 2 ** 24;

/** The extra pass over each gradient costs a CPU next to nothing, but would cost a GPU a noticeable share of a step. */
const takesWholeTerms = (device: Device, size: number, reproducible = false): boolean =>
  reproducible || (device === 'cpu' && size < HUGE);

/** A model's weight. It has no values until the model is initialized or sharded. */
export class Parameter implements Disposable {
  /** Its place in the model, such as `layers.0.attention.query.weight`. */
  path = '';
  /** The logical shape, whatever part of it this rank holds. */
  readonly shape: Shape;
  /** @internal */
  readonly rows: RowRange | undefined;
  /** Whether it stays in f32 when its model is loaded, merged or saved in a half type. */
  fullPrecision = false;
  #gathered: Tensor | undefined;
  #kept: Tensor | undefined;
  #initializer: Initializer;
  #dtype: DType;
  #trainable: boolean;
  #placed: Placed | undefined;
  #placement: Placement = {};
  #isSharded = false;

  constructor(shape: Shape, initializer: Initializer, options: ParameterOptions = {}) {
    checkOptions('Parameter', options, ['dtype', 'trainable', 'rows']);
    checkOptions("Parameter's rows", options.rows, ['first', 'count']);
    if (!shape.every((size) => Number.isSafeInteger(size) && size >= 0)) {
      throw new ShardlineError('shape', `a parameter cannot have the shape ${formatShape(shape)}`);
    }
    this.shape = [...shape];
    this.rows = options.rows;
    this.#initializer = initializer;
    this.#dtype = options.dtype ?? 'f32';
    this.#trainable = false;
    this.trainable = options.trainable ?? isFloat(this.#dtype);
  }

  /** The storage type. Gradients are f32 for half types too. */
  get dtype(): DType {
    return this.#dtype;
  }

  /** A frozen parameter has no gradient, no optimizer state and no reduction. */
  get trainable(): boolean {
    return this.#trainable;
  }

  set trainable(trainable: boolean) {
    if (trainable && !isFloat(this.#dtype)) {
      throw new ShardlineError('dtype', `${this} is ${this.#dtype}, so it cannot be trained`);
    }
    this.#trainable = trainable;
    this.#placed?.whole?.track(trainable ? this.#placed.leaf : undefined);
  }

  /** The number of elements of the logical shape. */
  get size(): number {
    return sizeOf(this.shape);
  }

  /**
   * The values to compute with, until the next step changes them; `ops.clone` makes a copy that lasts. A sharded
   * parameter has them only while its unit runs.
   */
  get value(): Tensor {
    const value = this.#gathered ?? this.#require().whole;
    activeRegion()?.willRead(value);
    if (value) return value;
    const fix = "use it inside its own unit's call(), within the sharded model's forward()";
    throw new ShardlineError('state', `${this} is sharded and not gathered now; ${fix}`);
  }

  /** This rank's flat part, padded with zeros. Without sharding it is the whole parameter. It lasts as `value` does. */
  get shard(): Tensor {
    const { shard } = this.#require();
    activeRegion()?.willRead(shard);
    return shard;
  }

  /** @internal Where it is computed with. */
  get device(): Device {
    return this.isOffloaded ? 'cuda' : this.#require().shard.device;
  }

  /** @internal Whether `shard` and the gradient are on the host, though it is computed with on the GPU. */
  get isOffloaded(): boolean {
    return this.#placement.offload !== undefined;
  }

  /** @internal A copy of an offloaded shard that lasts until the values change. */
  get shardOnGpu(): Tensor | undefined {
    return this.#require().shardOnGpu;
  }

  /** @internal Takes the tensor over. */
  set shardOnGpu(copy: Tensor | undefined) {
    this.shardOnGpu?.dispose();
    this.#require().shardOnGpu = copy?.keep();
  }

  /** @internal The gathered values while the parameter's unit runs. */
  get gathered(): Tensor | undefined {
    return this.#gathered;
  }

  /** @internal */
  set gathered(value: Tensor | undefined) {
    if (value) value.version ??= new Version(this, this.version);
    this.#gathered = value;
  }

  /** @internal A gathered copy that lasts until the values change. All ranks that shard them have one, or none has. */
  get kept(): Tensor | undefined {
    return this.#kept;
  }

  /** @internal Takes the tensor over. */
  set kept(whole: Tensor | undefined) {
    this.#kept?.dispose();
    this.#kept = whole?.keep();
  }

  /** @internal Another one after each change of the values. */
  get version(): Version {
    return this.#require().version;
  }

  /** @internal Whether sharding placed it, if only on one rank, so that its gradient is summed over the ranks. */
  get isSharded(): boolean {
    return this.#isSharded;
  }

  /** @internal Its subclass, type and shape, and whether it is frozen. */
  get summary(): string {
    const kind = this.constructor === Parameter ? '' : `${this.constructor.name} `;
    return `${kind}${this.#dtype}${formatShape(this.shape)}${this.#trainable ? '' : ', frozen'}`;
  }

  /** Which of the logical elements `shard` holds. */
  get region(): Region {
    return this.#require().region;
  }

  /** @internal The shape of `value`: the logical one, with only this rank's rows. */
  get localShape(): Shape {
    return this.#require().localShape;
  }

  /** @internal */
  get placement(): Placement {
    this.#require();
    return this.#placement;
  }

  /** @internal */
  get initializer(): Initializer {
    return this.#initializer;
  }

  /** @internal Whether it has values. */
  get placed(): boolean {
    return this.#placed !== undefined;
  }

  /** @internal A new one after each placement, so that gradients of an older one cannot be mistaken for it. */
  get leaf(): Leaf {
    return this.#require().leaf;
  }

  /** @internal Stands for this rank's gradient of `value`, before that is reduced over the ranks. */
  get wholeLeaf(): Leaf {
    return this.#require().wholeLeaf;
  }

  /** @internal Changes where the values will come from, or their storage type. This drops any present values. */
  reset(options: { initializer?: Initializer; dtype?: DType }): void {
    checkOptions('reset', options, ['initializer', 'dtype']);
    const { initializer = this.#initializer, dtype = this.#dtype } = options;
    this.dispose();
    this.#initializer = initializer;
    this.#dtype = this.typeIn(dtype);
    this.#trainable &&= isFloat(dtype);
  }

  /** @internal Its type in a model of that type. */
  typeIn(dtype: DType): DType {
    return this.fullPrecision && (dtype === 'bf16' || dtype === 'f16') ? 'f32' : dtype;
  }

  /** @internal Like `reset`, with another shape. */
  resize(shape: Shape, initializer: Initializer): void {
    this.reset({ initializer });
    Object.assign(this, { shape: [...shape] });
  }

  /** @internal Gives this rank its part: from the present values if all are here, or else from the initializer. */
  place(placement: Placement): void {
    const { seed = 0, device: choice, rows = this.rows, rank = 0, ranks = 1, counted = true, reproducible } = placement;
    const device =
      typeof choice === 'function' ? choice(this) : (choice ?? (this.#placed ? this.device : defaultDevice()));
    const offload = device === 'cuda' ? placement.offload : undefined;
    const rowSize = sizeOf(this.shape.slice(1));
    const localShape = rows ? [rows.count, ...this.shape.slice(1)] : this.shape;
    const shardSize = Math.ceil(sizeOf(localShape) / ranks);
    const offset = Math.min(rank * shardSize, sizeOf(localShape));
    const length = Math.min(shardSize, sizeOf(localShape) - offset);
    const region = { start: (rows?.first ?? 0) * rowSize + offset, length, counted };
    const shard = scope(() => noGrad(() => this.#makeShard(region, shardSize, seed, offload ? 'cpu' : device)));
    this.#placement = { seed, device, rows, rank, ranks, counted, reproducible, offload };
    this.#isSharded = placement.ranks !== undefined;
    this.#adopt(shard, region, localShape, ranks === 1 && !offload, 'sharding');
  }

  /** @internal Takes over `shard`, of any storage type, in place of this rank's own. */
  replaceShard(shard: Tensor, by = 'a restore'): void {
    const { region, localShape, whole } = this.#require();
    this.#dtype = shard.dtype;
    this.#adopt(shard, region, localShape, whole !== undefined, by);
  }

  /** @internal Takes the memory of another of its shape and type, which is not sharded. Neither may change from then on. */
  share(other: Parameter): void {
    this.#placement = other.placement;
    this.#adopt(other.shard.detach(), other.region, other.localShape, true, 'sharing');
  }

  /** @internal Computes with `shard` in place of its own, without gradients, until the result is disposed of. */
  standIn(shard: Tensor): Disposable {
    const [own, gathered, kept] = [this.#require(), this.#gathered, this.#kept];
    const whole = own.whole && shard.view(0, own.localShape).keep();
    this.#placed = { ...own, shard, whole, version: new Version(this), shardOnGpu: undefined };
    this.#gathered = this.#kept = undefined;
    return {
      [Symbol.dispose]: () => {
        whole?.dispose();
        this.#kept?.dispose();
        this.#placed?.shardOnGpu?.dispose();
        [this.#placed, this.#gathered, this.#kept] = [own, gathered, kept];
      },
    };
  }

  /** @internal Says that the shard was written in place, which makes every tensor of it that was handed out stale. */
  markWritten(by: string): void {
    const { shard: before, whole: wholeBefore, region, localShape, leaf, wholeLeaf } = this.#require();
    const shard = before.detach().keep();
    const whole = (wholeBefore?.disposed ? before.view(0, localShape) : wholeBefore?.detach())?.keep();
    this.version.overwrite(by);
    this.kept = this.shardOnGpu = undefined;
    before.dispose();
    wholeBefore?.dispose();
    const version = new Version(this);
    shard.version = version;
    if (whole) whole.track(this.#trainable ? leaf : undefined).version = version;
    this.#placed = { shard, region, localShape, leaf, wholeLeaf, whole, version };
  }

  /** Frees the values. */
  dispose(): void {
    this.#drop('dispose() or reset()');
  }

  /** Calls `dispose`, for `using`. */
  [Symbol.dispose](): void {
    this.dispose();
  }

  /** Names it, for messages. */
  toString(): string {
    return `the parameter ${this.path || formatShape(this.shape)}`;
  }

  /** @internal What `console.log` shows. It gathers nothing, so one rank may print alone. */
  [inspect.custom](): string {
    const heading = `Parameter(${this.path ? `${this.path}, ` : ''}${this.summary}`;
    if (!this.#placed) return `${heading}) <no values yet>`;
    const { shard, region, whole } = this.#placed;
    if (whole && region.length === this.size) return printValues(`${heading}, ${shard.device})`, whole);
    const part = `this rank's ${region.length} elements from ${region.start}`;
    using own = shard.disposed ? shard : shard.view(0, [region.length]);
    return printValues(`${heading}, ${shard.device}, ${part})`, own);
  }

  #drop(by: string): void {
    this.#placed?.version.replace(by);
    this.#placed?.shard.dispose();
    this.#placed?.whole?.dispose();
    this.#placed?.shardOnGpu?.dispose();
    this.#placed = this.kept = undefined;
  }

  #adopt(shard: Tensor, region: Region, localShape: Shape, isWhole: boolean, by: string): void {
    this.#drop(by);
    // An earlier shard that comes back keeps its version, which views of it still carry.
    const version = shard.version ?? new Version(this);
    version.resume();
    shard.version = version;
    const [{ shape }, { reproducible }] = [shard, this.#placement];
    const device = this.isOffloaded ? 'cuda' : shard.device;
    const dtype = this.#dtype === 'f64' ? 'f64' : 'f32';
    const leaf: Leaf = {
      shape,
      dtype,
      device: shard.device,
      takesWholeTerms: takesWholeTerms(device, this.size, reproducible),
      startsFromZero: reproducible,
    };
    const whole = isWhole ? shard.view(0, localShape).keep() : undefined;
    const wholeLeaf: Leaf = { shape: localShape, dtype, device };
    this.#placed = { shard: shard.keep(), region, localShape, leaf, wholeLeaf, whole, version };
    this.trainable = this.#trainable;
  }

  #makeShard({ start, length }: Region, shardSize: number, seed: number, device: Device): Tensor {
    const dtype = this.#dtype;
    if (this.#placed && this.#placed.region.length !== this.size) {
      throw new ShardlineError('state', `${this} is sharded already; build the model again to shard it another way`);
    }
    // Always a copy, since the optimizer writes here and the initializer's tensor may be in use elsewhere.
    const shard = new Tensor(native.full([shardSize], 0, dtype, device));
    for (let done = 0; done < length; done += MOST_ASKED_AT_ONCE) {
      scope(() => {
        const values = this.#firstValues(start + done, Math.min(MOST_ASKED_AT_ONCE, length - done), seed, device);
        native.copyInto(shard.view(done, [values.size]).handle, to(values, device).handle);
      });
    }
    return shard;
  }

  #firstValues(start: number, length: number, seed: number, device: Device): Tensor {
    const { dtype, path } = this;
    const values =
      this.#placed?.shard.view(start, [length]) ??
      this.#initializer(Object.assign(new AskedRange(), { start, length, dtype, device, seed, path }));
    if (values.size === length) return values;
    throw new ShardlineError('shape', `the initializer of ${this} was asked for ${length} values, but gave ${values}`);
  }

  #require(): Placed {
    if (this.#placed) return this.#placed;
    const where =
      ". A model finds it in fields, arrays, maps' values, sets and plain objects, but not in #private fields";
    const fix = `call initialize() on the model, or shard it${this.path ? '' : `${where} or instances of other classes`}`;
    throw new ShardlineError('state', `${this} has no values yet; ${fix}`);
  }
}
