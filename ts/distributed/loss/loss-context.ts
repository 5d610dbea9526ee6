import { checkOptions, ShardlineError } from '../../native/index.js';
import type { LossTerms } from '../../nn/losses.js';
import { isRecording } from '../../tensor/autograd/grad-mode.js';
import { inputOf, Node } from '../../tensor/autograd/graph.js';
import { noGrad, Owned, scope, Tensor, tensor } from '../../tensor/index.js';
import * as ops from '../../tensor/ops/general.js';
import { isFloat, sameShape } from '../../tensor/tensor.js';
import { abandon, abandonOnError } from '../job/failure.js';
import type { Group } from '../job/group.js';
import { CompletedLoss } from './completed-loss.js';
import { agree, CompletionError, settleAlone } from './completion.js';
import { exactCount, MAX_COUNT } from './counts.js';
import { ScopedGroup, usedUp } from './scoped-group.js';

/** The groups of a `LossContext`. */
export interface LossContextOptions {
  /** One group per scope, in the same order on all ranks. A rank that sits one out gives a group of itself. */
  slots: readonly Group[];
  /** Spans every rank that takes part. */
  coordinator: Group;
  /** The ranks whose losses enter the denominator; by default the coordinator. */
  statistics?: Group;
}

/** Options of `complete` and `completeTerms`. */
export interface CompletionOptions {
  /** Further one-element sums to add up over the statistics group, for logging. */
  report?: Readonly<Record<string, Tensor>>;
}

/** What a rank knows on the host, sent along with each round. */
interface Facts {
  /** In decimal, since JSON has no 64-bit integers. A weighted loss has none. */
  count: string | null;
  reported: string[];
  statistics: readonly number[];
}

const statisticsError = (message: string): ShardlineError => new ShardlineError('statistics', message);

function requireScalar(name: string, value: Tensor): void {
  if (!(value instanceof Tensor) || value.size !== 1 || !isFloat(value.dtype)) {
    throw statisticsError(`${name} is ${value}, but must be a floating-point tensor with one element`);
  }
}

function requireCount(count: number | bigint): bigint {
  const exact = exactCount(count);
  if (exact !== undefined) return exact;
  throw statisticsError(`the count is ${count}, but must be a whole number that is not negative`);
}

function checkFacts(facts: Map<number, Facts>): void {
  const describe = ({ count, reported }: Facts): string =>
    `${count === null ? 'completeTerms' : 'complete'}() reporting [${reported}]`;
  const checked = new Set<string>();
  for (const [rank, own] of facts) {
    const claim = `${describe(own)} ${own.statistics}`;
    if (checked.has(claim)) continue;
    checked.add(claim);
    for (const peer of own.statistics) {
      const theirs = facts.get(peer);
      if (!theirs || String(theirs.statistics) !== String(own.statistics)) {
        throw statisticsError(`rank ${rank} has the statistics group [${own.statistics}], but rank ${peer} does not`);
      }
      if (describe(theirs) !== describe(own)) {
        throw statisticsError(`rank ${rank} called ${describe(own)}, but rank ${peer} called ${describe(theirs)}`);
      }
    }
  }
}

/**
 * The collectives and the denominator of one loss. It hands out scoped groups by slot, and completing it makes the
 * ranks agree on the backward pass, whatever each one's loss reaches.
 */
export class LossContext extends Owned {
  /** Spans every rank that takes part. */
  readonly coordinator: Group;
  /** The ranks whose losses enter the denominator. */
  readonly statistics: Group;
  /** @internal These ranks complete one and the same loss, which has its gradient only on the first. */
  protected copies: Group | undefined;
  readonly #scopes: readonly ScopedGroup[] = [];
  /** Nodes that end the backward pass of each sharded forward pass. */
  readonly #closers: Node[] = [];
  #alone: ScopedGroup | undefined;
  #completed = false;

  constructor(options: LossContextOptions) {
    checkOptions('LossContext', options, ['slots', 'coordinator', 'statistics']);
    super();
    const { slots, coordinator, statistics = coordinator } = options;
    this.coordinator = coordinator;
    this.statistics = statistics;
    this.#scopes = slots.map((group, slot) => new ScopedGroup(group, slot));
    abandonOnError(coordinator, () => {
      for (const [slot, { ranks }] of [...slots, statistics].entries()) {
        if (ranks.every((rank) => coordinator.ranks.includes(rank))) continue;
        const problem = `the group [${ranks}] has ranks outside the coordinator [${coordinator.ranks}]`;
        throw slot < slots.length ? new CompletionError(problem, slot) : statisticsError(problem);
      }
    });
  }

  /** The differentiable collectives of the group at `index` of the slots. */
  slot(index: number): ScopedGroup {
    return abandonOnError(this.coordinator, () => {
      const scoped = this.#scopes[index];
      if (!scoped) throw new CompletionError(`this context has only ${this.#scopes.length} slots`, index);
      return scoped;
    });
  }

  /** @internal The first slot that holds the ranks of `group`. */
  slotOf(group: Group): ScopedGroup {
    return abandonOnError(this.coordinator, () => {
      const scoped = this.#scopes.find((candidate) => String(candidate.group.ranks) === String(group.ranks));
      if (!scoped) throw new CompletionError(`this context has no slot for the group [${group.ranks}]; add one`);
      return scoped;
    });
  }

  /** Completes a loss that is this rank's sum over `count` targets. */
  complete(lossSum: Tensor, count: number | bigint, options: CompletionOptions = {}): CompletedLoss {
    return this.#completing(() => {
      checkOptions('complete', options, ['report']);
      requireScalar('the loss sum', lossSum);
      const sum = lossSum.dtype === 'f64' || lossSum.dtype === 'f32' ? lossSum : ops.cast(lossSum, 'f32');
      const zeros = tensor([0, 0], { dtype: 'f64', device: sum.device });
      return this.#agreeOn(sum, [zeros], requireCount(count), options);
    });
  }

  /** Completes a weighted loss. Terms that are not valid enter no sum. */
  completeTerms({ values, normalizers, valid }: LossTerms, options: CompletionOptions = {}): CompletedLoss {
    return this.#completing(() => {
      checkOptions('completeTerms', options, ['report']);
      const alike = [values, normalizers, valid].every(
        (part) => part instanceof Tensor && sameShape(part.shape, values.shape),
      );
      if (!alike || !isFloat(values.dtype) || !isFloat(normalizers.dtype) || valid.dtype !== 'bool') {
        const found = `values ${values}, normalizers ${normalizers} and valid ${valid}`;
        throw statisticsError(`loss terms must have one shape, and be floats, floats and bools, but are ${found}`);
      }
      const dtype = values.dtype === 'f64' || normalizers.dtype === 'f64' ? 'f64' : 'f32';
      const zero = tensor(0, { dtype, device: values.device });
      const sumValid = (terms: Tensor): Tensor => ops.sum(ops.where(valid, ops.cast(terms, dtype), zero));
      const weightAndValid = [sumValid(normalizers.detach()), ops.sum(ops.cast(valid, 'f64'))];
      return this.#agreeOn(sumValid(values), weightAndValid, undefined, options);
    });
  }

  /** @internal */
  requireOpen(): void {
    if (this.#completed || this.disposed) throw usedUp();
  }

  /** @internal Has every backward pass of this loss run `node`. */
  alwaysRun(node: Node): void {
    this.#closers.push(node.retain());
  }

  /** @internal The scope of a group of this rank alone, which needs no slot, as nobody has to agree with it. */
  alone(group: Group): ScopedGroup {
    this.#alone ??= new ScopedGroup(group, this.#scopes.length);
    return this.#alone;
  }

  #completing(body: () => CompletedLoss): CompletedLoss {
    return abandonOnError(this.coordinator, () => {
      this.requireOpen();
      try {
        return scope(body);
      } finally {
        this.#completed = true;
        this.release();
      }
    });
  }

  #agreeOn(
    given: Tensor,
    weightAndValid: Tensor[],
    count: bigint | undefined,
    { report = {} }: CompletionOptions,
  ): CompletedLoss {
    const sum = this.copies?.rank ? given.detach() : given;
    const reports = Object.entries(report).sort(([a], [b]) => (a < b ? -1 : 1));
    for (const [name, value] of reports) requireScalar(`the reported value "${name}"`, value);
    const reported = reports.map(([name]) => name);
    const own: Facts = { count: count?.toString() ?? null, reported, statistics: this.statistics.ranks };
    const { rounds, anchors, nodes, facts } = agree(
      this.coordinator,
      this.#scopes,
      isRecording() ? sum.edge : undefined,
      own,
    );
    checkFacts(facts);
    if (this.#alone && isRecording()) settleAlone(this.#alone, sum.edge, nodes);

    const globalCount = this.statistics.ranks.reduce((total, rank) => total + BigInt(facts.get(rank)?.count ?? 0), 0n);
    if (globalCount > MAX_COUNT) throw statisticsError(`the global count ${globalCount} does not fit in 64 bits`);
    const byRank = noGrad(() => {
      const parts = [sum, ...weightAndValid, ...reports.map(([, value]) => value)];
      const local = ops.concat(
        parts.map((part) => ops.cast(part, 'f64').reshape([-1])),
        0,
      );
      return this.statistics.allGather(local.reshape([1, -1]), 'the sums of a loss');
    });
    const completed = this.#tie(sum, nodes);
    return new CompletedLoss({
      sum: completed,
      byRank,
      reported,
      count: count === undefined ? count : globalCount,
      rounds,
      anchors,
    });
  }

  /** Returns `sum` with a node that brings the agreed ones along. */
  #tie(sum: Tensor, nodes: ReadonlySet<Node>): Tensor {
    const tied = sum.view(0, []);
    if (!isRecording()) return tied;
    const completion = new Node({
      name: 'completed loss',
      inputs: [inputOf(sum)],
      outputs: [tied],
      rule: ({ grads }) => grads,
      brings: [...nodes, ...this.#closers],
      isSharedLoss: this.statistics.size > 1 || (this.copies?.size ?? 1) > 1,
      onFailure: (error) => abandon(this.coordinator, error),
    });
    tied.track(completion.outputs[0]);
    for (const scoped of [...this.#scopes, this.#alone]) scoped?.close({ completion, nodes });
    return tied;
  }

  /** @internal */
  protected override release(): void {
    for (const scoped of [...this.#scopes, this.#alone]) scoped?.close();
    for (const node of this.#closers.splice(0)) node.release();
  }
}

/** The groups of a `HybridContext`. */
export interface HybridContextOptions extends Omit<LossContextOptions, 'slots'> {
  /** The ranks that each have their own data. */
  data: Group;
  /** The ranks that dense parameters are sharded over, if replicas make them fewer than `data`. */
  shards?: Group;
  /** The ranks that divide a layer's experts among them. */
  expert: Group;
  /** The ranks that own the same experts, if there are several. */
  expertShards?: Group;
  /** The ranks that divide one batch's tokens, if there are several. `statistics` must hold only this one of them. */
  context?: Group;
}

/** The usual context: its slots are data, experts, the shards of experts, dense shards and the context group. */
export class HybridContext extends LossContext {
  constructor(options: HybridContextOptions) {
    checkOptions('HybridContext', options, [
      'data',
      'shards',
      'expert',
      'expertShards',
      'context',
      'coordinator',
      'statistics',
    ]);
    const { data, shards = data, expert, coordinator, statistics = coordinator } = options;
    const { expertShards = data.subgroup([data.rank]), context = data.subgroup([data.rank]) } = options;
    abandonOnError(coordinator, () => {
      if (context.ranks.filter((rank) => statistics.ranks.includes(rank)).length <= 1) return;
      throw statisticsError(
        `the ranks [${context.ranks}] have one loss, which would count for each; give mesh.batches as statistics`,
      );
    });
    super({ slots: [data, expert, expertShards, shards, context], coordinator, statistics });
    this.copies = context;
  }

  /** The differentiable collectives of the data group, which spans all replicas. */
  get data(): ScopedGroup {
    return this.slot(0);
  }

  /** The differentiable collectives of the expert group. */
  get expert(): ScopedGroup {
    return this.slot(1);
  }

  /** The differentiable collectives of the ranks that divide a batch's tokens. */
  get context(): ScopedGroup {
    return this.slot(4);
  }
}
