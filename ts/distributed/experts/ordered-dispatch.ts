/*
 * Note: an expert's gradient goes through the microbatches in order
 * A rank's experts get rows from one microbatch of each rank in its expert group. They run once for each of these
 * sources, and each run's gradient is added to the window as a term of its own. Ranks that shard the same experts are
 * consecutive, so for one source they hold consecutive microbatches, and one ordered reduction adds those up.
 */
import { ShardlineError } from '../../native/index.js';
import type { Experts } from '../../nn/layers/experts.js';
import type { Parameter } from '../../nn/parameter.js';
import { isRecording } from '../../tensor/autograd/grad-mode.js';
import { marker, Node, type NodeOptions } from '../../tensor/autograd/graph.js';
import { activeRegion } from '../../tensor/autograd/recompute.js';
import { scope, type Tensor } from '../../tensor/index.js';
import { concat, split } from '../../tensor/ops/general.js';
import { ExpertCounts } from '../../tensor/ops/support/expert-counts.js';
import type { Group } from '../job/group.js';
import { addInOrder } from '../loss/counts.js';
import type { ScopedGroup } from '../loss/scoped-group.js';
import type { MeshGroups } from '../mesh.js';
import { checkPresence, GradientReductions, reachedOutputs, reductionEdges } from '../sharding/gradient-reductions.js';
import { AllToAllDispatcher, type ArrivedRows, type Compute } from './expert-dispatch.js';

/** Makes the node that takes one source's gradients. */
type TermMaker = (name: string) => Node;

/** With the node that ends them. */
function reductionsIn(group: Group): [GradientReductions, Node] {
  const reductions = new GradientReductions(group);
  const finish = marker(
    "the end of the experts' reductions",
    () => reductions.finish(),
    () => reductions.dispose(),
  );
  return [reductions, finish];
}

function localTerms(trained: readonly Parameter[], alone: Group): TermMaker {
  const [reductions, finish] = reductionsIn(alone);
  const rule: NodeOptions['rule'] = (call) => {
    reductions.start(trained, [], call);
    return [];
  };
  return (name) => new Node({ name, ...reductionEdges(trained), brings: [finish], rule });
}

function reducedTerms(trained: readonly Parameter[], shards: ScopedGroup): TermMaker {
  const [reductions, finish] = reductionsIn(shards.group);
  return (name) => {
    let present: readonly boolean[] = [];
    const node: Node = shards.record(
      {
        name,
        ...reductionEdges(trained),
        brings: [finish],
        validate: (reach) => checkPresence(node, trained, present, reach),
        rule: (call) => {
          reductions.start(trained, present, call);
          return [];
        },
      },
      {
        flags: (reach) => reachedOutputs(node, reach),
        settle: (flags) => {
          present = flags;
          return [];
        },
      },
    );
    return node;
  };
}

/** Runs `body` with the parameters' gradients going to the outputs of `node`. */
function withGradientsTo(node: Node, trained: readonly Parameter[], body: () => Tensor): Tensor {
  const before = trained.map(({ gathered }) => gathered);
  return scope(() => {
    try {
      for (const [i, parameter] of trained.entries())
        parameter.gathered = parameter.value.detach().track(node.outputs[i]);
      return body();
    } finally {
      for (const [i, parameter] of trained.entries()) parameter.gathered = before[i];
    }
  });
}

/** The dispatcher of a reproducible mesh. */
export class OrderedDispatcher extends AllToAllDispatcher {
  readonly #layer: Experts;
  readonly #shards: Group;
  readonly #scopeOf: (group: Group) => ScopedGroup;
  #lastRecorded: ScopedGroup | undefined;

  constructor(layer: Experts, { expert, expertShards }: MeshGroups, scopeOf: (group: Group) => ScopedGroup) {
    super(expert, layer.path, () => scopeOf(expert));
    this.#layer = layer;
    this.#shards = expertShards;
    this.#scopeOf = scopeOf;
  }

  protected override run({ rows, keys, bySource }: ArrivedRows, compute: Compute): Tensor {
    const sizes = bySource.map(addInOrder);
    const [parts, keyParts] = [split(rows, sizes), keys && split(keys.rows, sizes)];
    const trained = this.#layer.parameters().filter(({ trainable }) => trainable);
    // A recomputed block keeps the nodes of its first run.
    const records = isRecording() && trained.length > 0 && !activeRegion()?.replaying;
    const makeTerm = records ? this.#terms(trained) : undefined;
    const results: Tensor[] = [];
    // Last to first, since the backward pass goes the other way.
    for (const [source, counts] of [...bySource.entries()].reverse()) {
      const own = {
        rows: parts[source] as Tensor,
        counts: new ExpertCounts(counts),
        keys: keys && { ...keys, rows: keyParts?.[source] as Tensor },
      };
      const term = makeTerm?.(`the gradients of ${this.name} for source ${source}`);
      results.unshift(term ? withGradientsTo(term, trained, () => compute(own)) : compute(own));
    }
    return concat(results);
  }

  #terms(trained: readonly Parameter[]): TermMaker {
    const scoped = this.currentScope();
    if (scoped === this.#lastRecorded) {
      const problem = `the experts ${this.name} ran twice for one loss, which a reproducible mesh cannot add up in order`;
      throw new ShardlineError('unsupported', `${problem}; use an expert-parallel degree of 1`);
    }
    this.#lastRecorded = scoped;
    return this.#shards.size === 1
      ? localTerms(trained, this.#shards)
      : reducedTerms(trained, this.#scopeOf(this.#shards));
  }
}
