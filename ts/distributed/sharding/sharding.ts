import { checkOptions, ShardlineError } from '../../native/index.js';
import { Experts } from '../../nn/layers/experts.js';
import { SpreadEmbedding } from '../../nn/layers/spread-embedding.js';
import { type AnyModule, assignPaths, INTERCEPTOR, parametersOutside } from '../../nn/module.js';
import type { DeviceChoice, Parameter } from '../../nn/parameter.js';
import { isRecording, noGrad } from '../../tensor/autograd/grad-mode.js';
import { scope } from '../../tensor/index.js';
import { AllToAllDispatcher } from '../experts/expert-dispatch.js';
import { OrderedDispatcher } from '../experts/ordered-dispatch.js';
import { abandonOnError, inStage } from '../job/failure.js';
import type { Group } from '../job/group.js';
import { ensureKernelsAgreed } from '../kernel-agreement.js';
import { LossContext } from '../loss/loss-context.js';
import { type Lane, nameOf, Pass } from '../loss/pass.js';
import type { ScopedGroup } from '../loss/scoped-group.js';
import { checkMeshGroups, type MeshGroups, ownedExperts } from '../mesh.js';
import { setBundle } from './bundles.js';
import { fetchRows, ownedRows } from './fetch-rows.js';
import { type KeepWhole, keepsWeights } from './keep-whole.js';
import { checkOffload, type Offload, offloadActivations, offloadOfParameters } from './offload.js';
import { leaveToFirstReplica, outsideWindows, setReplicas, sumOverReplicas } from './replicas.js';
import { checkReproducible, checkSameProcessors } from './reproducible.js';
import type { UnitPart } from './whole-unit.js';

/** Options of `shard`. */
export interface ShardOptions {
  /**
   * The modules whose parameters are gathered together, in the order in which they run. List one twice if it runs
   * twice. Parameters outside all units stay gathered for the whole pass.
   */
  units?: readonly AnyModule[];
  /** Other groups for some expert layers than the mesh's. `index` counts the model's expert layers. */
  expertGroups?: (layer: Experts, index: number) => Pick<MeshGroups, 'expert' | 'expertShards'>;
  /** Seeds the parameters that have no values yet. */
  seed?: number;
  /** Where the shards go; by default where the values are, or else on the default device. */
  device?: DeviceChoice;
  /**
   * What lives in the host's memory, for a model on a GPU. `'activations'` recomputes each unit, and moves its first
   * argument. With either of the others, shards, gradients and the optimizer's state are CPU tensors.
   */
  offload?: readonly Offload[];
}

/** A model whose parameters are spread over ranks. Each rank keeps only its shards, and gathers a unit to run it. */
export class ShardedModel<M extends AnyModule = AnyModule> implements Disposable {
  /** @internal The same on all ranks. Whoever accumulates the gradients sees to their part of it. */
  keepsWhole: KeepWhole = 'none';
  readonly #units: readonly AnyModule[];
  readonly #shardGroups = new Map<Parameter, Group>();
  /** Those that a pass has collectives in. */
  readonly #groups = new Set<Group>();
  readonly #outer: readonly Lane[];
  readonly #inner: readonly Lane[];
  #pass: Pass | undefined;
  readonly #recordedIn = new WeakSet<LossContext>();

  /** @internal */
  constructor(
    /** The module that was sharded. */
    readonly model: M,
    /** The groups that it is spread over. */
    readonly mesh: MeshGroups,
    options: ShardOptions = {},
  ) {
    checkOptions('shard', options, ['units', 'expertGroups', 'seed', 'device', 'offload']);
    checkOffload(options.offload ?? []);
    checkMeshGroups(mesh);
    assignPaths(model);
    this.#units = [...(options.units ?? [])];
    checkUnits(model, this.#units);
    this.#place(options);
    if (options.offload?.includes('activations')) offloadActivations(this.#units);
    if (mesh.reproducible) checkSameProcessors(mesh.data, this.parameters());
    if (this.parameters().some(({ device }) => device === 'cuda'))
      for (const group of [mesh.data, mesh.tensor]) if (group) ensureKernelsAgreed(group);
    const outside = parametersOutside(model, this.#units);
    this.#outer = this.#lanes([{ position: 0, name: 'the parameters outside all units', parameters: outside }]);
    this.#inner = this.#lanes(
      this.#units.map((unit, position) => {
        const parameters = unit.parameters().filter((parameter) => !outside.includes(parameter));
        return { position, name: nameOf(unit), parameters };
      }),
    );
    for (const unit of this.#units) unit[INTERCEPTOR] = (run) => (this.#pass ? this.#pass.runUnit(unit, run) : run());
  }

  /** The model's parameters, each of which holds this rank's shard. */
  parameters(): Parameter[] {
    return this.model.parameters();
  }

  /**
   * Runs `body`, which calls the model or any of its units. Every rank must call this, even one with nothing to run.
   * If it throws on one rank, it throws on all.
   */
  forward<T>(context: LossContext, body: (model: M) => T): T {
    return this.#forward(context, body, keepsWeights(this.keepsWhole));
  }

  /** @internal Like `forward`, for a pass that has no loss. With `keeps`, it leaves what it gathers with the parameters. */
  infer<T>(body: (model: M) => T, keeps: boolean): T {
    using context = new LossContext({ slots: [...this.#groups], coordinator: this.mesh.data });
    return noGrad(() => this.#forward(context, body, keeps));
  }

  #forward<T>(context: LossContext, body: (model: M) => T, keeps: boolean): T {
    return abandonOnError(context.coordinator, () => {
      context.requireOpen();
      if (this.#pass) throw new ShardlineError('state', "a sharded model's forward() cannot be called inside itself");
      if (this.mesh.reproducible && isRecording()) this.#requireFirstPass(context);
      this.#pass = new Pass(context, this.#units, keeps);
      try {
        // The backward pass meets these two in reverse.
        this.#forReplicas(context, sumOverReplicas);
        const result = this.#pass.run(this.#outer, this.#inner, () =>
          inStage('model', () => scope(() => body(this.model))),
        );
        this.#forReplicas(context, leaveToFirstReplica);
        return result;
      } finally {
        this.#pass = undefined;
      }
    });
  }

  /** Frees the parameters. */
  dispose(): void {
    this.model.dispose();
  }

  /** Calls `dispose`, for `using`. */
  [Symbol.dispose](): void {
    this.dispose();
  }

  /** Each pass has reductions of its own, which would interleave the microbatches of a wave. */
  #requireFirstPass(context: LossContext): void {
    if (this.#recordedIn.has(context)) {
      const fix = 'put all of a microbatch into one forward(), or run the others under noGrad';
      throw new ShardlineError(
        'unsupported',
        `a reproducible mesh allows one forward() with gradients for each loss; ${fix}`,
      );
    }
    this.#recordedIn.add(context);
  }

  #forReplicas(context: LossContext, change: typeof sumOverReplicas): void {
    if (!isRecording() || (this.mesh.replicas?.size ?? 1) === 1) return;
    context.alwaysRun(outsideWindows((gradients) => change(this.parameters(), gradients)));
  }

  #place({ expertGroups = () => this.mesh, seed, device, offload: parts }: ShardOptions): void {
    const offload = offloadOfParameters(parts);
    const { data, shards = data, replicas, tensor, reproducible } = this.mesh;
    this.#groups.add(data).add(shards);
    const place = (parameter: Parameter, group: Group, rows = parameter.rows): void => {
      if (group.size > 1 && parameter.dtype === 'f64' && parameter.trainable) {
        const fix = 'store it in f32, or freeze it';
        throw new ShardlineError('dtype', `${parameter} is f64, but gradients are reduced over ranks in f32; ${fix}`);
      }
      const counted = !replicas?.rank && (!tensor?.rank || parameter.rows !== undefined);
      parameter.place({ seed, device, rows, rank: group.rank, ranks: group.size, counted, reproducible, offload });
      this.#shardGroups.set(parameter, group);
      setReplicas(parameter, replicas);
    };
    const layers = this.model.modules().filter((module) => module instanceof Experts);
    for (const [index, layer] of layers.entries()) {
      const { expert, expertShards } = expertGroups(layer, index);
      checkExpertGroups(layer, { data: shards, expert, expertShards });
      const groups = { data, expert, expertShards, reproducible };
      checkReproducible(groups);
      this.#groups.add(expert).add(expertShards);
      const rows = ownedExperts(layer.count, expert.size, expert.rank);
      for (const parameter of layer.parameters()) place(parameter, expertShards, rows);
      if (expert.size === 1) continue;
      const scopeOf = (group: Group): ScopedGroup => this.#context().slotOf(group);
      layer.dispatcher = reproducible
        ? new OrderedDispatcher(layer, groups, scopeOf)
        : new AllToAllDispatcher(expert, layer.path, () => scopeOf(expert));
    }
    // Only a gathered weight's gradient is added in the order that a reproducible run needs.
    const spreads = shards.size > 1 && !reproducible;
    for (const table of spreads ? this.model.modules().filter((module) => module instanceof SpreadEmbedding) : []) {
      place(table.weight, shards.subgroup([shards.rank]), ownedRows(table, shards.size, shards.rank));
      table.fetch = (ids) => fetchRows(table, ids, this.#context().slotOf(shards));
    }
    for (const parameter of this.parameters()) if (!this.#shardGroups.has(parameter)) place(parameter, shards);
  }

  #context(): LossContext {
    if (this.#pass) return this.#pass.context;
    throw new ShardlineError(
      'state',
      "experts and tables that are spread over ranks run only within the sharded model's forward()",
    );
  }

  /** A group of one rank has nothing to gather or reduce: its parameters are whole, unless they are offloaded. */
  #lanes(units: readonly UnitPart[]): Lane[] {
    const [lanes, bundled] = [new Map<string, Lane>(), new Set<Parameter>()];
    for (const unit of units) {
      const groupOf = (parameter: Parameter): Group => this.#shardGroups.get(parameter) ?? this.mesh.data;
      for (const [members, group] of new Map(
        unit.parameters.map(groupOf).map((group) => [String(group.ranks), group]),
      )) {
        const parameters = unit.parameters.filter((one) => String(groupOf(one).ranks) === members);
        const firstHere = parameters.filter((one) => !bundled.has(one));
        setBundle(firstHere, group);
        for (const one of firstHere) bundled.add(one);
        const travelling = parameters.filter((one) => group.size > 1 || one.isOffloaded);
        if (travelling.length === 0) continue;
        const lane = lanes.get(members) ?? { group, parts: [] };
        lane.parts.push({ ...unit, parameters: travelling });
        lanes.set(members, lane);
      }
    }
    return [...lanes.values()];
  }
}

function checkUnits(model: AnyModule, units: readonly AnyModule[]): void {
  const modules = new Set(model.modules());
  if ([...modules].some((module) => module[INTERCEPTOR])) {
    throw new ShardlineError('state', 'this model is sharded already; build it again to shard it another way');
  }
  for (const [position, unit] of units.entries()) {
    if (!modules.has(unit)) throw new ShardlineError('argument', `unit ${position} is not a module of the model`);
    const nested = unit.modules().find((module) => module !== unit && units.includes(module));
    if (nested) throw new ShardlineError('argument', `the unit ${nameOf(nested)} lies inside the unit ${nameOf(unit)}`);
  }
}

/** With any other groups, some ranks' rows would be missing from an expert's gradient, or count twice. */
function checkExpertGroups(layer: Experts, { data, expert, expertShards }: MeshGroups): void {
  const inData = [...expert.ranks, ...expertShards.ranks].every((rank) => data.ranks.includes(rank));
  const shared = expert.ranks.filter((rank) => expertShards.ranks.includes(rank));
  if (inData && shared.length === 1 && expert.size * expertShards.size === data.size) return;
  const groups = `the expert group [${expert.ranks}] and the expert shards [${expertShards.ranks}] of ${nameOf(layer)}`;
  throw new ShardlineError(
    'argument',
    `${groups} must be a row and a column of a grid of the data group [${data.ranks}]`,
  );
}

/** Spreads a model over a mesh. Parameters without values get only their own shard, from their initializer. */
export function shard<M extends AnyModule>(model: M, mesh: MeshGroups, options?: ShardOptions): ShardedModel<M> {
  return new ShardedModel(model, mesh, options);
}
