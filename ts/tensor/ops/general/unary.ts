import { ShardlineError } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import type { Tensor } from '../../tensor.js';
import * as raw from '../support/raw.js';
import { add, div, mul, sub } from './binary.js';
import { zeros } from './create.js';
import { gt, where } from './logic.js';

/** The gradient of the input, from that of the output and from whichever of the two the rule keeps. */
type Rule =
  | { keeps: 'input' | 'output'; gradient(grad: Tensor, kept: Tensor): Tensor }
  | { keeps: 'nothing'; gradient(grad: Tensor): Tensor };

type Differentiable = Exclude<raw.UnaryName, 'logicalNot'>;

const FLAT: Rule = { keeps: 'nothing', gradient: (grad) => zeros(grad.shape, grad) };

const RULES: Record<Differentiable, Rule> = {
  neg: { keeps: 'nothing', gradient: (grad) => neg(grad) },
  sign: FLAT,
  floor: FLAT,
  round: FLAT,
  abs: { keeps: 'input', gradient: (grad, x) => mul(grad, sign(x)) },
  square: { keeps: 'input', gradient: (grad, x) => mul(grad, mul(x, 2)) },
  relu: { keeps: 'output', gradient: (grad, y) => where(gt(y, 0), grad, 0) },
  exp: { keeps: 'output', gradient: (grad, y) => mul(grad, y) },
  log: { keeps: 'input', gradient: (grad, x) => div(grad, x) },
  expm1: { keeps: 'input', gradient: (grad, x) => mul(grad, exp(x)) },
  log1p: { keeps: 'input', gradient: (grad, x) => div(grad, add(x, 1)) },
  erf: { keeps: 'input', gradient: (grad, x) => mul(grad, mul(exp(neg(square(x))), 2 / Math.sqrt(Math.PI))) },
  sqrt: { keeps: 'output', gradient: (grad, y) => div(grad, mul(y, 2)) },
  rsqrt: { keeps: 'output', gradient: (grad, y) => mul(mul(mul(grad, -0.5), y), square(y)) },
  tanh: { keeps: 'output', gradient: (grad, y) => mul(grad, sub(1, square(y))) },
  sigmoid: { keeps: 'output', gradient: (grad, y) => mul(grad, mul(y, sub(1, y))) },
  logSigmoid: { keeps: 'input', gradient: (grad, x) => mul(grad, sigmoid(neg(x))) },
  softplus: { keeps: 'input', gradient: (grad, x) => mul(grad, sigmoid(x)) },
  sin: { keeps: 'input', gradient: (grad, x) => mul(grad, cos(x)) },
  cos: { keeps: 'input', gradient: (grad, x) => mul(grad, neg(sin(x))) },
};

function unary(name: Differentiable): (x: Tensor) => Tensor {
  const rule = RULES[name];
  return (x) =>
    withGradient({
      name,
      inputs: [x],
      forward() {
        const output = raw.unary(name, x);
        return { output, saved: { kept: { input: x, output, nothing: undefined }[rule.keeps] } };
      },
      backward: ({ grad, saved }) => [rule.gradient(grad, saved.kept as Tensor)],
    });
}

const roundToWhole = unary('round');

/** -x. */
export const neg = unary('neg');
/** -1, 0 or 1, and NaN for NaN. */
export const sign = unary('sign');
/** The greatest whole number that is at most x, in the type of x. Its gradient is zero. */
export const floor = unary('floor');
/** The nearest whole number, in the type of x. A half goes to the even one, unlike in `Math.round`. Its gradient is zero. */
export const round: (x: Tensor) => Tensor = (x, ...others: unknown[]) => {
  // One more argument can only mean decimals; `Array.map` passes two.
  if (others.length !== 1) return roundToWhole(x);
  throw new ShardlineError('argument', 'round takes no decimals; for two, multiply by 100, round, and divide by 100');
};
/** |x|, whose gradient at zero is zero. */
export const abs = unary('abs');
/** x². */
export const square = unary('square');
/** max(x, 0), whose gradient at zero is zero. */
export const relu = unary('relu');
/** eˣ. In f32, results below 2e-38 become zero. */
export const exp = unary('exp');
/** The natural logarithm. */
export const log = unary('log');
/** eˣ - 1, accurate near zero. */
export const expm1 = unary('expm1');
/** log(1 + x), accurate near zero. */
export const log1p = unary('log1p');
/** The error function. */
export const erf = unary('erf');
/** √x. */
export const sqrt = unary('sqrt');
/** 1 / √x. */
export const rsqrt = unary('rsqrt');
/** The hyperbolic tangent. */
export const tanh = unary('tanh');
/** 1 / (1 + e⁻ˣ). */
export const sigmoid = unary('sigmoid');
/** log(sigmoid(x)), accurate for any x. */
export const logSigmoid = unary('logSigmoid');
/** log(1 + eˣ), accurate for any x. */
export const softplus = unary('softplus');
/** The sine of an angle in radians. */
export const sin = unary('sin');
/** The cosine of an angle in radians. */
export const cos = unary('cos');
