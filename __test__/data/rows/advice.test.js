// Every refusal of a row, with what each of its ways out then gives.
import test from 'ava';
import { assistant, offeredBy, reader, user } from './support.js';

const QA = 'user:Q|assistant:«A|»';
const messages = [user('Q'), assistant('A')];
const answering = (more) => ({ messages: [user('Q'), assistant('A', more)] });
/** Stands for a way out that leaves the row out, and keeps the good one after it. */
const SKIPPED = 'skipped';

/** A row, its cause, and the text that each offered flag gives. */
const FLAGS = [
  [{ prompt: [user('Q')], completion: [assistant('A')], label: false }, /"label" is false.*KTO/, SKIPPED, QA],
  [{ prompt: 'Q', completion: 'A', label: 0 }, /"label" is 0.*KTO/, SKIPPED, 'Q«A|»'],
  [{ instruction: 'Q', output: 'A', kto_tag: 'False' }, /"kto_tag".*KTO/, SKIPPED, QA],
  [{ messages, rejected: true }, /"rejected" is true.*KTO/, SKIPPED, QA],
  [answering({ label: 'helpfulness:0,correctness:1' }), /"label" in .*SteerLM/, QA],
  [{ prompt: 'Q', chosen: 'A', rejected: 'B' }, /"chosen" and "rejected".*--objective dpo/, 'Q«A|»'],
  [{ prompt: [user('Q')], chosen: [assistant('A')], rejected: [assistant('B')] }, /--objective dpo/, QA],
  [{ prompt: 'Q', chosen: messages, rejected: [user('Q'), assistant('B')] }, /--objective dpo/, QA],
  [{ instruction: 'Q', chosen: 'A', rejected: 'B' }, /--objective dpo/, QA],
  [{ question: 'Q', Chosen_Response: 'A', Rejected_Response: 'B' }, /--objective dpo/, QA],
  [
    { conversations: [{ from: 'human', value: 'Q' }], chosen: { from: 'gpt', value: 'A' }, rejected: {} },
    /--objective dpo/,
    QA,
  ],
  [{ system: 'S', prompt: 'Q', chosen: 'A', rejected: 'B' }, /--objective dpo/, `system:S|${QA}`],
  [{ input: 'C', instruction: 'Q', chosen: 'A', rejected: 'B' }, /--objective dpo/, QA.replace('Q', 'Q\n\nC')],
  [{ prompt: 'Q', chosen: JSON.stringify(messages), rejected: 'B' }, /--objective dpo/, QA],
  [{ prompt: 'Q', chosen: JSON.stringify([assistant('A')]), rejected: 'B' }, /--objective dpo/],
  [{ question: 'Q', answer: 'A', is_correct: false }, /"is_correct" is false/, SKIPPED, QA],
  [
    { messages: [...messages, user('R')], response: 'B' },
    /ends without an answer/,
    /:A\|user:R\|assistant:«B\|»$/,
    `${QA}user:R|`,
  ],
  [answering({ tool_plan: 'P' }), /"tool_plan", for which the chat template has no place/, QA],
  [{ messages, context: 'C' }, /"context" beside its messages/, QA],
  [{ prompt: [user('Q')], input: 'C', completion: 'A' }, /"input" beside its messages/, QA],
  [{ messages, rejected_response: 'B' }, /"rejected_response".*--objective dpo/, QA],
  [{ messages, images: ['a.jpg'] }, /"images" needs multimodal/, SKIPPED, QA],
  [{ instruction: 'Q', output: 'A', audio: { path: 'a.wav' } }, /"audio" needs multimodal/, SKIPPED, QA],
  [{ messages: [user('Q', { images: ['aGk='] }), assistant('A')] }, /"images" in .*multimodal/, SKIPPED, QA],
  [{ messages: [user([{ type: 'image', text: '' }])] }, /\[0\] is not text but "image"/, SKIPPED],
  [{ messages: [{ role: 'tool', content: [{ type: 'image_url', image_url: 'a' }] }] }, /"image_url"/, SKIPPED],
  [{ contents: [{ parts: [{ fileData: { fileUri: 'a' } }] }] }, /"fileData".*multimodal/, SKIPPED],
  [{ messages, weight: 0 }, /"weight" is 0, but rows have no weights/, SKIPPED, QA],
  [{ messages, train: 0 }, /"train" is 0/, SKIPPED, QA],
  [{ prompt: '4 or 5?', completion: '5', chosen: '4', rejected: '5' }, /--objective dpo/, '4 or 5?«4|»'],
  [{ Question: 'Q', Complex_CoT: 'T', Response: 'A' }, /but also "Complex_CoT"/, /«\[T\]A/, QA],
  [{ problem: 'Q', solution: 'A', answer: 'proof' }, /but also "answer"/, QA],
  [{ messages: [{ role: 'tool', content: [{ type: 'document', source: { data: 'aGk=' } }] }] }, /"document"/, SKIPPED],
  [{ text: 'ab', sample_weight: 0.5 }, /"sample_weight" is 0.5/, 'a«b|»'],
  [answering({ weight: 0.5 }), /"weight" in "messages"\[1\] is 0.5/, QA],
  [answering({ skipLoss: true }), /"skipLoss" in .* is no mark that/, QA],
  [{ messages, turns_to_train: [1] }, /"turns_to_train" may say what is trained/, QA],
  [answering({ loss_scale: 2 }), /"loss_scale" in .* is 2/, QA],
  [
    answering({ content: 'AB', train_detail: [{ begin_offset: 1, end_offset: 1, train: true }] }),
    /only a part/,
    SKIPPED,
  ],
  [answering({ content: [{ text: 'B', train: false }, { text: 'A' }] }), /"train" in .* only a part/, SKIPPED],
  [answering({ reasoning_content: [{ text: 'T', train: false }] }), /"train" in .* only a part/, SKIPPED],
  [answering({ tool_calls: [{ name: 'f', weight: 0 }] }), /"weight" in call 1 .* only a part/, SKIPPED],
  [answering({ weight: 1, train: false }), /"weight" in .* and "train" in .* disagree/, SKIPPED],
  [{ messages: [user('Q'), assistant('T', { loss: false }), assistant('A')] }, /"loss" in .* only a part/, SKIPPED],
  [{ messages: [user('Q', { weight: 1 }), assistant('A')] }, /"weight" in .* turn of "user"/, /^[^«]*«[^»]*Q[^»]*»$/],
  [{ messages: [user('Q', { weight: 1 }), user('R', { weight: 0 })] }, /turn of "user"/],
  [{ messages, mask: 'Assistant' }, /"mask" in the row asks to train a turn of "user"/],
  [{ messages: [user('Q', { weight: 1 }), assistant('B', { weight: 0 })] }, /turn of "user"/],
  [{ messages, mask: [0, 1] }, /"mask" may mark/, QA, QA],
  [{ messages, loss_mask: [0, 1, 1] }, /3 entries, but the chat has 2 messages/, QA],
  [{ input_ids: [97, 98, 99], mask: [0, 0, 1] }, /"mask" may say which/, 'ab«c»', 'a«bc»'],
  [{ input_ids: [97, 98, 99], prompt_length: 2 }, /"prompt_length" may say which/, 'a«bc»'],
  [{ text: 'ab', loss_mask: [0, 1] }, /"loss_mask" cannot be matched/, 'a«b|»'],
  [answering({ reasoning_content: 'T', thinking: 'U' }), /"reasoning_content" and another in "thinking"/, /«\[T\]A/],
  [{ system: 'T', messages: [{ role: 'system', content: 'S' }, ...messages] }, /another system turn/, `system:S|${QA}`],
  [{ system: 'S', system_prompt: 'T', messages }, /"system" and "system_prompt"/, `system:S|${QA}`],
  [{ system: 'S', prompt: 'Q', completion: 'A' }, /"system", which has no place/, `system:S|${QA}`, 'Q«A|»'],
  [{ context: 'C', prompt: 'Q', completion: 'A' }, /"context", which has no/, QA.replace('Q', 'Q\n\nC'), 'Q«A|»'],
  [{ instruction: 'Q', context: { pages: [1] }, output: 'A' }, /"context" is an object/, QA],
  [{ question: 'Q', choices: ['x', 'y'], answer: 'A' }, /but also "choices"/, QA],
  [{ text: 'a\ud83d' }, /"text" has the lone surrogate \\ud83d/, SKIPPED],
  [{ messages: [user('\udc00'), assistant('A')] }, /content of "messages"\[0\] has the lone/, SKIPPED],
  [answering({ thinking: '\ud83d' }), /"thinking" in .* lone/, SKIPPED],
  [answering({ tool_calls: [{ name: 'f', arguments: '{"\\ud83d": 1}' }] }), /call 1 of .* lone/, SKIPPED],
  [{ messages, tools: [{ name: 'f', description: '\ud83d' }] }, /"tools"\[0\] has the lone/, SKIPPED],
  [{ messages, chat_template_kwargs: { mood: '\ud83d' } }, /"chat_template_kwargs" has the lone/, SKIPPED],
];

test('each flag that a refusal offers gives what it says', async (t) => {
  const read = reader(t);
  for (const [row, message, ...expected] of FLAGS) {
    const offers = offeredBy(await t.throwsAsync(read([row]), { code: 'input', message }));
    t.is(offers.length, expected.length, `${message}`);
    for (const [at, options] of offers.entries()) {
      const wanted = expected[at] === SKIPPED ? 'g«ood|»' : expected[at];
      const { texts } = await read(options.skipBadRows ? [row, { text: 'good' }] : [row], options);
      t.is(texts.length, 1);
      t[wanted instanceof RegExp ? 'regex' : 'is'](texts[0], wanted, `${message}`);
    }
  }
});

test('advice keeps the mappings in force, and serves tables', async (t) => {
  const read = reader(t);
  for (const [content, options, expected] of [
    [[{ q: 'Q', a: 'A', image: 'a.png' }], { columns: { prompt: 'q', completion: 'a' } }, 'Q«A|»'],
    ['prompt,chosen,rejected\nQ,A,B\n', { name: 'a.csv' }, 'Q«A|»'],
    ['prompt,completion,label\nQ,A,False\n', { name: 'a.csv' }, 'Q«A|»'],
  ]) {
    const offer = offeredBy(await t.throwsAsync(read(content, options))).at(-1);
    const { texts, report } = await read(content, { ...options, ...offer });
    t.deepEqual([texts, report.hints.filter((hint) => /"(image|label)"/.test(hint))], [[expected], []]);
  }
});

test('the advice for an answer beside its chat keeps its reasoning', async (t) => {
  const [read, row] = [reader(t), { messages: [user('Q')], reasoning: 'T', answer: 'A' }];
  const [offer] = offeredBy(await t.throwsAsync(read([row])));
  t.deepEqual((await read([row], offer)).texts, ['user:Q|assistant:«[T]A|»']);
});

/** A row, its cause, the row as the advice has it written, and its text. */
const REWRITES = [
  [{ passage: 'C', reply: 'A' }, /`columns` FIELD=YOUR_NAME, with/, { text: 'CA' }, 'C«A|»'],
  [{ chosen: 'Q A', rejected: 'Q B' }, /write them as "messages"/, { messages }, QA],
  [
    { input: { messages }, preferred_output: [assistant('A')] },
    /--objective dpo.*write them as "messages"/,
    { messages },
    QA,
  ],
  [answering({ mask: 1 }), /opposite ways. Write "weight"/, answering({ weight: 1 }), QA],
  [answering({ content: [{ code: 'A' }] }), /It has "code". Write it as/, answering({ content: [{ text: 'A' }] }), QA],
  [{ messages: [{ type: 'web_search_call', text: 'Q' }] }, /has the type .* and no role/, { messages }, QA],
  [
    { messages: [user([{ type: 'thinking', thinking: 'T' }])] },
    /assistant's role/,
    answering({ thinking: 'T' }),
    /\[T\]/,
  ],
  [
    { messages: [user('Q'), assistant([{ text: 'B', train: false }, { text: 'C' }]), ...messages] },
    /Write "weight": 0 in place of/,
    { messages: [user('Q'), assistant('BC', { weight: 0 }), ...messages] },
    `user:Q|assistant:BC|${QA}`,
  ],
  [{ segments: [{ text: 'ab' }] }, /"label": true/, { segments: [{ text: 'ab', label: true }] }, 'a«b»'],
  [{ messages, chat_template_kwargs: 'calm' }, /an object of/, { messages, chat_template_kwargs: {} }, QA],
  [{ messages, chat_template_kwargs: { add_generation_prompt: true } }, /Remove it/, { messages }, QA],
];

test('a row that is written as its refusal says is read', async (t) => {
  const read = reader(t);
  for (const [row, message, rewritten, wanted] of REWRITES) {
    const error = await t.throwsAsync(read([row]), { code: 'input', message });
    t.notRegex(error.message, /[a-z]=[a-z]/);
    t[wanted instanceof RegExp ? 'regex' : 'is']((await read([rewritten])).texts[0], wanted);
  }
});
