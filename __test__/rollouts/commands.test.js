// `generate --data`, `eval --reward`, and the answers that a supervised run shows.
import { appendFileSync, existsSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import test from 'ava';
import {
  evaluate,
  generateRows,
  generateText,
  loadAdapter,
  loadDecoder,
  scoreChats,
  Trainer,
} from '../../dist/index.js';
import { plan } from '../../dist/jobs/plan/index.js';
import { native } from '../../dist/native/index.js';
import { writeByteTokenizer } from '../../dist/text/byte-tokenizer.js';
import { byVariables } from '../support/launchers.js';
import { inSweeps, sampled } from '../support/sweeps.js';
import {
  assertFails,
  CLI,
  cli,
  flagsOf,
  outcomeOf,
  startCli,
  until,
  writeModel,
  writeRows,
} from '../trainer/support.js';
import { ADDER, asked, CALL, CALLING, distinct, linesOf, scripted, writeScripted } from './support.js';

const HERE = { inProcess: true, onWarning() {} };
const YES_OR_NO = { '?': ['y', 'n'], y: '!' };
const questions = (count) => Array.from({ length: count }, (_, n) => ({ prompt: `${n}?`, n }));

async function textOf(options, hooks) {
  let text = '';
  for await (const piece of generateText(options, hooks)) text += piece;
  return text;
}

test.serial('rows come back in order and as they were spelled, and no file is replaced', async (t) => {
  const { options, at, file } = await scripted(t, { a: 'b', b: 'c', '\n': 'b' }, []);
  const rows = [
    '{"prompt":"a","id":12345678901234567890,"weight":1.0}',
    '{"prompt":"b","completion":"old"}',
    '{"messages":[{"role":"user","content":"Hi"}]}',
  ];
  const given = { ...options, data: file('own.jsonl', rows.join('\n')), out: at('new', 'out.jsonl') };
  t.deepEqual(await generateRows(given, HERE), { out: given.out, rows: 3 });
  const expected = [
    '{"prompt":"a","id":12345678901234567890,"weight":1.0,"completion":"bc"}',
    '{"prompt":"b","completion":"c"}',
    '{"messages":[{"role":"user","content":"Hi"}],"completion":"bc"}',
  ];
  t.is(readFileSync(given.out, 'utf8'), `${expected.join('\n')}\n`);
  t.deepEqual(readdirSync(at('new')), ['out.jsonl']);
  for (const out of [given.out, given.data])
    await t.throwsAsync(generateRows({ ...given, out }, HERE), { message: /is there already/ });
  const long = { ...given, data: writeRows(at('long.jsonl'), [{ prompt: 'a' }, { prompt: 'a'.repeat(4096) }]) };
  await t.throwsAsync(generateRows({ ...long, out: at('x') }, HERE), {
    message: /line 2: the prompt has 4,096 tokens/,
  });
});

test.serial('what a stopped attempt has written is kept, and a resume gives the same file', async (t) => {
  const { options, at } = await scripted(t, YES_OR_NO, questions(40));
  const given = { ...options, samples: 8, out: at('out.jsonl') };
  await generateRows({ ...given, out: at('whole.jsonl') }, HERE);
  const whole = linesOf(at('whole.jsonl'));
  t.deepEqual(
    whole.map(({ n, sample }) => 8 * n + sample),
    [...new Array(320).keys()],
  );
  t.deepEqual(distinct(whole.map(({ completion }) => completion)), ['n', 'y!']);

  const stop = new AbortController();
  const onEvent = ({ type, done }) => type === 'generating' && done >= 32 && stop.abort();
  await t.throwsAsync(generateRows(given, { ...HERE, onEvent, signal: stop.signal }), { name: 'Interrupted' });
  t.false(existsSync(given.out));
  t.deepEqual(linesOf(`${given.out}.partial`), whole.slice(0, 256));
  appendFileSync(`${given.out}.partial`, `${JSON.stringify(whole[256])}\n{"prompt":`);
  await t.throwsAsync(generateRows(given, HERE), { message: /add `resume`/ });
  const other = writeRows(at('other.jsonl'), questions(40).with(5, { prompt: '?' }));
  await t.throwsAsync(generateRows({ ...given, resume: true, data: other }, HERE), { message: /is not of row 6/ });
  for (const [change, message] of [
    [{ model: await writeScripted(at('other'), YES_OR_NO, { rms_norm_eps: 0.1 }) }, /the `model` is another/],
    [{ seed: 1, topK: 1 }, /`topK` was not set, and is 1; `seed` was 0, and is 1/],
  ])
    await t.throwsAsync(generateRows({ ...given, resume: true, ...change }, HERE), { message });
  await generateRows({ ...given, resume: true, cacheTokens: 4096 }, HERE);
  t.deepEqual(linesOf(given.out), whole);
});

test.serial("an evaluation gives each reward's mean over what generate writes", async (t) => {
  const { options, at, file } = await scripted(t, YES_OR_NO, questions(9));
  const reward = file(
    'rewards.mjs',
    `export const yes = ({ completion }) => Number(completion === 'y!');
    export const place = async ({ prompt, row }) => (prompt === row.n + '?' ? row.n : NaN);`,
  );
  const given = { ...options, samples: 2, seed: 5 };
  await generateRows({ ...given, out: at('out.jsonl') }, HERE);
  const yeses = linesOf(at('out.jsonl')).filter(({ completion }) => completion === 'y!').length;
  t.true(yeses > 0 && yeses < 18);
  const tokens = 2 * 18 + yeses;
  t.deepEqual(await evaluate({ ...given, reward }, HERE), {
    ...{ reward: (72 + yeses) / 18, 'reward/place': 4, 'reward/yes': yeses / 18 },
    ...{ length: tokens / 18, cutShare: 0, tokens, examples: 9 },
  });
});

for (const ranks of sampled([1, 3], 0)) {
  test.serial(`a reward model on ${ranks} ranks gives its own score, whatever the model says`, async (t) => {
    const next = { '\n': ['y', '<|im_end|>', '<|mark|>', '<think>'], '<think>': 'a', a: '</think>', '?': 'y' };
    const { options, at } = await scripted(t, next, [asked('One'), { prompt: 'Two?' }]);
    writeByteTokenizer(at('base'));
    const model = await writeModel(at('base'), 1, { vocab_size: 258 });
    const data = writeRows(at('pairs.jsonl'), [{ prompt: 'a', chosen: 'b', rejected: 'c' }]);
    const trainer = new Trainer({ model, data, objective: 'reward', out: at('run'), device: 'cpu', loraRank: 2 });
    const { folder: reward } = await trainer.run({ inProcess: true });
    await generateRows({ ...options, reward, samples: 16, ranks, out: at('out') }, HERE);
    const lines = linesOf(at('out'));
    t.deepEqual(distinct(lines.map(({ completion }) => completion)), ['', '<think>a</think>', '<|mark|>', 'y']);
    const judge = await loadDecoder(model);
    loadAdapter(judge, reward);
    const chats = lines.map(({ messages, prompt, completion }) =>
      messages ? [...messages, { role: 'assistant', content: completion }] : prompt + completion,
    );
    t.deepEqual(
      lines.map(({ rewards }) => rewards.adapter),
      scoreChats(judge.initialize({ device: 'cpu' }), chats),
    );
    await t.throwsAsync(evaluate({ ...options, reward: model }, HERE), { message: /no head that gives scores/ });
  });
}

test.serial("a prompt's answer warns of a bf16 kernel that is set aside", async (t) => {
  const { options } = await scripted(t, {}, []);
  const [{ cpuBf16Verdict }, warnings] = [native, []];
  native.cpuBf16Verdict = () => ({ kernel: 'widened', fault: 'it is wrong' });
  t.teardown(() => Object.assign(native, { cpuBf16Verdict }));
  for (const precision of ['f32', 'bf16']) {
    const onWarning = (message) => warnings.push(`${precision}: ${message}`);
    await textOf({ model: options.model, device: 'cpu', prompt: 'Hi', precision }, { onWarning });
  }
  t.regex(warnings.join('\n'), /^bf16: the .* kernel is set aside, .*: it is wrong$/);
});

inSweeps(test.serial)("a prompt's answer calls the tools of a module", async (t) => {
  const { options, file } = await scripted(t, { ...CALLING, '\n': '<tool_call>' }, []);
  const notes = [];
  const given = { model: options.model, device: 'cpu', prompt: 'Add.', tools: file('t.mjs', ADDER), maxNewTokens: 80 };
  const call = `<tool_call>${CALL}</tool_call>`;
  t.is(await textOf(given, { onEvent: ({ message }) => notes.push(message) }), `${call}\n${call}`);
  t.deepEqual(notes, ['a tool gave: 5']);
});

/** A supervised run of a model with experts, dropout and random weights. */
async function chatRun(t) {
  const { at } = await scripted(t, {}, []);
  writeByteTokenizer(at('base'));
  const model = await writeModel(at('base'), 1, { vocab_size: 258, num_experts: 4 });
  const chat = (question) => ({ messages: [...asked(question).messages, { role: 'assistant', content: '<b>Yes' }] });
  const data = writeRows(at('train.jsonl'), ['One', 'Two', 'Three', 'Four'].map(chat));
  const evalData = writeRows(at('held.jsonl'), ['</pre><script>1</script>', 'Six'].map(chat));
  const options = { model, data, evalData, out: at('run'), device: 'cpu', steps: 2, evalEvery: 1, batchSize: 2 };
  return { at, options: { ...options, lr: 0.01, exportDtype: 'f32' } };
}

test.serial('held-out prompts are answered at each evaluation, and that changes nothing else', async (t) => {
  const { at, options } = await chatRun(t);
  await new Trainer({ ...options, out: at('without'), evalAnswers: 0 }).run({ inProcess: true });
  const stop = new AbortController();
  const onEvaluation = ({ step }) => step === 1 && stop.abort();
  const first = new Trainer(options, { onEvaluation }).run({ inProcess: true, signal: stop.signal });
  await t.throwsAsync(first, { name: 'Interrupted' });
  // As a kill leaves it, between an evaluation's answers and its own line.
  const path = at('run', 'eval-answers.jsonl');
  appendFileSync(path, `${JSON.stringify({ ...linesOf(path)[0], step: 2, completion: 'stale' })}\n{"step":2,"id`);
  await new Trainer({ ...options, resume: true }).run({ inProcess: true });

  t.deepEqual(outcomeOf(at('run')), outcomeOf(at('without')));
  t.false(existsSync(at('without', 'eval-answers.jsonl')));
  const answers = linesOf(path);
  t.is(answers.map(({ step, id }) => `${step}.${id}`).join(' '), '0.0 0.1 1.0 1.1 2.0 2.1');
  t.like(answers[5], { prompt: '<|start|>user\nSix<|end|><|start|>assistant\n', expected: '<b>Yes' });
  const trained = { model: at('run', 'model'), device: 'cpu', prompt: 'Six', maxNewTokens: 14 };
  t.is(answers[5].completion.replaceAll('<|start|>', ''), await textOf(trained));
  const page = readFileSync(at('run', 'report.html'), 'utf8');
  for (const part of ['After step 0', 'After step 2', '&lt;/pre&gt;&lt;script&gt;1', '&lt;b&gt;Yes'])
    t.true(page.includes(part), part);
  t.notRegex(page, /<script>1|<b>Yes|stale/);
});

inSweeps(test.serial)("the report has the latest step's best and worst samples, as text", async (t) => {
  const { options, at, file } = await scripted(t, { '?': ['<think>', 'n'] }, [{ prompt: '<i>?' }]);
  const reward = file('r.mjs', 'export const long = ({ completion }) => completion.length;');
  const run = { ...options, objective: 'grpo', reward, out: at('run'), steps: 2, batchSize: 1 };
  await new Trainer(run).run({ inProcess: true });
  const [, section] = /Samples of step 2(.*?)<\/section>/s.exec(readFileSync(at('run', 'report.html'), 'utf8'));
  const words = section.replace(/<[^>]*>/g, ' ').replace(/\s+/g, ' ');
  t.regex(words, /^ Prompt .*line 1 &lt;i&gt;\? Reward 7 &lt;think&gt; Reward 1 n $/);
});

inSweeps(test.serial)("a file of the user's own under the answers' name is left alone", async (t) => {
  const { at, options } = await chatRun(t);
  const warnings = [];
  mkdirSync(options.out);
  writeFileSync(at('run', 'eval-answers.jsonl'), '{"mine": 1}\n');
  await new Trainer(options, { onWarning: (message) => warnings.push(message) }).run({ inProcess: true });
  t.is(readFileSync(at('run', 'eval-answers.jsonl'), 'utf8'), '{"mine": 1}\n');
  t.regex(warnings.join(), /eval-answers\.jsonl is not this run's/);
});

inSweeps(test.serial)('the plan counts long answers', async (t) => {
  const { options } = await chatRun(t);
  const peaks = [];
  for (const more of [{ evalAnswers: 0 }, {}, { maxNewTokens: 20_000 }])
    peaks.push((await plan({ ...options, ...more })).peak);
  t.is(peaks[1], peaks[0]);
  t.true(peaks[2] > peaks[0], String(peaks));
});

inSweeps(test)("the command gives one rank's file on two with experts", async (t) => {
  const { at, options } = await chatRun(t);
  const given = { model: options.model, data: options.data, device: 'cpu', samples: 3, maxNewTokens: 6 };
  const config = at('run.json');
  writeFileSync(config, JSON.stringify(options));
  const { data: _, ...flags } = given;
  const { status, stderr } = await cli('generate', { ...flags, config, out: at('two'), ranks: 2, expertParallel: 2 });
  t.is(status, 0, stderr);
  t.regex(stderr, /wrote 4 rows to .*two; \d+ completions reached --max-new-tokens/);
  await generateRows({ ...given, out: at('one') }, HERE);
  t.deepEqual(linesOf(at('two')), linesOf(at('one')));
  t.is(new Set(linesOf(at('one')).map(({ completion }) => completion)).size, 12);
});

inSweeps(test)('the commands print the rewards, and refuse flags that would do nothing', async (t) => {
  const { options, at, file } = await scripted(t, { '?': 'y' }, questions(2));
  const reward = file('r.mjs', "export const yes = ({ completion }) => (console.log('hi'), completion.length);");
  t.like(JSON.parse((await cli('eval', { ...options, reward, json: true })).stdout), { reward: 1, 'reward/yes': 1 });
  t.regex(
    (await cli('eval', { ...options, reward, ranks: 2 })).stdout,
    /^reward 1, reward\/yes 1, .* in 2 examples\n$/,
  );
  const spins = file('spins.mjs', 'export function spins() { for (;;) {} }');
  const late = await cli('eval', { ...options, reward: spins, callTimeout: 0.5, ranks: 2 });
  assertFails(t, late, 1, /the reward "spins" .* took more than 0.5 s \(--call-timeout\), on .*rows.jsonl, line \d/);
  for (const [flags, message] of [
    [{ ...options, prompt: 'Hi' }, /give --prompt or --data, not both/],
    [{ ...options, out: at('out'), system: 'Hi' }, /--system goes with --prompt/],
    [{ model: options.model, prompt: 'Hi', ranks: 2 }, /--ranks goes with --data/],
    [options, /--out is required/],
  ])
    assertFails(t, await cli('generate', flags), 2, message);
});

inSweeps(test)("under a cluster's launcher, one rank writes the file", async (t) => {
  const { options, at } = await scripted(t, { '?': 'y' }, questions(3));
  const ranks = await byVariables(2, [process.execPath, CLI, 'generate', ...flagsOf({ ...options, out: at('out') })]);
  for (const { status, stderr } of await Promise.all(ranks.map(({ ended }) => ended))) t.is(status, 0, stderr);
  t.deepEqual(
    linesOf(at('out')),
    questions(3).map((row) => ({ ...row, completion: 'y' })),
  );
});

inSweeps(test)('Ctrl-C ends a long sampling at once', async (t) => {
  const { options, at, file } = await scripted(t, { '?': 'y' }, questions(2));
  const source = `import { writeFileSync } from 'node:fs';
    export const waits = () => new Promise(() => writeFileSync(${JSON.stringify(at('called'))}, ''));`;
  const flags = ['--model', options.model, '--data', options.data, '--out', at('out'), '--ranks', '2'];
  const running = startCli(['generate', ...flags, '--reward', file('waits.mjs', source), '--call-timeout', '9999']);
  await until(() => existsSync(at('called')));
  running.child.kill('SIGINT');
  t.is((await running.ended).status, 130);
  t.false(existsSync(at('out')) || existsSync(at('out.partial')));
});
