import { checkOptions, native, ShardlineError } from '../../native/index.js';
import { scope } from '../ownership.js';
import { formatShape, sizeOf, Tensor } from '../tensor.js';
import { noGrad } from './grad-mode.js';
import { GradientSums, Gradients } from './gradients.js';
import { type Edge, type GradientTarget, type Leaf, type Node, type Output, Reach } from './graph.js';
import { anyEndedAfter } from './version.js';

/** Options of `backward`. */
export interface BackwardOptions {
  /** Adds to these gradients, in place of starting from none. */
  into?: Gradients;
  /** Differentiates `scale × loss`. */
  scale?: number;
}

function validate(node: Node, reach: Reach): void {
  if (node.spent) {
    const fix = 'run the forward pass again, add the losses and call it once, or detach() what outlives a pass';
    throw new ShardlineError('state', `backward has been through this ${node.name} already; ${fix}`);
  }
  if (anyEndedAfter(node.sequence)) node.checkVersions();
  node.definition.validate?.(reach);
}

/** Of the leaves that take whole terms, those whose term has several parts, each with the node that gives the last. */
function termsInParts(nodesInOrder: readonly Node[]): Map<Edge, Node> {
  const seen = new Set<Leaf>();
  const lastNodes = new Map<Edge, Node>();
  for (const node of nodesInOrder) {
    const { inputs } = node.definition;
    for (let i = 0; i < inputs.length; i++) {
      const edge = inputs[i]?.edge;
      if (!edge || edge.node || !edge.takesWholeTerms) continue;
      if (seen.has(edge)) lastNodes.set(edge, node);
      else seen.add(edge);
    }
  }
  return lastNodes;
}

class BackwardPass {
  /** The gradients of nodes' outputs, and the terms that are not whole yet. */
  readonly #pending = new GradientSums<Edge>((edge) => edge.dtype);
  #inParts = new Map<Edge, Node>();
  #isSharedLoss = false;

  constructor(readonly gradients: Gradients) {}

  run(loss: Tensor, root: Edge, scale: number): void {
    const reach = new Reach(root);
    const nodes = [...reach.nodes].sort((a, b) => b.sequence - a.sequence);
    this.#inParts = termsInParts(nodes);
    const endingNodes = new Set(this.#inParts.values());
    try {
      for (const node of nodes) validate(node, reach);
      for (const node of nodes) if (node.definition.startsFrom) scope(() => this.#takeStarts(node));
      scope(() => this.#add(root, new Tensor(native.full([], scale, root.dtype, loss.device))));
      for (const node of nodes) {
        scope(() => this.#visit(node));
        node.spend();
        if (endingNodes.has(node)) this.#addTermsEndingAt(node);
      }
    } catch (error) {
      for (const node of nodes) node.definition.onFailure?.(error);
      throw error;
    } finally {
      this.#pending.clear();
    }
  }

  /** Undefined for a leaf whose gradient comes as one whole term, which no rule may add to its sum bit by bit. */
  #sumsOf(edge: Edge): GradientSums<Edge> | undefined {
    if (edge.node) return this.#pending;
    if (this.#isSharedLoss) edge.inSharedLoss = true;
    if (!edge.takesWholeTerms) return this.gradients.sums as GradientSums<Edge>;
    return this.#inParts.has(edge) ? this.#pending : undefined;
  }

  #add(edge: Edge, gradient: Tensor): void {
    const sums = this.#sumsOf(edge);
    if (sums) sums.add(edge, gradient);
    else {
      const term = gradient.dtype === edge.dtype ? gradient : new Tensor(native.cast(gradient.handle, edge.dtype));
      this.gradients.sums.addTerm(edge as Leaf, term);
    }
  }

  #takeStarts({ definition, outputs }: Node): void {
    for (const [i, sum] of definition.startsFrom?.(this.gradients).entries() ?? [])
      if (sum) this.#pending.add(outputs[i] as Output, sum);
  }

  #addTermsEndingAt(node: Node): void {
    for (const input of node.definition.inputs) {
      const term = input && this.#inParts.get(input.edge) === node && this.#pending.peek(input.edge);
      if (!term) continue;
      this.gradients.sums.addTerm(input.edge as Leaf, term);
      this.#pending.delete(input.edge);
    }
  }

  #visit(node: Node): void {
    const grads: (Tensor | undefined)[] = [];
    let runs = node.definition.runsWithoutGradient;
    for (let i = 0; i < node.outputs.length; i++) {
      const output = node.outputs[i] as Output;
      const grad = this.#pending.take(output);
      if (grad && output.reported) this.gradients.sums.add(output.reported, grad);
      grads.push(grad);
      runs ||= grad !== undefined;
    }
    if (!runs) return;
    if (node.definition.isSharedLoss) this.#isSharedLoss = true;
    node.recomputation?.replay();

    const targets: (GradientTarget | undefined)[] = [];
    const target = (input: number): GradientTarget | undefined => {
      targets[input] ??= this.#offer(node, input);
      return targets[input];
    };
    const rules = node.definition.rule({ grads, saved: node.restore(), target, gradients: this.gradients });
    const fresh: (Tensor | undefined)[] = [];
    for (let i = 0; i < rules.length; i++) {
      const rule = rules[i];
      const wanted = typeof rule === 'function' ? target(i) : undefined;
      const result = typeof rule === 'function' ? wanted && rule(wanted) : rule;
      fresh.push(result?.storage === targets[i]?.existing?.storage ? undefined : result);
    }
    // An offered view that stayed alive would make its sum look shared, and so be copied.
    for (let i = 0; i < targets.length; i++) targets[i]?.existing?.dispose();
    for (let i = 0; i < fresh.length; i++) if (fresh[i]) this.#deliver(node, i, fresh[i] as Tensor);
  }

  #offer(node: Node, index: number): GradientTarget | undefined {
    const input = node.definition.inputs[index];
    if (!input) return undefined;
    const { dtype } = input.edge;
    const sum = this.#sumsOf(input.edge)?.exclusive(input.edge);
    return { dtype, existing: sum?.dtype === dtype ? sum.view(0, input.shape) : undefined };
  }

  #deliver(node: Node, index: number, gradient: Tensor): void {
    const input = node.definition.inputs[index];
    if (!input) return;
    if (gradient.size !== sizeOf(input.shape)) {
      const problem = `returned the gradient ${gradient} for input ${index}, of shape ${formatShape(input.shape)}`;
      throw new ShardlineError('shape', `the backward rule of ${node.name} ${problem}`);
    }
    this.#add(input.edge, gradient);
  }
}

/** Computes the gradients of a loss with one element, and frees what the forward pass saved as it goes. */
export function backward(loss: Tensor, options: BackwardOptions = {}): Gradients {
  checkOptions('backward', options, ['into', 'scale']);
  const { into, scale = 1 } = options;
  using held = loss.reshape(loss.shape);
  const root = held.edge;
  if (loss.size !== 1) throw new ShardlineError('shape', `backward: the loss is ${loss}; sum it to one element first`);
  if (!root) {
    const fix = 'compute it outside noGrad, from a trainable parameter or a tensor after requireGradient()';
    throw new ShardlineError('state', `backward: the loss needs no gradient; ${fix}`);
  }
  if (into && (into.disposed || into.scale !== 1)) {
    throw new ShardlineError('state', 'backward: cannot add to gradients that are freed or already scaled');
  }
  return scope(() => {
    const gradients = into ?? new Gradients();
    noGrad(() => new BackwardPass(gradients).run(loss, root, scale));
    return gradients;
  });
}
