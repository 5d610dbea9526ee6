// Finds and loads the binary: one that was built in place, or else this platform's prebuilt package.
import { existsSync, readdirSync } from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { AddonError, messageOf } from './errors.js';

const PLATFORM = `${process.platform}-${process.arch}`;
const PACKAGES: Readonly<Record<string, string>> = {
  'linux-x64': 'shardline-linux-x64-gnu',
  'linux-arm64': 'shardline-linux-arm64-gnu',
  'darwin-arm64': 'shardline-darwin-arm64',
};
const FROM_SOURCE = 'install Rust from https://rustup.rs, and then Shardline from its git URL, which builds it';

const require = createRequire(import.meta.url);
const root = fileURLToPath(new URL('../..', import.meta.url));
const versionOf = (manifest: string): string => (require(manifest) as { version: string }).version;

function builtInPlace(): string | undefined {
  const folder = join(root, 'native');
  const isOurs = (name: string) => name.startsWith(`shardline.${PLATFORM}`) && name.endsWith('.node');
  const name = existsSync(folder) ? readdirSync(folder).find(isOurs) : undefined;
  return name && join(folder, name);
}

/** A report takes a while to make, so only a failure asks for one. */
function lacksGlibc(): boolean {
  if (process.platform !== 'linux') return false;
  const { header } = process.report.getReport() as { header: { glibcVersionRuntime?: string } };
  return header.glibcVersionRuntime === undefined;
}

function unsupported(platform: string): AddonError {
  const supported = 'Linux with glibc on x64 and arm64, and macOS on arm64';
  const fix = process.platform === 'win32' ? 'On Windows, run it in WSL 2' : `Use one of those, or ${FROM_SOURCE}`;
  return new AddonError(`Shardline has no binary for ${platform}, only for ${supported}. ${fix}`);
}

function missing(name: string, version: string): AddonError {
  if (existsSync(join(root, 'Cargo.toml')))
    return new AddonError(`Shardline is not built for ${PLATFORM}. Run \`npm run build\` in ${root}`);
  if (lacksGlibc()) return unsupported(`${PLATFORM} without glibc, such as Alpine`);
  return new AddonError(
    `Shardline's binary is missing: ${name}@${version} is not installed. Install it beside shardline. ` +
      'npm leaves it out under --omit=optional, and node_modules cannot be copied between platforms',
  );
}

function prebuilt(): string {
  const name = PACKAGES[PLATFORM];
  if (!name) throw unsupported(PLATFORM);
  const version = versionOf('../../package.json');
  let path: string;
  try {
    path = require.resolve(name);
  } catch {
    throw missing(name, version);
  }
  const found = versionOf(`${name}/package.json`);
  if (found !== version)
    throw new AddonError(`Shardline ${version} found ${name} ${found}. Install ${name}@${version}`);
  return path;
}

export const ADDON_PATH: string = builtInPlace() ?? prebuilt();

export function loadAddon(): Record<string, unknown> {
  try {
    return require(ADDON_PATH) as Record<string, unknown>;
  } catch (cause) {
    if (lacksGlibc()) throw unsupported(`${PLATFORM} without glibc, such as Alpine`);
    const fix = `Delete node_modules and install again on this machine. If that fails too, ${FROM_SOURCE}`;
    throw new AddonError(`Shardline's binary does not load: ${messageOf(cause)}. ${fix}`, { cause });
  }
}
