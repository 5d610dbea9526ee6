// examples/family.ts, which the library was never told about, and the rest of what a family of one's own may use.
import { spawnSync } from 'node:child_process';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import ava from 'ava';
import { z } from 'zod';
import '../../build/examples/family.js';
import * as sl from '../../dist/index.js';
import { plan } from '../../dist/jobs/plan/index.js';
import { GenerationState } from '../../dist/nn/mixers/generation-state.js';
import { assertShardsMatch, gradientShards } from '../distributed/support.js';
import { writeConfig } from '../jobs/plan-cases.js';
import { episodesOf, inTraining, REQUESTS, rowsOfPasses } from '../sampling/support.js';
import { range } from '../support/arrays.js';
import { runRanks } from '../support/ranks.js';
import { scratchFolder } from '../support/scratch.js';
import { inSweeps } from '../support/sweeps.js';
import { cli, distance, outcomeOf, randomRows, writeRows } from '../trainer/support.js';
import { assertNear, logitsOf, open, packed, storedTensors } from './support.js';

// Live memory is counted for the whole process.
const test = ava.serial;
const { nn, ops } = sl;

const MODULE = fileURLToPath(new URL('../../build/examples/family.js', import.meta.url));
const [WIDTH, VOCABULARY] = [6, 31];
const SIZES = { vocab_size: VOCABULARY, hidden_size: WIDTH, intermediate_size: 9, num_hidden_layers: 2 };
const CONFIG = { model_type: 'attention_free', ...SIZES, max_position_embeddings: 17, tie_word_embeddings: false };
const DOCUMENTS = [[3, 9, 27, 4, 1], [], [8], [30, 2, 2, 11]];

/** Its weights are large, so that every part moves the logits. */
async function newDecoder(t, config = CONFIG) {
  const decoder = await sl.loadDecoder(writeConfig(scratchFolder(t), config), { fromScratch: true });
  t.teardown(() => decoder.dispose());
  for (const parameter of decoder.parameters()) parameter.reset({ initializer: nn.normal(0.5) });
  return decoder.initialize().train(false);
}

/** The logits of `tokens` when they come in pieces, as in generation. */
function logitsInPieces(decoder, tokens, starts) {
  const state = new GenerationState();
  const pieces = starts.flatMap((length, at) =>
    logitsOf(decoder, [tokens.slice(length, starts[at + 1])], { past: [{ state, length }] }),
  );
  state.dispose();
  return pieces;
}

async function newRun(t, extra) {
  const folder = scratchFolder(t);
  const at = (...names) => join(folder, ...names);
  sl.saveDecoder(await newDecoder(t), at('base'));
  const data = writeRows(at('data.jsonl'), randomRows(9));
  const options = { model: at('base'), import: [MODULE], data, batchSize: 3, microBatchTokens: 14, lr: 0.01 };
  return { at, options: { ...options, device: 'cpu', ...extra } };
}

const inThisProcess = (options, callbacks, signal) =>
  new sl.Trainer(options, callbacks).run({ inProcess: true, handleSignals: false, signal });

test("the example's mixer computes its formula on each packed document apart", async (t) => {
  const mixer = (await newDecoder(t)).layers[0].attention;
  const { boundaries } = packed(DOCUMENTS);
  const x = range(boundaries.at(-1)).map((row) => range(WIDTH).map((column) => Math.sin(row * WIDTH + column)));
  const times = (layer, row) => {
    const weight = layer.weight.value.toArray();
    return range(WIDTH).map((out) => row.reduce((sum, value, i) => sum + value * weight[out * WIDTH + i], 0));
  };
  const expected = x.flatMap((row, at) => {
    const seen = x.slice(Math.max(...boundaries.filter((start) => start <= at)), at + 1);
    const mixed = times(mixer.query, row).map((query, i) => {
      const weights = seen.map((other) => Math.exp(times(mixer.key, other)[i]));
      const sum = seen.reduce((total, other, s) => total + weights[s] * times(mixer.value, other)[i], 0);
      return sum / weights.reduce((a, b) => a + b) / (1 + Math.exp(-query));
    });
    return times(mixer.output, mixed);
  });
  assertNear(
    t,
    sl.scope(() => mixer.call(sl.tensor(x), { boundaries }).toArray()),
    expected,
    'the output',
  );
});

test('it generates with its state what it gives by recomputing, and frees that state', async (t) => {
  const [decoder, [prompt]] = [await newDecoder(t), DOCUMENTS];
  const { live } = sl.memoryUse();
  const text = [...prompt];
  for (const _ of range(8)) {
    const last = logitsOf(decoder, [text]).slice(-VOCABULARY);
    text.push(last.indexOf(Math.max(...last)));
  }
  t.deepEqual([...prompt, ...sl.generate(decoder, prompt, { maxNewTokens: 8 })], text);
  assertNear(t, logitsInPieces(decoder, text, [0, 3, 4, 9]), logitsOf(decoder, [text]), 'logits');
  t.is(sl.memoryUse().live, live);
});

test('from the command line, sharded ranks train it as one process does', async (t) => {
  const { at, options } = await newRun(t);
  await inThisProcess({ ...options, out: at('alone') });
  const { status, stderr } = await cli('train', { ...options, out: at('ranks'), ranks: 2, recompute: true });
  t.is(status, 0, stderr);
  t.true(distance(at('ranks'), at('alone')) < 1e-5);
  const key = 'model.layers.1.aft.key.weight';
  t.notDeepEqual(storedTensors(at('ranks', 'model'))[key].bytes, storedTensors(at('base'))[key].bytes);
});

inSweeps(test)('ranks that lack the family of their program are refused, though a built-in one has its name', (t) => {
  const folder = scratchFolder(t);
  const model = writeConfig(folder, { ...CONFIG, model_type: 'llama', num_attention_heads: 1 });
  const [program, data] = [join(folder, 'program.mjs'), writeRows(join(folder, 'data.jsonl'), randomRows(3))];
  const options = { model, data, out: join(folder, 'run'), fromScratch: true, device: 'cpu' };
  const source = `
    import * as sl from '${new URL('../../dist/index.js', import.meta.url)}';
    import { llama } from '${new URL('../../dist/models/families/llama.js', import.meta.url)}';
    sl.registerFamily({ ...llama });
    for (const more of [{}, { import: [process.argv[1]] }])
      await new sl.Trainer({ ...${JSON.stringify(options)}, ...more }).run().catch(({ message }) => console.log(message));`;
  writeFileSync(program, source);
  const [forgotten, itself] = spawnSync(process.execPath, [program], { encoding: 'utf8' }).stdout.split('\n');
  t.regex(forgotten, /registered the family llama, but its ranks .* as `import`$/);
  t.regex(itself, /^`import` .*program\.mjs is the program itself/);
});

test('it takes LoRA, resumes bit for bit, and exports the merged model', async (t) => {
  const { at, options } = await newRun(t, { loraRank: 2, loraDropout: 0.1 });
  await inThisProcess({ ...options, out: at('whole') });
  const stop = new AbortController();
  const stopped = inThisProcess({ ...options, out: at('run') }, { onStep: () => stop.abort() }, stop.signal);
  await t.throwsAsync(stopped, { instanceOf: sl.Interrupted });
  await inThisProcess({ ...options, out: at('run'), resume: true });
  t.deepEqual(outcomeOf(at('run')), outcomeOf(at('whole')));
  t.true('base_model.model.model.layers.0.aft.value.lora_B.weight' in storedTensors(at('run', 'adapter'), 'adapter'));

  await sl.exportCheckpoint(at('run'), { out: at('merged'), merge: true });
  const adapted = await sl.loadDecoder(at('base'));
  t.teardown(() => adapted.dispose());
  sl.loadAdapter(adapted, at('run', 'adapter'));
  const merged = logitsOf(await open(t, at('merged')), DOCUMENTS);
  assertNear(t, merged, logitsOf(adapted.initialize().train(false), DOCUMENTS), 'logits');
  t.notDeepEqual(merged, logitsOf(await open(t, at('base')), DOCUMENTS));
});

test('its plan is within 2% of the measured peak', async (t) => {
  const folder = scratchFolder(t);
  const model = writeConfig(folder, {
    ...CONFIG,
    hidden_size: 64,
    intermediate_size: 128,
    max_position_embeddings: 64,
  });
  const rows = range(8).map(() => ({ input_ids: range(64).map((at) => at % VOCABULARY) }));
  const options = {
    model,
    import: [MODULE],
    data: writeRows(join(folder, 'rows.jsonl'), rows),
    out: join(folder, 'run'),
  };
  Object.assign(options, { fromScratch: true, device: 'cpu', batchSize: 4, microBatchTokens: 256 });
  const { tensorPeak } = await plan(options);
  const [[{ peak }]] = await runRanks(1, new URL('../jobs/plan-measure.js', import.meta.url).href, 'measureRuns', [
    options,
  ]);
  t.true(Math.abs(tensorPeak / peak - 1) <= 0.02, `planned ${tensorPeak}, measured ${peak}`);
});

/** As in Gemma 4, the first block's keys and values serve all, and each block gets an embedding of its own. */
class SharingAttention extends nn.AttentionMixer {
  query = new nn.Linear(WIDTH, WIDTH);
  #rotary = new nn.Rotary([1, 0.3, 0.1]);

  constructor(isFirst) {
    super({});
    this.keyValue = isFirst ? new nn.Linear(WIDTH, WIDTH) : undefined;
  }

  forward(x, documents) {
    const heads = (layer) => this.#rotary.rotate(layer.call(x).reshape([x.dim(0), 1, WIDTH]), documents);
    const own = this.keyValue && heads(this.keyValue);
    const keys = own ? this.withEarlier(own, own, documents)[0] : documents.shared.keys;
    return [this.attend(heads(this.query), keys, keys, documents)[0], keys];
  }
}

class SharingBlock extends nn.Block {
  constructor(index) {
    super();
    [this.index, this.mixer] = [index, new SharingAttention(index === 0)];
  }

  forward(hidden, documents) {
    const [mixed, keys] = this.mixer.call(hidden, documents);
    const own = ops.slice(documents.shared.perLayer, 1, this.index * WIDTH, (this.index + 1) * WIDTH);
    return { hidden: ops.add(ops.add(hidden, own), mixed), ...(this.index === 0 && { shared: { keys } }) };
  }
}

class PerLayer extends nn.Module {
  table = new nn.Embedding(VOCABULARY, 3 * WIDTH);
  forward = (_, { tokens }) => ({ perLayer: this.table.call(tokens) });
}

const SHARING = {
  modelType: 'sharing',
  architecture: 'SharingForCausalLM',
  schema: z.object({ tied: z.boolean().default(true) }),
  build: ({ tied }) => ({
    config: { vocabularySize: VOCABULARY, hiddenSize: WIDTH, maxPositions: 9, tied, initializerRange: 0.1 },
    embedding: { sideInputs: new PerLayer() },
    layers: range(3).map((index) => new SharingBlock(index)),
    head: { norm: new nn.Norm(WIDTH) },
  }),
  names: {},
};

test('tensors that blocks share get their gradients under recomputation, and serve generation', async (t) => {
  sl.registerFamily(SHARING);
  const decoder = await newDecoder(t, { model_type: 'sharing' });
  const [text] = DOCUMENTS;
  assertNear(t, logitsInPieces(decoder, text, [0, 2, 3]), logitsOf(decoder, [text]), 'logits');

  for (const layer of decoder.layers) layer.recomputes = true;
  const loss = () => ops.mean(ops.sin(decoder.call(packed(DOCUMENTS)).hidden));
  for (const { weight } of [decoder.layers[0].mixer.keyValue, decoder.input.sideInputs.table]) {
    sl.scope(() => {
      const [gradient, start] = [sl.backward(loss()).get(weight).reshape(weight.shape), ops.clone(weight.value)];
      const lossAt = (step) => {
        sl.setFullTensor(weight, ops.add(start, ops.mul(gradient, step)));
        return loss().item();
      };
      const slope = (lossAt(0.01) - lossAt(-0.01)) / 0.02;
      assertNear(t, [slope], [ops.sum(ops.square(gradient)).item()], weight.path, 0.01);
    });
  }
});

test('a mixer or a block that does not batch samples many sequences, and sees whole documents in a group', async (t) => {
  sl.registerFamily(SHARING);
  const requests = REQUESTS.slice(3, 8).map((request) => ({ ...request, maxTokens: 6 }));
  for (const [config, rowsAtOnce] of [
    [CONFIG, 4],
    [{ model_type: 'sharing' }, 1],
  ]) {
    const decoder = await newDecoder(t, config);
    const rows = rowsOfPasses(decoder);
    const episodes = await episodesOf(new sl.Sampler(decoder, { passTokens: 1, maxSequences: 4 }), requests);
    t.is(Math.max(...rows), rowsAtOnce);
    t.deepEqual(await episodesOf(new sl.Sampler(decoder, { passTokens: 1, maxSequences: 1 }), requests), episodes);
    for (const episode of episodes.filter(({ sampled }) => sampled.length > 0))
      assertNear(t, episode.logProbabilities, inTraining(decoder, episode), 'log-probabilities');
    logitsOf(decoder, [DOCUMENTS[0], DOCUMENTS[0]], { groups: [2] });
    t.is(rows.at(-1), 10);
  }
});

test('a class says that it batches, which a subclass with a forward pass of its own must say again', async (t) => {
  const batching = (Class) =>
    class extends Class {
      static batches = true;
    };
  class Overriding extends nn.Attention {
    forward(x, documents) {
      return super.forward(x, documents);
    }
  }
  for (const [Mixer, expected] of [
    [class extends nn.Attention {}, 5],
    [Overriding, 10],
    [batching(Overriding), 5],
  ]) {
    const [attentionNorm, feedForwardNorm] = [new nn.Norm(WIDTH), new nn.Norm(WIDTH)];
    const parts = { attention: new Mixer(WIDTH, { heads: 2 }), feedForward: new nn.FeedForward(WIDTH, { width: 4 }) };
    const layers = [new nn.PreNormBlock({ ...parts, attentionNorm, feedForwardNorm })];
    sl.registerFamily({ ...SHARING, build: (config) => ({ ...SHARING.build(config), layers }) });
    const decoder = await newDecoder(t, { model_type: 'sharing' });
    const rows = rowsOfPasses(decoder);
    logitsOf(decoder, [DOCUMENTS[0], DOCUMENTS[0]], { groups: [2] });
    t.deepEqual(rows, [expected]);
    for (const episode of await episodesOf(new sl.Sampler(decoder), REQUESTS.slice(6, 8)))
      t.deepEqual(episode.logProbabilities, inTraining(decoder, episode));
  }
});

/** The second rank has no tokens in the last case. */
export async function sharingGradients(group, folder) {
  sl.registerFamily(SHARING);
  const mesh = new sl.Mesh(group);
  const model = sl.shardDecoder(await sl.loadDecoder(folder, { fromScratch: true }), mesh, {
    recompute: group.size > 1,
  });
  const gradientsOf = (cut) => {
    const own = group.size === 1 ? DOCUMENTS : [DOCUMENTS.slice(0, cut), DOCUMENTS.slice(cut)][group.rank];
    return sl.scope(() => gradientShards(model, sl.backward(model.loss(mesh.lossContext(), packed(own)).mean())));
  };
  const results = [2, DOCUMENTS.length].map(gradientsOf);
  model.dispose();
  return results;
}

test('they cross from one sharded unit to another', async (t) => {
  const folder = writeConfig(scratchFolder(t), { model_type: 'sharing' });
  const ranks = await runRanks(2, import.meta.url, 'sharingGradients', folder);
  for (const [index, whole] of (await sharingGradients(sl.world(), folder)).entries())
    assertShardsMatch(
      t,
      ranks.map((results) => results[index]),
      whole,
      `case ${index}`,
    );
});

test('an adapter on experts that the files keep apart has stacked names, and loads again', async (t) => {
  const [ours, theirs] = ['layers.#.feedForward.experts', 'layers.#.mlp.experts.*'];
  const block = () =>
    new nn.PreNormBlock({
      attentionNorm: new nn.Norm(WIDTH),
      attention: new nn.Attention(WIDTH, { heads: 1 }),
      feedForwardNorm: new nn.Norm(WIDTH),
      feedForward: new nn.MixtureOfExperts(WIDTH, { experts: 3, width: 4, activation: 'silu', routing: { topK: 2 } }),
    });
  sl.registerFamily({
    ...SHARING,
    modelType: 'routed',
    build: (config) => ({ ...SHARING.build(config), embedding: {}, layers: [block()] }),
    names: {
      [`${ours}.gateUp.weight`]: [`${theirs}.w1.weight`, `${theirs}.w3.weight`],
      [`${ours}.down.weight`]: `${theirs}.w2.weight`,
    },
  });
  const [base, adapter] = ['base', 'adapter'].map((name) => join(scratchFolder(t), name));
  sl.saveDecoder(await newDecoder(t, { model_type: 'routed' }), base);
  const [trained, loaded] = [await sl.loadDecoder(base), await sl.loadDecoder(base)];
  t.teardown(() => [trained, loaded].map((decoder) => decoder.dispose()));
  sl.addAdapter(trained, { rank: 2, targets: ['w1', 'w2', 'w3'] });
  for (const one of trained.parameters()) if (one.trainable) one.reset({ initializer: nn.normal(0.5) });
  sl.saveAdapter(trained.initialize().train(false), adapter);
  t.true('base_model.model.model.layers.0.mlp.experts.base_layer.lora_A.weight' in storedTensors(adapter, 'adapter'));
  sl.loadAdapter(loaded, adapter);
  t.deepEqual(logitsOf(loaded.initialize().train(false), DOCUMENTS), logitsOf(trained, DOCUMENTS));
});

test("a family's slips are refused with their cause", async (t) => {
  const building = (change) => ({ build: (config) => change(SHARING.build(config)) });
  for (const [changes, fields, message] of [
    [{ names: undefined }, {}, /the family has no names/],
    [{ schema: {} }, {}, /the schema must be one of zod/],
    [{ tensorNames: {} }, {}, /has no option 'tensorNames'/],
    [{}, { tied: 1 }, /config\.json: tied is 1\. .*expected boolean/],
    [{}, { model_type: 'unknown' }, /supports llama, .*attention_free.*registerFamily/],
    [building((parts) => ({ ...parts, config: {} })), {}, /a config with vocabularySize/],
    [building((parts) => ({ ...parts, head: {} })), {}, /a head with a norm/],
    [building((parts) => ({ ...parts, layers: Array(2).fill(parts.layers[0]) })), {}, /a new block for each layer/],
    [{ names: { 'layers.#': 'layer' } }, {}, /give model\.layer\.mixer\.query\.weight to .*layers\.0.*layers\.1/],
  ]) {
    const load = async () => {
      sl.registerFamily({ ...SHARING, ...changes });
      await newDecoder(t, { model_type: 'sharing', ...fields });
    };
    await t.throwsAsync(load, { instanceOf: sl.ShardlineError, message });
  }
});
