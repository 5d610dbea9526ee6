import { checkOptions, ShardlineError } from '../../native/index.js';
import { redoable } from '../../tensor/autograd/redo.js';
import type { Tensor } from '../../tensor/index.js';
import { dispatchRowsLazily } from '../../tensor/ops/experts/dispatch.js';
import {
  type Routing as Choice,
  combineRows,
  type RouteOptions,
  route,
  sortByExpert,
} from '../../tensor/ops/experts.js';
import * as ops from '../../tensor/ops/general.js';
import { type ActivationKind, gatedActivation } from '../../tensor/ops/layers.js';
import type { ExpertCounts } from '../../tensor/ops/support/expert-counts.js';
import { BufferParameter } from '../buffer.js';
import { constant } from '../initializers.js';
import { INTERCEPTOR, Module } from '../module.js';
import type { Parameter } from '../parameter.js';
import type { RowKeys } from './dropout.js';
import { FeedForward } from './feed-forward.js';
import { GroupedLinear, Linear, type LinearOptions, type LinearStyle } from './linear.js';

/** Rows that are sorted by expert, with the number for each. */
export interface ExpertRows {
  /** [rows, size] */
  readonly rows: Tensor;
  /** How many of them each expert gets. */
  readonly counts: ExpertCounts;
  /** For an adapter's dropout. */
  readonly keys?: RowKeys;
}

/** Brings rows to the experts that compute them, and returns the results in the rows' order. */
export interface Dispatcher {
  /** Only if `dispatch` has to read the counts. It then waits for no work that is queued after this call. */
  announce?(rows: ExpertRows): void;
  dispatch(rows: ExpertRows, compute: (local: ExpertRows) => Tensor): Tensor;
}

const LOCAL: Dispatcher = { dispatch: (rows, compute) => compute(rows) };

/**
 * The activation of an expert's gate, which is the first half of its `gateUp`. Or a function without parameters that
 * makes [rows, width] of all [rows, 2 × width].
 */
export type ExpertActivation = ActivationKind | ((gateUp: Tensor) => Tensor);

/** A layer's gated experts, stacked. Every parameter below it has the experts as its first dimension. */
export class Experts extends Module<[ExpertRows]> {
  /** Each expert's gate, and what that multiplies. */
  readonly gateUp: GroupedLinear;
  /** Each expert's last projection. */
  readonly down: GroupedLinear;
  /** @internal Sharding replaces this when the experts are spread over ranks. */
  dispatcher = LOCAL;

  /** @internal */
  constructor(
    /** The number of experts, on all ranks together. */
    readonly count: number,
    size: number,
    width: number,
    /** Between the two layers. */
    readonly activation: ExpertActivation,
    layers?: LinearOptions,
  ) {
    super();
    this.gateUp = new GroupedLinear(count, size, 2 * width, layers);
    this.down = new GroupedLinear(count, width, size, layers);
  }

  /** @internal Whether other ranks have some of them. */
  get isSpread(): boolean {
    return this.dispatcher !== LOCAL;
  }

  /** @internal Whether an adapter's dropout needs the rows' keys. */
  get dropsInputs(): boolean {
    return [this.gateUp, this.down].some(({ lora }) => lora?.dropout.training && lora.dropout.probability > 0);
  }

  /** @internal Tells of the rows that will come, and returns whether other work should be queued before they do. */
  announce(sorted: ExpertRows): boolean {
    if (!sorted.counts.offsets || !this.dispatcher.announce) return false;
    this.dispatcher.announce(sorted);
    // Sharded units must run in the order in which they were declared.
    return ![this, this.gateUp, this.down].some((module) => module[INTERCEPTOR]);
  }

  /** Gives each row's result, in the rows' order. */
  protected forward(sorted: ExpertRows): Tensor {
    const { activation } = this;
    const activate = typeof activation === 'function' ? activation : (x: Tensor) => gatedActivation(x, activation);
    return this.dispatcher.dispatch(sorted, ({ rows, counts, keys }) => {
      const gateUp = this.gateUp.call(rows, counts, keys);
      return this.down.call(
        redoable(activate(gateUp), () => [gateUp], activate),
        counts,
        keys,
      );
    });
  }
}

/** Options of `MixtureOfExperts`. */
export interface MixtureOptions {
  /** The number of routed experts. */
  readonly experts: number;
  /** The inner size of each. */
  readonly width: number;
  /** Between each expert's two layers. With a shared expert, it must be a name. */
  readonly activation: ExpertActivation;
  /** Sigmoid scoring gets a frozen bias, which only decides the choice of experts, and a router that stays in f32. */
  readonly routing: Omit<RouteOptions, 'bias' | 'given'>;
  /** An expert that every row goes through. If `gated`, a learned sigmoid weights its output. */
  readonly shared?: { readonly width: number; readonly gated: boolean };
  /** Where the router differs from the style's layers without a bias. */
  readonly routerLayer?: LinearOptions;
  /** The same for the routed experts' layers, which take only the initializer from the style. */
  readonly expertLayers?: LinearOptions;
}

/** What a router decided. */
export interface Routing {
  /** [tokens, topK] */
  readonly experts: Tensor;
  /** [tokens, experts] */
  readonly probabilities: Tensor;
  /** How many rows went to each expert. */
  readonly counts: ExpertCounts;
}

function nameOf(activation: ExpertActivation): ActivationKind {
  if (typeof activation !== 'function') return activation;
  throw new ShardlineError('argument', "MixtureOfExperts: a shared expert needs an activation's name, not a function");
}

/** Routed experts with an optional shared one. No token is dropped. */
export class MixtureOfExperts extends Module<[x: Tensor, keys?: RowKeys], { output: Tensor; routing: Routing }> {
  /** Gives each token's logits over the experts. */
  readonly router: Linear;
  /** Only with sigmoid scoring. It is frozen. */
  readonly routerBias: Parameter | undefined;
  /** The routed experts. */
  readonly experts: Experts;
  /** The expert that every row goes through, if there is one. */
  readonly shared: FeedForward | undefined;
  /** Weights the shared expert's output, if that is gated. */
  readonly sharedGate: Linear | undefined;

  constructor(
    size: number,
    /** What it was made with. */
    readonly options: MixtureOptions,
    style: LinearStyle = (bias) => ({ bias }),
  ) {
    super();
    checkOptions('MixtureOfExperts', options, [
      'experts',
      'width',
      'activation',
      'routing',
      'shared',
      'routerLayer',
      'expertLayers',
    ]);
    const { experts, width, activation, routing, shared, routerLayer, expertLayers } = options;
    checkOptions("MixtureOfExperts' routing", routing, [
      'topK',
      'scoring',
      'renormalize',
      'scale',
      'groups',
      'topGroups',
      'groupScore',
    ]);
    checkOptions("MixtureOfExperts' shared", shared, ['width', 'gated']);
    this.router = new Linear(size, experts, { ...style(false), ...routerLayer });
    if (routing.scoring === 'sigmoid') {
      this.routerBias = new BufferParameter([experts], constant(0));
      // A half type would round away more than the experts' scores differ by.
      for (const parameter of [this.routerBias, ...this.router.parameters()]) parameter.fullPrecision = true;
    }
    const { initializer } = style(false);
    this.experts = new Experts(experts, size, width, activation, { bias: false, initializer, ...expertLayers });
    this.shared = shared && new FeedForward(size, { width: shared.width, activation: nameOf(activation) }, style);
    this.sharedGate = shared?.gated ? new Linear(size, 1, style(false)) : undefined;
  }

  /** Takes and gives [tokens, size]. `routing` is what `ops.balancingLoss` takes. */
  protected forward(x: Tensor, keys?: RowKeys): { output: Tensor; routing: Routing } {
    return this.mix(x, this.choose(x, keys), keys);
  }

  /** The first half of `forward`: the router's choice for each row. */
  protected choose(x: Tensor, keys?: RowKeys): Choice {
    const routerType = this.router.weight.typeIn(x.dtype);
    const logits = this.router.call(routerType === x.dtype ? x : ops.cast(x, routerType), keys);
    return route(logits, { ...this.options.routing, bias: this.routerBias?.value, given: keys?.experts });
  }

  /** The second half: the weighted sum of the chosen experts' outputs, and the shared one's. */
  protected mix(x: Tensor, choice: Choice, keys?: RowKeys): { output: Tensor; routing: Routing } {
    const { experts, weights, probabilities } = choice;
    const plan = sortByExpert(experts, this.experts.count);
    // Sending keys costs an exchange, so they go along only if they are used.
    const sortedKeys =
      keys && this.experts.dropsInputs ? { ...keys, rows: ops.indexSelect(keys.rows, 0, plan.tokens) } : undefined;
    const { counts } = plan;
    const sorted = { rows: dispatchRowsLazily(x, plan), counts, keys: sortedKeys };
    // The shared expert keeps a GPU busy while ranks exchange their counts. It comes after the dispatch either way, so
    // the gradients of `x` add up in one order.
    const early = this.experts.announce(sorted) ? this.#runShared(x, keys) : undefined;
    const routed = combineRows(this.experts.call(sorted), weights, plan);
    const shared = early ?? this.#runShared(x, keys);
    return { output: shared ? ops.add(routed, shared) : routed, routing: { experts, probabilities, counts } };
  }

  #runShared(x: Tensor, keys?: RowKeys): Tensor | undefined {
    const shared = this.shared?.call(x, keys);
    return shared && this.sharedGate ? ops.mul(ops.sigmoid(this.sharedGate.call(x, keys)), shared) : shared;
  }
}
