import { inspect } from 'node:util';
import { checkOptions, ShardlineError } from '../native/index.js';
import { recomputeOffloaded } from '../tensor/autograd/recompute.js';
import { recompute, scope, type Tensor } from '../tensor/index.js';
import { membersOf } from './members.js';
import { type DeviceChoice, Parameter } from './parameter.js';
import { printModule } from './print.js';

/** A module of any signature. */
export type AnyModule = Module<never, unknown>;

/** Runs a module's call with something around it, such as gathering its parameters. */
export type Interceptor = <T>(run: () => T) => T;

/** @internal A symbol, so that no field of a subclass can take its place. */
export const INTERCEPTOR: unique symbol = Symbol('interceptor');

/**
 * A part of a model. The parameters and modules in its fields are found by name, in arrays, maps, sets and plain objects
 * too. Subclasses write `forward`, and callers use `call`.
 */
export abstract class Module<Args extends unknown[] = [Tensor], Result = Tensor> implements Disposable {
  /** Its place in the model, such as `layers.0.attention`. */
  path = '';
  /** Dropout is active only in training. */
  training = true;
  /** Whether the backward pass runs this module again, in place of keeping its activations. */
  recomputes = false;
  /** @internal Whether, if it recomputes on a GPU, its first argument waits on the host. */
  offloadsInput = false;
  /** @internal */
  [INTERCEPTOR]: Interceptor | undefined;

  /** The module's computation. */
  protected abstract forward(...args: Args): Result;

  /** Runs `forward`, and frees the tensors that it made and did not return. */
  call(...args: Args): Result {
    const again = this.offloadsInput ? recomputeOffloaded : recompute;
    return this.withParameters(() =>
      this.recomputes ? again((...given: Args) => this.forward(...given), ...args) : this.forward(...args),
    );
  }

  /** @internal Runs `body` with this module's parameters at hand: gathered, if it is a unit of a sharded model. */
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
    checkOptions('initialize', options, ['seed', 'device']);
    assignPaths(this);
    for (const parameter of this.parameters())
      if (!parameter.placed) parameter.place({ seed: options.seed, device: options.device });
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

  /** @internal What `console.log` shows. */
  [inspect.custom](): string {
    return printModule(this, { paths: walk(this), membersOf: (module) => membersOf(module, isPart) });
  }
}

type Part = AnyModule | Parameter;

const isPart = (value: unknown): value is Part => value instanceof Module || value instanceof Parameter;

/**
 * Every part under its first path. Fields and arrays go first, so that a map which only looks up parts that lie
 * elsewhere does not rename them: paths key first values, dropout masks and records.
 */
function walk(root: AnyModule, excluded: readonly AnyModule[] = []): Map<Part, string> {
  const paths = new Map<Part, string>([[root, '']]);
  for (const arraysOnly of [true, false]) {
    const entered = new Set(excluded);
    const enter = (module: AnyModule): void => {
      if (entered.has(module)) return;
      entered.add(module);
      const prefix = module === root ? '' : `${paths.get(module)}.`;
      for (const [name, part] of membersOf(module, isPart, arraysOnly)) {
        if (!paths.has(part)) paths.set(part, prefix + name);
        if (part instanceof Module) enter(part);
      }
    };
    enter(root);
  }
  return paths;
}

/** Names every module and parameter by the first path that leads to it from `root`. */
export function assignPaths(root: AnyModule): void {
  const paths = walk(root);
  const taken = new Set<string>();
  for (const path of paths.values()) {
    if (taken.has(path)) throw new ShardlineError('argument', `two parts of the model are at ${path}; rename a key`);
    taken.add(path);
  }
  for (const [part, path] of paths) part.path = path;
}

/** The parameters that `root` leads to without passing through any of the `excluded` modules. */
export function parametersOutside(root: AnyModule, excluded: readonly AnyModule[]): Parameter[] {
  return [...walk(root, excluded).keys()].filter((part) => part instanceof Parameter);
}
