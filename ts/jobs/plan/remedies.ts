// Finds flags with which a run would fit.

import type { Offload } from '../../distributed/sharding/offload.js';
import { checkDivisible } from '../../models/pass/divided-layout.js';
import { option } from '../../native/index.js';
import { usesAdapter } from '../../options/model-options.js';
import { problemWith } from '../../options/placement.js';
import { formatBytes } from '../../reporters/figures.js';
import type { Planner } from './planner.js';
import { offloads, type Run } from './rehearsal.js';

const SHORTEST = 256;
/** Ranks divide a microbatch only while each keeps this many tokens. */
const LEAST_SHARE = 2048;
const LORA_RANK = 16;
const MOST_RANKS = 4096;

type Change = Partial<Run>;
/** Values for one flag, each of which saves more than the one before. */
type Ladder = readonly Change[];

export interface Remedy {
  readonly flags: string;
  /** The number of hosts, if it must change. A launcher decides that, and no flag of `train`. */
  readonly hosts?: number;
  /** The bytes that a host or a GPU would then need. */
  readonly needed: number;
  /** The bytes that a host would then need, if the run offloads. */
  readonly hostNeeded?: number;
  /** Whether the run would train another way, rather than only somewhere else or more slowly. */
  readonly changesResult: boolean;
}

export const describeRemedy = ({ flags, hosts, hostNeeded, changesResult }: Remedy): string =>
  [
    flags && `with ${flags}`,
    hosts && `on ${hosts} hosts`,
    hostNeeded && `and ${formatBytes(hostNeeded)} of host memory`,
    changesResult && '(this changes the result)',
  ]
    .filter(Boolean)
    .join(' ');

const doublings = (from: number, most: number): number[] => (from > most ? [] : [from, ...doublings(2 * from, most)]);
const powersBelow = (limit: number): number[] => doublings(SHORTEST, limit - 1).reverse();
const commonDivisor = (a: number, b: number): number => (b === 0 ? a : commonDivisor(b, a % b));
const replicasOf = ({ replicas, hosts }: Run): number => (replicas === 'hosts' ? hosts : replicas);
const when = (applies: boolean, change: Change): Ladder => (applies ? [change] : []);

/** A GPU for each rank or, on the CPU, a host for each. */
function moreRanks({ ranks, hosts, device }: Run, gpus = Infinity): Ladder {
  return doublings(ranks, MOST_RANKS).map((more) => {
    let spread = Math.max(hosts, Math.ceil(more / (device === 'cpu' ? 1 : gpus)));
    while (more % spread !== 0) spread++;
    return { ranks: more, hosts: spread };
  });
}

/** By what they cost: copies that hide behind compute, a step on the CPU, and weights that travel in each pass. */
const OFFLOAD_STEPS: readonly (readonly Offload[])[] = [
  ['activations'],
  ['optimizer'],
  ['activations', 'optimizer'],
  ['optimizer', 'weights'],
  ['activations', 'optimizer', 'weights'],
];

/** Those that add to what the run offloads. An adapter's optimizer is too small to matter. */
function moreOffloaded(run: Run): Ladder {
  const { device, offload: given = [] } = run;
  const adds = (step: readonly Offload[]): boolean =>
    step.length > given.length && given.every((part) => step.includes(part));
  const helps = (step: readonly Offload[]): boolean => !usesAdapter(run) || step.at(-1) !== 'optimizer';
  return device === 'cuda'
    ? OFFLOAD_STEPS.filter(adds)
        .filter(helps)
        .map((step) => ({ offload: [...step] }))
    : [];
}

/** Experts are spread over as many of the ranks asked for as divide a replica's, and tokens likewise over all ranks. */
function changed(run: Run, changes: readonly (Change | undefined)[]): Run {
  const wished: Run = Object.assign({}, run, ...changes);
  return {
    ...wished,
    expertParallel: commonDivisor(wished.expertParallel, wished.ranks / replicasOf(wished)),
    contextParallel: commonDivisor(wished.contextParallel, wished.ranks),
  };
}

const flagsBetween = (before: Run, after: Run): string =>
  Object.entries(after)
    .filter(([name, value]) => name !== 'hosts' && value !== before[name as keyof Run])
    .map(([name, value]) => (value === true ? option(name) : `${option(name)} ${value}`))
    .join(' ');

/** Gives what a run needs if it fits. */
type Trial = (run: Run) => Promise<number | undefined>;

/** Each trial rehearses a step, so none is made twice, and none of `misfit` itself. */
function trialsOf(planner: Planner, misfit: Run): Trial {
  const keyOf = (run: Run): string => `${run.hosts} ${flagsBetween(misfit, run)}`;
  const known = new Map<string, number | undefined>([[keyOf(misfit), undefined]]);
  return async (run) => {
    if (!known.has(keyOf(run))) known.set(keyOf(run), await planner.neededIfFitting(run));
    return known.get(keyOf(run));
  };
}

/**
 * Starts at the top of all ladders, and takes the lowest rung of each at which the run fits, beginning with the last.
 * It climbs from below, since a trial that fails ends early.
 */
async function mildest(trial: Trial, run: Run, ladders: readonly Ladder[]): Promise<Run | undefined> {
  const changes = ladders.map((ladder) => ladder.at(-1));
  for (const [at, ladder] of [...ladders.entries()].reverse()) {
    let rung = -1;
    while (!(await trial(changed(run, changes.with(at, ladder[rung]))))) if (++rung === ladder.length) return undefined;
    changes[at] = ladder[rung];
  }
  return changed(run, changes);
}

/** For a run that does not fit: the mildest flags that keep the result and the machine, or else offloading, and a way that changes each. */
export async function remediesFor(planner: Planner, run: Run): Promise<Remedy[]> {
  const [{ workload }, sharing, trial] = [await planner.sampleOf(run), planner.sharingOf(run), trialsOf(planner, run)];
  const smaller = powersBelow(Math.min(run.microBatchTokens, workload.tokens)).map((microBatchTokens) => ({
    microBatchTokens,
  }));
  const divides = !run.reproducible && !problemWith(() => checkDivisible(planner.decoder.layers));
  const degrees = divides ? doublings(2 * run.contextParallel, workload.tokens / LEAST_SHARE) : [];
  const layout = [
    when(run.keepWhole !== 'auto' && run.keepWhole !== 'none', { keepWhole: 'none' }),
    doublings(2 * run.expertParallel, planner.mostExperts).map((expertParallel) => ({ expertParallel })),
    when(!run.recompute, { recompute: true }),
    run.reproducible ? [] : smaller,
    degrees.map((contextParallel) => ({ contextParallel })),
    when(run.replicas !== 1, { replicas: 1 }),
  ];
  const fewerRanks = when(sharing > 1 && run.hosts === 1, { ranks: planner.machine.gpus ?? 1, replicas: 1 });
  const lora = usesAdapter(run) ? {} : { loraRank: LORA_RANK };
  const training = [
    when(run.optimizer === 'adamw', { optimizer: 'adamw8bit' }),
    run.reproducible ? smaller : [],
    when(run.precision === 'f32', { precision: 'bf16' }),
    run.fromScratch ? [] : [lora, { ...lora, quantize: 'nf4' as const }],
    powersBelow(Math.min(planner.maxLengthOf(run), workload.tokens)).map((maxLength) => ({ maxLength })),
  ];
  const remedy = async (ladders: readonly Ladder[], changesResult = false): Promise<Remedy[]> => {
    const found = await mildest(trial, run, ladders);
    const needed = found && (await trial(found));
    if (!found || !needed) return [];
    return [
      {
        flags: flagsBetween(run, found),
        ...(found.hosts > run.hosts && { hosts: found.hosts }),
        needed,
        ...(offloads(found) && { hostNeeded: (await planner.estimate(found)).hostNeeded }),
        changesResult,
      },
    ];
  };
  const inPlace = await remedy([...layout, fewerRanks]);
  if (inPlace.length > 0) return inPlace;
  const offloading = moreOffloaded(run);
  const offloaded = offloading.length > 0 ? await remedy([...layout, fewerRanks, offloading]) : [];
  const spread = await remedy([...layout, moreRanks(run, planner.machine.gpus)]);
  const retrained = await remedy([...layout, fewerRanks, ...training], true);
  const needsBoth = offloading.length > 0 && offloaded.length + retrained.length === 0;
  return [
    ...offloaded,
    ...spread,
    ...(needsBoth ? await remedy([...layout, fewerRanks, offloading, ...training], true) : retrained),
  ];
}
