// Sampling and groups on any layout give one process's results, whatever each rank has to do.
import { setTimeout } from 'node:timers/promises';
import test from 'ava';
import { world } from '../../dist/distributed/job/world.js';
import {
  backward,
  generateMany,
  loadDecoder,
  Mesh,
  memoryUse,
  Sampler,
  scope,
  shardDecoder,
} from '../../dist/index.js';
import { defaultDevice } from '../../dist/tensor/device.js';
import { assertShardsMatch, gradientShards, sharedRun } from '../distributed/support.js';
import { assertNear, fixturePath, packed } from '../models/support.js';
import { sampled } from '../support/sweeps.js';
import { episodesOf, REQUESTS } from './support.js';

const LAYOUTS = sampled(
  [
    [2, 'gemma4_text-layers', {}],
    [2, 'qwen3_5_moe_text', { expertParallel: 2 }],
    [2, 'deepseek_v3', { expertParallel: 2, reproducible: true }],
    [2, 'llama', { replicas: 2 }],
    [4, 'gpt_oss', { expertParallel: 2 }],
    [4, 'gemma4', { replicas: 2 }],
    [4, 'mixtral', { expertParallel: 2, replicas: 2 }],
  ],
  0,
  1,
);

const PAIRS = [
  [3, 9, 4, 1],
  [3, 9, 4, 2, 2],
  [5, 6],
  [5, 7],
];

async function answersOf(model, count) {
  const answers = {};
  const options = { temperature: 1, maxNewTokens: 3, samples: 2 };
  for await (const { prompt, sample, token } of generateMany(model, PAIRS, options)) {
    if (count-- === 0) break;
    answers[[prompt, sample]] = [...(answers[[prompt, sample]] ?? []), token ?? 'end'];
  }
  return answers;
}

/** The first rank has one request, the last has all others, and those between have none. */
async function runLayout(group, name, layout) {
  const [mesh, { rank, size }] = [new Mesh(group, layout), group];
  const model = shardDecoder(await loadDecoder(fixturePath(name), { dtype: 'f32' }), mesh, { recompute: true });
  const own = REQUESTS.filter((_, index) => rank === (index === 0 ? 0 : size - 1));
  const { live } = memoryUse();
  let gathers = 0;
  const { startGather } = Object.getPrototypeOf(group);
  mesh.shards.startGather = (...args) => {
    gathers++;
    return startGather.apply(mesh.shards, args);
  };
  const sampler = new Sampler(model, { recordsExperts: true });
  const failure = await sampler
    .serve(async () => {
      if (rank === 0) await setTimeout(20).then(() => Promise.reject(new Error('from a reward')));
      await sampler.open([1], { seed: 0, key: [], maxTokens: 2 }).turn({ stopTokens: [] });
      await new Promise(() => {});
    })
    .catch(({ message }) => message);
  gathers = 0;
  const episodes = await episodesOf(sampler, own);
  const gathersWhenKept = gathers;
  const resharded = await episodesOf(
    new Sampler(model, { recordsExperts: true, keepsWeights: false }),
    own.slice(0, 2),
  );
  const [answers, afterLeaving] = [await answersOf(model, Infinity), await answersOf(model, rank === 0 ? 1 : Infinity)];
  const leaked = memoryUse().live - live;
  const gradients = scope(() => {
    const documents = rank === size - 1 ? PAIRS : [];
    const groups = size > 1 ? documents.slice(2).map(() => 2) : undefined;
    model.model.train(false);
    const loss = model.loss(mesh.lossContext(), { ...packed(documents), groups }, { routerAuxLoss: 0.5 });
    return gradientShards(model, backward(loss.mean()));
  });
  const units = model.model.stages().length;
  model.dispose();
  return { failure, episodes, resharded, answers, afterLeaving, leaked, gradients, gathersWhenKept, units };
}

export async function runLayouts(group) {
  const results = {};
  for (const [size, name, layout] of LAYOUTS)
    if (size === group.size) results[name] = await runLayout(group, name, layout);
  return results;
}

/** A GPU rounds otherwise in other batches, but too little to change these tokens. */
function assertAlike(t, found, expected) {
  if (defaultDevice() === 'cpu') return t.deepEqual(found, expected);
  const all = (name) => [found, expected].map((episodes) => episodes.flatMap((episode) => episode[name]));
  t.deepEqual(...all('tokens'));
  assertNear(t, ...all('logProbabilities'), 'log-probabilities');
}

const RUNS = { 2: sharedRun(2, import.meta.url, 'runLayouts'), 4: sharedRun(4, import.meta.url, 'runLayouts') };

for (const [size, name, layout] of LAYOUTS) {
  test.serial(`${name} on ${size} ranks with ${JSON.stringify(layout)}`, async (t) => {
    const [alone, ranks] = [await runLayout(world(), name, {}), (await RUNS[size]()).map((all) => all[name])];
    assertAlike(
      t,
      ranks.flatMap(({ episodes }) => episodes),
      alone.episodes,
    );
    t.deepEqual(Object.assign({}, ...ranks.map(({ answers }) => answers)), alone.answers);
    for (const [rank, own] of ranks.entries()) {
      t.is(own.failure, `${rank === 0 ? '' : 'rank 0 failed: '}from a reward`);
      assertAlike(t, own.resharded, own.episodes.slice(0, 2));
      if (rank > 0) t.deepEqual(own.afterLeaving, own.answers);
      t.true(own.gathersWhenKept <= own.units, `${own.gathersWhenKept} gathers`);
      t.is(own.leaked, 0);
    }
    assertShardsMatch(
      t,
      ranks.map(({ gradients }) => gradients),
      alone.gradients,
      name,
      1e-4,
    );
  });
}
