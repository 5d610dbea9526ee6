// Version 3 of the GGUF format: typed settings, a list of the tensors, and then their data.
import { closeSync, fsyncSync, openSync, writeFileSync } from 'node:fs';
import { withIoErrors } from '../support/files.js';
import type { Tensor } from '../tensor/index.js';
import { bytesOf, type Shape, sizeOf } from '../tensor/tensor.js';
import { encode, NUMBER_TYPES, type NumberType } from './number-types.js';

/** llama.cpp refuses a setting of another type than it expects. A plain number is written as a u32. */
export const float = (value: number) => ({ float: value });

type Value = string | boolean | number | ReturnType<typeof float> | Int32Array | Float32Array | string[] | boolean[];

/** Those that are undefined are left out. */
export type Metadata = Readonly<Record<string, Value | undefined>>;

export interface GgufTensor {
  readonly name: string;
  readonly shape: Shape;
  /** Calls `take` with its f32 values, in order and some whole rows at a time, each time in a scope. */
  read(take: (values: Tensor) => void): void;
}

const ALIGNMENT = 32;
const TYPES = { u32: 4, i32: 5, f32: 6, boolean: 7, string: 8, array: 9 };

const u32 = (value: number): Uint8Array => bytesOf(Int32Array.of(value));
const u64 = (value: number): Uint8Array => new Uint8Array(BigUint64Array.of(BigInt(value)).buffer);
const padding = (length: number): number => (ALIGNMENT - (length % ALIGNMENT)) % ALIGNMENT;

/** Each after its length. */
function strings(texts: readonly string[]): Uint8Array {
  const bytes = Buffer.alloc(texts.reduce((all, text) => all + 8 + Buffer.byteLength(text), 0));
  let at = 0;
  for (const text of texts) {
    const length = bytes.write(text, at + 8);
    bytes.writeUInt32LE(length, at);
    at += 8 + length;
  }
  return bytes;
}

function valueBytes(value: Value): Uint8Array[] {
  if (typeof value === 'string') return [u32(TYPES.string), strings([value])];
  if (typeof value === 'boolean') return [u32(TYPES.boolean), Uint8Array.of(Number(value))];
  if (typeof value === 'number') return [u32(TYPES.u32), u32(value)];
  if ('float' in value) return [u32(TYPES.f32), bytesOf(Float32Array.of(value.float))];
  const list = (type: number, items: Uint8Array) => [u32(TYPES.array), u32(type), u64(value.length), items];
  if (!Array.isArray(value)) return list(value instanceof Int32Array ? TYPES.i32 : TYPES.f32, bytesOf(value));
  if (typeof value[0] === 'boolean') return list(TYPES.boolean, Uint8Array.from(value as boolean[], Number));
  return list(TYPES.string, strings(value as string[]));
}

/** llama.cpp computes with these only in f32, or needs their precision: all but matrices, routers, taps and positions. */
const needsF32 = ({ name, shape }: GgufTensor): boolean =>
  shape.length < 2 || /\.bias$|ffn_gate_inp|ssm_conv1d|shortconv\.conv|position_embd/.test(name);

function typeOf(entry: GgufTensor, asked: NumberType): NumberType {
  if (needsF32(entry)) return 'f32';
  // No block may span two rows.
  return (entry.shape.at(-1) ?? 0) % NUMBER_TYPES[asked].block === 0 ? asked : 'f16';
}

function byteSize({ shape }: GgufTensor, type: NumberType): number {
  const { block, bytes } = NUMBER_TYPES[type];
  return (sizeOf(shape) / block) * bytes;
}

function headerOf(metadata: Metadata, tensors: readonly GgufTensor[], asked: NumberType): Uint8Array {
  const settings = Object.entries(metadata).flatMap(([key, value]) =>
    value === undefined ? [] : Buffer.concat([strings([key]), ...valueBytes(value)]),
  );
  let end = 0;
  const list = tensors.flatMap((entry) => {
    const [{ name, shape }, type, start] = [entry, typeOf(entry, asked), end];
    end += byteSize(entry, type);
    end += padding(end);
    // ggml counts dimensions from the innermost.
    return [strings([name]), u32(shape.length), ...shape.toReversed().map(u64), u32(NUMBER_TYPES[type].id), u64(start)];
  });
  return Buffer.concat([Buffer.from('GGUF'), u32(3), u64(tensors.length), u64(settings.length), ...settings, ...list]);
}

export interface GgufFile {
  readonly kind: 'model' | 'adapter';
  readonly metadata: Metadata;
  readonly tensors: readonly GgufTensor[];
}

export function writeGguf(path: string, { kind, metadata, tensors }: GgufFile, asked: NumberType): void {
  const writing = <T>(body: () => T): T => withIoErrors(`write ${path}`, body);
  const general = {
    'general.type': kind,
    'general.file_type': NUMBER_TYPES[asked].fileType,
    'general.quantization_version': 2,
  };
  const header = headerOf({ ...metadata, ...general }, tensors, asked);
  const file = writing(() => openSync(path, 'wx'));
  const append = (bytes: Uint8Array): void => writing(() => writeFileSync(file, bytes));
  try {
    append(header);
    append(new Uint8Array(padding(header.length)));
    for (const entry of tensors) {
      const type = typeOf(entry, asked);
      entry.read((values) => append(encode(kind, entry.name, values, type)));
      append(new Uint8Array(padding(byteSize(entry, type))));
    }
    writing(() => fsyncSync(file));
  } finally {
    closeSync(file);
  }
}
