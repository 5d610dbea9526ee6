// What a reproducible mesh requires of its ranks.
import { native, ShardlineError } from '../../native/index.js';
import type { Parameter } from '../../nn/parameter.js';
import { processorOf } from '../../tensor/device.js';
import { exchangeJson } from '../job/exchange-json.js';
import type { Group } from '../job/group.js';
import type { MeshGroups } from '../mesh.js';

const refuse = (problem: string): ShardlineError => new ShardlineError('unsupported', `a reproducible mesh ${problem}`);

/** Refuses groups whose sums would not go through the microbatches in order. */
export function checkReproducible(groups: MeshGroups): void {
  const { reproducible, data, shards = data, replicas, tensor, context, expert, expertShards } = groups;
  if (!reproducible) return;
  if (tensor && tensor.size > 1)
    throw refuse('cannot be tensor-parallel, since that splits the sum within a product; use a degree of 1');
  if (context && context.size > 1)
    throw refuse("cannot be context-parallel, since that splits the sum over a microbatch's tokens; use a degree of 1");
  if ((replicas && replicas.size > 1) || String(shards.ranks) !== String(data.ranks))
    throw refuse(
      'cannot have replicas, since each adds up its own microbatches first; shard over all of its data group',
    );
  const at = (source: number, shard: number): number | undefined => data.ranks[source * expertShards.size + shard];
  const isGrid =
    expert.ranks.every((rank, source) => rank === at(source, expertShards.rank)) &&
    expertShards.ranks.every((rank, shard) => rank === at(expert.rank, shard));
  if (isGrid) return;
  const found = `the expert shards [${expertShards.ranks}] and the expert group [${expert.ranks}]`;
  throw refuse(
    `needs expert shards that are consecutive in the data group [${data.ranks}], and an expert group that strides over it, but has ${found}`,
  );
}

/** Collective. */
export function checkSameProcessors(group: Group, parameters: readonly Parameter[]): void {
  const devices = [...new Set(parameters.flatMap(({ device, shard }) => [device, shard.device]))];
  const hasBf16 = parameters.some(({ device, dtype }) => device === 'cpu' && dtype === 'bf16');
  const bf16 = hasBf16 ? ` with ${native.cpuBf16Verdict().kernel} for bf16` : '';
  const byRank = exchangeJson(group, 'the processors', devices.map(processorOf).join(' and ') + bf16);
  const odd = byRank.findIndex((processor) => processor !== byRank[0]);
  if (odd < 0) return;
  const found = `rank ${group.ranks[0]} has ${byRank[0]} and rank ${group.ranks[odd]} has ${byRank[odd]}`;
  const variables = hasBf16 ? 'SHARDLINE_SIMD and SHARDLINE_BF16' : 'SHARDLINE_SIMD';
  const fix = devices.includes('cuda') ? 'use one model of GPU' : `set ${variables} to what all hosts have`;
  throw refuse(`needs one kind of processor, but ${found}; ${fix}`);
}
