/*
 * Note: an offloaded parameter is a CPU's that computes on the GPU
 * Its shard and its gradient's sum are CPU tensors, so optimizers, records and exports treat it as on a CPU. Its unit
 * uploads the shard before the gather, even on one rank, and downloads the gradient after the reduction. Where only the
 * optimizer is offloaded, the uploaded copy stays until the values change.
 */
import { ShardlineError } from '../../native/index.js';
import type { AnyModule } from '../../nn/module.js';
import type { Parameter, Placement } from '../../nn/parameter.js';
import type { GradientSums } from '../../tensor/autograd/gradients.js';
import type { Leaf } from '../../tensor/autograd/graph.js';
import { scope, type Tensor } from '../../tensor/index.js';
import { Transfer } from '../../tensor/offload.js';
import type { Group } from '../job/group.js';

export const OFFLOADS = ['activations', 'optimizer', 'weights'] as const;

/** What can live in the host's memory while a model computes on a GPU. */
export type Offload = 'activations' | 'optimizer' | 'weights';

export function checkOffload(offload: readonly Offload[]): void {
  if (Array.isArray(offload) && offload.every((part) => OFFLOADS.includes(part))) return;
  const problem = `offload is ${JSON.stringify(offload)}, but must list some of ${OFFLOADS.join(', ')}`;
  throw new ShardlineError('argument', problem);
}

/** Weights take their optimizer with them. */
export const offloadOfParameters = (offload: readonly Offload[] = []): Placement['offload'] =>
  (['weights', 'optimizer'] as const).find((part) => offload.includes(part));

export function offloadActivations(units: readonly AnyModule[]): void {
  for (const unit of units) unit.recomputes = unit.offloadsInput = true;
}

/** Runs a collective on values of a parameter. Between hosts, a job with GPUs may have no way for CPU tensors. */
export function byGpuBetweenHosts(
  { isOffloaded }: { readonly isOffloaded?: boolean },
  group: Group,
  values: Tensor,
  collective: (values: Tensor) => Tensor,
): Tensor {
  if (!isOffloaded || group.hostCount === 1 || values.device !== 'cpu') return collective(values);
  return scope(() => new Transfer(collective(new Transfer(values).wait())).wait());
}

/** A pass's gradient of this rank's shard, on the device that computed it. */
export interface Term {
  readonly parameter: Parameter;
  readonly values: Tensor;
  readonly sums: GradientSums<Leaf>;
  /** Whether the sum so far is in it. */
  readonly isSum?: boolean;
}

/** Adds terms to their sums. Those for the host travel while the next unit's backward pass runs. */
export class TermDelivery {
  #travelling: (Term & { readonly transfer: Transfer })[] = [];

  send(terms: readonly Term[]): void {
    scope(() => {
      const leaving = terms.filter(({ parameter }) => parameter.isOffloaded);
      const started = leaving.map((term) => ({ ...term, transfer: new Transfer(term.values) }));
      this.finish();
      for (const { transfer } of started) transfer.keep();
      this.#travelling = started;
    });
    for (const { parameter, values, sums } of terms) if (!parameter.isOffloaded) sums.addTerm(parameter.leaf, values);
  }

  finish(): void {
    for (const { parameter, sums, isSum, transfer } of this.#travelling) {
      using values = transfer.wait();
      if (isSum) sums.delete(parameter.leaf);
      sums.addTerm(parameter.leaf, values);
    }
    this.#travelling = [];
  }

  dispose(): void {
    for (const { transfer } of this.#travelling.splice(0)) transfer.dispose();
  }
}
