// Turns the objects of a training run into a manifest, and the tensors that this rank writes.
import { basename, resolve } from 'node:path';
import { shareResults } from '../distributed/job/all-or-none.js';
import type { Group } from '../distributed/job/group.js';
import { checkOptions, ShardlineError } from '../native/index.js';
import type { Parameter } from '../nn/parameter.js';
import type { ParameterState } from '../optim/index.js';
import { layoutOf } from '../optim/slot-layout.js';
import type { Gradients } from '../tensor/index.js';
import { storeStates } from './caller-state.js';
import { describeTensors, planTensors } from './caller-tensors.js';
import { type CaptureOptions, checkPlaced, describeGroup, type RecordContents } from './contents.js';
import { buffersOf, type HeldBuffer } from './format/buffers.js';
import type { Manifest, StoredParameter } from './format/manifest.js';
import { firstDifference, toJson } from './format/plain-data.js';
import type { ShardTensors } from './format/shard-file.js';
import { checkCopies, fingerprintOf, type Holding, holdingOf, piecesOf, unshardedCopies } from './holdings.js';
import { describeGradient, type PendingTerms, pendingTermsOf } from './pending.js';

export type Contents = Omit<Manifest, 'version' | 'files'>;

export interface RecordPlan {
  readonly contents: Contents;
  readonly gradients: readonly HeldBuffer[];
  readonly others: readonly HeldBuffer[];
}

/** All that must be the same on every rank. */
function describeShared(training: RecordContents, parameters: readonly Parameter[]): Contents {
  const { optimizer, schedule, window } = training;
  const states = optimizer?.heldStates();
  const algorithms = new Map(
    optimizer?.groups.flatMap((group) => group.parameters.map((one) => [one, group.algorithm] as const)),
  );
  return {
    optimizer: optimizer?.groups.map(describeGroup),
    schedule: schedule && { position: schedule.position, definition: toJson(schedule.definition, 'the schedule') },
    window: window && {
      weighted: window.weighted,
      lossScale: window.lossScale,
      precision: window.precision,
      microbatches: window.microbatches,
      count: String(window.count),
      weight: window.weight,
    },
    parameters: parameters.map((parameter) => {
      const { path, shape, dtype, trainable } = parameter;
      const [held, blocks] = [states?.get(parameter), algorithms.get(parameter)?.blocks];
      const state = held && {
        step: held.step,
        slots: Object.keys(held.slots),
        master: held.master !== undefined,
        blocks,
      };
      return { path, shape: [...shape], dtype, trainable, pieces: [], state };
    }),
    ...describeTensors(training, parameters),
  };
}

function checkBelongs({ optimizer, window }: RecordContents, parameters: readonly Parameter[]): void {
  const [known, leaves] = [new Set(parameters), new Set(parameters.map(({ leaf }) => leaf))];
  const stray = optimizer?.groups.flatMap((group) => group.parameters).find((parameter) => !known.has(parameter));
  if (stray) throw new ShardlineError('argument', `capture: the optimizer has ${stray}, which is not the model's`);
  if ([...(window?.pending()?.sums.keys() ?? [])].every((leaf) => leaves.has(leaf))) return;
  throw new ShardlineError('argument', "capture: the window has a gradient of a parameter that is not the model's");
}

/** What a rank tells the others. */
interface Report {
  readonly call: { readonly folder: string; readonly frozen: NonNullable<CaptureOptions['frozen']> };
  readonly shared: Contents;
  readonly state: unknown;
  readonly holdings: readonly (Holding & PendingTerms)[];
}

function reportOf(folder: string, training: RecordContents, options: CaptureOptions): Report {
  checkOptions('capture', options, ['group', 'frozen']);
  checkOptions('capture', training, ['model', 'optimizer', 'schedule', 'window', 'state', 'tensors', 'shardedTensors']);
  const { frozen = 'store' } = options;
  if (frozen !== 'store' && frozen !== 'fingerprint') {
    throw new ShardlineError('argument', `capture: frozen is ${frozen}; use 'store' or 'fingerprint'`);
  }
  const isLeftOut = ({ trainable }: Parameter): boolean => frozen === 'fingerprint' && !trainable;
  checkPlaced(training?.model);
  const parameters = training.model.parameters();
  checkBelongs(training, parameters);
  const trained = parameters.find((one) => isLeftOut(one) && training.optimizer?.heldStates().has(one));
  if (trained) {
    throw new ShardlineError('argument', `capture: ${trained} was trained before it was frozen; use frozen: 'store'`);
  }
  const pending = training.window?.pending();
  return {
    // Only the name, since ranks may reach one folder by different paths.
    call: { folder: basename(resolve(folder)), frozen },
    shared: describeShared(training, parameters),
    state: training.state === undefined ? undefined : toJson(training.state, 'state'),
    holdings: parameters.map((parameter) => ({
      ...holdingOf(parameter, isLeftOut(parameter)),
      ...pendingTermsOf(parameter, pending),
    })),
  };
}

function checkAlike(reports: readonly Report[], group: Group | undefined): void {
  const alike = reports.map(({ call, shared }) => ({ ...call, ...shared }));
  for (const [rank, own] of alike.entries()) {
    const found = firstDifference(alike[0], own);
    if (!found) continue;
    const index = /^\.parameters\[(\d+)]/.exec(found.path)?.[1];
    const field = found.path.slice(1) + (index ? ` (${own.parameters[Number(index)]?.path})` : '');
    const values = `${found.a} on rank ${group?.ranks[0]}, but ${found.b} on rank ${group?.ranks[rank]}`;
    throw new ShardlineError('collective', `capture: ${field} is ${values}; all ranks must be at the same point`);
  }
}

/** Pairs a parameter's buffers with this rank's tensors. */
function heldOf(
  parameter: Parameter,
  stored: StoredParameter,
  state: ParameterState | undefined,
  pending: Gradients | undefined,
): Omit<RecordPlan, 'contents'> {
  const { weight, gradients, unreduced, master, slots } = buffersOf(stored);
  return {
    gradients: [
      ...gradients.map((buffer) => ({ buffer, values: pending?.unscaled(parameter) })),
      ...(unreduced ? [{ buffer: unreduced, values: pending?.unreduced.peek(parameter.wholeLeaf) }] : []),
    ],
    others: [
      { buffer: weight, values: parameter.shard },
      ...(master ? [{ buffer: master, values: state?.master }] : []),
      ...[...slots].map(([slot, buffer]) => {
        const { held, given } = layoutOf(parameter, stored.state?.blocks, slot);
        return { buffer, values: state?.slots[slot], offset: given.start - held.start };
      }),
    ],
  };
}

/** Agrees with the other ranks on who writes what. It changes nothing. */
export function planRecord(folder: string, training: RecordContents, options: CaptureOptions): RecordPlan {
  const group = options?.group;
  const reports = shareResults(group, 'capture: contents', () => reportOf(folder, training, options));
  checkAlike(reports, group);
  const { call, shared } = reports[0] as Report;
  const { parameters: described, tensors: _, shardedTensors: __, ...settings } = shared;
  const [states, pending] = [training.optimizer?.heldStates(), training.window?.pending()];
  const planned = training.model.parameters().map((parameter, index) => {
    const byRank = reports.flatMap(({ holdings }) => holdings[index] ?? []);
    const dtype = training.window?.precision === 'f64' || parameter.dtype === 'f64' ? 'f64' : 'f32';
    const stored: StoredParameter = {
      ...(described[index] as StoredParameter),
      ...(call.frozen === 'fingerprint' && !parameter.trainable
        ? { fingerprint: fingerprintOf(parameter, byRank) }
        : { pieces: piecesOf(parameter, byRank), gradient: describeGradient(byRank, dtype) }),
    };
    return { parameter, byRank, stored, ...heldOf(parameter, stored, states?.get(parameter), pending) };
  });
  const own = planTensors(training, shared, new Map(planned.map((one) => [one.parameter.path, one])), reports.length);
  const copies = planned.flatMap(({ parameter, byRank, gradients, others }) =>
    unshardedCopies(
      parameter,
      byRank,
      [...others, ...gradients].map(({ buffer, values }) => [buffer.name, values]),
    ),
  );
  checkCopies('capture', group, [...copies, ...own.copies]);
  return {
    contents: {
      ...settings,
      ...storeStates(reports.map(({ state }) => state)),
      parameters: planned.map(({ stored }) => stored),
      ...own.stored,
    },
    gradients: planned.flatMap(({ gradients }) => gradients),
    others: [...planned.flatMap(({ others }) => others), ...own.held],
  };
}

/** Views of what a rank writes. */
export function tensorsToWrite({ gradients, others }: RecordPlan, rank: number): ShardTensors {
  const viewsOf = (held: readonly HeldBuffer[]): ShardTensors['others'] =>
    new Map(
      held.flatMap(({ buffer, values, offset = 0 }) => {
        const [, , length] = buffer.pieces.find(([file]) => file === rank) ?? [];
        return values && length !== undefined ? [[buffer.name, values.view(offset, [length])] as const] : [];
      }),
    );
  return { gradients: viewsOf(gradients), others: viewsOf(others) };
}
