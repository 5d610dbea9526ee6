import { type BatchItem, joinExamples, type PackedExamples } from '../data/batches.js';
import { boundariesOf, type Examples } from '../data/examples.js';
import type { TokenShare } from '../distributed/context/divided-tokens.js';
import { addInOrder } from '../distributed/loss/counts.js';
import type { LossContext } from '../distributed/loss/loss-context.js';
import type { Mesh } from '../distributed/mesh.js';
import { evaluating } from '../models/generation/generate.js';
import type { EarlySums } from '../models/head.js';
import { scoreHeadOf } from '../models/score-head.js';
import { rowsOf } from '../models/sharded/batch.js';
import type { BeforeHead, HeadInput, HeadRows, ShardedDecoder } from '../models/sharded/sharded-decoder.js';
import { checkOptions } from '../native/index.js';
import { isRecording, withRecording } from '../tensor/autograd/grad-mode.js';
import { type Device, type Tensor, tensor } from '../tensor/index.js';
import * as ops from '../tensor/ops/general.js';
import { linearCrossEntropyRows } from '../tensor/ops/matmul.js';
import type { ExpertCounts } from '../tensor/ops/support/expert-counts.js';
import { Reference } from './reference.js';

/** An example in a microbatch. */
export interface MicrobatchExample extends BatchItem {
  /** How many sequences it has. They follow those of the example before it. */
  readonly sequences: number;
  /** Its numbers, by the names in its row form. */
  readonly numbers: Readonly<Record<string, number>>;
  /** What `sample` gave for each of its tokens. */
  readonly perToken: Readonly<Record<string, Float32Array | Int32Array>>;
}

/** @internal */
export interface MicrobatchSetup {
  readonly model: ShardedDecoder;
  readonly mesh: Mesh;
  readonly context: LossContext;
  readonly isTraining: boolean;
  /** What the balancing loss is to be weighted by, if it is wanted. */
  readonly balancesBy?: 'target' | 'example';
  /** Gets each expert layer's counts, which stay on their device. */
  readonly onExpertCounts?: (layers: readonly ExpertCounts[]) => void;
  /** The one that this microbatch's loss goes into. */
  readonly window?: EarlySums;
  /** Runs in place of the model. */
  readonly other?: ShardedDecoder | Reference;
}

/** One rank's whole examples in a wave, and the ways to run the model on them. Each of those is a forward pass. */
export class Microbatch {
  /** There may be none. */
  readonly examples: readonly MicrobatchExample[];
  /** Their sequences end to end, as any sharded decoder's `run` takes them. */
  readonly batch: PackedExamples;
  /** False in an evaluation, and in `measure`. */
  readonly isTraining: boolean;
  /** Where the model is. */
  readonly device: Device;
  /** @internal Of the latest pass with gradients, if it is wanted. Whoever made the microbatch disposes of it. */
  balancingLoss: Tensor | undefined;
  readonly #setup: MicrobatchSetup;
  readonly #wantsGradients = isRecording();
  #hasRun = false;

  /** @internal */
  constructor(
    items: readonly BatchItem[],
    /** @internal */
    readonly source: Examples,
    setup: MicrobatchSetup,
  ) {
    const found = items.map((item) => ({ ...item, ...source.get(item.index) }));
    this.examples = found.map((example) => {
      const { index, id, numbers = {}, perToken = {} } = example;
      return { index, id, sequences: boundariesOf(example).length - 1, numbers, perToken };
    });
    this.batch = joinExamples(found);
    this.isTraining = setup.isTraining;
    this.device = setup.model.model.head.weight.device;
    this.#setup = setup;
  }

  /** The number of targets in each sequence. */
  get targetCounts(): readonly number[] {
    return rowsOf(this.batch).targetCounts;
  }

  /** The same examples, for another model or for what `reference` gave. That runs without gradients or dropout. */
  with(other: ShardedDecoder | Reference): Microbatch {
    return new Microbatch(this.examples, this.source, { ...this.#setup, other });
  }

  /**
   * Runs the model up to its head, and returns what `use` makes of the hidden rows and the head's weight. With a
   * teacher, `use` may run the run's own model, with gradients, so that both heads are at hand.
   */
  atHead<T>(use: (input: HeadInput) => T): T {
    const records = isRecording();
    return this.#run((before, model) => model.project(before, (input) => withRecording(records, () => use(input))));
  }

  /** The sum of all targets' cross-entropies, and their number. */
  crossEntropy(options: { readonly labelSmoothing?: number } = {}): { sum: Tensor; count: number } {
    checkOptions('crossEntropy', options, ['labelSmoothing']);
    return this.#run((before, model) => model.crossEntropy(before, options));
  }

  /** f32 [tokens]: the log-probability of each row's target, which is the next token, or 0 for a row without one. */
  tokenLogProbabilities(options: { readonly temperature?: number } = {}): Tensor {
    checkOptions('tokenLogProbabilities', options, ['temperature']);
    return this.atOwnRows(({ hidden, head, softcap, targets }, share) =>
      share.whole(ops.neg(linearCrossEntropyRows(hidden, head, targets, { ...options, softcap }))),
    );
  }

  /** f32 [sequences]: the log-probability of each sequence's targets. */
  logProbabilities(): Tensor {
    const [{ device }, { boundaries, tokens }] = [this, this.batch];
    const sequenceOfRow = new Int32Array(tokens.length);
    for (const [sequence, end] of boundaries.slice(1).entries())
      sequenceOfRow.fill(sequence, boundaries[sequence], end);
    const ofRows = this.tokenLogProbabilities();
    return ops.indexAdd(ops.zeros([boundaries.length - 1], { device }), 0, tensor(sequenceOfRow, { device }), ofRows);
  }

  /** f32 [sequences]: what a reward model's head makes of each sequence's last token that is not padding. */
  scores(): Tensor {
    return this.#run(({ hidden, input, share }, { model }) =>
      scoreHeadOf(model, "give the objective `head: 'score'`").scores(hidden, input, share),
    );
  }

  /** @internal `atHead` for what is computed row by row. If ranks divide the tokens, `use` must join their results. */
  atOwnRows<T>(use: (rows: HeadRows, share: TokenShare) => T): T {
    const records = isRecording();
    return this.#run((before, model) =>
      model.projectOwn(before, (rows) => withRecording(records, () => use(rows, before.share))),
    );
  }

  /** @internal For a sum that is the objective's loss as it stands: what may take the head's gradient at once. */
  earlyHeadSum(): Tensor | undefined {
    const { model, window } = this.#setup;
    return model.model.head.earlySumIn(window);
  }

  /** @internal `crossEntropy`, for an objective whose loss that is. */
  crossEntropyAsLoss(options: { readonly labelSmoothing?: number }): { sum: Tensor; count: number } {
    return this.#run((before, model) => model.crossEntropy(before, options, this.#setup.window));
  }

  /** @internal If the model has not run, goes through it without examples: other ranks may be waiting in their pass. */
  joinOtherRanks(): void {
    const { model, context } = this.#setup;
    if (!this.#hasRun) model.run(context, joinExamples([]), () => undefined);
  }

  #run<T>(use: (before: BeforeHead, model: ShardedDecoder) => T): T {
    const { model, mesh, context, balancesBy, onExpertCounts, other } = this.#setup;
    const batch = { ...this.batch, groups: this.examples.map(({ sequences }) => sequences) };
    if (other) {
      using _ = other instanceof Reference ? other.standIn() : undefined;
      const frozen = other instanceof Reference ? other.model : other;
      return evaluating(frozen.model, () =>
        frozen.runToHead(mesh.lossContext(), batch, {}, (before) => use(before, frozen)),
      );
    }
    this.#hasRun = true;
    // An objective may take a further look under `noGrad`, which trains nothing.
    const isTrained = isRecording() === this.#wantsGradients;
    return model.runToHead(context, { ...batch, experts: this.#sampledExperts() }, {}, (before) => {
      if (!isTrained) return use(before, model);
      onExpertCounts?.(before.routings.map(({ counts }) => counts));
      const result = use(before, model);
      if (!balancesBy) return result;
      const { targetCounts, balancingLoss } = before.input;
      this.balancingLoss?.dispose();
      this.balancingLoss = balancingLoss(balancesBy === 'target' ? targetCounts : this.#shares(targetCounts)).keep();
      return result;
    });
  }

  /** The experts that the sampler took, if it has noted them. Another model makes its own choice. */
  #sampledExperts(): Int32Array | undefined {
    const parts = this.examples.map(({ perToken }) => perToken.experts);
    return parts.some(Boolean) ? Int32Array.from(parts.flatMap((part) => [...(part ?? [])])) : undefined;
  }

  /** Each sequence's share of its example's targets. */
  #shares(targetCounts: readonly number[]): number[] {
    const left = [...targetCounts];
    return this.examples.flatMap(({ sequences }) => {
      const own = left.splice(0, sequences);
      const total = addInOrder(own);
      return own.map((count) => count && count / total);
    });
  }
}
