import ava from 'ava';
import { memoryUse, setMemoryLimit } from '../../dist/index.js';
import { train } from '../../dist/jobs/jobs.js';
import { plan } from '../../dist/jobs/plan/index.js';
import { range } from '../support/arrays.js';
import { scratchFolder } from '../support/scratch.js';
import { inSweeps } from '../support/sweeps.js';
import { outcomeOf, tinyRun, writeModel, writeRows } from '../trainer/support.js';
import { adviceIn, optionsOf, writeConfig } from './plan-cases.js';

const test = ava.serial;
const GIB = 2 ** 30;
const ALL = ['activations', 'optimizer', 'weights'];
/** A card of 80 GB, in GiB. */
const CARD = { device: 'cuda', memory: 80e9 / GIB };

const LLAMA_8B = {
  ...{ model_type: 'llama', vocab_size: 128256, hidden_size: 4096, num_hidden_layers: 32, intermediate_size: 14336 },
  ...{ num_attention_heads: 32, num_key_value_heads: 8, max_position_embeddings: 131072 },
};

const QWEN3_32B = {
  ...{ model_type: 'qwen3', vocab_size: 151936, hidden_size: 5120, num_hidden_layers: 64, intermediate_size: 25600 },
  ...{ num_attention_heads: 64, num_key_value_heads: 8, head_dim: 128 },
};

const sizesOf = ({ needed, hostNeeded }) => `GPU ${needed / GIB} GiB, host ${hostNeeded / GIB} GiB`;

inSweeps(test)('Llama 3.1 8B fits one card on an example of 500,000 tokens', async (t) => {
  const model = writeConfig(scratchFolder(t), LLAMA_8B);
  const planned = await plan({ model, ...CARD, maxLength: 500_000, batchSize: 1, offload: ALL });
  t.log(sizesOf(planned), planned.tensors);
  t.like(planned, { trained: 8_030_261_248, workload: { tokens: 500_000, targets: 500_000 }, fits: true });
  t.true(planned.offloaded > 32 * 500_000 * 4096 * 2 + 14 * planned.trained);
});

inSweeps(test)('a model of 32B parameters is trained in full on one card, if its host has the memory', async (t) => {
  const options = { model: writeConfig(scratchFolder(t), QWEN3_32B), ...CARD, offload: ALL };
  const planned = await plan({ ...options, hostMemory: 768 });
  t.log(sizesOf(planned), planned.tensors);
  t.like(planned, { trained: 32_762_123_264, fits: true });
  // bf16 weights, and f32 masters, gradients and two moments.
  t.true(Math.abs(planned.offloaded / (18 * planned.trained) - 1) < 0.02);
});

test('a plan offers to offload only what the host has room for', async (t) => {
  const model = writeConfig(scratchFolder(t), { ...LLAMA_8B, num_hidden_layers: 2, vocab_size: 1000 });
  const options = { model, device: 'cuda', memory: 6.5, maxLength: 256, batchSize: 1 };
  const [first, ...others] = (await plan(options)).remedies;
  t.like(first, { flags: '--offload optimizer', changesResult: false });
  t.true(others.at(-1).changesResult);
  const advised = { ...options, ...optionsOf(first.flags) };
  t.like(await plan(advised), { fits: true, needed: first.needed, hostNeeded: first.hostNeeded, hostAvailable: null });
  const hostMemory = (0.9 * first.hostNeeded) / GIB;
  const cramped = await plan({ ...advised, hostMemory });
  t.like(cramped, { fits: false, remedies: [{ flags: '--optimizer adamw8bit', changesResult: true }] });
});

inSweeps(test)('a plan offers to divide a long example over the ranks that are there', async (t) => {
  const model = writeConfig(scratchFolder(t), { ...LLAMA_8B, num_hidden_layers: 1, vocab_size: 1000 });
  const options = { model, device: 'cuda', ranks: 2, maxLength: 65536, batchSize: 2, recompute: true };
  const memory = (0.85 * (await plan({ ...options, memory: 80 })).needed) / GIB;
  const { remedies } = await plan({ ...options, memory });
  t.like(remedies, [{ flags: '--context-parallel 2', changesResult: false }]);
});

test('on the CPU, offloading changes nothing', async (t) => {
  const { at, options } = await tinyRun(t, { steps: 1, device: 'cpu' });
  await train(options);
  await train({ ...options, offload: ALL, out: at('offloaded') });
  t.deepEqual(outcomeOf(at('offloaded')), outcomeOf(options.out));
  await t.throwsAsync(train({ ...options, offload: ['gradients'] }), { message: /activations, optimizer, weights/ });
});

test('a run that is out of memory names flags, and then fits with them', async (t) => {
  const { at, options } = await tinyRun(t, { steps: 2, device: 'cpu', maxLength: 256, microBatchTokens: 1024 });
  await writeModel(options.model, 1, { num_hidden_layers: 4, mlp_only_layers: range(4), intermediate_size: 256 });
  writeRows(
    options.data,
    range(8).map((row) => ({ input_ids: range(256).map((place) => (row + place) % 31) })),
  );
  const { live, limit } = memoryUse('cpu');
  t.teardown(() => setMemoryLimit(limit, 'cpu'));
  setMemoryLimit(live + Math.floor((await plan(options)).tensorPeak / 2), 'cpu');
  const advice = adviceIn(await t.throwsAsync(train(options), { code: 'out-of-memory' }));
  t.deepEqual(advice, ['--recompute']);
  t.like(await train({ ...options, ...optionsOf(advice[0]), out: at('advised') }), { steps: 2 });
});
