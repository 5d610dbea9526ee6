import { execFileSync } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import test from 'ava';
import { native } from '../dist/native/index.js';
import * as ops from '../dist/ops.js';
import { tensor, withGradient } from '../dist/tensor/index.js';
import { input, rowProblems } from './support/op-table.js';

const doubled = (x) => x.toArray().map((value) => 2 * value);

/** The problems of an op that doubles its input, with faults put into its values or its gradient. */
function problemsWith({ forward = () => {}, backward = () => {} }) {
  const faulty = (x, fault) => {
    const values = doubled(x);
    fault(values);
    return tensor(values, { dtype: x.dtype });
  };
  const row = {
    cases: [{ x: input([100]) }],
    op: ({ x }) =>
      withGradient({
        name: 'double',
        inputs: [x],
        forward: () => ({ output: faulty(x, forward) }),
        backward: ({ grad }) => [faulty(grad, backward)],
      }),
    reference: ({ x }) => ({ shape: x.shape, data: x.data.map((value) => 2 * value) }),
  };
  return rowProblems(row, 'f32', 'cpu').join('\n');
}

const nudge = (values) => values.fill(values[57] + 0.01, 57, 58);

test('the op table passes a correct op', (t) => t.is(problemsWith({}), ''));

test('the op table finds one wrong value', (t) => t.regex(problemsWith({ forward: nudge }), /element 57 of output 0/));

test('the op table finds one wrong gradient', (t) => t.regex(problemsWith({ backward: nudge }), /gradient of x/));

test('the op table finds a leak', (t) => t.regex(problemsWith({ forward: () => tensor(1).keep() }), /were live/));

test('the op table finds bits that depend on the thread count', (t) => {
  const forward = (values) => values.fill(values[0] * (1 + 1e-6 * native.cpuSettings().threads), 0, 1);
  t.regex(problemsWith({ forward }), /thread count/);
});

test('every op has a row or a test in the ops folder, whose title starts with its name', (t) => {
  const script = fileURLToPath(new URL('support/op-titles.js', import.meta.url));
  const titles = JSON.parse(execFileSync(process.execPath, [script], { encoding: 'utf8' }));
  const tested = new Set(titles.flatMap((title) => title.match(/^\w+((, | and )\w+)*/)?.[0].split(/, | and /)));
  t.deepEqual(
    Object.keys(ops).filter((name) => !tested.has(name)),
    [],
  );
});
