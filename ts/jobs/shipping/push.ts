// What `shardline push` does: from a result's folder to one commit on the Hub.
import { statSync } from 'node:fs';
import { join } from 'node:path';
import { type RemoteModel, Uploader } from '../../hub/upload.js';
import { ADAPTER_CONFIG_FILE } from '../../models/adapters/config.js';
import { option } from '../../native/index.js';
import { PUSH_SCHEMA } from '../../options/commands.js';
import { badOption, parseOptions } from '../../options/parse-options.js';
import type { PushOptions } from '../../options/published.js';
import type { Reporter } from '../../reporters/events.js';
import { optionsOfRun } from '../../run/outcome.js';
import { isFolder, readJsonObject } from '../../support/files.js';
import { CARD_FILE, CARD_MARK, modelCard } from './model-card.js';
import { filesOf, isFileOf, kindOf, type ResultKind } from './pushed-files.js';
import { type HubBase, hubBaseOf, trainingFacts } from './training-facts.js';

/** What `pushToHub` gives. */
export interface PushResult {
  /** The paths in the repository that were written, or would be. */
  readonly files: readonly string[];
  /** The model card. */
  readonly card: string;
  /** The repository's page, unless this was a dry run. */
  readonly url?: string;
  /** The new commit, unless this was a dry run. */
  readonly commit?: string;
}

/** A run's folder stands for its result. */
function findResult(given: string): [folder: string, kind: ResultKind] {
  if (typeof given !== 'string' || !isFolder(given))
    throw badOption(`${given} is not a folder; give a model's, an adapter's or a run's`);
  const folders = optionsOfRun(given)
    ? ['adapter', 'model'].map((name) => join(given, name)).filter(isFolder)
    : [given];
  for (const folder of folders) {
    const kind = kindOf(folder);
    if (kind) return [folder, kind];
  }
  throw badOption(
    `${given} holds no model, adapter or GGUF file; for a checkpoint, or a run that is not finished, export it first`,
  );
}

function baseInConfig(adapter: string): HubBase | undefined {
  const { base_model_name_or_path: name, revision } = readJsonObject(join(adapter, ADAPTER_CONFIG_FILE));
  return hubBaseOf(name, revision);
}

/** The files of an earlier push that a loader would take together with the new ones. GGUF files stand alone. */
function leftovers(
  repo: string,
  { paths }: RemoteModel,
  kind: ResultKind,
  files: ReadonlyMap<string, unknown>,
): string[] {
  if (kind === 'gguf') return [];
  const [mark, other] = kind === 'model' ? [ADAPTER_CONFIG_FILE, 'an adapter'] : ['config.json', 'a whole model'];
  if (paths.includes(mark))
    throw badOption(
      `${repo} holds ${other}, which loaders would mix up with this ${kind}; give another ${option('repo')}`,
    );
  return paths.filter((path) => isFileOf(kind, path) && !files.has(path));
}

export async function pushToHub(given: string, options: PushOptions, report: Reporter): Promise<PushResult> {
  const { repo, public: isPublic, from, base: named, dryRun } = parseOptions(PUSH_SCHEMA, options);
  const note = (message: string): void => report({ type: 'note', message });
  const warn = (message: string): void => report({ type: 'warning', message });
  const [folder, kind] = findResult(given);
  const facts = isFolder(from ?? folder) ? trainingFacts(from ?? folder) : undefined;
  if (from !== undefined && !facts)
    throw badOption(`${option('from')} ${from} is not a run's folder, nor a checkpoint or a result in one`);
  if (!facts) warn(`the card cannot say how this was trained; give what it was exported from with ${option('from')}`);
  const base = named ? { id: named } : ((kind === 'adapter' ? baseInConfig(folder) : undefined) ?? facts?.base);
  if (!base && (kind === 'adapter' || (facts && !facts.fromScratch)))
    warn(`the upload names no base, since it is known only as a local folder; give its Hub id with ${option('base')}`);
  const { files, others } = filesOf(folder, kind, base);
  if (others.length > 0) note(`not uploading ${others.join(', ')}`);
  const card = modelCard(repo, kind, base, facts);
  if (dryRun) return { files: [...files.keys(), CARD_FILE], card };

  const totalBytes = [...files.values()].reduce(
    (sum, file) => sum + (file instanceof URL ? statSync(file) : file).size,
    0,
  );
  let bytes = 0;
  const onSent = (more: number): void => {
    bytes += more;
    report({ type: 'upload', bytes: Math.min(bytes, totalBytes), totalBytes });
  };
  await using hub = new Uploader(repo, { onWait: note, onSent });
  const remote = (await hub.find()) ?? (await hub.create(!isPublic));
  if (!remote.isPrivate && !isPublic)
    throw badOption(
      `${repo} is public; add ${option('public')} to publish this there, or give another ${option('repo')}`,
    );
  if (remote.isPrivate && isPublic)
    warn(`${repo} stays private, since its history would be published too; change that at ${hub.page}/settings`);
  const deleted = leftovers(repo, remote, kind, files);
  if (deleted.length > 0) note(`removing ${deleted.join(', ')}, of an earlier upload`);
  // Beside a model or an adapter, GGUF files are only a copy, and the card stays the original's.
  const isCopy = kind === 'gguf' && remote.paths.some((path) => path.endsWith('.safetensors'));
  const keepsCard =
    remote.paths.includes(CARD_FILE) && (isCopy || !(await hub.read(remote.commit, CARD_FILE)).includes(CARD_MARK));
  if (keepsCard) warn(`${repo} keeps its own ${CARD_FILE}; ${option('dryRun')} shows the card that it would get`);
  else files.set(CARD_FILE, new Blob([card]));

  const commit = await hub.commit({
    title: `Upload the ${kind} with Shardline`,
    parent: remote.commit,
    files,
    deleted,
  });
  report({ type: 'upload', bytes: totalBytes, totalBytes });
  note(`pushed to the ${remote.isPrivate ? 'private' : 'public'} repository ${repo}`);
  return { files: [...files.keys()], card, url: hub.page, commit };
}
