// Tensors that wait in the host's memory while the GPU has no use for them.
import { native, type TransferHandle } from '../native/index.js';
import { Owned, scope } from './ownership.js';
import { Tensor } from './tensor.js';

/** A copy from the GPU to the CPU or the other way, beside the GPU's work. Its source must not change meanwhile. */
export class Transfer extends Owned {
  readonly #transfer: TransferHandle;
  readonly #source: Tensor;
  readonly #target: Tensor;

  constructor(source: Tensor) {
    const { shape, dtype, device, handle } = source;
    using target = new Tensor(native.allocate([...shape], dtype, device === 'cpu' ? 'cuda' : 'cpu'));
    const transfer = native.startTransfer(handle, target.handle);
    super();
    this.#transfer = transfer;
    this.#source = source.detach().keep();
    this.#target = target.detach().keep();
  }

  /** Blocks until the copy has ended, and uses this up. The copy belongs to the scope that is open now. */
  wait(): Tensor {
    const copy = this.#target.detach();
    this.dispose();
    return copy;
  }

  protected override release(): void {
    using _source = this.#source;
    using _target = this.#target;
    native.finishTransfer(this.#transfer);
  }
}

interface Item {
  /** Its storage is empty until the shelf is restored. */
  readonly standIn: Tensor;
  down?: Transfer;
  onHost?: Tensor;
  up?: Transfer;
}

let newest: Shelf | undefined;

/**
 * What one recomputed function keeps for the backward pass. It goes to the host while the next function runs, and comes
 * back during that one's backward pass.
 */
export class Shelf {
  readonly #items: Item[] = [];
  #previous: Shelf | undefined;

  /** Returns a tensor that has the values once the shelf is restored. */
  put(tensor: Tensor): Tensor {
    const standIn = new Tensor(native.unfilled([...tensor.shape], tensor.dtype, tensor.device));
    this.#items.push({ down: new Transfer(tensor).keep(), standIn: standIn.detach().keep() });
    return standIn;
  }

  /** Says that the function has run. */
  close(): void {
    [this.#previous, newest] = [newest, this];
    if (this.#previous) this.#previous.#settle();
  }

  restore(): void {
    this.#fetch();
    if (this.#previous) this.#previous.#fetch();
    for (const { standIn, up } of this.#items)
      scope(() => native.refillStorage(standIn.handle, (up as Transfer).wait().handle));
    this.dispose();
  }

  dispose(): void {
    this.#previous = undefined;
    for (const item of this.#items.splice(0)) for (const part of Object.values(item)) part.dispose();
  }

  #settle(): void {
    for (const item of this.#items) item.onHost ??= item.down?.wait().keep();
  }

  #fetch(): void {
    this.#settle();
    for (const item of this.#items) item.up ??= new Transfer(item.onHost as Tensor).keep();
  }
}
