import test from 'ava';
import { nn, noGrad, ops, scope } from '../../dist/index.js';
import { GroupedLinear } from '../../dist/nn/layers/linear.js';
import { ExpertCounts } from '../../dist/tensor/ops/support/expert-counts.js';

const [ROWS, INPUTS, OUTPUTS] = [512, 32, 64];
/** The outputs are about 6, where bf16 has steps of 1/32. */
const TERM = 1 / 256;

const LAYERS = {
  Linear: [(options) => new nn.Linear(INPUTS, OUTPUTS, options), () => []],
  GroupedLinear: [
    (options) => new GroupedLinear(2, INPUTS, OUTPUTS, options),
    () => [new ExpertCounts([ROWS - 100, 100])],
  ],
};

for (const [name, [make, more]] of Object.entries(LAYERS)) {
  for (const isQuantized of [false, true]) {
    test(`in bf16, an adapter's term below the rounding step counts on average: ${name}, NF4 ${isQuantized}`, (t) => {
      const meanWith = (term) => {
        const layer = make({ bias: false, initializer: nn.normal(1) });
        layer.weight.reset({ dtype: 'bf16' });
        if (isQuantized) layer.quantize();
        const { a, b } = layer.addLora({ rank: 1, alpha: 1 });
        a.reset({ initializer: nn.constant(1 / INPUTS) });
        b.reset({ initializer: nn.constant(term) });
        layer.initialize();
        t.teardown(() => layer.dispose());
        return scope(() => {
          const x = ops.cast(ops.add(ops.randomNormal([ROWS, INPUTS], { key: 1n }), 1), 'bf16');
          return ops
            .mean(
              ops.cast(
                noGrad(() => layer.call(x, ...more())),
                'f64',
              ),
            )
            .item();
        });
      };
      const share = (meanWith(TERM) - meanWith(0)) / TERM;
      t.true(Math.abs(share - 1) < 0.1, `${share}`);
    });
  }
}
