import { native } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { Tensor } from '../../tensor.js';
import { resolveDim } from '../support/arguments.js';

function normalized(name: Parameters<typeof native.softmax>[0], x: Tensor, dim: number): Tensor {
  const along = resolveDim(name, x, dim);
  return withGradient({
    name,
    inputs: [x],
    forward() {
      const y = new Tensor(native.softmax(name, x.handle, along));
      return { output: y, saved: { y } };
    },
    backward: ({ grad, saved }) => [new Tensor(native.softmaxBackward(name, saved.y.handle, grad.handle, along))],
  });
}

/** eˣ / Σ eˣ along `dim`. An input of -Infinity gives exactly zero. */
export const softmax = (x: Tensor, dim = -1): Tensor => normalized('softmax', x, dim);

/** x - log(Σ eˣ) along `dim`. */
export const logSoftmax = (x: Tensor, dim = -1): Tensor => normalized('logSoftmax', x, dim);
