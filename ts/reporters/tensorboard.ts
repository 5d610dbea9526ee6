import { mkdirSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { Appender } from './appender.js';
import { type Histogram, openingRecords, type Summary, summaryRecord } from './event-records.js';
import type { EvalMetrics, Figures, StepMetrics } from './events.js';
import { balanceOf, type Load, relativeLoad } from './expert-balance.js';
import { figuresIn } from './figures.js';

const PREFIX = 'events.out.tfevents.';
const BUCKETS = 30;

const now = (): number => Date.now() / 1000;

function histogramOf(load: Load): Histogram {
  const layers = relativeLoad(load);
  const max = Math.max(...layers.map((layer) => Math.max(...layer)));
  const counts = new Array<number>(BUCKETS).fill(0);
  let [min, sum, sumOfSquares] = [max, 0, 0];
  for (const layer of layers) {
    for (const value of layer) {
      const bucket = value === max ? BUCKETS - 1 : Math.floor((value / max) * BUCKETS);
      counts[bucket] = (counts[bucket] ?? 0) + 1;
      min = Math.min(min, value);
      sum += value;
      sumOfSquares += value * value;
    }
  }
  // Drawing starts at `min`, so the empty buckets below it would run backwards.
  const first = counts.findIndex((count) => count > 0);
  const limits = counts.map((_, bucket) => (max * (bucket + 1)) / BUCKETS);
  return { min, max, sum, sumOfSquares, limits: limits.slice(first), counts: counts.slice(first) };
}

function expertSummary(load: Load): Summary {
  const { worstImbalance, meanImbalance, idleShare } = balanceOf(load);
  return {
    'experts/worst_imbalance': worstImbalance,
    'experts/mean_imbalance': meanImbalance,
    'experts/idle_share': idleShare,
    'experts/relative_load': histogramOf(load),
  };
}

const tagged = (prefix: string, metrics: Figures): Summary =>
  Object.fromEntries(figuresIn(metrics).map(([name, value]) => [`${prefix}/${name}`, value]));

/** Named as by transformers, so that runs of both share a chart. */
export function stepSummary(metrics: StepMetrics): Summary {
  const { loss, lr, gradNorm, tokensPerSecond, seconds, peakMemory, expertLoad } = metrics;
  return {
    'train/loss': loss,
    ...tagged('train', metrics),
    'train/learning_rate': lr,
    'train/grad_norm': gradNorm,
    'speed/tokens_per_second': tokensPerSecond,
    'speed/seconds_per_step': seconds,
    'memory/peak_gib': peakMemory && peakMemory / 2 ** 30,
    ...(expertLoad && expertSummary(expertLoad)),
  };
}

export function evaluationSummary(metrics: EvalMetrics): Summary {
  const { loss, sources = [] } = metrics;
  const bySource = Object.fromEntries(sources.map((source) => [`eval/${source.name}_loss`, source.loss]));
  return { 'eval/loss': loss, ...tagged('eval', metrics), ...bySource };
}

function newFileIn(folder: string): string {
  mkdirSync(folder, { recursive: true });
  // Files are read in the order of their names, and this host's clock may be behind the last one's.
  const names = readdirSync(folder).filter((name) => name.startsWith(PREFIX));
  const taken = names.map((name) => Number.parseInt(name.slice(PREFIX.length), 10) || 0);
  return join(folder, `${PREFIX}${Math.max(Math.floor(now()), ...taken.map((time) => time + 1))}.shardline`);
}

/**
 * The event file of one start of a run. A TensorBoard that is watching never reads a file's beginning again, so old
 * files stay as they are, and the new one replaces the steps that are taken again.
 */
export class EventFile {
  readonly #records: Uint8Array[];
  #file: Appender | undefined;

  constructor(
    readonly folder: string,
    firstStep: number,
  ) {
    this.#records = [openingRecords(now(), firstStep)];
    try {
      this.write();
    } catch {
      // The next write says why.
    }
  }

  /** Writes the events that wait. Like the methods that add one, it throws if it cannot, and they wait on. */
  write(): void {
    this.#file ??= new Appender(newFileIn(this.folder));
    for (const records of this.#records.splice(0)) this.#file.add(records);
    this.#file.write();
  }

  addStep(metrics: StepMetrics): void {
    this.#add(metrics.step, stepSummary(metrics));
  }

  addEvaluation(metrics: EvalMetrics): void {
    this.#add(metrics.step, evaluationSummary(metrics));
  }

  #add(step: number, summary: Summary): void {
    this.#records.push(summaryRecord(now(), step, summary));
    this.write();
  }
}
