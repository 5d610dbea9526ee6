import type { Group } from '../distributed/job/group.js';
import { checkOptions, messageOf, native, ShardlineError, type ShardResult, type StepGroup } from '../native/index.js';
import type { Parameter } from '../nn/parameter.js';
import { Gradients, Owned, scope, Tensor } from '../tensor/index.js';
import { detachSnapshots } from '../tensor/snapshots.js';
import { Coverage } from './coverage.js';
import { firstSlots } from './custom/blocks.js';
import type { Job } from './custom/pieces.js';
import { rehearse } from './custom/rehearsal.js';
import { checkAmount, type ParameterGroup, type ParameterGroupOptions, resolveGroups } from './groups.js';
import { HeldStates } from './held-states.js';
import { SharedBlocks } from './shared-blocks.js';
import { layoutOf } from './slot-layout.js';
import {
  checkCoverage,
  checkForm,
  checkState,
  exportPart,
  exportWhole,
  importTensor,
  mapTensors,
  type ParameterState,
  type StateForm,
  tensorsOf,
} from './state.js';

/** Options of `Optimizer`. */
export interface OptimizerOptions {
  /** All ranks that hold a part of any parameter. Each lists the same groups and takes every step. */
  group?: Group | undefined;
  /** Clips by the whole model's norm, in the groups that have no `clip` of their own. */
  clipNorm?: number | undefined;
  /** Makes it an error to leave a trainable parameter of this model out of the groups. */
  model?: { parameters(): Parameter[] };
}

/** Options of one step. */
export interface StepOptions {
  /** Stands in for every group's learning rate in this step. */
  lr?: number;
  /** Multiplies the learning rates, as a schedule's `factor` does. */
  lrFactor?: number;
}

/** What a step found and did. */
export interface StepResult {
  /** The norm over all groups and ranks, after `scale` and before clipping. */
  readonly gradNorm: number;
  /** False, on all ranks alike, when the norm is not finite. Then nothing was changed. */
  readonly applied: boolean;
}

interface Member {
  readonly group: ParameterGroup;
  readonly parameter: Parameter;
}

interface Plan {
  readonly request: StepGroup[];
  /** In the order of the request's shards. */
  readonly jobs: Job[];
}

/** After these, another rank may have taken a step that this one did not. */
const DIVIDING_FAILURES: readonly string[] = ['transport', 'internal'];

const A_STEP = 'an optimizer step';

const isCustom = ({ group }: Job): boolean => group.algorithm.update !== undefined;

/** A request that votes and finds the clipping factors as `request` will, but has no formula and no state to write. */
const withoutUpdates = (request: readonly StepGroup[]): StepGroup[] =>
  request.map(({ lr, clip, shards }) => ({
    algorithm: { name: 'rehearsal', customSlots: [] },
    lr,
    clip,
    masters: false,
    shards: shards.map((shard) => ({ ...shard, steps: 0, state: undefined })),
  }));

/** Updates sharded or whole parameters. A step is all or nothing. */
export class Optimizer extends Owned {
  /** In the order in which they were given. */
  readonly groups: readonly ParameterGroup[];
  readonly #ranks: Group | undefined;
  readonly #coverage: Coverage;
  readonly #sharedBlocks: SharedBlocks;
  readonly #states = new HeldStates();
  #failure: unknown;

  constructor(groups: readonly ParameterGroupOptions[], options: OptimizerOptions = {}) {
    checkOptions('Optimizer', options, ['group', 'clipNorm', 'model']);
    const resolved = resolveGroups(groups, options.clipNorm, options.model?.parameters() ?? []);
    super();
    this.groups = resolved;
    this.#ranks = options.group && options.group.size > 1 ? options.group : undefined;
    this.#sharedBlocks = new SharedBlocks(this.#ranks);
    this.#coverage = new Coverage(
      resolved.flatMap((group) => group.parameters),
      options.group,
    );
  }

  /** False after a failure that may have left ranks at different steps. Only `loadState` mends that. */
  get consistent(): boolean {
    return this.#failure === undefined;
  }

  /** Updates each parameter that has a gradient on any rank. The gradients are only read. */
  step(gradients: Gradients, options: StepOptions = {}): StepResult {
    this.#exchange(() => this.#coverage.count());
    return scope(() => {
      const plan = this.#orRefuse(() => this.#plan(gradients, options));
      const writeCustom = this.#prepare(plan, gradients.scale);
      const { norm, shards } = this.#exchange(() =>
        native.optimizerStep(this.#ranks?.handle, plan.request, gradients.scale),
      );
      const updated = plan.jobs.flatMap((job, index) => (shards[index] ? this.#advance(job, shards[index]) : []));
      try {
        writeCustom?.();
      } finally {
        for (const parameter of updated) {
          parameter.markWritten(A_STEP);
          this.#states.markWritten(parameter, A_STEP);
        }
      }
      return { gradNorm: norm, applied: Number.isFinite(norm) };
    });
  }

  /** Views of this rank's padded state, which the next step makes stale. A parameter has none until its first update. */
  stateOf(parameter: Parameter): ParameterState | undefined {
    if (!this.#members().some((member) => member.parameter === parameter)) {
      throw new ShardlineError('argument', `stateOf: ${parameter} is in none of this optimizer's groups`);
    }
    return this.#states.view(parameter);
  }

  /** A copy of all state, by path. For the unsharded form every rank must call this, and each gets the whole. */
  exportState(form: StateForm = 'unsharded'): Map<string, ParameterState> {
    checkForm(form);
    this.#requireConsistent('exportState');
    const members = this.#membersByPath();
    const stateful = [...members.values()].map(({ parameter }) => parameter).filter((one) => this.#states.get(one));
    if (form === 'unsharded') checkCoverage(stateful, this.#ranks);
    return scope(() => {
      const exported = new Map<string, ParameterState>();
      for (const [path, { group, parameter }] of members) {
        const copy = (values: Tensor, slot?: string): Tensor => {
          const layout = layoutOf(parameter, group.algorithm.blocks, slot);
          if (form === 'sharded') return exportPart(values, layout);
          return exportWhole(values, layout, parameter.region.counted, this.#ranks);
        };
        const state = this.#states.get(parameter);
        if (state) exported.set(path, mapTensors(state, copy));
      }
      return exported;
    });
  }

  /** Replaces all state with a copy of this rank's part of `states`, or throws and changes nothing. */
  loadState(states: ReadonlyMap<string, ParameterState>, form: StateForm = 'unsharded'): void {
    checkForm(form);
    if (!(states instanceof Map)) throw new ShardlineError('argument', 'loadState: give a Map from paths to states');
    const members = this.#membersByPath();
    const checked = [...states].map(([path, state]) => {
      const member = members.get(path);
      if (!member) throw new ShardlineError('argument', `loadState: there is state for ${path}, which is in no group`);
      checkState(state, member.parameter, member.group, form);
      return { ...member, state };
    });
    scope(() => {
      const loaded = new Map<Parameter, ParameterState>();
      for (const { group, parameter, state } of checked) {
        const copy = (source: Tensor, slot?: string): Tensor =>
          importTensor(source, layoutOf(parameter, group.algorithm.blocks, slot), parameter.shard.device, form);
        loaded.set(parameter, mapTensors(state, copy));
      }
      this.adoptStates(loaded);
    });
  }

  /** @internal The padded state itself, for a record. */
  heldStates(): ReadonlyMap<Parameter, ParameterState> {
    this.#requireNotFreed();
    this.#requireConsistent('capture');
    return this.#states.all;
  }

  /** @internal Takes over padded state that has been checked. */
  adoptStates(states: Map<Parameter, ParameterState>): void {
    for (const tensor of [...states.values()].flatMap(tensorsOf)) tensor.keep();
    this.release();
    for (const [parameter, state] of states) this.#states.set(parameter, state);
    this.#failure = undefined;
  }

  /** @internal */
  protected override release(): void {
    this.#states.clear();
  }

  #requireNotFreed(): void {
    if (this.disposed) throw new ShardlineError('freed', 'the optimizer was used after it was freed');
  }

  #members(): Member[] {
    this.#requireNotFreed();
    return this.groups.flatMap((group) => group.parameters.map((parameter) => ({ group, parameter })));
  }

  #membersByPath(): Map<string, Member> {
    const members = new Map<string, Member>();
    for (const member of this.#members()) {
      const { path } = member.parameter;
      if (members.has(path)) {
        const fix = 'put all parameters under one module';
        throw new ShardlineError('argument', `state is stored by path, but two parameters are at "${path}"; ${fix}`);
      }
      members.set(path, member);
    }
    return members;
  }

  #requireConsistent(op: string): void {
    if (this.consistent) return;
    const problem = `an earlier step failed, so ranks may disagree (${messageOf(this.#failure)})`;
    throw new ShardlineError('state', `${op}: ${problem}; go on from a checkpoint`, { cause: this.#failure });
  }

  #exchange<T>(collective: () => T): T {
    try {
      return collective();
    } catch (error) {
      if (error instanceof ShardlineError && DIVIDING_FAILURES.includes(error.code)) this.#failure = error;
      throw error;
    }
  }

  /** Does what must come between knowing the clipping factors and writing. Returns what writes programs' algorithms. */
  #prepare({ request, jobs }: Plan, scale: number): (() => void) | undefined {
    const [mayShare, hasCustom] = [this.#sharedBlocks.mayBeAmong(jobs), jobs.some(isCustom)];
    if (!mayShare && !hasCustom) return undefined;
    const { shards } = this.#exchange(() => native.optimizerStep(this.#ranks?.handle, withoutUpdates(request), scale));
    const due = jobs.flatMap((job, index) => (shards[index] ? { ...job, factor: shards[index].factor } : []));
    if (mayShare) {
      const edges = this.#exchange(() => this.#sharedBlocks.fetch(jobs, due));
      for (const [index, shard] of request.flatMap((group) => group.shards).entries())
        shard.edges = edges.get((jobs[index] as Job).parameter)?.handle;
    }
    return hasCustom ? this.#rehearse(due.filter(isCustom), jobs) : undefined;
  }

  /**
   * Runs every program's algorithm without writing, and returns what writes. An algorithm may keep what it is given, so
   * it gets views that go stale.
   */
  #rehearse(due: readonly Job[], jobs: readonly Job[]): () => void {
    for (const job of due) job.state = this.#states.view(job.parameter) ?? job.state;
    const write = this.#exchange(() => rehearse(this.#ranks, due, jobs));
    return () => {
      for (const job of due) job.state = this.#states.view(job.parameter);
      try {
        write();
      } catch (error) {
        this.#failure = error;
        throw error;
      }
    };
  }

  /** A rank that cannot take the step still joins its exchange, so that no peer waits or goes on alone. */
  #orRefuse<T>(prepare: () => T): T {
    try {
      return prepare();
    } catch (error) {
      const code = error instanceof ShardlineError ? error.code : 'argument';
      if (this.#ranks) native.refuseOptimizerStep(this.#ranks.handle, code, messageOf(error));
      throw error;
    }
  }

  #plan(gradients: Gradients, options: StepOptions): Plan {
    this.#requireConsistent('step');
    checkOptions('step', options, ['lr', 'lrFactor']);
    this.#checkGradients(gradients);
    const factor = checkAmount("the gradients' scale", gradients.scale);
    const lrFactor = checkAmount('lrFactor', options.lrFactor ?? 1);
    const jobs: Job[] = [];
    const request = this.groups.map((group): StepGroup => {
      const { algorithm, clip, masterWeights } = group;
      const lr = checkAmount('the learning rate', options.lr ?? group.lr) * lrFactor;
      const trainable = group.parameters.filter((parameter) => parameter.trainable);
      const shards = trainable.map((parameter) => {
        const [state, gradient] = [this.#states.get(parameter), gradients.sums.peek(parameter.leaf)];
        // The native step keeps the blocks of a built-in algorithm, and knows nothing of a program's.
        const [blocks, coded] = algorithm.update ? [algorithm.blocks] : [undefined, algorithm.blocks];
        const first = blocks && !state ? { step: 0, slots: firstSlots(parameter, blocks) } : undefined;
        jobs.push({ group, parameter, state: state ?? first, gradient, factor, lr, step: (state?.step ?? 0) + 1 });
        const slots = blocks ? [] : algorithm.slots.flatMap((name) => state?.slots[name]?.handle ?? []);
        return {
          path: parameter.path,
          weight: parameter.shard.handle,
          length: parameter.region.length,
          counted: parameter.region.counted || !this.#ranks,
          gradient: gradient?.handle,
          steps: state?.step ?? 0,
          state: state && { slots, master: state.master?.handle },
          lead: coded && parameter.region.start % coded.size,
        };
      });
      return { algorithm: algorithm.spec, lr, clip, masters: masterWeights, shards };
    });
    detachSnapshots();
    return { request, jobs };
  }

  #checkGradients(gradients: Gradients): void {
    if (!(gradients instanceof Gradients)) throw new ShardlineError('argument', 'step: give it a Gradients');
    const unclaimed = new Set(gradients.sums.keys());
    for (const { group, parameter } of this.#members()) {
      if (unclaimed.delete(parameter.leaf) && !parameter.trainable) {
        throw new ShardlineError('argument', `step: ${parameter} is frozen, but has a gradient`);
      }
      if (!parameter.trainable) continue;
      this.#coverage.check(parameter);
      if (group.algorithm.matrices && parameter.shape.length < 2) {
        const problem = `${group.algorithm.name} takes matrices, but ${parameter} has none`;
        throw new ShardlineError('argument', `step: ${problem}; put it in a group with another algorithm`);
      }
    }
    for (const leaf of unclaimed) if (leaf.isIntermediate) unclaimed.delete(leaf);
    if (unclaimed.size === 0) return;
    throw new ShardlineError(
      'argument',
      `step: ${unclaimed.size} of the gradients belong to nothing in this optimizer's groups, or to an older ` +
        'placement; list every trainable parameter, or remove a gradient with set(variable, undefined)',
    );
  }

  /** Counts the step, and adopts the state that a first one made. */
  #advance({ group, parameter, state: before, step }: Job, { created }: ShardResult): Parameter {
    const made = created?.slots.map((handle, index) => [group.algorithm.slots[index], new Tensor(handle)]) ?? [];
    const master = created?.master === undefined ? before?.master : new Tensor(created.master);
    const state = { step, slots: { ...before?.slots, ...Object.fromEntries(made) }, master };
    for (const tensor of tensorsOf(state)) tensor.keep();
    this.#states.set(parameter, state);
    return parameter;
  }
}
