import { existsSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import test from 'ava';
import { evaluate, Trainer } from 'shardline';
import { abandon, inStage } from '../../dist/distributed/job/failure.js';
import { train } from '../../dist/jobs/jobs.js';
import { sharedSettings } from '../../dist/jobs/setup/agreement.js';
import { option, ShardlineError } from '../../dist/native/index.js';
import { SCHEMAS, TRAIN_SCHEMA } from '../../dist/options/commands.js';
import { declarationOf } from '../../dist/options/declaration.js';
import { flagOf } from '../../dist/options/parse-options.js';
import { cli, tinyRun } from '../trainer/support.js';

/** Changes one field of an option's declaration, and nothing else, until the test ends. */
function redeclare(t, name, field, value) {
  const declared = declarationOf(TRAIN_SCHEMA.shape[name]);
  const before = declared[field];
  declared[field] = value;
  t.teardown(() => Object.assign(declared, { [field]: before }));
}

test.serial("an option's role alone decides what a resume does about its change", async (t) => {
  const { options } = await tinyRun(t, { steps: 1 });
  await train(options);
  const resume = (steps, more) => train({ ...options, steps, resume: true, recompute: true, ...more });

  redeclare(t, 'recompute', 'role', 'fixed');
  await t.throwsAsync(resume(2, { allowChanges: true }), {
    message: /--recompute was off, and is on. It cannot change/,
  });
  redeclare(t, 'recompute', 'role', 'result');
  await t.throwsAsync(resume(2), { message: /--recompute was off, and is on\. .*--allow-changes/ });
  t.like(await resume(2, { allowChanges: true }), { steps: 2 });
});

test.serial('a resume changes the layout freely, and has what is declared as remembered', async (t) => {
  const { at, options } = await tinyRun(t, { steps: 1, keep: 5, microBatchTokens: 64 });
  await train({ ...options, out: at('kept'), timeout: 77 });
  redeclare(t, 'timeout', 'remembered', true);
  const { keep, microBatchTokens, ...rest } = options;
  await train({ ...rest, out: at('kept'), steps: 2, resume: true, recompute: true });
  const stored = JSON.parse(readFileSync(at('kept/run.json'), 'utf8')).options;
  t.like(stored, { keep: 5, timeout: 77, microBatchTokens: 2048, recompute: true });
});

test.serial('ranks must agree on every option that is not declared as their own', (t) => {
  const all = Object.fromEntries(Object.keys(TRAIN_SCHEMA.shape).map((name) => [name, 1]));
  const free = () => Object.keys(all).filter((name) => !(name in sharedSettings(all)));
  for (const name of ['model', 'data', 'evalData', 'adapter', 'chatTemplate', 'out', 'threads', 'ranks', 'timeout'])
    t.true(free().includes(name), name);
  for (const name of ['lr', 'seed', 'steps', 'precision', 'microBatchTokens', 'resume', 'maxLength'])
    t.false(free().includes(name), name);
  redeclare(t, 'seed', 'perRank', true);
  redeclare(t, 'threads', 'perRank', undefined);
  t.deepEqual([free().includes('seed'), free().includes('threads')], [true, false]);
});

test.serial("a program's messages have keys, also from the token cache, and the user's text stays", async (t) => {
  const { at, options } = await tinyRun(t, { maxLength: 5 });
  const out = at('a --resume \x0eb\x0f');
  writeFileSync(out, '');
  const { message } = await t.throwsAsync(new Trainer({ ...options, out }).run());
  t.is(message, `\`out\` ${out} is a file; give a folder`);

  for (const source of ['the files', 'the cache']) {
    const warnings = [];
    await evaluate(options, { inProcess: true, onWarning: (warning) => warnings.push(warning) });
    t.regex(warnings.join(), /Raise `maxLength` to keep more/, source);
  }
});

test.serial('every rank imports the modules that are named, and one that is missing is a mistake', async (t) => {
  const { at, options } = await tinyRun(t, { steps: 1 });
  const code = `import { writeFileSync } from 'node:fs'; writeFileSync(new URL(process.pid + '.ran', import.meta.url), '');`;
  writeFileSync(at('mine.mjs'), code);
  await evaluate({ ...options, ranks: 2, import: at('mine.mjs') });
  t.is(readdirSync(at('.')).filter((name) => name.endsWith('.ran')).length, 3);
  await t.throwsAsync(evaluate({ ...options, import: [at('gone.mjs')] }), {
    code: 'input',
    message: /^`import` .*gone\.mjs cannot be loaded: there is no such file$/,
  });
});

test.serial("a run's modules are imported by its config, and never by its folder alone", async (t) => {
  const { at, options } = await tinyRun(t, { steps: 1 });
  writeFileSync(at('mine.mjs'), '');
  await train({ ...options, import: at('mine.mjs') });
  // An attempt to import it now fails.
  rmSync(at('mine.mjs'));
  const [byFolder, byConfig] = await Promise.all([
    cli('export', options.out, { out: at('a') }),
    cli('export', { config: at('run/run.json'), out: at('b') }),
  ]);
  t.true(existsSync(at('a/config.json')), byFolder.stderr);
  t.regex(byConfig.stderr, /--import .*mine\.mjs cannot be loaded/);
  t.like(await evaluate({ ...options, model: at('run/model') }, { inProcess: true }), { examples: 10 });
  t.like(await new Trainer({ ...options, steps: 2, resume: true }).run(), { steps: 2 });
});

test('the cause that a job keeps, which the addon may print, has its options spelled', (t) => {
  const group = { size: 2, abort: (cause) => t.is(cause, 'lower --batch-size') };
  abandon(group, new ShardlineError('input', `lower ${option('batchSize')}`));
});

test("what users' code adds to an error's message is passed on", (t) => {
  const error = new ShardlineError('shape', 'the sizes differ');
  error.message += ' in my layer';
  const fail = () => {
    throw error;
  };
  t.throws(() => inStage('model', fail), { message: 'the model failed: the sizes differ in my layer' });
});

const ROOT = new URL('../../ts/', import.meta.url);
const NAMES = [...new Set(Object.values(SCHEMAS).flatMap(({ shape }) => Object.keys(shape)))];
const SOURCES = readdirSync(ROOT, { recursive: true })
  .filter((file) => file.endsWith('.ts') && !file.startsWith('cli/'))
  .map((file) => [file, readFileSync(new URL(file, ROOT), 'utf8').replace(/^ *(\/\/|\/?\*).*/gm, '')]);

test('every option that a message or a declaration names is declared', (t) => {
  for (const [file, code] of SOURCES) {
    for (const [, name] of code.matchAll(/(?:\boption\(|insteadOf: |onlyWith: \[)'(\w+)'/g))
      t.true(NAMES.includes(name), `${file} names ${name}`);
  }
});

test('no message outside the command line spells a flag itself', (t) => {
  const flag = new RegExp(`(${NAMES.map(flagOf).join('|')})(?![\\w-])`, 'g');
  // Other programs have flags of the same names.
  const others = /torchrun --max-restarts|\['--import'/g;
  for (const [file, code] of SOURCES) t.is(code.replace(others, '').match(flag), null, `${file} needs option()`);
});
