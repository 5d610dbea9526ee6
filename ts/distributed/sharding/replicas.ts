/*
 * Note: replicas add their gradients late
 * Replicas usually lie on different hosts, so a window lets each keep the gradients of its own microbatches, and they
 * are added up once, when it is finished; a record keeps them apart. Outside a window, each backward pass ends by adding
 * them. A sum that must become one term among the replicas' again stays with the first replica.
 */
import type { Parameter } from '../../nn/parameter.js';
import { marker, type Node } from '../../tensor/autograd/graph.js';
import { type Gradients, scope, type Tensor } from '../../tensor/index.js';
import { concat, split } from '../../tensor/ops/general.js';
import { abandonOnError } from '../job/failure.js';
import type { Group } from '../job/group.js';
import { bundleOf, groupedBy } from './bundles.js';
import { byGpuBetweenHosts } from './offload.js';

const replicaGroups = new WeakMap<Parameter, Group>();

export function setReplicas(parameter: Parameter, replicas: Group | undefined): void {
  if (replicas && replicas.size > 1) replicaGroups.set(parameter, replicas);
  else replicaGroups.delete(parameter);
}

/** Which of how many replicas of a parameter this rank belongs to. */
export function replicaOf(parameter: Parameter): { index: number; count: number } {
  const group = replicaGroups.get(parameter);
  return { index: group?.rank ?? 0, count: group?.size ?? 1 };
}

export const isFirstReplica = (parameter: Parameter): boolean => replicaOf(parameter).index === 0;

function sumTogether(parameters: readonly Parameter[], gradients: Gradients, replicas: Group): void {
  const terms = parameters.map((one) => gradients.unscaled(one) ?? gradients.sums.zeroed(one.leaf));
  const [sizes, label] = [terms.map(({ size }) => size), parameters.map(({ path }) => path).join(', ')];
  const isAlone = terms.length === 1;
  const sum = scope(() =>
    byGpuBetweenHosts(parameters[0] as Parameter, replicas, isAlone ? (terms[0] as Tensor) : concat(terms), (all) =>
      replicas.allReduce(all, 'sum', label),
    ),
  );
  for (const { leaf } of parameters) gradients.sums.delete(leaf);
  const sums = isAlone ? [sum] : split(sum, sizes);
  for (const [i, { leaf }] of parameters.entries()) gradients.sums.add(leaf, sums[i] as Tensor);
}

/** Gives every replica the sum of all replicas' gradients. One that none has stays absent. */
export function sumOverReplicas(parameters: readonly Parameter[], gradients: Gradients): void {
  for (const group of new Set(parameters.flatMap((parameter) => replicaGroups.get(parameter) ?? []))) {
    const shared = parameters.filter((parameter) => parameter.trainable && replicaGroups.get(parameter) === group);
    abandonOnError(group, () => {
      const flags = group.exchange(
        'which gradients replicas have',
        Uint8Array.from(shared, (one) => Number(gradients.has(one))),
      );
      const present = shared.filter((_, index) => flags.some((theirs) => theirs[index]));
      // A call into NCCL costs more than copying a unit's shards together does.
      const travelsWith = (one: Parameter): object =>
        (one.shard.device === 'cuda' && one.leaf.dtype === 'f32' && bundleOf(one)) || one;
      for (const some of groupedBy(present, travelsWith).values()) scope(() => sumTogether(some, gradients, group));
    });
  }
}

export function leaveToFirstReplica(parameters: readonly Parameter[], gradients: Gradients): void {
  for (const parameter of parameters) if (!isFirstReplica(parameter)) gradients.set(parameter, undefined);
}

/** A node that applies `change` to the gradients of a backward pass, unless they are a window's. */
export function outsideWindows(change: (gradients: Gradients) => void): Node {
  return marker('the sum over replicas', ({ gradients }) => gradients.isWindow || change(gradients));
}
