// Each of these fails the job, so each has ranks of its own.
import ava from 'ava';
import { backward, LossContext, Mesh, ops, shardDecoder, tensor } from '../../dist/index.js';
import { runRanks } from '../support/ranks.js';
import { thrownBy } from './support.js';
import { documentsOf, packed, tinyDecoder } from './tiny-decoder.js';

const test = ava.serial;
const variable = (length = 2) => ops.ones([length]).requireGradient();

function train(mesh, options) {
  const loss = shardDecoder(tinyDecoder(), mesh).loss(mesh.lossContext(), packed(documentsOf([4])), options);
  backward(loss.mean());
}

const fail = () => {
  throw new RangeError('a bug of the user');
};

/** What the two ranks do, where `odd` is true on rank 1; and the code and message that each must get. */
const CASES = {
  'different collectives': {
    run: (mesh, odd) => mesh.lossContext().data[odd ? 'allGather' : 'allReduce'](variable()),
    codes: ['collective', 'collective'],
    message: /(?=.*rank 0)(?=.*rank 1)(?=.*allReduce)(?=.*allGather)/,
  },
  'different shapes': {
    run: (mesh, odd) => mesh.lossContext().data.allReduce(variable(odd ? 3 : 2)),
    codes: ['collective', 'collective'],
    message: /(?=.*\[2\])(?=.*\[3\])/,
  },
  'a skipped unit that exchanges rows': {
    run: (mesh, odd) => train(mesh, { layer: ({ index, hidden, run }) => (odd && index === 0 ? hidden : run(hidden)) }),
    codes: ['collective', 'collective'],
    message: /(?=.*rank 0)(?=.*rank 1)(?=.*layers\.0)/,
  },
  'a context that one rank uses twice': {
    run: (mesh, odd) => {
      const context = mesh.lossContext();
      context.complete(tensor(1), 1);
      (odd ? context : mesh.lossContext()).complete(tensor(1), 1);
    },
    codes: ['transport', 'state'],
    message: /this loss context is used up/,
  },
  'a slot that one rank lacks': {
    run: ({ world }, odd) =>
      new LossContext({ slots: odd ? [world] : [world, world], coordinator: world }).slot(1).allReduce(variable()),
    codes: ['transport', 'completion'],
    message: /slot 1: this context has only 1 slots/,
  },
  'different numbers of slots': {
    run: ({ world }, odd) =>
      new LossContext({ slots: odd ? [world] : [world, world], coordinator: world }).complete(tensor(1), 1),
    codes: ['completion', 'completion'],
    message: /rank 1 gave 1 slots, but rank 0 gave 2/,
  },
  'a negative count': {
    run: (mesh, odd) => mesh.lossContext().complete(tensor(1), odd ? -1 : 1),
    codes: ['transport', 'statistics'],
    message: /the count is -1/,
  },
  'a backward pass that goes around the context': {
    run: (mesh) => backward(ops.sum(mesh.lossContext().data.allReduce(variable()))),
    codes: ['state', 'state'],
    message: /have not agreed to run; pass the whole loss to the context's complete/,
  },
  'an exception in a callback': {
    run: (mesh, odd) => train(mesh, { layer: ({ index, hidden, run }) => (odd && index === 1 ? fail() : run(hidden)) }),
    codes: ['transport', 'model'],
    message: /the model failed: a bug of the user/,
    cause: 'a bug of the user',
  },
  'an exception in the objective': {
    run: (mesh, odd) => train(mesh, { objective: ({ hidden }) => (odd ? fail() : { sum: ops.sum(hidden), count: 1 }) }),
    codes: ['transport', 'objective'],
    message: /the objective failed: a bug of the user/,
    cause: 'a bug of the user',
  },
};

export const attempt = (group, name) =>
  thrownBy(() => CASES[name].run(new Mesh(group, { expertParallel: 2 }), group.rank === 1));

for (const [name, { codes, message, cause }] of Object.entries(CASES)) {
  test(`every rank gets a clear error: ${name}`, async (t) => {
    // Far less than the ranks' own timeout, which must not be what ends them.
    t.timeout(30_000);
    const errors = await runRanks(2, import.meta.url, 'attempt', name);
    t.deepEqual(
      errors.map(({ code }) => code),
      codes,
      JSON.stringify(errors),
    );
    for (const error of errors) t.regex(error.message, message);
    t.is(errors[1].cause, cause);
  });
}
