// What decides the answers of `generate --data`, so that a resume does not put those of two models into one file.
import { writeFileSync } from 'node:fs';
import { z } from 'zod';
import type { PretrainedDecoder } from '../../models/pretrained.js';
import { option } from '../../native/index.js';
import { GENERATE_ROWS_SCHEMA } from '../../options/commands.js';
import { declarationsOf } from '../../options/declaration.js';
import type { EvalSettings } from '../../options/options.js';
import { badOption } from '../../options/parse-options.js';
import type { ChatSettings } from '../../run/chat-settings.js';
import { readIfValid } from '../../run/read-if-valid.js';
import { adapterIdentity, modelIdentity, shown } from '../../run/resume/identity.js';

/** Both by option: what its files hold, wherever they lie, and how the others were given. */
const ATTEMPT = z.object({ contents: z.record(z.string(), z.string()), flags: z.record(z.string(), z.string()) });
type Attempt = z.output<typeof ATTEMPT>;

/** The rows that are kept are compared one by one, so the data may move, and a later row may be mended. */
const NO_FLAGS = ['model', 'revision', 'adapter', 'chatTemplate', 'data', 'dataRevision', 'out', 'resume'];

export const attemptFileOf = (partial: string): string => `${partial}.options`;

export function attemptOf(settings: EvalSettings & ChatSettings, decoder: PretrainedDecoder): Attempt {
  const { config, weights } = modelIdentity(decoder, settings.model, true);
  const flags = declarationsOf(GENERATE_ROWS_SCHEMA.shape)
    .filter(([name, { role }]) => role !== 'layout' && !NO_FLAGS.includes(name))
    .map(([name]) => [name, shown(Reflect.get(settings, name))]);
  const [adapter, chatTemplate] = [adapterIdentity(settings.adapter) ?? '', settings.templateSource ?? ''];
  return { contents: { model: `${config} ${weights}`, adapter, chatTemplate }, flags: Object.fromEntries(flags) };
}

export function writeAttempt(partial: string, attempt: Attempt): void {
  writeFileSync(attemptFileOf(partial), JSON.stringify(attempt), { flush: true });
}

export function checkSameAttempt(partial: string, now: Attempt): void {
  const before = readIfValid(attemptFileOf(partial), ATTEMPT);
  if (!before) {
    const cause = `${attemptFileOf(partial)}, which says how ${partial} was made, is missing or damaged`;
    throw badOption(`cannot resume: ${cause}; remove ${partial}, or give another ${option('out')}`);
  }
  const changed = (part: keyof Attempt): string[] =>
    Object.keys(before[part]).filter((name) => before[part][name] !== now[part][name]);
  const changes = [
    ...changed('contents').map((name) => `the ${option(name)} is another`),
    ...changed('flags').map((name) => `${option(name)} was ${before.flags[name]}, and is ${now.flags[name]}`),
  ];
  if (changes.length > 0)
    throw badOption(`cannot resume: ${changes.join('; ')}. Give the options as before, or remove ${partial}`);
}
