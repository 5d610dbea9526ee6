import { appendFileSync, cpSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import ava from 'ava';
import * as sl from '../../dist/index.js';
import { fixturePath } from '../models/support.js';
import { assertClose } from '../optim/support.js';
import { scratchFolder } from '../support/scratch.js';
import { inSweeps, sampled } from '../support/sweeps.js';
import { evaluationsOf, flagsOf, metricsOf, outcomeOf, startCli, until, writeRows } from '../trainer/support.js';
import { DPO, letterModel } from './letters.js';
import { IN_PROCESS, PAIRS, pairRun } from './support.js';

const test = ava.serial;
const figuresOf = ({ loss, margin, chosenReward, rejectedReward }) => [loss, margin, chosenReward, rejectedReward];

/** Gives the number of examples that were measured, and the warnings. `stopsAt` is told that number as it grows. */
async function train(options, stopsAt = () => false) {
  const [stop, seen] = [new AbortController(), { measured: 0, warnings: [] }];
  let isMeasuring = false;
  const onEvent = ({ type, message, done, examples }) => {
    if (type === 'warning') seen.warnings.push(message);
    isMeasuring ||= /^measuring the reference/.test(message);
    if (!isMeasuring || type !== 'evaluating') return;
    [seen.measured, isMeasuring] = [done, done < examples];
    if (stopsAt(done)) stop.abort();
  };
  await new sl.Trainer({ objective: 'dpo', ...options }, { onEvent, onWarning() {} })
    .run({ ...IN_PROCESS, signal: stop.signal })
    .catch((error) => {
      if (!(error instanceof sl.Interrupted)) throw error;
    });
  return seen;
}

test("each loss has TRL's steps and figures, from a tuned adapter too", async (t) => {
  const folder = scratchFolder(t);
  const [model, data] = [letterModel(join(folder, 'llama'), 'llama'), writeRows(join(folder, 'pairs.jsonl'), DPO.rows)];
  for (const [index, { options, expected }] of DPO.cases.entries()) {
    const adapter = options.adapter && fixturePath('..', 'adapters', options.adapter);
    const out = join(folder, `run-${index}`);
    const fixed = { precision: 'f32', shuffle: false, schedule: 'constant', checkpoints: false, microBatchTokens: 40 };
    await train({ model, data, out, ...fixed, ...DPO.shared, ...options, adapter });
    for (const [name, values] of Object.entries(expected)) {
      const found = metricsOf(out).map((line) => line[name]);
      assertClose(t, found, values, `${name} of ${JSON.stringify(options)}`, 2e-4);
    }
  }
});

test('the reference is measured once, for the pairs that the run meets, and stays the starting model', async (t) => {
  for (const adapted of sampled([{}, { loraRank: 2, loraDropout: 0.5 }], 0)) {
    const { at, options } = await pairRun(t, { batchSize: 2, schedule: 'constant', resume: true, ...adapted });
    const straight = { ...options, steps: 5, out: at('straight') };
    t.is((await train(straight)).measured, PAIRS.length);
    assertClose(t, figuresOf(metricsOf(straight.out)[0]), [Math.LN2, 0, 0, 0], 'with dropout', 1e-7);

    t.is((await train({ ...options, steps: 2 }, (done) => done === 1)).measured, 1);
    t.deepEqual(metricsOf(options.out), []);
    t.is((await train({ ...options, steps: 2 })).measured, 3);
    const [name, ...others] = readdirSync(at('run', 'measured'));
    t.deepEqual(others, []);
    // As a kill in the middle of a write leaves it.
    appendFileSync(at('run', 'measured', name), '\n[[4,[-1');
    t.is((await train({ ...options, steps: 3 })).measured, 2);
    cpSync(options.out, at('lost'), { recursive: true });
    t.is((await train({ ...options, steps: 5 })).measured, 1);
    t.deepEqual(outcomeOf(options.out), outcomeOf(straight.out));

    rmSync(at('lost', 'measured'), { recursive: true });
    writeFileSync(at('lost', 'measured'), '');
    const { measured, warnings } = await train({ ...options, steps: 5, out: at('lost') });
    t.deepEqual([measured, outcomeOf(at('lost'))], [PAIRS.length, outcomeOf(straight.out)]);
    t.regex(warnings.join(), /a resume will measure the reference again/);
  }
});

test('values that were measured on other data are not used, and a refused resume measures nothing', async (t) => {
  const { at, options } = await pairRun(t, { steps: 1, resume: true, lr: 0 });
  await train(options);
  const changed = { ...options, steps: 2, data: writeRows(at('other.jsonl'), PAIRS.toReversed()) };
  await t.throwsAsync(train(changed, t.fail), { message: /the data differs/ });
  await t.throwsAsync(train({ ...options, steps: 2, beta: 0.2 }, t.fail), { message: /beta.* was 0.1, and is 0.2/ });
  t.is((await train({ ...changed, beta: 0.1, allowChanges: true })).measured, PAIRS.length);
  assertClose(t, figuresOf(metricsOf(options.out)[1]), [Math.LN2, 0, 0, 0], 'the unchanged model', 1e-7);
});

test('a start that quantizes other layers does not take the values of one that left no checkpoint', async (t) => {
  const { options } = await pairRun(t, { steps: 1, resume: true, loraRank: 2, quantize: 'nf4' });
  await train(options, (done) => done === 3);
  t.is((await train({ ...options, trainModules: ['o_proj'] })).measured, options.batchSize);
  assertClose(t, figuresOf(metricsOf(options.out)[0]), [Math.LN2, 0, 0, 0], 'the first step', 1e-7);
});

test("an evaluation's reference is the one that is named, or else an adapter's base", async (t) => {
  const kinds = [{}, { loraRank: 2, quantize: 'nf4', trainModules: ['o_proj'] }, { loraRank: 2, addTokens: ['no'] }];
  for (const adapted of sampled(kinds, 0, 1)) {
    const { at, options: pairs } = await pairRun(t, { objective: 'dpo', steps: 2, ...adapted });
    const options = { ...pairs, evalData: pairs.data, freezeUntrainedRows: adapted.loraRank && true };
    await train(options);
    const last = evaluationsOf(options.out).at(-1);
    t.true(last.margin > 0.01);
    const { data, precision } = options;
    const evaluate = (more) => sl.evaluate({ objective: 'dpo', data, precision, ...more }, IN_PROCESS);
    const model = at('run', adapted.loraRank ? 'adapter' : 'model');
    const named = adapted.loraRank ? {} : { reference: options.model };
    assertClose(t, figuresOf(await evaluate({ model, ...named })), figuresOf(last), 'as in the run', 1e-5);
    assertClose(t, figuresOf(await evaluate({ model, reference: model })), [Math.LN2, 0, 0, 0], 'itself', 1e-6);
    if (!adapted.loraRank) await t.throwsAsync(evaluate({ model }), { code: 'input', message: /add `reference` M/ });
  }
});

test('a run can take another reference, which a resume must have too', async (t) => {
  const { at, options } = await pairRun(t, { steps: 1, batchSize: PAIRS.length, schedule: 'constant' });
  await train({ ...options, steps: 2, out: at('both') });
  await train(options);
  const second = { ...options, model: at('run', 'model'), reference: options.model, out: at('second'), resume: true };
  await train(second);
  assertClose(t, figuresOf(metricsOf(second.out)[0]), figuresOf(metricsOf(at('both'))[1]), 'the second step', 1e-5);
  await t.throwsAsync(train({ ...second, steps: 2, reference: undefined }), { message: /`reference` is not the one/ });
  cpSync(options.model, at('moved'), { recursive: true });
  t.is((await train({ ...second, steps: 2, reference: at('moved') })).measured, 0);

  const reference = letterModel(at('letters'), 'llama');
  await t.throwsAsync(train({ ...second, reference, out: at('third') }), { code: 'input', message: /token/ });
});

test('what `reference` keeps is the starting model, while the model is trained beside it', async (t) => {
  const objective = sl.defineObjective({
    name: 'beside',
    unit: 'target',
    prepare: async ({ reference, measure }) => [reference(), await measure((one) => one.logProbabilities())],
    rowForms: sl.PAIR_FORMS,
    loss(microbatch, [reference, measured]) {
      const apart = (values) => ({ max: sl.ops.max(sl.ops.abs(sl.ops.sub(values, measured(microbatch)))) });
      const loss = microbatch.crossEntropy();
      const moved = apart(sl.noGrad(() => microbatch.logProbabilities()));
      return { ...loss, figures: { moved, gap: apart(microbatch.with(reference).logProbabilities()) } };
    },
  });
  const { at, options } = await pairRun(t, { steps: 2 });
  await train({ ...options, objective });
  t.like(metricsOf(options.out)[1], { gap: 0 });
  t.true(metricsOf(options.out)[1].moved > 0.1);
  const alone = { ...objective, prepare: undefined, loss: (microbatch) => microbatch.crossEntropy() };
  await train({ ...options, objective: alone, out: at('alone') });
  t.deepEqual(outcomeOf(options.out).files, outcomeOf(at('alone')).files);
});

test('an option that the objective would ignore is refused by name', async (t) => {
  const { options } = await pairRun(t);
  for (const [given, message] of [
    [{ beta: 0 }, /`beta` 0, dpo has no gradient/],
    [{ labelSmoothing: 0.1 }, /`labelSmoothing` has no effect with `objective` dpo/],
    [{ teacher: 'm' }, /`teacher` has no effect with `objective` dpo; it is for distill/],
    [{ temperature: 0.5 }, /`temperature` has no effect with `objective` dpo/],
    [{ objective: undefined, beta: 0.1 }, /`beta` has no effect with `objective` sft; it is for dpo, grpo/],
    [{ objective: 'grpo', preferenceLoss: 'ipo' }, /`preferenceLoss` has no effect with `objective` grpo/],
    [{ objective: 'distill', teacher: 'm', topK: 5 }, /`topK` has no effect without `onPolicy`/],
  ])
    await t.throwsAsync(train({ ...options, ...given }), { code: 'input', message });
});

inSweeps(test)('a signal stops the ranks while they measure, and other ranks go on from there', async (t) => {
  const { at, options: pairs } = await pairRun(t, { objective: 'dpo', batchSize: 500, steps: 2, resume: true });
  const many = Array.from({ length: 1000 }, (_, index) => ({ ...PAIRS[index % PAIRS.length], prompt: `${index}?` }));
  const options = { ...pairs, data: writeRows(at('many.jsonl'), many) };
  const { child, ended } = startCli(['train', ...flagsOf({ ...options, ranks: 2 })]);
  await until(() => readdirSync(at(), { recursive: true }).some((path) => path.includes('reference-')));
  child.kill('SIGTERM');
  const { status, stderr } = await ended;
  t.is(status, 143, stderr);
  t.regex(stderr, /^measuring the reference on 1,000 examples$/m);
  const [name] = readdirSync(at('run', 'measured'));
  const kept = readFileSync(at('run', 'measured', name), 'utf8')
    .trim()
    .split('\n')
    .flatMap((line) => JSON.parse(line));
  t.true(kept.length < many.length);
  t.is((await train({ ...options, microBatchTokens: 2048 })).measured, many.length - kept.length);
});
