import { closeSync, openSync, readdirSync, readSync } from 'node:fs';
import { join } from 'node:path';
import { native, ShardlineError } from '../native/index.js';
import { isFile, isFolder, withIoErrors } from '../support/files.js';
import { type Device, formatShape, sizeOf, Tensor } from '../tensor/tensor.js';
import {
  ELEMENT_BYTES,
  indexNameOf,
  isByteDType,
  isKnownDType,
  type LocatedTensor,
  readHeader,
  type StoredTensor,
  WEIGHTS_FILE,
} from './header.js';
import { readWeightsIndex } from './index-file.js';

export type { StoredTensor, WeightsEntry } from './header.js';
export { WeightsWriter, type WeightsWriterOptions } from './writer.js';

interface Source extends LocatedTensor {
  readonly fd: number;
  readonly path: string;
}

/** The error for a model, local or on the Hub, whose files include no safetensors weights. */
export function noWeightsError(model: string, files: readonly string[]): ShardlineError {
  const pickled = files.find((name) => /^(pytorch_model.*\.bin|.*\.pth?)$/.test(name));
  const cause = pickled
    ? `has only PyTorch pickle weights (${pickled}), and Shardline reads safetensors. ` +
      'Convert them by loading the model in transformers and calling save_pretrained, or choose a revision that has them'
    : `has no weights: there is neither ${WEIGHTS_FILE} nor ${indexNameOf(WEIGHTS_FILE)}`;
  return new ShardlineError('input', `${model} ${cause}`);
}

/** The tensors of safetensors files. Only the ranges that are asked for are ever read. */
export class Weights implements Disposable {
  readonly #origin: string;
  readonly #sources = new Map<string, Source>();
  readonly #tensors = new Map<string, StoredTensor>();
  readonly #descriptors: number[] = [];
  #closed = false;

  private constructor(origin: string, list: (weights: Weights) => Map<string, Source>) {
    this.#origin = origin;
    try {
      this.#sources = list(this);
    } catch (error) {
      this.dispose();
      throw error;
    }
    for (const [name, { shape, dtype }] of this.#sources) this.#tensors.set(name, { shape, dtype });
  }

  /** Opens a model folder's weights, whether they are one file or several with an index. */
  static open(folder: string): Weights {
    if (!isFolder(folder)) throw new ShardlineError('input', `there is no folder ${folder}`);
    if (isFile(join(folder, WEIGHTS_FILE))) return Weights.openFile(join(folder, WEIGHTS_FILE));
    const index = join(folder, indexNameOf(WEIGHTS_FILE));
    if (isFile(index)) return new Weights(folder, (weights) => weights.#openSplit(folder, index));
    const files = withIoErrors(`list ${folder}`, () => readdirSync(folder));
    throw noWeightsError(folder, files);
  }

  /** Opens one safetensors file. */
  static openFile(path: string): Weights {
    if (!isFile(path)) throw new ShardlineError('input', `there is no file ${path}`);
    return new Weights(path, (weights) => weights.#openOne(path));
  }

  get tensors(): ReadonlyMap<string, StoredTensor> {
    return this.#tensors;
  }

  /** Fills `target` with a stored tensor's elements from flat element `start` on, converting between float types. */
  readInto(name: string, start: number, target: Tensor): void {
    const { fd, path, dtype, begin } = this.#locate(name, start, target.size);
    if (!isKnownDType(dtype)) {
      const fix = 'Use weights in f32, bf16 or f16';
      throw new ShardlineError('unsupported', `${name} in ${path} is ${dtype}, which Shardline cannot read. ${fix}`);
    }
    native.readRange(fd, `${name} in ${path}`, begin + start * ELEMENT_BYTES[dtype], dtype, target.handle);
  }

  /** Elements of a tensor whose type is a byte wide, end to end in i32 words. Zeros fill the last word up. */
  readBytes(name: string, start: number, length: number, device: Device): Tensor {
    const { path, dtype } = this.#locate(name, start, length);
    if (!isByteDType(dtype)) throw new ShardlineError('dtype', `${name} in ${path} is ${dtype}, not bytes`);
    const bytes = Buffer.from(this.readRaw(name, start, length));
    return new Tensor(native.fromBytes(bytes, [bytes.length / 4], 'i32', device));
  }

  /** `length` of a tensor's bytes from the byte `start` on, whatever its type. Zeros fill them up to whole words. */
  readRaw(name: string, start: number, length: number): ArrayBuffer {
    const type = this.#locate(name, 0, 0).dtype;
    const width = isKnownDType(type) ? ELEMENT_BYTES[type] : 1;
    const { fd, path, begin } = this.#locate(name, Math.floor(start / width), Math.ceil(length / width));
    const bytes = new Uint8Array(4 * Math.ceil(length / 4));
    if (withIoErrors(`read ${path}`, () => readSync(fd, bytes, 0, length, begin + start)) < length) {
      throw new ShardlineError('format', `cannot read ${name} in ${path}: the file was cut short`);
    }
    return bytes.buffer;
  }

  /** Closes the files. */
  dispose(): void {
    this.#closed = true;
    for (const fd of this.#descriptors.splice(0)) closeSync(fd);
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  #locate(name: string, start: number, length: number): Source {
    if (this.#closed) throw new ShardlineError('state', `the weights of ${this.#origin} are closed`);
    const source = this.#sources.get(name);
    if (!source) throw new ShardlineError('argument', `${this.#origin} has no tensor ${name}`);
    if (Number.isInteger(start) && start >= 0 && start + length <= sizeOf(source.shape)) return source;
    const range = `${length} elements from element ${start}`;
    throw new ShardlineError('shape', `cannot read ${range} of ${name}, whose shape is ${formatShape(source.shape)}`);
  }

  #openOne(path: string): Map<string, Source> {
    return withIoErrors(`read ${path}`, () => {
      const fd = openSync(path, 'r');
      this.#descriptors.push(fd);
      return new Map([...readHeader(fd, path)].map(([name, located]) => [name, { ...located, fd, path }]));
    });
  }

  #openSplit(folder: string, index: string): Map<string, Source> {
    const opened = new Map<string, Map<string, Source>>();
    const sources = new Map<string, Source>();
    for (const [name, file] of readWeightsIndex(index)) {
      const path = join(folder, file);
      if (!opened.has(file)) {
        if (!isFile(path)) throw new ShardlineError('format', `${index} lists ${file}, which is missing`);
        opened.set(file, this.#openOne(path));
      }
      const source = opened.get(file)?.get(name);
      if (!source) throw new ShardlineError('format', `${index} puts ${name} in ${file}, which does not hold it`);
      sources.set(name, source);
    }
    return sources;
  }
}
