// Rows as prompts to sample from.
import test from 'ava';
import { compact, ExampleHash, expand, lastExchangeOf } from '../../../dist/data/examples.js';
import { PROMPT_FORMS } from '../../../dist/index.js';
import { assistant, reader, user } from './support.js';

const promptReader = (t) => {
  const read = reader(t);
  return (rows, options) => read(rows, { rowForms: PROMPT_FORMS, ...options });
};
const ASKED = 'user:Q|assistant:';
const earlier = [user('P'), assistant('O'), user('Q')];
const LATER = `user:P|assistant:O|${ASKED}`;
const tool = (name, more) => ({ type: 'function', function: { name, ...more } });

/** A row, its prompt, and the options to read it with. */
const FORMS = {
  text: [{ prompt: 'Q', answer: 4, label: false, weight: 3, loss_mask: [0] }, 'Q'],
  'text as a chat': [{ prompt: 'Q', system: 'S' }, `system:S|${ASKED}`, { asChat: true }],
  chat: [{ prompt: earlier, solution: 'A', context: ['for the reward'], mask: [1, 0], reasoning_content: 'T' }, LATER],
  'a turn to go on with': [{ prompt: [user('Q'), assistant('It is ')] }, `${ASKED}It is `],
  'an answered chat': [{ messages: [...earlier, assistant('A')] }, LATER],
  'an unanswered chat': [{ messages: earlier, answer: 'A' }, LATER],
  ShareGPT: [
    {
      conversations: [
        { from: 'human', value: 'Q' },
        { from: 'gpt', value: 'A' },
      ],
    },
    ASKED,
  ],
  Alpaca: [{ instruction: 'Q', input: 'C', output: 'A' }, 'user:Q\n\nC|assistant:'],
  GSM8K: [{ question: 'Q', answer: 'A', explanation: 'E' }, ASKED],
  'a pair': [{ prompt: [user('Q')], chosen: [assistant('A')], rejected: [assistant('B')] }, ASKED],
  'the columns of supervised tuning': [{ q: 'Q', a: 'A' }, 'Q', { columns: { prompt: 'q', completion: 'a' } }],
  document: [{ text: 'Once' }, 'Once'],
  'token ids': [{ input_ids: [80, 81, 65], labels: [-100, -100, 65] }, 'PQ'],
  'token ids without labels': [{ input_ids: [80, 81] }, 'PQ'],
  segments: [
    {
      segments: [
        { text: 'Q', label: false },
        { text: 'A', label: true },
        { text: '\n', label: false },
      ],
    },
    'Q',
  ],
};

test('each form gives the tokens that inference would, no target, and the whole row', async (t) => {
  const read = promptReader(t);
  for (const [name, [row, prompt, options]] of Object.entries(FORMS)) {
    const { texts, all, report } = await read([row], options);
    t.deepEqual(texts, [prompt], name);
    t.deepEqual(JSON.parse(all[0].prompt.row), row, name);
    t.deepEqual([report.warnings, report.hints.filter((hint) => !hint.includes('plain text'))], [[], []], name);
  }
});

test("a prompt keeps what it was rendered from, with the run's tools and variables", async (t) => {
  const [own, ofRun] = [[tool('f'), tool('g')], [tool('g', { description: 'new' })]];
  const row = { prompt: [user('Q'), assistant('A')], tools: own, chat_template_kwargs: { mood: 'calm' } };
  const { all, texts } = await promptReader(t)([row], { tools: ofRun, templateArgs: { mood: 'sad', other: 1 } });
  const [tools, templateArgs] = [[own[0], ofRun[0]], { mood: 'calm', other: 1 }];
  t.deepEqual(all[0].prompt, { row: JSON.stringify(row), messages: row.prompt, continues: true, tools, templateArgs });
  t.regex(texts[0], /^tools:.*"f".*"g", "description": "new"}}]\|mood:"calm"\|user:Q\|assistant:A$/);
});

test('the row stays one line of JSON, with its numbers and all columns as they were', async (t) => {
  const read = promptReader(t);
  const rowOf = async (content, name) => (await read(content, { name })).all[0].prompt.row;
  const spread = '[\n {\n  "prompt": "Q NaN",\n  "id": 12345678901234567890,\n  "x": 1.0, "y": NaN\n }\n]';
  t.is(await rowOf(spread, 'rows.json'), '{"prompt": "Q NaN","id": 12345678901234567890,"x": 1.0, "y": null}');
  t.is(
    await rowOf('Prompt,Label,Gold Answer\nQ,0,007\n', 'rows.csv'),
    '{"Prompt":"Q","Label":"0","Gold Answer":"007"}',
  );
});

test('a prompt over the limit is dropped and counted, never cut', async (t) => {
  const { texts, report } = await promptReader(t)([{ prompt: 'abcd' }, { prompt: 'abcde' }], { maxLength: 4 });
  t.deepEqual(texts, ['abcd']);
  t.like(report, { rows: 1, dropped: 1, cut: 0, withoutTargets: 0 });
  t.regex(report.warnings[0], /^1 of 2 rows have a prompt of more than 4 tokens.*line 2.* has 5 tokens/);
});

test('a prompt that would lose something is refused, and a passage beside it gets a hint', async (t) => {
  const read = promptReader(t);
  const tools = [tool('f')];
  for (const [row, message, options] of [
    [{ prompt: [user('Q')] }, /no place for "tools".*such as chatml/, { tools, chatTemplateSource: undefined }],
    [{ prompt: 'Q' }, /no place for `tools`. Add `asChat`/, { tools }],
    [{ prompt: 'Q', system: 'S' }, /"system", which has no place in a prompt of plain text/],
    [{ prompt: [user('Q')], images: ['a.png'] }, /"images" needs multimodal/],
    [{ prompt: '' }, /the prompt is empty/],
    [{ messages: [assistant('A')] }, /the prompt is empty/],
    [{ chosen: 'A', rejected: 'B' }, /needs .*"prompt".* pair of answers is for --objective dpo/],
  ])
    await t.throwsAsync(read([row], options), { code: 'input', message });
  t.regex(
    (await read([{ prompt: [user('Q')], context: 'C' }])).report.hints[0],
    /"context", which is no part of its prompt/,
  );
  await t.throwsAsync(reader(t)([{ prompt: 'Q' }]), { message: /without an answer is for --objective grpo/ });
});

test("a supervised example's last exchange starts with the tokens that its row has as a prompt", async (t) => {
  const rows = [{ messages: [...earlier, assistant('A')] }, { text: 'Once upon' }];
  const [{ all }, prompts] = [await reader(t)(rows), await promptReader(t)(rows)];
  t.deepEqual(lastExchangeOf(all[0]), { prompt: prompts.all[0].tokens, answer: Int32Array.of(65, 256) });
  t.is(lastExchangeOf(all[1]), undefined);
});

test("each token's values survive storage bit for bit, and count in the hash", (t) => {
  const tokens = Int32Array.of(1, 2);
  const sample = (last) => ({
    tokens,
    labels: tokens,
    perToken: { logs: Float32Array.of(9, -0, last).subarray(1), experts: Int32Array.of(3, 0, 1, 2) },
  });
  t.deepEqual(expand(compact(sample(-0.1)), 2), sample(-0.1));
  const hashes = [sample(-0.1), sample(-0.2), { tokens, labels: tokens }].map((example) => {
    const hash = new ExampleHash();
    hash.add(example);
    return hash.digest();
  });
  t.is(new Set(hashes).size, 3);
});
