import { cpSync } from 'node:fs';
import ava from 'ava';
import { Accumulator, backward, Mesh, nn, ops, scope, shard, tensor, train } from '../../dist/index.js';
import { underMpirun } from '../support/launchers.js';
import { runRanks } from '../support/ranks.js';
import { assertFails, cli, distance, outcomeOf, tinyRun } from '../trainer/support.js';
import { launcherTest, runOf, trainCommand } from './support.js';

const test = ava.serial;
const RUN = { steps: 3, batchSize: 9, eps: 1e-4 };

for (const layout of [
  { ranks: 2, replicas: 2 },
  { ranks: 4, replicas: 2, expertParallel: 2 },
  { ranks: 6, replicas: 3, recompute: true },
]) {
  test(`${JSON.stringify(layout)} gives one process's result`, async (t) => {
    const { at, options } = await tinyRun(t, RUN);
    await train({ ...options, out: at('one') });
    await train({ ...options, ...layout });
    t.true(distance(options.out, at('one')) < 1e-5, String(distance(options.out, at('one'))));
    const held = (out) => runOf(out).ranks.reduce((total, { parameters }) => total + parameters, 0);
    t.is(held(options.out), layout.replicas * held(at('one')));
  });
}

test("a record from inside a step has all replicas' gradients, on any layout", async (t) => {
  const { at, options } = await tinyRun(t, { ...RUN, ranks: 4, replicas: 2, saveMinutes: 1e-9, keep: 100 });
  await train(options);
  const resumed = async (name, changes) => {
    for (const part of ['checkpoints/step-000002-microbatch-2', 'metrics.jsonl'])
      cpSync(at('run', part), at(name, part), { recursive: true });
    await train({ ...options, ...changes, out: at(name), resume: true });
    return at(name);
  };
  t.deepEqual(outcomeOf(await resumed('same')), outcomeOf(options.out));
  for (const [ranks, replicas] of [
    [1, 1],
    [3, 3],
  ])
    t.true(distance(await resumed(`on-${ranks}`, { ranks, replicas }), options.out) < 1e-5);
});

class Pair extends nn.Module {
  used = new nn.Parameter([2], nn.constant(1));
  usedByOne = new nn.Parameter([2], nn.constant(1));
  unused = new nn.Parameter([2], nn.constant(1));

  forward(rank) {
    const sum = ops.sum(ops.mul(this.used.value, tensor([rank + 1, 10])));
    return rank === 3 ? ops.add(sum, ops.sum(this.usedByOne.value)) : sum;
  }
}

export function gradientsOfReplicas(group) {
  const mesh = new Mesh(group, { replicas: 2 });
  const model = shard(new Pair(), mesh);
  const loss = () => {
    const context = mesh.lossContext();
    return context.complete(
      model.forward(context, (pair) => pair.call(group.rank)),
      1,
    );
  };
  const shards = (gradients) => model.parameters().map((parameter) => gradients.get(parameter)?.item());
  return scope(() => {
    const [twice, window] = [backward(loss().sum, { into: backward(loss().sum) }), new Accumulator(model.parameters())];
    window.backward(loss());
    window.add(backward(loss().sum), { count: 4 });
    return [shards(twice), shards(window.finish('sum').gradients)];
  });
}

test('every replica gets the whole sum, with a window or without, and what none used stays absent', async (t) => {
  const [first, second] = [
    [20, 2, null],
    [80, 2, null],
  ].map((shards) => [shards, shards]);
  t.deepEqual(await runRanks(4, import.meta.url, 'gradientsOfReplicas'), [first, second, first, second]);
});

launcherTest('--replicas hosts shards within each host', async (t) => {
  const { at, options } = await tinyRun(t, RUN);
  await train({ ...options, ranks: 4, replicas: 2, out: at('numbered') });
  const on = (host) =>
    underMpirun('MPICH', 4, [
      'sh',
      '-c',
      `SHARDLINE_HOST=$((${host})) "$@"`,
      'sh',
      ...trainCommand({ ...options, replicas: 'hosts' }),
    ]).ended;
  t.regex((await on('PMI_RANK % 2')).stderr, /consecutive ranks on each, but the ranks are on the hosts \[0,1,0,1\]/);
  t.regex((await on('PMI_RANK / 2')).stderr, /2 hosts, 2 replicas, over mpi/);
  t.deepEqual(outcomeOf(options.out), outcomeOf(at('numbered')));
});

test('replicas must divide the ranks', async (t) => {
  assertFails(
    t,
    await cli('train', (await tinyRun(t, { ranks: 3, replicas: 2 })).options),
    2,
    /--replicas 2 .* must divide/,
  );
});
