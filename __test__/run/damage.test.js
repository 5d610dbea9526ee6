import { cpSync, readFileSync, rmSync, statSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import ava from 'ava';
import { inspectCheckpoint } from '../../dist/index.js';
import { train } from '../../dist/jobs/jobs.js';
import { FORMAT_VERSION } from '../../dist/records/format/manifest.js';
import { inSweeps, SWEEPS } from '../support/sweeps.js';
import {
  assertFails,
  checkpointsOf,
  cli,
  flagsOf,
  hashesOf,
  outcomeOf,
  startCli,
  tinyRun,
} from '../trainer/support.js';

const test = ava.serial;
const SHARD = 'rank-00001.safetensors';

function flipBit(path, share) {
  const bytes = readFileSync(path);
  bytes[Math.floor(share * (bytes.length - 1))] ^= 1;
  writeFileSync(path, bytes);
}

const DAMAGE = {
  'a flipped bit in a tensor': [(folder) => flipBit(join(folder, SHARD), 0.9), /rank-00001.*checksum/],
  'a flipped bit in the manifest': [
    (folder) => flipBit(join(folder, 'manifest.json'), 0.5),
    /manifest.json is damaged/,
  ],
  'a missing shard': [(folder) => rmSync(join(folder, SHARD)), /rank-00001.safetensors is missing/],
  'a shard that is cut short': [
    (folder) => truncateSync(join(folder, SHARD), statSync(join(folder, SHARD)).size - 1),
    /is cut short/,
  ],
};

const passingOver = (message) =>
  new RegExp(`warning: passing over a damaged checkpoint.*${message.source}[^]*resuming from .*step-000001`);

/** A finished run of two steps with a checkpoint after each, and the options that go on for a third. */
async function twoCheckpoints(t, extra) {
  const { at, options } = await tinyRun(t, { ...extra, steps: 3, schedule: 'constant', saveEvery: 1, resume: true });
  await train({ ...options, steps: 2 });
  const [older, newer] = checkpointsOf(options.out).map((name) => join(options.out, 'checkpoints', name));
  return { at, options, older, newer };
}

test('each kind of damage is named, and the last whole checkpoint loads with a warning', async (t) => {
  // A reproducible run has the same bits when it goes on in this process.
  const { at, options, newer } = await twoCheckpoints(t, { ranks: 2, reproducible: true });
  await train({ ...options, ranks: 1, out: at('whole') });
  for (const [name, [damage, message]] of Object.entries(DAMAGE)) {
    const [out, said] = [at(name), []];
    cpSync(options.out, out, { recursive: true });
    damage(newer.replace(options.out, out));
    t.throws(() => inspectCheckpoint(out), { code: 'format', message });
    // Only the second rank reads these bytes, and both must go back.
    const ranks = name.endsWith('tensor') ? 2 : 1;
    await train({ ...options, out, ranks }, { onEvent: (event) => said.push(`${event.type}: ${event.message}`) });
    t.regex(said.join('\n'), passingOver(message));
    t.deepEqual(outcomeOf(out), outcomeOf(at('whole')), name);
    t.deepEqual(checkpointsOf(out), ['step-000002', 'step-000002.damaged', 'step-000003']);
  }
  rmSync(join(newer, SHARD));
  assertFails(t, await cli('inspect', newer), 2, /is missing/);
});

for (const [name, [damage, message]] of SWEEPS ? Object.entries(DAMAGE) : []) {
  test(`the commands name ${name}, and two ranks go on from the last whole checkpoint`, async (t) => {
    const { at, options, newer } = await twoCheckpoints(t, { ranks: 2 });
    damage(newer);
    assertFails(t, await cli('inspect', newer), 2, message);
    const { status, stderr } = await cli('train', options);
    t.is(status, 0, stderr);
    t.regex(stderr, passingOver(message));
    await train({ ...options, out: at('whole') });
    t.deepEqual(outcomeOf(options.out), outcomeOf(at('whole')));
    t.deepEqual(checkpointsOf(options.out), ['step-000002', 'step-000002.damaged', 'step-000003']);
  });
}

test('when no checkpoint is whole, a resume fails and changes nothing', async (t) => {
  const { options, older, newer } = await twoCheckpoints(t);
  for (const folder of [older, newer]) flipBit(join(folder, 'rank-00000.safetensors'), 0.9);
  const before = hashesOf(options.out);
  assertFails(t, await cli('train', options), 2, /no checkpoint in .* is whole: .*step-000002.*step-000001/);
  t.deepEqual(hashesOf(options.out), before);
});

test('a checkpoint of a later version is refused, not passed over', async (t) => {
  const { options, newer } = await twoCheckpoints(t);
  const manifest = join(newer, 'manifest.json');
  writeFileSync(
    manifest,
    readFileSync(manifest, 'utf8').replace(`"version":${FORMAT_VERSION}`, `"version":${FORMAT_VERSION + 1}`),
  );
  const before = hashesOf(options.out);
  const message = `format version ${FORMAT_VERSION + 1}, but this Shardline reads up to ${FORMAT_VERSION}; upgrade`;
  assertFails(t, await cli('train', options), 2, new RegExp(message));
  t.deepEqual(hashesOf(options.out), before);
});

inSweeps(test)('a write that keeps failing is reported, and the last whole checkpoint survives', async (t) => {
  const { at, options } = await twoCheckpoints(t);
  const before = hashesOf(join(options.out, 'checkpoints'));
  // There is room for the model, but not for a shard.
  const env = { NODE_OPTIONS: `--import ${new URL('limit-files.js', import.meta.url)}`, LARGEST_FILE: 16_000 };
  const limited = (changes) => startCli(['train', ...flagsOf({ ...options, timeout: 0.3, ...changes })], { env }).ended;
  assertFails(t, await limited({ steps: 1e6 }), 1, /error: cannot write .*: .*too large.*gave up/);
  t.deepEqual(hashesOf(join(options.out, 'checkpoints')), before);

  assertFails(t, await limited({ allowChanges: true }), 1, /the model is saved, but the last checkpoint is not/);
  await train({ ...options, out: at('whole') });
  t.deepEqual(outcomeOf(options.out), outcomeOf(at('whole')));
  t.deepEqual(hashesOf(join(options.out, 'checkpoints')), before);
});
