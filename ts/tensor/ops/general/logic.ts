// Comparisons, and ops on their results. Operands broadcast as in NumPy.
import { withGradient } from '../../autograd/function.js';
import { isFloat, type Tensor } from '../../tensor.js';
import { handleOf } from '../support/arguments.js';
import * as raw from '../support/raw.js';
import type { Operand } from './binary.js';

const test =
  (name: raw.BinaryName) =>
  (a: Operand, b: Operand): Tensor =>
    raw.binary(name, a, b);

/** a = b, as bool. */
export const eq = test('eq');
/** a ≠ b, as bool. Of the comparisons, only this one holds for NaN. */
export const ne = test('ne');
/** a < b, as bool. */
export const lt = test('lt');
/** a ≤ b, as bool. */
export const le = test('le');
/** a > b, as bool. */
export const gt = test('gt');
/** a ≥ b, as bool. */
export const ge = test('ge');

/** Where `x` is NaN, as bool. */
// biome-ignore lint/suspicious/noShadowRestrictedNames: it is reached as `ops.isNaN`.
export function isNaN(x: Tensor): Tensor {
  handleOf('isNaN', x);
  return ne(x, x);
}

/** Where `x` is neither NaN nor infinite, as bool. */
// biome-ignore lint/suspicious/noShadowRestrictedNames: it is reached as `ops.isFinite`.
export function isFinite(x: Tensor): Tensor {
  handleOf('isFinite', x);
  if (!isFloat(x.dtype)) return eq(x, x);
  using size = raw.unary('abs', x);
  return lt(size, Infinity);
}

/** Where both bool tensors hold. */
export const logicalAnd = (a: Tensor, b: Tensor): Tensor => raw.binary('logicalAnd', a, b);
/** Where either bool tensor holds. */
export const logicalOr = (a: Tensor, b: Tensor): Tensor => raw.binary('logicalOr', a, b);
/** Where a bool tensor does not hold. */
export const logicalNot = (x: Tensor): Tensor => raw.unary('logicalNot', x);

/** `a` where the condition holds, and `b` elsewhere. Two numbers give f32. */
export function where(condition: Tensor, a: Operand, b: Operand): Tensor {
  const [aShape, bShape] = [raw.shapeOf(a), raw.shapeOf(b)];
  return withGradient({
    name: 'where',
    inputs: [raw.tensorOf(a), raw.tensorOf(b)],
    forward: () => ({ output: raw.select(condition, a, b), saved: { condition } }),
    backward: ({ grad, saved }) => [
      () => raw.sumTo(raw.select(saved.condition, grad, 0), aShape),
      () => raw.sumTo(raw.select(saved.condition, 0, grad), bShape),
    ],
  });
}
