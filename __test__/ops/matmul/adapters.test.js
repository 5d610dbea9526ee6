import { tensor } from '../../../dist/tensor/index.js';
import { mul, stack } from '../../../dist/tensor/ops/general.js';
import { splitColumns } from '../../../dist/tensor/ops/layers/columns.js';
import { addNf4GroupedLinear, nf4Quantize } from '../../../dist/tensor/ops/layers/nf4.js';
import { addGroupedLinear, rowGroups } from '../../../dist/tensor/ops/matmul/grouped-linear.js';
import { canJoin, joinedLinear, linears } from '../../../dist/tensor/ops/matmul/linears.js';
import { lowRankProduct } from '../../../dist/tensor/ops/matmul/low-rank.js';
import { ExpertCounts } from '../../../dist/tensor/ops/support/expert-counts.js';
import { build, range, total } from '../../support/arrays.js';
import { KEY, keepFactors } from '../../support/op-dropout.js';
import { constant, indices, input, opTable } from '../../support/op-table.js';

/** Rows, inputs and outputs: none, one, and one past a vector, a block of codes and a panel. */
const SIZES = [
  [0, 3, 2],
  [1, 1, 1],
  [5, 17, 9],
  [7, 65, 3],
  [3, 5, 65],
];
const COUNTS = [3, 0, 5, 0];
const [RANK, SCALE] = [3, 0.75];

const groupOf = (row, counts) => (counts ? counts.flatMap((count, group) => Array(count).fill(group))[row] : 0);
const sumOver = (length, term) => total(range(length).map(term));

function lowRankCase([rows, inputs, outputs], { counts, probability } = {}) {
  const groups = counts ? [counts.length] : [];
  const [a, b] = [input([...groups, RANK, inputs]), input([...groups, outputs, RANK])];
  return {
    x: input([rows, inputs]),
    a,
    b,
    keys: indices([rows], 2 ** 40, 'i64'),
    counts,
    probability,
  };
}

function lowRankReference({ x, a, b, keys, counts, probability }) {
  const [[rows, inputs], outputs] = [x.shape, b.shape.at(-2)];
  return build([rows, outputs], ([row, output]) => {
    const [group, keep] = [groupOf(row, counts), probability ? keepFactors(probability, keys.data[row], 0) : () => 1];
    const narrow = (r) =>
      sumOver(inputs, (i) => x.data[row * inputs + i] * keep(i) * a.data[(group * RANK + r) * inputs + i]);
    return SCALE * sumOver(RANK, (r) => narrow(r) * b.data[(group * outputs + output) * RANK + r]);
  });
}

/** NF4 holds -1, 0 and 1 times a block's scale exactly, so the reference needs no codes. */
const weightAt = (group, index) => ((((index * index + group + 2) % 7) % 3) - 1) / 2;
const packedWeight = (group, size) => nf4Quantize(tensor(range(size).map((index) => weightAt(group, index))));

function groupedReference({ sum, x, weight, outputs, counts }) {
  const [rows, inputs] = x.shape;
  const stored = (group, at) => (weight ? weight.data[group * outputs * inputs + at] : weightAt(group, at));
  const term = (row, output) => (i) => x.data[row * inputs + i] * stored(groupOf(row, counts), output * inputs + i);
  const before = (row, output) => sum?.data[row * outputs + output] ?? 0;
  return build([rows, outputs], ([row, output]) => before(row, output) + sumOver(inputs, term(row, output)));
}

const groupedCase = (counts) => ({ x: input([total(counts), 13]), outputs: 5, counts });
const withSum = (counts) => ({ ...groupedCase(counts), sum: input([total(counts), 5]) });

/** Layer `i` has the inputs `weight0`, `bias0` and so on. A rank of 0 is no adapter. */
function layersCase(
  leading,
  inputs,
  widths,
  { ranks = [], hasBias, frozen = [], layout = 'out-in', probability } = {},
) {
  const found = { x: input([...leading, inputs]), widths, layout, probability };
  if (probability) found.keys = indices(leading, 2 ** 40, 'i64');
  for (const [i, outputs] of widths.entries()) {
    if (layout !== 'nf4') found[`weight${i}`] = input(layout === 'out-in' ? [outputs, inputs] : [inputs, outputs]);
    if (hasBias) found[`bias${i}`] = input([outputs]);
    if (ranks[i]) Object.assign(found, { [`a${i}`]: input([ranks[i], inputs]), [`b${i}`]: input([outputs, ranks[i]]) });
  }
  for (const name of frozen) found[name] = constant(found[name].shape);
  return found;
}

function layersOp({ x, widths, layout, probability, keys, ...named }) {
  const [inputs, mask] = [x.dim(-1), probability && { probability, key: KEY, rowKeys: keys }];
  const layers = widths.map((outputs, i) => ({
    ...{ inputs, outputs, layout, bias: named[`bias${i}`] },
    weight: named[`weight${i}`] ?? packedWeight(i, outputs * inputs),
    adapter: named[`a${i}`] && { a: named[`a${i}`], b: named[`b${i}`], scale: SCALE / (i + 1), mask },
  }));
  return canJoin(x, layers) ? splitColumns(joinedLinear(x, layers), widths) : linears(x, layers);
}

function layersReference({ x, widths, layout, probability, keys, ...named }) {
  const [leading, inputs] = [x.shape.slice(0, -1), x.shape.at(-1)];
  return widths.map((outputs, layer) => {
    const [weight, bias, a, b] = ['weight', 'bias', 'a', 'b'].map((name) => named[name + layer]);
    const stored = (at) => (weight ? weight.data[at] : weightAt(layer, at));
    const { data } = build([leading.reduce((rows, size) => rows * size, 1), outputs], ([row, output]) => {
      const keep = probability ? keepFactors(probability, keys.data[row], 0) : () => 1;
      const dot = (factor) => sumOver(inputs, (i) => x.data[row * inputs + i] * factor(i));
      const rank = a?.shape[0] ?? 0;
      const adapted = sumOver(rank, (r) => dot((i) => keep(i) * a.data[r * inputs + i]) * b.data[output * rank + r]);
      const base = dot((i) => stored(layout === 'in-out' ? i * outputs + output : output * inputs + i));
      return base + (bias?.data[output] ?? 0) + (SCALE / (layer + 1)) * adapted;
    });
    return { shape: [...leading, outputs], data };
  });
}

opTable([
  {
    name: 'lowRankProduct',
    cases: [
      ...SIZES.map((sizes) => lowRankCase(sizes)),
      ...[{ probability: 0.3 }, { counts: COUNTS }, { counts: COUNTS, probability: 0.3 }].map((options) =>
        lowRankCase([8, 17, 5], options),
      ),
    ],
    op: ({ x, a, b, keys, counts, probability }) =>
      lowRankProduct(x, a, b, {
        scale: SCALE,
        counts,
        mask: probability && { probability, key: KEY, rowKeys: keys },
      }),
    reference: lowRankReference,
  },
  {
    name: 'linears',
    cases: [
      ...SIZES.map(([rows, inputs, outputs]) =>
        layersCase([rows], inputs, [outputs, 2], { layout: 'nf4', hasBias: true, ranks: [2] }),
      ),
      layersCase([2, 3], 8, [16, 8, 8], { hasBias: true }),
      layersCase([5], 7, [3, 5, 1, 2], { ranks: [2, 0, 3, 1], frozen: ['weight1', 'a2'] }),
      layersCase([5], 7, [3, 5], { ranks: [2, 2], frozen: ['x', 'weight0', 'weight1'] }),
      layersCase([5], 7, [3, 5], { ranks: [2, 2], probability: 0.3 }),
      layersCase([5], 7, [3, 5], { ranks: [0, 2], layout: 'in-out', hasBias: true }),
    ],
    op: layersOp,
    reference: layersReference,
  },
  {
    name: 'addGroupedLinear',
    cases: [COUNTS, [2, 2]].map((counts) => ({ ...withSum(counts), weight: input([counts.length, 5, 13]) })),
    // These ops write over their sum, so that is a copy.
    op: ({ sum, x, weight, counts }) => addGroupedLinear(mul(sum, 1), x, weight, rowGroups(counts, x.device), true),
    reference: groupedReference,
  },
  {
    name: 'addNf4GroupedLinear',
    cases: [...[[0, 0], [1], COUNTS].map(groupedCase), withSum(COUNTS)],
    op: ({ sum, x, outputs, counts }) =>
      addNf4GroupedLinear(
        sum && mul(sum, 1),
        x,
        stack(counts.map((_, group) => packedWeight(group, outputs * 13))),
        [outputs, 13],
        new ExpertCounts(counts),
      ),
    reference: groupedReference,
  },
]);
