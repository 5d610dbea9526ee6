// The buffers that a record holds for a parameter, and their names in the shard files.
import type { DType } from '../tensor/index.js';
import type { Piece, StoredParameter } from './manifest.js';

export interface StoredBuffer {
  readonly name: string;
  readonly dtype: DType;
  readonly pieces: readonly Piece[];
}

export interface ParameterBuffers {
  readonly weight: StoredBuffer;
  readonly gradient: StoredBuffer | undefined;
  readonly master: StoredBuffer | undefined;
  readonly slots: ReadonlyMap<string, StoredBuffer>;
}

export function buffersOf({ path, dtype, pieces, gradient, state }: StoredParameter): ParameterBuffers {
  const inState = (kind: string): StoredBuffer => ({ name: `${kind}/${path}`, dtype: 'f32', pieces });
  return {
    weight: { name: `weight/${path}`, dtype, pieces },
    gradient: gradient && { name: `gradient/${path}`, ...gradient },
    master: state?.master ? inState('master') : undefined,
    slots: new Map(state?.slots.map((slot) => [slot, inState(`state/${slot}`)])),
  };
}

export function allBuffersOf(parameter: StoredParameter): StoredBuffer[] {
  const { weight, gradient, master, slots } = buffersOf(parameter);
  return [weight, gradient, master, ...slots.values()].filter((buffer) => buffer !== undefined);
}
