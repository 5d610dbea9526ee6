import { native } from '../../native/index.js';
import type { InitialRange, Parameter } from '../../nn/parameter.js';
import { Tensor } from '../../tensor/index.js';
import { allBuffersOf, type StoredBuffer } from './buffers.js';
import { type Manifest, readManifest } from './manifest.js';
import { fromJson } from './plain-data.js';
import { checkPresent, type FileEntry, ShardReader } from './shard-file.js';

type Range = Pick<InitialRange, 'start' | 'length' | 'device'>;

/** A record on disk. Its files are opened only when a range of theirs is needed. */
export class StoredRecord implements Disposable {
  readonly manifest: Manifest;
  readonly #readers = new Map<number, ShardReader>();

  constructor(readonly folder: string) {
    this.manifest = readManifest(folder);
    for (const file of this.manifest.files) checkPresent(folder, file);
  }

  /** The first rank's. */
  get state(): unknown {
    return fromJson(this.manifest.state);
  }

  /** Whether any stored piece of a buffer meets this rank's region. */
  reaches({ pieces }: StoredBuffer, { region }: Parameter): boolean {
    return pieces.some(([, start, length]) => start < region.start + region.length && region.start < start + length);
  }

  /** This rank's padded shard of a buffer, on the parameter's device. What is not stored is zero. */
  readShard(buffer: StoredBuffer, { shard, region }: Parameter): Tensor {
    return this.readRange(buffer, { ...region, device: shard.device }, shard.size);
  }

  /** Logical elements of a buffer, at the start of a new tensor of `capacity` elements. */
  readRange({ name, dtype, pieces }: StoredBuffer, range: Range, capacity = range.length): Tensor {
    const values = new Tensor(native.full([capacity], 0, dtype, range.device));
    for (const [file, start, length] of pieces) {
      const from = Math.max(start, range.start);
      const size = Math.min(start + length, range.start + range.length) - from;
      if (size <= 0) continue;
      using target = values.view(from - range.start, [size]);
      this.#reader(file).readInto(name, length, from - start, target);
    }
    return values;
  }

  /** Reads every byte, and throws at the first that is not as it was written. */
  verify(): void {
    for (const { name, dtype, pieces } of allBuffersOf(this.manifest)) {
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
