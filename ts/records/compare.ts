// Checks that what a caller has built fits a record, and names the first thing that does not.
import { crc32 } from 'node:zlib';
import { shareResults } from '../distributed/job/all-or-none.js';
import type { Group } from '../distributed/job/group.js';
import { ShardlineError } from '../native/index.js';
import type { Parameter } from '../nn/parameter.js';
import type { Optimizer, Schedule } from '../optim/index.js';
import { formatShape, sameShape } from '../tensor/tensor.js';
import { describeGroup, type HasParameters, parametersByPath } from './contents.js';
import type { Manifest, StoredParameter } from './format/manifest.js';
import { firstDifference, toJson } from './format/plain-data.js';
import type { StoredRecord } from './format/stored-record.js';
import { fingerprintOf, firstHolders, holdingOf } from './holdings.js';

export type Pair = readonly [Parameter, StoredParameter];

const misfit = (problem: string): ShardlineError => new ShardlineError('input', `the record does not fit: ${problem}`);
const differs = (what: string, stored: unknown, given: unknown): ShardlineError =>
  misfit(`${what} is ${stored} in the record, but ${given} here`);

/** All ranks call this. The parts of two records would make a model that never was. */
export function checkSameRecord({ folder, manifest }: StoredRecord, group: Group | undefined): void {
  const opened = shareResults(group, 'restore: which record', () => ({ folder, sum: crc32(JSON.stringify(manifest)) }));
  const odd = opened.findIndex(({ sum }) => sum !== opened[0]?.sum);
  if (odd < 0) return;
  const [first, other] = [0, odd].map((rank) => `${opened[rank]?.folder} on rank ${group?.ranks[rank]}`);
  throw new ShardlineError(
    'collective',
    `restore: ${first} and ${other} are different records; all ranks must read one`,
  );
}

/** Pairs the model's parameters with the stored ones. Trainability matters only if training `goesOn`. */
export function pairParameters(model: HasParameters, { parameters }: Manifest, goesOn: boolean): Pair[] {
  const unpaired = parametersByPath(model);
  const pairs = parameters.map((stored): Pair => {
    const parameter = unpaired.get(stored.path);
    if (!parameter) throw misfit(`it has the parameter ${stored.path}, which the model lacks`);
    unpaired.delete(stored.path);
    if (!sameShape(stored.shape, parameter.shape)) {
      throw differs(`the shape of ${parameter}`, formatShape(stored.shape), formatShape(parameter.shape));
    }
    const [was, is] = [stored, parameter].map(({ trainable }) => (trainable ? 'trainable' : 'frozen'));
    if (goesOn && was !== is) throw differs(String(parameter), was, is);
    if (stored.fingerprint !== undefined && stored.dtype !== parameter.dtype) {
      throw differs(`the type of ${parameter} of the frozen base`, stored.dtype, parameter.dtype);
    }
    return [parameter, stored];
  });
  const [extra] = unpaired.values();
  if (extra) throw misfit(`the model has ${extra}, which the record lacks`);
  return pairs;
}

/** All ranks call this. */
export function checkFrozenBase(pairs: readonly Pair[], group: Group | undefined): void {
  const base = pairs.filter(([, { fingerprint }]) => fingerprint !== undefined);
  const reports = shareResults(group, 'restore: base', () => base.map(([parameter]) => holdingOf(parameter, true)));
  for (const [index, [parameter, stored]] of base.entries()) {
    const byRank = reports.flatMap((holdings) => holdings[index] ?? []);
    // Replicas on other hosts read the base from files of their own.
    const areCopiesEqual = firstHolders(byRank).every(
      (first, rank) => byRank[first]?.checksum === byRank[rank]?.checksum,
    );
    if (areCopiesEqual && fingerprintOf(parameter, byRank) === stored.fingerprint) continue;
    throw misfit(
      `it was trained on another frozen base, in which ${parameter} has other values; use the base that it had`,
    );
  }
}

function checkSame(what: string, stored: unknown, given: unknown): void {
  const found = firstDifference(stored, given);
  if (found) throw differs(what + found.path, found.a, found.b);
}

/** With `acceptChanges`, only what the state depends on must be the same. */
export function checkOptimizer(optimizer: Optimizer, manifest: Manifest, acceptChanges: boolean): void {
  const [stored = [], given] = [manifest.optimizer, optimizer.groups.map(describeGroup)];
  checkSame("the optimizer's number of groups", stored.length, given.length);
  for (const [index, group] of stored.entries()) {
    const [name, other = group] = [`optimizer group ${index}`, given[index]];
    checkSame(`the algorithm of ${name}`, group.algorithm, other.algorithm);
    const [before, now] = [new Set(group.parameters), new Set(other.parameters)];
    const moved = [...before, ...now].find((path) => before.has(path) !== now.has(path));
    if (moved) throw misfit(`the parameter ${moved} is in ${name} only ${now.has(moved) ? 'here' : 'in the record'}`);
    const lasting = ({ slots, blocks, masterWeights }: typeof group.settings): unknown => ({
      slots,
      blocks,
      masterWeights,
    });
    if (acceptChanges) checkSame(name, lasting(group.settings), lasting(other.settings));
    else checkSame(name, group.settings, other.settings);
  }
}

export function checkSchedule(schedule: Schedule, manifest: Manifest): void {
  checkSame('the schedule', manifest.schedule?.definition, toJson(schedule.definition, 'the schedule'));
}
