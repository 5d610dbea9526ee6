import { messageOf, native, ShardlineError } from '../native/index.js';
import type { Parameter } from '../nn/parameter.js';
import { noGrad, scope, Tensor } from '../tensor/index.js';
import { clamp } from '../tensor/ops/binary.js';
import type { ParameterGroup } from './groups.js';
import { copyOf, mapValues, type ParameterState } from './state.js';

/** Elements per call, so that temporaries stay small and in cache however large a parameter is. */
const PIECE = 1 << 16;

/** One parameter's update by an algorithm written in TypeScript. */
export interface CustomUpdate {
  readonly group: ParameterGroup;
  readonly parameter: Parameter;
  /** Only a rehearsal of the first step has none. */
  readonly state: ParameterState | undefined;
  readonly gradient: Tensor | undefined;
  /** Unscales the gradient and clips its norm. */
  readonly factor: number;
  readonly lr: number;
  readonly step: number;
}

/** Pairs of a tensor to overwrite and its new values. Nothing is written yet. */
function computePiece(job: CustomUpdate, start: number): [Tensor, Tensor][] {
  const { group, parameter, state, lr, step } = job;
  const { algorithm, clip } = group;
  const shape = [Math.min(PIECE, parameter.region.length - start)];
  const piece = (whole: Tensor | undefined): Tensor =>
    whole?.view(start, shape) ?? new Tensor(native.full(shape, 0, 'f32', parameter.shard.device));

  const unscaled = piece(job.gradient);
  const scaled = new Tensor(native.cast(unscaled.handle, unscaled.dtype));
  native.scaleInto(scaled.handle, { value: job.factor });
  const inF32 = (values: Tensor): Tensor => (values.dtype === 'f32' ? values : copyOf(values));
  const gradient = clip?.by === 'value' ? clamp(inF32(scaled), -clip.limit, clip.limit) : inF32(scaled);
  const [stored, master] = [piece(parameter.shard), state?.master && piece(state.master)];
  const slots = Object.fromEntries(algorithm.slots.map((name) => [name, piece(state?.slots[name])]));
  const weight = master ?? inF32(stored);
  const result = algorithm.update?.({ weight, gradient, state: { ...slots }, lr, step });

  const written = new Set([weight, ...Object.values(slots)].map((tensor) => tensor.storage));
  const checked = (name: string, values: unknown): Tensor => {
    if (!(values instanceof Tensor)) throw new ShardlineError('argument', `it returned no tensor for ${name}`);
    if (values.dtype !== 'f32' || values.size !== weight.size) {
      const code = values.dtype === 'f32' ? 'shape' : 'dtype';
      throw new ShardlineError(code, `it returned ${values} for ${name}, which must be ${weight}`);
    }
    // An input that is handed back, such as the old weight kept as state, would change under the first write.
    return written.has(values.storage) ? copyOf(values) : values.detach();
  };
  const next = checked('the weight', result?.weight);
  const writes = Object.values(
    mapValues(slots, (slot, name): [Tensor, Tensor] => [slot, checked(name, result?.state?.[name])]),
  );
  if (master) writes.push([master, next]);
  return [...writes, [stored, stored.dtype === 'f32' ? next : new Tensor(native.cast(next.handle, stored.dtype))]];
}

function withPiece(job: CustomUpdate, start: number, use: (target: Tensor, values: Tensor) => void): void {
  try {
    scope(() => {
      for (const [target, values] of noGrad(() => computePiece(job, start))) use(target, values);
    });
  } catch (cause) {
    const message = `${job.group.algorithm.name} failed on ${job.parameter}: ${messageOf(cause)}`;
    throw new ShardlineError(cause instanceof ShardlineError ? cause.code : 'argument', message, { cause });
  }
}

/** Tries each group's algorithm at each step number on its largest piece, so that a mistake shows before any write. */
export function rehearse(jobs: readonly CustomUpdate[]): void {
  const tried = new Map<ParameterGroup, Set<number>>();
  for (const job of jobs.toSorted((a, b) => b.parameter.region.length - a.parameter.region.length)) {
    const steps = tried.get(job.group) ?? new Set();
    if (!steps.has(job.step) && job.parameter.region.length > 0) withPiece(job, 0, () => {});
    tried.set(job.group, steps.add(job.step));
  }
}

/** Updates the parameter and its state. The algorithm never sees padding. */
export function applyCustom(job: CustomUpdate): void {
  for (let start = 0; start < job.parameter.region.length; start += PIECE) {
    withPiece(job, start, (target, values) => native.copyInto(target.handle, values.handle));
  }
}
