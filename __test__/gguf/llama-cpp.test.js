// Exports against conda-forge's llama.cpp, which the sweeps install. Each test has a server on a socket in its own folder.
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { request } from 'node:http';
import { join } from 'node:path';
import { json } from 'node:stream/consumers';
import { fileURLToPath } from 'node:url';
import ava from 'ava';
import { loadAdapter, loadDecoder, renderPrompt, Tokenizer } from '../../dist/index.js';
import { CHATML } from '../../dist/text/pretrained/chatml.js';
import { logitsOf } from '../models/support.js';
import { scratchFolder } from '../support/scratch.js';
import { inSweeps, SWEEPS } from '../support/sweeps.js';
import { CASES, configOf } from './cases.js';
import { readGguf, tinyAdapter, tinyModel, toGguf } from './support.js';
import { TEMPLATE, TEXT, TOKENIZERS } from './tokenizers.js';

const test = inSweeps(ava.serial);
const INSTALL = fileURLToPath(new URL('../../scripts/install-tool', import.meta.url));
const BIN = SWEEPS && String(execFileSync(INSTALL, ['llama.cpp', 'llama-server', 'llama.cpp>=9222=cpu*'])).trim();
const IN_F32 = '--flash-attn off -ctk f32 -ctv f32 -c 256 -np 1 -t 1 --threads-http 1 --fit off --no-warmup'.split(' ');

/** Gives a function that posts to the server. */
async function serve(t, model, ...flags) {
  const socketPath = join(scratchFolder(t), 'llama.sock');
  const server = spawn(join(BIN, 'llama-server'), ['-m', model, '--host', socketPath, ...IN_F32, ...flags]);
  t.teardown(() => server.kill('SIGKILL'));
  let log = '';
  await new Promise((resolve, reject) => {
    server.on('close', () => reject(new Error(log.slice(-1500))));
    for (const stream of [server.stdout, server.stderr]) {
      stream.on('data', (text) => {
        log += text;
        if (/all slots are idle/.test(log)) resolve();
      });
    }
  });
  return async (path, body) => {
    const [response] = await once(request({ socketPath, path, method: 'POST' }).end(JSON.stringify(body)), 'response');
    const answer = await json(response);
    if (answer.error) throw new Error(JSON.stringify(answer.error));
    return answer;
  };
}

const CHAT = [
  { role: 'user', content: 'The other 2024' },
  { role: 'assistant', content: 'then <think>the' },
  { role: 'user', content: 'theory?' },
];

/** Our greedy tokens after a prompt, and the log-probabilities of all tokens at the first. */
async function answerOf(model, adapter, prompt, length = 0, banned = []) {
  const decoder = await loadDecoder(model);
  if (adapter) loadAdapter(decoder, adapter);
  decoder.initialize().train(false);
  const next = (tokens) => logitsOf(decoder, [[...prompt, ...tokens]]).slice(-decoder.config.vocabularySize);
  const [tokens, first] = [[], next([])];
  while (tokens.length < length) {
    const logits = next(tokens).map((logit, id) => (banned.includes(id) ? -Infinity : logit));
    tokens.push(logits.indexOf(Math.max(...logits)));
  }
  decoder.dispose();
  const total = Math.log(first.reduce((sum, logit) => sum + Math.exp(logit), 0));
  return { tokens, logProbabilities: first.map((logit) => logit - total) };
}

const GREEDY = { temperature: 0, return_tokens: true, cache_prompt: false, response_fields: ['tokens', 'stop_type'] };

async function distance(post, prompt, { logProbabilities }, more) {
  // It reports no probabilities at a token that is part of a character.
  const whole = { logit_bias: [[66, 1000]], n_predict: 1, n_probs: logProbabilities.length, cache_prompt: false };
  const [{ top_logprobs: theirs }] = (await post('/completion', { prompt, ...whole, ...more }))
    .completion_probabilities;
  return Math.max(...theirs.map(({ id, logprob }) => Math.abs(logprob - logProbabilities[id])));
}

/** llama.cpp takes GELU from a table in f16. */
const toleranceOf = (name) => (/gemma|gpt2/.test(name) ? 2e-2 : 1e-3);

/** Where llama.cpp applies adapters to only some of the layers. */
const TARGETS = [
  [/deepseek|lite/, ['o_proj', 'gate_proj', 'up_proj', 'down_proj']],
  [/glm4_moe$/, ['q_proj', 'v_proj', 'gate_proj', 'up_proj']],
  [/gemma4_text$/, ['q_proj', 'v_proj', 'down_proj', 'per_layer_input_gate', 'per_layer_projection']],
  [/moe($|_)|mixtral|oss|experts/, ['all-linear', 'gate_up_proj', 'down_proj']],
];

for (const name of CASES) {
  test(`${name} has our tokens, logits and answer in llama.cpp, and stops; so does its adapter`, async (t) => {
    const tokenizer = TOKENIZERS[name.startsWith('gemma') ? 'pieces-gemma' : 'gpt-2']();
    const model = await tinyModel(t, configOf(name), { tokenizer });
    const adapter = await tinyAdapter(t, model, { targets: TARGETS.find(([names]) => names.test(name))?.[1] });
    const ours = Tokenizer.load(model);
    const prompt = [...renderPrompt(ours, CHAT)];
    // The server fails on an answer that is not UTF-8, so both sides choose among letters and words.
    const banned = [...Array(400).keys()].filter((id) => !/^[\wĠ▁]+$/.test(ours.tokenOf(id) ?? ''));
    const [plain, adapted] = [
      await answerOf(model, undefined, prompt, 8, banned),
      await answerOf(model, adapter, prompt),
    ];
    // An end token that llama.cpp cannot know by its name, and which is not the first.
    const last = plain.tokens.at(-1);
    writeFileSync(join(model, 'generation_config.json'), JSON.stringify({ eos_token_id: last }));

    const [base, lora] = [await toGguf(t, model), await toGguf(t, adapter)];
    // This chat is long for LongRoPE, so it takes the export's advice.
    const longer = name === 'phi3-longrope' ? /--override-kv \S+/.exec(base.warnings.join(' '))[0].split(' ') : [];
    const post = await serve(t, base.model, '--lora', lora.adapter, ...longer);
    const without = { lora: [{ id: 0, scale: 0 }] };
    const { prompt: text } = await post('/apply-template', { messages: CHAT });
    t.deepEqual((await post('/tokenize', { content: text, add_special: true })).tokens, prompt);
    const errors = [await distance(post, prompt, plain, without), await distance(post, prompt, adapted)];
    t.log(errors.map((error) => error.toExponential(1)).join(' '));
    t.true(Math.max(...errors) < toleranceOf(name), `log-probabilities are off by ${errors}`);
    t.true((await distance(post, prompt, plain)) > 10 * toleranceOf(name), 'the adapter changes them');

    const logit_bias = banned.map((id) => [id, false]);
    const answer = await post('/completion', { prompt, n_predict: 20, logit_bias, ...GREEDY, ...without });
    t.deepEqual(answer, { tokens: plain.tokens.slice(0, plain.tokens.indexOf(last) + 1), stop_type: 'eos' });
  });
}

const likePhi = (token) => ({ rstrip: !['<unk>', '<s>', '<|endoftext|>'].includes(token) });
const VARIANTS = [
  ...Object.keys(TOKENIZERS).map((name) => [name, name, {}]),
  ['a template without BOS', 'llama-bpe', { template: TEMPLATE.replace('{{ bos_token }}', '') }],
  ['a template that starts with text', 'pieces-first', { template: TEMPLATE.replace('{{ bos_token }}', 'the') }],
  ['tokens that drop white space', 'pieces-always', { flags: likePhi }],
];

for (const [title, name, options] of VARIANTS) {
  test(`llama.cpp splits a chat as we do: ${title}`, async (t) => {
    const model = await tinyModel(t, configOf('llama'), { tokenizer: TOKENIZERS[name](), ...options });
    const post = await serve(t, (await toGguf(t, model)).model);
    const messages = [{ role: 'system', content: TEXT }, ...CHAT];
    const { prompt: content } = await post('/apply-template', { messages });
    const { tokens } = await post('/tokenize', { content, add_special: true });
    t.deepEqual(tokens, [...renderPrompt(Tokenizer.load(model), messages)]);
  });
}

test('llama.cpp renders our ChatML as we do', async (t) => {
  const model = await tinyModel(t, configOf('llama'));
  const chatTemplateSource = CHATML.replaceAll('<|im_start|>', '<|turn|>').replaceAll('<|im_end|>', '<|stop|>');
  const adapter = await tinyAdapter(t, model, {}, { chatTemplateSource });
  const post = await serve(t, (await toGguf(t, adapter, { merge: true })).model);
  const { prompt: content } = await post('/apply-template', { messages: CHAT });
  const { tokens } = await post('/tokenize', { content, add_special: true });
  t.deepEqual(tokens, [...renderPrompt(Tokenizer.load(model), CHAT, { chatTemplateSource })]);
});

for (const name of ['qwen3_5_moe_text', 'gpt2', 'lfm2', 'gpt_oss', 'deepseek_v3']) {
  for (const exportDtype of ['f16', 'bf16', 'q8_0']) {
    test(`${name} with a merged adapter runs in ${exportDtype}`, async (t) => {
      // With every expert chosen, rounding cannot change the choice.
      const all = { qwen3_5_moe_text: 4, gpt_oss: 5, deepseek_v3: 9 }[name];
      const model = await tinyModel(t, configOf(name, { num_experts_per_tok: all, topk_group: 3 }));
      const adapter = await tinyAdapter(t, model);
      const prompt = [...renderPrompt(Tokenizer.load(model), CHAT)];
      const post = await serve(t, (await toGguf(t, adapter, { merge: true, exportDtype })).model);
      const error = await distance(post, prompt, await answerOf(model, adapter, prompt));
      t.log(error.toExponential(1));
      t.true(error < { f16: 0.05, bf16: 0.3, q8_0: 0.8 }[exportDtype], `off by ${error}`);
    });
  }
}

test("q8_0 has the values that llama.cpp's quantizer gives", async (t) => {
  const model = await tinyModel(t, configOf('llama'));
  const [wide, ours] = [await toGguf(t, model), await toGguf(t, model, { exportDtype: 'q8_0' })];
  const theirs = join(wide.out, 'q8_0.gguf');
  execFileSync(join(BIN, 'llama-quantize'), [wide.model, theirs, 'q8_0', '1'], { stdio: 'pipe' });
  const valuesIn = (path) =>
    Object.fromEntries(Object.entries(readGguf(path).tensors).map(([name, { values }]) => [name, values()]));
  t.deepEqual(valuesIn(ours.model), valuesIn(theirs));
});
