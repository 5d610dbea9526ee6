import test from 'ava';
import { adamw, defineAlgorithm, memoryUse, Optimizer, tensor } from '../../dist/index.js';
import { gradientsOf, parameterOf, snapshot } from './support.js';

/** A built-in group, and one whose algorithm has the slot `old`. */
function beside(update, length = 3) {
  const whole = Array.from({ length }, (_, index) => index);
  const parameters = [parameterOf('built-in', [1]), parameterOf('custom', whole)];
  const groups = [adamw(), defineAlgorithm({ name: 'mine', slots: ['old'], update })].map((algorithm, index) => ({
    parameters: [parameters[index]],
    algorithm,
  }));
  const gradients = gradientsOf(parameters, [[1], whole.map((value) => -1 - value)]);
  return { whole, parameters, gradients, optimizer: new Optimizer(groups) };
}

test('a large parameter is updated in pieces, and an input may be handed back as another output', (t) => {
  const update = ({ weight, gradient }) => ({ weight: gradient, state: { old: weight } });
  const { whole, parameters, gradients, optimizer } = beside(update, 150_001);
  optimizer.step(gradients);
  const [, { weight, slots }] = snapshot(optimizer, parameters);
  t.true(whole.every((value, index) => weight[index] === -1 - value && slots.old[index] === value));

  const swap = beside(({ weight, state }) => ({ weight: state.old, state: { old: weight } }));
  for (const expected of [[0, 0, 0], swap.whole]) {
    swap.optimizer.step(swap.gradients);
    t.deepEqual(swap.parameters[1].shard.toArray(), expected);
  }
});

test('a mistake in the algorithm shows before any group is written', (t) => {
  const mistakes = [
    [
      'shape',
      /mine failed on the parameter custom: it returned f32\[1\]/,
      ({ state }) => ({ weight: tensor([1]), state }),
    ],
    ['dtype', /f64\[3\] for old/, ({ weight }) => ({ weight, state: { old: tensor([1, 2, 3], { dtype: 'f64' }) } })],
    ['argument', /no tensor for old/, ({ weight }) => ({ weight, state: {} })],
    ['argument', /is not a function/, ({ weight }) => weight.misspelt()],
  ];
  for (const [code, message, update] of mistakes) {
    const { parameters, gradients, optimizer } = beside(update);
    const before = [snapshot(optimizer, parameters), memoryUse().live];
    t.throws(() => optimizer.step(gradients), { code, message });
    t.deepEqual([snapshot(optimizer, parameters), memoryUse().live], before);
    t.true(optimizer.consistent);
  }
});

test('a failure that the rehearsal did not meet blocks steps and exports until state is loaded', (t) => {
  let calls = 0;
  const { gradients, optimizer } = beside((current) => (++calls === 2 ? undefined : current));
  t.throws(() => optimizer.step(gradients), { code: 'argument' });
  t.throws(() => optimizer.step(gradients), { code: 'state', message: /go on from a checkpoint/ });
  t.throws(() => optimizer.exportState(), { code: 'state' });
  optimizer.loadState(new Map());
  t.true(optimizer.step(gradients).applied);
});
