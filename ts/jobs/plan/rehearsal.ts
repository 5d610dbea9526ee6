// Runs the trainer's own step as the first rank of a job, on a meta device, and sees what that takes.

import { setImmediate } from 'node:timers/promises';
import { tokensIn } from '../../data/waves.js';
import { type Collective, MetaGroup } from '../../distributed/job/meta-group.js';
import { addInOrder } from '../../distributed/loss/counts.js';
import type { Mesh } from '../../distributed/mesh.js';
import { keepsGradients, keepsWeights } from '../../distributed/sharding/keep-whole.js';
import { evaluating } from '../../models/generation/generate.js';
import { Sampler } from '../../models/generation/sampler.js';
import type { PretrainedDecoder } from '../../models/pretrained.js';
import { shardDecoder } from '../../models/sharded/sharded-decoder.js';
import { native, ShardlineError } from '../../native/index.js';
import { Nf4Weight } from '../../nn/adapters/quantized.js';
import { constant } from '../../nn/initializers.js';
import { MixtureOfExperts } from '../../nn/layers/experts.js';
import type { SpreadEmbedding } from '../../nn/layers/spread-embedding.js';
import type { Parameter } from '../../nn/parameter.js';
import type { Objective } from '../../objectives/objective.js';
import { PreparedObjective, type Surroundings } from '../../objectives/prepared.js';
import type { TrainSettings } from '../../options/options.js';
import { Gradients, memoryUse, scope, setMemoryLimit, useMetaDevice } from '../../tensor/index.js';
import { zeros } from '../../tensor/ops/general.js';
import { ExpertCounts } from '../../tensor/ops/support/expert-counts.js';
import { DTYPE_BYTES, type Tensor } from '../../tensor/tensor.js';
import { rehearseAnswers } from '../../trainer/answers.js';
import { addWave } from '../../trainer/score.js';
import { StepRunner } from '../../trainer/step-runner.js';
import { makeMesh } from '../setup/mesh.js';
import { offloadOfOthers } from '../setup/other-models.js';
import { type Account, Ledger, type Term } from './ledger.js';
import type { Sample } from './workload.js';

/** So that no schedule's warm-up is too long for the run. */
const STEPS = 2 ** 30;

/** A run's settings, with its number of ranks and hosts. */
export type Run = TrainSettings & { readonly ranks: number; readonly hosts: number };

export const offloads = ({ device, offload }: Run): boolean => device === 'cuda' && offload !== undefined;

export interface Rehearsal {
  /** It has no values yet, and serves only once. */
  readonly decoder: PretrainedDecoder;
  /** Likewise, by their names, the other models that its objective may load. */
  readonly others: ReadonlyMap<string, PretrainedDecoder>;
  readonly run: Run;
  readonly objective: Objective;
  readonly sample: Sample;
  readonly usesNccl: boolean;
  /** That of a host or a GPU, if it is known. */
  readonly memoryLimit?: number;
  /** Whether all rows go to this rank's experts, as far as they can. Otherwise routers are balanced. */
  readonly isCrowded?: boolean;
}

type Route = 'gathers' | 'reductions' | 'experts' | 'context' | 'replicas';

export interface StepCost extends Account {
  /** The most bytes of offloaded tensors that a rank holds. */
  readonly offloaded: number;
  /** Bytes that a rank sends in a step. */
  readonly sent: Readonly<Record<Route | 'total', number>>;
}

/** What a step uses each kind of collective for. */
const PURPOSES: Record<Collective['kind'], { route: Route; inputs?: Term; outputs?: Term }> = {
  gather: { route: 'gathers', outputs: 'gathered' },
  reduceScatter: { route: 'reductions', inputs: 'gathered' },
  allToAll: { route: 'experts' },
  tokenRows: { route: 'context' },
  allReduce: { route: 'replicas', outputs: 'gradients' },
};

/** Keeps the books of a rehearsal. */
class Observer {
  readonly #sent = { gathers: 0, reductions: 0, experts: 0, context: 0, replicas: 0 };
  /** How many times an average step does what is running now. */
  #repeats = 0;
  /** Those of the microbatches so far, with their repeats. */
  #tokens = 0;

  /** By the storages of their shards. */
  parameters: ReadonlyMap<number, Parameter> = new Map();

  constructor(
    readonly ledger: Ledger,
    readonly keepWhole: Run['keepWhole'],
  ) {}

  begin(phase: Term, repeats: number, tokens = 0): void {
    this.ledger.phase = phase;
    this.#repeats = repeats;
    this.#tokens += repeats * tokens;
  }

  /** Rows travel by the token, and an average microbatch has fewer than the largest. */
  sentInStepOf(tokens: number): StepCost['sent'] {
    const [{ experts, context }, share] = [this.#sent, tokens / this.#tokens];
    const exact = { ...this.#sent, experts: experts * share, context: context * share };
    const sent = { ...exact, total: 0 };
    for (const { route } of Object.values(PURPOSES)) {
      sent[route] = Math.round(exact[route]);
      sent.total += sent[route];
    }
    return sent;
  }

  onCollective({ kind, sent, inputs, outputs, buffers }: Collective): void {
    const purpose = PURPOSES[kind];
    this.#sent[purpose.route] += sent * this.#timesInStep(purpose.route, inputs);
    if (purpose.inputs) this.ledger.label(purpose.inputs, inputs);
    if (purpose.outputs) this.ledger.label(purpose.outputs, outputs);
    this.ledger.label('scratch', buffers);
  }

  labelState({ optimizer, accumulator }: StepRunner, parameters: readonly Parameter[]): void {
    const [states, gradients] = [optimizer.heldStates(), accumulator.pending()];
    for (const parameter of parameters) {
      this.ledger.label('weights', [parameter.shard]);
      const state = states.get(parameter);
      this.ledger.label('masters', [state?.master]);
      this.ledger.label('optimizer', Object.values(state?.slots ?? {}));
      this.ledger.label('gradients', [gradients?.sums.peek(parameter.leaf)]);
    }
  }

  /** What is kept whole travels once in a step, and frozen weights only in the first. */
  #timesInStep(route: Route, inputs: readonly Tensor[]): number {
    const once = Math.sign(this.#repeats);
    if (route === 'reductions' && keepsGradients(this.keepWhole)) return once;
    const areWeights = inputs.some(({ storage }) => this.parameters.has(storage));
    if (!areWeights || !keepsWeights(this.keepWhole)) return this.#repeats;
    const bytesIn = (some: readonly Tensor[]): number =>
      addInOrder(some.map((one) => one.size * DTYPE_BYTES[one.dtype]));
    return (
      (once * bytesIn(inputs.filter(({ storage }) => this.parameters.get(storage)?.trainable))) / (bytesIn(inputs) || 1)
    );
  }
}

/** Leaves the optimizer with the state that any step but the first finds. */
function warmUp({ optimizer }: StepRunner, parameters: readonly Parameter[], observer?: Observer): void {
  const gradients = new Gradients();
  for (const parameter of parameters.filter(({ trainable }) => trainable)) {
    const gradient = zeros(parameter.shard.shape, { device: parameter.shard.device });
    observer?.ledger.label('gradients', [gradient]);
    gradients.set(parameter, gradient);
  }
  optimizer.step(gradients);
}

/** Has every token of every rank choose the first experts, of which this rank owns the most. */
function crowdFirstExperts({ experts, options }: MixtureOfExperts): void {
  const [{ dispatcher, count }, { topK }] = [experts, options.routing];
  const dispatch = dispatcher.dispatch.bind(dispatcher);
  dispatcher.dispatch = (sorted, compute) => {
    const counts = Array.from({ length: count }, (_, expert) => (expert < topK ? sorted.rows.dim(0) / topK : 0));
    return dispatch({ ...sorted, counts: new ExpertCounts(counts) }, compute);
  };
}

/** Has every rank ask this one for as many of a spread table's rows as it can. */
function crowdFirstRows(table: SpreadEmbedding): void {
  const [{ fetch }, [owned = 1]] = [table, table.weight.localShape];
  table.fetch = fetch && ((ids) => fetch(ids.map((_, row) => row % owned)));
}

/** Zeros take the memory of values that are read from a file. NF4's are packed from f32, which takes more. */
function startAsStored(decoder: PretrainedDecoder): void {
  for (const parameter of decoder.parameters())
    if (!(parameter instanceof Nf4Weight)) parameter.reset({ initializer: constant(0) });
}

/** What `prepare` finds in a rehearsal. It measures the sample's microbatches alone. */
function surroundingsOf({ decoder, others, run, sample }: Rehearsal, mesh: Mesh, observer?: Observer): Surroundings {
  const { examples, step, evaluation } = sample;
  const dataSets = new Map([[examples, step]]);
  if (evaluation) dataSets.set(evaluation.examples, [evaluation.microbatch]);
  return {
    ...{ decoder, out: run.out, isPlan: true, note() {}, warn() {}, loadBase: async () => undefined },
    async loadModel(name) {
      const other = others.get(name);
      if (!other) throw new ShardlineError('input', `${name} is neither a model's folder nor a module`);
      startAsStored(other);
      return Object.assign(shardDecoder(other, mesh, { device: run.device, offload: offloadOfOthers(run.offload) }), {
        model: other,
      });
    },
    async measureAll(compute) {
      observer?.begin('activations', 0);
      const valuesOf = (items: Sample['step'][number], from: Sample['examples']) => {
        const values = compute(Array(run.ranks).fill(items), from);
        return items.map(({ index }, at) => [index, values[at] ?? []] as const);
      };
      return new Map([...dataSets].map(([from, all]) => [from, new Map(all.flatMap((one) => valuesOf(one, from)))]));
    },
  };
}

/** Loads the model, prepares the objective, takes a step and evaluates. */
async function rehearse(rehearsal: Rehearsal, observer?: Observer): Promise<void> {
  const { decoder, others, run, objective, usesNccl, isCrowded } = rehearsal;
  const { ranks, hosts, device, seed, recompute, keepWhole, offload } = run;
  const world = new MetaGroup({ ranks, hosts, usesNccl, onCollective: (one) => observer?.onCollective(one) });
  const ownCores = Math.max(1, Math.floor((native.coreCount() * hosts) / ranks));
  const mesh = makeMesh({ ...run, threads: device === 'cpu' ? (run.threads ?? ownCores) : undefined }, world);
  const parameters = decoder.parameters();
  if (!run.fromScratch) startAsStored(decoder);
  using _ = {
    [Symbol.dispose]() {
      for (const one of [decoder, ...others.values()]) one.dispose();
    },
  };
  const model = shardDecoder(decoder, mesh, { seed, recompute, device, offload });
  if (keepWhole !== 'auto') model.keepsWhole = keepWhole;
  if (isCrowded && run.expertParallel > 1)
    for (const layer of decoder.modules()) if (layer instanceof MixtureOfExperts) crowdFirstExperts(layer);
  for (const table of decoder.input.sideTables) crowdFirstRows(table);
  if (observer) observer.parameters = new Map(parameters.map((one) => [one.shard.storage, one]));
  using prepared = new PreparedObjective(objective, { model, mesh }, run);
  observer?.begin('weights', 0);
  await prepared.prepare(surroundingsOf(rehearsal, mesh, observer));
  observer?.begin('scratch', 0);
  scope(() => stepAndEvaluate(prepared, rehearsal, observer));
}

function stepAndEvaluate(prepared: PreparedObjective, rehearsal: Rehearsal, observer?: Observer): void {
  const { decoder, run, sample, memoryLimit } = rehearsal;
  const [{ ranks, keepWhole }, parameters] = [run, decoder.parameters()];
  using runner = new StepRunner(prepared, sample.examples, run, STEPS);
  scope(() => warmUp(runner, parameters, observer));
  if (sample.sampling) {
    observer?.begin('activations', 0);
    using sampler = new Sampler(prepared.model, { cacheTokens: run.cacheTokens, recordsExperts: run.device !== 'cpu' });
    sampler.rehearse({ ...sample.sampling, memoryLimit });
  }

  const runWave = (microbatch: Sample['step'][number], repeats: number, isLast: boolean): void => {
    observer?.begin('activations', repeats, tokensIn(microbatch, sample.examples));
    runner.runWave(Array(ranks).fill(microbatch), isLast);
    observer?.labelState(runner, parameters);
  };
  const [[first = [], later], { microbatches }] = [sample.step, sample.workload];
  runWave(first, 1, !later);
  // Whole gradients last through a pass in the middle, while the last pass frees them as it goes.
  if (later && microbatches > 2 && keepsGradients(keepWhole)) runWave(later, 0, false);
  if (later) runWave(later, microbatches - 1, true);
  observer?.begin('scratch', 1);
  runner.finishStep(sample.step.flat());

  const { evaluation } = sample;
  if (!evaluation) return;
  observer?.begin('activations', 0);
  evaluating(decoder, () =>
    addWave(runner.prepared, Array(ranks).fill(evaluation.microbatch), evaluation.examples, []),
  );
  rehearseAnswers(runner.model, evaluation.examples, run);
}

/*
 * Note: no other code meets the meta device
 * A rehearsal awaits an objective's `prepare`, but nothing that it awaits does any input or output. So it is one chain of
 * microtasks, and as it starts from an empty queue, nothing can run in between. A tick comes only once that queue is
 * empty again, and ends a rehearsal that waits for anything else before the event loop turns.
 */
async function onMetaDevice<T>(run: Run, body: () => Promise<T>): Promise<T> {
  await setImmediate();
  using _ = offloads(run) ? useMetaDevice('cuda', 'cpu') : useMetaDevice(run.device);
  const waited = new Promise<never>((_, reject) => {
    process.nextTick(reject, new ShardlineError('internal', 'a rehearsal waited for the event loop'));
  });
  return await Promise.race([body(), waited]);
}

/** The most bytes of tensors that a rank holds, or undefined as soon as those exceed `limit`, or its offloaded ones `hostLimit`. */
export function tensorPeakOf(rehearsal: Rehearsal, limit: number, hostLimit?: number): Promise<number | undefined> {
  const { device } = rehearsal.run;
  return onMetaDevice(rehearsal.run, async () => {
    const { live } = memoryUse(device);
    setMemoryLimit(live + limit, device);
    if (offloads(rehearsal.run) && hostLimit !== undefined) setMemoryLimit(memoryUse('cpu').live + hostLimit, 'cpu');
    try {
      await rehearse(rehearsal);
    } catch (error) {
      if (error instanceof ShardlineError && error.code === 'out-of-memory') return undefined;
      throw error;
    }
    return memoryUse(device).peak - live;
  });
}

/** The same peak, with what it consists of and what is sent. It takes longer. */
export function stepCostOf(rehearsal: Rehearsal): Promise<StepCost> {
  const { decoder, run, sample } = rehearsal;
  return onMetaDevice(run, async () => {
    const { live } = memoryUse('cpu');
    using ledger = new Ledger(run.device, decoder.config.vocabularySize);
    const observer = new Observer(ledger, run.keepWhole);
    await rehearse(rehearsal, observer);
    const offloaded = offloads(run) ? memoryUse('cpu').peak - live : 0;
    return { ...ledger.account(), offloaded, sent: observer.sentInStepOf(sample.workload.stepTokens) };
  });
}
