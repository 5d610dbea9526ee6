// Users' tools and rewards in their own process, and who is blamed when one of them misbehaves.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import test from 'ava';
import { RolloutError } from '../../dist/rollouts/episode.js';
import { HostedModule } from '../../dist/rollouts/modules/hosted-module.js';
import { Tools, toolSchemasOf } from '../../dist/rollouts/tools.js';
import { scratchFolder } from '../support/scratch.js';
import { inSweeps, sampled } from '../support/sweeps.js';

function moduleFile(t, source, name = 'module.mjs') {
  const path = join(scratchFolder(t), name);
  writeFileSync(path, source);
  return path;
}

/** `call(name, row)` gives the outcome of that reward. */
function hosted(t, source, seconds = 1) {
  const module = new HostedModule({ path: moduleFile(t, source), kind: 'reward', seconds });
  t.teardown(() => module[Symbol.dispose]());
  return (name, row = {}) => module.call({ name, input: {}, row: JSON.stringify(row) });
}

async function until(holds) {
  while (!holds()) await setTimeout(20);
}

/** A container's first process may leave zombies. */
function isAlive(pid) {
  try {
    process.kill(pid, 0);
    return !(existsSync('/proc') && /\) Z /.test(readFileSync(`/proc/${pid}/stat`, 'utf8')));
  } catch {
    return false;
  }
}

test('tools give their schemas, and whatever goes wrong is a result', async (t) => {
  const parameters = { type: 'object', properties: { word: { type: 'string' } }, required: ['word'] };
  const path = moduleFile(
    t,
    `import { z } from '${import.meta.resolve('zod')}';
    export const add = {
      description: 'Adds.',
      parameters: z.object({ a: z.int().describe('First'), b: z.number().default(10) }),
      execute: async ({ a, b }, { row }) => ({ sum: a + b + row.bonus }),
    };
    export const other = { name: 'cut', description: 'Cuts.', parameters: ${JSON.stringify(parameters)},
      execute: ({ word }) => word.slice(0, 2) };
    export const fail = { description: 'Fails.', execute() { throw new RangeError('too far'); } };
    export const aReward = () => 1;`,
  );
  const tools = await Tools.open(path);
  t.teardown(() => tools[Symbol.dispose]());
  const properties = { a: { type: 'integer', description: 'First' }, b: { type: 'number', default: 10 } };
  t.deepEqual(
    tools.definitions,
    [
      { name: 'add', description: 'Adds.', parameters: { type: 'object', properties, required: ['a'] } },
      { name: 'fail', description: 'Fails.', parameters: { type: 'object', properties: {} } },
      { name: 'cut', description: 'Cuts.', parameters },
    ].map((one) => ({ type: 'function', function: one })),
  );
  const call = (name, args) => tools.call(name, args, '{"bonus": 100}');
  t.deepEqual(await call('add', { a: 1 }), { content: '{"sum":111}', isError: false });
  t.deepEqual(await call('cut', { word: 'a😀' }), { content: 'a\uFFFD', isError: false });
  for (const [name, args, expected] of [
    ['add', { a: 'one' }, /^Error: add got wrong arguments: a: .*expected number/],
    ['cut', {}, /^Error: cut got wrong arguments: word: /],
    ['fail', {}, /^Error: fail threw RangeError: too far$/],
    ['aReward', {}, /^Error: there is no tool "aReward"; the tools are add, fail, cut$/],
  ]) {
    const { content, isError } = await call(name, args);
    t.regex(content, expected);
    t.true(isError);
  }
});

const UNUSABLE = [
  ['export const add = (a, b) => a + b;', /exports no tool\. Write each as `export const NAME = defineTool/],
  ["export const a = { description: '', inputSchema: {}, execute() {} };", /the tool "a" .* has "inputSchema"/],
  ["export const a = { description: '', parameters: { type: 'string' }, execute() {} };", /must take an object/],
  ['export const a = { execute() {} };', /needs a text as its description/],
  ['export const a = ;', /--tools .* cannot be loaded: Unexpected token/],
  ['process.exit(3);', /cannot be loaded: it ended its process with status 3/],
];
for (const [source, message] of sampled(UNUSABLE, 0)) {
  test(`a module of tools is refused: ${source}`, async (t) => {
    await t.throwsAsync(toolSchemasOf({ tools: moduleFile(t, source) }), { code: 'input', message });
  });
}

inSweeps(test)('TypeScript loads where Node can load it', async (t) => {
  const source = "export const one = { description: 'One.' as string, execute: (): number => 1 };";
  const schemas = toolSchemasOf({ tools: moduleFile(t, source, 'tools.mts') });
  if (process.features.typescript) t.is((await schemas)[0].function.name, 'one');
  else await t.throwsAsync(schemas, { code: 'input', message: /Compile it.* Node 22\.18 and later/ });
});

test('calls overlap in one process, and only finite numbers are rewards', async (t) => {
  const call = hosted(
    t,
    `const waiting = [];
    export const meet = ({ row }) => new Promise((resolve) => {
      if (waiting.push(() => resolve(row.n)) === 20) for (const release of waiting) release();
    });
    export const odd = ({ row }) => [null, NaN, true, '1'][row.n];`,
    60,
  );
  const numbers = [...new Array(20).keys()];
  t.deepEqual(
    await Promise.all(numbers.map((n) => call('meet', { n }))),
    numbers.map((value) => ({ value })),
  );
  for (const [n, shown] of ['null', 'NaN', 'true', "'1'"].entries())
    t.true((await call('odd', { n })).failure.startsWith(`returned ${shown}, but must return a finite number`));
});

test('a module that no longer loads in a new process fails in the way that lets a run save', async (t) => {
  const call = hosted(
    t,
    `import { writeFileSync } from 'node:fs';
    export function spoils() {
      writeFileSync(new URL(import.meta.url), 'throw new Error("no database");');
      process.exit(1);
    }`,
    60,
  );
  await call('spoils');
  await t.throwsAsync(call('spoils'), { instanceOf: RolloutError, message: /was replaced, .*no database/ });
});

const MISDEEDS = [
  ['for (;;) {}', 'took more than 1 s'],
  ['process.exit(7)', 'ended its process with status 7'],
  ['await setTimeout(1); for (;;) {}', 'took more than 1 s'],
  ['await new Promise(() => {})', 'took more than 1 s'],
  ['for (;;) await setImmediate()', 'took more than 1 s'],
  ["execSync('sleep 1000')", 'took more than 1 s'],
  ["process.kill(process.pid, 'SIGKILL')", 'was killed by SIGKILL'],
];
for (const [misdeed, failure] of sampled(MISDEEDS, 0)) {
  test.serial(`only the call that does ${misdeed} fails`, async (t) => {
    const call = hosted(
      t,
      `import { execSync } from 'node:child_process';
      import { setImmediate, setTimeout } from 'node:timers/promises';
      export const slow = () => setTimeout(100, 1);
      export const quick = () => 2;
      export const bad = async () => { ${misdeed}; };`,
    );
    const outcomes = await Promise.all(['slow', 'quick', 'bad', 'quick'].map((name) => call(name)));
    t.deepEqual(
      outcomes.map((outcome) => outcome.value ?? outcome.failure),
      [1, 2, failure, 2],
    );
    t.deepEqual(await call('quick'), { value: 2 });
  });
}

inSweeps(test.serial)('a call is not charged for the time that others hold the thread', async (t) => {
  const call = hosted(
    t,
    `export const waits = () => new Promise((resolve) => setTimeout(() => setTimeout(resolve, 300, 1), 300));
    export const holds = () => (Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 450), 2);`,
  );
  const outcomes = await Promise.all(['waits', 'holds', 'holds', 'holds', 'holds'].map((name) => call(name)));
  t.deepEqual(
    outcomes.map(({ value }) => value),
    [1, 2, 2, 2, 2],
  );
});

inSweeps(test.serial)('a call is not blamed for what an earlier one has left behind', async (t) => {
  const call = hosted(
    t,
    `let hasLeft = false;
    export const leaves = () => ((hasLeft = true), 1);
    export const next = () => new Promise((resolve) => setTimeout(() => (hasLeft ? process.exit(1) : resolve(2))));`,
  );
  t.deepEqual([await call('leaves'), await call('next')], [{ value: 1 }, { value: 2 }]);
});

inSweeps(test.serial)('a call that spins ends with a rank that is killed, and so does what it started', async (t) => {
  const pids = join(scratchFolder(t), 'pids');
  const path = moduleFile(
    t,
    `import { spawn } from 'node:child_process';
    import { renameSync, writeFileSync } from 'node:fs';
    export function spins({ row }) {
      writeFileSync(row.pids + '~', JSON.stringify([process.pid, spawn('sleep', ['1000']).pid]));
      renameSync(row.pids + '~', row.pids);
      for (;;) {}
    }`,
  );
  const script = `import { HostedModule } from '${import.meta.resolve('../../dist/rollouts/modules/hosted-module.js')}';
    await new HostedModule(${JSON.stringify({ path, kind: 'reward', seconds: 600 })})
      .call(${JSON.stringify({ name: 'spins', row: JSON.stringify({ pids }) })});`;
  const rank = spawn(process.execPath, [moduleFile(t, script)], { stdio: 'inherit' });
  await until(() => existsSync(pids));
  const started = JSON.parse(readFileSync(pids, 'utf8'));
  t.true(started.every(isAlive));
  rank.kill('SIGKILL');
  await once(rank, 'exit');
  await until(() => !started.some(isAlive));
});
