import { native } from '../native/index.js';
import type { Parameter } from '../nn/parameter.js';
import { Tensor } from '../tensor/index.js';
import { allBuffersOf, type StoredBuffer } from './buffers.js';
import { type Manifest, readManifest } from './manifest.js';
import { fromJson } from './plain-data.js';
import { checkPresent, type FileEntry, ShardReader } from './shard-file.js';

/** A record on disk. Its files are opened only when a range of theirs is needed. */
export class StoredRecord implements Disposable {
  readonly manifest: Manifest;
  readonly #readers = new Map<number, ShardReader>();

  constructor(readonly folder: string) {
    this.manifest = readManifest(folder);
    for (const file of this.manifest.files) checkPresent(folder, file);
  }

  get state(): unknown {
    return fromJson(this.manifest.state);
  }

  /** Whether any stored piece of a buffer meets this rank's region. */
  reaches({ pieces }: StoredBuffer, { region }: Parameter): boolean {
    return pieces.some(([, start, length]) => start < region.start + region.length && region.start < start + length);
  }

  /** This rank's padded slot of a buffer, on the parameter's device. What is not stored is zero. */
  readSlot({ name, dtype, pieces }: StoredBuffer, { shard, region }: Parameter): Tensor {
    const slot = new Tensor(native.full([shard.size], 0, dtype, shard.device));
    for (const [file, start, length] of pieces) {
      const from = Math.max(start, region.start);
      const size = Math.min(start + length, region.start + region.length) - from;
      if (size <= 0) continue;
      using target = slot.view(from - region.start, [size]);
      this.#reader(file).readInto(name, length, from - start, target);
    }
    return slot;
  }

  /** Reads every byte, and throws at the first that is not as it was written. */
  verify(): void {
    for (const { name, dtype, pieces } of this.manifest.parameters.flatMap(allBuffersOf)) {
      for (const [file, , length] of pieces) this.#reader(file).locate(name, dtype, length);
    }
    for (const file of this.manifest.files.keys()) this.#reader(file).verify();
  }

  [Symbol.dispose](): void {
    for (const reader of this.#readers.values()) reader[Symbol.dispose]();
    this.#readers.clear();
  }

  #reader(file: number): ShardReader {
    const reader = this.#readers.get(file) ?? new ShardReader(this.folder, this.manifest.files[file] as FileEntry);
    this.#readers.set(file, reader);
    return reader;
  }
}
