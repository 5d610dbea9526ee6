import { cpSync, readFileSync, writeFileSync } from 'node:fs';
import ava from 'ava';
import * as sl from '../../dist/index.js';
import { plan } from '../../dist/jobs/plan/index.js';
import { scoreHere, scoreSequences } from '../../dist/models/sharded/score-sequences.js';
import { BYTE_TOKENIZER } from '../../dist/text/byte-tokenizer.js';
import {
  CASES,
  fixturePath,
  floatsOf,
  open,
  packed,
  readJson,
  saved,
  storedTensors,
  variantOf,
  withTensors,
} from '../models/support.js';
import { assertClose } from '../optim/support.js';
import { runRanks } from '../support/ranks.js';
import { scratchFolder } from '../support/scratch.js';
import { inSweeps, SWEEPS } from '../support/sweeps.js';
import { evaluationsOf, hashesOf, metricsOf, outcomeOf, writeRows } from '../trainer/support.js';
import { IN_PROCESS, mean, PAIRS, pairRun, SAVE_ALWAYS, stoppedAt } from './support.js';

const test = ava.serial;
const train = (options, how) => new sl.Trainer(options, { onWarning() {} }).run(how);
const TRL = readJson(fixturePath('..', 'heads.json'));
const ONE_LABEL = { id2label: { 0: 'LABEL_0' } };

function change(path, fields) {
  writeFileSync(path, JSON.stringify({ ...JSON.parse(readFileSync(path, 'utf8')), ...fields }));
}

/** The means of the chosen answers' scores and of the rejected ones'. */
const meanScores = (decoder, pairs = PAIRS) =>
  ['chosen', 'rejected'].map((side) =>
    mean(
      sl.scoreChats(
        decoder,
        pairs.map((pair) => pair.prompt + pair[side]),
      ),
    ),
  );
const rewardsOf = ({ chosenReward, rejectedReward }) => [chosenReward, rejectedReward];

async function withAdapter(t, model, adapter) {
  const decoder = await sl.loadDecoder(model);
  t.teardown(() => decoder.dispose());
  sl.loadAdapter(decoder, adapter);
  return decoder.initialize();
}

test("steps equal TRL's, with margins, a padding id that ends texts, and a family that caps its logits", async (t) => {
  const { model: name, score, padding, steps } = TRL.reward;
  const head = { dtype: 'F32', shape: [1, score.length], bytes: Buffer.from(Float32Array.from(score).buffer) };
  const fields = { architectures: ['Gemma2ForSequenceClassification'], ...ONE_LABEL, pad_token_id: padding };
  const model = withTensors(t, name, (tensors) => ({ ...tensors, 'score.weight': head }), fields);
  const [data, out] = [writeRows(`${model}/pairs.jsonl`, TRL.pairs), `${scratchFolder(t)}/run`];
  const sgd = { optimizer: 'sgd', lr: TRL.rate, schedule: 'constant', weightDecay: 0, clipNorm: 1e9, precision: 'f32' };
  await train({ model, data, out, objective: 'reward', batchSize: 3, steps: 3, ...sgd }, IN_PROCESS);
  const figures = (lines) =>
    lines.flatMap(({ loss, gradNorm, accuracy, margin }) => [loss, gradNorm, accuracy, margin]);
  assertClose(t, figures(metricsOf(out)), figures(steps), 'steps', 1e-4);
});

test('with LoRA the head is trained, and has one score in the trainer, reloaded, merged and after a resume', async (t) => {
  const { at, options: pairs } = await pairRun(t, { objective: 'reward', loraRank: 2, loraDropout: 0.5, steps: 3 });
  change(at('base', 'config.json'), { pad_token_id: BYTE_TOKENIZER.eosId });
  const options = { ...pairs, evalData: pairs.data, evalEvery: 1, reproducible: true };
  const { lastEvaluation, bestEvaluation, bestFolder } = await train({ ...options, ...SAVE_ALWAYS }, IN_PROCESS);
  const [adapter, evaluations] = [at('run', 'adapter'), evaluationsOf(options.out)];
  t.true(lastEvaluation.loss < evaluations[0].loss - 0.05);
  t.like(readJson(adapter, 'adapter_config.json'), { task_type: 'SEQ_CLS', modules_to_save: ['score'] });

  await sl.exportCheckpoint(at('run', 'checkpoints', 'step-000001'), { out: at('early') });
  const [early, late] = [at('early'), adapter].map(
    (one) => storedTensors(one, 'adapter')['base_model.model.score.weight'],
  );
  t.true(floatsOf(late).every((value, column) => value !== floatsOf(early)[column]));

  await sl.exportCheckpoint(adapter, { merge: true, out: at('merged') });
  const reloaded = await withAdapter(t, options.model, adapter);
  for (const decoder of [reloaded, await open(t, at('merged'))])
    assertClose(t, meanScores(decoder), rewardsOf(lastEvaluation), 'scores', 1e-5);
  const best = await sl.evaluate({ ...options, adapter: bestFolder }, IN_PROCESS);
  assertClose(t, rewardsOf(best), rewardsOf(bestEvaluation));

  const resumed = stoppedAt('step-000001-microbatch-1', options.out, at('resumed'));
  await train({ ...options, ...resumed, ranks: SWEEPS ? 3 : 1 }, { inProcess: !SWEEPS });
  t.deepEqual([outcomeOf(resumed.out), evaluationsOf(resumed.out)], [outcomeOf(options.out), evaluations]);
});

test('a whole reward model is exported, scores chats as in training, and is refused where tokens are needed', async (t) => {
  const { at, options: texts } = await pairRun(t, { objective: 'reward', steps: 1 });
  const chat = (prompt, answer) => [
    { role: 'user', content: prompt },
    { role: 'assistant', content: answer },
  ];
  const rows = PAIRS.map(({ prompt, chosen, rejected }) => ({
    chosen: chat(prompt, chosen),
    rejected: chat(prompt, rejected),
  }));
  const data = writeRows(at('chats.jsonl'), rows);
  const chatTemplate = at('template.jinja');
  writeFileSync(
    chatTemplate,
    '{% for m in messages %}{{ m.role }}:{{ m.content + eos_token }};{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}',
  );
  const options = { ...texts, data, evalData: data, chatTemplate, microBatchTokens: 128 };
  const { lastEvaluation } = await train(options, IN_PROCESS);
  const model = at('run', 'model');
  t.like(readJson(model, 'config.json'), { architectures: ['Qwen3MoeForSequenceClassification'], ...ONE_LABEL });
  const decoder = await open(t, model);
  const scores = ['chosen', 'rejected'].map((side) =>
    sl.scoreChats(
      decoder,
      rows.map((row) => row[side]),
    ),
  );
  assertClose(t, scores.map(mean), rewardsOf(lastEvaluation), 'scores', 1e-5);
  await sl.exportCheckpoint(options.out, { out: at('exported') });
  t.deepEqual(hashesOf(at('exported')), hashesOf(model));

  const plain = writeRows(at('plain.jsonl'), [{ text: 'abc' }]);
  for (const refused of [
    () => sl.generateText({ model, prompt: 'a' }).next(),
    () => train({ model, data: plain, out: at('sft') }, IN_PROCESS),
    () => train({ ...options, model, objective: 'dpo', out: at('dpo') }, IN_PROCESS),
    () => train({ model: options.model, data: plain, objective: 'distill', teacher: model, out: at('kd') }, IN_PROCESS),
  ])
    await t.throwsAsync(async () => await refused(), { message: /is a reward model/ });
  await t.throwsAsync(sl.evaluate(options, IN_PROCESS), { message: /no head that gives scores; train one/ });
  t.throws(() => sl.scoreChats(decoder, [chat('a', 'b').slice(0, 1)]), { message: /must end with the assistant/ });
  t.throws(() => sl.scoreChats(decoder, chat('a', 'b')), { message: /a list of chats/ });
  const classifier = variantOf(t, 'llama', { architectures: ['LlamaForSequenceClassification'] });
  await t.throwsAsync(sl.loadDecoder(classifier), { code: 'unsupported', message: /has one label/ });
});

inSweeps(test)(
  "QLoRA goes on from a causal model's adapter with added tokens, and plan has the score head",
  async (t) => {
    const { at, options: pairs } = await pairRun(t, { steps: 1 });
    const texts = writeRows(at('texts.jsonl'), [{ text: 'a<new>b' }]);
    const causal = { loraRank: 2, loraTargets: ['q_proj', 'lm_head'], addTokens: ['<new>'], quantize: 'nf4' };
    await train({ ...pairs, ...causal, data: texts, out: at('sft') }, IN_PROCESS);
    const options = { ...pairs, objective: 'reward', adapter: at('sft', 'adapter'), evalData: pairs.data };
    const { lastEvaluation } = await train(options, IN_PROCESS);
    await sl.exportCheckpoint(options.out, { merge: true, out: at('merged') });
    for (const decoder of [await withAdapter(t, options.model, at('run', 'adapter')), await open(t, at('merged'))])
      assertClose(t, meanScores(decoder), rewardsOf(lastEvaluation), 'scores', 1e-5);
    const [scoring, predicting] = [
      await plan({ ...pairs, objective: 'reward' }),
      await plan({ ...pairs, objective: 'dpo' }),
    ];
    t.is(predicting.parameters - scoring.parameters, (BYTE_TOKENIZER.vocabularySize - 1) * 10);
  },
);

test('an adapter that does not fit leaves a causal model its head', async (t) => {
  const scorer = await sl.loadDecoder(fixturePath('llama-head-size'), { head: 'score' });
  t.teardown(() => scorer.dispose());
  sl.addAdapter(scorer, { rank: 2 });
  const adapter = `${scratchFolder(t)}/adapter`;
  sl.saveAdapter(scorer.initialize(), adapter);
  const decoder = await sl.loadDecoder(fixturePath('llama'));
  t.throws(() => sl.loadAdapter(decoder, adapter), { message: /score\.weight/ });
  t.true(decoder.config.tied && decoder.head.weight === decoder.input.tokens.weight);
});

test("a bare base model's tensors get their prefix beside a score head", async (t) => {
  const bare = (tensors) =>
    Object.fromEntries(Object.entries(tensors).map(([name, one]) => [name.replace('transformer.', ''), one]));
  const [fromBare, fromWhole] = [withTensors(t, 'gpt2', bare), fixturePath('gpt2')];
  const tensorsOf = async (folder) => storedTensors(saved(t, await open(t, folder, { head: 'score' })));
  t.deepEqual(await tensorsOf(fromBare), await tensorsOf(fromWhole));
});

test("a config without a padding id gets the tokenizer's, unless that ends texts", async (t) => {
  const { at, options } = await pairRun(t);
  const { eos_token: end } = readJson(at('base', 'tokenizer_config.json'));
  for (const [pad_token, expected] of [
    [end, null],
    ['<pad>', BYTE_TOKENIZER.vocabularySize],
  ]) {
    change(at('base', 'tokenizer_config.json'), { pad_token });
    const decoder = await open(t, options.model, { head: 'score', addTokens: ['<pad>'] });
    t.is(readJson(saved(t, decoder), 'config.json').pad_token_id, expected);
  }
});

const SEQUENCES = [[3, 17, 1, 9, 22], [7, 20], [5]];

test('in every family, a saved reward model scores the normalized last token', async (t) => {
  for (const name of CASES.filter((one) => SWEEPS || ['gpt2', 'granite', 'gemma3'].includes(one))) {
    const [causal, fresh] = [await open(t, fixturePath(name)), await open(t, fixturePath(name), { head: 'score' })];
    const folder = saved(t, fresh);
    const { 'score.weight': score, ...others } = storedTensors(folder);
    t.false(Object.keys(others).some((tensor) => tensor.includes('lm_head')));
    const expected = SEQUENCES.map((ids) => {
      const rows = sl.scope(() => sl.noGrad(() => causal.head.norm.call(causal.call(packed([ids])).hidden).toArray()));
      return rows.slice(-score.shape[1]).reduce((total, value, at) => total + value * floatsOf(score)[at], 0);
    });
    const found = scoreHere(
      await open(t, folder),
      SEQUENCES.map((ids) => Int32Array.from(ids)),
    );
    assertClose(t, found, expected, name, 1e-5);
  }
});

/** The first rank's take three passes, and the second has none. */
const LONG = [1500, 900, 2100, 3].map((length) => Int32Array.from({ length }, (_, at) => (at * length) % 23));

export async function scoreOnRanks(world, folder) {
  const mesh = new sl.Mesh(world, { expertParallel: 2 });
  return scoreSequences(sl.shardDecoder(await sl.loadDecoder(folder), mesh), mesh, world.rank === 0 ? LONG : []);
}

inSweeps(test)('ranks score different numbers of sequences', async (t) => {
  const decoder = await open(t, fixturePath('qwen3_moe'), { head: 'score' });
  const [first, second] = await runRanks(2, import.meta.url, 'scoreOnRanks', saved(t, decoder));
  assertClose(
    t,
    first,
    LONG.flatMap((ids) => scoreHere(decoder, [ids])),
    'scores',
    1e-5,
  );
  t.deepEqual(second, []);
});

test('a resume of GRPO says when its reward model or module has changed, and not when one has moved', async (t) => {
  const { at, options } = await pairRun(t, { steps: 1 });
  for (const seed of [1, 2])
    await train({ ...options, objective: 'reward', seed, checkpoints: false, out: at(`seed-${seed}`) }, IN_PROCESS);
  cpSync(at('seed-1'), at('moved'), { recursive: true });
  const warns = async (steps, run, sign) => {
    writeFileSync(at('reward.mjs'), `export const size = ({ completion }) => ${sign} * completion.length;`);
    const sampling = { objective: 'grpo', reward: [at('reward.mjs'), at(run, 'model')], samples: 2, maxNewTokens: 2 };
    const warnings = [];
    const onWarning = (message) => void warnings.push(message);
    await new sl.Trainer({ ...options, ...sampling, steps, resume: true }, { onWarning }).run(IN_PROCESS);
    return /other content in `reward`/.test(warnings.join());
  };
  t.false(await warns(1, 'seed-1', 1));
  t.false(await warns(2, 'moved', 1));
  t.true(await warns(3, 'seed-2', 1));
  t.true(await warns(4, 'seed-2', -1));
});
