// Calls a program's algorithm on pieces of this rank's shards, and checks what it gives.
import { messageOf, native, ShardlineError } from '../../native/index.js';
import type { Parameter } from '../../nn/parameter.js';
import { noGrad, scope, Tensor } from '../../tensor/index.js';
import { clamp } from '../../tensor/ops/general.js';
import type { ParameterGroup } from '../groups.js';
import { endOf, type Range } from '../slot-layout.js';
import { copyOf, mapValues, type ParameterState, zeros } from '../state.js';
import type { UpdateInput } from './define.js';

/** Elements per call, so that temporaries stay small and in cache however large a parameter is. */
export const PIECE = 1 << 16;

/** Muon's pieces are larger: on a GPU, small ones would spend their time on launches. */
export function pieceSizeOf({ group, parameter }: Job): number {
  if (!group.algorithm.matrices?.failsByShape) return PIECE;
  return parameter.shard.device === 'cpu' ? 4 * PIECE : 64 * PIECE;
}

/** One parameter's update. */
export interface Job {
  readonly group: ParameterGroup;
  readonly parameter: Parameter;
  /** Only a rehearsal of the first step has none, or just the empty slots of blocks. */
  state: ParameterState | undefined;
  readonly gradient: Tensor | undefined;
  /** Unscales the gradient and clips its norm. */
  readonly factor: number;
  readonly lr: number;
  readonly step: number;
}

/** Takes the new values of a weight or a state. */
export type Write = (target: Tensor, values: Tensor) => void;

/** What a rehearsal writes with. */
export const DROP: Write = () => {};

/** Computes some jobs' updates. All ranks call it, and if it throws on one, it throws on all. */
export type Pass = (write: Write) => void;

export function* piecesOf(range: Range, size = PIECE): Generator<Range> {
  for (let start = range.start; start < endOf(range); start += size) {
    yield { start, length: Math.min(size, endOf(range) - start) };
  }
}

/** A view of a `part` of the logical elements, in a tensor that starts with those `held`. */
export const viewOf = (values: Tensor, held: Range, part: Range): Tensor =>
  values.view(part.start - held.start, [part.length]);

/** Runs a program's function, frees what it made, and says where it failed. */
export function inAlgorithm<T>({ group, parameter }: Job, body: () => T): T {
  try {
    return scope(() => noGrad(body));
  } catch (cause) {
    const message = `${group.algorithm.name} failed on ${parameter}: ${messageOf(cause)}`;
    throw new ShardlineError(cause instanceof ShardlineError ? cause.code : 'argument', message, { cause });
  }
}

/** Throws unless what an algorithm returned for `name` can stand in for `like`. */
export function checkResult(name: string, values: unknown, like: Tensor): Tensor {
  if (!(values instanceof Tensor)) throw new ShardlineError('argument', `it returned no tensor for ${name}`);
  if (values.device !== like.device) {
    throw new ShardlineError('device', `it returned ${name} on ${values.device}, which must be on ${like.device}`);
  }
  if (values.dtype === like.dtype && values.size === like.size) return values;
  const code = values.dtype === like.dtype ? 'shape' : 'dtype';
  throw new ShardlineError(code, `it returned ${values} for ${name}, which must be ${like}`);
}

const inF32 = (values: Tensor): Tensor => (values.dtype === 'f32' ? values : copyOf(values));

/** What is absent counts as zeros. */
const pieceOf = ({ region, shard }: Parameter, values: Tensor | undefined, piece: Range): Tensor =>
  values ? viewOf(values, region, piece) : zeros([piece.length], 'f32', shard.device);

export const weightOf = ({ parameter, state }: Job, piece: Range): Tensor =>
  inF32(pieceOf(parameter, state?.master ?? parameter.shard, piece));

export function gradientOf({ group: { clip }, parameter, gradient, factor }: Job, piece: Range): Tensor {
  const values = pieceOf(parameter, gradient, piece);
  const scaled = copyOf(values, values.dtype);
  native.scaleInto(scaled.handle, { value: factor });
  return clip?.by === 'value' ? clamp(inF32(scaled), -clip.limit, clip.limit) : inF32(scaled);
}

export function inputOf(job: Job, piece: Range): UpdateInput<string> {
  const { group, parameter, lr, step } = job;
  const slots = group.algorithm.slots.map((name) => [name, pieceOf(parameter, job.state?.slots[name], piece)]);
  return { weight: weightOf(job, piece), gradient: gradientOf(job, piece), state: Object.fromEntries(slots), lr, step };
}

/** Calls `update` on `current`, which stands for the elements `seen`. Of those, this rank holds `own`. */
export function updatePiece(job: Job, current: UpdateInput<string>, seen: Range, own: Range, write: Write): void {
  const { group, parameter, state } = job;
  const result = group.algorithm.update?.({ ...current, state: { ...current.state } });
  const overwritten = new Set([current.weight, ...Object.values(current.state)].map(({ storage }) => storage));
  const checked = (name: string, given: unknown, like: Tensor): Tensor => {
    const values = checkResult(name, given, like);
    // An input that is handed back, such as the old weight kept as state, would change under the first write.
    return overwritten.has(values.storage) ? copyOf(values, values.dtype) : values.detach();
  };
  const weight = viewOf(checked('the weight', result?.weight, current.weight), seen, own);
  const stored = pieceOf(parameter, parameter.shard, own);
  const writes = Object.values(
    mapValues(current.state, (slot, name): [Tensor, Tensor] => [slot, checked(name, result?.state?.[name], slot)]),
  );
  if (state?.master) writes.push([pieceOf(parameter, state.master, own), weight]);
  writes.push([stored, stored.dtype === 'f32' ? weight : copyOf(weight, stored.dtype)]);
  for (const [target, values] of writes) write(target, values);
}

/** Updates a range of this rank's region, for which a matrix's stage may have given values. It never sees padding. */
export function updateElements(job: Job, range: Range, write: Write, transformed?: Tensor): void {
  for (const piece of piecesOf(range, pieceSizeOf(job))) {
    inAlgorithm(job, () => {
      const staged = transformed && { transformed: viewOf(transformed, range, piece) };
      updatePiece(job, { ...inputOf(job, piece), ...staged }, piece, piece, write);
    });
  }
}
