// Fails when a folder of ts/ imports from one that comes after it in this order, or scripts/ imports from __test__/.
import { readdirSync, readFileSync } from 'node:fs';
import { dirname, join, relative, sep } from 'node:path';
import { fileURLToPath } from 'node:url';

const ORDER =
  'native support tensor nn distributed optim safetensors records hub text models gguf data rollouts objectives options reporters run trainer server jobs cli'.split(
    ' ',
  );
const project = process.argv[2] ?? fileURLToPath(new URL('..', import.meta.url));
const root = join(project, 'ts');

const importsOf = (path) =>
  [...readFileSync(path, 'utf8').matchAll(/(?:from|import)\s*\(?\s*'([^']+)'/g)].map(([, target]) => target);

/** Files at the top of ts/ gather the public API, so they come last. */
function levelOf(path) {
  const [folder, ...rest] = relative(root, path).split(sep);
  return rest.length === 0 ? ORDER.length : ORDER.indexOf(folder);
}

function* problemsIn(path) {
  const level = levelOf(path);
  if (level < 0) yield 'its folder is not in the order';
  for (const target of importsOf(path)) {
    if (target.startsWith('.') && levelOf(join(dirname(path), target)) > level) yield `imports ${target} from below`;
    if (target === 'shardline') yield 'imports the whole package';
    if (target.endsWith('/binding.cjs') && level !== 0) yield 'only native/ may load the addon';
  }
}

const importsOfTests = (path) =>
  importsOf(path).flatMap((target) => (target.includes('/__test__/') ? `imports ${target} from the tests` : []));

function problemsUnder(folder, extension, find) {
  const names = readdirSync(join(project, folder), { recursive: true }).filter((name) => name.endsWith(extension));
  return names.flatMap((name) => [...find(join(project, folder, name))].map((problem) => `${name}: ${problem}`));
}

const problems = [...problemsUnder('ts', '.ts', problemsIn), ...problemsUnder('scripts', '.js', importsOfTests)];
for (const problem of problems) console.error(problem);
if (problems.length > 0) console.error(`Each folder of ts/ imports only from those before it: ${ORDER.join(', ')}`);
process.exitCode = problems.length > 0 ? 1 : 0;
