// Ranks that a cluster's launcher starts each read their own flags and files, so they check that those are the same.
import { randomUUID } from 'node:crypto';
import { mkdirSync, readdirSync, rmSync, writeFileSync } from 'node:fs';
import { hostname } from 'node:os';
import { join } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import { shareResults } from '../../distributed/job/all-or-none.js';
import { exchangeJson } from '../../distributed/job/exchange-json.js';
import type { Group } from '../../distributed/job/group.js';
import { clusterSeat } from '../../distributed/job/seat.js';
import { option } from '../../native/index.js';
import { TRAIN_SCHEMA } from '../../options/commands.js';
import { namesWhere } from '../../options/declaration.js';
import type { EvalSettings } from '../../options/options.js';
import { badOption } from '../../options/parse-options.js';
import type { Identity } from '../../run/checkpoints/checkpoint-state.js';
import { isFolder, withIoErrors } from '../../support/files.js';

/** A network file system may take a moment to show a new file. */
const [PROBE_ATTEMPTS, PROBE_PAUSE_MILLISECONDS] = [20, 250];

const isClustered = (group: Group): boolean => group.size > 1 && clusterSeat() !== undefined;

/** Throws at the first field in which some rank differs from rank 0. */
function checkAlike(byRank: readonly Record<string, unknown>[], describe: (name: string) => string, fix: string): void {
  const [first = {}] = byRank;
  const shown = (value: unknown): string => JSON.stringify(value) ?? 'not set';
  for (const [rank, fields] of byRank.entries()) {
    const name = Object.keys({ ...first, ...fields }).find((key) => shown(first[key]) !== shown(fields[key]));
    if (name)
      throw badOption(
        `${describe(name)} is ${shown(first[name])} on rank 0, but ${shown(fields[name])} on rank ${rank}; ${fix}`,
      );
  }
}

/** The settings on which ranks must agree. */
export function sharedSettings(settings: EvalSettings): Record<string, unknown> {
  const own = namesWhere(TRAIN_SCHEMA.shape, ({ perRank }) => perRank);
  return Object.fromEntries(Object.entries(settings).filter(([name]) => !own.includes(name)));
}

export function checkSameOptions(group: Group, kind: string, settings: EvalSettings): void {
  if (!isClustered(group)) return;
  const shared = sharedSettings(settings);
  const describe = (name: string): string => (name === 'kind' ? 'the command' : option(name));
  checkAlike(exchangeJson(group, 'the options', { kind, ...shared }), describe, 'give all ranks the same command');
}

export function checkSameInputs(group: Group, identify: () => Omit<Identity, 'flags'>): void {
  if (!isClustered(group)) return;
  const summaries = shareResults(group, 'the model and the data', () => {
    const { model, data, adapter } = identify();
    const brief = (hash: string | null): string | undefined => hash?.replace(/(\w{8})\w+/g, '$1');
    return {
      "the model's config": brief(model.config),
      "the model's weights": brief(model.weights),
      'the adapter': brief(adapter),
      'the data': `${data.examples} examples, ${data.tokens} tokens, ${brief(data.hash)}`,
    };
  });
  checkAlike(summaries, (name) => `the fingerprint of ${name}`, 'give all hosts the same files');
}

/** Each rank writes its own part of a checkpoint, so all must see one folder. */
export async function checkSharedFolder(group: Group, folder: string): Promise<void> {
  if (!isClustered(group)) return;
  const [name = ''] = shareResults(group, 'the probe of the folder', () => {
    const probe = `.probe-${randomUUID()}`;
    if (group.rank !== 0) return probe;
    withIoErrors(`write ${folder}`, () => {
      mkdirSync(folder, { recursive: true });
      writeFileSync(join(folder, probe), '');
    });
    return probe;
  });
  // Listing a folder makes NFS look again.
  const sees = (): boolean => isFolder(folder) && readdirSync(folder).includes(name);
  let blind: (string | null)[] = [];
  for (let attempt = 0; attempt < PROBE_ATTEMPTS && (attempt === 0 || blind.some(Boolean)); attempt++) {
    if (attempt > 0) await setTimeout(PROBE_PAUSE_MILLISECONDS);
    blind = shareResults(group, 'who sees the folder', () =>
      sees() ? null : `rank ${group.rank} on ${hostname()} does not see it at ${folder}`,
    );
  }
  if (group.rank === 0) rmSync(join(folder, name), { force: true });
  const problem = blind.find(Boolean);
  const fix = `use a shared file system, or ${option('checkpoints', false)}`;
  if (problem)
    throw badOption(`checkpoints need one ${option('out')} folder that all hosts share, but ${problem}; ${fix}`);
}
