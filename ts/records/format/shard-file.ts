// One rank's file of a record: a safetensors file whose last tensor holds the checksums of all the others' bytes.
import { closeSync, fstatSync, openSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { crc32 } from 'node:zlib';
import { type ExternalObject, type NativeShardWriter, native, type ShardData } from '../../native/index.js';
import { bytesOf, ELEMENT_BYTES, type LocatedTensor, layOut, readAt, readHeader } from '../../safetensors/header.js';
import { isFile, withIoErrors } from '../../support/files.js';
import type { Tensor } from '../../tensor/index.js';
import { damaged, type Manifest } from './manifest.js';

const TABLE = 'checksums';
const CHECKSUM_BYTES = 4;

export type FileEntry = Manifest['files'][number];

/** Flat tensors by name. The gradients are written first, since training needs them back first. */
export interface ShardTensors {
  readonly gradients: ReadonlyMap<string, Tensor>;
  readonly others: ReadonlyMap<string, Tensor>;
}

/** Starts to write at once. It holds the tensors' memory, so they may be disposed of meanwhile. */
export class ShardWriter {
  readonly #writer: ExternalObject<NativeShardWriter>;
  readonly #name: string;
  readonly #bytes: number;
  /** How many tensors follow the last gradient. */
  readonly #afterGradients: number;

  constructor(folder: string, rank: number, { gradients, others }: ShardTensors) {
    const entries = [...gradients, ...others].map(([name, { size, dtype, handle }]) => ({
      name,
      shape: [size],
      dtype,
      handle,
    }));
    const dataBytes = entries.reduce((total, entry) => total + bytesOf(entry), 0);
    const tableBytes = Math.ceil(dataBytes / native.checksumBlockBytes()) * CHECKSUM_BYTES;
    const { header, begins } = layOut(entries, { name: TABLE, bytes: tableBytes });
    this.#name = `rank-${String(rank).padStart(5, '0')}.safetensors`;
    this.#bytes = header.length + dataBytes + tableBytes;
    const inFileOrder = [...begins.keys()];
    this.#afterGradients = inFileOrder.length - 1 - inFileOrder.findLastIndex(({ name }) => gradients.has(name));
    const handles = inFileOrder.map(({ handle }) => handle);
    this.#writer = native.startShard(join(folder, this.#name), header, handles);
  }

  /** Blocks for up to `milliseconds`. Null until the file is on disk. Throws if writing has failed. */
  outcome(milliseconds: number): FileEntry | null {
    const checksum = native.shardOutcome(this.#writer, milliseconds);
    return checksum === null ? null : { name: this.#name, bytes: this.#bytes, checksum };
  }

  awaitReads(part: 'gradients' | 'all'): void {
    native.awaitShardReads(this.#writer, part === 'all' ? 0 : this.#afterGradients);
  }

  cancel(): void {
    native.cancelShard(this.#writer);
  }
}

/** Checks without opening it that a file is there and has the size that the manifest gives. */
export function checkPresent(folder: string, { name, bytes }: FileEntry): void {
  const path = join(folder, name);
  if (!isFile(path)) throw damaged(`${path} is missing`);
  const size = withIoErrors(`read ${path}`, () => statSync(path).size);
  if (size === bytes) return;
  throw damaged(`${path} ${size < bytes ? 'is cut short' : 'is damaged'}: it has ${size} bytes, but needs ${bytes}`);
}

export class ShardReader implements Disposable {
  readonly #data: ShardData;
  readonly #tensors: ReadonlyMap<string, LocatedTensor>;

  constructor(folder: string, { name, checksum }: FileEntry) {
    const path = join(folder, name);
    const fd = withIoErrors(`read ${path}`, () => openSync(path, 'r'));
    try {
      [this.#tensors, this.#data] = withIoErrors(`read ${path}`, () => {
        const tensors = readHeader(fd, path);
        const { size } = fstatSync(fd);
        const tableAt = tensors.get(TABLE)?.begin ?? size;
        const begin = [...tensors.values()].reduce((least, tensor) => Math.min(least, tensor.begin), tableAt);
        const table = readAt(fd, tableAt, tensors.get(TABLE)?.end === size ? size - tableAt : 0);
        if (!tensors.has(TABLE) || crc32(Buffer.concat([readAt(fd, 0, begin), table])) !== checksum) {
          throw damaged(`${path} is damaged, or belongs to another record: its header or table fails its checksum`);
        }
        return [tensors, { fd, label: path, begin, bytes: tableAt - begin, table }] as const;
      });
    } catch (error) {
      closeSync(fd);
      throw error;
    }
  }

  /** Fills `target` from element `start` on of a tensor that has `length` elements of the same type. */
  readInto(name: string, length: number, start: number, target: Tensor): void {
    const { begin } = this.locate(name, target.dtype, length);
    native.readShard(this.#data, begin - this.#data.begin + start * ELEMENT_BYTES[target.dtype], target.handle);
  }

  locate(name: string, dtype: Tensor['dtype'], length: number): LocatedTensor {
    const stored = this.#tensors.get(name);
    if (stored?.dtype === dtype && String(stored.shape) === String(length)) return stored;
    throw damaged(`${this.#data.label} does not hold ${name} as ${dtype}[${length}], which the manifest says it does`);
  }

  verify(): void {
    native.verifyShard(this.#data);
  }

  [Symbol.dispose](): void {
    closeSync(this.#data.fd);
  }
}
