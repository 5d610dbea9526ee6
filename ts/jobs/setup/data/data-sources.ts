// From the entries of --data and --eval-data to local paths, each with the options that it is read with.
import { isHubData, resolveDataset, revisionIn } from '../../../hub/datasets.js';
import type { FetchOptions } from '../../../hub/repository.js';
import { option } from '../../../native/index.js';
import { type DataEntry, type DataSettings, dataEntries, type SourceSettings } from '../../../options/data-options.js';
import { badOption } from '../../../options/parse-options.js';
import { isRecord } from '../../../support/files.js';

/** Data to train on, or held-out data, which has other splits by default. */
export type Purpose = 'data' | 'evalData';

export type RunDataSettings = DataSettings & { readonly evalData?: DataEntry[]; readonly evalDataSplit?: string };

const DEFAULT_SPLITS = { data: ['train'], evalData: ['validation', 'test'] };
const HUB_FLAGS: Record<string, readonly Purpose[]> = {
  dataSplit: ['data'],
  evalDataSplit: ['evalData'],
  dataSubset: ['data', 'evalData'],
  dataRevision: ['data', 'evalData'],
};
const HUB_KEYS = ['split', 'subset', 'revision', 'commit'] as const;

const asSource = (entry: DataEntry): SourceSettings => (typeof entry === 'string' ? { path: [entry] } : entry);
const isOnHub = (entry: DataEntry): boolean => asSource(entry).path.some(isHubData);

export const isPlainPath = (entry: DataEntry): entry is string => typeof entry === 'string' && !isOnHub(entry);

/** The flags for data on the Hub that are given without any. The options need not have been checked. */
export function idleHubFlags(options: Readonly<Record<string, unknown>>): string[] {
  const isUsed = (name: string, purpose: Purpose) =>
    (dataEntries.safeParse(options[purpose]).data ?? []).filter(isOnHub).some((entry) => {
      const own = revisionIn(asSource(entry).path.join());
      return name !== 'dataRevision' || own === undefined || own === options[name];
    });
  const idle = Object.entries(HUB_FLAGS).filter(
    ([name, purposes]) => options[name] !== undefined && !purposes.some((purpose) => isUsed(name, purpose)),
  );
  return idle.map(([name]) => name);
}

export function checkHubFlags(settings: RunDataSettings): void {
  const [name] = idleHubFlags(settings);
  if (name === undefined) return;
  if (name === 'dataRevision' && [...settings.data, ...(settings.evalData ?? [])].some(isOnHub))
    throw badOption(
      `the path names another revision than ${option('dataRevision')}; leave out the flag, or the @REVISION`,
    );
  const data = option(name === 'evalDataSplit' ? 'evalData' : 'data');
  throw badOption(`${option(name)} is for ${data} hf://datasets/OWNER/NAME; for files, name those that you want`);
}

/** The entries as objects. One on the Hub takes from the flags what it does not say itself. */
export function sourcesOf(settings: RunDataSettings, purpose: Purpose): SourceSettings[] {
  const split = purpose === 'data' ? settings.dataSplit : settings.evalDataSplit;
  return (settings[purpose] ?? []).map((entry) => {
    const source = asSource(entry);
    const named = source.path.join(', ');
    if (isOnHub(source) && source.path.length > 1)
      throw badOption(`the source ${named} has data on the Hub among several paths; give each an entry of its own`);
    const idle = HUB_KEYS.find((key) => source[key] !== undefined);
    if (idle && !isOnHub(source))
      throw badOption(`the ${idle} of ${named} is for data on the Hub; leave it out, and name the files that you want`);
    if (!isOnHub(source)) return source;
    const { subset = settings.dataSubset, revision = revisionIn(named) ?? settings.dataRevision } = source;
    // A run's options may come back as a config, with another revision than their commit stood for.
    const commit = (source.commitOf ?? source.revision) === revision ? source.commit : undefined;
    return { ...source, split: source.split ?? split, subset, revision, commit };
  });
}

/** Downloads a source that is on the Hub. */
export async function locate(
  { path, split, subset, revision, commit }: SourceSettings,
  purpose: Purpose,
  options: FetchOptions,
): Promise<{ files: readonly string[]; commit?: string }> {
  const [first = ''] = path;
  if (!isHubData(first)) return { files: path };
  const defaultSplits = DEFAULT_SPLITS[purpose];
  return await resolveDataset(first, { ...options, split, subset, revision: commit ?? revision, defaultSplits });
}

/** The commit that an earlier start recorded for this source: in the same entry, or else in one like it. */
function commitIn(stored: unknown, { path, revision }: SourceSettings, at: number): string | undefined {
  const entries = Array.isArray(stored) ? [stored[at], ...stored].filter(isRecord) : [];
  const same = entries.find((entry) => String(entry.path) === String(path) && entry.commitOf === revision);
  return typeof same?.commit === 'string' ? same.commit : undefined;
}

/**
 * Downloads the data on the Hub, and writes each commit into its entry, for all ranks to read and the run to record.
 * A resume gives the options of its run as `earlier`, and goes on with their commits.
 */
export async function withCommits<Settings extends RunDataSettings>(
  settings: Settings,
  earlier: Record<string, unknown> | undefined,
  options: FetchOptions,
): Promise<Settings> {
  checkHubFlags(settings);
  const pinned: { [P in Purpose]?: DataEntry[] } = {};
  for (const purpose of ['data', 'evalData'] as const) {
    const entries = settings[purpose];
    if (!entries?.some(isOnHub)) continue;
    pinned[purpose] = [];
    for (const [at, source] of sourcesOf(settings, purpose).entries()) {
      const wanted = { ...source, commit: source.commit ?? commitIn(earlier?.[purpose], source, at) };
      const { commit } = await locate(wanted, purpose, options);
      // The flags stay out of the entry, where they would win over later ones.
      pinned[purpose].push({ ...asSource(entries[at] as DataEntry), commit, commitOf: source.revision });
    }
  }
  return { ...settings, ...pinned };
}

/** What evaluation calls each source. No two get the same name. */
export function namesOf(sources: readonly SourceSettings[]): string[] {
  const names = sources.map(
    ({ name, path, subset, split }) => name ?? [path.join(', '), subset, split].filter(Boolean).join(' '),
  );
  return names.map((name, at) => (names.indexOf(name) === names.lastIndexOf(name) ? name : `${name} (${at + 1})`));
}
