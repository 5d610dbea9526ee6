import { checkOptions, ShardlineError } from '../native/index.js';
import type { RowRange } from '../nn/parameter.js';
import type { Group } from './job/group.js';
import { HybridContext } from './loss/loss-context.js';
import { checkReproducible } from './sharding/reproducible.js';

/** The groups that place a model on ranks. A `Mesh` derives them; they can also be built by hand. */
export interface MeshGroups {
  /** Each of these ranks has its own data. */
  readonly data: Group;
  /** Dense parameters are sharded over these ranks; by default `data`. The expert groups lie within it. */
  readonly shards?: Group;
  /** These ranks hold the same shards, and add up their gradients. */
  readonly replicas?: Group;
  /** These ranks divide a layer's experts among them. */
  readonly expert: Group;
  /** These ranks own the same experts, and shard them. */
  readonly expertShards: Group;
  /** These ranks see the same data, and divide only the tensor-parallel layers. */
  readonly tensor?: Group;
  /** These ranks of `data` are given the same batch, and a decoder divides its tokens among them. */
  readonly context?: Group;
  /** As in `MeshOptions`. Each group of expert shards must then be consecutive in `data`. */
  readonly reproducible?: boolean;
}

/** Options of `Mesh`. Each degree is 1 by default. Their product, without `contextParallel`, must divide the number of ranks. */
export interface MeshOptions {
  /** How many ranks divide each layer's experts. */
  expertParallel?: number;
  /** How many ranks divide the tensor-parallel layers. */
  tensorParallel?: number;
  /** How many ranks divide each batch's tokens. It must divide the data group, whatever the experts and replicas. */
  contextParallel?: number;
  /** How many whole copies of the model there are. With `'hosts'`, each host shards a copy of its own. */
  replicas?: number | 'hosts';
  /**
   * A window's gradients have the same bits on any ranks, if each wave gives the next microbatches to the ranks of
   * `data` in order. It allows no replicas, and neither tensor nor context parallelism.
   */
  reproducible?: boolean;
}

/** Groups that were built by hand may be a mesh's, spread into an object. */
export function checkMeshGroups(groups: MeshGroups & { world?: Group; batches?: Group }): void {
  const names = [
    'data',
    'shards',
    'replicas',
    'expert',
    'expertShards',
    'tensor',
    'context',
    'batches',
    'reproducible',
    'world',
  ] as const;
  checkOptions('a mesh', groups, names);
  checkReproducible(groups);
}

function countOfHosts({ hosts, hostCount, size }: Group): number {
  if (hosts.every((host, rank) => host === Math.floor((rank * hostCount) / size)) && size % hostCount === 0)
    return hostCount;
  const found = `the ranks are on the hosts [${hosts}]`;
  throw new ShardlineError(
    'argument',
    `a replica on each host needs equally many, consecutive ranks on each, but ${found}`,
  );
}

/**
 * Lays ranks out as replicas × expert shards × experts × tensor, with neighbouring ranks in the last. A reproducible
 * mesh has experts × expert shards.
 */
export class Mesh implements MeshGroups {
  /** Each of these ranks has its own data. */
  readonly data: Group;
  /** Dense parameters are sharded over these ranks. */
  readonly shards: Group;
  /** These ranks hold the same shards, and add up their gradients. */
  readonly replicas: Group;
  /** These ranks divide a layer's experts among them. */
  readonly expert: Group;
  /** These ranks own the same experts, and shard them. */
  readonly expertShards: Group;
  /** These ranks see the same data, and divide only the tensor-parallel layers. */
  readonly tensor: Group;
  /** These neighbours in `data` are given the same batch, and a decoder divides its tokens among them. */
  readonly context: Group;
  /** One rank of each context group, so each has its own batch. Without context parallelism it is `data`. */
  readonly batches: Group;
  /** As in `MeshOptions`. */
  readonly reproducible: boolean;

  constructor(
    /** All ranks of the mesh. */
    readonly world: Group,
    options: MeshOptions = {},
  ) {
    checkOptions('Mesh', options, ['expertParallel', 'tensorParallel', 'contextParallel', 'replicas', 'reproducible']);
    const { expertParallel = 1, tensorParallel = 1, replicas: wanted = 1, reproducible = false } = options;
    const replicas = wanted === 'hosts' ? countOfHosts(world) : wanted;
    const whole = [replicas, expertParallel, tensorParallel].every((degree) => Number.isInteger(degree) && degree >= 1);
    if (!whole || world.size % (replicas * expertParallel * tensorParallel) !== 0) {
      const degrees = `replicas ${replicas} × expert-parallel ${expertParallel} × tensor-parallel ${tensorParallel}`;
      throw new ShardlineError('argument', `${degrees} must be whole numbers that divide the ${world.size} ranks`);
    }
    const [{ contextParallel = 1 }, dataRanks] = [options, world.size / tensorParallel];
    if (!(Number.isInteger(contextParallel) && contextParallel >= 1 && dataRanks % contextParallel === 0)) {
      const rule = `must be a whole number that divides the ${dataRanks} ranks with data`;
      throw new ShardlineError('argument', `context-parallel ${contextParallel} ${rule}`);
    }
    const ranksOfReplica = world.size / replicas;
    const replica = (rank: number): number => Math.floor(rank / ranksOfReplica);
    const shardCount = ranksOfReplica / (expertParallel * tensorParallel);
    const [expertStride, shardStride] = reproducible ? [shardCount, 1] : [1, expertParallel];
    const expertShard = (rank: number): number => Math.floor(rank / (tensorParallel * shardStride)) % shardCount;
    const expert = (rank: number): number => Math.floor(rank / (tensorParallel * expertStride)) % expertParallel;
    const tensor = (rank: number): number => rank % tensorParallel;
    const batch = (rank: number): number => Math.floor(rank / (tensorParallel * contextParallel));
    const piece = (rank: number): number => Math.floor(rank / tensorParallel) % contextParallel;
    const sharing = (...coordinates: ((rank: number) => number)[]): Group =>
      world.subgroup([...world.ranks.keys()].filter((rank) => coordinates.every((at) => at(rank) === at(world.rank))));
    this.data = sharing(tensor);
    this.shards = sharing(replica, tensor);
    this.replicas = sharing(expertShard, expert, tensor);
    this.expert = sharing(replica, expertShard, tensor);
    this.expertShards = sharing(replica, expert, tensor);
    this.tensor = sharing(replica, expertShard, expert);
    this.context = sharing(batch, tensor);
    this.batches = contextParallel === 1 ? this.data : sharing(piece, tensor);
    this.reproducible = reproducible;
    checkReproducible(this);
  }

  /** A context for one loss. Tensor-parallel layers need a `LossContext` with a slot for `tensor` as well. */
  lossContext(): HybridContext {
    const { data, shards, expert, expertShards, context, batches, world } = this;
    return new HybridContext({ data, shards, expert, expertShards, context, coordinator: world, statistics: batches });
  }
}

/** The experts that one of `ranks` ranks owns: contiguous, as even as can be, and possibly none. */
export function ownedExperts(experts: number, ranks: number, rank: number): RowRange {
  const firstOf = (owner: number): number => owner * Math.floor(experts / ranks) + Math.min(owner, experts % ranks);
  return { first: firstOf(rank), count: firstOf(rank + 1) - firstOf(rank) };
}
