// Results that the backward pass computes again, because that is cheap and keeping them is not.
import { native } from '../../native/index.js';
import { scope } from '../ownership.js';
import { Tensor } from '../tensor.js';
import { isRecording, noGrad } from './grad-mode.js';

/** How to compute a tensor again. The tensor and the nodes that saved it hold counted references. */
export class Recipe {
  readonly inputs: readonly Tensor[];
  #result: Tensor | undefined;
  #references = 1;

  constructor(
    inputs: readonly Tensor[],
    readonly make: (...inputs: Tensor[]) => Tensor,
  ) {
    this.inputs = inputs.map((input) => input.detach().keep());
  }

  /** Computed once, for all the nodes that ask. */
  get result(): Tensor {
    this.#result ??= noGrad(() => scope(() => this.make(...this.inputs))).keep();
    return this.#result;
  }

  retain(): this {
    this.#references += 1;
    return this;
  }

  release(): void {
    if (--this.#references > 0) return;
    for (const held of [...this.inputs, this.#result]) held?.dispose();
  }
}

/** Like `redoable` on any device, for a result that is too large to keep whatever it costs to make again. */
export function redone(result: Tensor, inputs: readonly Tensor[], make: (...inputs: Tensor[]) => Tensor): Tensor {
  if (isRecording()) result.recipe = scope(() => new Recipe(inputs, make));
  return result;
}

/** A parameter's value as a recipe's input: it is there even when the parameter is not gathered. */
export const copyOf = (value: Tensor): Tensor => new Tensor(native.cast(value.handle, value.dtype));

/** On a GPU, redoing takes a share of the step that is several times larger. */
const redoesOn = (device: Tensor['device']): boolean => device === 'cpu';

/**
 * Makes later ops save the way to `result` rather than `result` itself. That frees memory if the op that made it saves
 * `inputs` anyway. None of them may be a parameter's value, which may no longer be gathered when it is needed.
 */
export function redoable(
  result: Tensor,
  inputs: () => readonly Tensor[],
  make: (...inputs: Tensor[]) => Tensor,
): Tensor {
  if (result.needsGradient && redoesOn(result.device)) result.recipe = scope(() => new Recipe(inputs(), make));
  return result;
}
