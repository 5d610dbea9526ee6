import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import ava from 'ava';
import { Trainer } from '../../dist/index.js';
import { grpo } from '../../dist/objectives/built-in/grpo.js';
import { fixturePath, floatsOf, readJson, storedTensors } from '../models/support.js';
import { assertClose } from '../optim/support.js';
import { ADDER, asked, CALLING, scripted } from '../rollouts/support.js';
import { scratchFolder } from '../support/scratch.js';
import { inSweeps, sampled } from '../support/sweeps.js';
import {
  assertFails,
  checkpointsOf,
  cli,
  distance,
  evaluationsOf,
  flagsOf,
  metricsOf,
  outcomeOf,
  startCli,
  until,
  writeRows,
} from '../trainer/support.js';
import { grpoRun, REWARDS, samplesOf, train, writeRewards } from './grpo-support.js';
import { IN_PROCESS, mean, SAVE_ALWAYS, stoppedAt, sum } from './support.js';

const test = ava.serial;
const TRL = readJson(fixturePath('..', 'grpo.json'));
const figureOf = (out, name) => metricsOf(out).map((metrics) => metrics[name]);

/** The objective with the fixture's samples in place of its own. `onLoss` gets each microbatch. */
function withTrlSamples({ grpoLoss, beta, sampler }, onLoss) {
  const episodes = TRL.samples.map((sample) => {
    const onSampled = (values, other) => [
      ...sample.prompt.map(() => other),
      ...values.map((value, at) => (sample.sampled[at] ? value : other)),
    ];
    return {
      tokens: Int32Array.from([...sample.prompt, ...sample.answer]),
      labels: Int32Array.from(onSampled(sample.answer, -100)),
      logProbabilities: Float32Array.from(onSampled(sample[sampler], 0)),
      rewards: { given: sample.reward },
    };
  });
  const rollouts = { run: async () => [0, 3, 6].map((first) => episodes.slice(first, first + 3)) };
  const objective = grpo({ ...TRL.settings, grpoLoss, beta, reward: ['given'] });
  return {
    ...objective,
    rowForms: undefined,
    prepare: ({ reference }) => ({ rollouts, reference: beta > 0 ? reference() : undefined }),
    loss: (microbatch, prepared) => onLoss(microbatch) ?? objective.loss(microbatch, prepared),
  };
}

test("each form has TRL's losses and gradients, with groups divided and samples without an advantage left out", async (t) => {
  const [folder, model] = [scratchFolder(t), fixturePath('llama')];
  const data = writeRows(join(folder, 'rows.jsonl'), Array(3).fill({ input_ids: [2, 3] }));
  const options = { model, data, batchSize: 3, microBatchTokens: 20, precision: 'f32', checkpoints: false };
  const sgd = { optimizer: 'sgd', lr: TRL.lr, schedule: 'constant', clipNorm: 0, weightDecay: 0 };
  for (const [index, { steps, gradients, ...form }] of TRL.cases.entries()) {
    const [out, batches, name] = [join(folder, `${index}`), [], JSON.stringify(form)];
    const objective = withTrlSamples(form, ({ batch }) => void batches.push(batch));
    await train({ ...options, ...sgd, objective, out, steps: steps.length });
    for (const [at, expected] of steps.entries()) {
      const found = Object.keys(expected).map((figure) => metricsOf(out)[at][figure]);
      assertClose(t, found, Object.values(expected), name, 2e-5);
    }
    const [before, after] = [storedTensors(model), storedTensors(join(out, 'model'))];
    for (const [tensor, expected] of Object.entries(gradients)) {
      const now = floatsOf(after[tensor]);
      const found = floatsOf(before[tensor]).map((value, at) => (value - now[at]) / TRL.lr);
      assertClose(t, found, expected, `${name} ${tensor}`, 1e-4);
    }
    t.is(sum(batches.map(({ boundaries }) => boundaries.length - 1)), steps.length * (form.beta > 0 ? 9 : 5));
    t.true(batches.every(({ tokens }) => tokens.length <= 20));
    t.is(metricsOf(out)[0].logprobGap > 0.1, form.sampler === 'rough');
  }
});

test('a run has no gap, logs what it sampled, keeps its best reward, and resumes to the same bits on other ranks', async (t) => {
  const lora = { loraRank: 2, loraDropout: 0.5, precision: 'bf16' };
  const { at, options: own } = await grpoRun(t, { ...lora, beta: 0.1, temperature: 0.7, reproducible: true });
  const options = { ...own, evalData: own.data, evalEvery: 1, lr: 0.1 };
  const { bestEvaluation } = await train({ ...options, ...SAVE_ALWAYS });
  const [steps, lines] = [metricsOf(options.out), samplesOf(options.out)];
  t.deepEqual(figureOf(options.out, 'logprobGap'), [0, 0]);
  t.deepEqual([steps[0].kl, steps[1].kl > 0, steps[0].gradNorm > 0], [0, true, true]);
  for (const step of steps) {
    const ofStep = lines.filter((line) => line.step === step.step);
    const meanOf = (figure) => mean(ofStep.map(figure));
    const [letters, bonus] = [meanOf(REWARDS.letters), meanOf(({ id }) => id / 4)];
    t.is(ofStep.length, 12);
    assertClose(
      t,
      [step.reward, step['reward/letters'], step['reward/bonus'], step.cutShare, step.length, step.tokens / 12],
      [
        letters + bonus,
        letters,
        bonus,
        meanOf(({ isCut }) => +isCut),
        ...Array(2).fill(meanOf(({ length }) => length)),
      ],
    );
  }
  // Of generation_config.json only the end tokens count: with its top-k, a prompt's samples would all be the same.
  t.true(new Set(lines.map(({ completion }) => completion)).size > 12);
  t.true(lines.filter(({ isCut }) => !isCut).length > 8);
  t.like(lines.at(-1), { step: 2, id: 5, sample: 3, prompt: '5+5=', place: `${options.data}, line 6` });
  const evaluations = evaluationsOf(options.out);
  t.is(bestEvaluation.reward, Math.max(...evaluations.map(({ reward }) => reward)));
  t.like(evaluations[0], { examples: 6, logprobGap: 0 });

  for (const [checkpoint, layout] of sampled(
    [
      ['step-000001-microbatch-1', { ranks: 2 }],
      ['step-000000-microbatch-0', { ranks: 3 }],
      ['step-000001', { ranks: 2 }],
    ],
    0,
  )) {
    const resumed = stoppedAt(checkpoint, options.out, at(checkpoint));
    await train({ ...options, ...resumed, ...layout }, {});
    t.deepEqual([outcomeOf(resumed.out), evaluationsOf(resumed.out)], [outcomeOf(options.out), evaluations]);
    t.deepEqual(samplesOf(resumed.out), lines);
  }
});

test('a failing reward saves the run, a mended one goes on, and a step that has sampled does not call it again', async (t) => {
  const { at, options } = await grpoRun(t, { routerAuxLoss: 0 });
  await train({ ...options, ...SAVE_ALWAYS });
  const out = at('failing');
  const reward = writeRewards(at('failing.mjs'), {
    ...REWARDS,
    bonus: ({ row }) => (row.bonus < 1 ? row.bonus : null),
  });
  await t.throwsAsync(train({ ...options, reward, out }), { message: /"bonus".*line [56].*The run is saved/s });
  t.deepEqual(checkpointsOf(out), ['step-000001']);

  const kept = stoppedAt('step-000001-microbatch-0', options.out, at('kept'));
  await train({ ...options, ...kept, reward });
  writeRewards(reward, REWARDS);
  await train({ ...options, reward, out, resume: true });
  for (const one of [out, kept.out])
    t.deepEqual([outcomeOf(one), samplesOf(one)], [outcomeOf(options.out), samplesOf(options.out)]);
});

test("a tool's results are no targets, and leave no gap", async (t) => {
  const next = { '\n': ['<tool_call>', 'a', 'b'], ...CALLING };
  const { at, file, options } = await scripted(t, next, [asked('2+3?')]);
  const reward = writeRewards(at('reward.mjs'), { turns: ({ messages }) => messages.length });
  const sizes = { samples: 8, maxNewTokens: 200, steps: 1, checkpoints: false, out: at('run') };
  const { lastStep } = await train({ ...options, objective: 'grpo', reward, tools: file('add.mjs', ADDER), ...sizes });
  const lines = samplesOf(at('run'));
  // A turn with a call has four tokens, and a final one two.
  const calls = lines.map(({ messages = [] }) => messages.filter(({ role }) => role === 'tool').length);
  t.true(mean(calls) > 0 && lastStep.gradNorm > 0);
  t.like(lastStep, { logprobGap: 0, toolCalls: mean(calls), toolErrors: 0, tokens: 4 * sum(calls) + 2 * 8 });
});

test('equal rewards have advantages of exactly 0, and a run without any signal says why and fails', async (t) => {
  const { at, options: own } = await grpoRun(t, { samples: 8, steps: 4, batchSize: 1, routerAuxLoss: 0 });
  const options = { ...own, reward: writeRewards(at('flat.mjs'), { flat: () => 0.2 }) };
  const warnings = [];
  const failure = { message: /has learned nothing.*every sample has the reward 0.2; check the reward/ };
  await t.throwsAsync(train(options, IN_PROCESS, { onWarning: (message) => warnings.push(message) }), failure);
  t.true(samplesOf(options.out).every(({ advantage }) => advantage === 0));
  for (const metrics of metricsOf(options.out)) t.like(metrics, { gradNorm: 0, equalShare: 1, logprobGap: 0 });
  t.deepEqual([warnings.length, existsSync(at('run', 'model'))], [1, false]);
  t.regex(warnings[0], /nothing to learn from so far/);
  await t.throwsAsync(train({ ...options, resume: true }), failure);
});

inSweeps(test)(
  'a run without a signal names cut samples or equal ones, and one with a late signal ends well',
  async (t) => {
    const { at, options } = await grpoRun(t);
    await t.throwsAsync(train({ ...options, topK: 1, temperature: 0.5, maxNewTokens: 60 }), {
      message: /each prompt's are the same text; raise `temperature`/,
    });
    t.deepEqual(figureOf(options.out, 'logprobGap'), [0, 0]);
    for (const [name, holds] of Object.entries({ late: '>', early: '<' })) {
      const letters = `(input) => input.row.bonus ${holds} 0.6 ? (${REWARDS.letters})(input) : 0`;
      await train({ ...options, out: at(name), reward: writeRewards(at(`${name}.mjs`), { letters }) });
      t.is(figureOf(at(name), 'equalShare')[name === 'late' ? 0 : 1], 1);
    }
    writeFileSync(at('base', 'generation_config.json'), '{}');
    const reward = writeRewards(at('zero.mjs'), { zero: () => 0 });
    await t.throwsAsync(train({ ...options, reward, maxNewTokens: 2, out: at('cut') }), {
      message: /the reward 0, and all were cut at `maxNewTokens` 2/,
    });
    t.deepEqual(figureOf(at('cut'), 'cutShare'), [1, 1]);
  },
);

test('settings that leave nothing to learn are refused, and so is a file that the samples would replace', async (t) => {
  const { at, options } = await grpoRun(t);
  for (const [change, message] of [
    [{ samples: 1 }, /`samples` is 1, but GRPO learns from the differences/],
    [{ temperature: 0 }, /`temperature` 0 makes all answers the same/],
    [{ reward: undefined }, /GRPO needs `reward`/],
    [{ out: at(), data: writeRows(at('samples.jsonl'), [{ prompt: 'a' }]) }, /has samples.jsonl, which this run would/],
  ])
    await t.throwsAsync(train({ ...options, ...change }), { message });
});

inSweeps(test)(
  'the reference is the starting adapter, also after a resume, and evaluations have the same keys',
  async (t) => {
    const { at, options: own } = await grpoRun(t, { beta: 0.5, lr: 0.1 });
    const { folder: adapter } = await train({ ...own, loraRank: 2, out: at('tuned') });
    const options = { ...own, adapter, steps: 3 };
    await train({ ...options, ...SAVE_ALWAYS });
    t.deepEqual(figureOf(options.out, 'kl').map(Math.sign), [0, 1, 1]);
    const resumed = stoppedAt('step-000002', options.out, at('resumed'));
    await train({ ...options, ...resumed });
    t.deepEqual(outcomeOf(resumed.out), outcomeOf(options.out));

    await train({ ...options, lr: 1e-30, evalData: options.data, evalEvery: 1, out: at('still') });
    const scores = evaluationsOf(at('still')).map(({ reward, length }) => [reward, length]);
    t.deepEqual(scores, Array(4).fill(scores[0]));
  },
);

inSweeps(test)('each form gives the same result on other ranks and microbatches, and the reward rises', async (t) => {
  const { at, options: own } = await grpoRun(t, { optimizer: 'sgd', lr: 0.1 });
  for (const [grpoLoss, more] of [
    ['dapo', { routerAuxLoss: 0 }],
    ['dr-grpo', { beta: 0.2 }],
    ['gspo', {}],
  ]) {
    const options = { ...own, grpoLoss, ...more };
    await train({ ...options, out: at(grpoLoss), microBatchTokens: 1000 });
    await train({ ...options, out: at(`${grpoLoss}-3`), ranks: 3, expertParallel: 3, microBatchTokens: 8 }, {});
    t.true(distance(at(grpoLoss), at(`${grpoLoss}-3`)) < 1e-5);
    t.deepEqual(figureOf(at(`${grpoLoss}-3`), 'logprobGap'), [0, 0]);
  }
  await train({ ...own, optimizer: 'adamw', lr: 0.03, steps: 30, samples: 8, microBatchTokens: 1000 });
  const rewards = figureOf(own.out, 'reward/letters');
  t.true(mean(rewards.slice(-4)) > 2 * mean(rewards.slice(0, 4)), String(rewards));
});

inSweeps(test)('a reward that hangs on one of two ranks ends the run with a checkpoint', async (t) => {
  const { at, options } = await grpoRun(t, { ranks: 2, callTimeout: 1 });
  const hangs = '({ row, completion }) => { while (row.bonus === 1); return completion.length; }';
  const ended = await cli('train', { ...options, reward: writeRewards(at('hangs.mjs'), { hangs }) });
  assertFails(t, ended, 1, /"hangs".*line 5.*goes on with --resume/s);
  t.deepEqual(checkpointsOf(options.out), ['step-000001']);
});

inSweeps(test)('a stop or a kill while a step samples resumes exactly, with each sample logged once', async (t) => {
  const { at, options } = await grpoRun(t, { reproducible: true, steps: 3 });
  await train(options);
  const bonus = `async ({ row }) => {
    if (row.bonus < 1) return row.bonus;
    (await import('node:fs')).writeFileSync(${JSON.stringify(at('waiting'))} + process.env.HOW, '');
    await new Promise((resolve) => setTimeout(resolve, 1e6));
  }`;
  const reward = writeRewards(at('waits.mjs'), { ...REWARDS, bonus });
  for (const signal of ['SIGTERM', 'SIGKILL']) {
    const out = at(signal);
    const run = startCli(['train', ...flagsOf({ ...options, reward, out })], { env: { ...process.env, HOW: signal } });
    await until(() => existsSync(at(`waiting${signal}`)));
    process.kill(readJson(out, 'run.json').ranks[0].pid, signal);
    await run.ended;
    t.deepEqual(checkpointsOf(out), signal === 'SIGTERM' ? ['step-000001'] : []);
    await new Trainer({ ...options, out, resume: true, ranks: 2 }).run();
    t.deepEqual(outcomeOf(out), outcomeOf(options.out));
    t.is(...[out, options.out].map((one) => readFileSync(join(one, 'samples.jsonl'), 'utf8')));
  }
});
