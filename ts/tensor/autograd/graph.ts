import type { DType, Tensor, TensorSpec } from '../tensor.js';
import type { Gradients } from './gradients.js';
import type { Recipe } from './redo.js';
import type { Version } from './version.js';

/** Where a gradient goes: to a node's output or to a leaf. The spec is that of the gradient. */
export type Edge = Output | Leaf;

export interface Output extends TensorSpec {
  readonly node: Node;
  /** After `requireGradient()`, the leaf under which the gradient is reported as it passes. */
  reported?: Leaf;
}

export interface Leaf extends TensorSpec {
  readonly node?: undefined;
  /** Whether a backward pass forms its gradient from zero, and adds that to the sum as one term. */
  readonly takesWholeTerms?: boolean;
  /** Whether the sum starts from +0, so that terms of zero from idle ranks cannot change the sign of a zero. */
  readonly startsFromZero?: boolean;
  /** Whether it stands for a node's output, which no optimizer could update. */
  readonly isIntermediate?: boolean;
  /** Whether it has had a gradient from this rank's part of a loss of several ranks. */
  inSharedLoss?: boolean;
}

/** The tensors that a forward rule keeps for its backward rule, by name. */
export type SavedTensors = Readonly<Record<string, Tensor | undefined>>;

/** Where an input's gradient goes. */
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
  readonly saved: SavedTensors;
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
  /** Hands over the sums that its outputs' gradients start from, so that rules can add to them in place. */
  startsFrom?: (gradients: Gradients) => readonly (Tensor | undefined)[];
  /** Collectives run whenever they are reached, even with no gradient here, because peers wait in them. */
  runsWithoutGradient?: boolean;
  /** Whether its output is this rank's part of a loss that other ranks add to. */
  isSharedLoss?: boolean;
  /** Nodes that must run if this one does, though no gradient flows to them. */
  brings?: readonly Node[];
  /** Called before a backward pass that would reach this node changes anything. */
  validate?: (reach: Reach) => void;
  /** Called when any rule of a backward pass that reaches this node throws. */
  onFailure?: (error: unknown) => void;
  /** Called once the last reference to the node is gone. */
  onRelease?: () => void;
}

/** Gives a node its saved tensors again, when they were dropped to save memory. */
export interface Recomputation {
  /** The versions of the values that it will read. */
  readonly versions: ReadonlySet<Version>;
  replay(): void;
}

const NOTHING: SavedTensors = {};

let nodesMade = 0;

/** The sequence number that the next node will get. */
export const nextSequence = (): number => nodesMade;

/**
 * One step of the forward pass. Tensors and later nodes hold counted references to it, and the last one to go frees
 * what it saved. Saved tensors are detached, so there are no cycles.
 */
export class Node {
  readonly sequence = nodesMade++;
  readonly outputs: readonly Output[];
  /** The nodes that this one holds references to. */
  readonly earlier: readonly Node[];
  saved = NOTHING;
  #recipes: { name: string; recipe: Recipe }[] = [];
  recomputation: Recomputation | undefined;
  /** Whether a backward pass has been through here, and so has freed what was saved. */
  spent = false;
  #references = 0;

  constructor(readonly definition: NodeOptions) {
    const { inputs, brings } = definition;
    const outputs: Output[] = [];
    for (let i = 0; i < definition.outputs.length; i++) {
      const { shape, dtype, device } = definition.outputs[i] as TensorSpec;
      outputs.push({ node: this, shape, dtype, device });
    }
    const earlier = brings ? brings.map((node) => node.retain()) : [];
    for (let i = 0; i < inputs.length; i++) {
      const node = inputs[i]?.edge.node;
      if (node) earlier.push(node.retain());
    }
    this.outputs = outputs;
    this.earlier = earlier;
  }

  get name(): string {
    return this.definition.name;
  }

  save(tensors: SavedTensors): void {
    const saved: Record<string, Tensor | undefined> = {};
    for (const name in tensors) {
      const tensor = tensors[name];
      if (tensor?.recipe) this.#recipes.push({ name, recipe: tensor.recipe.retain() });
      saved[name] = tensor?.recipe ? undefined : tensor?.detach().keep();
    }
    this.saved = saved;
  }

  /** Throws if values that the backward rule needs have changed since the forward pass. */
  checkVersions(): void {
    const needed = [...Object.values(this.saved), ...this.#recipes.flatMap(({ recipe }) => recipe.inputs)];
    for (const tensor of needed) tensor?.version?.checkSince(this.sequence);
    for (const version of this.recomputation?.versions ?? []) version.checkSince(this.sequence);
  }

  /** What was saved, with the tensors that have to be computed again. */
  restore(): SavedTensors {
    if (this.#recipes.length === 0) return this.saved;
    const restored = { ...this.saved };
    for (const { name, recipe } of this.#recipes) restored[name] = recipe.result;
    return restored;
  }

  spend(): void {
    for (const name in this.saved) this.saved[name]?.dispose();
    while (this.#recipes.length > 0) this.#recipes.shift()?.recipe.release();
    this.saved = NOTHING;
    this.spent = true;
  }

  retain(): this {
    this.#references += 1;
    return this;
  }

  /** A loop, because a graph can be far deeper than the call stack. */
  release(): void {
    if (this.#references > 1) {
      this.#references -= 1;
      return;
    }
    const pending: Node[] = [this];
    for (let node = pending.pop(); node; node = pending.pop()) {
      node.#references -= 1;
      if (node.#references > 0) continue;
      node.spend();
      node.definition.onRelease?.();
      for (const earlier of node.earlier) pending.push(earlier);
    }
  }
}

interface SavedInReach {
  /** The storages of the tensors that the nodes saved. */
  readonly storages: ReadonlySet<number>;
  /** The sequence numbers of the nodes that will be recomputed. */
  readonly recomputed: readonly number[];
}

/** The part of the graph that some roots reach. */
export class Reach {
  readonly nodes = new Set<Node>();
  readonly #root: Edge | undefined;
  /** These are worked out when they are asked for, which most passes never do. */
  #edges: Set<Edge> | undefined;
  #saved: SavedInReach | undefined;

  constructor(root?: Edge) {
    this.#root = root;
    if (root?.node) this.addNode(root.node);
  }

  get edges(): ReadonlySet<Edge> {
    if (this.#edges) return this.#edges;
    const edges = new Set(this.#root ? [this.#root] : []);
    for (const { definition } of this.nodes) for (const input of definition.inputs) if (input) edges.add(input.edge);
    this.#edges = edges;
    return edges;
  }

  get saved(): SavedInReach {
    if (this.#saved) return this.#saved;
    const [storages, recomputed] = [new Set<number>(), [] as number[]];
    for (const { saved, recomputation, sequence } of this.nodes) {
      for (const name in saved) if (saved[name]) storages.add(saved[name].storage);
      if (recomputation) recomputed.push(sequence);
    }
    this.#saved = { storages, recomputed };
    return this.#saved;
  }

  addNode(root: Node): void {
    this.#edges = this.#saved = undefined;
    const pending = [root];
    for (let node = pending.pop(); node; node = pending.pop()) {
      if (this.nodes.has(node)) continue;
      this.nodes.add(node);
      for (let i = 0; i < node.earlier.length; i++) pending.push(node.earlier[i] as Node);
    }
  }
}

/** A node's input: where the tensor's gradient goes, and the shape that it has there. */
export function inputOf(tensor: Tensor | undefined): NodeOptions['inputs'][number] {
  if (!tensor?.edge) return undefined;
  tensor.isUsed = true;
  return { edge: tensor.edge, shape: tensor.shape };
}

/** A new edge for a tensor, whose gradient goes on along its present one. */
export function passThrough(tensor: Tensor): Output | undefined {
  const { shape, device } = tensor;
  const outputs = [{ shape, dtype: tensor.edge?.dtype ?? tensor.dtype, device }];
  return new Node({ name: 'view', inputs: [inputOf(tensor)], outputs, rule: ({ grads }) => grads }).outputs[0];
}

/** A node without gradients, which runs at its place in any backward pass that another node brings it into. */
export function marker(name: string, run: (call: NodeCall) => unknown, onRelease?: () => void): Node {
  const rule: NodeOptions['rule'] = (call) => {
    run(call);
    return [];
  };
  return new Node({ name, inputs: [], outputs: [], rule, runsWithoutGradient: true, onRelease });
}
