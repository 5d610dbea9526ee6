import { checkOptions, native } from '../../../native/index.js';
import type { Tensor } from '../../tensor.js';
import { handleOf } from '../support/arguments.js';
import { hostNumbers } from '../support/gemm.js';
import { summedLoss, tensorsOf } from '../support/head-loss.js';

/** A model's logits, as the product `hidden · weightᵀ`. */
export interface LogitFactors {
  /** [tokens, width] */
  readonly hidden: Tensor;
  /** [vocabulary, width] */
  readonly weight: Tensor;
  /** Turns each logit z into `softcap · tanh(z / softcap)`. */
  readonly softcap?: number;
}

/** Options of `linearDivergence`. */
export interface DivergenceOptions {
  /**
   * 0, the default, gives KL(teacher ‖ student), and 1 gives KL(student ‖ teacher). Between them it is
   * β KL(teacher ‖ m) + (1 − β) KL(student ‖ m), where m = β teacher + (1 − β) student.
   */
  beta?: number;
  /** Divides both models' logits, after any cap; 1 by default. */
  temperature?: number;
  /** One for each row. Rows with 0 have no loss, and are not projected. */
  mask?: ArrayLike<number>;
  /** Compares the distributions over only this many first tokens. Vocabularies of different sizes need it. */
  classes?: number;
}

const OP = 'linearDivergence';

function projectionOf(factors: LogitFactors) {
  checkOptions(OP, factors, ['hidden', 'weight', 'softcap']);
  return { hidden: handleOf(OP, factors?.hidden), weight: handleOf(OP, factors.weight), softcap: factors.softcap };
}

/** @internal `linearDivergence` with the `earlySum` of `summedLoss`. */
export function summedDivergence(
  student: LogitFactors,
  teacher: LogitFactors,
  options: DivergenceOptions,
  earlySum?: Tensor,
): { sum: Tensor; count: number } {
  checkOptions(OP, options, ['beta', 'temperature', 'mask', 'classes']);
  const { beta = 0, temperature = 1, classes } = options;
  const mask = options.mask && hostNumbers(OP, 'mask', options.mask);
  const call = { student: projectionOf(student), teacher: projectionOf(teacher), beta, temperature, mask, classes };
  const inputs = [student.hidden, student.weight] as const;
  return summedLoss(OP, inputs, (wanted) => tensorsOf(native.linearDivergence({ ...call, wanted })), earlySum);
}

/**
 * The divergence between a student's and a teacher's distributions of the next token: its f32 sum, and the number of rows
 * that count. The two may differ in width and type. Their logits exist only a chunk at a time. The student's gradients are
 * computed at once, and the teacher gets none.
 */
export function linearDivergence(
  student: LogitFactors,
  teacher: LogitFactors,
  options: DivergenceOptions = {},
): { sum: Tensor; count: number } {
  return summedDivergence(student, teacher, options);
}
