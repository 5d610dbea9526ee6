import { native } from '../native/index.js';
import type { Parameter } from '../nn/parameter.js';
import { Version } from '../tensor/autograd/version.js';
import type { Tensor } from '../tensor/index.js';
import { detachSnapshots } from '../tensor/snapshots.js';
import { mapTensors, type ParameterState, tensorsOf } from './state.js';

/** The states that have a master of each parameter, oldest first. */
const masterHolders = new WeakMap<Parameter, Set<HeldStates>>();

export const holdersOfMaster = (parameter: Parameter): HeldStates[] => [...(masterHolders.get(parameter) ?? [])];

/**
 * An optimizer's padded state. A master is authoritative only while nothing else changes its weight: after a restore, a
 * merge or another optimizer's step it is made again from the weight, which the next step would otherwise set back.
 */
export class HeldStates {
  readonly #states = new Map<Parameter, ParameterState>();
  /** The version of each weight that its master stands for. */
  readonly #mastered = new Map<Parameter, Version>();
  /** The version of the views of each state, if there are any. */
  readonly #lent = new Map<Parameter, Version>();

  get all(): ReadonlyMap<Parameter, ParameterState> {
    for (const parameter of this.#mastered.keys()) this.#followWeight(parameter);
    return this.#states;
  }

  get(parameter: Parameter): ParameterState | undefined {
    if (this.#mastered.has(parameter)) this.#followWeight(parameter);
    return this.#states.get(parameter);
  }

  /** Views that can be read until the state is next written. */
  view(parameter: Parameter): ParameterState | undefined {
    const state = this.get(parameter);
    if (!state) return undefined;
    const version = this.#lent.get(parameter) ?? new Version(`the optimizer state of ${parameter}`);
    this.#lent.set(parameter, version);
    return mapTensors(state, (tensor) => Object.assign(tensor.detach(), { version }));
  }

  /** Takes over a parameter's first state, or the same tensors at another step. */
  set(parameter: Parameter, state: ParameterState): void {
    this.#states.set(parameter, state);
    if (!state.master) return;
    this.#mastered.set(parameter, parameter.version);
    masterHolders.set(parameter, (masterHolders.get(parameter) ?? new Set()).add(this));
  }

  /** Says that the state was written in place, and that its master matches the weight as that is now. */
  markWritten(parameter: Parameter, by: string): void {
    this.#lent.get(parameter)?.overwrite(by);
    this.#lent.delete(parameter);
    if (this.#mastered.has(parameter)) this.#mastered.set(parameter, parameter.version);
  }

  /** The master, unless the parameter has been placed another way since, which a step refuses. */
  fittingMaster(parameter: Parameter): Tensor | undefined {
    const master = this.#states.get(parameter)?.master;
    if (!master || !parameter.placed) return undefined;
    const { size, device, dtype } = parameter.shard;
    return master.size === size && master.device === device && dtype !== 'f32' ? master : undefined;
  }

  clear(): void {
    for (const [parameter, state] of this.#states) {
      for (const tensor of tensorsOf(state)) tensor.dispose();
      masterHolders.get(parameter)?.delete(this);
    }
    for (const map of [this.#states, this.#mastered, this.#lent]) map.clear();
  }

  #followWeight(parameter: Parameter): void {
    if (!parameter.placed || this.#mastered.get(parameter) === parameter.version) return;
    const master = this.fittingMaster(parameter);
    if (!master) return;
    detachSnapshots();
    native.copyInto(master.handle, parameter.shard.handle);
    this.markWritten(parameter, 'new values of its weight');
  }
}
