// Sampling on a GPU. The families' samples and groups are compared in sampling/families.test.js.
import test from 'ava';
import { Sampler, scope } from '../../dist/index.js';
import { native } from '../../dist/native/index.js';
import { assertNear, logitsOf, open, packed, variantOf } from '../models/support.js';
import { episodesOf, inTraining, REQUESTS, rowsOfPasses } from '../sampling/support.js';
import { counted } from './support.js';

const HEADS = { head_dim: 64, num_attention_heads: 2, num_key_value_heads: 1, num_hidden_layers: 1 };

test('in bf16, flash attention reads the cache, and a pass waits for the GPU once', async (t) => {
  const folder = variantOf(t, 'mixtral', HEADS, { weights: false });
  const decoder = await open(t, folder, { fromScratch: true, dtype: 'bf16' });
  const sample = (options) =>
    episodesOf(
      new Sampler(decoder, options),
      REQUESTS.slice(0, 2).map((one) => ({ ...one, maxTokens: 6 })),
    );
  const episodes = await sample({ recordsExperts: true });
  for (const episode of episodes)
    assertNear(t, episode.logProbabilities, inTraining(decoder, episode), 'log-probabilities', 0.01);
  const { passedOver, tried } = native.kernelChoices(true).find(({ job }) => job === 'attention');
  t.true(tried.some((name) => name.includes('CACHED=true')) && !passedOver.some(({ hasFailed }) => hasFailed));

  const [rows, before] = [rowsOfPasses(decoder), native.gpuCounters()];
  await sample({});
  const since = (name) => native.gpuCounters()[name] - before[name];
  // The prompt's pass chooses no token, and each choice is two numbers.
  t.deepEqual([since('waits'), since('downloadedBytes')], [rows.length - 1, 2 * 3 * 16]);
  const [{ tokens, experts }] = episodes;
  const given = { experts: Int32Array.from([...experts, ...experts]), groups: [2] };
  t.is(counted(() => logitsOf(decoder, [tokens, tokens], given)).waits, 1, 'groups and experts add no wait');
  const others = Int32Array.from(experts, (expert) =>
    expert < 0 ? expert : (expert + 1) % decoder.routers[0].experts,
  );
  const taken = scope(() => decoder.call({ ...packed([tokens]), experts: others }).routings[0].experts.toArray());
  const ran = others.indexOf(-1);
  t.deepEqual(taken.slice(0, ran), [...others.subarray(0, ran)]);
});
