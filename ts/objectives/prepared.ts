// An objective at work on one rank's model. All ranks call each method at the same points.
import type { BatchItem } from '../data/batches.js';
import { ExampleHash, type Examples } from '../data/examples.js';
import { exchangeJson } from '../distributed/job/exchange-json.js';
import { abandon, abandonOnError, inStage } from '../distributed/job/failure.js';
import { Interrupted } from '../distributed/job/signal-watch.js';
import type { CompletedLoss } from '../distributed/loss/completed-loss.js';
import { addInOrder } from '../distributed/loss/counts.js';
import type { Mesh } from '../distributed/mesh.js';
import { evaluating } from '../models/generation/generate.js';
import type { ShardedDecoder } from '../models/sharded/sharded-decoder.js';
import { checkOptions, type ErrorCode, ShardlineError } from '../native/index.js';
import { RolloutError } from '../rollouts/episode.js';
import { scope, Tensor, tensor } from '../tensor/index.js';
import * as ops from '../tensor/ops/general.js';
import type { MeasuredValues, MeasureWave } from './measure.js';
import { Microbatch, type MicrobatchSetup } from './microbatch.js';
import type { Objective, ObjectiveLoss, Preparation } from './objective.js';
import { Reference } from './reference.js';
import { type Prompts, type Samples, samplesIn } from './samples.js';
import { termsOf } from './sums.js';

export interface ModelOnMesh {
  readonly model: ShardedDecoder;
  readonly mesh: Mesh;
}

/** What only the job can give to an objective's `prepare`. */
export interface Surroundings
  extends Pick<Preparation, 'decoder' | 'out' | 'isPlan' | 'note' | 'warn' | 'loadModel' | 'loadBase'> {
  measureAll(compute: MeasureWave, keepAs?: string): Promise<MeasuredValues>;
}

/** What is wrong with the options or the files is no failure of the objective's. */
const USERS_MISTAKES: readonly ErrorCode[] = ['input', 'format', 'unsupported', 'hub'];

/** What one wave adds to a step or an evaluation. */
export interface WaveLoss {
  /** In training, with the balancing loss. */
  readonly loss: CompletedLoss;
  /** All ranks' terms of the named sums, in f64. */
  readonly terms: Tensor;
  /** The sum that each term belongs to. */
  readonly keys: readonly string[];
}

const misbehaves = ({ name }: Objective, how: string): ShardlineError =>
  new ShardlineError('objective', `the objective "${name}" ${how}`);

function checkLoss(objective: Objective, loss: ObjectiveLoss): ObjectiveLoss {
  if (!(loss?.sum instanceof Tensor && loss.sum.size === 1 && Number.isSafeInteger(loss.count) && loss.count >= 0))
    throw misbehaves(objective, 'must return { sum, count } from `loss`: a tensor of one element, and a whole number');
  checkOptions('a loss', loss, ['sum', 'count', 'figures']);
  return loss;
}

export class PreparedObjective implements ModelOnMesh, Disposable {
  readonly model: ShardedDecoder;
  readonly mesh: Mesh;
  /** A run's, which end its sampling early. */
  signals: Prompts['signals'];
  readonly #routerAuxLoss: number;
  #prepared: unknown;
  /** The other models that the objective has asked for. It may have disposed of them already. */
  readonly #lent: Disposable[] = [];

  /** One that has a `prepare` is ready only after `prepare`. `routerAuxLoss` is by default the model's own. */
  constructor(
    readonly objective: Objective,
    { model, mesh }: ModelOnMesh,
    { routerAuxLoss }: { readonly routerAuxLoss?: number } = {},
  ) {
    [this.model, this.mesh] = [model, mesh];
    this.#routerAuxLoss = routerAuxLoss ?? model.model.config.routerAuxLoss ?? 0;
    if (objective.dropout === false) model.model.train(false);
  }

  async prepare(surroundings: Surroundings): Promise<void> {
    const { model, mesh, objective } = this;
    const { decoder, out, isPlan, note, warn } = surroundings;
    const lend = <T extends Disposable | undefined>(other: T): T => {
      if (other) this.#lent.push(other);
      return other;
    };
    const preparation: Preparation = {
      ...{ model, decoder, mesh, out, isPlan, note, warn },
      get tokenizer() {
        return decoder.tokenizer();
      },
      loadModel: async (name) => lend(await surroundings.loadModel(name)),
      loadBase: async () => lend(await surroundings.loadBase()),
      reference: () => lend(new Reference(model)),
      measure: (compute, options) => this.#measure(surroundings, compute, options),
    };
    this.#prepared = await this.#awaited(() => objective.prepare?.(preparation));
  }

  /** What an objective that samples puts in place of these examples. */
  async sample(
    items: readonly BatchItem[],
    from: Examples,
    { step, microBatchTokens }: Pick<Prompts, 'step' | 'microBatchTokens'>,
  ): Promise<Samples> {
    const { objective, mesh } = this;
    const prompts: Prompts = {
      examples: items.map(({ index }) => from.get(index)),
      ids: items.map(({ id }) => id),
      places: items.map(({ index }) => from.placeOf?.(index)),
      ...{ step, isTraining: step > 0, microBatchTokens },
      signals: this.signals,
      balances: step > 0 && this.#routerAuxLoss !== 0,
    };
    const samples = await this.#awaited(async () => {
      const given = samplesIn(await objective.sample?.(prompts, this.#prepared), items.length);
      if (given) return given;
      const form = 'with Int32Arrays `tokens` and `labels` of one length, and any `boundaries` from 0 to that length';
      const other = '{ examples } with a list of those for each';
      throw misbehaves(
        objective,
        `must return an example for each of the ${items.length} given to \`sample\`, ${form}; or ${other}`,
      );
    });
    const hash = new ExampleHash();
    for (const example of samples.examples.flat()) hash.add(example);
    const counts = [samples.leftOut, samples.withoutSignal === undefined, samples.examples.map(({ length }) => length)];
    const hashes = exchangeJson(mesh.world, 'the samples', `${hash.digest()} ${counts}`);
    const odd = hashes.findIndex((one) => one !== hashes[0]);
    if (odd < 0) return samples;
    throw misbehaves(objective, `gave rank ${odd} other samples than rank 0; key its random numbers by the \`ids\``);
  }

  /** Runs this rank's microbatch of a wave, and completes the loss. */
  lossOf(
    items: readonly BatchItem[],
    examples: Examples,
    how: Pick<MicrobatchSetup, 'isTraining' | 'onExpertCounts' | 'window'>,
  ): WaveLoss {
    const { model, objective } = this;
    const context = this.mesh.lossContext();
    const balancesBy = how.isTraining && this.#routerAuxLoss !== 0 ? objective.unit : undefined;
    const microbatch = new Microbatch(items, examples, { ...how, model, mesh: this.mesh, context, balancesBy });
    try {
      return scope(() => {
        const { sum, count, report } = this.#guarded(() => this.#localLoss(microbatch));
        const loss = context.complete(sum, count, { report });
        const names = Object.keys(report);
        const keys = names.flatMap((name) => new Array<string>(context.statistics.size).fill(name));
        return { loss, terms: ops.concat(names.map((name) => loss.rankSums(name))), keys };
      });
    } finally {
      microbatch.balancingLoss?.dispose();
    }
  }

  [Symbol.dispose](): void {
    (this.#prepared as Partial<Disposable> | undefined)?.[Symbol.dispose]?.();
    for (const other of this.#lent.splice(0)) other[Symbol.dispose]();
  }

  #localLoss(microbatch: Microbatch): { sum: Tensor; count: number; report: Record<string, Tensor> } {
    const { objective } = this;
    const { sum: own, count, figures = {} } = checkLoss(objective, objective.loss(microbatch, this.#prepared));
    microbatch.joinOtherRanks();
    const { balancingLoss, device } = microbatch;
    const report: Record<string, Tensor> = { loss: own, ...termsOf(figures, device) };
    if (objective.unit !== 'target')
      report.targets = tensor(addInOrder(microbatch.targetCounts), { dtype: 'f64', device });
    if (!balancingLoss) return { sum: own, count, report };
    const dtype = own.dtype === 'f64' ? 'f64' : 'f32';
    const balancing = ops.cast(ops.mul(balancingLoss, this.#routerAuxLoss), dtype);
    return { sum: ops.add(ops.cast(own, dtype), balancing), count, report };
  }

  async #measure(
    surroundings: Surroundings,
    ...[compute, options = {}]: Parameters<Preparation['measure']>
  ): ReturnType<Preparation['measure']> {
    checkOptions('measure', options, ['keepAs']);
    if (options.keepAs !== undefined && !/^[\w-]+$/.test(options.keepAs))
      throw misbehaves(this.objective, 'must give `keepAs` a name of letters, digits, _ and -');
    const ofWave: MeasureWave = (wave, examples) =>
      this.#measureWave(wave[this.mesh.batches.rank] ?? [], examples, compute);
    const values = await surroundings.measureAll(ofWave, options.keepAs);
    return ({ source, examples, device }) => {
      const found = examples.flatMap(({ index }) => {
        const own = values.get(source)?.get(index);
        if (own) return own;
        throw misbehaves(this.objective, 'asks for measured values of its samples, which were not measured');
      });
      return tensor(Float32Array.from(found), { device });
    };
  }

  /** For each example of the whole wave, a value for each of its sequences. */
  #measureWave(
    items: readonly BatchItem[],
    examples: Examples,
    compute: (microbatch: Microbatch) => Tensor,
  ): number[][] {
    const { model, mesh, objective } = this;
    const own = evaluating(model.model, () => {
      const microbatch = new Microbatch(items, examples, {
        model,
        mesh,
        context: mesh.lossContext(),
        isTraining: false,
      });
      const [values, sequences] = [compute(microbatch), microbatch.batch.exampleIds.length];
      if (!(values instanceof Tensor && values.size === sequences))
        throw misbehaves(objective, `must measure a value for each of ${sequences} sequences, but gave ${values}`);
      microbatch.joinOtherRanks();
      // JSON has no NaN and no infinity.
      const left = Array.from(values.toArray(), String);
      return microbatch.examples.map((example) => left.splice(0, example.sequences));
    });
    return exchangeJson(mesh.batches, 'measured values', own).flatMap((all) => all.map((values) => values.map(Number)));
  }

  /** Runs the objective's code. If it throws on one rank, the others do not wait for that one. */
  #guarded<T>(body: () => T): T {
    return abandonOnError(this.mesh.world, () => inStage('objective', body));
  }

  async #awaited<T>(body: () => T | Promise<T>): Promise<T> {
    try {
      return await body();
    } catch (error) {
      // All ranks have agreed to stop, and can still save.
      if (error instanceof Interrupted || error instanceof RolloutError) throw error;
      if (error instanceof ShardlineError && USERS_MISTAKES.includes(error.code)) {
        abandon(this.mesh.world, error);
        throw error;
      }
      return this.#guarded(() => {
        throw error;
      });
    }
  }
}
