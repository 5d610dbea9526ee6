// Preference rows in the forms that people have, and what becomes of a pair that prefers nothing.
import { readFileSync } from 'node:fs';
import test from 'ava';
import { PAIR_FORMS } from '../../../dist/index.js';
import { byteTokenizer, load } from '../load.js';
import { assistant, reader, user } from './support.js';

const pairReader = (t) => {
  const read = reader(t);
  return (rows, options) => read(rows, { rowForms: PAIR_FORMS, ...options });
};
const after = (prompt) => [`${prompt}«A|»`, `${prompt}«B|»`];
const ASKED = 'user:Q|assistant:';
const LATER = 'user:P|assistant:O|user:Q|assistant:';
const earlier = [user('P'), assistant('O'), user('Q')];
const answers = { chosen: [assistant('A')], rejected: [assistant('B')] };
const texts = { chosen: 'A', rejected: 'B' };
const whole = (start) => ({ chosen: [...start, assistant('A')], rejected: [...start, assistant('B')] });
const gpt = (value) => ({ from: 'gpt', value });
const HH = '\n\nHuman: P\n\nAssistant: O\n\nHuman: Q\n\nAssistant:';
const tools = [{ type: 'function', function: { name: 'f' } }];
const TOOLS = 'tools:[{"type": "function", "function": {"name": "f"}}]|';

/** A row, its two sides, and the options to read it with. */
const FORMS = {
  text: [{ prompt: 'Q', ...texts }, after('Q')],
  'text as a chat': [{ prompt: 'Q', ...texts }, after(ASKED), { asChat: true }],
  'text without a prompt': [{ chosen: 'It is red', rejected: 'It is blue' }, ['It is« red|»', 'It is« blue|»']],
  'a text that starts the other': [{ chosen: 'go on', rejected: 'go on now' }, ['go on«|»', 'go on« now|»']],
  'texts that part within a character': [{ chosen: 'a😀', rejected: 'a😁' }, ['a«😀|»', 'a«😁|»']],
  'an empty answer': [{ prompt: 'Q', chosen: 'A', rejected: '' }, ['Q«A|»', 'Q«|»']],
  'answers that are truth values': [{ prompt: 'Q', chosen: 'false', rejected: 'true' }, ['Q«false|»', 'Q«true|»']],
  chats: [{ prompt: earlier, ...answers }, after(LATER)],
  'whole chats': [whole(earlier), after(LATER)],
  'chats as JSON in strings': [
    {
      prompt: JSON.stringify(earlier),
      chosen: JSON.stringify(answers.chosen),
      rejected: JSON.stringify(answers.rejected),
    },
    after(LATER),
  ],
  'a chat that starts the other': [
    { chosen: [user('Q'), assistant('A')], rejected: [user('Q'), assistant('A'), user('R'), assistant('B')] },
    [`${ASKED}«A|»`, `${ASKED}«A|»user:R|assistant:«B|»`],
  ],
  UltraFeedback: [
    { prompt: 'Q', ...whole([user('Q')]), messages: [user('Q'), assistant('A')], score_chosen: 8 },
    after(ASKED),
  ],
  'a prompt that whole chats repeat': [{ prompt: earlier, ...whole(earlier) }, after(LATER)],
  'a system turn as the prompt': [
    { prompt: [{ role: 'system', content: 'S' }], ...whole([user('Q')]) },
    after(`system:S|${ASKED}`),
  ],
  'a text before messages': [{ prompt: 'Q', ...answers }, after(ASKED)],
  'messages before texts': [{ prompt: earlier, ...texts }, after(LATER)],
  'a copy of the chosen chat': [
    { prompt: 'Q', ...texts, messages: [user('Q'), assistant('A')] },
    after(ASKED),
    { asChat: true },
  ],
  hh: [{ chosen: `${HH} A`, rejected: `${HH} B` }, [`${HH}« A|»`, `${HH}« B|»`]],
  'hh as a chat': [{ chosen: `${HH} A`, rejected: `${HH} B` }, after(LATER), { asChat: true }],
  'hh with a prompt': [{ prompt: HH, chosen: ' A', rejected: ' B' }, after(LATER), { asChat: true }],
  ShareGPT: [
    {
      conversations: [{ from: 'human', value: 'P' }, gpt('O'), { from: 'human', value: 'Q' }],
      chosen: gpt('A'),
      rejected: gpt('B'),
      system: 'S',
    },
    after(`system:S|${LATER}`),
  ],
  Alpaca: [
    { instruction: 'Q', input: 'C', history: [['P', 'O']], system: 'S', ...texts },
    after(`system:S|${LATER.replace('Q', 'Q\n\nC')}`),
  ],
  Orca: [{ system: 'S', question: 'Q', ...texts }, after(`system:S|${ASKED}`)],
  "Argilla's Orca": [{ system: '', input: 'Q', ...texts }, after(ASKED)],
  OpenAI: [
    {
      input: { messages: earlier, tools, parallel_tool_calls: true },
      preferred_output: answers.chosen,
      non_preferred_output: answers.rejected,
    },
    after(TOOLS + LATER),
  ],
  'ms-swift': [{ messages: [...earlier, assistant('A')], rejected_response: 'B' }, after(LATER)],
  "ms-swift's older form": [{ query: 'Q', response: 'A', rejected_response: 'B' }, after(ASKED)],
  'other spellings': [{ Question: 'Q', Chosen_Response: 'A', Rejected_Response: 'B' }, after(ASKED)],
  'tools and variables': [
    { prompt: [user('Q')], ...answers, chat_template_kwargs: { mood: 'calm', tools } },
    after(`${TOOLS}mood:"calm"|${ASKED}`),
  ],
  columns: [
    { ask: 'Q', good: 'A', bad: 'B' },
    after('Q'),
    { columns: { prompt: 'ask', chosen: 'good', rejected: 'bad' } },
  ],
  'columns that swap the sides': [
    { prompt: 'Q', chosen: 'B', rejected: 'A' },
    after('Q'),
    { columns: { chosen: 'rejected', rejected: 'chosen' } },
  ],
  'token ids': [{ prompt_ids: [81], chosen_ids: [65, 256], rejected_ids: [66, 256] }, after('Q')],
  'whole token ids': [{ chosen_ids: [80, 81, 65, 256], rejected_ids: [80, 81, 66, 256] }, after('PQ')],
};

test('each form gives both sides whole, with only their answers as targets', async (t) => {
  const read = pairReader(t);
  for (const [name, [row, sides, options]] of Object.entries(FORMS)) {
    const { sequences, all, report } = await read([row], options);
    t.deepEqual(sequences, [sides], name);
    t.deepEqual(all[0].numbers, { margin: 0 }, name);
    t.deepEqual(
      report.hints.filter((hint) => !hint.includes('joined as text')),
      [],
      name,
    );
  }
});

test('a table has pairs and margins too', async (t) => {
  const options = { name: 'pairs.csv', columns: { margin: 'gap' } };
  const { sequences, all } = await pairReader(t)('Prompt;Chosen;Rejected; Gap\nQ;A;B;1.5\nR;A;B;\n', options);
  t.deepEqual(sequences, [after('Q'), after('R')]);
  t.deepEqual(
    all.map(({ numbers }) => numbers.margin),
    [1.5, 0],
  );
});

test("where one answer's first token takes in the prompt's end, both answers start there", async (t) => {
  const plain = byteTokenizer(t);
  const vocab = Object.fromEntries([...'QAB'].map((letter) => [letter, plain.encode(letter)[0]]));
  const model = { type: 'BPE', vocab: { ...vocab, Ġ: 32, ĠA: 1, '<|end|>': 256, '<|start|>': 257 }, merges: ['Ġ A'] };
  const options = { using: byteTokenizer(t, { model }), vocabularySize: 258, rowForms: PAIR_FORMS };
  const { arrays } = await load(t, [{ prompt: 'Q ', ...texts }], options);
  t.deepEqual(arrays[0], { tokens: [81, 1, 256, 81, 32, 66, 256], labels: [-100, 1, 256, -100, 32, 66, 256] });
});

test('reasoning on one side alone stays in its targets, after the same prompt', async (t) => {
  const chatTemplateSource = readFileSync('__test__/fixtures/templates/qwen3.jinja', 'utf8')
    .replaceAll('<|im_start|>', '<|start|>')
    .replaceAll('<|im_end|>', '<|end|>');
  const row = {
    chosen: [...earlier, assistant('A', { reasoning_content: 'T' })],
    rejected: [...earlier, assistant('B')],
  };
  const prompt = 'user:P|\nassistant:O|\nuser:Q|\nassistant:';
  t.deepEqual((await pairReader(t)([row], { chatTemplateSource })).sequences, [
    [`${prompt}«<think>\nT\n</think>\n\nA|»\n`, `${prompt}«<think>\n\n</think>\n\nB|»\n`],
  ]);
});

test('a limit cuts each side alone, and a pair that prefers nothing is dropped and counted', async (t) => {
  const rows = [
    { prompt: 'QQ', chosen: 'A', rejected: 'BBBBBBBB' },
    { prompt: 'QQ', chosen: 'same', rejected: 'same' },
    { prompt: 'QQ', chosen: 'longer A', rejected: 'longer B' },
    { prompt: 'QQQQQQQQ', ...texts },
    { chosen: [user('Q'), assistant('A')], rejected: [user('Q'), assistant('A')] },
  ];
  const { sequences, report } = await pairReader(t)(rows, { maxLength: 6 });
  t.deepEqual(sequences, [['QQ«A|»', 'QQ«BBBB»']]);
  t.like(report, { rows: 1, dropped: 4, cut: 1, tokens: 10 });
  t.regex(report.warnings[0], /^2 of 5 rows have equal answers, and were dropped \(first: .*line 2\)/);
  t.regex(report.warnings[1], /^2 of 5 rows have no answers that differ within 6 tokens.*line 3\). Raise `maxLength`/);
  await t.throwsAsync(pairReader(t)([rows[1]]), { message: /1 of 1 rows have equal answers/ });
});

test('sides that answer different prompts get a hint, and no request becomes a target', async (t) => {
  const { sequences, report } = await pairReader(t)([
    { chosen: [user('Q'), assistant('A')], rejected: [user('R'), assistant('B')] },
  ]);
  t.deepEqual(sequences, [[`${ASKED}«A|»`, 'user:R|assistant:«B|»']]);
  t.regex(report.hints[0], /each answers a prompt of its own/);
});

test('answers whose prompt is in a field of another name get a hint', async (t) => {
  const { report } = await pairReader(t)([{ ask: 'Q', ...texts }]);
  t.regex(report.hints.join(), /has no prompt.*`columns` prompt=YOUR_NAME/);
});

test('a row that is no pair is refused with the cause', async (t) => {
  const read = pairReader(t);
  for (const [row, message, options] of [
    [{ messages: [user('Q'), assistant('A')] }, /needs "chosen" and "rejected".* one answer is for --objective sft/],
    [{ prompt: 'Q' }, /without an answer is for --objective grpo/],
    [{ prompt: 'Q', chosen: 'A', rejected: null }, /"rejected" \(null\), but the objective needs/],
    [{ prompt: [user('Q')], chosen: answers.chosen, rejected: [] }, /"rejected" has no answer/],
    [{ chosen: [user('Q'), assistant('A')], rejected: [user('Q')] }, /rejected side.* has no answer/],
    [answers, /chosen side.* has no answer/],
    [{ prompt: [user('Q'), assistant('O')], ...answers }, /the prompt ends with the assistant's turn/],
    [texts, /needs a prompt to become a turn of a chat/, { asChat: true }],
    [{ system: 'S', prompt: 'Q', ...texts }, /"system", which has no place.*Add `asChat`/],
    [{ prompt: 'Q', ...texts, margin: 'wide' }, /"margin" is "wide"/],
    [{ prompt: 'Q', ...texts, images: ['a.png'] }, /"images" needs multimodal/],
    [{ prompt: 'Q', ...texts }, /only the answers of a pair are targets/, { trainOn: 'all' }],
    [{ prompt: 'Q', ...texts }, /maps "completion".* such as prompt, chosen/, { columns: { completion: 'chosen' } }],
  ])
    await t.throwsAsync(read([row], options), { code: 'input', message });
});
