import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdirSync, readdirSync, readFileSync, readlinkSync, renameSync, utimesSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import ava from 'ava';
import { loadDecoder } from '../../dist/index.js';
import { resolveModel } from '../../dist/models/hub.js';
import { assertNear, expectedOf, fixturePath, logitsOf, open } from '../models/support.js';
import { COMMIT, etagOf, mockHub } from './mock-hub.js';
import { scratchFolder } from './scratch.js';

// The settings are environment variables, so tests cannot overlap.
const test = ava.serial;

const WEIGHTS = Buffer.from(Array.from({ length: 100_000 }, (_, at) => (at * at) % 251));
const WEIGHTS_BLOB = etagOf('model.safetensors', WEIGHTS);
const SMALL = { 'config.json': '{"a":1}', 'tokenizer.json': '{}' };
const FILES = { ...SMALL, 'model.safetensors': WEIGHTS, 'pytorch_model.bin': 'x', 'onnx/model.safetensors': 'y' };

async function setUp(t, files = FILES) {
  const [hub, home] = [await mockHub(t, files), scratchFolder(t)];
  for (const name of Object.keys(process.env)) if (/^(HF_|HUGGING|TRANSFORMERS_)/.test(name)) delete process.env[name];
  Object.assign(process.env, { HF_ENDPOINT: hub.url, HF_HOME: home });
  const cache = join(home, 'hub', 'models--acme--tiny');
  const downloads = () => hub.requests.filter(({ server }) => server === 'storage');
  return { hub, home, cache, downloads, snapshot: join(cache, 'snapshots', COMMIT) };
}

const weightsIn = (folder) => readFileSync(join(folder, 'model.safetensors'));

async function failsAs(t, reason, message, ...args) {
  t.is((await t.throwsAsync(resolveModel(...args), { code: 'hub', message })).reason, reason);
}

test('only what is needed is fetched, once, into the layout that Python uses', async (t) => {
  const { hub, cache, snapshot } = await setUp(t);
  const progress = [];
  t.is(await resolveModel('acme/tiny', { onProgress: (update) => progress.push(update) }), snapshot);
  t.deepEqual(readdirSync(snapshot).sort(), ['config.json', 'model.safetensors', 'tokenizer.json']);
  t.is(readlinkSync(join(snapshot, 'model.safetensors')), `../../blobs/${WEIGHTS_BLOB}`);
  t.is(readlinkSync(join(snapshot, 'config.json')), `../../blobs/${etagOf('config.json', SMALL['config.json'])}`);
  t.is(readFileSync(join(cache, 'refs', 'main'), 'utf8'), COMMIT);
  t.true(weightsIn(snapshot).equals(WEIGHTS));
  t.deepEqual(progress.at(-1), { file: 'model.safetensors', bytes: 100_000, totalBytes: 100_000 });

  hub.requests.length = 0;
  t.is(await resolveModel('acme/tiny', { revision: 'refs/pr/1', onProgress: () => t.fail() }), snapshot);
  t.is(hub.requests.length, 1);
});

test('a split model brings the files of its index', async (t) => {
  const index = JSON.stringify({ weight_map: { a: 'one.safetensors', b: 'two.safetensors', c: 'one.safetensors' } });
  const split = { 'model.safetensors.index.json': index, 'one.safetensors': '1', 'two.safetensors': '22' };
  const { home } = await setUp(t, { ...SMALL, ...split, 'consolidated.safetensors': '333' });
  process.env.HF_HUB_CACHE = join(home, 'elsewhere');
  const folder = await resolveModel('acme/tiny');
  t.true(folder.startsWith(process.env.HF_HUB_CACHE));
  t.deepEqual(readdirSync(folder).sort(), Object.keys({ ...SMALL, ...split }).sort());
});

const filesOf = (name) =>
  Object.fromEntries(readdirSync(fixturePath(name)).map((file) => [file, readFileSync(fixturePath(name, file))]));

test('a split model loads by its id, and again offline', async (t) => {
  await setUp(t, filesOf('mixtral'));
  const { documents, logits } = expectedOf('mixtral');
  for (const offline of ['0', '1']) {
    process.env.HF_HUB_OFFLINE = offline;
    assertNear(t, logitsOf(await open(t, 'acme/tiny'), documents), logits, 'logits');
  }
});

test('a model that is not supported is refused before its weights are downloaded', async (t) => {
  const { downloads } = await setUp(t, { ...FILES, 'config.json': '{"model_type":"bert"}' });
  await t.throwsAsync(loadDecoder('acme/tiny'), { code: 'unsupported', message: /bert/ });
  t.deepEqual(downloads(), []);
});

test('when the weights of a newer commit do not arrive, the earlier commit still loads', async (t) => {
  const { hub, cache, snapshot } = await setUp(t, filesOf('llama'));
  await resolveModel('acme/tiny');
  const earlier = join(cache, 'snapshots', 'e'.repeat(40));
  renameSync(snapshot, earlier);
  writeFileSync(join(cache, 'refs', 'main'), 'e'.repeat(40));
  hub.intercept = ({ url }, response) => url.endsWith('.safetensors') && response.writeHead(503).end();
  t.is((await loadDecoder('acme/tiny')).folder, earlier);
  hub.intercept = () => false;
  t.is((await loadDecoder('acme/tiny')).folder, snapshot);
  t.is(readFileSync(join(cache, 'refs', 'main'), 'utf8'), COMMIT);
});

test('the token goes to the Hub and not to storage', async (t) => {
  const { hub, home } = await setUp(t);
  writeFileSync(join(home, 'token'), 'from-file\n');
  await resolveModel('acme/tiny');
  const seen = new Set(hub.requests.map(({ server, token }) => `${server}: ${token}`));
  t.deepEqual([...seen], ['hub: Bearer from-file', 'storage: undefined']);
  process.env.HF_TOKEN = 'from-variable';
  await resolveModel('acme/tiny');
  t.is(hub.requests.at(-1).token, 'Bearer from-variable');
});

test('the cache serves when offline or unreachable, if it has all that is asked for', async (t) => {
  const { hub, snapshot } = await setUp(t);
  await resolveModel('acme/tiny', { weights: false });
  hub.requests.length = 0;
  process.env.HF_HUB_OFFLINE = '1';
  t.is(await resolveModel('acme/tiny', { weights: false }), snapshot);
  await failsAs(t, 'unreachable', /HF_HUB_OFFLINE is set, and the cache lacks the weights/, 'acme/tiny');
  t.deepEqual(hub.requests, []);

  process.env.HF_HUB_OFFLINE = '0';
  await resolveModel('acme/tiny');
  hub.intercept = (_, response) => response.writeHead(503).end();
  t.is(await resolveModel('acme/tiny'), snapshot);
  hub.intercept = () => true;
  process.env.HF_HUB_ETAG_TIMEOUT = '0.05';
  t.is(await resolveModel('acme/tiny'), snapshot);
  hub.stop();
  await failsAs(t, 'unreachable', /cache has no copy of acme\/other/, 'acme/other');
});

test('missing, gated and unusable models are told apart', async (t) => {
  const { hub } = await setUp(t, { ...SMALL, 'pytorch_model.bin': 'x' });
  await failsAs(t, 'not-found', /acme\/typo is neither a folder nor a model/, 'acme/typo');
  await failsAs(t, 'not-found', /no revision v2/, 'acme/tiny', { revision: 'v2' });
  await t.throwsAsync(resolveModel('acme/tiny'), { code: 'input', message: /only PyTorch pickle weights/ });
  hub.intercept = ({ url }, response) =>
    url.includes('/resolve/') && response.writeHead(401, { 'x-error-code': 'GatedRepo' }).end();
  await failsAs(t, 'gated', /Accept its terms .* HF_TOKEN/, 'acme/tiny', { weights: false });
});

test('folders are used as they are, and a missing one is not a Hub error', async (t) => {
  const { hub, home } = await setUp(t);
  t.is(await resolveModel(home), home);
  for (const path of [join(home, 'nothing'), './nothing', 'a/b/c', 'nothing/', '']) {
    await t.throwsAsync(resolveModel(path), { code: 'input', message: /there is no folder/ });
  }
  await t.throwsAsync(resolveModel('package.json'), { code: 'input', message: /is a file/ });
  await t.throwsAsync(resolveModel('acme/tiny', { revision: '../x' }), { code: 'input' });
  t.deepEqual(hub.requests, []);
  await t.throwsAsync(resolveModel('scripts/nothing'), { code: 'input', message: /there is no folder/ });
});

test('a download that ends early or stalls goes on from where it stopped', async (t) => {
  const { hub, downloads } = await setUp(t);
  process.env.HF_HUB_DOWNLOAD_TIMEOUT = '1';
  hub.sendLarge = (response, body) => response[downloads().length === 2 ? 'write' : 'end'](body.subarray(0, 40_000));
  t.true(weightsIn(await resolveModel('acme/tiny')).equals(WEIGHTS));
  t.deepEqual(
    downloads().map(({ range }) => range),
    [undefined, 'bytes=40000-', 'bytes=80000-'],
  );
});

test('a damaged download never enters the cache', async (t) => {
  const { hub, cache } = await setUp(t);
  hub.sendLarge = (response, body) => response.end(Buffer.concat([body, body]));
  await failsAs(t, 'corrupt', /longer than the 100000 bytes/, 'acme/tiny');
  hub.sendLarge = (response, body) => response.end(body.toReversed());
  await failsAs(t, 'corrupt', /checksum/, 'acme/tiny');
  t.false(readdirSync(join(cache, 'blobs')).some((name) => name.startsWith(WEIGHTS_BLOB)));
});

test('a cache that cannot be written gives the fix', async (t) => {
  const { home } = await setUp(t);
  mkdirSync(join(home, 'hub'));
  writeFileSync(join(home, 'hub', 'models--acme--tiny'), '');
  await t.throwsAsync(resolveModel('acme/tiny'), { code: 'io', message: /HF_HUB_CACHE/ });
});

/** Starts a process that downloads the model, and waits until it has half of the weights. */
async function startHalfway(t, hub) {
  let sendRest;
  hub.sendLarge = (response, body) => {
    response.write(body.subarray(0, 50_000));
    sendRest = () => response.end(body.subarray(50_000));
    hub.sendLarge = (later, rest) => later.end(rest);
  };
  const script = `import { resolveModel } from '${new URL('../../dist/models/hub.js', import.meta.url)}';
    await resolveModel('acme/tiny', { onProgress: ({ bytes }) => bytes === 50000 && console.log('halfway') });`;
  const child = spawn(process.execPath, ['--input-type=module', '-e', script], {
    stdio: ['ignore', 'pipe', 'inherit'],
  });
  t.teardown(() => child.kill('SIGKILL'));
  const exit = once(child, 'exit');
  await once(child.stdout, 'data');
  return { child, exit, sendRest };
}

test('a second process waits for the first, rather than downloading too', async (t) => {
  const { hub, downloads } = await setUp(t);
  const { exit, sendRest } = await startHalfway(t, hub);
  let waited = false;
  const second = resolveModel('acme/tiny', { onProgress: ({ bytes }) => (waited ||= bytes === 50_000) });
  while (!waited) await sleep(10);
  sendRest();
  t.true(weightsIn(await second).equals(WEIGHTS));
  t.deepEqual(await exit, [0, null]);
  t.is(downloads().length, 1);
});

test("a killed process's download is taken over", async (t) => {
  const { hub, cache, downloads } = await setUp(t);
  const { child, exit } = await startHalfway(t, hub);
  child.kill('SIGKILL');
  await exit;
  const partials = () => readdirSync(join(cache, 'blobs')).filter((name) => name.endsWith('.partial'));
  // Ages the file in place of waiting for it to go stale.
  utimesSync(join(cache, 'blobs', partials()[0]), 1, 1);
  const folders = await Promise.all([1, 2, 3].map(() => resolveModel('acme/tiny')));
  for (const folder of folders) t.true(weightsIn(folder).equals(WEIGHTS));
  t.is(downloads()[1].range, 'bytes=50000-');
  t.deepEqual(partials(), []);
});
