import ava from 'ava';
import { backward, memoryUse, nn, ops, scope } from '../../dist/index.js';
import { redoable } from '../../dist/tensor/autograd/redo.js';

const test = ava.serial;
const random = (key, shape) => ops.randomNormal(shape, { key: BigInt(key), device: 'cpu' }).requireGradient();
const live = () => memoryUse('cpu').live;

/** The bytes that the tape holds, how often the activation ran, and the gradients. */
function twoUses(wrap) {
  return scope(() => {
    const [x, a, b] = [random(1, [64, 64]), random(2, [1, 64]), random(3, [1, 64])];
    let runs = 0;
    const activate = (input) => {
      runs += 1;
      return ops.activation(input, 'silu');
    };
    const before = live();
    const loss = scope(() => {
      const y = wrap(activate(x), () => [x], activate);
      return ops.sum(ops.mul(ops.linear(y, a), ops.linear(y, b)));
    });
    const held = live() - before;
    const gradients = backward(loss);
    return { held, gradients: [x, a, b].map((input) => gradients.get(input).toArray()), runs };
  });
}

test('a result that is redone is not held, is computed once more, and gives the same bits', (t) => {
  const before = live();
  const kept = twoUses((result) => result);
  t.deepEqual(twoUses(redoable), { held: kept.held - 64 * 64 * 4, gradients: kept.gradients, runs: 2 });
  t.is(live(), before);
});

test('a norm that is redone has the same bits, also after a residual, and frees all without a backward pass', (t) => {
  for (const kind of ['rms', 'layer']) {
    for (const dtype of ['f32', 'bf16']) {
      const norm = new nn.Norm(24, { kind });
      for (const parameter of norm.parameters()) parameter.reset({ dtype, initializer: nn.normal(1) });
      norm.initialize({ device: 'cpu' });
      const before = live();
      const weightGradient = (redoes) =>
        scope(() => {
          norm.redoes = redoes;
          const [x, y, weight] = [random(1, [5, 24]), random(2, [5, 24]), random(3, [7, 24])];
          const [narrowX, narrowY, narrowWeight] = [x, y, weight].map((values) => ops.cast(values, dtype));
          const normed = [norm.call(narrowX), norm.addAndCall(narrowX, narrowY)[0]];
          const [first, second] = normed.map((rows) => ops.linear(rows, narrowWeight));
          ops.linear(norm.call(narrowY), narrowWeight);
          return backward(ops.sum(ops.mul(first, second)))
            .get(weight)
            .toArray();
        });
      t.deepEqual(weightGradient(true), weightGradient(false), `${kind} in ${dtype}`);
      t.is(live(), before);
      norm.dispose();
    }
  }
});
