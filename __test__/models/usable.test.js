// From a trained run to text: what an export carries, and how generate uses it.
import { spawnSync } from 'node:child_process';
import { cpSync, existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import test from 'ava';
import { evaluate, exportCheckpoint } from '../../dist/index.js';
import { generateText } from '../../dist/jobs/sampling/generate.js';
import { textUntil } from '../../dist/models/generation/stop-texts.js';
import { writeByteTokenizer } from '../../dist/text/byte-tokenizer.js';
import { Tokenizer } from '../../dist/text/tokenizer.js';
import { byteTokenizer, turns } from '../data/load.js';
import { CLI, cli, hashesOf, tinyRun, writeModel, writeRows } from '../trainer/support.js';
import { readJson } from './support.js';

/** Unlike the byte tokenizer's own template, it closes a turn with <|start|>, which is not EOS. */
const TEMPLATE =
  '{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|start|>{% endfor %}{% if add_generation_prompt %}a:{% endif %}';
const ANSWER = 'né 🙂 ok';
const SIZES = {
  vocab_size: 258,
  hidden_size: 32,
  num_hidden_layers: 1,
  attention_dropout: 0,
  max_position_embeddings: 64,
};

async function textOf(options) {
  let text = '';
  for await (const piece of generateText({ prompt: 'hi', maxNewTokens: 20, precision: 'f32', ...options }))
    text += piece;
  return text;
}

/** A base with templates in every place, and a LoRA run that learns one answer in another template. */
test.before(async (t) => {
  const cleanups = [];
  const { at, options } = await tinyRun({ teardown: (cleanup) => cleanups.push(cleanup) });
  t.context = { at, cleanups };
  writeByteTokenizer(await writeModel(at('chat'), 1, { ...SIZES, eos_token_id: 256 }));
  mkdirSync(at('chat', 'additional_chat_templates'));
  const config = { ...readJson(at('chat', 'tokenizer_config.json')), chat_template: 'old' };
  for (const [path, text] of [
    [at('chat', 'tokenizer_config.json'), JSON.stringify(config)],
    [at('chat', 'additional_chat_templates', 'rag.jinja'), 'rag'],
    [at('chat', 'generation_config.json'), '{"eos_token_id": 256, "temperature": 5.0, "top_k": 200}'],
    [at('own.jinja'), TEMPLATE],
  ])
    writeFileSync(path, text);
  const data = writeRows(at('chats.jsonl'), [{ messages: turns('hi', ANSWER) }]);
  const run = { ...options, model: at('chat'), data, microBatchTokens: 64, loraRank: 4 };
  const learning = { chatTemplate: at('own.jinja'), trainModules: 'lm_head', steps: 40, lr: 0.03 };
  for (const flags of [learning, { out: at('stock'), steps: 1, checkpoints: false }]) {
    const { status, stderr } = await cli('train', { ...run, ...flags });
    t.is(status, 0, stderr);
  }
});

test.after.always(({ context }) => {
  for (const cleanup of context.cleanups) cleanup();
});

test('an adapter and its merges carry the trained template, and stop at its end-of-turn token', async (t) => {
  const { at } = t.context;
  cpSync(at('run', 'adapter'), at('alone'), { recursive: true });
  await exportCheckpoint(at('run'), { out: at('merged'), merge: true });
  await exportCheckpoint(at('alone'), { out: at('merged-alone'), merge: true });
  t.deepEqual(hashesOf(at('merged-alone')), hashesOf(at('merged')));
  for (const folder of [at('alone'), at('merged')]) {
    t.is(Tokenizer.load(folder).chatTemplate, TEMPLATE);
    t.false(existsSync(join(folder, 'additional_chat_templates')));
    t.is(readJson(folder, 'tokenizer_config.json').chat_template, TEMPLATE);
    t.regex(
      readFileSync(join(folder, 'generation_config.json'), 'utf8'),
      /\[\s+257,\s+256\s+\],\s+"temperature": 5\.0/,
    );
    t.is(await textOf({ model: folder }), ANSWER);
  }
  t.is(await textOf({ model: at('chat'), adapter: at('alone') }), ANSWER);
  const adapted = { model: at('chat'), adapter: at('alone'), data: at('chats.jsonl') };
  t.like(await evaluate(adapted, { inProcess: true }), { tokens: Buffer.byteLength(ANSWER) + 1, accuracy: 1 });
});

test("an adapter without a template takes its base's, and a run's folder is pointed to its result", async (t) => {
  const { at } = t.context;
  cpSync(at('stock', 'adapter'), at('foreign'), { recursive: true });
  for (const name of ['chat_template.jinja', 'additional_chat_templates'])
    rmSync(at('foreign', name), { recursive: true });
  writeFileSync(at('foreign', 'tokenizer_config.json'), '{"eos_token": "<|end|>"}');
  t.is(await textOf({ model: at('foreign') }), await textOf({ model: at('stock', 'adapter') }));
  await exportCheckpoint(at('foreign'), { out: at('from-foreign'), merge: true });
  t.is(Tokenizer.load(at('from-foreign')).chatTemplate, Tokenizer.load(at('chat')).chatTemplate);
  await t.throwsAsync(textOf({ model: at('run') }), { code: 'input', message: /its result is .*adapter/ });
});

test("without --chat-template the model's files are kept, and a run without checkpoints merges too", async (t) => {
  const { at } = t.context;
  await exportCheckpoint(at('stock'), { out: at('half'), merge: true, exportDtype: 'bf16' });
  const { '/config.json': _, '/model.safetensors': __, '/tokenizer_config.json': ___, ...texts } = hashesOf(at('chat'));
  const chat_template = [
    { name: 'default', template: readFileSync(at('chat', 'chat_template.jinja'), 'utf8') },
    { name: 'rag', template: 'rag' },
  ];
  for (const folder of [at('stock', 'adapter'), at('half')]) {
    t.like(hashesOf(folder), texts);
    t.deepEqual(readJson(folder, 'tokenizer_config.json'), {
      ...readJson(at('chat', 'tokenizer_config.json')),
      chat_template,
    });
  }
  t.is(readJson(at('half'), 'config.json').dtype, 'bfloat16');
  await t.throwsAsync(exportCheckpoint(at('stock', 'adapter'), { out: at('no') }), { message: /add `merge`/ });
  const moved = { out: at('no'), chatTemplate: at('moved.jinja') };
  await t.throwsAsync(exportCheckpoint(at('run'), moved), { code: 'input', message: /moved.jinja is not there/ });
});

test('a base without generation settings gets them', async (t) => {
  const { at } = t.context;
  cpSync(at('chat'), at('bare'), { recursive: true });
  rmSync(at('bare', 'generation_config.json'));
  await exportCheckpoint(at('run', 'adapter'), { out: at('from-bare'), merge: true, model: at('bare') });
  t.deepEqual(readJson(at('from-bare'), 'generation_config.json'), { eos_token_id: [257, 256] });
});

test('generate stops at texts, reads standard input, and refuses a prompt that leaves no room', async (t) => {
  const model = t.context.at('run', 'adapter');
  t.is(await textOf({ model, stop: ['ok', '🙂 o'] }), 'né ');
  const chatTemplate = t.context.at('variable.jinja');
  writeFileSync(chatTemplate, `{{ first }}${TEMPLATE}`);
  t.is(await textOf({ model, chatTemplate, templateArgs: { first: '' } }), ANSWER);
  await t.throwsAsync(textOf({ model, chatTemplate, templateArgs: { first: 'x'.repeat(97) } }), {
    message: /104 tokens/,
  });
  t.is(await textOf({ model, raw: true, prompt: 'u:hi<|start|>a:né' }), ' 🙂 ok');
  const args = [CLI, 'generate', '--model', model, '--prompt', '-', '--stop', 'x', '--stop', 'k', '--precision', 'f32'];
  t.is(spawnSync(process.execPath, args, { input: 'hi\n', encoding: 'utf8', timeout: 60_000 }).stdout, 'né 🙂 o\n');
  const long = { model, prompt: 'x'.repeat(59) };
  await t.throwsAsync(textOf(long), { code: 'input', message: /has 64 tokens with its chat template.* limit is 64/ });
  await t.throwsAsync(textOf({ model, raw: true, system: 's' }), { code: 'input', message: /--system needs/ });
});

test("sampling is off until a flag asks for it, and --sample takes the model's settings", async (t) => {
  const sampled = (options) => textOf({ model: t.context.at('chat'), ...options });
  const greedy = await sampled({});
  t.is(await sampled({ seed: 1 }), greedy);
  t.is(await sampled({ sample: true, temperature: 0 }), greedy);
  t.is(await sampled({ sample: true }), await sampled({ temperature: 5, topK: 200 }));
  t.is(await sampled({ topK: 9 }), await sampled({ temperature: 1, topK: 9 }));
  for (const options of [{ sample: true }, { topK: 9 }, { repetitionPenalty: 100 }])
    t.not(await sampled(options), greedy);
});

test('a stream holds back only what may become a stop text', (t) => {
  const tokenizer = byteTokenizer(t);
  const piecesOf = (text, stops) =>
    [...textUntil(tokenizer.encode(text), tokenizer.decodeStream(), stops)].filter(Boolean);
  t.deepEqual(piecesOf('aaxé aab!', ['aab']), ['aax', 'é', ' ']);
  t.deepEqual(piecesOf('éaa', ['aab']), ['é', 'aa']);
});
