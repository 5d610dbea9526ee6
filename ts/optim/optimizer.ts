import type { Group } from '../distributed/group.js';
import { messageOf, native, ShardlineError, type ShardResult, type StepGroup } from '../native/index.js';
import type { Parameter } from '../nn/parameter.js';
import { Gradients, Owned, scope, Tensor } from '../tensor/index.js';
import { refuseUnknown } from './algorithms.js';
import { applyCustom, type CustomUpdate, rehearse } from './custom-update.js';
import { checkAmount, type ParameterGroup, type ParameterGroupOptions, resolveGroups } from './groups.js';
import { detachSnapshots } from './snapshots.js';
import {
  checkCoverage,
  checkForm,
  checkState,
  exportTensor,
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
  /** Stands in for every group's rate in this step. */
  lr?: number;
  /** Multiplies the rates, as a schedule's `factor` does. */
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
  readonly jobs: CustomUpdate[];
}

/** After these, another rank may have taken a step that this one did not. */
const DIVIDING_FAILURES: readonly string[] = ['transport', 'internal'];

/** Updates sharded or whole parameters. A step is all or nothing, and has one collective. */
export class Optimizer extends Owned {
  /** In the order in which they were given. */
  readonly groups: readonly ParameterGroup[];
  readonly #ranks: Group | undefined;
  #states = new Map<Parameter, ParameterState>();
  #failure: unknown;

  constructor(groups: readonly ParameterGroupOptions[], options: OptimizerOptions = {}) {
    refuseUnknown('Optimizer', options, ['group', 'clipNorm', 'model']);
    const resolved = resolveGroups(groups, options.clipNorm, options.model?.parameters() ?? []);
    super();
    this.groups = resolved;
    this.#ranks = options.group && options.group.size > 1 ? options.group : undefined;
  }

  /** False after a failure that may have left ranks at different steps. Only `loadState` mends that. */
  get consistent(): boolean {
    return this.#failure === undefined;
  }

  /** Updates each parameter that has a gradient on any rank. The gradients are only read. */
  step(gradients: Gradients, options: StepOptions = {}): StepResult {
    const { request, jobs } = this.#planOrRefuse(gradients, options);
    detachSnapshots();
    let writing = false;
    try {
      const { norm, shards } = native.optimizerStep(this.#ranks?.handle, request, gradients.scale);
      writing = true;
      const updated = jobs.flatMap((job, index) => (shards[index] ? [this.#advance(job, shards[index])] : []));
      for (const job of updated) if (job.group.algorithm.update) applyCustom(job);
      return { gradNorm: norm, applied: Number.isFinite(norm) };
    } catch (error) {
      if (writing || (error instanceof ShardlineError && DIVIDING_FAILURES.includes(error.code))) this.#failure = error;
      throw error;
    }
  }

  /** Views of this rank's padded state, which later steps change. A parameter has none until its first update. */
  stateOf(parameter: Parameter): ParameterState | undefined {
    if (!this.#members().some((member) => member.parameter === parameter)) {
      throw new ShardlineError('argument', `stateOf: ${parameter} is in none of this optimizer's groups`);
    }
    const state = this.#states.get(parameter);
    return state && mapTensors(state, (tensor) => tensor.detach());
  }

  /** A copy of all state, by path. For the unsharded form every rank must call this, and each gets the whole. */
  exportState(form: StateForm = 'unsharded'): Map<string, ParameterState> {
    checkForm(form);
    this.#requireConsistent('exportState');
    const members = this.#membersByPath();
    const stateful = [...members.values()].map(({ parameter }) => parameter).filter((one) => this.#states.has(one));
    if (form === 'unsharded') checkCoverage(stateful, this.#ranks);
    return scope(() => {
      const exported = new Map<string, ParameterState>();
      for (const [path, { parameter }] of members) {
        const state = this.#states.get(parameter);
        if (state)
          exported.set(
            path,
            mapTensors(state, (held) => exportTensor(held, parameter, form, this.#ranks)),
          );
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
      return { parameter: member.parameter, state };
    });
    scope(() => {
      const loaded = new Map<Parameter, ParameterState>();
      for (const { parameter, state } of checked) {
        loaded.set(
          parameter,
          mapTensors(state, (source) => importTensor(source, parameter, form)),
        );
      }
      this.adoptStates(loaded);
    });
  }

  /** @internal The padded state itself, for a record. */
  heldStates(): ReadonlyMap<Parameter, ParameterState> {
    this.#requireNotFreed();
    this.#requireConsistent('capture');
    return this.#states;
  }

  /** @internal Takes over padded state that has been checked. */
  adoptStates(states: Map<Parameter, ParameterState>): void {
    for (const tensor of [...states.values()].flatMap(tensorsOf)) tensor.keep();
    this.release();
    this.#states = states;
    this.#failure = undefined;
  }

  /** @internal */
  protected override release(): void {
    for (const tensor of [...this.#states.values()].flatMap(tensorsOf)) tensor.dispose();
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

  /** A rank that cannot take the step still joins its exchange, so that no peer waits or goes on alone. */
  #planOrRefuse(gradients: Gradients, options: StepOptions): Plan {
    try {
      return this.#plan(gradients, options);
    } catch (error) {
      const code = error instanceof ShardlineError ? error.code : 'argument';
      if (this.#ranks) native.refuseOptimizerStep(this.#ranks.handle, code, messageOf(error));
      throw error;
    }
  }

  #plan(gradients: Gradients, options: StepOptions): Plan {
    this.#requireConsistent('step');
    refuseUnknown('step', options, ['lr', 'lrFactor']);
    this.#checkGradients(gradients);
    const factor = checkAmount("the gradients' scale", gradients.scale);
    const lrFactor = checkAmount('lrFactor', options.lrFactor ?? 1);
    const jobs: CustomUpdate[] = [];
    const request = this.groups.map((group): StepGroup => {
      const { algorithm, clip, masterWeights } = group;
      const lr = checkAmount('the rate', options.lr ?? group.lr) * lrFactor;
      const trainable = group.parameters.filter((parameter) => parameter.trainable);
      const shards = trainable.map((parameter) => {
        const [state, gradient] = [this.#states.get(parameter), gradients.unscaled(parameter)];
        jobs.push({ group, parameter, state, gradient, factor, lr, step: (state?.step ?? 0) + 1 });
        const slots = algorithm.slots.flatMap((name) => state?.slots[name]?.handle ?? []);
        return {
          path: parameter.path,
          weight: parameter.shard.handle,
          length: parameter.region.length,
          counted: parameter.region.counted || !this.#ranks,
          gradient: gradient?.handle,
          steps: state?.step ?? 0,
          state: state && { slots, master: state.master?.handle },
        };
      });
      return { algorithm: algorithm.spec, rate: lr, clip, masters: masterWeights, shards };
    });
    rehearse(jobs.filter((job) => job.group.algorithm.update));
    return { request, jobs };
  }

  #checkGradients(gradients: Gradients): void {
    if (!(gradients instanceof Gradients)) throw new ShardlineError('argument', 'step: give it a Gradients');
    const unclaimed = new Set(gradients.sums.keys());
    for (const { parameter } of this.#members()) {
      if (unclaimed.delete(parameter.leaf) && !parameter.trainable) {
        throw new ShardlineError('argument', `step: ${parameter} is frozen, but has a gradient`);
      }
      if (!this.#ranks && parameter.trainable && parameter.region.length < parameter.size) {
        throw new ShardlineError(
          'argument',
          `step: ${parameter} is sharded; give the optimizer the group of its ranks`,
        );
      }
    }
    if (unclaimed.size === 0) return;
    throw new ShardlineError(
      'argument',
      `step: ${unclaimed.size} of the gradients belong to nothing in this optimizer's groups, or to an older ` +
        'placement; list every trainable parameter, or remove a gradient with set(variable, undefined)',
    );
  }

  /** Counts the step, and adopts the state that a first one made. */
  #advance(job: CustomUpdate, { factor, created }: ShardResult): CustomUpdate {
    const { slots: names } = job.group.algorithm;
    const tensors = created && {
      slots: Object.fromEntries(created.slots.map((handle, index) => [names[index], new Tensor(handle).keep()])),
      master: created.master === undefined ? undefined : new Tensor(created.master).keep(),
    };
    const state = { slots: {}, ...job.state, ...tensors, step: job.step };
    this.#states.set(job.parameter, state);
    return { ...job, state, factor };
  }
}
