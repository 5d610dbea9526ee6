import { appendFileSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import ava from 'ava';
import simpo from '../../build/examples/objective.js';
import * as sl from '../../dist/index.js';
import { plan } from '../../dist/jobs/plan/index.js';
import { open } from '../models/support.js';
import { assertClose } from '../optim/support.js';
import { cli, distance, evaluationsOf, metricsOf, outcomeOf, tinyRun } from '../trainer/support.js';
import { answerLogProbabilities, IN_PROCESS, mean, PAIRS, pairRun, SAVE_ALWAYS, stoppedAt, sum } from './support.js';

const test = ava.serial;
const { defineObjective, ops } = sl;
const DRIFT = fileURLToPath(new URL('drift.js', import.meta.url));

const train = (options, how) => new sl.Trainer(options, { onWarning() {} }).run(how);
const plain = { name: 'plain', unit: 'target', loss: (microbatch) => microbatch.crossEntropy() };

function expectedSimpo(decoder, pairs) {
  const reward = (prompt, answer) => 2 * mean(answerLogProbabilities(decoder, prompt, answer));
  const leads = pairs.map(({ prompt, chosen, rejected }) => reward(prompt, chosen) - reward(prompt, rejected));
  const losses = pairs.map(({ margin = 0.5 }, at) => Math.log1p(Math.exp(margin - leads[at])));
  const targets = sum(pairs.map(({ chosen, rejected }) => chosen.length + rejected.length + 2));
  return [mean(losses), mean(leads), mean(leads.map((lead) => Number(lead > 0))), targets];
}

test('the example gets adapters, evaluation, the best model, the report, and a resume inside a step on other ranks', async (t) => {
  const { at, options: pairs } = await pairRun(t, { objective: simpo, loraRank: 2, loraDropout: 0.5, steps: 3 });
  const options = { ...pairs, evalData: pairs.data, evalEvery: 1, reproducible: true };
  const { bestEvaluation, bestFolder, lastStep } = await train({ ...options, ...SAVE_ALWAYS }, IN_PROCESS);
  const figuresOf = ({ loss, lead, accuracy, tokens }) => [loss, lead, accuracy, tokens];
  const base = await open(t, options.model);
  const evaluations = evaluationsOf(options.out);
  assertClose(t, figuresOf(metricsOf(options.out)[0]), expectedSimpo(base, PAIRS.slice(0, 4)), 'step 1', 1e-5);
  assertClose(t, figuresOf(evaluations[0]), expectedSimpo(base, PAIRS), 'held out', 1e-5);

  t.is(bestEvaluation.lead, Math.max(...evaluations.map(({ lead }) => lead)));
  t.true(bestEvaluation.lead > evaluations[0].lead + 0.05);
  const best = await sl.evaluate({ ...options, adapter: bestFolder }, IN_PROCESS);
  assertClose(t, figuresOf(best), figuresOf(bestEvaluation));

  const page = readFileSync(at('run', 'report.html'), 'utf8');
  t.regex(page, /<h2>Loss<\/h2><span>per example<.*<h2>Accuracy<\/h2><span>%<.*<h2>Lead</s);
  t.regex(page, new RegExp(`lead at step ${bestEvaluation.step}<`));
  const events = readFileSync(at('run', 'tensorboard', readdirSync(at('run', 'tensorboard'))[0]), 'latin1');
  t.deepEqual([events.split('train/lead').length - 1, events.split('eval/lead').length - 1], [3, 4]);

  // Step 2 has three pairs, so a rank has no data for the two that are left.
  const resumed = stoppedAt('step-000001-microbatch-1', options.out, at('three'));
  t.is((await train({ ...options, ...resumed, ranks: 3 })).lastStep.lead, lastStep.lead);
  t.deepEqual([outcomeOf(resumed.out), evaluationsOf(resumed.out)], [outcomeOf(options.out), evaluations]);
});

test('a reference is the starting model on any ranks and after a resume, and the terminal shows the figures', async (t) => {
  const { at, options: pairs } = await pairRun(t, { objective: DRIFT, steps: 2, optimizer: 'sgd' });
  const options = { ...pairs, evalData: pairs.data };
  await train({ ...options, ...SAVE_ALWAYS }, IN_PROCESS);
  const base = await open(t, options.model);
  const starts = PAIRS.flatMap(({ prompt, chosen, rejected }) =>
    [chosen, rejected].map((answer) => sum(answerLogProbabilities(base, prompt, answer))),
  );
  const [first, second] = metricsOf(options.out);
  assertClose(t, [first.loss, first.longest, second.start], [2 * Math.LN2, 5, mean(starts.slice(8))], 'steps', 1e-5);

  const resumed = stoppedAt('step-000001-microbatch-2', options.out, at('two'));
  const { status, stderr } = await cli('train', { ...options, ...resumed, ranks: 2, expertParallel: 2 });
  t.is(status, 0, stderr);
  t.true(distance(resumed.out, options.out) < 1e-5);
  assertClose(t, [metricsOf(resumed.out)[1].start, evaluationsOf(resumed.out)[1].start], [second.start, mean(starts)]);
  t.regex(stderr, /^step 2\/2 {2}loss [\d.]+ {2}longest 5 {2}start -\d/m);
  t.regex(stderr, /^after step 2: held-out loss [\d.]+ {2}longest 5 {2}start -\d/m);
});

test('a resume inside a step goes on with the samples that the step had', async (t) => {
  let draws = 0;
  const objective = defineObjective({
    ...plain,
    sample: async ({ examples, isTraining }) =>
      examples.map(({ tokens }) => {
        const draw = isTraining ? ++draws : 0;
        const both = Int32Array.from([...tokens, draw, 1, 2]);
        return { tokens: both, labels: both, boundaries: [0, tokens.length, both.length], numbers: { draw } };
      }),
    loss: (microbatch) => ({
      ...microbatch.crossEntropy(),
      figures: {
        draw: { sum: sum(microbatch.examples.map(({ numbers }) => numbers.draw)), count: microbatch.examples.length },
      },
    }),
  });
  const { at, options: tiny } = await tinyRun(t, { objective, steps: 1 });
  const options = { ...tiny, evalData: tiny.data };
  const { lastStep, lastEvaluation } = await train({ ...options, ...SAVE_ALWAYS }, IN_PROCESS);
  const supervised = await sl.evaluate({ ...options, objective: 'sft' }, IN_PROCESS);
  t.deepEqual([lastStep.draw, lastEvaluation.draw, lastEvaluation.tokens], [2.5, 0, supervised.tokens + 2 * 10]);
  const resumed = stoppedAt('step-000000-microbatch-2', options.out, at('resumed'));
  await train({ ...options, ...resumed }, IN_PROCESS);
  t.deepEqual([draws, outcomeOf(resumed.out)], [4, outcomeOf(options.out)]);
});

/** The norm of the gradient of the mean of the first four pairs' balancing losses, by the library's own loop. */
async function balancingNorm(t, { model: folder, data }) {
  const decoder = await sl.loadDecoder(folder);
  const mesh = new sl.Mesh(sl.world());
  const model = sl.shardDecoder(decoder.train(false), mesh);
  t.teardown(() => model.dispose());
  const { examples } = await sl.loadExamples(data, { model: decoder, rowForms: simpo.rowForms });
  const batch = sl.pack(new sl.Batches(examples, { batchSize: 4, shuffle: false }).batch(0), examples);
  const weights = PAIRS.slice(0, 4).flatMap(({ chosen, rejected }) =>
    [chosen, rejected].map(({ length }) => (length + 1) / (chosen.length + rejected.length + 2)),
  );
  return sl.scope(() => {
    const objective = ({ balancingLoss }) => ({ sum: balancingLoss(weights), count: 4 });
    const optimizer = new sl.Optimizer([{ parameters: model.parameters(), algorithm: sl.sgd(), lr: 0 }]);
    return optimizer.step(sl.backward(model.loss(mesh.lossContext(), batch, { objective }).mean())).gradNorm;
  });
}

test('the trainer adds the balancing loss to any objective, in its unit, and does not report it', async (t) => {
  const loss = (microbatch) => ({
    sum: ops.mul(ops.sum(sl.scope(() => microbatch.logProbabilities())), 0),
    count: microbatch.examples.length,
  });
  const { options } = await pairRun(t, { objective: { ...simpo, loss, best: undefined, module: undefined }, steps: 1 });
  const { lastStep } = await train({ ...options, routerAuxLoss: 3 }, IN_PROCESS);
  t.true(lastStep.gradNorm > 0.01);
  assertClose(t, [lastStep.loss, lastStep.gradNorm], [0, 3 * (await balancingNorm(t, options))], 'norm', 1e-5);
});

test("a plan runs an objective's own loss, or says that supervised tuning stands in", async (t) => {
  const { options } = await pairRun(t);
  const [notes, sizes] = [[], []];
  const onEvent = ({ message }) => notes.push(...(message?.match(/planning for supervised.*/) ?? []));
  const loss = (microbatch) => sizes.push(microbatch.batch.exampleIds.length) && simpo.loss(microbatch);
  await plan({ ...options, objective: { ...simpo, module: undefined, loss } }, { onEvent });
  await plan({ ...options, objective: DRIFT }, { onEvent });
  t.deepEqual([sizes, notes], [[2, 2], ['planning for supervised tuning on as many tokens; "drift" may need more']]);
});

test('a resume refuses another objective, and asks before it takes other code', async (t) => {
  const { at, options } = await tinyRun(t, { steps: 1, resume: true });
  const objective = at('own.mjs');
  writeFileSync(objective, `export default { name: 'plain', unit: 'target', loss: ${plain.loss} };\n`);
  await train({ ...options, objective }, IN_PROCESS);
  const longer = { ...options, steps: 2 };
  await t.throwsAsync(train({ ...longer, allowChanges: true }, IN_PROCESS), {
    message: /the objective was "plain", and is "sft"\. It cannot change/,
  });
  appendFileSync(objective, '// Mended.\n');
  await t.throwsAsync(train({ ...longer, objective }, IN_PROCESS), {
    message: /the code of the objective "plain" differs/,
  });
  t.is((await train({ ...longer, objective, allowChanges: true }, IN_PROCESS)).steps, 2);
});

test('an objective that cannot run is refused with the cause', async (t) => {
  const { at, options } = await tinyRun(t, { steps: 1 });
  const withFigures = (figures) => ({ ...plain, loss: (microbatch) => ({ ...microbatch.crossEntropy(), figures }) });
  writeFileSync(at('empty.mjs'), 'export const x = 1;\n');
  writeFileSync(at('broken.mjs'), 'export default {\n');
  const cases = [
    [simpo, /the objective needs "prompt" and "chosen" and "rejected"/],
    ['kto', /is "kto", but must be sft, dpo, .*or the path of a module/],
    [at('empty.mjs'), /default export of .* is not an objective/],
    [at('broken.mjs'), /broken\.mjs cannot be loaded/],
    [{ ...plain, unit: 'pair' }, /needs a `unit`/],
    [{ ...plain, lose: 1 }, /lose/],
    [{ ...plain, best: 'loss' }, /needs a `best` such as/],
    [{ ...plain, rowForms: [{ sequences: [{ answer: 'a' }] }] }, /needs `rowForms` such as/],
    [{ ...simpo, dropout: true }, /is not the default export of its module/, {}, {}],
    [plain, /is a value that the ranks' own processes cannot import/, {}, {}],
    [plain, /labelSmoothing.* belongs to supervised tuning/, { labelSmoothing: 0.1 }],
    [{ ...plain, loss: (microbatch) => microbatch.crossEntropy().sum }, /must return \{ sum, count \}/],
    [{ ...plain, loss: () => [].at(0).sum }, /the objective failed: Cannot read/],
    [{ ...plain, prepare: () => Promise.reject(new Error('no teacher')) }, /the objective failed: no teacher/],
    [
      { ...plain, prepare: ({ measure }) => measure(() => sl.tensor([1, 2, 3])) },
      /must measure a value for each of 1 seq/,
    ],
    [{ ...plain, sample: () => [] }, /must return an example for each of the 4/],
    [withFigures({ tokens: 1 }), /"tokens" is a field of the logs already/],
    [withFigures({ gap: { mean: 1 } }), /the figure "gap" must be a number or a tensor/],
    [{ ...plain, best: { highest: 'reward' } }, /has no held-out figure "reward"/, { evalSplit: 0.2 }],
  ];
  for (const [index, [objective, message, extra, how = IN_PROCESS]] of cases.entries())
    await t.throwsAsync(train({ ...options, ...extra, objective, out: at(`run-${index}`) }, how), { message });
});
