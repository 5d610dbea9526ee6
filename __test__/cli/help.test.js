import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import test from 'ava';
import { adviceFor } from '../../dist/cli/advice.js';
import { trainCommand } from '../../dist/cli/commands/train.js';
import { TRAIN_SCHEMA } from '../../dist/options/commands.js';
import { flagOf } from '../../dist/options/parse-options.js';
import { scratchFolder } from '../support/scratch.js';
import { inSweeps, sampled } from '../support/sweeps.js';
import { assertFails, cli, startCli, tinyRun } from '../trainer/support.js';

const COMMANDS = [
  'train',
  'eval',
  'generate',
  'data',
  'plan',
  'inspect',
  'export',
  'serve',
  'push',
  'launch',
  'doctor',
];
const ASKED = sampled(COMMANDS, 0, 4);
const isUnasked = (command) => COMMANDS.includes(command) && !ASKED.includes(command);

test("every command has help with examples, and all examples' flags exist", async (t) => {
  const helps = new Map();
  for (const command of ['', ...ASKED]) {
    const { status, stdout } = await cli(...(command ? [command] : []), '--help');
    t.is(status, 0);
    helps.set(command, stdout);
  }
  for (const [command, help] of helps) {
    const examples = [...help.replaceAll('\\\n', '').matchAll(/^ +shardline (\w+)(.*)$/gm)];
    t.true(examples.length > 0, `${command} has no example`);
    for (const [example, name, rest] of examples.filter(([, name]) => !isUnasked(name)))
      for (const [flag] of rest.replace(/\.js .*/, '').matchAll(/--[\w-]+/g))
        t.regex(helps.get(name), new RegExp(`^  ${flag} `, 'm'), example);
  }
  for (const command of COMMANDS) t.regex(helps.get(''), new RegExp(`^  ${command} +\\w`, 'm'));
  t.is((await cli('help', 'plan')).stdout, helps.get('plan'));
  t.like(await cli(), { status: 2, stderr: helps.get('') });
  const ungrouped = /^Options:\n((?:.+\n)+)/m.exec(helps.get('train'))[1];
  t.deepEqual(ungrouped.match(/^ {2}-[\w-]+/gm), ['  --config', '  -h']);
});

test('an unknown command, flag or argument gets one message with what was meant', async (t) => {
  const mistakes = [
    ['trian --help', /unknown command 'trian'; the nearest is train$/m],
    ['help xyzzy', /unknown command 'xyzzy'; there are train, eval, /],
    ['--model m train', /a command's own flags go after the command/],
    ['train --batch_size=4', /'--batch_size'; the nearest is --batch-size$/m],
    ['train --data a b -lr 1', /'-lr'; the nearest is --lr$/m],
    ['train --recompute true', /'true' belongs to no flag/],
    ['train --lr', /--lr <X>' argument missing/],
    ['launch --rank 2 script.js', /the nearest is --ranks$/m],
    ['doctor --\x1b[2Jjsn', /'--\\u001b\[2Jjsn'; not supported$/m],
  ];
  for (const [line, message] of sampled(mistakes, 0, 8)) assertFails(t, await cli(...line.split(' ')), 2, message);
});

test('an unknown key of a config file is named as it was written', async (t) => {
  const config = join(scratchFolder(t), 'run.yaml');
  const mistakes = [
    ['weight_decay: 0.1\nlearning_rate: 0.1', /'learning_rate' in .*run\.yaml; use --lr$/m],
    ['no_shuffle: true\nbatchSise: 2', /'batchSise' in .*; the nearest is --batch-size$/m],
    ['__proto__: {model: m}', /'__proto__' in/],
  ];
  for (const [text, message] of sampled(mistakes, 1)) {
    writeFileSync(config, text);
    assertFails(t, await cli('train', { config }), 2, message);
  }
});

test("other trainers' names lead to their counterparts, not to what looks alike", (t) => {
  const counterparts = {
    learning_rate: '--lr',
    num_train_epochs: '--epochs',
    per_device_train_batch_size: '--batch-size',
    '--gradient-accumulation-steps': '--batch-size',
    outputDir: '--out',
    lora_r: '--lora-rank',
    max_seq_length: '--max-length',
    gradient_checkpointing: '--recompute',
    max_steps: '--steps',
    micro_batch_size: '--batch-size',
    save_total_limit: '--keep',
  };
  for (const [name, flag] of Object.entries(counterparts))
    t.regex(adviceFor(trainCommand, name), new RegExp(`^use ${flag}(,|$)`));
  t.regex(adviceFor(trainCommand, 'sample_packing'), /always packed/);
  t.regex(adviceFor(trainCommand, '--shuffle'), /--no-shuffle turns off/);
});

test('a flag with a letter dropped, doubled or swapped leads back to itself', (t) => {
  const flags = Object.keys(TRAIN_SCHEMA.shape).map(flagOf);
  for (const flag of flags.filter((one) => one.length > 8 && trainCommand.options.some(({ long }) => long === one))) {
    for (let at = 2; at < flag.length - 1; at++) {
      const [before, letter, next, after] = [flag.slice(0, at), flag[at], flag[at + 1], flag.slice(at + 2)];
      for (const middle of [next, letter + letter + next, next + letter])
        t.is(adviceFor(trainCommand, before + middle + after), `the nearest is ${flag}`, before + middle + after);
    }
  }
});

test('doctor names the processor, and the fix for each library that is missing', async (t) => {
  const nowhere = scratchFolder(t);
  const env = {
    SHARDLINE_CUDA_PATH: nowhere,
    SHARDLINE_MPI_LIBRARY: join(nowhere, 'libmpi.so'),
    SHARDLINE_SIMD: 'portable',
  };
  const { status, stdout } = await startCli(['doctor'], { env }).ended;
  t.is(status, 0);
  const lines = [
    /^cpu .*\d+ cores?$/m,
    /^simd +portable.*unset it/m,
    /^bf16 +widened to f32/m,
    /^driver +none.*install NVIDIA's driver/m,
    ...['cuBLAS', 'NVRTC', 'NCCL'].map((name) => new RegExp(`^${name} +none.*pip install`, 'm')),
    /^MPI +none.*SHARDLINE_MPI_LIBRARY/m,
    /^auto +--device cpu$/m,
  ];
  for (const line of lines) t.regex(stdout, line);
  const json = JSON.parse((await startCli(['doctor', '--json'], { env }).ended).stdout);
  t.like(json, { NCCL: { neededFor: 'several GPUs' }, auto: { found: '--device cpu' } });
});

inSweeps(test)("data and eval take train's config, and still refuse a key that no command has", async (t) => {
  const { at, options } = await tinyRun(t, { maxLength: 5, evalEvery: 2 });
  const config = at('run.json');
  writeFileSync(config, JSON.stringify(options));
  for (const [command, tokens] of [
    ['data', 50],
    ['eval', 40],
  ]) {
    const { stdout, stderr } = await cli(command, { config, json: true });
    t.like(JSON.parse(stdout), { examples: 10, tokens }, stderr);
  }
  writeFileSync(config, JSON.stringify({ ...options, maxLenght: 5 }));
  assertFails(t, await cli('eval', { config }), 2, /'maxLenght'.*max-length/);
});
