// A value for each sequence that a job will meet, computed before the job begins.
import type { BatchItem } from '../data/batches.js';
import type { Examples } from '../data/examples.js';
import { type CutOptions, dealWaves, type Wave, wavesOfAll } from '../data/waves.js';
import { addInOrder } from '../distributed/loss/counts.js';

/** An example's index, and a value for each of its sequences. */
export type Measured = readonly [index: number, values: readonly number[]];

/** Values that outlast a start. All ranks call both. */
export interface KeptValues {
  read(): Iterable<Measured>;
  add(values: readonly Measured[]): void;
}

export interface MeasuredData {
  readonly examples: Examples;
  /** The batches that the job will meet, which may repeat examples. By default it meets every example. */
  batches?(): Iterable<readonly BatchItem[]>;
  kept?(name: string): KeptValues;
}

/** Gives the values of a whole wave's examples. */
export type MeasureWave = (wave: Wave, examples: Examples) => number[][];

/** For each data set, the values by the examples' indices. */
export type MeasuredValues = ReadonlyMap<Examples, ReadonlyMap<number, readonly number[]>>;

export interface Measuring {
  readonly dataSets: readonly MeasuredData[];
  readonly ranks: number;
  readonly cut: CutOptions;
  /** Told how many examples there are to measure, if there are any. */
  begin(examples: number): void;
  /** All ranks call it after each wave. It may throw on all of them, to stop. */
  afterWave(done: number, examples: number): void | Promise<void>;
}

/** Each batch's examples that no earlier one had. */
function* firstMeetings(batches: Iterable<readonly BatchItem[]>, examples: number): Generator<BatchItem[]> {
  const met = new Set<number>();
  for (const batch of batches) {
    yield batch.filter(({ index }) => !met.has(index) && met.add(index));
    if (met.size === examples) return;
  }
}

/** They are training's own microbatches, so that the first step finds the very bits, on any device. */
function* wavesOf({ examples, batches }: MeasuredData, ranks: number, cut: CutOptions): Generator<Wave> {
  if (!batches) return yield* wavesOfAll(examples, ranks, cut);
  for (const batch of firstMeetings(batches(), examples.length)) yield* dealWaves(batch, examples, ranks, cut);
}

function countMissing({ examples, batches }: MeasuredData, known: ReadonlyMap<number, unknown>): number {
  if (!batches) return examples.length - known.size;
  let missing = 0;
  for (const batch of firstMeetings(batches(), examples.length))
    missing += batch.filter(({ index }) => !known.has(index)).length;
  return missing;
}

/** Collective. `keepAs` names values that are kept. */
export async function measureAll(
  { dataSets, ranks, cut, begin, afterWave }: Measuring,
  compute: MeasureWave,
  keepAs?: string,
): Promise<MeasuredValues> {
  const parts = dataSets.map((data) => {
    const kept = keepAs === undefined ? undefined : data.kept?.(keepAs);
    return { data, kept, known: new Map(kept?.read()) };
  });
  const total = addInOrder(parts.map(({ data, known }) => countMissing(data, known)));
  if (total > 0) begin(total);
  let done = 0;
  for (const { data, kept, known } of parts) {
    const isNew = ({ index }: BatchItem): boolean => !known.has(index);
    for (const dealt of wavesOf(data, ranks, cut)) {
      // A microbatch stays whole, since on a GPU its rows' bits depend on each other.
      const wave = dealt.map((items) => (items.some(isNew) ? items : []));
      if (wave.flat().length === 0) continue;
      const values = compute(wave, data.examples);
      const found = wave
        .flat()
        .flatMap((item, at): Measured[] => (isNew(item) ? [[item.index, values[at] ?? []]] : []));
      for (const one of found) known.set(...one);
      kept?.add(found);
      done += found.length;
      await afterWave(done, total);
    }
  }
  return new Map(parts.map(({ data, known }) => [data.examples, known]));
}
