// An objective's loss and figures over a whole data set.
import type { SourceRange } from '../data/examples.js';
import type { BatchItem, Examples } from '../data/index.js';
import { examplesIn } from '../data/mixture.js';
import { type CutOptions, dealWaves, type Wave, wavesOfAll } from '../data/waves.js';
import type { Objective } from '../objectives/objective.js';
import type { PreparedObjective } from '../objectives/prepared.js';
import { asDataSet, sumsOfSamples } from '../objectives/samples.js';
import { addTerms, checkFigureName, figuresOf, type Sums } from '../objectives/sums.js';
import type { EvalSettings } from '../options/options.js';
import type { EvalResult, Score, SourceMetrics } from '../reporters/events.js';
import type { RankTask } from '../run/rank-task.js';
import { noGrad, scope } from '../tensor/index.js';
import { placesOf, weightClauses, withBadLoss } from './non-finite.js';

export const SAMPLED_AT_ONCE = 64;

/** All ranks call these at the same points. */
interface ScoreHooks {
  betweenWaves(): Promise<void>;
  /** Told once where the loss is not finite. */
  onFault(fault: string): void;
}

/** Sums over the examples of all ranks. */
class Totals {
  sums: Sums = { loss: 0 };
  count = 0;
  examples = 0;

  get isFinite(): boolean {
    return Number.isFinite(this.sums.loss);
  }

  addPart({ size, known = { sums: {}, count: 0 } }: Part): void {
    this.sums = addTerms(this.sums, Object.keys(known.sums), Object.values(known.sums));
    this.count += known.count;
    this.examples += size;
  }

  scoreOf(objective: Objective): Score {
    const { sums, count, examples } = this;
    const [loss, figures] = [(sums.loss ?? 0) / count, figuresOf(sums, count)];
    const further = objective.summarize?.({ loss, ...figures }) ?? {};
    Object.keys(further).forEach(checkFigureName);
    return { loss, ...further, tokens: sums.targets ?? count, examples, ...figures } as Score;
  }
}

export function addWave(prepared: PreparedObjective, wave: Wave, examples: Examples, totals: readonly Totals[]): void {
  const { loss, terms, keys } = prepared.lossOf(wave[prepared.mesh.batches.rank] ?? [], examples, {
    isTraining: false,
  });
  const values = terms.toArray();
  for (const total of totals) {
    total.sums = addTerms(total.sums, keys, values);
    total.count += Number(loss.count);
  }
}

/** Some of a source's examples, as waves that point into `examples`: all the data, or else samples. */
interface Part {
  readonly size: number;
  readonly waves: readonly Wave[];
  readonly examples: Examples;
  /** What samples add without being run. */
  readonly known?: { readonly sums: Sums; readonly count: number };
}

async function* partsOf(
  prepared: PreparedObjective,
  all: Examples,
  source: SourceRange,
  cut: CutOptions,
): AsyncGenerator<Part> {
  const ranks = prepared.mesh.batches.size;
  const itemAt = (at: number): BatchItem => ({ index: source.start + at, id: source.start + at });
  if (!prepared.objective.sample) {
    for (const wave of wavesOfAll(examplesIn(all, source), ranks, cut)) {
      const waves = [wave.map((items) => items.map(({ index }) => itemAt(index)))];
      yield { size: wave.flat().length, waves, examples: all };
    }
    return;
  }
  for (let first = 0; first < source.length; first += SAMPLED_AT_ONCE) {
    const size = Math.min(SAMPLED_AT_ONCE, source.length - first);
    const prompts = Array.from({ length: size }, (_, at) => itemAt(first + at));
    const samples = await prepared.sample(prompts, all, { step: 0, microBatchTokens: cut.microBatchTokens });
    const { examples, items } = asDataSet(samples.examples, prompts, all);
    const known = { sums: sumsOfSamples(samples), count: samples.leftOut ?? 0 };
    yield { size, waves: dealWaves(items, examples, ranks, cut), examples, known };
  }
}

function faultIn(prepared: PreparedObjective, given: readonly BatchItem[], examples: Examples): string {
  const items = given.toSorted((a, b) => a.index - b.index);
  const bad = withBadLoss(prepared, items, examples, false);
  const where = `loss is not finite, first on ${placesOf(bad.length > 0 ? bad : items, examples)}`;
  return [where, ...weightClauses(prepared)].join('; ');
}

/** Uses each example once, whatever the number of ranks and the sources' weights. */
export async function scoreExamples(
  prepared: PreparedObjective,
  all: Examples,
  { settings, report }: RankTask<EvalSettings>,
  { betweenWaves, onFault }: ScoreHooks,
): Promise<EvalResult> {
  const { sources = [{ name: '', start: 0, length: all.length }] } = all;
  const total = new Totals();
  const bySource: SourceMetrics[] = [];
  const { model } = prepared.model;
  const { training } = model;
  model.train(false);
  try {
    for (const source of sources) {
      const ofSource = new Totals();
      for await (const part of partsOf(prepared, all, source, settings)) {
        const { waves, examples } = part;
        for (const wave of waves) {
          if (total.examples > 0 || wave !== waves[0]) await betweenWaves();
          const wasFinite = total.isFinite;
          scope(() => noGrad(() => addWave(prepared, wave, examples, [total, ofSource])));
          if (wasFinite && !total.isFinite) onFault(faultIn(prepared, wave.flat(), examples));
        }
        for (const totals of [total, ofSource]) totals.addPart(part);
        report({ type: 'evaluating', done: total.examples, examples: all.length });
      }
      if (ofSource.count > 0) bySource.push({ name: source.name, ...ofSource.scoreOf(prepared.objective) });
    }
  } finally {
    model.train(training);
  }
  return { ...total.scoreOf(prepared.objective), ...(sources.length > 1 && { sources: bySource }) };
}
