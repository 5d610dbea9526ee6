import { checkOptions } from '../../native/index.js';
import { copyOf, redoable } from '../../tensor/autograd/redo.js';
import { type Tensor, tensor } from '../../tensor/index.js';
import { add, cast, exp, indexSelect, log, mul, neg, sigmoid, slice, softplus } from '../../tensor/ops/general.js';
import { deltaRuleState } from '../../tensor/ops/layers/delta-rule.js';
import { type ActivationKind, gatedActivation, gatedDeltaRule, rmsNorm } from '../../tensor/ops/layers.js';
import { constant, uniform } from '../initializers.js';
import { callLinears } from '../layers/joined.js';
import { Linear, type LinearStyle } from '../layers/linear.js';
import { Norm } from '../layers/norm.js';
import { Parameter } from '../parameter.js';
import { CausalConvolution } from './convolution.js';
import type { DividedDocuments } from './divided.js';
import { type Documents, Mixer, overWholeDocuments, statesOf } from './mixer.js';

/** Options of `GatedDeltaNet`. */
export interface GatedDeltaNetOptions {
  /** The number of heads, each with a value and a state of its own. */
  readonly heads: number;
  /** The number of queries and of keys, which must divide `heads`. */
  readonly keyHeads: number;
  /** The size of a query and of a key. */
  readonly keySize: number;
  /** The size of a value. */
  readonly valueSize: number;
  /** Of the convolution. */
  readonly taps: number;
  /** After the convolution; 'silu' by default. */
  readonly activation?: ActivationKind;
  /** Of the heads' norm; 1e-6 by default. */
  readonly eps?: number;
}

/** Gated DeltaNet, as in Qwen3.5: a short convolution, `ops.gatedDeltaRule`, and a gated norm on each head. */
export class GatedDeltaNet extends Mixer {
  /** @internal */
  static override readonly batches: boolean = true;
  /** To the queries, the keys and the values, side by side. */
  readonly queryKeyValue: Linear;
  /** To the gate on the normalized heads. */
  readonly gate: Linear;
  /** To each head's β, before a sigmoid. */
  readonly strength: Linear;
  /** To each head's step. Its log α is `-exp(logRate) · softplus(step + stepBias)`. */
  readonly step: Linear;
  /** [heads] */
  readonly stepBias: Parameter;
  /** [heads] */
  readonly logRate: Parameter;
  /** On the queries, keys and values. */
  readonly convolution: CausalConvolution;
  /** On each head's result. */
  readonly norm: Norm;
  /** From the heads back to the layer's size. */
  readonly down: Linear;

  constructor(
    size: number,
    /** What it was made with. */
    readonly options: GatedDeltaNetOptions,
    style: LinearStyle = (bias) => ({ bias }),
  ) {
    checkOptions('GatedDeltaNet', options, ['heads', 'keyHeads', 'keySize', 'valueSize', 'taps', 'activation', 'eps']);
    super();
    const { heads, keyHeads, keySize, valueSize, taps, activation = 'silu', eps = 1e-6 } = options;
    const channels = 2 * keyHeads * keySize + heads * valueSize;
    this.queryKeyValue = new Linear(size, channels, style(false));
    this.gate = new Linear(size, heads * valueSize, style(false));
    this.strength = new Linear(size, heads, style(false));
    this.step = new Linear(size, heads, style(false));
    this.stepBias = new Parameter([heads], constant(1));
    this.logRate = new Parameter([heads], (range) => log(uniform(0.01, 16)(range)));
    this.convolution = new CausalConvolution(channels, { taps, activation }, style);
    this.norm = new Norm(valueSize, { eps });
    this.down = new Linear(heads * valueSize, size, style(false));
    // Releases store these two in f32.
    this.logRate.fullPrecision = this.norm.weight.fullPrecision = true;
    this.convolution.redoes = this.norm.redoes = true;
  }

  /** Takes and gives [tokens, size]. */
  protected forward(x: Tensor, documents: Documents): Tensor {
    const [{ heads, keyHeads, keySize, valueSize }, { keys }] = [this.options, documents];
    const layers = [this.queryKeyValue, this.gate, this.strength, this.step] as const;
    const [qkv, gate, strength, step] = callLinears(layers, x, keys);
    const states = statesOf(this, documents, () => deltaRuleState(heads, keySize, valueSize, x.device));
    const inputs = [qkv, this.#logDecays(step), sigmoid(cast(strength, 'f32'))] as const;
    if (documents.divided) {
      const own = this.#byHeads([this.convolution.call(qkv, documents), inputs[1], inputs[2]], documents.divided);
      return this.down.call(this.#gatedNorm(own, gate), keys);
    }
    const mixed = overWholeDocuments(documents, inputs, ([rows, logDecays, strengths], whole) => {
      const options = { boundaries: whole.boundaries, keyHeads, keySize, states };
      return gatedDeltaRule(this.convolution.call(rows, whole), logDecays, strengths, options);
    });
    return this.down.call(this.#gatedNorm(mixed, gate), keys);
  }

  /** A recurrence cannot be cut in time, so each rank runs some heads on all tokens. Spare places repeat the last head. */
  #byHeads([qkv, logDecays, strengths]: readonly [Tensor, Tensor, Tensor], divided: DividedDocuments): Tensor {
    const [{ heads, keyHeads, keySize, valueSize }, { ranks, boundaries }] = [this.options, divided];
    const run = (first: number, length: number): number[] => Array.from({ length }, (_, at) => first + at);
    const [each, perKey] = [Math.ceil(heads / ranks), heads / keyHeads];
    const byRank = run(0, ranks).map((rank) => run(rank * each, each).map((head) => Math.min(head, heads - 1)));
    // Where ranks part the heads of one key, each head takes a copy of it.
    const sharing = each % perKey === 0 ? perKey : 1;
    const columns = byRank.flatMap((own) => {
      const ownKeys = own.filter((_, at) => at % sharing === 0).map((head) => Math.floor(head / perKey));
      return [
        ...[0, keyHeads].flatMap((part) => ownKeys.flatMap((key) => run((part + key) * keySize, keySize))),
        ...own.flatMap((head) => run(2 * keyHeads * keySize + head * valueSize, valueSize)),
      ];
    });
    const pick = (x: Tensor, at: number[]): Tensor =>
      indexSelect(x, 1, tensor(Int32Array.from(at), { device: x.device }));
    const inputs = [pick(qkv, columns), pick(logDecays, byRank.flat()), pick(strengths, byRank.flat())];
    const all = divided.byColumns(inputs, (own) => {
      const options = { boundaries, keyHeads: each / sharing, keySize };
      const mixed = gatedDeltaRule(...(own as [Tensor, Tensor, Tensor]), options);
      return mixed.reshape([mixed.dim(0), each * valueSize]);
    });
    return slice(all, 1, 0, heads * valueSize).reshape([all.dim(0), heads, valueSize]);
  }

  #logDecays(step: Tensor): Tensor {
    const steps = softplus(add(cast(step, 'f32'), cast(this.stepBias.value, 'f32')));
    return mul(steps, neg(exp(cast(this.logRate.value, 'f32'))));
  }

  #gatedNorm(mixed: Tensor, gate: Tensor): Tensor {
    const { norm } = this;
    const apply = (gate: Tensor, normed: Tensor): Tensor =>
      gatedActivation(gate.reshape(normed.shape), normed, 'silu').reshape(gate.shape);
    return norm.withParameters(() =>
      redoable(
        apply(gate, norm.call(mixed)),
        () => [gate, mixed, copyOf(norm.weight.value)],
        (gate, mixed, weight) => apply(gate, rmsNorm(mixed, weight, norm.eps)),
      ),
    );
  }
}
