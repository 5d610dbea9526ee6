/*
 * Note: the other ranks mirror this one
 * A meta group is the first rank of a job whose other ranks do not exist. They answer each exchange as this rank does,
 * so they reach the same collectives and send as many rows as it does. Tensors are on a meta device and have no values,
 * so a collective only allocates what a real one would, holds it as long, and says how many bytes it would send.
 */
import { native } from '../../native/index.js';
import { DTYPE_BYTES, type DType, type Shape, sizeOf, Tensor } from '../../tensor/tensor.js';
import { TOKEN_ROWS } from '../context/divided-tokens.js';
import { addInOrder } from '../loss/counts.js';
import { type GatherPart, Group, type ReducePart, Work } from './group.js';
import { InFlight } from './in-flight.js';

/** A collective that a meta group has started. */
export interface Collective {
  readonly kind: 'gather' | 'reduceScatter' | 'allReduce' | 'allToAll' | 'tokenRows';
  /** The bytes that this rank sends. */
  readonly sent: number;
  readonly inputs: readonly Tensor[];
  readonly outputs: readonly Tensor[];
  /** What the transport needs besides. */
  readonly buffers: readonly Tensor[];
}

export interface MetaJob {
  readonly ranks: number;
  /** Each has equally many, consecutive ranks. */
  readonly hosts: number;
  /** NCCL takes several parts in one flat buffer. A single one it reduces into a buffer, and pads if need be. */
  readonly usesNccl: boolean;
  onCollective(collective: Collective): void;
}

const allocate = ({ device, dtype }: Tensor, shape: Shape, type: DType = dtype): Tensor =>
  new Tensor(native.full([...shape], 0, type, device));
const bytesIn = ({ size, dtype }: Tensor): number => size * DTYPE_BYTES[dtype];

/** As in crates/comm/src/nccl/flat.rs. */
const SLOT_ALIGNMENT = 16;
const rowBytes = (slots: readonly number[]): number =>
  addInOrder(slots.map((bytes) => Math.ceil(bytes / SLOT_ALIGNMENT) * SLOT_ALIGNMENT));

class MetaWork<T> extends Work<T> {
  readonly done = true;

  constructor(
    readonly result: () => T,
    readonly end: () => void,
  ) {
    super();
  }

  wait(): T {
    return this.result();
  }

  protected override release(): void {
    this.end();
  }
}

/** Native calls that take a group, such as the optimizer's vote, get a real one of this rank alone. */
let alone: Group['handle'] | undefined;

export class MetaGroup extends Group {
  override readonly ranks: readonly number[];
  override readonly size: number;
  override readonly hosts: readonly number[];
  override readonly isMeta = true;
  readonly #job: MetaJob;
  readonly #inFlight: InFlight;

  constructor(job: MetaJob, ranks = [...Array(job.ranks).keys()], inFlight = new InFlight()) {
    alone ??= native.soloWorld();
    super(alone);
    this.ranks = ranks;
    this.size = ranks.length;
    this.hosts = ranks.map((rank) => Math.floor((rank * job.hosts) / job.ranks));
    this.#job = job;
    this.#inFlight = inFlight;
  }

  override subgroup(indices: readonly number[]): Group {
    const ranks = indices.map((index) => this.ranks[index] as number);
    return new MetaGroup(this.#job, ranks, this.#inFlight);
  }

  override abort(): void {}

  override exchange(_label: string, bytes: Uint8Array): Uint8Array[] {
    return this.ranks.map(() => bytes);
  }

  override peek(place: number): number[] {
    return this.ranks.map(() => place);
  }

  override allReduce(x: Tensor): Tensor {
    return this.#run('allReduce', x, x.shape, (2 * (this.size - 1)) / this.size);
  }

  override allGather(x: Tensor): Tensor {
    const [rows = 1, ...row] = x.shape;
    return this.#run('gather', x, [rows * this.size, ...row], this.size - 1);
  }

  override reduceScatter(x: Tensor): Tensor {
    return this.#run('reduceScatter', x, x.shape.with(0, x.dim(0) / this.size), (this.size - 1) / this.size);
  }

  override broadcast(x: Tensor, root: number): Tensor {
    return this.#run('gather', x, x.shape, root === this.rank ? this.size - 1 : 0);
  }

  override reduce(x: Tensor, root: number): Tensor {
    return this.#run('reduceScatter', x, x.shape, root === this.rank ? 0 : 1);
  }

  override allToAll(x: Tensor, sendCounts: readonly number[], receiveCounts: readonly number[], label = ''): Tensor {
    const leaving = addInOrder(sendCounts.slice(1)) / Math.max(1, x.dim(0));
    return this.#run(
      label === TOKEN_ROWS ? 'tokenRows' : 'allToAll',
      x,
      x.shape.with(0, addInOrder(receiveCounts)),
      leaving,
    );
  }

  override startGather(_label: string, parts: readonly GatherPart[]): Work<Tensor[]> {
    const inputs = parts.map(({ shard }) => shard);
    const outputs = parts.map(({ shard, shape }) => allocate(shard, shape));
    const slots = inputs.map(bytesIn);
    const isEven = parts.every(({ shard, shape }) => shard.size * this.size === sizeOf(shape));
    const buffers = this.#rows(inputs, slots, parts.length === 1 && isEven ? 0 : this.size);
    const sent = addInOrder(slots) * (this.size - 1);
    const end = this.#start({ kind: 'gather', sent, inputs, outputs, buffers });
    for (const output of outputs) output.keep();
    return new MetaWork(
      () => outputs.map((output) => output.detach()),
      () => {
        end();
        for (const output of outputs) output.dispose();
      },
    );
  }

  override startReduce(_label: string, parts: readonly ReducePart[]): Work<void> {
    const inputs = parts.flatMap(({ full }) => full ?? []);
    const shards = parts.map(({ shard }) => shard);
    const slots = shards.map(({ size }) => size * DTYPE_BYTES.f32);
    const isSingle = parts.length === 1;
    const isCopied = !isSingle || parts.some(({ full, shard }) => full?.size !== shard.size * this.size);
    const arriving = parts.some(({ ordered }) => ordered) ? this.size - 1 : Number(isSingle);
    const buffers = this.#rows(shards, slots, (isCopied ? this.size : 0) + arriving);
    const sent = addInOrder(parts.map(({ full, length, shard }) => (full ? length - shard.size : 0))) * DTYPE_BYTES.f32;
    const held = this.#job.usesNccl && isCopied ? [] : inputs;
    return new MetaWork(() => {}, this.#start({ kind: 'reduceScatter', sent, inputs, outputs: [], buffers }, held));
  }

  /** NCCL's room for `count` ranks' slots, of so many bytes each. */
  #rows([like]: readonly Tensor[], slots: readonly number[], count: number): Tensor[] {
    return this.#job.usesNccl && like && count > 0 ? [allocate(like, [count, rowBytes(slots)], 'bool')] : [];
  }

  /** A collective that blocks, and sends `multiple` times the bytes of `x`. */
  #run(kind: Collective['kind'], x: Tensor, shape: Shape, multiple: number): Tensor {
    const output = allocate(x, shape);
    this.#start({ kind, sent: multiple * bytesIn(x), inputs: [x], outputs: [output], buffers: [] })();
    return output;
  }

  /** Takes over the buffers. Returns what ends the collective. */
  #start(collective: Collective, held = collective.inputs): () => void {
    const end = this.#inFlight.start([...held, ...collective.buffers]);
    this.#job.onCollective(collective);
    for (const buffer of collective.buffers) buffer.dispose();
    return end;
  }
}
