// The platforms that have a prebuilt package, from `napi.targets` in package.json.
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { parseTriple } from '@napi-rs/cli';
import { ROOT } from '../shell.js';

export const MANIFEST = JSON.parse(readFileSync(join(ROOT, 'package.json'), 'utf8'));

export const PLATFORMS = MANIFEST.napi.targets.map(parseTriple).map(({ triple, platform, arch, platformArchABI }) => ({
  triple,
  os: platform,
  arch,
  suffix: platformArchABI,
  packageName: `${MANIFEST.name}-${platformArchABI}`,
  binaryName: `${MANIFEST.napi.binaryName}.${platformArchABI}.node`,
}));

export function fail(message) {
  console.error(`error: ${message}`);
  process.exit(1);
}

const hostTriple = () => execFileSync('rustc', ['--print', 'host-tuple'], { encoding: 'utf8' }).trim();

export function platformOf(triple = hostTriple()) {
  const all = PLATFORMS.map((platform) => platform.triple).join(', ');
  return (
    PLATFORMS.find((platform) => platform.triple === triple) ??
    fail(`${triple} has no prebuilt package; these have: ${all}. Elsewhere, install from the git URL`)
  );
}
