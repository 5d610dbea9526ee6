// Checks that calls and reasoning are read back, and results are added, under each of some chat templates.
// Usage: node __test__/scripts/check-dialogues.js TEMPLATE.jinja...
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { basename, join } from 'node:path';
import { roundTrips, tokenizerFor } from '../text/dialogues.js';

const folder = mkdtempSync(join(tmpdir(), 'shardline-dialogues-'));
for (const file of process.argv.slice(2)) {
  const source = readFileSync(file, 'utf8');
  try {
    const { passed, faults } = roundTrips(source, tokenizerFor(source, folder));
    console.log(
      `${basename(file)}: ${faults.length > 0 ? `DIFFERS\n  ${faults.join('\n  ')}` : `reads ${passed.join(', ')}`}`,
    );
    if (faults.length > 0) process.exitCode = 1;
  } catch (error) {
    if (error.code !== 'input') throw error;
    console.log(`${basename(file)}: refused, as ${error.message.split('. ')[0]}`);
  }
}
rmSync(folder, { recursive: true });
