// From the option `objective` to an objective, in whichever process a rank has.

import { createHash } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { option } from '../native/index.js';
import { badInput } from '../support/bad-input.js';
import { isFile } from '../support/files.js';
import { importUserModule, isMainScript } from '../support/user-module.js';
import { distill } from './built-in/distill.js';
import { dpo } from './built-in/dpo.js';
import { grpo } from './built-in/grpo.js';
import { reward } from './built-in/reward.js';
import { sft } from './built-in/sft.js';
import { checkObjective, isObjective, type Objective } from './objective.js';
import type { ObjectiveSettings } from './settings.js';

export type { ObjectiveSettings };

/** What a resume, and the ranks among themselves, compare. */
export interface ObjectiveIdentity {
  readonly name: string;
  /** A hash of its source, unless it is built in. */
  readonly code: string | null;
  /** By their options, hashes of the other models that it runs. */
  readonly models?: Readonly<Record<string, string>>;
  /** Likewise of its rewards and tools, which a resume may have mended. */
  readonly calls?: Readonly<Record<string, string>>;
}

const BUILT_IN = new Map<string, (settings: ObjectiveSettings) => Objective>([
  ['sft', sft],
  ['dpo', dpo],
  ['grpo', grpo],
  ['reward', reward],
  ['distill', distill],
]);

export const isBuiltIn = ({ objective = 'sft' }: ObjectiveSettings): boolean => BUILT_IN.has(objective);

/** The values that this process has given to jobs, by their specifiers. One with a path stays until it is checked. */
const given = new Map<string, Objective>();
let numbered = 0;
const VALUE_SPECIFIER = / \(value \d+\)$/;

/** A rank that imported the program itself would run it again. */
const pathOf = ({ module }: Objective): string | undefined =>
  module?.startsWith('file:') && !isMainScript(module) ? fileURLToPath(module) : undefined;

/** Options travel to ranks and into files as plain data, so a value goes by its module's path, or else by a number. */
export function specifierOf(objective: string | Objective): string {
  if (typeof objective === 'string') return objective;
  const path = pathOf(objective);
  const known = [...given].find(([, value]) => value === objective)?.[0];
  const specifier = known ?? (path && !given.has(path) ? path : `${objective.name} (value ${++numbered})`);
  given.set(specifier, objective);
  return specifier;
}

async function importObjective(specifier: string): Promise<Objective> {
  if (VALUE_SPECIFIER.test(specifier)) {
    const problem = `the objective "${specifier.replace(VALUE_SPECIFIER, '')}" is a value that the ranks' own processes cannot import`;
    const fix = 'Make it the default export of a module of its own, with `module: import.meta.url`';
    throw badInput(`${problem}. ${fix}, or run a single rank with \`inProcess: true\``);
  }
  const expected = given.get(specifier);
  given.delete(specifier);
  if (!isFile(specifier)) {
    const names = [...BUILT_IN.keys()].join(', ');
    throw badInput(
      `${option('objective')} is ${JSON.stringify(specifier)}, but must be ${names}, or the path of a module that exists`,
    );
  }
  const { default: found } = await importUserModule(specifier, 'objective');
  const fix = 'end it with `export default defineObjective({ name, unit, loss })`';
  if (!isObjective(found)) throw badInput(`the default export of ${specifier} is not an objective; ${fix}`);
  if ((expected ?? found) === found) return found;
  throw badInput(`the objective that was given is not the default export of its module, ${specifier}; give that one`);
}

export async function loadObjective(settings: ObjectiveSettings): Promise<Objective> {
  const { objective: specifier = 'sft', labelSmoothing } = settings;
  const builtIn = BUILT_IN.get(specifier);
  if (builtIn && labelSmoothing && specifier !== 'sft')
    throw badInput(`${option('labelSmoothing')} has no effect with ${option('objective')} ${specifier}; it is for sft`);
  if (builtIn) return builtIn(settings);
  const objective = (VALUE_SPECIFIER.test(specifier) && given.get(specifier)) || (await importObjective(specifier));
  checkObjective(objective);
  if (!labelSmoothing) return objective;
  const fix = "leave it out, and have the objective pass it to its microbatch's crossEntropy";
  throw badInput(
    `${option('labelSmoothing')} belongs to supervised tuning, which "${objective.name}" replaces; ${fix}`,
  );
}

export function identityOfObjective(
  objective: Objective,
  { objective: specifier = 'sft' }: ObjectiveSettings,
): ObjectiveIdentity {
  const { name, prepare, sample, loss } = objective;
  if (BUILT_IN.has(specifier)) return { name, code: null };
  const source = VALUE_SPECIFIER.test(specifier) ? [prepare, sample, loss].join() : readFileSync(specifier);
  return { name, code: createHash('sha256').update(source).digest('hex') };
}
