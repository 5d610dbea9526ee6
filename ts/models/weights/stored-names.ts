// Which stored tensors make up each parameter.
import { ShardlineError } from '../../native/index.js';
import { assignPaths } from '../../nn/module.js';
import type { Parameter } from '../../nn/parameter.js';
import { isKnownDType } from '../../safetensors/header.js';
import type { StoredTensor } from '../../safetensors/reader.js';
import { formatShape, type Shape, sameShape, sizeOf } from '../../tensor/tensor.js';
import type { Decoder } from '../decoder.js';
import type { Family, TensorNames } from '../families/family.js';
import { isInTower } from '../families/multimodal.js';
import type { ModelSettings } from '../families/registry.js';
import { HEAD_TENSOR } from '../head.js';

/** A stored tensor that holds a parameter's flat elements from `start` on. */
export interface StoredPart {
  readonly name: string;
  readonly shape: Shape;
  readonly start: number;
}

export interface StoredNames {
  /** A parameter's parts lie end to end, except that a tied weight may be stored twice. */
  readonly parts: ReadonlyMap<Parameter, readonly StoredPart[]>;
  /** What the embedding and the head are called, even if the files hold a tied weight under only one of the two. */
  readonly tables: { readonly embedding: string; readonly head: string };
  /** What a whole model's names start with, if these are a bare base model's. */
  readonly missingPrefix: string;
  /** Stored tensors that the model computes for itself. */
  readonly buffers: readonly string[];
  /** Those of parts that are not run: towers, and what the family lets pass. */
  readonly passed: readonly string[];
}

/** Where the text model lies among a file's names. */
interface Place {
  /** Starts all names but the head's. */
  readonly prefix: string;
  readonly head: string;
}

/** The first is that of a model that transformers has loaded, and the last that of a base model, which has no head. */
function placesOf({ family: { base = 'model' }, multimodal }: ModelSettings): [Place, ...Place[]] {
  const at = (prefix: string, head = HEAD_TENSOR): Place => ({ prefix, head });
  if (!multimodal) return [at(`${base}.`), at('')];
  return [
    at('model.language_model.'),
    at('language_model.model.', `language_model.${HEAD_TENSOR}`),
    at('language_model.'),
  ];
}

type Naming = Pick<StoredNames, 'parts' | 'tables'>;
type Tensors = ReadonlyMap<string, StoredTensor>;

/** The files' names for a parameter, by the longest key that starts its path. */
function translate(table: TensorNames, path: string): string[] {
  const layer = /(?<=^layers\.)\d+/.exec(path)?.[0] ?? '';
  const steps = path.replace(/^layers\.\d+/, 'layers.#').split('.');
  for (let length = steps.length; length > 0; length--) {
    const key = steps.slice(0, length).join('.');
    if (!Object.hasOwn(table, key)) continue;
    return [table[key] ?? []].flat().map((name) => [name, ...steps.slice(length)].join('.').replace('#', layer));
  }
  return [path];
}

function partsOf({ path, shape }: Parameter, table: TensorNames, { prefix, head }: Place): StoredPart[] {
  if (path === 'head.weight') return [{ name: head, shape, start: 0 }];
  const names = translate(table, path);
  const [experts = 1, ...whole] = names[0]?.includes('*') ? shape : [1, ...shape];
  const each = whole.map((size, dim) => (dim === 0 ? size / names.length : size));
  return Array.from({ length: experts }, (_, expert) => names.map((name) => name.replace('*', String(expert))))
    .flat()
    .map((name, index) => ({ name: prefix + name, shape: each, start: index * sizeOf(each) }));
}

function namesIn(decoder: Decoder, table: TensorNames, place: Place, tensors: Tensors): Naming {
  const parts = new Map(decoder.parameters().map((parameter) => [parameter, partsOf(parameter, table, place)]));
  const tables = { embedding: parts.get(decoder.input.tokens.weight)?.[0]?.name ?? '', head: place.head };
  if (decoder.config.tied && tensors.has(place.head)) {
    const { weight } = decoder.head;
    const embedding = parts.get(weight)?.filter(({ name }) => tensors.has(name)) ?? [];
    parts.set(weight, [...embedding, { name: place.head, shape: weight.shape, start: 0 }]);
  }
  return { parts, tables };
}

const allParts = ({ parts }: Naming): StoredPart[] => [...parts.values()].flat();

const namingsOf = ({ names, otherNames = [] }: Family): TensorNames[] => [names, ...otherNames];

function checkDistinct({ parts }: Naming, { modelType }: Family): void {
  const owners = new Map<string, Parameter>();
  for (const [parameter, own] of parts) {
    for (const { name } of own) {
      const other = owners.get(name);
      if (other)
        throw new ShardlineError('argument', `the names of ${modelType} give ${name} to ${other} and ${parameter}`);
      owners.set(name, parameter);
    }
  }
}

/** The naming that fits the stored tensors best. Without any, that of `save_pretrained`. */
export function findStoredNames(decoder: Decoder, settings: ModelSettings, tensors: Tensors): StoredNames {
  assignPaths(decoder);
  const [{ family, config, multimodal }, places, stored] = [settings, placesOf(settings), [...tensors.keys()]];
  const place = places.find(({ prefix }) => stored.some((name) => name.startsWith(prefix))) ?? places[0];
  const matches = (names: Naming): number => allParts(names).filter(({ name }) => tensors.has(name)).length;
  const found = namingsOf(family)
    .map((table) => namesIn(decoder, table, place, tensors))
    .reduce((best, names) => (matches(names) > matches(best) ? names : best));
  checkDistinct(found, family);
  const passed = stored.filter((name) => isInTower(multimodal, name) || family.passesThrough?.(name, config));
  const isBuffer = (name: string): boolean => family.buffers !== undefined && name.search(family.buffers) >= 0;
  const buffers = stored.filter((name) => isBuffer(name) && !passed.includes(name));
  return { ...found, passed, buffers, missingPrefix: place.prefix ? '' : places[0].prefix };
}

const STACKED_NAMES: Readonly<Record<string, string>> = {
  'experts.gateUp.weight': 'gate_up_proj',
  'experts.down.weight': 'down_proj',
};

/** A naming with transformers' stacked experts in place of a file's `*.w1.weight` and the like. */
function stacked(table: TensorNames): TensorNames {
  const stack = (path: string, name: string): string =>
    name.replace(/[^.]*\*.*/, (own) => STACKED_NAMES[path.split('.').slice(-3).join('.')] ?? own);
  return Object.fromEntries(
    Object.entries(table).map(([path, names]) => [path, [names].flat().map((name) => stack(path, name))]),
  );
}

/** For each parameter's path, its name in a model that transformers has loaded, where experts are stacked. */
export function findLoadedNames(decoder: Decoder, settings: ModelSettings): Map<string, string | undefined> {
  const [{ family }, [place]] = [settings, placesOf(settings)];
  const table =
    namingsOf(family).find((names) => /experts\.gate_up_proj/.test(Object.values(names).join())) ??
    stacked(family.names);
  return new Map(decoder.parameters().map((one) => [one.path, partsOf(one, table, place)[0]?.name]));
}

function firstFew(items: readonly string[]): string {
  return items.slice(0, 3).join(', ') + (items.length > 3 ? ` and ${items.length - 3} more` : '');
}

/** Checks that the stored tensors are exactly those that the config describes. */
export function checkStoredNames(names: StoredNames, tensors: Tensors, folder: string): void {
  const parts = allParts(names);
  const known = new Set([...parts.map(({ name }) => name), ...names.buffers, ...names.passed]);
  const problems = Object.entries({
    missing: parts.filter(({ name }) => !tensors.has(name)).map(({ name }) => name),
    unexpected: [...tensors.keys()].filter((name) => !known.has(name)),
    misshapen: parts.flatMap(({ name, shape }) => {
      const stored = tensors.get(name)?.shape ?? shape;
      return sameShape(stored, shape) ? [] : `${name} (${formatShape(stored)}, not ${formatShape(shape)})`;
    }),
  }).flatMap(([problem, items]) => (items.length > 0 ? `${problem}: ${firstFew(items)}` : []));
  if (problems.length > 0) {
    throw new ShardlineError('format', `the weights in ${folder} do not fit its config.json; ${problems.join('; ')}`);
  }
  const typeOf = (name: string): string => tensors.get(name)?.dtype ?? '';
  const odd =
    parts.find(({ name }) => !['f32', 'bf16', 'f16', 'f64'].includes(typeOf(name)))?.name ??
    names.passed.find((name) => !isKnownDType(typeOf(name)));
  if (odd)
    throw new ShardlineError('unsupported', `${odd} in ${folder} is ${typeOf(odd)}. Use weights in f32, bf16 or f16`);
}

/** Where the flat range from `start` meets each part: at `inPart` of the part and `inRange` of the range. */
export function overlaps(parts: readonly StoredPart[], start: number, length: number) {
  return parts.flatMap((part) => {
    const from = Math.max(start, part.start);
    const size = Math.min(start + length, part.start + sizeOf(part.shape)) - from;
    return size > 0 ? { name: part.name, inPart: from - part.start, inRange: from - start, size } : [];
  });
}
