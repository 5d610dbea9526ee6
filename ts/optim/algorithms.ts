// The fused algorithms. A new one takes a `Rule` and a `Formula` in crates/optim/src/update, with an update for each device
// unless an existing formula can express it, its options in crates/node/src/optim.rs, and its function here. The flag
// comes from options/training-options.ts and run/optimization.ts.
import { type AlgorithmSpec, checkOptions, native, ShardlineError } from '../native/index.js';
import type { ElementwiseUpdate, MatrixStage } from './custom/define.js';
import type { Blocks } from './slot-layout.js';

/** An algorithm's settings, as plain JSON. */
export type AlgorithmOptions = Readonly<Record<string, number | boolean | string | readonly number[]>>;

/** How a group's parameters are updated. Make one with `adamw` and its siblings, or with `defineAlgorithm`. */
export interface Algorithm {
  /** Such as 'adamw'. Records hold it. */
  readonly name: string;
  /** Every option, defaults included, as plain JSON. */
  readonly options: AlgorithmOptions;
  /** The names of the tensors that it keeps for each parameter. */
  readonly slots: readonly string[];
  /** The learning rate of a group that gives none. */
  readonly defaultLr: number;
  /** @internal */
  readonly spec: AlgorithmSpec;
  /** @internal Only an algorithm written in TypeScript has this. */
  readonly update?: ElementwiseUpdate<string>;
  /** @internal Of `defineMatrixAlgorithm`. */
  readonly matrices?: MatrixStage;
  /** @internal Of `defineBlockAlgorithm`, and of `adamw8bit`. */
  readonly blocks?: Blocks;
}

/** What every built-in algorithm takes. */
export interface CommonAlgorithmOptions {
  /** Default: 0, but 0.01 for `adamw` and `adamw8bit`, and 0.1 for `muon`. */
  weightDecay?: number;
  /** Climbs the gradient. */
  maximize?: boolean;
}

/** Options of `adam` and `adamw`. */
export interface AdamOptions extends CommonAlgorithmOptions {
  /** The decay of the two moments. Default: [0.9, 0.999]. */
  betas?: readonly [number, number];
  /** Default: 1e-8. */
  eps?: number;
  /** Divides by the greatest second moment so far. */
  amsgrad?: boolean;
  /** Spares a weight from decay where it and the new first moment have opposite signs. */
  cautious?: boolean;
}

/** Options of `sgd`. */
export interface SgdOptions extends CommonAlgorithmOptions {
  /** Default: 0. */
  momentum?: number;
  /** Default: 0. */
  dampening?: number;
  /** Uses Nesterov's momentum. */
  nesterov?: boolean;
}

/** Options of `adagrad`. */
export interface AdagradOptions extends CommonAlgorithmOptions {
  /** Step t divides the learning rate by 1 + (t − 1) × this. Default: 0. */
  lrDecay?: number;
  /** What the sum of squares starts at. Default: 0. */
  initialAccumulatorValue?: number;
  /** Default: 1e-10. */
  eps?: number;
}

/** Options of `rmsprop`. */
export interface RmspropOptions extends CommonAlgorithmOptions {
  /** The decay of the mean square. Default: 0.99. */
  alpha?: number;
  /** Default: 1e-8. */
  eps?: number;
  /** Default: 0. */
  momentum?: number;
  /** Divides by the standard deviation, in place of the root mean square. */
  centered?: boolean;
}

/** Options of `adan`. */
export interface AdanOptions extends CommonAlgorithmOptions {
  /** The decay of its three averages. Default: [0.98, 0.92, 0.99]. */
  betas?: readonly [number, number, number];
  /** Default: 1e-8. */
  eps?: number;
  /** Decays as AdamW does, in place of dividing by 1 + lr · weightDecay. */
  noProx?: boolean;
}

const kindOf = (value: unknown): string =>
  Array.isArray(value) ? `[${value.map(kindOf).join(', ')}]` : value === null ? 'null' : typeof value;

/** @internal Each given option must be of its default's kind. */
export function withDefaults<Options extends AlgorithmOptions>(
  name: string,
  given: object,
  defaults: Options,
): Options {
  if (given && Object.hasOwn(given, 'lr')) {
    throw new ShardlineError('argument', `${name} has no option 'lr'; give the learning rate to the group`);
  }
  checkOptions(name, given as AlgorithmOptions, Object.keys(defaults));
  const chosen = Object.fromEntries(Object.entries(given).filter(([, value]) => value !== undefined));
  const options = Object.freeze(structuredClone({ ...defaults, ...chosen }));
  for (const [key, value] of Object.entries(defaults)) {
    const [needed, found] = [kindOf(value), kindOf(chosen[key] === undefined ? value : chosen[key])];
    if (found !== needed) throw new ShardlineError('argument', `${name}: ${key} must be ${needed}, not ${found}`);
  }
  return options;
}

function builtIn(name: string, defaultLr: number, given: object, ownDefaults: AlgorithmOptions): Algorithm {
  const options = withDefaults(name, given, { weightDecay: 0, maximize: false, ...ownDefaults });
  const spec = { name, ...options };
  return { name, options, slots: native.algorithmSlots(spec), defaultLr, spec };
}

const ADAM = { betas: [0.9, 0.999], eps: 1e-8, amsgrad: false, cautious: false };

/** `torch.optim.AdamW`: the learning rate is 1e-3 and the weight decay 0.01 unless you say otherwise. */
export const adamw = (options: AdamOptions = {}): Algorithm =>
  builtIn('adamw', 1e-3, options, { ...ADAM, weightDecay: 0.01 });

const [CODES, SCALE] = [
  { dtype: 'i32', width: 64 },
  { dtype: 'f32', width: 1 },
] as const;

/** @internal As `shardline_optim::update::codes` has them. */
export const CODED_BLOCKS: Blocks = {
  size: 256,
  slots: { exp_avg_codes: CODES, exp_avg_scale: SCALE, exp_avg_sq_codes: CODES, exp_avg_sq_scale: SCALE },
};

/**
 * AdamW with both moments in 8 bits, as in bitsandbytes, but never paged, and a second moment never rounds to zero,
 * which could make a step huge. Give embeddings and small parameters to `adamw` instead.
 */
export const adamw8bit = (options: Omit<AdamOptions, 'amsgrad' | 'cautious'> = {}): Algorithm => ({
  ...builtIn('adamw8bit', 1e-3, options, { betas: ADAM.betas, eps: ADAM.eps, weightDecay: 0.01 }),
  blocks: CODED_BLOCKS,
});

/** `torch.optim.Adam`, whose weight decay is added to the gradient. */
export const adam = (options: AdamOptions = {}): Algorithm => builtIn('adam', 1e-3, options, ADAM);

/** `torch.optim.SGD`. */
export const sgd = (options: SgdOptions = {}): Algorithm =>
  builtIn('sgd', 1e-3, options, { momentum: 0, dampening: 0, nesterov: false });

/** `torch.optim.Adagrad`. */
export const adagrad = (options: AdagradOptions = {}): Algorithm =>
  builtIn('adagrad', 1e-2, options, { lrDecay: 0, initialAccumulatorValue: 0, eps: 1e-10 });

/** `torch.optim.RMSprop`. */
export const rmsprop = (options: RmspropOptions = {}): Algorithm =>
  builtIn('rmsprop', 1e-2, options, { alpha: 0.99, eps: 1e-8, momentum: 0, centered: false });

/**
 * Adaptive Nesterov momentum. It averages g as m, Δ = g − previous g as d, and (g + β₂Δ)² as n. With their biases
 * corrected, u = (m + β₂d) / (√n + ε), and p ← (p − lr·u) / (1 + lr·weightDecay).
 */
export const adan = (options: AdanOptions = {}): Algorithm =>
  builtIn('adan', 1e-3, options, { betas: [0.98, 0.92, 0.99], eps: 1e-8, noProx: false });
