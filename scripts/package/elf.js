// Reads from a Linux binary what it needs of the system that loads it.
import { execFileSync } from 'node:child_process';

const NEWEST_GLIBC = '2.28';
const SYSTEM_LIBRARY = /^(lib(c|m|dl|rt|pthread|util|gcc_s)|ld-linux-[\w-]+)\.so\.\d+$/;

const compareVersions = (a, b) => a.localeCompare(b, 'en', { numeric: true });

function needsOf(path) {
  const options = { encoding: 'utf8', env: { ...process.env, LC_ALL: 'C' } };
  const text = execFileSync('readelf', ['--wide', '--dynamic', '--dyn-syms', '--version-info', path], options);
  const all = (pattern) => [...text.matchAll(pattern)].map(([, found]) => found);
  return {
    libraries: all(/\(NEEDED\).*\[(.+)\]/g),
    // A version that is not a number, such as ABI_DT_RELR, sorts last.
    glibc: all(/Name: GLIBC_(\S+)/g)
      .sort(compareVersions)
      .at(-1),
    // The linker leaves a function without a version if no library that it saw had it.
    unresolved: all(/GLOBAL +DEFAULT +UND ([^\s@]+)$/gm),
  };
}

/** Throws unless the binary runs on an old glibc with no other library. Returns a line on what it needs. */
export function checkElf(path) {
  const { libraries, glibc, unresolved } = needsOf(path);
  const problems = [
    ...(glibc && compareVersions(glibc, NEWEST_GLIBC) <= 0 ? [] : [`glibc ${glibc}`]),
    ...libraries.filter((name) => !SYSTEM_LIBRARY.test(name)),
    ...unresolved.map((name) => `the symbol ${name}`),
  ];
  if (problems.length > 0)
    throw new Error(`${path} may need only glibc ${NEWEST_GLIBC}, but needs ${problems.join(', ')}`);
  return `glibc ${glibc}; ${libraries.join(', ')}`;
}
