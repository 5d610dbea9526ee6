// Writes the tarballs of the root package and of this machine's binary, or of all the binaries in a folder.
import { cpSync, existsSync, mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { parseArgs } from 'node:util';
import { NapiCli } from '@napi-rs/cli';
import { ROOT, run } from '../shell.js';
import { buildBinary } from './binary.js';
import { fail, MANIFEST, PLATFORMS, platformOf } from './platforms.js';

const USAGE = 'usage: npm run pack:local -- DIR [--binaries FOLDER]';

/** npm runs scripts in the project's root, but the user's paths start where they typed the command. */
const typed = (path) => resolve(process.env.INIT_CWD ?? '.', path);
const writeManifest = (folder, fields) =>
  writeFileSync(join(folder, 'package.json'), `${JSON.stringify(fields, null, 2)}\n`);

function readArguments() {
  try {
    const { values, positionals } = parseArgs({ options: { binaries: { type: 'string' } }, allowPositionals: true });
    if (positionals.length !== 1) fail(USAGE);
    return { out: typed(positionals[0]), binaries: values.binaries && typed(values.binaries) };
  } catch (error) {
    fail(`${error.message}\n${USAGE}`);
  }
}

async function stagePlatforms(scratch, platforms, binaries) {
  writeManifest(scratch, MANIFEST);
  await new NapiCli().createNpmDirs({ cwd: scratch, npmDir: 'npm' });
  return platforms.map(({ suffix, binaryName }) => {
    const folder = join(scratch, 'npm', suffix);
    cpSync(join(binaries, binaryName), join(folder, binaryName));
    cpSync(join(ROOT, 'LICENSE'), join(folder, 'LICENSE'));
    return folder;
  });
}

/**
 * The optional dependencies are added only here, and only those that are packed too: `npm ci` refuses a project with one
 * that cannot be found.
 */
function stageRoot(folder, platforms) {
  for (const path of [
    'README.md',
    'CHANGELOG.md',
    'CONTRIBUTING.md',
    'LICENSE',
    'api',
    'commonjs',
    'docs',
    'examples',
    'native/binding.d.cts',
  ]) {
    cpSync(join(ROOT, path), join(folder, path), { recursive: true });
  }
  // Compiled afresh, since dist/ keeps the output of sources that are gone.
  run('npx', ['tsc', '--outDir', join(folder, 'dist')]);
  const { scripts, devDependencies, ava, napi, ...published } = MANIFEST;
  const optionalDependencies = Object.fromEntries(platforms.map(({ packageName }) => [packageName, MANIFEST.version]));
  writeManifest(folder, { ...published, optionalDependencies });
  return folder;
}

const { out, binaries } = readArguments();
const scratch = mkdtempSync(join(tmpdir(), 'shardline-pack-'));
process.on('exit', () => rmSync(scratch, { recursive: true }));

const platforms = binaries
  ? PLATFORMS.filter(({ binaryName }) => existsSync(join(binaries, binaryName)))
  : [platformOf()];
if (platforms.length === 0) fail(`${binaries} has none of ${PLATFORMS.map(({ binaryName }) => binaryName).join(', ')}`);
try {
  mkdirSync(out, { recursive: true });
} catch (error) {
  fail(`cannot make the folder ${out}: ${error.message}`);
}
if (!binaries) buildBinary(platforms[0], scratch);

const folders = [
  stageRoot(join(scratch, 'root'), platforms),
  ...(await stagePlatforms(scratch, platforms, binaries ?? scratch)),
];
run('npm', ['pack', '--loglevel=error', '--pack-destination', out, ...folders]);
console.log(`They are in ${out}. Install the first together with the one for your platform.`);
