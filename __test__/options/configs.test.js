import { writeFileSync } from 'node:fs';
import test from 'ava';
import { adviceFor } from '../../dist/cli/advice.js';
import { exportCommand } from '../../dist/cli/commands/export.js';
import { trainCommand } from '../../dist/cli/commands/train.js';
import { readConfig } from '../../dist/cli/config-file.js';
import { givenOptions } from '../../dist/cli/flags.js';
import { evaluate, exportCheckpoint, generateText, Trainer } from '../../dist/index.js';
import { TRAIN_SCHEMA } from '../../dist/options/commands.js';
import { parseOptions } from '../../dist/options/parse-options.js';
import { writeByteTokenizer } from '../../dist/text/byte-tokenizer.js';
import { templateValue } from '../../dist/text/jinja/json.js';
import { renderTemplate } from '../../dist/text/jinja/render.js';
import { parseTemplate } from '../../dist/text/jinja/syntax.js';
import { scratchFolder } from '../support/scratch.js';
import { assertFails, cli, tinyRun, writeModel } from '../trainer/support.js';

/** What `train` makes of a config. Each call replaces the last one's path. */
function trainOptions(t, text) {
  const path = `${scratchFolder(t)}/run.yaml`;
  writeFileSync(path, text);
  return givenOptions(trainCommand.setOptionValue('config', path));
}

const AXOLOTL = [
  ['base_model: org/model', /'base_model' .*; use --model$/],
  [
    'datasets: [{path: org/rows, type: chat_template}]',
    /'datasets' .*; use --data, as \[{"path":"hf:\/\/datasets\/org\/rows"}\]$/,
  ],
  ['sequence_len: 512', /'sequence_len' .*; use --max-length$/],
  ['push_to_hub: true', /'push_to_hub' .*; not supported.*shardline push/],
  ['hub_model_id: me/tuned', /'hub_model_id' .*; not supported$/],
  ['wandb_project:', /'wandb_project' .*; leave it out, since it is empty$/],
  ['load_in_8bit: true', /'load_in_8bit' .*; not supported/],
  ['lora_model_dir:', /'lora_model_dir' .*; leave it out/],
  ['val_set_size: 0', /'val_set_size' .*; leave it out/],
  ['fp16: false', /'fp16' .*; leave it out/],
  ['adapter: qlora', /^--adapter is "qlora", .* --lora-rank and --quantize nf4$/],
  ['chat_template: llama3', /^--chat-template is "llama3", .* leave it out/],
  ['optimizer: adamw_torch_fused', /^--optimizer is .* counterpart is adamw$/],
  ['warmup_steps: 0.1', /^--warmup-steps is 0.1, .* --warmup-ratio$/],
];
const LLAMA_FACTORY = [
  ['stage: dpo', /'stage' .*; use --objective dpo$/],
  ['rl: ipo', /use --objective dpo and --preference-loss ipo$/],
  ['loss_type: dr_grpo', /use --grpo-loss, which takes dapo and dr-grpo$/],
  ['cutoff_len: 512', /'cutoff_len' .*; use --max-length$/],
  ['template: qwen', /'template' .*; use --chat-template,/],
  ['lora_target: all', /'lora_target' .*; leave it out/],
  ['save_only_model: false', /'save_only_model' .*; leave it out/],
  ['use_rslora: false', /'use_rslora' .*; leave it out/],
  ['finetuning_type: full', /'finetuning_type' .*; leave out both it and --lora-rank/],
  ['max_samples: 100', /'max_samples' .*; not supported$/],
  ['quantization_bit: 4', /'quantization_bit' .*; use --quantize,/],
];
const TRL = [
  ['rl: kto', /; not supported; --objective takes sft, dpo/],
  ['completion_only_loss: false', /; use --train-on all for every token of a chat; .* "text"$/],
  ['max_steps: -1', /; use --steps; as for -1, leave it out/],
  ['lr_scheduler_type: warmup_stable_decay', /; use --schedule; .* counterpart is wsd$/],
  [`chat_template: "{% for m in messages %}${'{{ m.content }}'.repeat(99)}{% endfor %}"`, /^.{80,200}in a file/],
];

test.serial("another trainer's config gets all of its keys and values answered at once", async (t) => {
  for (const lines of [AXOLOTL, LLAMA_FACTORY, TRL]) {
    const text = ['lora_alpha: 16', ...lines.map(([line]) => line)].join('\n');
    const [, ...faults] = (await t.throwsAsync(trainOptions(t, text), { code: 'input' })).message.split('\n  ');
    t.is(faults.length, lines.length);
    for (const [at, [, advice]] of lines.entries()) t.regex(faults[at], advice);
  }
});

test("the library's options and unknown flags are answered at once too", async (t) => {
  const given = { model: 'm', learning_rate: 1, pushToHub: true, schedule: 'warmup_stable_decay', epochs: 0 };
  const { message } = await t.throwsAsync(new Trainer(given).run());
  t.regex(message, /^4 options.*\n.*use `lr`\n.*`pushToHub`; not supported.*\n.*counterpart is wsd\n +`epochs` is 0/);
  const flags = ['--model_name_or_path', 'm', '--lr', '1', '--output_dir=o', '--use_dora'];
  assertFails(
    t,
    await cli('train', ...flags),
    2,
    /use --model\n.*'--output_dir'; use --out\n.*dora'; not supported\n$/,
  );
});

test('a list flag that is given twice is refused, since only its last items would count', async (t) => {
  assertFails(t, await cli('train', '--add-tokens', '<a>', '--add-tokens=<b>'), 2, /--add-tokens is given twice/);
});

test.serial("a config's subset on the Hub lapses where a flag gives local data", async (t) => {
  const path = `${scratchFolder(t)}/run.yaml`;
  writeFileSync(path, 'data: hf://datasets/org/rows\ndata-subset: main');
  const subsetWith = async (flags) => (await readConfig(path, trainCommand, TRAIN_SCHEMA, flags)).options.dataSubset;
  t.is(await subsetWith({}), 'main');
  t.is(await subsetWith({ data: ['rows.jsonl'] }), undefined);
});

test('a key with no counterpart is never taken for one that looks alike', (t) => {
  const keys = `min_length eval_delay eval_table_size lora_bias lora_fan_in_fan_out loraplus_lr_ratio use_dora strict
    neftune_noise_alpha early_stopping_patience run_name debug local_rank streaming data_collator tokenizer
    dataloader_drop_last trust_remote_code save_first_step project min_p delta`;
  for (const key of keys.split(/\s+/)) t.is(adviceFor(trainCommand, key), 'not supported', key);
});

test('the advice on values leads to options that pass', (t) => {
  const base = { model: 'm', data: 'd', out: 'o' };
  for (const [name, value, meant] of [
    ['optimizer', 'paged_adamw_32bit', 'adamw'],
    ['optimizer', 'paged_adamw_8bit', 'adamw8bit'],
    ['optimizer', 'adamw_bnb_8bit', 'adamw8bit'],
    ['schedule', 'constant_with_warmup', 'constant'],
    ['schedule', 'cosine_with_min_lr', 'cosine'],
    ['precision', 'bfloat16', 'bf16'],
    ['precision', 'float32', 'f32'],
  ]) {
    const { message } = t.throws(() => parseOptions(TRAIN_SCHEMA, { ...base, [name]: value }));
    const [, advised] = /counterpart is (\w+)/.exec(message);
    t.is(parseOptions(TRAIN_SCHEMA, { ...base, [name]: advised })[name], meant);
  }
});

test("Axolotl's datasets become entries of data, which read the same rows", async (t) => {
  const { at, options } = await tinyRun(t);
  const entriesFor = (datasets) => {
    const advice = adviceFor(trainCommand, 'datasets', datasets);
    return [JSON.parse(/\[.*\]/.exec(advice)[0]), advice];
  };
  const [onHub, advice] = entriesFor([
    { path: 'org/rows', name: 'main', split: 'test', revision: 'v2', type: 'completion', field: 'body' },
    { path: 'org/chats', data_files: 'a.jsonl', split: 'train', field_messages: 'turns', type: 'chat_template' },
    { path: 'org/more', split: 'train[:10%]', type: 'oasst', shards: 2 },
  ]);
  t.deepEqual(parseOptions(TRAIN_SCHEMA, { ...options, data: onHub }).data, [
    { path: ['hf://datasets/org/rows'], subset: 'main', revision: 'v2', split: 'test', columns: { text: 'body' } },
    { path: ['hf://datasets/org/chats/a.jsonl'], columns: { messages: 'turns' } },
    { path: ['hf://datasets/org/more'] },
  ]);
  t.regex(advice, /leaves out shards, type, split in entry 3/);
  const expected = await evaluate(options, { inProcess: true });
  for (const local of [
    { path: options.data, ds_type: 'json', split: 'train' },
    { path: 'json', data_files: [options.data] },
    { path: at(), data_files: 'data.jsonl' },
  ])
    t.is((await evaluate({ ...options, data: entriesFor([local])[0] }, { inProcess: true })).loss, expected.loss);
});

test.serial("a template's variables keep their floats and long ints, from a flag and from a config", async (t) => {
  const fromConfig = await trainOptions(t, 'template-args:\n  v: [1.0, 2, 0.5, 12345678901234567890]');
  for (const templateArgs of ['{"v": [1.0, 2, 0.5, 12345678901234567890]}', fromConfig.templateArgs]) {
    const settings = parseOptions(TRAIN_SCHEMA, { model: 'm', data: 'd', out: 'o', templateArgs });
    const stored = parseOptions(TRAIN_SCHEMA, JSON.parse(JSON.stringify(structuredClone(settings))));
    const variables = Object.fromEntries(templateValue(stored.templateArgs));
    t.is(renderTemplate(parseTemplate('{{ v }}'), variables).text, '[1.0, 2, 0.5, 12345678901234567890]');
  }
});

test("every command takes a run's config and an adapter's folder", async (t) => {
  const { at, options } = await tinyRun(t, { loraRank: 2, steps: 3, lr: 0.1 });
  writeByteTokenizer(await writeModel(options.model, 1, { vocab_size: 264 }));
  const [config, adapter] = [at('config.json'), at('run', 'adapter')];
  writeFileSync(config, JSON.stringify(options));
  await new Trainer(options).run({ inProcess: true });
  const { model, data } = options;
  const lossOf = async (choice) => (await evaluate({ data, precision: 'f32', ...choice }, { inProcess: true })).loss;
  const [before, after] = [await lossOf({ model }), await lossOf({ model, adapter })];
  t.true(Math.abs(before - after) > 1e-3);
  t.is(await lossOf({ model: adapter }), after);
  await t.throwsAsync(lossOf({ model: adapter, adapter: at('other') }), { message: /a model takes only one/ });

  const untrained = await cli('eval', { config, json: true });
  t.true(Math.abs(JSON.parse(untrained.stdout).loss - before) < 1e-5);
  const [, advised] = /without its training; for the trained one, add --model (.*)/.exec(untrained.stderr);
  const trained = await cli('eval', { config: at('run', 'run.json'), model: advised, json: true });
  t.true(Math.abs(JSON.parse(trained.stdout).loss - after) < 1e-5);
  t.notRegex(trained.stderr, /without its training/);

  let sample = '';
  for await (const piece of generateText({ ...options, adapter, prompt: 'a', maxNewTokens: 4 })) sample += piece;
  const sampled = await cli('generate', { config, model: adapter, prompt: 'a', maxNewTokens: 4 });
  t.like(sampled, { status: 0, stdout: `${sample}\n` });

  for (const [number, flags] of [
    ['--config', config],
    ['--model', adapter],
  ].entries()) {
    const out = at(`merged-${number}`);
    const command = exportCommand.setOptionValue('config', undefined);
    await command.parseAsync([...flags, '--merge', '--out', out], { from: 'user' });
    t.true(Math.abs((await lossOf({ model: out })) - after) < 1e-4);
  }
  await exportCheckpoint(options.out, { ...options, out: at('merged'), merge: true });
  t.true(Math.abs((await lossOf({ model: at('merged') })) - after) < 1e-4);
  await new Trainer({ ...options, model: adapter, out: at('on'), steps: 1, lr: 0 }).run({ inProcess: true });
  t.is(await lossOf({ model: at('on', 'adapter') }), after);
  for (const command of ['data', 'plan']) {
    const { status, stderr } = await cli(command, { config, model: adapter });
    t.is(status, 0, stderr);
  }
});
