import { cpSync, writeFileSync } from 'node:fs';
import ava from 'ava';
import * as sl from '../../dist/index.js';
import { plan } from '../../dist/jobs/plan/index.js';
import { BYTE_TOKENIZER, writeByteTokenizer } from '../../dist/text/byte-tokenizer.js';
import { fixturePath, logitsOf, open, readJson } from '../models/support.js';
import { assertClose } from '../optim/support.js';
import { scripted, writeScripted } from '../rollouts/support.js';
import { scratchFolder } from '../support/scratch.js';
import { inSweeps } from '../support/sweeps.js';
import { metricsOf, outcomeOf, writeModel, writeRows } from '../trainer/support.js';
import { IN_PROCESS, mean, pairRun, SAVE_ALWAYS, stoppedAt, sum } from './support.js';

const test = ava.serial;
const train = (options, how) => new sl.Trainer(options, { onWarning() {} }).run(how);
const TRL = readJson(fixturePath('..', 'heads.json'));
const { vocabularySize: TOKENS, eosId: END } = BYTE_TOKENIZER;
const TEXTS = ['one', 'two and two', 'three', 'four!', '5'];

/** The teacher is wider than the student, and has spare rows. */
async function distillRun(t, extra, teacherFields) {
  const { at, options } = await pairRun(t, { objective: 'distill', microBatchTokens: 12, ...extra });
  writeByteTokenizer(at('teacher'));
  const teacher = await writeModel(at('teacher'), 2, { vocab_size: TOKENS + 9, hidden_size: 14, ...teacherFields });
  const data = writeRows(
    at('texts.jsonl'),
    TEXTS.map((text) => ({ text })),
  );
  return { at, options: { ...options, teacher, data } };
}

test("steps equal TRL's, for each divergence, with temperatures, caps and scales", async (t) => {
  const folder = scratchFolder(t);
  const data = writeRows(`${folder}/rows.jsonl`, TRL.rows);
  const sgd = { optimizer: 'sgd', lr: TRL.rate, schedule: 'constant', weightDecay: 0, clipNorm: 1e9, precision: 'f32' };
  const figures = (lines) => lines.flatMap(({ loss, gradNorm }) => [loss, gradNorm]);
  for (const { student, teacher, beta, temperature, steps } of TRL.distill) {
    const [out, divergence] = [`${folder}/${student}`, ['forward', 'reverse'][beta] ?? beta];
    const models = { model: fixturePath(student), teacher: fixturePath(teacher) };
    const options = { objective: 'distill', divergence, temperature, batchSize: 3, microBatchTokens: 9, steps: 3 };
    await train({ ...models, data, out, ...options, ...sgd }, IN_PROCESS);
    assertClose(t, figures(metricsOf(out)), figures(steps), student, 1e-4);
  }
});

/** At each target of a text, over the tokenizer's ids. */
function logProbabilities(decoder, text) {
  const tokens = [...decoder.tokenizer().encode(text)];
  const [logits, size] = [logitsOf(decoder, [tokens]), decoder.config.vocabularySize];
  return tokens.map((_, at) => {
    const row = logits.slice(at * size, at * size + TOKENS);
    const logTotal = Math.log(sum(row.map(Math.exp)));
    return row.map((logit) => logit - logTotal);
  });
}

test("a teacher's spare rows are left out, its end token is learnt, and a run resumes on other ranks", async (t) => {
  const { at, options: run } = await distillRun(t, { loraRank: 2, steps: 2, reproducible: true }, { eos_token_id: 7 });
  const options = { ...run, evalData: run.data };
  const [student, teacher] = [await open(t, options.model), await open(t, options.teacher)];
  const divergences = TEXTS.flatMap((text) => {
    const own = logProbabilities(student, text);
    return logProbabilities(teacher, text).map((row, at) =>
      sum(row.map((log, id) => Math.exp(log) * (log - own[at][id]))),
    );
  });
  const before = await sl.evaluate({ ...options, loraRank: undefined }, IN_PROCESS);
  assertClose(t, [before.loss], [mean(divergences)], 'held out', 1e-5);

  const { lastEvaluation } = await train({ ...options, ...SAVE_ALWAYS }, IN_PROCESS);
  t.true(lastEvaluation.loss < before.loss);
  await sl.exportCheckpoint(options.out, { out: at('exported') });
  await sl.exportCheckpoint(at('run', 'adapter'), { merge: true, out: at('merged') });
  for (const folder of [at('run', 'adapter'), at('exported'), at('merged')])
    t.deepEqual(readJson(folder, 'generation_config.json').eos_token_id, [END, 7], folder);

  const resumed = stoppedAt('step-000000-microbatch-1', options.out, at('two'));
  await train({ ...options, ...resumed, ranks: 2, expertParallel: 2 });
  t.deepEqual(outcomeOf(resumed.out), outcomeOf(options.out));

  await writeModel(options.teacher, 3, { vocab_size: TOKENS + 9, hidden_size: 14, eos_token_id: 7 });
  const changed = stoppedAt('step-000001', options.out, at('changed'));
  await t.throwsAsync(train({ ...options, ...changed }, IN_PROCESS), { message: /teacher/ });
});

test('a teacher with other tokens is refused, naming one', async (t) => {
  const { at, options } = await distillRun(t);
  const refuses = (more, message) =>
    t.throwsAsync(train({ ...options, ...more }, IN_PROCESS), { code: 'input', message });
  await refuses({ teacher: undefined }, /needs a model to learn from/);
  await refuses({ addTokens: ['<new>'] }, /is no token to it, but "<new>" to the trained model/);

  cpSync(options.teacher, at('swapped'), { recursive: true });
  const tokenizer = readJson(at('swapped', 'tokenizer.json'));
  const { vocab } = tokenizer.model;
  [vocab.a, vocab.b] = [vocab.b, vocab.a];
  writeFileSync(at('swapped', 'tokenizer.json'), JSON.stringify(tokenizer));
  await refuses({ teacher: at('swapped') }, /the id \d+ is "b" to it, but "a" to the trained model/);

  await writeModel(options.teacher, 2, { vocab_size: TOKENS - 1 });
  await refuses({}, /has no row for the token/);
});

test('a resume takes a teacher that has moved, and refuses another', async (t) => {
  const { at, options } = await distillRun(t, { steps: 1, resume: true });
  await train(options, IN_PROCESS);
  cpSync(options.teacher, at('moved'), { recursive: true });
  const resumed = { ...options, steps: 2, teacher: at('moved') };
  await writeModel(options.teacher, 3, { vocab_size: TOKENS + 9, hidden_size: 14 });
  await t.throwsAsync(train({ ...options, steps: 2 }, IN_PROCESS), { message: /`teacher` is not the one/ });
  t.like(await train(resumed, IN_PROCESS), { steps: 2 });
});

test("plan counts the teacher's weights", async (t) => {
  const { options } = await distillRun(t, {}, { hidden_size: 512 });
  const [both, alone] = [await plan(options), await plan({ ...options, objective: 'sft', teacher: undefined })];
  t.true(both.tensorPeak - alone.tensorPeak > 2 * 4 * 512 * TOKENS);
});

test("on policy, the loss is that of the student's samples, which stop at the teacher's end token", async (t) => {
  const rows = [{ prompt: 'a' }, { prompt: 'x' }];
  const { at, options: student } = await scripted(t, { a: 'b', b: 'c', c: 'd', d: 'e', x: 'y' }, rows);
  // At its second target it is torn between the student's token and another.
  const teacher = await writeScripted(at('teacher'), { a: 'b', b: ['c', 'z'], c: 'd', x: 'y' });
  writeFileSync(at('teacher', 'generation_config.json'), JSON.stringify({ eos_token_id: 'd'.charCodeAt(0) }));
  const options = {
    ...student,
    objective: 'distill',
    onPolicy: true,
    teacher,
    maxNewTokens: 9,
    steps: 1,
    out: at('run'),
  };
  const { lastStep } = await train({ ...options, checkpoints: false }, IN_PROCESS);
  t.deepEqual(
    metricsOf(options.out, 'samples.jsonl')
      .map(({ completion }) => completion)
      .sort(),
    ['bc', 'y'],
  );
  assertClose(t, [lastStep.loss, lastStep.tokens, lastStep.length, lastStep.cutShare], [Math.LN2 / 5, 5, 2.5, 0]);
});

inSweeps(test)('on policy, a student may sample ids that its teacher lacks, and resumes on other ranks', async (t) => {
  const { at, options: run } = await distillRun(t, { onPolicy: true, maxNewTokens: 8, steps: 2, reproducible: true });
  writeByteTokenizer(at('spare'));
  const model = await writeModel(at('spare'), 3, { vocab_size: 2 * TOKENS });
  const data = writeRows(
    at('prompts.jsonl'),
    TEXTS.map((prompt) => ({ prompt })),
  );
  const options = { ...run, model, data };
  await train({ ...options, ...SAVE_ALWAYS }, IN_PROCESS);
  const [{ loss, tokens, length }] = metricsOf(options.out);
  t.true(loss > 0 && tokens < 4 * length, `${tokens} targets`);
  const resumed = stoppedAt('step-000000-microbatch-0', options.out, at('resumed'));
  await train({ ...options, ...resumed, ranks: 2 });
  t.deepEqual(outcomeOf(resumed.out), outcomeOf(options.out));
});
