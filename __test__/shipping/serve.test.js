// `serve`, as OpenAI's own client and a plain one see it. Every server is this file's own, on loopback.

import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { request } from 'node:http';
import { join } from 'node:path';
import { json } from 'node:stream/consumers';
import test from 'ava';
import OpenAI from 'openai';
import {
  addAdapter,
  generateText,
  loadDecoder,
  memoryUse,
  quantizeBase,
  renderPrompt,
  saveAdapter,
  scope,
  serve,
  setFullTensor,
  Tokenizer,
  tensor,
} from '../../dist/index.js';
import { chatChoice } from '../../dist/server/chat-choice.js';
import { writeByteTokenizer } from '../../dist/text/byte-tokenizer.js';
import { Dialogue } from '../../dist/text/chat/index.js';
import { CallForm } from '../../dist/text/chat/sampled/call-form.js';
import { EXAMPLE } from '../../dist/text/chat/sampled/call-syntax.js';
import { CALL, CALLING, distinct, scripted } from '../rollouts/support.js';
import { scratchFolder } from '../support/scratch.js';
import { seededRandom } from '../support/seeded-random.js';
import { inSweeps } from '../support/sweeps.js';
import { CLI, until, writeModel } from '../trainer/support.js';

const HI = [{ role: 'user', content: 'Hi' }];
const tool = (name) => ({
  type: 'function',
  function: { name, parameters: { type: 'object', properties: { a: { type: 'number' }, b: { type: 'number' } } } },
});
const templatePath = (name) => new URL(`../fixtures/templates/${name}.jinja`, import.meta.url).pathname;

/** Each character is followed by the next. */
const chain = (tokens) => Object.fromEntries([...tokens].slice(1).map((token, at) => [tokens[at], token]));

async function start(t, options, hooks) {
  const server = await serve({ name: 'm', port: 0, device: 'cpu', ...options }, hooks);
  t.teardown(() => server.close());
  const client = new OpenAI({ baseURL: server.url, apiKey: hooks?.apiKey ?? 'unused', maxRetries: 0 });
  const chat = (more, how) => client.chat.completions.create({ model: 'm', messages: HI, ...more }, how);
  const complete = (more, how) => client.completions.create({ model: 'm', ...more }, how);
  return { server, client, chat, complete };
}

async function saying(t, next, options, hooks) {
  const { model } = (await scripted(t, next, [])).options;
  return { model, ...(await start(t, { model, ...options }, hooks)) };
}

async function all(stream) {
  const chunks = [];
  for await (const chunk of await stream) chunks.push(chunk);
  return chunks;
}

const deltas = (chunks, field) => chunks.flatMap(({ choices }) => choices[0]?.delta[field] || []);

/** Fetch would not send a Host of its caller's choice. */
async function plain({ url }, path, { method = 'POST', headers, body } = {}) {
  const sent = request(url + path, {
    method,
    headers: { 'content-type': 'application/json', ...headers },
    agent: false,
  });
  const [response] = await once(sent.end(typeof body === 'object' ? JSON.stringify(body) : body), 'response');
  const answer = await json(response).catch(() => ({}));
  return { status: response.statusCode, headers: response.headers, code: answer.error?.code };
}

test.serial('a chat and a completion have their text, usage and finish reason, whole and streamed', async (t) => {
  const { chat, complete, client, model } = await saying(t, chain('\nabcde'));
  const prompt_tokens = renderPrompt(Tokenizer.load(model), HI).length;
  const usage = { prompt_tokens, completion_tokens: 6, total_tokens: prompt_tokens + 6 };
  t.like(await chat(), {
    ...{ object: 'chat.completion', model: 'm', usage },
    choices: [{ index: 0, message: { role: 'assistant', content: 'abcde' }, finish_reason: 'stop' }],
  });
  const chunks = await all(chat({ stream: true, stream_options: { include_usage: true } }));
  t.deepEqual(deltas(chunks, 'content'), [...'abcde']);
  t.like(chunks.slice(-2), [
    { choices: [{ finish_reason: 'stop' }], usage: null },
    { object: 'chat.completion.chunk', usage },
  ]);
  t.like((await chat({ max_completion_tokens: 2 })).choices, [{ message: { content: 'ab' }, finish_reason: 'length' }]);
  t.like((await chat({ stop: 'cd' })).choices, [{ message: { content: 'ab' }, finish_reason: 'stop' }]);
  t.deepEqual(deltas(await all(chat({ stop: ['bx', 'de'], stream: true })), 'content'), ['a', 'bc']);
  const parts = [{ role: 'user', content: [...'Hi'].map((text) => ({ type: 'text', text })) }];
  t.deepEqual((await chat({ messages: parts, frequency_penalty: 0, user: 'u', seed: null })).usage, usage);
  const begun = [{ role: 'developer', content: 'Spell.' }, ...HI, { role: 'assistant', content: 'abc' }];
  t.is((await chat({ messages: begun })).choices[0].message.content, 'de');

  const many = await complete({ prompt: ['a', 'xc'], n: 2, echo: true });
  t.deepEqual(
    many.choices.map(({ text }) => text),
    ['abcde', 'abcde', 'xcde', 'xcde'],
  );
  t.deepEqual(many.usage, { prompt_tokens: 3, completion_tokens: 16, total_tokens: 19 });
  const pieces = await all(complete({ prompt: [...Tokenizer.load(model).encode('a')], max_tokens: 2, stream: true }));
  t.deepEqual(
    pieces.map(({ choices: [one] }) => one.finish_reason ?? one.text),
    ['b', 'c', 'length'],
  );
  t.like(await client.models.retrieve('m'), { id: 'm', object: 'model' });
});

test.serial('a seed repeats its answers beside other requests, and without one they vary', async (t) => {
  const { chat } = await saying(t, { '\n': ['x', 'y'], x: ['x', 'y'], y: ['x', 'y'] });
  const texts = async (more) =>
    (await chat({ n: 3, max_tokens: 40, ...more })).choices.map(({ message }) => message.content);
  const alone = await texts({ seed: -7 });
  const [again, ...others] = await Promise.all([texts({ seed: -7 }), texts({ seed: 7 }), texts(), texts()]);
  t.deepEqual(again, alone);
  t.is(distinct([alone, ...others].flat()).length, 12);
  t.is(distinct(await texts({ temperature: 0 })).length, 1);
});

test.serial('reasoning, text and calls come apart, and a result goes back', async (t) => {
  const next = { ...chain(['\n', '<think>', 'h', 'm', '</think>', 'o', 'k', '<tool_call>']), ...CALLING };
  const { chat, client, model } = await saying(t, next, { chatTemplate: templatePath('qwen3') });
  const tools = [tool('add')];
  const called = [{ type: 'function', function: { name: 'add', arguments: '{"a":2,"b":3}' } }];
  const [{ message, finish_reason }] = (await chat({ tools })).choices;
  t.like(
    { ...message, finish_reason },
    { reasoning_content: 'hm', content: 'ok', tool_calls: called, finish_reason: 'tool_calls' },
  );
  const stream = client.chat.completions.stream({ model: 'm', messages: HI, tools });
  const chunks = await all(stream);
  t.deepEqual([deltas(chunks, 'reasoning_content'), deltas(chunks, 'content')], [[...'hm'], [...'ok']]);
  t.like((await stream.finalChatCompletion()).choices, [
    { message: { tool_calls: called }, finish_reason: 'tool_calls' },
  ]);
  t.like((await chat({ tools, tool_choice: 'none' })).choices[0], {
    message: { content: `ok<tool_call>${CALL}</tool_call>`, tool_calls: undefined },
  });

  const [{ id }] = message.tool_calls;
  const result = { role: 'tool', tool_call_id: id, content: '5' };
  const asTrained = {
    ...message,
    tool_calls: [{ id, type: 'function', function: { name: 'add', arguments: { a: 2, b: 3 } } }],
  };
  const chatTemplateSource = readFileSync(templatePath('qwen3'), 'utf8');
  const expected = renderPrompt(Tokenizer.load(model), [...HI, asTrained, result], { tools, chatTemplateSource });
  t.is((await chat({ tools, messages: [...HI, message, result] })).usage.prompt_tokens, expected.length);
});

test.serial('tool_choice makes a model call that would not', async (t) => {
  // After `{"name": "add"`, only the closing brace is left to write.
  const { chat } = await saying(t, { ...chain('\nno'), ...chain(['"', '}', '</tool_call>']) });
  const tools = [tool('sub'), tool('add')];
  t.is((await chat({ tools })).choices[0].message.content, 'no');
  const called = { content: null, tool_calls: [{ function: { name: 'add', arguments: '{}' } }] };
  for (const more of [
    { tools, tool_choice: tool('add') },
    { tools: [tool('add')], tool_choice: 'required' },
  ])
    t.like((await chat(more)).choices, [{ message: called, finish_reason: 'tool_calls' }]);
});

test.serial("in each template's form, what is streamed begins the turn, and a forced call reads back", async (t) => {
  const tokenizer = Tokenizer.load((await scripted(t, {}, [])).options.model);
  const chat = { messages: HI, tools: [tool('add')] };
  const turns = {
    qwen3: [
      '<think>\na < b </t\n</think>\n\nSo <b> <tool\n<tool_call>\n',
      '{"name": "add"',
      ', "arguments": {}}\n</tool_call>',
    ],
    llama3_1: ['', '{"name": "add"', ', "parameters": {}}'],
    mistral_nemo: ['See [1]. [TOOL_CALLS][', '{"name": "add"', ', "arguments": {}}]'],
  };
  for (const [name, parts] of Object.entries(turns)) {
    const dialogue = new Dialogue(tokenizer, { chatTemplateSource: readFileSync(templatePath(name), 'utf8') });
    const text = parts.join('');
    const { message, calls } = dialogue.readText(chat, text);
    t.like(calls, [{ name: 'add', arguments: {} }], name);
    for (let end = 0; end <= text.length; end++) {
      const { content, reasoning_content = '' } = dialogue.readSoFar(chat, text.slice(0, end));
      t.true(
        message.content.startsWith(content) && (message.reasoning_content ?? '').startsWith(reasoning_content),
        `${name} ${end}`,
      );
    }
    t.is(dialogue.readSoFar(chat, text).content, message.content, name);
    t.like(dialogue.readText(chat, dialogue.startOfCall(chat, '\n', 'add') + parts[2]).calls, [{ name: 'add' }], name);
  }
});

test.serial("a call's long integers keep their digits, in each syntax", (t) => {
  const id = '1234567890123456789';
  const tagged = (name, fields) =>
    `<call><fn=${name}>${Object.entries(fields)
      .map(([key, value]) => `<arg=${key}>${value}</arg>`)
      .join('')}</fn></call>`;
  const listed = (name, fields) =>
    `<call>${name}(${Object.entries(fields).map(([key, value]) => `${key}=${JSON.stringify(value)}`)})</call>`;
  const asJson = (name, fields) => `<call>${JSON.stringify({ name, arguments: fields })}</call>`;
  for (const write of [tagged, listed, asJson]) {
    const form = CallForm.learn(write(EXAMPLE.name, EXAMPLE.arguments), undefined);
    const readText = (_, text) => ({ ...form.read(text, () => undefined), message: { content: '' } });
    const start = write('add', { a: 7 }).replace('7', id);
    const { whole } = chatChoice({ readText }, {}, { start, mostCalls: 1 }).end({ isCut: false });
    t.is(whole.message.tool_calls[0].function.arguments, `{"a":${id}}`, start);
  }
});

test.serial("bad requests get OpenAI's errors, and the server goes on", async (t) => {
  const { chat, complete, server } = await saying(t, chain('\nab'));
  const image = [{ role: 'user', content: [{ type: 'image_url', image_url: { url: 'data:,' } }] }];
  const badCall = { role: 'assistant', tool_calls: [{ id: 'a', function: { name: 'add', arguments: '{' } }] };
  const refused = [
    [{ model: 'other' }, 404, 'model_not_found', 'model'],
    [{ response_format: { type: 'json_object' } }, 400, 'unsupported_parameter', 'response_format'],
    [{ frequency_penalty: 1 }, 400, 'unsupported_parameter', 'frequency_penalty'],
    [{ reasoning_effort: 'low' }, 400, 'unsupported_parameter', 'reasoning_effort'],
    [
      { tools: [{ type: 'function', function: { name: 'a', strict: true } }] },
      400,
      'invalid_value',
      'tools[0].function.strict',
    ],
    [{ tool_choice: 'required' }, 400, 'invalid_value', 'tool_choice'],
    [{ temperature: -1, stream: true }, 400, 'invalid_value', 'temperature'],
    [{ messages: image }, 400, 'invalid_value', 'messages[0].content[0].type'],
    [{ messages: [...HI, badCall, ...HI] }, 400, 'invalid_value', 'messages'],
    [{ messages: [{ role: 'user', content: '\ud800' }] }, 400, 'invalid_value', 'messages[0].content[0].text'],
    [{ max_tokens: 4096 }, 400, 'context_length_exceeded', 'messages'],
    [{ messages: [{ role: 'user', content: 'a'.repeat(4096) }] }, 400, 'context_length_exceeded', 'messages'],
    [{ user: 'a'.repeat(2 ** 20) }, 413, 'request_too_large', null],
  ];
  for (const [more, status, code, param] of refused) t.like(await t.throwsAsync(chat(more)), { status, code, param });
  for (const prompt of ['', [], [2 ** 32], [1, 'a']])
    t.like(await t.throwsAsync(complete({ prompt })), { status: 400 });
  const deep = `{"messages":${JSON.stringify(HI)},"chat_template_kwargs":{"a":${'['.repeat(1e5)}${']'.repeat(1e5)}}}`;
  for (const body of ['{', '[]', deep]) t.like(await plain(server, '/chat/completions', { body }), { status: 400 });
  t.like(await plain(server, '/embeddings'), { status: 404, code: 'unknown_url' });
  t.is((await chat()).choices[0].message.content, 'ab');
});

test.serial('pages, other names and clients without the key are kept out', async (t) => {
  const page = 'http://localhost:5173';
  const { server, model } = await saying(t, {}, { allowOrigin: [page] });
  const ask = (headers, method, to = server) =>
    plain(to, '/completions', { method, headers, body: method ? undefined : { prompt: 'a' } });
  for (const headers of [{ origin: 'https://example.com' }, { origin: 'null' }, { 'sec-fetch-site': 'cross-site' }])
    t.like(await ask(headers), {
      status: 403,
      code: 'origin_not_allowed',
      headers: { 'access-control-allow-origin': undefined },
    });
  for (const host of ['example.com:8000', '127.0.0.1.example.com'])
    t.like(await ask({ host }), { code: 'host_not_allowed' });
  t.like(await ask({ 'content-type': 'text/plain' }), { status: 415 });
  t.like(await ask({ host: 'localhost:1', origin: page }), {
    status: 200,
    headers: { 'access-control-allow-origin': page },
  });
  t.like(await ask({ origin: page }, 'OPTIONS'), { status: 204 });

  const locked = await start(t, { model }, { apiKey: 'right' });
  for (const headers of [{}, { authorization: 'Bearer wrong' }, { authorization: 'Bearer ' }])
    t.like(await ask(headers, undefined, locked.server), { status: 401, code: 'invalid_api_key' });
  t.is((await locked.chat()).choices.length, 1);
  await t.throwsAsync(serve({ model, host: '0.0.0.0', port: 0 }), { message: /set SHARDLINE_API_KEY/ });
  await t.throwsAsync(serve({ model, port: Number(new URL(server.url).port) }), { message: /give another `?port/ });
});

test.serial('a full queue refuses, a client that leaves frees its place, and closing tells the rest', async (t) => {
  const { complete, server } = await saying(t, { a: 'a' }, { maxQueue: 2 });
  const endless = { prompt: 'a', max_tokens: 4000, stream: true };
  const [leaving, staying] = [await complete(endless), await complete(endless)];
  t.like(await t.throwsAsync(complete({ prompt: 'b' })), { status: 429, code: 'queue_full' });
  leaving.controller.abort();
  // Had the place not been freed, `staying` would have come to its end by the time that one was.
  while (!(await complete({ prompt: 'b' }).catch(() => {})));
  const [error] = await Promise.all([t.throwsAsync(all(staying)), server.close()]);
  t.is(error.code, 'shutting_down');
});

async function writeAdapter(model, folder, seed, { quantizes, ...options } = {}) {
  const decoder = await loadDecoder(model);
  addAdapter(decoder, { rank: 2, ...options });
  if (quantizes) quantizeBase(decoder);
  const random = seededRandom(seed);
  for (const parameter of decoder
    .initialize({ device: 'cpu' })
    .parameters()
    .filter(({ trainable }) => trainable)) {
    const values = Float32Array.from({ length: parameter.size }, () => random() - 0.5);
    scope(() => setFullTensor(parameter, tensor(values, { shape: parameter.shape, device: 'cpu' })));
  }
  saveAdapter(decoder, folder);
  decoder.dispose();
  return folder;
}

test.serial('adapters share one base, answer as they do alone, and take turns', async (t) => {
  const folder = scratchFolder(t);
  const model = await writeModel(join(folder, 'base'), 1, {
    vocab_size: 258,
    hidden_size: 64,
    intermediate_size: 2048,
  });
  writeByteTokenizer(model);
  const adapters = {
    plain: await writeAdapter(model, join(folder, 'a'), 1, { targets: ['q_proj', 'v_proj'] }),
    norms: await writeAdapter(model, join(folder, 'b'), 2, { targets: ['q_proj'], trainModules: ['norm'] }),
    packed: await writeAdapter(model, join(folder, 'c'), 3, { targets: ['o_proj'], quantizes: true }),
  };
  const expected = {};
  for (const [name, adapter] of Object.entries({ ...adapters, m: undefined }))
    expected[name] = (
      await all(generateText({ model, adapter, prompt: 'Once', raw: true, maxNewTokens: 12, device: 'cpu' }))
    ).join('');
  t.is(distinct(Object.values(expected)).length, 4);

  const before = memoryUse('cpu').live;
  const adapter = Object.entries(adapters).map((pair) => pair.join('='));
  const { complete, client, server } = await start(t, { model, adapter, maxQueue: 8 });
  const names = (await client.models.list()).data.map(({ id }) => id);
  t.deepEqual(names, Object.keys(expected));
  const ask = async (name) =>
    (await complete({ model: name, prompt: 'Once', max_tokens: 12, temperature: 0 })).choices[0].text;
  t.deepEqual(await Promise.all(names.map(ask)), Object.values(expected));
  const baseBytes = readFileSync(join(model, 'model.safetensors')).length;
  await until(() => memoryUse('cpu').live - before < 1.3 * baseBytes);

  const busy = await complete({ model: 'plain', prompt: 'Once', n: 8, max_tokens: 2000, temperature: 0, stream: true });
  t.is(await ask('norms'), expected.norms);
  t.like(await t.throwsAsync(ask('plain')), { status: 429 });
  busy.controller.abort();
  await server.close();
  t.is(memoryUse('cpu').live, before);
});

inSweeps(test.serial)('the command prints its URL, takes its key from a variable, and ends on a signal', async (t) => {
  const { model } = (await scripted(t, chain('ab'), [])).options;
  const env = { ...process.env, SHARDLINE_API_KEY: 'right' };
  const child = spawn(process.execPath, [CLI, 'serve', '--model', model, '--port', '0'], { env });
  t.teardown(() => child.kill('SIGKILL'));
  const baseURL = String(await once(child.stdout, 'data')).trim();
  t.regex(baseURL, /^http:\/\/127\.0\.0\.1:\d+\/v1$/);
  const ask = (apiKey) => new OpenAI({ baseURL, apiKey }).completions.create({ model, prompt: 'a' });
  t.like(await t.throwsAsync(ask('wrong')), { status: 401 });
  t.is((await ask('right')).choices[0].text, 'b');
  child.kill('SIGTERM');
  t.deepEqual(await once(child, 'exit'), [0, null]);
});
