// What an objective has measured, in files of the run's folder. They only save time: what is lost is measured again.
import { createHash } from 'node:crypto';
import { appendFileSync, mkdirSync, rmSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { z } from 'zod';
import { messageOf } from '../../native/index.js';
import type { KeptValues, Measured } from '../../objectives/measure.js';
import { isFile, readText, withIoErrors } from '../../support/files.js';
import type { RunFolder } from '../run-folder.js';

const MEASURED_FOLDER = 'measured';
const LINE = z.array(z.tuple([z.int().nonnegative(), z.array(z.number())]));

/** Nothing of a line that a kill has cut short, or that has a value which was not finite. */
function valuesIn(line: string): Measured[] {
  try {
    return LINE.parse(JSON.parse(line));
  } catch {
    return [];
  }
}

/** Collective. `inputs` are all that decide the values. A run that is not resumed takes nothing over. */
export function keptIn(folder: RunFolder, name: string, inputs: unknown, resumes: boolean): KeptValues {
  const key = createHash('sha256').update(JSON.stringify(inputs)).digest('hex').slice(0, 16);
  const path = join(folder.path, MEASURED_FOLDER, `${name}-${key}.jsonl`);
  let writes = folder.group.rank === 0;
  return {
    read: () =>
      folder.onFirstRank('measured values', () => {
        if (!isFile(path)) return [];
        if (resumes) return readText(path).split('\n').flatMap(valuesIn);
        withIoErrors(`remove ${path}`, () => rmSync(path));
        return [];
      }),
    add(values) {
      if (!writes) return;
      try {
        mkdirSync(dirname(path), { recursive: true });
        // The break comes first, to end whatever a kill has left.
        appendFileSync(path, `\n${JSON.stringify(values)}`);
      } catch (error) {
        writes = false;
        folder.report({ type: 'warning', message: `a resume will measure the ${name} again: ${messageOf(error)}` });
      }
    },
  };
}
