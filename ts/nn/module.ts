import { recompute, scope, type Tensor } from '../tensor/index.js';
import { type DeviceChoice, Parameter } from './parameter.js';

/** A module of any signature. */
export type AnyModule = Module<never, unknown>;

/** Runs a module's call with something around it, such as gathering its parameters. */
export type Interceptor = <T>(run: () => T) => T;

/** @internal A symbol, so that no field of a subclass can take its place. */
export const INTERCEPTOR: unique symbol = Symbol('interceptor');

/**
 * A part of a model. Its fields that hold parameters, modules or arrays of them are found by name. Subclasses write
 * `forward`, and callers use `call`.
 */
export abstract class Module<Args extends unknown[] = [Tensor], Result = Tensor> implements Disposable {
  /** Its place in the model, such as `layers.0.attention`. */
  path = '';
  /** Dropout is active only in training. */
  training = true;
  /** Whether the backward pass runs this module again, in place of keeping its activations. */
  recomputes = false;
  /** @internal */
  [INTERCEPTOR]: Interceptor | undefined;

  /** The module's computation. */
  protected abstract forward(...args: Args): Result;

  /** Runs `forward`, and frees the tensors that it made and did not return. */
  call(...args: Args): Result {
    const forward = (...given: Args): Result => this.forward(...given);
    return this.withParameters(() => (this.recomputes ? recompute(forward, ...args) : forward(...args)));
  }

  /** Runs `body` with this module's parameters at hand: gathered, if it is a unit of a sharded model. */
  withParameters<T>(body: () => T): T {
    const intercept = this[INTERCEPTOR];
    return intercept ? intercept(() => scope(body)) : scope(body);
  }

  /** This module and all below it, each once, parents first. */
  modules(): AnyModule[] {
    return [...walk(this).keys()].filter((part) => part instanceof Module);
  }

  /** All parameters in and below this module. A tied one appears once. */
  parameters(): Parameter[] {
    return [...walk(this).keys()].filter((part) => part instanceof Parameter);
  }

  /** Switches this module and all below it between training and evaluation. */
  train(training = true): this {
    for (const module of this.modules()) module.training = training;
    return this;
  }

  /** Stops training the parameters in and below this module. Do so before making an optimizer or an accumulator. */
  freeze(): this {
    for (const parameter of this.parameters()) parameter.trainable = false;
    return this;
  }

  /** Gives values to the parameters that have none yet, without sharding. */
  initialize(options: { seed?: number; device?: DeviceChoice } = {}): this {
    assignPaths(this);
    for (const parameter of this.parameters()) if (!parameter.placed) parameter.place(options);
    return this;
  }

  /** Frees the values of all parameters. */
  dispose(): void {
    for (const parameter of this.parameters()) parameter.dispose();
  }

  /** Calls `dispose`, for `using`. */
  [Symbol.dispose](): void {
    this.dispose();
  }
}

type Paths = Map<AnyModule | Parameter, string>;

function walk(value: unknown, path = '', found: Paths = new Map()): Paths {
  const isPart = value instanceof Module || value instanceof Parameter;
  if (isPart && found.has(value)) return found;
  if (isPart) found.set(value, path);
  if (value instanceof Module || Array.isArray(value)) {
    for (const [name, field] of Object.entries(value)) walk(field, path ? `${path}.${name}` : name, found);
  }
  return found;
}

/** Names every module and parameter by the first path that leads to it from `root`. */
export function assignPaths(root: AnyModule): void {
  for (const [part, path] of walk(root)) part.path = path;
}

/** The parameters that `root` leads to without passing through any of the `excluded` modules. */
export function parametersOutside(root: AnyModule, excluded: readonly AnyModule[]): Parameter[] {
  const alreadySeen: Paths = new Map(excluded.map((module) => [module, '']));
  return [...walk(root, '', alreadySeen).keys()].filter((part) => part instanceof Parameter);
}
