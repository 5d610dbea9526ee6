import { ShardlineError } from '../native/index.js';
import type { RowRange } from '../nn/parameter.js';
import type { Group } from './group.js';
import { HybridContext } from './loss-context.js';

/** The groups that place a model on ranks. A `Mesh` derives them; they can also be built by hand. */
export interface MeshGroups {
  /** Dense parameters are sharded over these ranks, and each has its own data. */
  readonly data: Group;
  /** These ranks divide a layer's experts among them. */
  readonly expert: Group;
  /** These ranks own the same experts, and shard them. */
  readonly expertShards: Group;
  /** These ranks see the same data, and divide only the tensor-parallel layers. */
  readonly tensor?: Group;
}

export interface MeshOptions {
  expertParallel?: number;
  tensorParallel?: number;
}

/** Lays ranks out as replicas × experts × tensor, with neighbouring ranks in the last. */
export class Mesh implements MeshGroups {
  readonly data: Group;
  readonly expert: Group;
  readonly expertShards: Group;
  readonly tensor: Group;

  constructor(
    readonly world: Group,
    { expertParallel = 1, tensorParallel = 1 }: MeshOptions = {},
  ) {
    const whole = [expertParallel, tensorParallel].every((degree) => Number.isInteger(degree) && degree >= 1);
    if (!whole || world.size % (expertParallel * tensorParallel) !== 0) {
      const degrees = `expert-parallel ${expertParallel} × tensor-parallel ${tensorParallel}`;
      throw new ShardlineError('argument', `${degrees} must be whole numbers that divide the ${world.size} ranks`);
    }
    const replica = (rank: number): number => Math.floor(rank / (expertParallel * tensorParallel));
    const expert = (rank: number): number => Math.floor(rank / tensorParallel) % expertParallel;
    const tensor = (rank: number): number => rank % tensorParallel;
    const sharing = (...coordinates: ((rank: number) => number)[]): Group =>
      world.subgroup([...world.ranks.keys()].filter((rank) => coordinates.every((at) => at(rank) === at(world.rank))));
    this.data = sharing(tensor);
    this.expert = sharing(replica, tensor);
    this.expertShards = sharing(expert, tensor);
    this.tensor = sharing(replica, expert);
  }

  /** A context for one loss. Tensor-parallel layers need a `LossContext` with a slot for `tensor` as well. */
  lossContext(): HybridContext {
    const { data, expert, expertShards, world } = this;
    return new HybridContext({ data, expert, expertShards, coordinator: world, statistics: data });
  }
}

/** The experts that one of `ranks` ranks owns: contiguous, as even as can be, and possibly none. */
export function ownedExperts(experts: number, ranks: number, rank: number): RowRange {
  const firstOf = (owner: number): number => owner * Math.floor(experts / ranks) + Math.min(owner, experts % ranks);
  return { first: firstOf(rank), count: firstOf(rank + 1) - firstOf(rank) };
}
