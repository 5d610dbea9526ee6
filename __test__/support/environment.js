// Ava loads this before each test file. It sets the variables of its tests, and of the processes that they start.
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

// The user's cache is left alone.
const folder = mkdtempSync(join(tmpdir(), 'shardline-tokens-'));
process.env.SHARDLINE_TOKEN_CACHE = folder;
process.on('exit', () => rmSync(folder, { recursive: true, force: true }));

// This process has read them. Its children reach no network, and parsing them would be a sixth of each one's start.
delete process.env.NODE_EXTRA_CA_CERTS;

// Tests report to no tracker of the user's, and their servers have no key of the user's.
for (const name of Object.keys(process.env)) if (/^(MLFLOW_|SHARDLINE_API_KEY$)/.test(name)) delete process.env[name];
