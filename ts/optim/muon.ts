// Muon (Jordan et al., 2024): momentum that is made nearly orthogonal, matrix by matrix.
import { native, ShardlineError } from '../native/index.js';
import { checkChoice } from '../tensor/choices.js';
import { scope, type Tensor } from '../tensor/index.js';
import { add, cast, clamp, div, mul, sqrt, square, sub, sum } from '../tensor/ops/general.js';
import { type Factor, multiply } from '../tensor/ops/support/gemm.js';
import { type Algorithm, type CommonAlgorithmOptions, withDefaults } from './algorithms.js';
import { defineMatrixAlgorithm, type MatrixStage, type UpdateInput } from './custom/define.js';

/** Options of `muon`. */
export interface MuonOptions extends CommonAlgorithmOptions {
  /** Default: 0.95. */
  momentum?: number;
  /** Uses Nesterov's momentum. Default: true. */
  nesterov?: boolean;
  /** Of the Newton-Schulz polynomial. Default: [3.4445, -4.775, 2.0315]. */
  nsCoefficients?: readonly [number, number, number];
  /** How often it is applied. Default: 5. */
  nsSteps?: number;
  /** The least norm that a matrix is divided by. Default: 1e-7. */
  eps?: number;
  /** How a matrix's shape scales the learning rate. With the default, 'match_rms_adamw', AdamW's rates carry over. */
  adjustLr?: 'match_rms_adamw' | 'original';
}

type Settings = Required<MuonOptions>;

const DEFAULTS: Settings = {
  weightDecay: 0.1,
  maximize: false,
  momentum: 0.95,
  nesterov: true,
  nsCoefficients: [3.4445, -4.775, 2.0315],
  nsSteps: 5,
  eps: 1e-7,
  adjustLr: 'match_rms_adamw',
};

const ADJUSTMENTS: Record<Settings['adjustLr'], (rows: number, columns: number) => number> = {
  match_rms_adamw: (rows, columns) => 0.2 * Math.sqrt(Math.max(rows, columns)),
  original: (rows, columns) => Math.sqrt(Math.max(1, rows / columns)),
};

function check({ weightDecay, momentum, nsCoefficients, nsSteps, eps, adjustLr }: Settings): void {
  const demand = (isMet: boolean, name: string, value: unknown, rule: string): void => {
    if (!isMet) throw new ShardlineError('argument', `muon: ${name} is ${value}, but must be ${rule}`);
  };
  demand(weightDecay >= 0 && weightDecay < Infinity, 'weightDecay', weightDecay, 'finite and not negative');
  demand(momentum >= 0 && momentum < 1, 'momentum', momentum, 'at least 0 and below 1');
  demand(nsCoefficients.every(Number.isFinite), 'nsCoefficients', nsCoefficients, 'finite');
  demand(Number.isInteger(nsSteps) && nsSteps >= 0 && nsSteps < 100, 'nsSteps', nsSteps, 'a whole number below 100');
  demand(Math.fround(eps) > 0 && eps < Infinity, 'eps', eps, 'finite and above 0');
  checkChoice('muon', 'adjustLr', adjustLr, Object.keys(ADJUSTMENTS));
}

/** `keep·base + take·left·right`, summed in f32 and rounded once to bf16. */
function addProduct(base: Tensor, keep: number, left: Factor, right: Factor, take = 1): Tensor {
  const product = scope(() => {
    const plain = multiply(left, right, { dtype: 'f32', existing: undefined });
    return take === 1 ? plain : mul(plain, take);
  });
  native.addInto(product.handle, base.handle, { value: keep });
  return cast(product, 'bf16');
}

/** In bf16, with the roundings of PyTorch's. The Gram matrix is that of the shorter side. */
function orthogonalize(matrix: Tensor, { nsCoefficients: [a, b, c], nsSteps, eps }: Settings): Tensor {
  const isTall = matrix.dim(0) > matrix.dim(1);
  let x = scope(() => {
    const rounded = cast(matrix, 'bf16');
    const norm = scope(() => sqrt(sum(square(cast(rounded, 'f32')))));
    return div(rounded, cast(clamp(norm, eps), 'bf16'));
  });
  for (let step = 0; step < nsSteps; step++) {
    using before = x;
    x = scope(() => {
      const factor = scope(() => {
        const gram = multiply([before, isTall], [before, !isTall]);
        return addProduct(gram, b, [gram, false], [gram, false], c);
      });
      const [left, right] = isTall ? [before, factor] : [factor, before];
      return addProduct(before, a, [left, false], [right, isTall]);
    });
  }
  return x;
}

/** `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, for matrices and stacks of them. */
export function muon(given: MuonOptions = {}): Algorithm {
  const options = withDefaults('muon', given, DEFAULTS);
  check(options);
  const { weightDecay, maximize, momentum, nesterov, adjustLr } = options;
  const blend = (from: Tensor, to: Tensor, share: number): Tensor => add(from, mul(sub(to, from), share));
  const bufferOf = ({ state, gradient }: UpdateInput<'momentum_buffer'>): Tensor =>
    blend(state.momentum_buffer, gradient, 1 - momentum);
  const algorithm = defineMatrixAlgorithm({
    name: 'muon',
    options,
    slots: ['momentum_buffer'],
    prepare: (now) => (nesterov ? blend(bufferOf(now), now.gradient, 1 - momentum) : bufferOf(now)),
    transform(matrix) {
      const adjustment = ADJUSTMENTS[adjustLr](matrix.dim(0), matrix.dim(1));
      const result = cast(orthogonalize(matrix, options), 'f32');
      native.scaleInto(result.handle, { value: maximize ? -adjustment : adjustment });
      return result;
    },
    update: (now) => ({
      weight: sub(mul(now.weight, 1 - now.lr * weightDecay), mul(now.transformed, now.lr)),
      state: { momentum_buffer: bufferOf(now) },
    }),
  });
  return { ...algorithm, matrices: { ...(algorithm.matrices as MatrixStage), failsByShape: true } };
}
