// Compiles every TypeScript block of the manual against the built public types, and follows the links between its
// pages. Each block is a module of its own. A comment `<!-- given: CODE -->` on the lines before a block declares what
// the block takes for granted.
import { spawnSync } from 'node:child_process';
import { existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { dirname, join, relative, resolve } from 'node:path';
import { fileURLToPath } from 'node:url';

const PROJECT = fileURLToPath(new URL('..', import.meta.url));
const TSC = join(dirname(createRequire(import.meta.url).resolve('typescript/package.json')), 'bin/tsc');
const FENCE = /^( *)```(\w*).*\n([\s\S]*?)^\1```$/gm;
const GIVEN = /<!-- given:((?:(?!-->)[\s\S])*)-->\s*$/;
const LINK = /\]\(([^)\s]+)[^)]*\)|^\[[^\]]+\]: +(\S+)/gm;

const root = resolve(process.argv[2] ?? PROJECT);
const inDocs = readdirSync(join(root, 'docs'), { recursive: true }).map((name) => join('docs', name));
const pages = [...readdirSync(root), ...inDocs].filter((name) => name.endsWith('.md'));

const read = (page) => readFileSync(resolve(root, page), 'utf8');
const lineAt = (text, index) => text.slice(0, index).split('\n').length;
const blanked = (text) => text.replace(/[^\n]/g, ' ');
const proseOf = (page) => read(page).replace(FENCE, blanked);

/** As GitHub makes them of the headings. */
function anchorsOf(page) {
  const anchors = new Set();
  for (const [, heading] of proseOf(page).matchAll(/^#+ (.*)$/gm)) {
    const plain = heading
      .toLowerCase()
      .replace(/[^\p{L}\p{N}_ -]/gu, '')
      .replaceAll(' ', '-');
    let anchor = plain;
    for (let repeat = 1; anchors.has(anchor); repeat++) anchor = `${plain}-${repeat}`;
    anchors.add(anchor);
  }
  return anchors;
}

function* linkProblems(page) {
  const prose = proseOf(page).replace(/`[^`\n]*`/g, blanked);
  for (const { 1: inline, 2: defined, index } of prose.matchAll(LINK)) {
    const link = inline ?? defined;
    if (/^[a-z]+:/.test(link)) continue;
    const [path, anchor] = link.split('#');
    const target = path ? resolve(root, dirname(page), path) : resolve(root, page);
    const place = `${page}:${lineAt(prose, index)}`;
    if (!existsSync(target)) yield `${place}: the link ${link} leads to no file`;
    else if (anchor && target.endsWith('.md') && !anchorsOf(target).has(anchor))
      yield `${place}: the link ${link} leads to no heading`;
  }
}

/** Each block keeps its line numbers, so that the compiler's are the page's. */
function* blocksOf(page) {
  const text = read(page);
  for (const { 2: language, 3: code, index } of text.matchAll(FENCE)) {
    if (language !== 'ts' && language !== 'typescript') continue;
    const given = GIVEN.exec(text.slice(0, index))?.[1] ?? '';
    yield { page, source: `${given.replaceAll('\n', ' ')}${'\n'.repeat(lineAt(text, index))}${code}` };
  }
}

function compileProblems(blocks) {
  // Inside the project, 'shardline' names the package itself.
  mkdirSync(join(PROJECT, 'build'), { recursive: true });
  const folder = mkdtempSync(join(PROJECT, 'build', 'docs-'));
  try {
    for (const [number, { source }] of blocks.entries()) writeFileSync(join(folder, `block-${number}.ts`), source);
    // The published declarations are checked too, and get no library of types that they do not ask for.
    const compilerOptions = {
      noEmit: true,
      rootDir: '.',
      moduleDetection: 'force',
      skipLibCheck: false,
      lib: ['ES2023'],
    };
    const config = { extends: relative(folder, join(PROJECT, 'tsconfig.json')), compilerOptions, include: ['*.ts'] };
    writeFileSync(join(folder, 'tsconfig.json'), JSON.stringify(config));
    const { status, stdout, stderr } = spawnSync(process.execPath, [TSC], { cwd: folder, encoding: 'utf8' });
    const placed = stdout.replace(
      /block-(\d+)\.ts\((\d+),\d+\)/g,
      (_, number, line) => `${blocks[number].page}:${line}`,
    );
    return status === 0 ? [] : [(placed + stderr).trim()];
  } finally {
    rmSync(folder, { recursive: true });
  }
}

const blocks = pages.flatMap((page) => [...blocksOf(page)]);
const problems = [...pages.flatMap((page) => [...linkProblems(page)]), ...compileProblems(blocks)];
for (const problem of problems) console.error(problem);
if (problems.length === 0)
  console.log(`${pages.length} pages have sound links, and their ${blocks.length} blocks compile`);
process.exitCode = problems.length > 0 ? 1 : 0;
