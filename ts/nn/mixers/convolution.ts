import { checkOptions } from '../../native/index.js';
import { copyOf, redoable } from '../../tensor/autograd/redo.js';
import type { Tensor } from '../../tensor/index.js';
import { zeros } from '../../tensor/ops/general.js';
import { splitColumns } from '../../tensor/ops/layers/columns.js';
import { type ActivationKind, activation, causalConvolution } from '../../tensor/ops/layers.js';
import { defaultLinear } from '../initializers.js';
import { gated } from '../layers/gated.js';
import { Linear, type LinearStyle } from '../layers/linear.js';
import { Parameter } from '../parameter.js';
import { type Documents, Mixer, overWholeDocuments, statesOf } from './mixer.js';

/** Options of `CausalConvolution`. */
export interface CausalConvolutionOptions {
  /** A row sees itself and the `taps - 1` before it. */
  readonly taps: number;
  /** False by default. */
  readonly bias?: boolean;
  /** Applied to the result; by default none. */
  readonly activation?: ActivationKind;
}

/** Convolves each channel with taps of its own. Its first values are those of a linear layer in `style`. */
export class CausalConvolution extends Mixer {
  /** @internal */
  static override readonly batches: boolean = true;
  /** [channels, 1, taps], as in PyTorch's Conv1d. */
  readonly weight: Parameter;
  /** [channels], unless it has none. */
  readonly bias: Parameter | undefined;
  /** @internal Whether the backward pass computes the result again. The input must then never be a parameter. */
  redoes = false;

  constructor(
    channels: number,
    /** What it was made with. */
    readonly options: CausalConvolutionOptions,
    style: LinearStyle = (bias) => ({ bias }),
  ) {
    checkOptions('CausalConvolution', options, ['taps', 'bias', 'activation']);
    super();
    const usual = defaultLinear(options.taps);
    const { initializer = usual, bias } = style(options.bias ?? false);
    this.weight = new Parameter([channels, 1, options.taps], initializer);
    this.bias = bias ? new Parameter([channels], bias === true ? usual : bias) : undefined;
  }

  /** Takes and gives [tokens, channels]. */
  protected forward(x: Tensor, documents: Documents): Tensor {
    const earlier = documents.divided?.lookback(this.options.taps - 1);
    if (earlier) return earlier.own(this.#convolve(earlier.fetch(x), { boundaries: earlier.boundaries }));
    return overWholeDocuments(documents, [x], ([rows], whole) => this.#convolve(rows, whole));
  }

  #convolve(x: Tensor, documents: Documents): Tensor {
    const [{ taps, activation: kind }, { boundaries }] = [this.options, documents];
    const [weight, bias] = [this.weight.value.reshape([this.weight.size / taps, taps]), this.bias?.value];
    const states = statesOf(this, documents, () =>
      zeros([taps - 1, weight.dim(0)], { dtype: 'f32', device: x.device }),
    );
    const inputs = (): Tensor[] => [x, copyOf(weight), ...(bias ? [copyOf(bias)] : [])];
    const withRecipe = (result: Tensor, finish = (sums: Tensor) => sums): Tensor =>
      this.redoes
        ? redoable(result, inputs, (x, weight, bias) => finish(causalConvolution(x, weight, { boundaries, bias })))
        : result;
    const sums = withRecipe(causalConvolution(x, weight, { boundaries, bias, states }));
    return kind ? withRecipe(activation(sums, kind), (again) => activation(again, kind)) : sums;
  }
}

/** LFM2's short convolution between two gates: `down(C ⊙ convolution(B ⊙ h))`, where `up` gives B, C and h. */
export class GatedConvolution extends Mixer {
  /** @internal */
  static override readonly batches: boolean = true;
  /** To B, C and h, side by side. */
  readonly up: Linear;
  /** Between the gates. */
  readonly convolution: CausalConvolution;
  /** The last projection. */
  readonly down: Linear;

  /** With `bias`, all three parts have one. */
  constructor(size: number, options: CausalConvolutionOptions, style: LinearStyle = (bias) => ({ bias })) {
    super();
    this.up = new Linear(size, 3 * size, style(options.bias ?? false));
    this.convolution = new CausalConvolution(size, options, style);
    this.down = new Linear(size, size, style(options.bias ?? false));
  }

  /** Takes and gives [tokens, size]. */
  protected forward(x: Tensor, documents: Documents): Tensor {
    using joined = this.up.call(x, documents.keys);
    const [before, after, rows] = splitColumns(joined, Array(3).fill(x.dim(1))) as [Tensor, Tensor, Tensor];
    const mixed = this.convolution.call(gated(before, rows), documents);
    return this.down.call(gated(after, mixed), documents.keys);
  }
}
