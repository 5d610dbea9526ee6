import {
  ALL_TOKENS,
  checkSameBatch,
  DividedTokens,
  inStep,
  type TokenShare,
} from '../../distributed/context/divided-tokens.js';
import { exchangeJson } from '../../distributed/job/exchange-json.js';
import { abandonOnError, inStage } from '../../distributed/job/failure.js';
import type { CompletedLoss } from '../../distributed/loss/completed-loss.js';
import { addInOrder } from '../../distributed/loss/counts.js';
import { HybridContext, type LossContext } from '../../distributed/loss/loss-context.js';
import type { ScopedGroup } from '../../distributed/loss/scoped-group.js';
import type { MeshGroups } from '../../distributed/mesh.js';
import { checkOffload, offloadActivations } from '../../distributed/sharding/offload.js';
import { ShardedModel, type ShardOptions } from '../../distributed/sharding/sharding.js';
import { checkOptions, ShardlineError } from '../../native/index.js';
import { Dropout } from '../../nn/layers/dropout.js';
import type { LossTerms } from '../../nn/losses.js';
import { scope, type Tensor, tensor } from '../../tensor/index.js';
import { balancingLoss } from '../../tensor/ops/experts.js';
import * as ops from '../../tensor/ops/general.js';
import type { UntemperedOptions } from '../../tensor/ops/matmul/cross-entropy.js';
import type { Decoder, DecoderOutput, LayerInput } from '../decoder.js';
import type { EarlySums } from '../head.js';
import { checkDivisible, dividedBalancingLoss } from '../pass/divided-layout.js';
import { tileCount } from '../pass/tiling.js';
import { type Batch, type Rows, rowsOf, type TargetOptions } from './batch.js';

/** What an objective works with. Rows are the batch's tokens in order, without padding. */
export interface HeadInput extends Rows {
  /** [rows, hidden], normalized. The logits are `hidden · headᵀ`. */
  readonly hidden: Tensor;
  /** [vocabulary, hidden], gathered. */
  readonly head: Tensor;
  /** The model's cap on those logits, if it has one. Pass it to `linearCrossEntropy` and `linearCrossEntropyRows`. */
  readonly softcap: number | undefined;
  /** The sum of each document's balancing loss times its weight, which by default is its number of targets. */
  balancingLoss(weights?: readonly number[]): Tensor;
}

/** @internal The part of `HeadInput` that a loss of single rows needs. It may be only this rank's rows. */
export type HeadRows = Pick<HeadInput, 'hidden' | 'head' | 'softcap' | 'targets'>;

/** @internal A batch that has run up to the head. The tensors have this rank's `share` of the rows. */
export interface BeforeHead extends Pick<DecoderOutput, 'hidden' | 'keys' | 'routings'> {
  readonly input: Omit<HeadInput, 'hidden' | 'head' | 'softcap'>;
  readonly share: TokenShare;
}

/** A per-layer callback's view: the gathered layer, the hidden state, and the groups for collectives of its own. */
export interface LayerCall extends LayerInput {
  /** The context of this loss. */
  context: LossContext;
  /** With a hybrid context, its scoped expert group. */
  expert: ScopedGroup | undefined;
}

/** Options of a sharded decoder's `run` and `loss`. */
export interface ForwardOptions extends TargetOptions {
  /** Runs in place of each layer, and returns the next hidden state. `run(hidden)` is the layer's own computation. */
  layer?: (call: LayerCall) => Tensor;
}

/** Options of a sharded decoder's `loss`. */
export interface LossOptions extends ForwardOptions {
  /** The caller's loss in place of the whole causal loss: weighted terms, or a sum with its count. */
  objective?: (input: HeadInput) => LossTerms | { sum: Tensor; count: number | bigint };
  /** Of the causal loss, so not with an `objective`; 0 by default. */
  labelSmoothing?: number;
  /** The coefficient of the balancing loss in the causal loss, so not with an `objective`; by default the model's own. */
  routerAuxLoss?: number;
  /** Gets, for each expert layer, how many of this rank's rows went to each expert. Reading those waits for the device. */
  onExpertLoad?: (load: readonly (readonly number[])[]) => void;
}

/** Options of `shardDecoder`. */
export interface ShardDecoderOptions extends Omit<ShardOptions, 'units'> {
  /** Recomputes each layer's activations in the backward pass. */
  recompute?: boolean;
}

interface PassOptions extends ForwardOptions {
  /** Whether each rank has a batch of its own, even on a mesh that divides tokens. */
  isOwn?: boolean;
}

const FORWARD_OPTIONS = ['ignoreIndex', 'shift', 'layer'] as const;

/** The options of the causal loss, each with what an objective does in its place. */
const CAUSAL_OPTIONS = [
  ['labelSmoothing', 'pass it to nn.crossEntropyTerms'],
  ['routerAuxLoss', 'add that multiple of balancingLoss() to the sum'],
] as const;

function checkLossOptions(options: LossOptions): void {
  checkOptions('loss', options, [...FORWARD_OPTIONS, 'objective', 'labelSmoothing', 'routerAuxLoss', 'onExpertLoad']);
  for (const [name, fix] of CAUSAL_OPTIONS) {
    if (!options.objective || options[name] === undefined) continue;
    const problem = `${name} belongs to the causal loss, which an objective replaces`;
    throw new ShardlineError('argument', `loss: ${problem}; leave it out, and have the objective ${fix}`);
  }
}

/** An objective that takes the head without its cap would train on other logits than the model's, and never know. */
function heedingCap<T>(input: HeadInput, use: (input: HeadInput) => T): T {
  if (!input.softcap) return use(input);
  const read = new Set<PropertyKey>();
  const get = (all: HeadInput, name: PropertyKey): unknown => {
    read.add(name);
    return Reflect.get(all, name);
  };
  const result = use(new Proxy(input, { get }));
  if (read.has('softcap') || !read.has('head')) return result;
  const fix = 'take `softcap` beside `head`, and give it to ops.linearCrossEntropyRows as an option';
  throw new ShardlineError('objective', `this model caps its logits, which the objective ignores; ${fix}`);
}

/** A decoder on a mesh. The input embedding, each layer and the head are its units. */
export class ShardedDecoder extends ShardedModel<Decoder> {
  readonly #seed: number;
  readonly #dropouts: readonly Dropout[];
  readonly #spreadsExperts: boolean;

  /** @internal */
  constructor(decoder: Decoder, mesh: MeshGroups, { recompute, offload = [], ...options }: ShardDecoderOptions = {}) {
    checkOffload(offload);
    if ((mesh.context?.size ?? 1) > 1) checkDivisible(decoder.layers);
    super(decoder, mesh, {
      ...options,
      offload: offload.filter((part) => part !== 'activations'),
      units: decoder.stages(),
    });
    if (recompute !== undefined) for (const layer of decoder.layers) layer.recomputes = recompute;
    if (offload.includes('activations')) offloadActivations(decoder.layers);
    this.#seed = options.seed ?? 0;
    this.#dropouts = decoder
      .modules()
      .filter((module) => module instanceof Dropout)
      .filter(({ probability }) => probability > 0);
    this.#spreadsExperts = decoder.expertLayers.some(({ isSpread }) => isSpread);
  }

  /** Runs a batch up to the head, and returns what `use` makes of it. The context stays open. */
  run<T>(context: LossContext, batch: Batch, use: (input: HeadInput) => T, options: ForwardOptions = {}): T {
    abandonOnError(context.coordinator, () => checkOptions('run', options, FORWARD_OPTIONS));
    return this.runToHead(context, batch, options, (before) => this.project(before, use));
  }

  /**
   * Runs a batch and completes the context. The causal loss includes the balancing loss, and reports
   * `'crossEntropy'` without it.
   */
  loss(context: LossContext, batch: Batch, options: LossOptions = {}): CompletedLoss {
    abandonOnError(context.coordinator, () => checkLossOptions(options));
    const { objective, onExpertLoad } = options;
    return scope(() => {
      const use = (before: BeforeHead): LossTerms | { sum: Tensor; count: number | bigint; crossEntropy?: Tensor } => {
        inStage('objective', () => onExpertLoad?.(before.routings.map(({ counts }) => counts.read())));
        return objective
          ? this.project(before, objective)
          : inStage('objective', () => this.#causalLoss(before, options));
      };
      const result = this.runToHead(context, batch, options, use);
      abandonOnError(context.coordinator, () => {
        if (typeof result === 'object' && result && ('values' in result || 'sum' in result)) return;
        throw new ShardlineError(
          'objective',
          'the objective must return { values, normalizers, valid } or { sum, count }',
        );
      });
      if ('values' in result) return context.completeTerms(result);
      const { sum, count, crossEntropy } = result;
      return context.complete(sum, count, { report: crossEntropy && { crossEntropy } });
    });
  }

  /** @internal `use` runs with the head's parameters at hand. */
  runToHead<T>(context: LossContext, batch: Batch, options: PassOptions, use: (before: BeforeHead) => T): T {
    const { layer, ignoreIndex, shift } = options;
    const rows = abandonOnError(context.coordinator, () =>
      inStage('model', () => rowsOf(batch, { ignoreIndex, shift })),
    );
    const [division, agreedTiles] = abandonOnError(context.coordinator, () => {
      const division = options.isOwn ? undefined : this.#divide(context, rows);
      return [division, this.#agreeOnTiles(rows.boundaries, (division?.divided ?? rows).tokens.length)] as const;
    });
    const divided = division?.divided;
    return this.forward(context, (decoder) => {
      const expert = context instanceof HybridContext ? context.expert : undefined;
      const { groups, experts } = 'boundaries' in batch ? batch : {};
      const input = {
        ...rows,
        groups,
        experts,
        divided,
        agreedTiles,
        random: { seed: this.#seed, exampleIds: this.#exampleIds(batch, rows) },
      };
      const output = decoder.call(input, layer && ((call) => layer({ ...call, context, expert })));
      const { routings, keys } = output;
      const hidden = division ? inStep(division.data, output.hidden) : output.hidden;
      const balance = (weights = rows.targetCounts): Tensor => {
        if (routings.length === 0) return tensor(0, { device: hidden.device });
        return divided
          ? dividedBalancingLoss(routings, divided, weights)
          : balancingLoss(routings, rows.boundaries, weights);
      };
      return decoder.head.withParameters(() =>
        use({ hidden, keys, routings, input: { ...rows, balancingLoss: balance }, share: divided ?? ALL_TOKENS }),
      );
    });
  }

  /** @internal `use` gets all rows, since it may do anything with a sequence's. */
  project<T>({ hidden, keys, input, share }: BeforeHead, use: (input: HeadInput) => T): T {
    const { softcap } = this.model.head;
    const atHead = (normed: Tensor, head: Tensor): T =>
      inStage('objective', () => heedingCap({ ...input, hidden: share.whole(normed), head, softcap }, use));
    return this.model.head.project(hidden, atHead, keys);
  }

  /** @internal `use` gets only this rank's rows. */
  projectOwn<T>({ hidden, keys, input, share }: BeforeHead, use: (rows: HeadRows) => T): T {
    const [{ softcap }, targets] = [this.model.head, share.own(input.targets)];
    return this.model.head.project(hidden, (normed, head) => use({ hidden: normed, head, softcap, targets }), keys);
  }

  /** @internal Of the whole batch. */
  crossEntropy({ hidden, keys, input, share }: BeforeHead, options: UntemperedOptions, window?: EarlySums) {
    const { sum } = this.model.head.crossEntropy(hidden, share.own(input.targets), options, keys, window);
    return { sum: share.total(sum), count: addInOrder(input.targetCounts) };
  }

  #divide(context: LossContext, rows: Rows): { divided: DividedTokens; data: ScopedGroup } | undefined {
    const group = this.mesh.context;
    if (!group || group.size === 1) return undefined;
    if (!(context instanceof HybridContext) || String(context.context.group.ranks) !== String(group.ranks))
      throw new ShardlineError(
        'argument',
        "ranks that divide a batch's tokens need mesh.lossContext(), which counts their loss once",
      );
    checkSameBatch(group, [rows.tokens, rows.boundaries, rows.targets]);
    return { divided: new DividedTokens(rows.boundaries, context.context), data: context.data };
  }

  #agreeOnTiles(boundaries: readonly number[], rows: number): number {
    const { data, shards = data, reproducible } = this.mesh;
    if (!this.#spreadsExperts || reproducible) return 0;
    const own = tileCount(boundaries, rows, this.model.head.weight.device);
    return Math.max(...exchangeJson(shards, 'the tiles of a pass', own));
  }

  #causalLoss(before: BeforeHead, options: LossOptions) {
    const { routings, input } = before;
    const { ignoreIndex, labelSmoothing, routerAuxLoss = this.model.config.routerAuxLoss ?? 0 } = options;
    const { sum, count } = this.crossEntropy(before, { ignoreIndex, labelSmoothing });
    const balances = routerAuxLoss !== 0 && routings.length > 0;
    return {
      sum: balances ? ops.add(sum, ops.mul(input.balancingLoss(), routerAuxLoss)) : sum,
      count,
      crossEntropy: sum,
    };
  }

  #exampleIds({ exampleIds }: Batch, { tokens }: Rows): readonly number[] {
    if (exampleIds || tokens.length === 0 || !this.#dropouts.some(({ training }) => training)) return exampleIds ?? [];
    const fix = 'give the batch `exampleIds`, a number for each document that no other in the run has';
    throw new ShardlineError('argument', `this model has dropout, whose masks are keyed by example; ${fix}`);
  }
}

/** Spreads a decoder over a mesh. Each rank loads or initializes only its own shards. */
export function shardDecoder(decoder: Decoder, mesh: MeshGroups, options?: ShardDecoderOptions): ShardedDecoder {
  checkOptions('shardDecoder', options, ['recompute', 'expertGroups', 'seed', 'device', 'offload']);
  return new ShardedDecoder(decoder, mesh, options);
}
