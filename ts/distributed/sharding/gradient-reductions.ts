import type { Parameter } from '../../nn/parameter.js';
import type { Edge, Node, NodeCall, NodeOptions, Reach } from '../../tensor/autograd/graph.js';
import { type Gradients, scope, type Tensor } from '../../tensor/index.js';
import { Transfer } from '../../tensor/offload.js';
import { zeros } from '../../tensor/ops/general.js';
import { sizeOf } from '../../tensor/tensor.js';
import { abandonOnError } from '../job/failure.js';
import type { Group, Work } from '../job/group.js';
import { notAgreed } from '../loss/scoped-group.js';
import { bundleOf, groupedBy } from './bundles.js';
import { type Term, TermDelivery } from './offload.js';

/** The inputs and outputs of a node that turns these parameters' whole gradients into shards. */
export function reductionEdges(trained: readonly Parameter[]): Pick<NodeOptions, 'inputs' | 'outputs'> {
  return {
    inputs: trained.map(({ leaf }) => ({ edge: leaf, shape: leaf.shape })),
    outputs: trained.map(({ wholeLeaf }) => wholeLeaf),
  };
}

/** Which of such a node's parameters get a gradient on this rank. */
export const reachedOutputs = ({ outputs }: Node, { edges }: Reach): boolean[] =>
  outputs.map((output) => edges.has(output));

export function checkPresence(
  node: Node,
  trained: readonly Parameter[],
  present: readonly boolean[],
  { edges }: Reach,
): void {
  const unexpected = trained.find((_, i) => !present[i] && edges.has(node.outputs[i] as Edge));
  if (unexpected) throw notAgreed(String(unexpected));
}

/** Adds the ranks' gradients straight into this rank's gradient shards. One reduction at a time overlaps compute. */
export class GradientReductions {
  #running: Work<void> | undefined;
  /** What that writes for offloaded parameters. */
  readonly #reduced: Term[] = [];
  readonly #delivery = new TermDelivery();

  constructor(readonly group: Group) {}

  /** `reached` are the gradients that any rank has from this pass. Those of earlier passes are in `grads` on all ranks. */
  start(trained: readonly Parameter[], reached: readonly boolean[], call: Pick<NodeCall, 'grads' | 'gradients'>): void {
    const [{ grads }, { sums, unreduced, defersReductions }] = [call, call.gradients];
    if (this.group.size === 1) {
      this.#delivery.send(trained.flatMap((parameter, i) => (grads[i] ? { parameter, values: grads[i], sums } : [])));
      return;
    }
    const present = trained.map((_, i) => reached[i] || grads[i] !== undefined);
    if (defersReductions) {
      for (const [i, { wholeLeaf }] of trained.entries()) {
        if (grads[i]) unreduced.add(wholeLeaf, grads[i]);
        // With zeros on idle ranks, each rank knows by its own sums what the group has left to reduce.
        else if (present[i] && !unreduced.peek(wholeLeaf)) unreduced.zeroed(wholeLeaf);
      }
      return;
    }
    this.#endReduction();
    const parts = trained.flatMap((parameter, i) => {
      if (!present[i]) return [];
      const { leaf, localShape, placement, isOffloaded } = parameter;
      const shard = isOffloaded ? this.#termOnGpu(parameter, sums) : (sums.writable(leaf) ?? sums.zeroed(leaf));
      return { full: grads[i], length: sizeOf(localShape), shard, accumulate: true, ordered: placement.reproducible };
    });
    // Named one by one, so that ranks that froze different parameters of one size cannot mix their gradients.
    const names = trained.filter((_, i) => present[i]).map(({ path }) => path);
    this.#running = this.group.startReduce(`the gradients of ${names.join(', ')}`, parts).keep();
  }

  finish(): void {
    this.#endReduction();
    this.#delivery.finish();
  }

  dispose(): void {
    this.#running?.dispose();
    this.#delivery.dispose();
    for (const { values } of this.#reduced.splice(0)) values.dispose();
  }

  #endReduction(): void {
    using running = this.#running;
    this.#running = undefined;
    running?.wait();
    if (this.#reduced.length === 0) return;
    this.#delivery.send(this.#reduced);
    for (const { values } of this.#reduced.splice(0)) values.dispose();
  }

  /** A reproducible sum takes the ranks' gradients one by one, so it comes to the GPU for them. */
  #termOnGpu(parameter: Parameter, sums: Term['sums']): Tensor {
    const { leaf, device, placement } = parameter;
    if (placement.reproducible) this.#delivery.finish();
    const sum = placement.reproducible ? sums.peek(leaf) : undefined;
    const values = sum ? new Transfer(sum).wait() : zeros(leaf.shape, { dtype: sums.dtypeOf(leaf), device });
    this.#reduced.push({ parameter, values: values.keep(), sums, isSum: sum !== undefined });
    return values;
  }
}

/** Reduces the whole gradients that a window still has, as of the units that its last pass did not reach. */
export function reduceRest(parameters: readonly Parameter[], gradients: Gradients): void {
  const { unreduced } = gradients;
  gradients.defersReductions = false;
  for (const [bundle, members] of groupedBy(parameters, bundleOf)) {
    const left = members.filter(({ placed }) => placed).filter(({ wholeLeaf }) => unreduced.peek(wholeLeaf));
    if (!bundle || left.length === 0) continue;
    const reductions = new GradientReductions(bundle.shards);
    abandonOnError(bundle.shards, () => {
      scope(() => reductions.start(left, [], { grads: left.map((one) => unreduced.take(one.wholeLeaf)), gradients }));
      reductions.finish();
    });
  }
}
