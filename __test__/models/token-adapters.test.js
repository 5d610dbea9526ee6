// PEFT's adapters that change the embedding or the head, from __test__/scripts/fixtures/token_adapters.py.
import { cpSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import ava from 'ava';
import * as sl from '../../dist/index.js';
import { train } from '../../dist/jobs/jobs.js';
import { defaultDevice } from '../../dist/tensor/device.js';
import { attachedSnapshots } from '../../dist/tensor/snapshots.js';
import { runRanks } from '../support/ranks.js';
import { scratchFolder } from '../support/scratch.js';
import { SWEEPS } from '../support/sweeps.js';
import { metricsOf, writeRows } from '../trainer/support.js';
import { assertNear, fixturePath, logitsOf, open, packed, readJson, variantOf } from './support.js';

const test = ava.serial;
const adapterPath = (...names) => fixturePath('..', 'token-adapters', ...names);
const CASES = readJson(adapterPath('expected.json'));
const NO_DROPOUT = { attn_pdrop: 0, embd_pdrop: 0, resid_pdrop: 0 };

/** The mean cross-entropy, worked out here from the logits. */
function lossOf(decoder, documents) {
  const terms = documents.flatMap((tokens) => {
    const logits = logitsOf(decoder, [tokens]);
    const size = logits.length / tokens.length;
    return tokens.slice(1).map((label, at) => {
      const row = logits.slice(at * size, (at + 1) * size);
      return Math.log(row.reduce((sum, logit) => sum + Math.exp(logit), 0)) - row[label];
    });
  });
  return terms.reduce((sum, term) => sum + term) / terms.length;
}

async function adapted(t, base, folder, options) {
  const decoder = await sl.loadDecoder(base);
  t.teardown(() => decoder.dispose());
  sl.loadAdapter(decoder, folder, options);
  return decoder.initialize().train(false);
}

for (const [name, { base, documents, losses }] of Object.entries(CASES)) {
  test(`${name}: PEFT's loss, when it is loaded, merged, trained further and saved`, async (t) => {
    const folder = scratchFolder(t);
    const [model, out] = [variantOf(t, base, NO_DROPOUT), join(folder, 'run')];
    const has = (decoder, loss, what) => assertNear(t, [lossOf(decoder, documents)], [loss], what, 2e-5);
    const decoder = await adapted(t, model, adapterPath(name));
    has(decoder, losses[0], 'loaded');
    sl.mergeAdapter(decoder);
    sl.saveDecoder(decoder, join(folder, 'merged'));
    has(await open(t, join(folder, 'merged')), losses[0], 'merged');

    const data = writeRows(
      join(folder, 'data.jsonl'),
      documents.map((tokens) => ({ input_ids: tokens })),
    );
    const training = { steps: 4, lr: 0.01, schedule: 'constant', precision: 'f32', ranks: SWEEPS ? 3 : 1 };
    await train({ model, data, out, adapter: adapterPath(name), ...training }, { inProcess: !SWEEPS });
    const saved = await adapted(t, model, join(out, 'adapter'));
    const curve = [...metricsOf(out).map(({ loss }) => loss), lossOf(saved, documents)];
    assertNear(t, curve.slice(0, losses.length), losses, 'losses', 2e-5);
    for (const [index, source] of (SWEEPS ? [out, join(out, 'adapter')] : [out]).entries()) {
      await sl.exportCheckpoint(source, { out: join(folder, `${index}`), merge: true, exportDtype: 'f32' });
      has(await open(t, join(folder, `${index}`)), curve.at(-1), `merged from ${source}`);
    }
  });
}

/** Runs on each rank. Only the first has a batch. */
export async function mergeOnRanks(group, folder) {
  const losses = [];
  for (const [name, { base, documents }] of Object.entries(CASES)) {
    const decoder = await sl.loadDecoder(fixturePath(base));
    sl.loadAdapter(decoder, adapterPath(name));
    const mesh = new sl.Mesh(group);
    const model = sl.shardDecoder(decoder.train(false), mesh);
    sl.scope(() => {
      const loss = model.loss(mesh.lossContext(), packed(group.rank === 0 ? documents : []));
      losses.push(loss.globalSum().item() / Number(loss.count));
      sl.backward(loss.mean());
    });
    sl.mergeAdapter(decoder, { group });
    sl.saveDecoder(decoder, join(folder, name), { group });
    decoder.dispose();
  }
  return losses;
}

if (SWEEPS)
  test("a sharded decoder has PEFT's loss, and so has its merge", async (t) => {
    const folder = scratchFolder(t);
    const [found] = await runRanks(3, import.meta.url, 'mergeOnRanks', folder);
    t.falsy(found.error);
    for (const [index, [name, { documents, losses }]] of Object.entries(CASES).entries()) {
      const merged = lossOf(await open(t, join(folder, name)), documents);
      assertNear(t, [found[index], merged], [losses[0], losses[0]], name, 2e-5);
    }
  });

test("trained rows get the whole table's gradient in their rows, with smoothing and from an objective too", async (t) => {
  const { base, documents } = CASES['rows-tied'];
  const model = variantOf(t, base, NO_DROPOUT);
  const mesh = new sl.Mesh(sl.world());
  const batch = { ...packed(documents), labels: documents.flat().with(2, -100) };
  const objective = ({ hidden, head, targets }) =>
    sl.nn.crossEntropyTerms(sl.ops.linear(hidden, head), sl.tensor(targets), { labelSmoothing: 0.2 });
  const gradientOf = (decoder, parameter, options) => {
    const sharded = sl.shardDecoder(decoder, mesh);
    return sl.scope(() =>
      sl
        .backward(sharded.loss(mesh.lossContext(), batch, options).mean())
        .get(parameter)
        .toArray(),
    );
  };
  const merged = await adapted(t, model, adapterPath('rows-tied'));
  sl.mergeAdapter(merged);
  const whole = gradientOf(merged, merged.head.weight, { labelSmoothing: 0.2 });
  const expected = [25, 5, 24].flatMap((id) => whole.slice(16 * id, 16 * (id + 1)));
  for (const options of [{ labelSmoothing: 0.2 }, { objective }]) {
    const decoder = await adapted(t, model, adapterPath('rows-tied'));
    const before = decoder.head.weight.value.toArray();
    assertNear(t, gradientOf(decoder, decoder.head.trainedRows, options), expected, Object.keys(options)[0], 1e-5);
    t.deepEqual(decoder.head.weight.value.toArray(), before);
  }
});

test('a save in flight has read a frozen table before trained rows are put into it', async (t) => {
  const { base, documents } = CASES['rows-apart'];
  const decoder = await adapted(t, fixturePath(base), adapterPath('rows-apart'));
  const [before, seen] = [decoder.head.weight.value.toArray(), []];
  const record = sl.captureAsync(join(scratchFolder(t), 'record'), { model: decoder });
  for (const snapshot of attachedSnapshots) snapshot.awaitReads = () => seen.push(decoder.head.weight.value.toArray());
  logitsOf(decoder, documents);
  record.dispose();
  // A GPU's save has its own copy on the host, so nothing waits for it.
  t.deepEqual(seen, defaultDevice() === 'cpu' ? [before] : []);
});

test('rows that cannot be are refused, and the model stays as it was', async (t) => {
  const decoder = await sl.loadDecoder(fixturePath('qwen2'));
  const refusals = [
    [{ embed_tokens: [9, 24, 26], lm_head: [24, 1] }, 'format', /trains the row 26, but the tables have 26/],
    [{ embed_tokens: [9, 9, 25], lm_head: [24, 1] }, 'format', /must not repeat an id/],
    [{ embed_tokens: [9, 24], lm_head: [24, 1] }, 'format', /trainable_tokens_delta is \[3, 16\], not \[2, 16\]/],
    [{ o_proj: [1] }, 'unsupported', /trains rows of model.embed_tokens and lm_head/],
    ['all', 'format', /trainable_token_indices/],
  ];
  for (const [trainable_token_indices, code, message] of refusals) {
    const folder = scratchFolder(t);
    cpSync(adapterPath('rows-by-table'), folder, { recursive: true });
    const config = { ...readJson(folder, 'adapter_config.json'), trainable_token_indices };
    writeFileSync(join(folder, 'adapter_config.json'), JSON.stringify(config));
    t.throws(() => sl.loadAdapter(decoder, folder), { code, message });
  }
  t.is(decoder.config.vocabularySize, 24);
  t.true(decoder.parameters().every(({ trainable }) => trainable));
});

test("an adapter of PEFT's gives its logits on a base that is quantized again", async (t) => {
  const [folder, source] = [scratchFolder(t), fixturePath('..', 'adapters', 'nf4')];
  const { base, logits } = readJson(source, 'expected.json');
  const [adapter, out] = [source, join(folder, 'merged')];
  await sl.exportCheckpoint(adapter, { out, merge: true, model: fixturePath(base), adapter, quantize: 'nf4' });
  const { documents } = readJson(fixturePath('llama', 'expected.json'));
  assertNear(t, logitsOf(await open(t, out), documents), logits, 'logits');
});
