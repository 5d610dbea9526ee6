// Finds or makes the record of a run, and gives it the run's parameters.
import { randomUUID } from 'node:crypto';
import { renameSync, writeFileSync } from 'node:fs';
import { isRecord, readJsonObject } from '../../support/files.js';
import { type MlflowClient, MlflowError } from './client.js';
import type { TrackedRun } from './tracker.js';

/** Marks a record as ours, in case the answer with its id was lost. */
const TAG = 'shardline.run';
const MOST_PARAMETERS = 100;
/** Older servers take no more. */
const MOST_CHARACTERS = 500;

interface Pair {
  readonly key: string;
  readonly value: string;
}

export interface MlflowRun {
  readonly info: { run_id: string; experiment_id: string; status?: string; lifecycle_stage?: string };
  /** A metric is there with its last step. */
  readonly data?: { readonly metrics?: { key: string; step?: number | string }[]; readonly params?: Pair[] };
}

interface Stored {
  readonly tag: string;
  readonly fingerprint: string;
  /** Set before a record is asked for. */
  readonly isAsked?: true;
  readonly runId?: string;
}

const pairsOf = (fields: object): Pair[] =>
  Object.entries(fields).flatMap(([key, value]) => {
    const text = typeof value === 'string' ? value : JSON.stringify(value ?? undefined);
    return text === undefined ? [] : { key, value: text.slice(0, MOST_CHARACTERS).toWellFormed() };
  });

function givenTags(): Pair[] {
  try {
    const tags: unknown = JSON.parse(process.env.MLFLOW_TAGS || '{}');
    if (isRecord(tags)) return pairsOf(tags);
  } catch {
    // As for any other value.
  }
  throw new MlflowError('MLFLOW_TAGS must be a JSON object');
}

function storedFor({ file, start, fingerprint }: TrackedRun): Stored {
  try {
    const stored = readJsonObject(file);
    const goesOn = start === 'resumed' || (start === 'restarted' && stored.fingerprint === fingerprint);
    if (goesOn && /^[\w-]+$/.test(String(stored.tag ?? ''))) return stored as unknown as Stored;
  } catch {
    // The run has no record yet.
  }
  return { tag: randomUUID(), fingerprint };
}

export class RunRecord {
  readonly #tags = givenTags();
  #stored: Stored;

  constructor(
    readonly client: MlflowClient,
    readonly run: TrackedRun,
  ) {
    this.#stored = storedFor(run);
    // The id of an earlier run in this folder must not outlive this start, even if MLflow is never reached.
    this.#store({});
  }

  /** The record as it is now. One that was deleted, or is on another server, is made anew. */
  async open(): Promise<MlflowRun> {
    const given = process.env.MLFLOW_RUN_ID;
    const found = (await this.#get(this.#stored.runId)) ?? (given ? await this.#get(given) : await this.#create());
    if (!found) throw new MlflowError('it has no run with the id in MLFLOW_RUN_ID');
    if (found.info.run_id !== this.#stored.runId) this.#store({ runId: found.info.run_id });
    await this.#describe(found);
    return found;
  }

  async #get(id: string | undefined): Promise<MlflowRun | undefined> {
    const found = id ? await this.client.get<{ run: MlflowRun }>('runs/get', { run_id: id }) : undefined;
    return found?.run.info.lifecycle_stage === 'deleted' ? undefined : found?.run;
  }

  async #experiment(): Promise<string> {
    const { MLFLOW_EXPERIMENT_NAME: name, MLFLOW_EXPERIMENT_ID: id } = process.env;
    if (id || !name) return id || '0';
    type Experiment = { experiment_id: string };
    const found = await this.client.get<{ experiment: Experiment }>('experiments/get-by-name', {
      experiment_name: name,
    });
    return (found?.experiment ?? (await this.client.post<Experiment>('experiments/create', { name }))).experiment_id;
  }

  async #create(): Promise<MlflowRun> {
    const [{ client, run }, { tag, isAsked }, experiment_id] = [this, this.#stored, await this.#experiment()];
    const search = { experiment_ids: [experiment_id], filter: `tags.\`${TAG}\` = '${tag}'`, max_results: 1 };
    const [earlier] = (isAsked && (await client.post<{ runs?: MlflowRun[] }>('runs/search', search)).runs) || [];
    if (earlier) return earlier;
    this.#store({ isAsked: true });
    const named = this.#tags.find(({ key }) => key === 'mlflow.runName')?.value ?? run.name;
    const fields = { experiment_id, run_name: named, start_time: Date.now(), tags: [{ key: TAG, value: tag }] };
    return (await client.post<{ run: MlflowRun }>('runs/create', fields)).run;
  }

  /** A parameter can never change, so one that a resume has changed becomes a tag. */
  async #describe({ info: { run_id }, data }: MlflowRun): Promise<void> {
    const known = new Map(data?.params?.map(({ key, value = '' }) => [key, value]));
    const all = pairsOf(this.run.parameters);
    const params = all.filter(({ key }) => !known.has(key));
    const changed = all.filter(({ key, value }) => known.has(key) && known.get(key) !== value);
    const tags = [...this.#tags, ...changed.map(({ key, value }) => ({ key: `resumed.${key}`, value }))];
    for (const [field, pairs] of Object.entries({ params, tags }))
      while (pairs.length > 0)
        await this.client.post('runs/log-batch', { run_id, [field]: pairs.splice(0, MOST_PARAMETERS) });
  }

  #store(changes: Partial<Stored>): void {
    const [stored, draft] = [{ ...this.#stored, ...changes }, `${this.run.file}.partial`];
    writeFileSync(draft, `${JSON.stringify(stored)}\n`, { flush: true });
    renameSync(draft, this.run.file);
    this.#stored = stored;
  }
}
