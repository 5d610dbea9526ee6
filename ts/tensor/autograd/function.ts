import { checkOptions, ShardlineError } from '../../native/index.js';
import { scope } from '../ownership.js';
import { isFloat, Tensor } from '../tensor.js';
import { isRecording, noGrad } from './grad-mode.js';
import {
  type GradientTarget,
  type InputGradient,
  inputOf,
  Node,
  type NodeOptions,
  type SavedTensors,
} from './graph.js';
import { activeRegion, REPLAYED } from './recompute.js';

/** What a function with its own gradient returns. */
export type FunctionOutputs = Tensor | readonly Tensor[];

/** With several outputs, those that the loss does not depend on have no gradient. */
export type GradientOf<O extends FunctionOutputs> = O extends Tensor
  ? Tensor
  : { readonly [K in keyof O]: Tensor | undefined };

/** What a backward rule is given. */
export interface BackwardCall<O extends FunctionOutputs, S extends SavedTensors> {
  /** The gradient of the output. */
  readonly grad: GradientOf<O>;
  /** What `forward` saved. */
  readonly saved: S;
  /** For a rule that computes several gradients at once; undefined for an input that needs none. */
  target(input: number): GradientTarget | undefined;
}

/** What `withGradient` takes. */
export interface FunctionDefinition<O extends FunctionOutputs, S extends SavedTensors> {
  /** For error messages. */
  name: string;
  /** The tensors that gradients go to. */
  inputs: readonly (Tensor | undefined)[];
  /** `needs` tells which inputs need a gradient. Only the tensors in `saved` still exist when `backward` runs. */
  forward(needs: readonly boolean[]): { output: O; saved?: S };
  /** Returns one gradient per input. It must not change `grad`, which other rules may share. */
  backward(call: BackwardCall<O, S>): readonly InputGradient[];
}

const DEFINITION = ['name', 'inputs', 'forward', 'backward'] as const;

/**
 * Applies a function that has its own gradient.
 *
 * ```ts
 * const cube = (x: Tensor) => withGradient({
 *   name: 'cube',
 *   inputs: [x],
 *   forward: () => ({ output: ops.pow(x, 3), saved: { x } }),
 *   backward: ({ grad, saved }) => [ops.mul(grad, ops.mul(ops.square(saved.x), 3))],
 * });
 * ```
 */
export function withGradient<const O extends FunctionOutputs, S extends SavedTensors = Record<never, never>>(
  definition: FunctionDefinition<O, S>,
): O {
  // Every op comes through here, and counting is cheaper than comparing.
  if (Object.keys(definition).length !== DEFINITION.length) checkOptions('withGradient', definition, DEFINITION);
  const { name, inputs } = definition;
  const needs: boolean[] = [];
  for (let i = 0; i < inputs.length; i++) needs.push(isRecording() && inputs[i]?.needsGradient === true);
  return scope(() => {
    const { output, saved = {} } = noGrad(() => definition.forward(needs));
    const single = output instanceof Tensor;
    if (!single && !(Array.isArray(output) && output.every((part) => part instanceof Tensor))) {
      const expected = '{ output, saved? }, with a tensor or an array of them as the output';
      throw new ShardlineError('argument', `the forward rule of ${name} must return ${expected}`);
    }
    // Fresh views, since `forward` may return an input, or a tensor that is used elsewhere.
    const results = single ? [output.detach()] : (output as readonly Tensor[]).map((result) => result.detach());
    if (needs.includes(true)) {
      const rule: NodeOptions['rule'] = ({ grads, saved, target }) => {
        const grad = (single ? grads[0] : grads) as GradientOf<O>;
        const gradients = definition.backward({ grad, saved: saved as S, target });
        if (Array.isArray(gradients)) return gradients;
        throw new ShardlineError(
          'argument',
          `the backward rule of ${name} must return an array, with a gradient per input`,
        );
      };
      record({ name, inputs: inputs.map(inputOf), outputs: results, rule, onRelease: undefined }, results, saved);
    }
    return (single ? results[0] : results) as O;
  });
}

const isDifferentiable = (result: Tensor): boolean => isFloat(result.dtype);

function record(options: NodeOptions, results: readonly Tensor[], saved: SavedTensors): void {
  if (!results.some(isDifferentiable)) return;
  const region = activeRegion();
  if (region?.replaying) {
    region.refill(options.name, saved);
    for (const result of results.filter(isDifferentiable)) result.track(REPLAYED);
    return;
  }
  options.onRelease = region?.retain();
  const node = new Node(options);
  for (let i = 0; i < results.length; i++) {
    const result = results[i] as Tensor;
    if (isDifferentiable(result)) result.track(node.outputs[i]);
  }
  if (region) region.adopt(node, saved);
  else node.save(saved);
}
