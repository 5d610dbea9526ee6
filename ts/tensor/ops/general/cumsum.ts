import { native } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { Tensor } from '../../tensor.js';
import { handleOf, lineOf } from '../support/arguments.js';

function runningSums(x: Tensor, dim: number, fromEnd: boolean): Tensor {
  const { values, along } = lineOf('cumsum', x, dim);
  return new Tensor(native.cumsum(values.handle, along, fromEnd)).reshape(x.shape);
}

/** The running sums along `dim`. Floats are summed in f64, and each result is rounded; integers and bool give i64. */
export function cumsum(x: Tensor, dim = -1): Tensor {
  handleOf('cumsum', x);
  const { shape } = x;
  return withGradient({
    name: 'cumsum',
    inputs: [x],
    forward: () => ({ output: runningSums(x, dim, false) }),
    backward: ({ grad }) => [runningSums(grad.reshape(shape), dim, true)],
  });
}
