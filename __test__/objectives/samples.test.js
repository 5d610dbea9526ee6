// What the trainer does with the samples of any objective.
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import ava from 'ava';
import * as calculator from '../../build/examples/reinforcement/calculator.js';
import * as json from '../../build/examples/reinforcement/json.js';
import { manifestText } from '../../dist/records/format/manifest.js';
import { inSweeps } from '../support/sweeps.js';
import { metricsOf, outcomeOf, randomRows, tinyRun } from '../trainer/support.js';
import { samplesOf, train } from './grpo-support.js';
import { SAVE_ALWAYS, stoppedAt } from './support.js';

const test = ava.serial;
const sampling = (sample) => ({ name: 'own', unit: 'target', sample, loss: (microbatch) => microbatch.crossEntropy() });

inSweeps(test)('a step or an evaluation may run none of its samples', async (t) => {
  const objective = sampling(({ examples, step }) => ({
    ...{ examples: examples.map(() => []), leftOut: 5 },
    ...{ figures: { longest: { max: step } }, lines: [{ note: 'é' }] },
  }));
  const { options } = await tinyRun(t, { objective, steps: 2 });
  const { lastStep, lastEvaluation } = await train({ ...options, evalData: options.data });
  t.like(lastStep, { step: 2, loss: 0, tokens: 5, longest: 2, gradNorm: 0 });
  t.like(lastEvaluation, { loss: 0, tokens: 5, examples: 10, longest: 0 });
  t.deepEqual(
    samplesOf(options.out),
    [1, 2].map((step) => ({ step, id: null, note: 'é' })),
  );
});

inSweeps(test)(
  "a step's samples hold under another batch size, and from a checkpoint that has them as JSON",
  async (t) => {
    const asked = [];
    const objective = sampling(({ examples, ids }) => asked.push(ids) && examples);
    const { at, options } = await tinyRun(t, { objective, steps: 2, shuffle: false });
    await train({ ...options, ...SAVE_ALWAYS });
    const checkpoint = 'step-000000-microbatch-2';

    asked.length = 0;
    const smaller = stoppedAt(checkpoint, options.out, at('smaller'));
    await train({ ...options, ...smaller, batchSize: 3, allowChanges: true });
    t.deepEqual([asked, metricsOf(smaller.out)[0].loss], [[[4, 5]], metricsOf(options.out)[0].loss]);

    asked.length = 0;
    const earlier = stoppedAt(checkpoint, options.out, at('earlier'));
    const path = join(earlier.out, 'checkpoints', checkpoint, 'manifest.json');
    const { checksum: _, format: __, version: ___, state, ...manifest } = JSON.parse(readFileSync(path, 'utf8'));
    const samples = randomRows(4).map(({ input_ids: tokens }) => ({ tokens, labels: [-100, ...tokens.slice(1)] }));
    const stepSoFar = { ...state.stepSoFar, sampled: undefined, samples };
    writeFileSync(path, manifestText({ ...manifest, state: { ...state, position: 2, stepSoFar } }));
    await train({ ...options, ...earlier });
    t.deepEqual([asked, outcomeOf(earlier.out)], [[[4, 5, 6, 7]], outcomeOf(options.out)]);
  },
);

test("the examples' strict rewards take only what is asked for", (t) => {
  const scores = ['{"name": "Ida", "age": 7}', '{"name": "Ida", "age": "7"}', 'Ida is 7'].map((completion) =>
    [json.valid, json.parts].map((reward) => reward({ completion, row: { name: 'Ida', age: 7 } })),
  );
  t.deepEqual(scores.flat(), [1, 1, 0, 0.75, 0, 0]);
  const result = { role: 'tool', content: `${calculator.calculator.execute({ sum: '12*13' })}` };
  const endings = [['It is 156.'], ['156</tool_response>'], []].map((contents) => {
    const messages = [result, ...contents.map((content) => ({ role: 'assistant', content }))];
    return [calculator.correct, calculator.steps].map((reward) => reward({ messages, row: { answer: 156 } }));
  });
  t.deepEqual(endings.flat(), [1, 1, 0, 1, 0, 2 / 3]);
});
