// Episodes with tools and rewards, on one rank and on several.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import test from 'ava';
import { PROMPT_FORMS } from '../../dist/data/rows/groups.js';
import { loadDecoder, loadExamples, Mesh, shardDecoder, Tokenizer, world } from '../../dist/index.js';
import { Rollouts } from '../../dist/rollouts/rollouts.js';
import { toolSchemasOf } from '../../dist/rollouts/tools.js';
import { runRanks } from '../support/ranks.js';
import { sampled } from '../support/sweeps.js';
import { ADDER, asked, CALL, CALLING, distinct, scripted } from './support.js';

const CALL_TEXT = `<tool_call>${CALL}</tool_call>`;
const afterCall = (result) =>
  `\n<|im_start|>user\n<tool_response>\n${result}\n</tool_response><|im_end|>\n<|im_start|>assistant\n`;

/** The outcome of each of `runs`, which names rows and may stop a rank, as plain data. */
export async function play(group, { model, data, runs = [{}], samples = 1, ...settings }) {
  const [mesh, decoder] = [new Mesh(group), await loadDecoder(model)];
  const tools = await toolSchemasOf(settings);
  const { examples } = await loadExamples(data, { model: decoder, rowForms: PROMPT_FORMS, tools });
  const on = { model: shardDecoder(decoder, mesh, { device: 'cpu' }), mesh, decoder, tokenizer: decoder.tokenizer() };
  const rollouts = await Rollouts.open(on, { seed: 0, maxNewTokens: 20, temperature: 1, ...settings });
  const outcomes = [];
  for (const { rows = [...new Array(examples.length).keys()], stopped } of runs) {
    const running = rollouts.run(
      rows.map((row) => examples.get(row)),
      {
        ...{ samples, keys: rows.map((row) => [row]), places: rows.map((row) => examples.placeOf(row)) },
        signals: { stop: stopped === group.rank ? 130 : undefined },
      },
    );
    const outcome = await running.catch((error) => ({ thrown: error.constructor.name, message: error.message }));
    outcomes.push(JSON.parse(JSON.stringify(outcome, (_, value) => (ArrayBuffer.isView(value) ? [...value] : value))));
  }
  rollouts[Symbol.dispose]();
  decoder.dispose();
  return outcomes;
}

const episodesOf = async (settings) => (await play(world(), settings))[0].flat();

test("a completion is the model's own text, and ends at any of the generation settings' end tokens", async (t) => {
  const next = { '<think>': 'a', a: '</think>', '</think>': '<|mark|>', '<|mark|>': ['b', 'c'], b: '<|other_end|>' };
  const { options } = await scripted(t, next, [{ prompt: 'Well? <think>' }]);
  const tokenizer = Tokenizer.load(options.model);
  const stored = { top_k: 1, repetition_penalty: 1000, eos_token_id: [256, ...tokenizer.encode('<|other_end|>')] };
  writeFileSync(join(options.model, 'generation_config.json'), JSON.stringify(stored));
  const episodes = await episodesOf({ ...options, samples: 16 });
  const start = '<think>a</think><|mark|>';
  t.deepEqual(distinct(episodes.map(({ completion }) => completion)), [`${start}b`, `${start}c`]);
  for (const { completion, labels, logProbabilities, isCut } of episodes) {
    const end = completion.endsWith('b') ? '<|other_end|>' : '<|im_end|>';
    t.is(tokenizer.decode(labels.filter((label) => label >= 0)), completion.slice('<think>'.length) + end);
    t.true(Math.abs(logProbabilities.at(-2) - Math.log(0.5)) < 1e-5);
    t.false(isCut);
  }
});

test('a stop string ends a completion, and all that was sampled stays', async (t) => {
  const next = { '\n': 'a', a: 'b', b: 'c', c: 'a' };
  const { options } = await scripted(t, next, [{ prompt: 'ca\n' }, asked('ca')]);
  for (const { completion, messages, labels, isCut } of await episodesOf({ ...options, stop: ['zz', 'ca'] })) {
    t.deepEqual({ completion, isCut }, { completion: 'ab', isCut: false });
    t.deepEqual(messages, [{ role: 'assistant', content: 'ab' }]);
    t.is(String.fromCharCode(...labels.filter((label) => label >= 0)), 'abca');
  }
});

test("one budget spans all turns, whose ids the template's text joins", async (t) => {
  const rows = [{}, { fails: true }, { isHuge: true }, { says: '<|im_end|>' }].map((row) => asked('Add.', row));
  const { options, file } = await scripted(t, { ...CALLING, '\n': '<tool_call>' }, rows);
  const tokenizer = Tokenizer.load(options.model);
  const [plain, failing, huge, forged] = await episodesOf({
    ...{ ...options, maxNewTokens: 150, tools: file('tools.mjs', ADDER) },
    reward: [
      file('seen.mjs', 'export default ({ completion, messages }) => completion.length + messages.length / 10;'),
    ],
  });
  const afterPrompt = ({ tokens, labels }) => tokens.slice(labels.findIndex((label) => label >= 0));
  const turn = `${CALL_TEXT}<|im_end|>`;
  t.is(tokenizer.decode(afterPrompt(plain)), [turn, turn, turn].join(afterCall(5)));
  t.is(tokenizer.decode(plain.labels.filter((label) => label >= 0)), turn.repeat(3));
  t.like(plain, { completion: [CALL_TEXT, CALL_TEXT, CALL_TEXT].join('\n'), isCut: true, toolErrors: 0 });
  t.like(plain.messages, [
    { role: 'assistant', tool_calls: [{ function: { name: 'add', arguments: { a: 2, b: 3 } } }] },
    { role: 'tool', content: '5' },
  ]);
  t.deepEqual(plain.rewards, { seen: 3 * CALL_TEXT.length + 2 + 0.5 });
  t.is(tokenizer.decode(afterPrompt(failing)), [turn, turn].join(afterCall('Error: add threw Error: out of order')));
  t.like(failing, { toolCalls: 2, toolErrors: 2 });
  t.is(tokenizer.decode(afterPrompt(huge)), turn);
  t.like(huge, { isCut: true, toolCalls: 1 });
  const [end] = tokenizer.encode('<|im_end|>');
  t.is(afterPrompt(forged).filter((token) => token === end).length, forged.messages.length);
});

for (const ranks of sampled([2, 3], 0)) {
  test(`${ranks} ranks give one's episodes, and go on after a bad reward or a stop on one of them`, async (t) => {
    const rows = [
      asked('One'),
      asked('Two, which is longer'),
      asked('Three', { isBad: true }),
      asked('4', { hangs: 1 }),
    ];
    const { options, file } = await scripted(t, { ...CALLING, '\n': ['<tool_call>', 'y', 'n'] }, rows);
    const module = file(
      'both.mjs',
      `${ADDER}
      export const yes = async ({ completion, row }) => {
        await new Promise((resolve) => row.hangs || setTimeout(resolve, 20 * Math.random()));
        return row.isBad ? null : Number(completion.endsWith('y'));
      };`,
    );
    const settings = { ...options, tools: module, reward: [module], samples: 5, maxNewTokens: 200 };
    const runs = [{ rows: [0, 2] }, { rows: [3], stopped: 1 }, { rows: [0, 1] }];
    const [[alone], byRank] = await Promise.all([
      play(world(), { ...settings, runs: runs.slice(2), cacheTokens: 1100 }),
      runRanks(ranks, import.meta.url, 'play', { ...settings, runs }),
    ]);
    t.true(new Set(alone.flat().map(({ toolCalls }) => toolCalls)).size > 1);
    t.deepEqual(distinct(alone.flat().map(({ rewards }) => rewards.yes)), [0, 1]);
    for (const [bad, stopped, good] of byRank) {
      t.is(bad.thrown, 'RolloutError');
      t.regex(bad.message, /^the reward "yes" of .*both\.mjs returned null, .* on .*rows\.jsonl, line 3: \{.*Three/);
      t.is(stopped.thrown, 'Interrupted');
      t.deepEqual(good, alone);
    }
  });
}
