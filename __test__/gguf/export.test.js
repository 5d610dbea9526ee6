// What needs no llama.cpp. That it computes our results from these files is checked in llama-cpp.test.js.
import { readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import test from 'ava';
import { modelfileOf } from '../../dist/gguf/text/modelfile.js';
import { exportCheckpoint, registerFamily, Trainer } from '../../dist/index.js';
import { olmoe } from '../../dist/models/families/olmo/olmoe.js';
import { floatsOf, relativeError, storedTensors } from '../models/support.js';
import { scratchFolder } from '../support/scratch.js';
import { sampled } from '../support/sweeps.js';
import { CASES, configOf } from './cases.js';
import { readGguf, tinyAdapter, tinyModel, toGguf } from './support.js';
import { cutBy, TEMPLATE, TOKENIZERS } from './tokenizers.js';

const small = (name, changes) => configOf(name, { num_hidden_layers: 1, ...changes });
const LLAMA = small('llama', { intermediate_size: 40 });
const DOWN = 'model.layers.0.mlp.down_proj.weight';

async function assertRefused(t, source, message, options) {
  const folder = scratchFolder(t);
  await t.throwsAsync(toGguf(t, source, { out: join(folder, 'gguf'), ...options }), { message });
  t.deepEqual(readdirSync(folder), []);
}

test("each type keeps the weights, but for what llama.cpp needs in f32 and rows that are not q8_0's blocks", async (t) => {
  const model = await tinyModel(t, LLAMA);
  const stored = storedTensors(model);
  for (const [exportDtype, tolerance] of Object.entries({ f32: 0, f16: 2 ** -11, bf16: 2 ** -8, q8_0: 1 / 220 })) {
    const { tensors } = readGguf((await toGguf(t, model, { exportDtype })).model);
    for (const [name, source, type] of [
      ['token_embd', 'model.embed_tokens.weight', exportDtype],
      ['blk.0.ffn_down', DOWN, exportDtype === 'q8_0' ? 'f16' : exportDtype],
      ['output_norm', 'model.norm.weight', 'f32'],
    ]) {
      const found = tensors[`${name}.weight`];
      t.like(found, { type, shape: stored[source].shape });
      t.true(relativeError(found.values(), floatsOf(stored[source])) <= tolerance, `${name} in ${exportDtype}`);
    }
  }
});

test("a head's halves become neighbours for Llama, in a weight and in an adapter's B", async (t) => {
  const model = await tinyModel(t, LLAMA);
  const adapter = await tinyAdapter(t, model, { targets: ['k_proj'] });
  const inPairs = (values) => {
    const rows = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15];
    return rows.flatMap((row) => values.slice((row * values.length) / 16, ((row + 1) * values.length) / 16));
  };
  const key = readGguf((await toGguf(t, model)).model).tensors['blk.0.attn_k.weight'];
  t.deepEqual(key.values(), inPairs(floatsOf(storedTensors(model)['model.layers.0.self_attn.k_proj.weight'])));

  const alone = await toGguf(t, adapter);
  const { metadata, tensors } = readGguf(alone.adapter);
  const b = storedTensors(adapter, 'adapter')['base_model.model.model.layers.0.self_attn.k_proj.lora_B.weight'];
  t.deepEqual(Object.keys(tensors), ['blk.0.attn_k.weight.lora_a', 'blk.0.attn_k.weight.lora_b']);
  t.deepEqual(tensors['blk.0.attn_k.weight.lora_b'].values(), inPairs(floatsOf(b)));
  // llama.cpp divides it by the rank, where this adapter divides 1 by the rank's root.
  t.like(metadata, { 'general.type': 'adapter', 'adapter.lora.alpha': 2 });
  t.regex(readFileSync(join(alone.out, 'Modelfile'), 'utf8'), /^FROM \.\/model\.gguf\nADAPTER \.\/adapter\.gguf\n/);
});

test('every family has a place for each of its parameters', async (t) => {
  for (const name of sampled(CASES, ...['qwen3_5_moe_text', 'gemma4_text', 'gpt2'].map((one) => CASES.indexOf(one)))) {
    const model = await tinyModel(t, configOf(name));
    const count = (tensors) =>
      Object.values(tensors).reduce((all, { shape }) => all + shape.reduce((a, b) => a * b), 0);
    const all = Object.entries(readGguf((await toGguf(t, model)).model).tensors);
    // The rotary tables are no parameters.
    const tensors = Object.fromEntries(all.filter(([key]) => !key.startsWith('rope_')));
    // llama.cpp's Qwen2-MoE needs the tied head once more.
    t.is(count(tensors), count(storedTensors(model)) + (name === 'qwen2_moe' ? 400 * 32 : 0), name);
  }
});

test("a run's template and every end token are in the file and the Modelfile, with or without checkpoints", async (t) => {
  const [model, folder] = [await tinyModel(t, LLAMA, { template: '' }), scratchFolder(t)];
  const [data, chatTemplate, out] = ['data.jsonl', 'chat.jinja', 'run'].map((name) => join(folder, name));
  const messages = ['user', 'assistant'].map((role) => ({ role, content: 'the other' }));
  writeFileSync(data, JSON.stringify({ messages }));
  writeFileSync(chatTemplate, TEMPLATE.replace('<|stop|>', '<|done|>').replace('{{ bos_token }}', '$&{{ \'{"""\' }}'));
  const addTokens = ['<|done|>'];
  await new Trainer({
    model,
    data,
    out,
    chatTemplate,
    addTokens,
    loraRank: 2,
    steps: 1,
    ranks: 1,
    batchSize: 1,
  }).run();
  await assertRefused(
    t,
    out,
    /holds only the blocks' LoRA matrices, and this one also has .*embed_tokens.*; add .*merge/,
  );

  const merged = await toGguf(t, out, { merge: true, exportDtype: 'q8_0' });
  const { metadata } = readGguf(merged.model);
  const own = (name) => metadata[`tokenizer.ggml.${name}`];
  const ends = [own('eos_token_id'), own('eot_token_id')];
  t.deepEqual(
    ends.map((id) => [own('tokens')[id], own('token_type')[id]]),
    [
      ['<|done|>', 3],
      ['</s>', 3],
    ],
  );
  t.deepEqual(own('eos_token_ids'), ends);
  t.is(own('tokens').length, 400);
  t.true(own('add_bos_token'));
  t.is(metadata['tokenizer.chat_template'], readFileSync(chatTemplate, 'utf8'));
  t.false(JSON.stringify(metadata).includes('shardline-test-'));
  const opening = '{{ "\\x7b" }}{{ "\\x22" }}""<|turn|>';
  t.deepEqual(readFileSync(join(merged.out, 'Modelfile'), 'utf8').split(/\n(?=[A-Z])/), [
    'FROM ./model.gguf',
    `TEMPLATE """{{ if .System }}${opening}system\n{{ .System }}<|done|>\n<|turn|>user\n{{ else }}${opening}user\n{{ end }}` +
      '{{ $answered := false }}{{ range .Messages }}{{ if eq .Role "user" }}' +
      '{{ if $answered }}<|done|>\n<|turn|>user\n{{ end }}{{ .Content }}{{ $answered = false }}' +
      '{{ else if eq .Role "assistant" }}<|done|>\n<|turn|>assistant\n{{ .Content }}{{ $answered = true }}{{ end }}' +
      '{{ end }}{{ if not $answered }}<|done|>\n<|turn|>assistant\n{{ end }}"""',
    'PARAMETER stop """<|done|>"""',
    'PARAMETER stop """</s>"""\n',
  ]);

  rmSync(join(out, 'checkpoints'), { recursive: true });
  const again = await toGguf(t, out, { merge: true, exportDtype: 'q8_0' });
  t.true(readFileSync(again.model).equals(readFileSync(merged.model)));
});

test("a tokenizer is named by its steps, and refused where llama.cpp's would differ", async (t) => {
  for (const [name, make] of sampled(Object.entries(TOKENIZERS), 2, 3, 8, 11)) {
    const { metadata } = readGguf((await toGguf(t, await tinyModel(t, LLAMA, { tokenizer: make() }))).model);
    t.is(metadata['tokenizer.ggml.pre'], name.startsWith('pieces') ? 'default' : name);
  }
  const [bytes, pieces] = [TOKENIZERS['gpt-2'](), TOKENIZERS['pieces-gemma']()];
  const withModel = (stages, changes) => ({ tokenizer: { ...stages, model: { ...stages.model, ...changes } } });
  for (const [options, message] of [
    [{ tokenizer: { ...bytes, normalizer: { type: 'Lowercase' } } }, /the normalizer Lowercase/],
    [{ tokenizer: cutBy(['\\w+']) }, /cuts words by \\w\+/],
    [withModel(bytes, { ignore_merges: true, merges: bytes.model.merges.slice(1) }), /no merges lead to its token/],
    [withModel(pieces, { merges: pieces.model.merges.slice(1) }), /lack a way to make its token/],
    [withModel(pieces, { byte_fallback: false }), /no byte_fallback/],
    [{ flags: (token) => ({ rstrip: token === '<|stop|>' }) }, /<\|stop\|> drops the white space/],
  ]) {
    await assertRefused(t, await tinyModel(t, LLAMA, options), message);
  }
});

test('what llama.cpp would compute otherwise is refused by name, or cut short with a warning', async (t) => {
  for (const [config, message, options] of [
    [small('llama', { hidden_act: 'relu' }), /cannot run a llama model with a hidden_act other than silu/],
    [small('qwen3_moe', { norm_topk_prob: false }), /norm_topk_prob turned off/],
    [small('gemma2', { query_pre_attn_scalar: 5 }), /query_pre_attn_scalar other than 16/],
    [small('qwen2', { rope_scaling: configOf('llama-llama3').rope_scaling }), /the rope_type llama3/],
    [small('qwen2', { rope_scaling: { ...configOf('qwen2-yarn').rope_scaling, truncate: false } }), /truncate/],
    [LLAMA, /a reward model cannot be written as GGUF/, { head: 'score' }],
  ]) {
    await assertRefused(t, await tinyModel(t, config, options), message);
  }
  registerFamily({ ...olmoe, modelType: 'mine' });
  await assertRefused(t, await tinyModel(t, small('olmoe', { model_type: 'mine' })), /does not have the family mine/);
  const latent = await tinyAdapter(t, await tinyModel(t, small('deepseek_v3')));
  await assertRefused(t, latent, /cannot apply an adapter to .*q_a_proj; add .*merge/);

  const { model, warnings } = await toGguf(t, await tinyModel(t, small('mistral')));
  t.is(readGguf(model).metadata['llama.context_length'], 256);
  t.regex(warnings.join(), /no sliding window/);
  const longRope = await toGguf(t, await tinyModel(t, small('llama-longrope')));
  t.is(readGguf(longRope.model).metadata['llama.context_length'], 512);
});

test("an adapter alone must chat as its base does, and no end token becomes a Modelfile's command", async (t) => {
  const model = await tinyModel(t, LLAMA);
  const withTemplate = (chatTemplateSource) => tinyAdapter(t, model, {}, { chatTemplateSource });
  t.deepEqual((await toGguf(t, await withTemplate(`{# the same #}${TEMPLATE}`))).warnings, []);
  const other = await withTemplate(TEMPLATE.replace('<|stop|>', '<|endoftext|>'));
  await assertRefused(t, other, /this adapter has its own; add .*merge/);

  const modelfile = modelfileOf({ model: 'model.gguf', stops: ['a"""\nSYSTEM """b', '</s>'] });
  t.deepEqual(modelfile.split('\n').slice(2), ['PARAMETER stop """</s>"""', '']);
});

test('a weight that the type cannot hold leaves no folder, and options that do not apply are refused', async (t) => {
  const model = await tinyModel(t, LLAMA);
  const [path, { bytes }] = [join(model, 'model.safetensors'), storedTensors(model)['model.embed_tokens.weight']];
  const file = readFileSync(path);
  file.writeFloatLE(1e7, file.indexOf(bytes));
  writeFileSync(path, file);
  await assertRefused(t, model, /token_embd.weight reaches 1.0e\+7, which is infinite in f16/, { exportDtype: 'f16' });
  await assertRefused(t, model, /a scale of its token_embd.weight/, { exportDtype: 'q8_0' });
  await assertRefused(t, model, /merge.* is for runs and adapters/, { merge: true });
  const out = join(scratchFolder(t), 'out');
  await t.throwsAsync(exportCheckpoint(model, { out, exportDtype: 'q8_0' }), { message: /is a type of GGUF files/ });
});
