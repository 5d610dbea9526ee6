import { spawnSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import fs from 'node:fs';
import { join } from 'node:path';
import test from 'ava';
import { fingerprintOf, loadCachedExamples, loadExamples, PAIR_FORMS, PROMPT_FORMS } from '../../dist/data/index.js';
import { spelledReport } from '../../dist/data/report.js';
import { asFlags, asKeys, native } from '../../dist/native/index.js';
import { writeByteTokenizer } from '../../dist/text/byte-tokenizer.js';
import { Tokenizer } from '../../dist/text/tokenizer.js';
import { startProcess } from '../support/launchers.js';
import { scratchFolder } from '../support/scratch.js';
import { CLI, until, writeModel } from '../trainer/support.js';
import { jsonLines, turns } from './load.js';

const chats = (count, repeats = 1) =>
  Array.from({ length: count }, (_, at) => ({ messages: turns(`${at}?`, 'é'.repeat((at % 9) * repeats)) }));
const ROWS = [...chats(150), { input_ids: [0, 0, 7], labels: [0, -100, 9] }, { input_ids: [] }];
const allOf = (examples) => Array.from({ length: examples.length }, (_, at) => examples.get(at));

/** A data file and a cache of their own. The variable is the process's, so these tests are serial. */
function setUp(t, rows = ROWS) {
  const folder = scratchFolder(t);
  const [data, cache] = [join(folder, 'data.jsonl'), join(folder, 'cache')];
  process.env.SHARDLINE_TOKEN_CACHE = cache;
  writeByteTokenizer(folder);
  fs.writeFileSync(data, jsonLines(rows));
  const options = { tokenizer: () => Tokenizer.load(folder), maxLength: 2048, vocabularySize: 258 };
  async function cached(changes) {
    let built = false;
    const tokenizer = () => {
      built = true;
      return options.tokenizer();
    };
    const loaded = await loadCachedExamples([data], { ...options, tokenizerSource: { folder }, tokenizer, ...changes });
    t.teardown(() => loaded.examples[Symbol.dispose]());
    return { ...loaded, built };
  }
  const entries = (ending) =>
    (fs.existsSync(cache) ? fs.readdirSync(cache) : [])
      .filter((name) => name.endsWith(ending))
      .map((name) => join(cache, name));
  return {
    folder,
    data,
    cache,
    cached,
    entries,
    direct: (changes) => loadExamples([data], { ...options, ...changes }),
  };
}

test.serial('a second start has the examples, the warnings and the hash without tokenizing', async (t) => {
  const { cached, direct } = setUp(t);
  const { examples, report } = await direct({ maxLength: 50 });
  const hash = createHash('sha256');
  for (const { tokens, labels } of allOf(examples))
    hash.update(Int32Array.of(tokens.length)).update(tokens).update(labels);
  const fingerprint = { tokens: report.tokens, hash: hash.digest('hex') };
  t.deepEqual(fingerprintOf(examples), fingerprint);
  t.regex(report.warnings.join(), /1 of 152 rows had no target/);
  for (const built of [true, false]) {
    const found = await cached({ maxLength: 50 });
    t.deepEqual([found.built, found.report, allOf(found.examples)], [built, report, allOf(examples)]);
    found.examples.get = () => t.fail();
    t.deepEqual(fingerprintOf(found.examples), fingerprint);
  }
});

test.serial('pairs and prompts come back from the cache whole, and apart from each other', async (t) => {
  const rows = chats(9).map(({ messages: [asked, answer] }) => ({
    prompt: [asked],
    chosen: [answer],
    rejected: 'é',
    margin: 2,
  }));
  const { cached, direct } = setUp(t, rows);
  for (const [rowForms, length] of [
    [PAIR_FORMS, 8],
    [PROMPT_FORMS, 9],
  ]) {
    const expected = allOf((await direct({ rowForms })).examples);
    t.true((await cached({ rowForms })).built);
    const { examples, report, built } = await cached({ rowForms });
    t.deepEqual([allOf(examples), built, examples.length, report.dropped], [expected, false, length, 9 - length]);
  }
});

test.serial('whatever changes the tokens makes a new entry', async (t) => {
  const { folder, data, cached } = setUp(t);
  await cached();
  const template = '{% for m in messages %}{{ m.content }}<|end|>{% endfor %}';
  for (const changes of [
    { maxLength: 99 },
    { trainOn: 'all' },
    { asChat: true },
    { skipBadRows: true },
    { vocabularySize: 300 },
    { chatTemplateSource: template },
  ]) {
    t.true((await cached(changes)).built, Object.keys(changes)[0]);
  }
  fs.writeFileSync(join(folder, 'chat_template.jinja'), template);
  t.true((await cached()).built);
  // The same size and the same modification time, in a small file and in one too large to hash.
  for (const padding of [
    '',
    ' '
      .repeat(1023)
      .concat('\n')
      .repeat(2 ** 14),
  ]) {
    for (const text of ['ab', 'ac']) {
      fs.writeFileSync(data, jsonLines([{ text }]) + padding);
      fs.utimesSync(data, 1, 1);
      t.deepEqual([...(await cached()).examples.get(0).tokens], [...Buffer.from(text), 256]);
    }
  }
  t.false((await cached()).built);
});

test.serial('data that changes while it is read is refused, and not kept', async (t) => {
  const { data, cached, entries } = setUp(t);
  const onProgress = () => fs.appendFileSync(data, '\n');
  await t.throwsAsync(cached({ onProgress }), { code: 'input', message: /changed while it was read/ });
  t.deepEqual([...entries('.tokens'), ...entries('.partial')], []);
});

test.serial('workers give the examples, the report and the first error of one thread', async (t) => {
  const rows = chats(1000, 500).toSpliced(700, 0, { messages: [] }).toSpliced(950, 0, { text: null });
  const { data, cached, direct } = setUp(t, rows);
  const [found, expected] = [await cached({ skipBadRows: true }), await direct({ skipBadRows: true })];
  t.deepEqual(fingerprintOf(found.examples), fingerprintOf(expected.examples));
  // The cache serves both the command line and programs, so it leaves options to be spelled.
  t.deepEqual(spelledReport(found.report, asKeys), expected.report);
  t.regex(spelledReport(found.report, asFlags).warnings.join(), /Raise --max-length/);
  t.like(found.report, { rows: 1000, skipped: 2 });
  fs.appendFileSync(data, Buffer.of(0xff));
  await t.throwsAsync(cached(), { code: 'input', message: /line 701: the chat has no messages/ });
});

test.serial('a damaged entry is built again, and never gives wrong tokens', async (t) => {
  const { cached, entries } = setUp(t);
  const expected = allOf((await cached()).examples);
  const [path] = entries('.tokens');
  const flip = (at) => (bytes) => bytes.with(at, bytes.at(at) ^ 1);
  const damage = (change, keepsTime) => {
    const { atime, mtime } = fs.statSync(path);
    fs.writeFileSync(path, change(fs.readFileSync(path)));
    if (keepsTime) fs.utimesSync(path, atime, mtime);
  };
  for (const [change, keepsTime] of [
    [flip(20), false],
    [flip(-40), true],
    [flip(-9), true],
    [(bytes) => bytes.subarray(0, 999), true],
    [() => '', true],
  ]) {
    damage(change, keepsTime);
    const { built, examples } = await cached();
    t.deepEqual([built, allOf(examples)], [true, expected]);
  }
  damage(flip(20), true);
  const { examples } = await cached();
  t.throws(() => examples.get(0), { code: 'io', message: /damaged, and are now removed/ });
  t.deepEqual(allOf((await cached()).examples), expected);
});

test.serial('one of several builds, and a builder that has stopped is not waited for', async (t) => {
  const { cached, entries } = setUp(t);
  const starts = await Promise.all([cached(), cached(), cached()]);
  t.is(starts.filter(({ built }) => built).length, 1);

  fs.rmSync(entries('.tokens')[0]);
  const lock = native.tryLock(entries('.lock')[0]);
  fs.writeFileSync(entries('.lock')[0], '3 10');
  const shown = [];
  t.true((await cached({ patienceSeconds: 0.1, onProgress: (...progress) => shown.push(progress) })).built);
  t.deepEqual(shown[0], [3, 10]);
  native.unlock(lock);
});

test.serial('a waiter takes over from a builder that is killed', async (t) => {
  const { folder, data, cached, entries, direct } = setUp(t);
  const script = `
    const { loadCachedExamples } = await import('${new URL('../../dist/data/index.js', import.meta.url)}');
    const [data, folder] = process.argv.slice(1);
    const tokenizer = () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 60000);
    await loadCachedExamples([data], { tokenizer, maxLength: 2048, vocabularySize: 258, tokenizerSource: { folder } });`;
  const builder = startProcess([process.execPath, '--input-type=module', '-e', script, data, folder]);
  await until(() => entries('.partial').length > 0);
  fs.writeFileSync(entries('.lock')[0], '3 10');
  const { examples } = await cached({ onProgress: (bytes) => bytes === 3 && builder.child.kill('SIGKILL') });
  t.deepEqual(allOf(examples), allOf((await direct()).examples));
  t.deepEqual(
    ['.partial', '.lock', '.tokens'].map((ending) => entries(ending).length),
    [0, 1, 1],
  );
});

test.serial('without room or a folder for the cache, the tokens stay in memory; a pipe is never kept', async (t) => {
  const { folder, data, cache, cached, entries, direct } = setUp(t);
  const { hash } = fingerprintOf((await direct()).examples);
  const model = await writeModel(join(folder, 'model'), 1, { vocab_size: 258 });
  writeByteTokenizer(model);
  const run = (script) => {
    const command = [process.execPath, CLI, 'data', '--model', model, '--json', '--data'];
    const { stdout, stderr } = spawnSync('sh', ['-c', script, data, ...command], { encoding: 'utf8' });
    t.is(JSON.parse(stdout || '{}').hash, hash, stderr);
    t.deepEqual([...entries('.tokens'), ...entries('.partial')], []);
    return stderr;
  };
  t.regex(run('ulimit -f 8; "$@" "$0"'), /held in memory and not cached .*too large/);
  t.notRegex(run('cat "$0" | "$@" /dev/stdin'), /held in memory/);

  fs.rmSync(cache, { recursive: true });
  fs.writeFileSync(cache, 'a file in the way');
  const { examples, report } = await cached();
  t.is(fingerprintOf(examples).hash, hash);
  t.regex(report.warnings[0], /held in memory.*SHARDLINE_TOKEN_CACHE/);
});

test.serial('building removes old entries and the least used of too many, and nothing else', async (t) => {
  const { cache, cached } = setUp(t);
  fs.mkdirSync(cache);
  const plant = (name, days, bytes = 0) => {
    const path = join(
      cache,
      name.replace(/^\d/, (digit) => digit.repeat(32)),
    );
    fs.writeFileSync(path, '');
    fs.truncateSync(path, bytes);
    fs.utimesSync(path, Date.now() / 1000 - days * 86_400, 1);
    return path;
  };
  const kept = [
    plant('1.tokens', 2, 15 * 2 ** 30),
    plant('notes.tokens', 99),
    plant('2.a.partial', 0),
    plant('2.lock', 9),
  ];
  const removed = [
    plant('3.tokens', 3, 15 * 2 ** 30),
    plant('4.tokens', 31),
    plant('5.a.partial', 0),
    plant('6.lock', 9),
  ];
  const lock = native.tryLock(kept[3]);
  await cached();
  native.unlock(lock);
  t.deepEqual([...kept, ...removed].filter(fs.existsSync), kept);
});
