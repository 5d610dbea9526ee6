// Lion (Chen et al., 2023) as an algorithm of your own. The optimizer shards it, clips for it and saves its state.
import { type Algorithm, defineAlgorithm, ops, type Tensor } from 'shardline';

const { add, mul, sign, sub } = ops;
const blend = (old: Tensor, value: Tensor, beta: number): Tensor => add(mul(old, beta), mul(value, 1 - beta));

export function lion({ beta1 = 0.9, beta2 = 0.99, weightDecay = 0 } = {}): Algorithm {
  return defineAlgorithm({
    name: 'lion',
    options: { beta1, beta2, weightDecay },
    slots: ['momentum'],
    defaultLr: 1e-4,
    update: ({ weight, gradient, state: { momentum }, lr }) => ({
      weight: sub(mul(weight, 1 - lr * weightDecay), mul(sign(blend(momentum, gradient, beta1)), lr)),
      state: { momentum: blend(momentum, gradient, beta2) },
    }),
  });
}
