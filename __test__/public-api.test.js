import { spawnSync } from 'node:child_process';
import { mkdirSync, symlinkSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { fileURLToPath } from 'node:url';
import test from 'ava';
import * as sl from '../dist/index.js';
import { scratchFolder } from './support/scratch.js';
import { inSweeps } from './support/sweeps.js';

const inProject = (path) => fileURLToPath(new URL(`../${path}`, import.meta.url));

function writeFiles(root, files) {
  for (const [name, text] of Object.entries(files)) {
    mkdirSync(dirname(join(root, name)), { recursive: true });
    writeFileSync(join(root, name), text);
  }
}

function check(script, root, files, ...flags) {
  writeFiles(root, files);
  return spawnSync(process.execPath, [inProject(`scripts/${script}.js`), root, ...flags], { encoding: 'utf8' });
}

/** A package with an empty report, and a function that checks some types as its API. */
function apiChecker(t) {
  const root = scratchFolder(t);
  symlinkSync(inProject('node_modules'), join(root, 'node_modules'));
  writeFiles(root, { 'package.json': '{"name": "shardline"}', 'api/shardline.api.md': '' });
  return (types, ...flags) => check('check-api', root, { 'dist/index.d.ts': types }, ...flags);
}

inSweeps(test)('the check of the API fails on a changed signature', (t) => {
  const checkApi = apiChecker(t);
  const declared = '/** Doubles. */\nexport declare function double(x: number): number;\n';
  t.like(checkApi(declared, '--write'), { status: 0, stderr: '' });
  t.like(checkApi(declared), { status: 0, stderr: '' });

  const changed = checkApi(declared.replace('x: number', 'x: bigint'));
  t.is(changed.status, 1);
  t.regex(changed.stderr, /\+export function double\(x: bigint\).*departs from/s);
});

inSweeps(test)('the check of the API fails on a missing comment, and on a hidden or foreign type', (t) => {
  const careless = `import type { Stats } from 'node:fs';
    interface Hidden {}
    /** Has a comment. */
    export interface Shown { bare: Hidden; /** Foreign. */ stats: Stats }
    export declare const alsoBare: number;
    export {};`;
  const { status, stderr } = apiChecker(t)(careless, '--write');
  t.is(status, 1);
  for (const problem of [
    /documentation for "bare"/,
    /for "alsoBare"/,
    /"Hidden" needs to be/,
    /another package.*Stats/,
  ])
    t.regex(stderr, problem);
});

// The report shows a class alike whether it is exported as a value or as a type alone.
test('the classes that users can construct or test for', (t) => {
  const classesOf = (exports) => Object.keys(exports).filter((name) => /^[A-Z][a-z]/.test(name));
  const atTop = `Accumulator Batches Gradients HybridContext Interrupted LossContext Mesh
    Optimizer Sampler Schedule ShardlineError Tensor Tokenizer Trainer`;
  const inNn = `Attention AttentionMixer Block CausalConvolution ColumnParallelLinear Dropout Embedding FeedForward
    GatedConvolution GatedDeltaNet LatentAttention Linear Mixer MixtureOfExperts Module Norm Parameter PreNormBlock
    Rotary RowParallelLinear ZeroCenteredNorm`;
  t.deepEqual([classesOf(sl), classesOf(sl.nn)], [atTop.split(/\s+/), inNn.split(/\s+/)]);
});

const block = (code) => `\`\`\`ts\n${code}\n\`\`\`\n`;
const SOUND_PAGES = {
  'CHANGELOG.md': '',
  'README.md': '[a](docs/page.md#the-mesh-and-shards-1) [b](https://example.com/none) `[c](none.md)`',
  'docs/page.md': `# The \`Mesh\`, and shards\n## The mesh and shards\n[a](../README.md) [b](#the-mesh-and-shards)
<!-- given: declare const n: number; -->\n\n${block("import { tensor } from 'shardline';\ntensor(n);")}`,
};

inSweeps(test)('the check of the manual passes sound pages', (t) => {
  t.like(check('check-docs', scratchFolder(t), SOUND_PAGES), {
    status: 0,
    stdout: '3 pages have sound links, and their 1 blocks compile\n',
  });
});

test('the check of the manual names the line of a dead link, a wrong type and an internal member', (t) => {
  const code = block("import { tensor } from 'shardline';\ntensor('text');\ntensor(1).handle;\ntensor(n);");
  const wrong = `[a](gone.md)\n[b](page.md#gone)\n${code}`;
  const { status, stderr } = check('check-docs', scratchFolder(t), { ...SOUND_PAGES, 'docs/wrong.md': wrong });
  t.is(status, 1);
  const lines = [...stderr.matchAll(/^(\S+):(\d+): /gm)].map(([, page, line]) => `${page}:${line}`);
  t.deepEqual(
    lines,
    [1, 2, 5, 6, 7].map((line) => `docs/wrong.md:${line}`),
    stderr,
  );
});
