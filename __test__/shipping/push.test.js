import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import test from 'ava';
import { parse } from 'yaml';
import { exportCheckpoint, pushToHub, Trainer } from '../../dist/index.js';
import { writeByteTokenizer } from '../../dist/text/byte-tokenizer.js';
import { configOf } from '../gguf/cases.js';
import { tinyModel, toGguf } from '../gguf/support.js';
import { scratchFolder } from '../support/scratch.js';
import { inSweeps } from '../support/sweeps.js';
import { assertFails, cli, metricsOf, tinyRun, writeModel, writeRows } from '../trainer/support.js';
import { PART_BYTES, TOKEN, useMockUploads } from './mock-uploads.js';

const repo = 'me/tuned';
const ROW = 'a confidential row';

function listening() {
  const warnings = [];
  return { warnings, hooks: { onWarning: (message) => warnings.push(message) } };
}

const change = (path, fields) => writeFileSync(path, JSON.stringify({ ...JSON.parse(readFileSync(path)), ...fields }));
const metadataOf = (card) => parse(String(card).split('---\n')[1]);

/** A finished run on a base in the Hub's cache, unless `options` name another. */
async function finishedRun(t, options) {
  const { at, options: usual } = await tinyRun(t);
  const model = await writeModel(at('models--acme--tiny', 'snapshots', 'c'.repeat(40)), 1, { vocab_size: 258 });
  writeByteTokenizer(model);
  const rows = Array.from({ length: 10 }, (_, n) => ({ text: `${ROW} ${n}` }));
  const data = writeRows(at('a`|<b>\n# c.jsonl'), rows);
  const settings = {
    ...usual,
    model,
    data,
    microBatchTokens: 256,
    steps: 2,
    evalSplit: 0.2,
    evalEvery: 1,
    ...options?.(at),
  };
  await new Trainer(settings, { onWarning() {} }).run({ inProcess: true });
  return { at, out: usual.out };
}

test.serial('a run goes to a private repository with its card, and nothing local goes with it', async (t) => {
  const hub = await useMockUploads(t);
  const { at, out } = await finishedRun(t, () => ({ loraRank: 8 }));
  for (const name of ['.env', 'rows.jsonl', 'README.md']) writeFileSync(at('run', 'adapter', name), ROW);
  const left = { name_or_path: at('base'), vocab_file: 'mine/vocab.json', use_auth_token: TOKEN, sep_token: '/a/b' };
  change(at('run', 'adapter', 'tokenizer_config.json'), left);
  const { warnings, hooks } = listening();
  const pushed = await pushToHub(out, { repo }, hooks);

  const { isPrivate, files, sha } = hub.repos[repo];
  t.deepEqual([isPrivate, pushed.commit, pushed.url, warnings], [true, sha, `${hub.url}/${repo}`, []]);
  t.deepEqual(Object.keys(files).sort(), pushed.files.toSorted());
  t.deepEqual(files['adapter_model.safetensors'], readFileSync(at('run', 'adapter', 'adapter_model.safetensors')));
  t.true(files['adapter_model.safetensors'].length > PART_BYTES);
  t.like(JSON.parse(files['adapter_config.json']), {
    base_model_name_or_path: 'acme/tiny',
    revision: 'c'.repeat(40),
    r: 8,
  });
  t.like(JSON.parse(files['tokenizer_config.json']), { sep_token: '/a/b', vocab_file: undefined });
  const sent = [...Object.values(files), ...hub.requests.flatMap(({ path, body }) => [path, body])].join();
  for (const secret of [at(), ROW, TOKEN, '.env']) t.false(sent.includes(secret), secret);
  t.deepEqual(
    hub.requests.filter(({ host, headers }) => host === 'storage' && headers.authorization),
    [],
  );

  const card = String(files['README.md']);
  const lossAt = (step) => `| \`loss\` | ${metricsOf(out, 'eval.jsonl')[step].loss.toFixed(4)} |`;
  t.like(metadataOf(card), { base_model: 'acme/tiny', library_name: 'peft' });
  for (const line of [
    '| `lora-rank` | `8` |',
    '| `lr` | `0.01` |',
    ': `a??<b>?# c.jsonl`\n',
    'After step 2',
    lossAt(2),
  ])
    t.true(card.includes(line), `${line} in ${card}`);

  // An export has the figures of the step that it was made from.
  await exportCheckpoint(out, { out: at('merged'), merge: true });
  const cardOf = async (options) => (await pushToHub(at('merged'), { repo, dryRun: true, ...options }, hooks)).card;
  const requests = hub.requests.length;
  mkdirSync(at('run', 'checkpoints', 'step-000001'));
  t.true((await cardOf({ from: at('run', 'checkpoints', 'step-000001') })).includes(lossAt(1)));
  const best = metricsOf(out, 'eval.jsonl').findLast((one) => one.best).step;
  t.true((await cardOf({ from: at('run', 'best') })).includes(lossAt(best)));
  t.regex(await cardOf(), /not recorded/);
  t.regex(warnings.join(), /give what it was exported from/);
  t.is(hub.requests.length, requests);
  await t.throwsAsync(pushToHub(at('merged'), { repo }, hooks), { message: /holds an adapter/ });
});

test.serial('a GGUF export arrives whole, and leaves the card of a model that it joins', async (t) => {
  const [hub, { hooks }] = [await useMockUploads(t), listening()];
  const model = await tinyModel(t, configOf('llama', { num_hidden_layers: 1 }));
  const { out } = await toGguf(t, model);
  await pushToHub(out, { repo: 'me/gguf' }, hooks);
  const { 'README.md': card, ...files } = hub.repos['me/gguf'].files;
  t.deepEqual(files, { Modelfile: readFileSync(`${out}/Modelfile`), 'model.gguf': readFileSync(`${out}/model.gguf`) });
  t.is(metadataOf(card).library_name, 'gguf');
  t.false([card, ...Object.values(files)].join().includes('shardline-test-'));

  const first = await pushToHub(model, { repo }, hooks);
  await pushToHub(out, { repo }, hooks);
  t.deepEqual(Object.keys(hub.repos[repo].files).sort(), [...first.files, ...Object.keys(files)].sort());
  t.is(String(hub.repos[repo].files['README.md']), first.card);
});

inSweeps(test.serial)('a local base is not named, and data on the Hub is', async (t) => {
  const { at, out } = await finishedRun(t, (at) => ({ loraRank: 1, model: at('base'), data: at('data.jsonl') }));
  const { options } = JSON.parse(readFileSync(at('run', 'run.json')));
  change(at('run', 'run.json'), {
    options: { ...options, data: [{ path: 'hf://datasets/acme/rows/en', split: 'train' }] },
  });
  const [hub, { warnings, hooks }] = [await useMockUploads(t), listening()];
  const baseOf = () => JSON.parse(hub.repos[repo].files['adapter_config.json']).base_model_name_or_path;
  const { card } = await pushToHub(out, { repo }, hooks);
  t.like({ ...metadataOf(card), base: baseOf() }, { base: null, base_model: undefined, datasets: ['acme/rows'] });
  t.regex(warnings.join(), /names no base/);
  await pushToHub(out, { repo, base: 'acme/tiny' });
  t.is(baseOf(), 'acme/tiny');
});

test.serial('a repository that exists keeps its visibility and its own card, and loses stale weights', async (t) => {
  const [hub, { warnings, hooks }] = [await useMockUploads(t), listening()];
  const model = await writeModel(scratchFolder(t));
  const files = { 'README.md': 'Mine', LICENSE: 'MIT', 'model-00001-of-00002.safetensors': 'old' };
  hub.repos[repo] = { isPrivate: false, sha: '1'.repeat(40), files };
  await t.throwsAsync(pushToHub(model, { repo }, hooks), { message: /is public; add `?public/ });
  t.deepEqual(
    hub.requests.map(({ method }) => method),
    ['GET'],
  );
  await pushToHub(model, { repo, public: true }, hooks);
  t.deepEqual(Object.keys(files).sort(), ['LICENSE', 'README.md', 'config.json', 'model.safetensors']);
  t.is(files['README.md'], 'Mine');

  await pushToHub(model, { repo: 'me/open', public: true }, hooks);
  await pushToHub(model, { repo: 'me/closed' }, hooks);
  await pushToHub(model, { repo: 'me/closed', public: true }, hooks);
  t.like(hub.repos, { 'me/open': { isPrivate: false }, 'me/closed': { isPrivate: true } });
  t.regex(warnings.join(), /keeps its own README.*stays private/);
});

test.serial('a part that fails is sent again, and other failures say what to do', async (t) => {
  const [hub, { hooks }, folder] = [await useMockUploads(t), listening(), scratchFolder(t)];
  writeFileSync(`${folder}/tuned.gguf`, 'GGUF');
  writeFileSync(`${folder}/Modelfile`, `FROM ${folder}/base.gguf\nADAPTER ./tuned.gguf\n`);
  const push = () => pushToHub(folder, { repo }, hooks);
  const statuses = [403, 503];
  hub.intercept = ({ host }) => host === 'storage' && statuses.shift();
  t.notRegex((await t.throwsAsync(push(), { message: /HTTP 403/ })).message, /signature/);
  t.deepEqual(hub.repos[repo].files, {});
  t.deepEqual((await push()).files, ['tuned.gguf', 'README.md']);
  t.is(String(hub.repos[repo].files['tuned.gguf']), 'GGUF');

  process.env.HF_TOKEN = 'hf_reader';
  await t.throwsAsync(push(), { message: /Invalid credentials.*Set HF_TOKEN/ });
  delete process.env.HF_TOKEN;
  await t.throwsAsync(push(), { message: /needs a token/ });
  await t.throwsAsync(pushToHub(scratchFolder(t), { repo }), { message: /holds no model/ });
  await t.throwsAsync(pushToHub(folder, { repo: 'tuned' }), { message: /such as me\/tuned/ });
});

inSweeps(test.serial)('the command prints the address, or the card', async (t) => {
  const [hub, model] = [await useMockUploads(t), await writeModel(scratchFolder(t))];
  t.like(await cli('push', model, { repo }), { status: 0, stdout: `${hub.url}/${repo}\n` });
  t.is((await cli('push', model, { repo, dryRun: true })).stdout, String(hub.repos[repo].files['README.md']));
  assertFails(t, await cli('push', model), 2, /--repo is required/);
});
