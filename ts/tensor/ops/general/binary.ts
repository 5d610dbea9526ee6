// Arithmetic. Operands broadcast as in NumPy, tensors must have the same type, and integers wrap on overflow.
import { ShardlineError } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import type { Tensor } from '../../tensor.js';
import { handleOf } from '../support/arguments.js';
import * as raw from '../support/raw.js';
import { zeros } from './create.js';
import { eq, gt, lt, where } from './logic.js';

/** A number takes the type of the tensor that it meets. */
export type Operand = Tensor | number;

type Side = 'a' | 'b';

/** One operand's gradient, in the shape of the output. Only the operands in `reads` are kept for it. */
interface Rule {
  reads: readonly Side[];
  gradient(grad: Tensor, operands: Record<Side, Operand>): Tensor;
}

const rule = <S extends Side = never>(
  reads: readonly S[],
  gradient: (grad: Tensor, operands: Record<S, Operand>) => Tensor,
): Rule => ({ reads, gradient });

const unchanged = rule([], (grad) => grad);

/** The gradient of an operand that is chosen unless it `loses`. A tie splits the gradient evenly. */
const chosenUnless = (loses: typeof lt): Rule =>
  rule(['a', 'b'], (grad, { a, b }) => where(loses(a, b), 0, where(eq(a, b), mul(grad, 0.5), grad)));

/** A factor of zero gives zero, also where the other is infinite: the limits of a power's gradients at a base of 0. */
function zeroWhereZero(factor: Operand, product: Tensor): Tensor {
  if (typeof factor !== 'number') return where(eq(factor, 0), 0, product);
  return factor === 0 ? zeros(product.shape, product) : product;
}

const RULES = {
  add: [unchanged, unchanged],
  sub: [unchanged, rule([], (grad) => raw.unary('neg', grad))],
  mul: [rule(['b'], (grad, { b }) => mul(grad, b)), rule(['a'], (grad, { a }) => mul(grad, a))],
  div: [
    rule(['b'], (grad, { b }) => div(grad, b)),
    rule(['a', 'b'], (grad, { a, b }) => mul(raw.unary('neg', grad), div(div(a, b), b))),
  ],
  pow: [
    rule(['a', 'b'], (grad, { a, b }) => {
      const lowered = b === 2 ? a : pow(a, typeof b === 'number' ? b - 1 : sub(b, 1));
      return zeroWhereZero(b, mul(mul(grad, b), lowered));
    }),
    rule(['a', 'b'], (grad, { a, b }) => {
      const power = pow(a, b);
      return zeroWhereZero(a, mul(mul(grad, power), typeof a === 'number' ? Math.log(a) : raw.unary('log', a)));
    }),
  ],
  maximum: [chosenUnless(lt), chosenUnless(gt)],
  minimum: [chosenUnless(gt), chosenUnless(lt)],
} satisfies Partial<Record<raw.BinaryName, [Rule, Rule]>>;

function binary(name: keyof typeof RULES): (a: Operand, b: Operand) => Tensor {
  const rules: readonly Rule[] = RULES[name];
  return (a, b) =>
    withGradient({
      name,
      inputs: [raw.tensorOf(a), raw.tensorOf(b)],
      forward(needs) {
        const kept = (side: Side, operand: Operand) =>
          rules.some(({ reads }, i) => needs[i] && reads.includes(side)) ? raw.tensorOf(operand) : undefined;
        return { output: raw.binary(name, a, b), saved: { a: kept('a', a), b: kept('b', b) } };
      },
      backward: ({ grad, saved }) =>
        rules.map(({ gradient }, i) => () => {
          const full = gradient(grad, { a: saved.a ?? a, b: saved.b ?? b });
          return raw.sumTo(full, raw.shapeOf(i === 0 ? a : b));
        }),
    });
}

/** a + b. */
export const add = binary('add');
/** a - b. */
export const sub = binary('sub');
/** a × b. */
export const mul = binary('mul');
/** a / b. Integers round toward zero, and give zero for a divisor of zero; cast them first for a fraction. */
export const div = binary('div');
/** a to the power of b. */
export const pow = binary('pow');
/** The greater of a and b, or NaN if either is. Equal operands share the gradient. */
export const maximum = binary('maximum');
/** The lesser of a and b, or NaN if either is. Equal operands share the gradient. */
export const minimum = binary('minimum');

/** Limits `x` to a range; leave a bound undefined for none. The gradient passes within the range and at its ends. */
export function clamp(x: Tensor, min: number | undefined, max?: number): Tensor {
  handleOf('clamp', x);
  if (!((min ?? -Infinity) <= (max ?? Infinity))) {
    throw new ShardlineError('argument', `clamp: min is ${min} and max is ${max}, but min must be at most max`);
  }
  return withGradient({
    name: 'clamp',
    inputs: [x],
    forward([needed]) {
      const raised = min === undefined ? x : maximum(x, min);
      const output = max === undefined ? raised : minimum(raised, max);
      return { output, saved: { inside: needed ? eq(output, x) : undefined } };
    },
    backward: ({ grad, saved: { inside } }) => [inside && where(inside, grad, 0)],
  });
}
