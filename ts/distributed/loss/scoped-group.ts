import { native, ShardlineError } from '../../native/index.js';
import { isRecording, noGrad } from '../../tensor/autograd/grad-mode.js';
import { inputOf, Node, type NodeOptions, type Reach } from '../../tensor/autograd/graph.js';
import { onlyOnce } from '../../tensor/autograd/recompute.js';
import { scope, Tensor } from '../../tensor/index.js';
import * as ops from '../../tensor/ops/general.js';
import { isFloat } from '../../tensor/tensor.js';
import { abandon, abandonOnError } from '../job/failure.js';
import type { Group } from '../job/group.js';

/** @internal One differentiable collective of a scope, as completion sees it. */
export interface ScopeEntry {
  /** Runs in the backward pass on every rank of the group, or on none. */
  readonly node: Node;
  /** Further facts about this rank's graph that the group must share. */
  flags?(reach: Reach): boolean[];
  /** Takes the flags that are set on any rank, and returns more nodes that the backward pass must run. */
  settle?(flags: readonly boolean[]): Node[];
}

type Exchange = (x: Tensor, label: string) => Tensor;

interface Pair {
  readonly forward: Exchange;
  readonly backward: Exchange;
  /** The backward half moves no data, so an anchor's symbolic zero can stay symbolic. */
  readonly localBackward?: boolean;
  /** The result does not depend on this rank's input. */
  readonly ignoresInput?: boolean;
}

/**
 * A group whose collectives are differentiable. It records them in order for one loss, so that completing the loss
 * context can make all ranks run the same ones backward. Gradients are summed, never averaged.
 */
export class ScopedGroup {
  /** @internal */
  readonly entries: ScopeEntry[] = [];
  #closed = false;
  /** Set by completion: the node that a backward pass must start from, and the entries that will run. */
  #agreement: { completion: Node; nodes: ReadonlySet<Node> } | undefined;

  /** @internal */
  constructor(
    /** For collectives that need no gradient. */
    readonly group: Group,
    /** This scope's index in its context. */
    readonly slot: number,
  ) {}

  /** This rank's index in the group. */
  get rank(): number {
    return this.group.rank;
  }

  /** The number of members. */
  get size(): number {
    return this.group.size;
  }

  /** Concatenates the ranks' tensors along the first dimension. */
  allGather(x: Tensor): Tensor {
    return this.#pair('allGather', x, { forward: this.#allGather, backward: this.#reduceScatter });
  }

  /** Sums the ranks' tensors, and gives each rank its part of the first dimension. */
  reduceScatter(x: Tensor): Tensor {
    return this.#pair('reduceScatter', x, { forward: this.#reduceScatter, backward: this.#allGather });
  }

  /** Sums the ranks' tensors, and gives each rank the sum. */
  allReduce(x: Tensor): Tensor {
    return this.#pair('allReduce', x, { forward: this.#allReduce, backward: this.#allReduce });
  }

  /** Gives every rank the root's tensor. The others pass one of the same shape, which gets no gradient. */
  broadcast(x: Tensor, root: number): Tensor {
    return this.#pair('broadcast', x, {
      forward: (values, label) => this.group.broadcast(values, root, label),
      backward: (grad, label) => this.group.reduce(grad, root, label),
      ignoresInput: this.rank !== root,
    });
  }

  /** Sends `sendCounts[r]` rows to rank r, and receives `receiveCounts[r]` from it, in rank order. */
  allToAll(x: Tensor, sendCounts: readonly number[], receiveCounts: readonly number[]): Tensor {
    const [sent, received] = [[...sendCounts], [...receiveCounts]];
    return this.#pair('allToAll', x, {
      forward: (rows, label) => this.group.allToAll(rows, sent, received, label),
      backward: (grad, label) => this.group.allToAll(grad, received, sent, label),
    });
  }

  /** Tensor parallelism: hands a replicated tensor to each rank's own part of a computation. */
  fromReplicated(x: Tensor): Tensor {
    return this.#pair('fromReplicated', x, { forward: identity, backward: this.#allReduce });
  }

  /** Tensor parallelism: sums the ranks' partial results into a replicated tensor. */
  sumToReplicated(x: Tensor): Tensor {
    return this.#pair('sumToReplicated', x, { forward: this.#allReduce, backward: identity, localBackward: true });
  }

  /** Tensor parallelism: takes this rank's part of a replicated tensor's last dimension. */
  splitReplicated(x: Tensor): Tensor {
    return this.#pair('splitReplicated', x, { forward: this.#ownColumns, backward: this.#gatherColumns });
  }

  /** Tensor parallelism: joins the ranks' parts of the last dimension into a replicated tensor. */
  gatherToReplicated(x: Tensor): Tensor {
    return this.#pair('gatherToReplicated', x, {
      forward: this.#gatherColumns,
      backward: this.#ownColumns,
      localBackward: true,
    });
  }

  /** @internal Makes an entry's node, which the scope holds until it is released. */
  record(definition: NodeOptions, agreement: Omit<ScopeEntry, 'node'> = {}): Node {
    const validate = (reach: Reach): void => {
      this.#requireAgreed(node, reach);
      definition.validate?.(reach);
    };
    const onFailure = (error: unknown): void => abandon(this.group, error);
    const node: Node = new Node({ ...definition, runsWithoutGradient: true, validate, onFailure }).retain();
    this.entries.push({ node, ...agreement });
    return node;
  }

  /** @internal */
  requireOpen(): void {
    if (this.#closed) throw usedUp();
  }

  /** @internal Entries that the completion node does not hold are freed here. */
  close(agreement?: { completion: Node; nodes: ReadonlySet<Node> }): void {
    this.#agreement ??= agreement;
    this.#closed = true;
    for (const { node } of this.entries.splice(0)) node.release();
  }

  #requireAgreed(node: Node, reach: Reach): void {
    if (this.#agreement?.nodes.has(node) && reach.nodes.has(this.#agreement.completion)) return;
    throw notAgreed(node.name);
  }

  #pair(name: string, x: Tensor, pair: Pair): Tensor {
    return onlyOnce(() => abandonOnError(this.group, () => scope(() => this.#exchange(name, x, pair))));
  }

  #exchange(name: string, x: Tensor, { forward, backward, localBackward, ignoresInput }: Pair): Tensor {
    this.requireOpen();
    if (!(x instanceof Tensor)) throw new ShardlineError('argument', `${name} takes a tensor, but was given ${x}`);
    const label = `${name} in slot ${this.slot}`;
    const needsGradient = isRecording() && x.needsGradient;
    const votes = this.group.exchange(label, Uint8Array.of(Number(needsGradient)));
    const output = noGrad(() => forward(x, label)).detach();
    if (!isFloat(x.dtype) || !votes.some(([vote]) => vote === 1)) return output;

    const { shape, dtype, device } = output;
    const backwardLabel = `the gradient of ${label}, entry ${this.entries.length}`;
    const node = this.record({
      name: label,
      inputs: [needsGradient && !ignoresInput ? inputOf(x) : undefined],
      outputs: [output],
      // An anchor's symbolic zero becomes real only here, where peers need it.
      rule: ({ grads: [grad] }) =>
        grad || !localBackward
          ? [backward(grad ?? new Tensor(native.full([...shape], 0, dtype, device)), backwardLabel)]
          : [],
    });
    return output.track(node.outputs[0]);
  }

  readonly #allGather: Exchange = (x, label) => this.group.allGather(x, label);
  readonly #reduceScatter: Exchange = (x, label) => this.group.reduceScatter(x, label);
  readonly #allReduce: Exchange = (x, label) => this.group.allReduce(x, 'sum', label);

  readonly #ownColumns: Exchange = (x) => {
    const width = x.dim(-1) / this.size;
    if (!Number.isInteger(width)) {
      throw new ShardlineError('shape', `cannot split the last dimension of ${x} evenly over ${this.size} ranks`);
    }
    return ops.slice(x, -1, this.rank * width, (this.rank + 1) * width);
  };

  readonly #gatherColumns: Exchange = (x, label) => {
    const stacked = this.group.allGather(x.reshape([1, ...x.shape]), label);
    const parts = this.group.ranks.map((_, rank) => stacked.view(rank * x.size, x.shape));
    return ops.concat(parts, -1);
  };
}

const identity: Exchange = (x) => x;

/** @internal */
export function notAgreed(what: string): ShardlineError {
  const fix = "pass the whole loss to the context's complete(), and call backward on what that returns";
  return new ShardlineError('state', `backward reaches ${what}, which the ranks have not agreed to run; ${fix}`);
}

/** @internal */
export const usedUp = (): ShardlineError =>
  new ShardlineError('state', 'this loss context is used up; make a new one for each loss');
