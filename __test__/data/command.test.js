import { readdirSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import test from 'ava';
import { describeSample } from '../../dist/cli/commands/data-view.js';
import { writeByteTokenizer } from '../../dist/text/byte-tokenizer.js';
import { scratchFolder } from '../support/scratch.js';
import { inSweeps } from '../support/sweeps.js';
import { assertFails, cli, flagsOf, metricsOf, startCli, tinyRun, writeModel, writeRows } from '../trainer/support.js';
import { turns } from './load.js';

async function setUp(t) {
  const model = await writeModel(scratchFolder(t), 1, { vocab_size: 258 });
  rmSync(join(model, 'model.safetensors'));
  writeByteTokenizer(model);
  const rows = [{ messages: turns('Q', 'é\x1b[2J\x9b\u202e\\n') }, 'bad', { prompt: 'p'.repeat(50), completion: 'c' }];
  return { model, data: writeRows(join(model, 'data.jsonl'), rows), maxLength: 40, skipBadRows: true };
}

test('data shows the mask, the lengths, and what was cut or skipped', async (t) => {
  const { status, stdout, stderr } = await cli('data', await setUp(t));
  t.is(status, 0, stderr);
  t.true(
    stdout.includes('  masked | Q<|end|><|start|>assistant\\n\n  target | é\\u001b[2J\\u{9b}\\u{202e}\\\\n<|end|>\n'),
    stdout,
  );
  t.regex(stdout, /^ {2}33 - 33 {2}1 #{40}\n {2}34 - 34 {2}0$/m);
  t.regex(stdout, /^Cut: 1 row, which dropped 12 tokens\n.*line 3: 52 tokens$/m);
  t.regex(stdout, /^Skipped as bad: 1 row\n.*line 2: the row is "bad"/m);
  t.regex(stderr, /warning: 1 of 2 rows lost every target/);
});

test('data shows both answers of a pair, and the pairs that it dropped', async (t) => {
  const { model } = await setUp(t);
  const rows = ['B', 'A'].map((rejected) => ({ prompt: 'Q', chosen: 'A', rejected }));
  const { stdout } = await cli('data', { model, data: writeRows(join(model, 'pairs.jsonl'), rows), objective: 'dpo' });
  const side = (name, answer) => `  ${name}: 3 tokens, 2 targets\n  masked | Q\n  target | ${answer}<|end|>\n`;
  t.true(stdout.includes(`  margin: 0\n${side('Chosen', 'A')}${side('Rejected', 'B')}`), stdout);
  t.regex(stdout, /^Dropped: 1 row\n.*line 2: equal sides of 3 tokens$/m);
});

test('data shows a prompt with its tools and its row, and needs no reward for that', async (t) => {
  const { model } = await setUp(t);
  const [data, tools] = [
    writeRows(join(model, 'prompts.jsonl'), [{ question: 'Q', answer: 4 }]),
    join(model, 'tools.json'),
  ];
  const chatTemplate = join(model, 'tools.jinja');
  writeFileSync(tools, '[{"name": "add"}]');
  writeFileSync(
    chatTemplate,
    '{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}{{ "<|start|>" if add_generation_prompt }}',
  );
  const { stdout, stderr } = await cli('data', { model, data, tools, chatTemplate, objective: 'grpo' });
  const shown =
    '  Row: {"question":"Q","answer":4}\n  Prompt:\n  masked | [{"name": "add"}]<|start|>Q<|end|><|start|>\n';
  t.true(stdout.includes(shown), stdout + stderr);
});

test('data chooses examples, and prints JSON', async (t) => {
  const options = await setUp(t);
  const found = JSON.parse((await cli('data', { ...options, examples: 2, json: true })).stdout);
  t.like(found, { examples: 2, tokens: 73, targets: 14, cut: 1, skipped: 1, lengths: { min: 33, max: 40 } });
  t.deepEqual(found.samples, [
    {
      example: 2,
      place: `${options.data}, line 3`,
      remarks: [],
      tokens: Array(40).fill(112),
      labels: Array(40).fill(-100),
      texts: Array(40).fill('p'),
    },
  ]);
  assertFails(t, await cli('data', { ...options, examples: '1,3' }), 2, /number 3, but the data has 2 examples/);
});

test('colour only repeats the margin, and ids stand in without a tokenizer', (t) => {
  const sample = { example: 1, remarks: [], tokens: [5, 6, 7], labels: [-100, 6, 9], texts: null };
  const shown = (style) => describeSample(sample, style).slice(1);
  t.deepEqual(shown({ colour: true }), ['  \x1b[2mmasked | 5 \x1b[0m', '  \x1b[32mtarget | 6 7 \x1b[0m']);
  t.deepEqual(shown({ perToken: true }), ['  masked |      5', '  target |      6', '  target |      7 (label 9)']);
});

test('ranks share one entry, and EOS is trained on though it is the pad token', async (t) => {
  const { at, options } = await tinyRun(t, { ranks: 2, steps: 1, skipBadRows: true });
  await writeModel(options.model, 1, { pad_token_id: 2, eos_token_id: 2 });
  writeRows(options.data, [{ input_ids: [5, 6, 2] }, {}, { input_ids: [5, 2] }]);
  const env = { SHARDLINE_TOKEN_CACHE: '', XDG_CACHE_HOME: at('caches') };
  const { status, stderr } = await startCli(['train', ...flagsOf(options)], { env }).ended;
  t.is(status, 0, stderr);
  t.is(metricsOf(options.out)[0].tokens, 3);
  t.is(stderr.match(/1 of 3 rows were bad/g).length, 1);
  t.is(readdirSync(at('caches', 'shardline', 'tokens')).filter((name) => name.endsWith('.tokens')).length, 1);
});

inSweeps(test)('data tells what was done to a row, and counts rows apart from their examples', async (t) => {
  const { model, data } = await setUp(t);
  const chatTemplate = join(model, 'last-reasoning.jinja');
  const turn = '<|start|>{{ m.role }}:{{ m.reasoning_content if loop.last }}{{ m.content }}<|end|>';
  writeFileSync(
    chatTemplate,
    `{% for m in messages %}${turn}{% endfor %}{{ '<|start|>assistant:' if add_generation_prompt }}`,
  );
  const messages = turns('Q', 'A', 'R', 'B').map((one, at) => (at % 2 ? { ...one, thinking: 'because' } : one));
  writeRows(data, [{ text: 'ab' }, { messages, '\x1b[2J': 1 }]);
  const options = { model, data, chatTemplate, maxLength: 40 };
  const [shown, json] = await Promise.all([cli('data', options), cli('data', { ...options, json: true })]);
  t.regex(shown.stdout, /^Example 3: .*data.jsonl, line 2\)\n( {2}This row .*\n){3} {2}masked/m);
  t.regex(shown.stdout, /^3 examples from 2 rows, .*\nCut: 1 example,/m);
  t.regex(shown.stdout, /^ {2}1 row has the field "\\u001b\[2J", which nothing read \(first: .*line 2\)$/m);
  const found = JSON.parse(json.stdout);
  const kindsOf = ({ remarks }) => remarks.map(({ kind }) => kind);
  const kinds = ['split', 'renamed', 'unread'];
  t.deepEqual([found, ...found.samples].map(kindsOf), [kinds, [], kinds, kinds]);
  t.like(found, { rows: 2, examples: 3, remarks: [{ rows: 1, first: { file: data, line: 2 } }] });
  t.regex(found.warnings[0], /^1 of 3 examples lost their end/);
});
