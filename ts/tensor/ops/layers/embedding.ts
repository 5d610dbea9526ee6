import { checkOptions, native } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { type DType, Tensor } from '../../tensor.js';

/** Options of `embedding`. */
export interface EmbeddingOptions {
  /** A row that gets no gradient. */
  paddingIndex?: number;
}

const OPTIONS = ['paddingIndex'] as const;

/** The rows of `weight [vocabulary, width]` that i32 or i64 `ids` of any shape name: `[...ids.shape, width]`. */
export function embedding(weight: Tensor, ids: Tensor, options?: EmbeddingOptions): Tensor {
  checkOptions('embedding', options, OPTIONS);
  return embeddingIn(weight.dtype, weight, ids, options?.paddingIndex);
}

/** @internal Unlike a cast of the result, this does not round the gradient to the weight's type on its way back. */
export function embeddingIn(dtype: DType, weight: Tensor, ids: Tensor, paddingIndex?: number): Tensor {
  const shape = [...weight.shape];
  return withGradient({
    name: 'embedding',
    inputs: [weight],
    forward() {
      const rows = new Tensor(native.embedding(weight.handle, ids.handle, paddingIndex));
      return { output: rows.dtype === dtype ? rows : new Tensor(native.cast(rows.handle, dtype)), saved: { ids } };
    },
    backward: ({ grad, saved }) => [
      ({ existing }) => {
        const sum = existing?.dtype === 'f32' ? existing : undefined;
        const fresh = native.embeddingBackward(shape, saved.ids.handle, paddingIndex, grad.handle, sum?.handle);
        return fresh === null ? sum : new Tensor(fresh);
      },
    ],
  });
}
