// Runs the commands of the tutorial and the how-tos as the pages have them, but with tiny models, data and sizes.
import { mkdirSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { fileURLToPath, pathToFileURL } from 'node:url';
import test from 'ava';
import { tinyModel } from '../gguf/support.js';
import { startProcess } from '../support/launchers.js';
import { scratchFolder } from '../support/scratch.js';
import { inSweeps, SWEEPS } from '../support/sweeps.js';
import { CLI, writeRows } from '../trainer/support.js';

const ROOT = fileURLToPath(new URL('../..', import.meta.url));
const BLOCK = /(<!-- not run: .* -->\n\n)?^```(\w+)(?: (\S+))?\n([\s\S]*?)^```$/gm;
const HUB_ID = /HuggingFaceTB\/[\w.-]+/g;
const CHATML = ['<|im_start|>', '<|im_end|>'];
const CONFIG = {
  model_type: 'llama',
  ...{ vocab_size: 1024, hidden_size: 32, intermediate_size: 64, num_hidden_layers: 1, num_attention_heads: 2 },
  max_position_embeddings: 8192,
};

/** In order, the shell's blocks that can run here, and those that are to be saved as a `file`. */
const blocksOf = (page) =>
  [...readFileSync(join(ROOT, 'docs', page), 'utf8').matchAll(BLOCK)]
    .filter(([, notRun, language, file]) => !notRun && (file || language === 'sh'))
    .map(([, , , file, text]) => ({ file, text }));

/** Like SmolLM2's, its tokenizer has ChatML's tokens. */
async function writeModel(t) {
  const folder = await tinyModel(t, CONFIG);
  const file = join(folder, 'tokenizer.json');
  const tokenizer = JSON.parse(readFileSync(file, 'utf8'));
  const last = tokenizer.added_tokens.at(-1);
  tokenizer.added_tokens.push(...CHATML.map((content, at) => ({ ...last, content, id: last.id + 1 + at })));
  writeFileSync(file, JSON.stringify(tokenizer));
  return folder;
}

/** A folder in which Shardline is installed, with the examples. A model's folder wins over the Hub's model of its name. */
async function projectFor(t, blocks) {
  const [folder, model] = [scratchFolder(t), await writeModel(t)];
  const ids = blocks.flatMap(({ text }) => text.match(HUB_ID) ?? []);
  const links = {
    ...Object.fromEntries(ids.map((id) => [id, model])),
    ...Object.fromEntries(['examples', 'build', 'node_modules/openai'].map((name) => [name, join(ROOT, name)])),
    'node_modules/shardline': ROOT,
  };
  for (const [name, target] of Object.entries(links)) {
    mkdirSync(dirname(join(folder, name)), { recursive: true });
    symlinkSync(target, join(folder, name));
  }
  const rows = Array.from({ length: 9 }, (_, n) => ({ question: `What is ${n} + 1?`, answer: `#### ${n + 1}` }));
  const downloads = scratchFolder(t);
  for (const name of ['train.jsonl', 'test.jsonl']) writeRows(join(downloads, name), rows);
  const made = (text) =>
    text
      .replace(/https:\/\/raw\.githubusercontent\.com\/\S+/, pathToFileURL(downloads).href)
      .replace(/https:\/\/huggingface\.co\/\S+\/resolve\/main/, pathToFileURL(model).href)
      .replace('"vocab_size": 49152', '"vocab_size": 1024, "hidden_size": 8, "intermediate_size": 8')
      .replace(/--epochs \d+/, '--epochs 1')
      .replace(/--steps \d+/, '--steps 2')
      .replace(/^warmup-steps: \d+/m, 'warmup-steps: 1');
  return { folder, made };
}

// npx would only find the program, at the cost of another process.
const PRELUDE = `set -e; cd "$FOLDER"; npx() { [ "$1" = shardline ] && "$NODE" "$CLI" "\${@:2}"; }`;

async function follow(t, blocks) {
  const { folder, made } = await projectFor(t, blocks);
  const env = { FOLDER: folder, NODE: process.execPath, CLI, HF_HUB_OFFLINE: '1' };
  for (const { file, text } of blocks) {
    if (file) {
      writeFileSync(join(folder, file), made(text));
      continue;
    }
    const { status, stderr } = await startProcess(['bash', '-c', `${PRELUDE}\n${made(text)}`], { env }).ended;
    t.is(status, 0, `${text}\n${stderr}`);
  }
}

/** Their first commands differ from another page's by little, so `npm test` leaves them out. */
const ONLY_IN_SWEEPS = ['cluster.md', 'distillation.md', 'failed-run.md', 'objective.md'];

for (const name of readdirSync(join(ROOT, 'docs/how-to'))) {
  const page = `how-to/${name}`;
  const declare = ONLY_IN_SWEEPS.includes(name) ? inSweeps(test.serial) : test.serial;
  declare(`${page} starts with a command that works${SWEEPS ? ', and so do its others' : ''}`, async (t) => {
    t.regex(readFileSync(join(ROOT, 'docs', page), 'utf8'), /^# .*\n\n```sh\n/);
    await follow(t, blocksOf(page).slice(0, SWEEPS ? undefined : 1));
  });
}

inSweeps(test.serial)('the tutorial leads from its data to an app that answers', (t) =>
  follow(t, blocksOf('tutorial.md')),
);
