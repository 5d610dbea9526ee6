import { native, ShardlineError } from '../../native/index.js';
import { Owned, scope, type Tensor } from '../../tensor/index.js';
import { clone, full } from '../../tensor/ops/general.js';
import { sizeOf } from '../../tensor/tensor.js';

/** A tensor, in a buffer that may have room for more rows. */
interface Kept {
  readonly buffer: Tensor;
  readonly shape: readonly number[];
}

/** What one mixer keeps of a document's earlier rows: tensors, by names of its own. */
export class MixerState {
  readonly #kept = new Map<string, Kept>();

  /** What is kept under this name; nothing at the document's start. */
  get(name: string): Tensor | undefined {
    const kept = this.#kept.get(name);
    return kept?.buffer.view(0, kept.shape);
  }

  /** @internal */
  has(name: string): boolean {
    return this.#kept.has(name);
  }

  /** Keeps `values` in place of the earlier ones, as a recurrence does. */
  set(name: string, values: Tensor): void {
    this.#replace(name, values.detach(), values.shape);
  }

  /** Keeps `rows` after the earlier ones, and returns all. The buffer doubles when it is full, so rows seldom move. */
  append(name: string, rows: Tensor): Tensor {
    const { buffer: old, shape: before = [0] } = this.#kept.get(name) ?? {};
    const [used, shape] = [sizeOf(before), rows.shape.with(0, (before[0] ?? 0) + rows.dim(0))];
    const size = used + rows.size;
    const buffer = old && size <= old.size ? old : full([Math.max(size, 2 * (old?.size ?? 0))], 0, rows);
    const write = (start: number, values: Tensor): void => {
      using target = buffer.view(start, values.shape);
      native.copyInto(target.handle, values.handle);
    };
    if (old && old !== buffer) write(0, old);
    write(used, rows);
    this.#replace(name, buffer, shape);
    return buffer.view(0, shape);
  }

  /** @internal */
  copyFrom(other: MixerState): void {
    for (const [name, { buffer, shape }] of other.#kept) scope(() => this.set(name, clone(buffer.view(0, shape))));
  }

  /** @internal */
  dispose(): void {
    for (const { buffer } of this.#kept.values()) buffer.dispose();
  }

  #replace(name: string, buffer: Tensor, shape: readonly number[]): void {
    const old = this.#kept.get(name)?.buffer;
    if (old !== buffer) old?.dispose();
    this.#kept.set(name, { buffer: buffer.keep(), shape });
  }
}

/** What a model's mixers keep from one token of a generated document to the next. */
export class GenerationState extends Owned {
  readonly #mixers = new Map<object, MixerState>();

  /** That mixer's own part. */
  of(mixer: object): MixerState {
    if (this.disposed) throw new ShardlineError('freed', "a generation's state was used after it was freed");
    const state = this.#mixers.get(mixer) ?? new MixerState();
    this.#mixers.set(mixer, state);
    return state;
  }

  /** @internal Whether no mixer has a part. */
  get isEmpty(): boolean {
    return this.#mixers.size === 0;
  }

  /** @internal Goes on from where another document is, which keeps its own state. */
  copyFrom(other: GenerationState): void {
    for (const [mixer, state] of other.#mixers) this.of(mixer).copyFrom(state);
  }

  /** @internal */
  protected override release(): void {
    for (const state of this.#mixers.values()) state.dispose();
    this.#mixers.clear();
  }
}
