import { appendFileSync, existsSync, mkdirSync, statSync, writeFileSync } from 'node:fs';
import { hostname } from 'node:os';
import { join } from 'node:path';
import { exchangeJson } from '../distributed/exchange-json.js';
import type { Group } from '../distributed/group.js';
import type { Parameter } from '../nn/parameter.js';
import { withIoErrors } from '../records/files.js';
import type { StepMetrics } from './events.js';
import { badOption, type TrainSettings } from './options.js';

const RUN_FILE = 'run.json';
const METRICS_FILE = 'metrics.jsonl';
const MODEL_FOLDER = 'model';

/** Refuses a folder whose content a new run would overwrite. */
export function checkUnused(out: string): void {
  if (existsSync(out) && !statSync(out).isDirectory()) throw badOption(`--out ${out} is a file; give a folder`);
  const taken = [RUN_FILE, METRICS_FILE, MODEL_FOLDER].find((name) => existsSync(join(out, name)));
  if (taken) throw badOption(`${out} holds a run already (it has ${taken}); give another --out, or remove it`);
}

/** The files of a run. Every rank calls these methods, and rank 0 writes. */
export class RunFolder {
  readonly model: string;

  constructor(
    readonly path: string,
    readonly group: Group,
  ) {
    this.model = join(path, MODEL_FOLDER);
  }

  start(options: TrainSettings, parameters: readonly Parameter[]): void {
    const { group } = this;
    const held = parameters.reduce((total, { region }) => total + region.length, 0);
    const ranks = exchangeJson(group, 'the ranks of a run', {
      rank: group.rank,
      host: hostname(),
      pid: process.pid,
      parameters: held,
    });
    const run = { options, device: 'cpu', transport: group.transport, expertParallel: options.expertParallel, ranks };
    this.#write(RUN_FILE, (path) => {
      mkdirSync(this.path, { recursive: true });
      writeFileSync(path, `${JSON.stringify(run, null, 2)}\n`);
    });
  }

  appendMetrics(metrics: StepMetrics): void {
    this.#write(METRICS_FILE, (path) => appendFileSync(path, `${JSON.stringify(metrics)}\n`));
  }

  #write(name: string, write: (path: string) => void): void {
    const path = join(this.path, name);
    if (this.group.rank === 0) withIoErrors(`write ${path}`, () => write(path));
  }
}
