import type { Gradients } from './gradients.js';
import type { DType, Tensor, TensorSpec } from './tensor.js';

/** Where a gradient goes: to a node's output or to a leaf. The spec is that of the gradient. */
export type Edge = Output | Leaf;

export interface Output extends TensorSpec {
  readonly node: Node;
}

export interface Leaf extends TensorSpec {
  readonly node?: undefined;
}

export type Saved = Readonly<Record<string, Tensor | undefined>>;

export interface GradientTarget {
  /** The gradient so far, if the rule may add to it in place. A rule that does so returns this very tensor. */
  readonly existing: Tensor | undefined;
  /** The type that the gradient is kept in: f32 for a bf16 parameter, say. Any other is converted. */
  readonly dtype: DType;
}

/** A function is called only if its input needs a gradient. */
export type InputGradient = Tensor | undefined | ((target: GradientTarget) => Tensor | undefined);

/** What a node's backward rule is given. */
export interface NodeCall {
  /** One per output; undefined where no gradient arrived. */
  readonly grads: readonly (Tensor | undefined)[];
  readonly saved: Saved;
  /** Undefined for an input that needs no gradient. */
  target(input: number): GradientTarget | undefined;
  /** Where this backward pass puts the gradients of leaves. */
  readonly gradients: Gradients;
}

export interface NodeOptions {
  name: string;
  inputs: readonly ({ edge: Edge; shape: readonly number[] } | undefined)[];
  outputs: readonly TensorSpec[];
  rule: (call: NodeCall) => readonly InputGradient[];
  /** Collectives run whenever they are reached, even with no gradient here, because peers wait in them. */
  runsWithoutGradient?: boolean;
  /** Called once the last reference to the node is gone. */
  onRelease?: () => void;
}

/** Gives a node its saved tensors again, when they were dropped to save memory. */
export interface Recomputation {
  replay(): void;
}

let nodesMade = 0;

/** The sequence number that the next node will get. */
export const nextSequence = (): number => nodesMade;

/**
 * One step of the forward pass. Tensors and later nodes hold counted references to it, and the last one to go frees
 * what it saved. Saved tensors are detached, so there are no cycles.
 */
export class Node {
  readonly sequence = nodesMade++;
  readonly name: string;
  readonly inputs: NodeOptions['inputs'];
  readonly outputs: readonly Output[];
  readonly rule: NodeOptions['rule'];
  readonly runsWithoutGradient: boolean;
  saved: Saved = {};
  recomputation: Recomputation | undefined;
  /** Whether a backward pass has been through here, and so has freed what was saved. */
  spent = false;
  #references = 0;
  readonly #onRelease: (() => void) | undefined;

  constructor({ name, inputs, outputs, rule, runsWithoutGradient = false, onRelease }: NodeOptions) {
    this.name = name;
    this.inputs = inputs;
    this.outputs = outputs.map(({ shape, dtype, device }) => ({ node: this, shape, dtype, device }));
    this.rule = rule;
    this.runsWithoutGradient = runsWithoutGradient;
    this.#onRelease = onRelease;
    for (const input of inputs) input?.edge.node?.retain();
  }

  save(tensors: Saved): void {
    this.saved = Object.fromEntries(Object.entries(tensors).map(([name, tensor]) => [name, tensor?.detach().keep()]));
  }

  spend(): void {
    for (const tensor of Object.values(this.saved)) tensor?.dispose();
    this.saved = {};
    this.spent = true;
  }

  retain(): this {
    this.#references += 1;
    return this;
  }

  /** A loop, because a graph can be far deeper than the call stack. */
  release(): void {
    const pending: Node[] = [this];
    for (let node = pending.pop(); node; node = pending.pop()) {
      node.#references -= 1;
      if (node.#references > 0) continue;
      node.spend();
      node.#onRelease?.();
      for (const input of node.inputs) if (input?.edge.node) pending.push(input.edge.node);
    }
  }
}

/** The part of the graph that some roots reach. More roots can be added at the cost of what is new. */
export class Reach {
  readonly nodes = new Set<Node>();
  readonly edges = new Set<Edge>();

  addEdge(edge: Edge): void {
    this.edges.add(edge);
    if (edge.node) this.addNode(edge.node);
  }

  addNode(root: Node): void {
    const pending = [root];
    for (let node = pending.pop(); node; node = pending.pop()) {
      if (this.nodes.has(node)) continue;
      this.nodes.add(node);
      for (const input of node.inputs) {
        if (!input) continue;
        this.edges.add(input.edge);
        if (input.edge.node) pending.push(input.edge.node);
      }
    }
  }
}

/** A node's input: where the tensor's gradient goes, and the shape that it has there. */
export function inputOf(tensor: Tensor | undefined): NodeOptions['inputs'][number] {
  return tensor?.edge && { edge: tensor.edge, shape: tensor.shape };
}
