import { native } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { Tensor } from '../../tensor.js';
import type { Routing } from './routing.js';

/**
 * The f32 sum over documents of `exampleWeights[d] × E × Σₑ fₑ Pₑ`. Over all layers' rows of a document, `fₑ` is the
 * share that chose expert `e`, and `Pₑ` is its mean probability. Document `d` is the tokens from `boundaries[d]` up to
 * `boundaries[d + 1]`, and may be empty.
 */
export function balancingLoss(
  layers: readonly Pick<Routing, 'experts' | 'probabilities'>[],
  boundaries: ArrayLike<number>,
  exampleWeights: ArrayLike<number>,
): Tensor {
  const layerCount = layers.length;
  return withGradient({
    name: 'balancingLoss',
    inputs: layers.map((layer) => layer.probabilities),
    forward: () => {
      const { loss, slopes, documents } = native.balancingLoss(
        layers.map(({ experts, probabilities }) => ({ experts: experts.handle, probabilities: probabilities.handle })),
        Float64Array.from(boundaries),
        Float64Array.from(exampleWeights),
      );
      return { output: new Tensor(loss), saved: { slopes: new Tensor(slopes), documents: new Tensor(documents) } };
    },
    backward: ({ grad, saved }) => {
      const scaled = new Tensor(native.cast(saved.slopes.handle, 'f32'));
      native.scaleInto(scaled.handle, grad.handle);
      return new Array<Tensor>(layerCount).fill(new Tensor(native.embedding(scaled.handle, saved.documents.handle)));
    },
  });
}
