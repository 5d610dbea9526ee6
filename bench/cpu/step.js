// Whole training steps beside transformers on PyTorch. All trainers stay loaded, and take each step in turn.
import { cpSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { native } from '../../dist/native/index.js';
import { inBench, median, printTable } from '../measure.js';
import { printOpTable, sharesIn } from './op-table.js';
import { Stepper } from './stepper.js';
import { WORKLOADS } from './workloads.js';

const RATE = 1e-4;
const LOSS_TOLERANCE = { f32: 1e-3, bf16: 0.05 };
/** Runs drift apart in bf16, PyTorch's own eager and compiled ones too. */
const COMPARED_STEPS = { f32: Infinity, bf16: 4 };
const LENGTH_TOLERANCE = 0.15;

export const layoutOf = (ranks, { cores }) => ({ ranks, threads: Math.max(1, Math.floor(cores / ranks)) });

export function ours({ microBatchSize: _, ...run }, layout, out) {
  const fixed = { schedule: 'constant', shuffle: false, device: 'cpu', checkpoints: false, routerAuxLoss: 0 };
  const options = { lr: RATE, ...run, ...layout, ...fixed, steps: 1000, profile: true, out };
  return new Stepper('Shardline', [[process.execPath, inBench('cpu/step-host.js'), JSON.stringify(options)]]);
}

function theirs({ python, scratch }, { run, peer = 'peers/step.py' }, layout, [name, mode]) {
  const store = join(scratch, `store-${process.hrtime.bigint()}`);
  const settingsOf = (rank) => JSON.stringify({ lr: RATE, ...run, ...layout, ...mode, store, rank });
  const commands = Array.from({ length: layout.ranks }, (_, rank) => [python, inBench(peer), settingsOf(rank)]);
  // A pool of compilers would count toward its memory. It gets huge pages, as Shardline takes them.
  return new Stepper(name, commands, { TORCHINDUCTOR_COMPILE_THREADS: '1', THP_MEM_ALLOC_ENABLE: '1' });
}

function checkSameWork(own, peer, precision) {
  const compared = own.steps.slice(0, COMPARED_STEPS[precision]);
  const apart = Math.max(...compared.map(({ loss }, step) => Math.abs(loss - peer.steps[step].loss)));
  if (!(apart < LOSS_TOLERANCE[precision]))
    throw new Error(`${peer.name} PyTorch's losses are ${apart} away, so it did other work`);
}

/** Each side draws samples of its own, so their losses differ. */
function checkSameLengths(own, peer) {
  const apart = Math.max(...own.steps.map(({ length }, step) => Math.abs(length / peer.steps[step].length - 1)));
  if (!(apart < LENGTH_TOLERANCE)) throw new Error(`${peer.name} PyTorch's samples differ in length by ${apart}`);
}

/** The first step pays for memory and compiling, and its time is left out. */
export const secondsOf = ({ steps }) => steps.slice(1).map(({ seconds }) => seconds);
export const peakOf = ({ steps }) => Math.max(...steps.slice(1).map(({ gibibytes }) => gibibytes));
export const spread = (values, digits) =>
  `${median(values).toFixed(digits)} (${Math.min(...values).toFixed(digits)} to ${Math.max(...values).toFixed(digits)})`;

/** Gives the processor's limit around each step but the first. */
async function alternate(steppers, steps, precision) {
  const [limits, limit] = [[], () => native.cpuPeakFlops(precision === 'bf16')];
  for (let step = 0; step < steps; step++) {
    const before = limit();
    await steppers[0].step();
    if (step > 0) limits.push(Math.max(before, limit()));
    for (const peer of steppers.slice(1)) await peer.step();
  }
  return limits;
}

/** Shardline beside some of the peer's modes. Each trainer gets the processor's `limits`, and each peer its `rival`. */
async function compare(setting, workload, modes, { layout, expertParallel, out }) {
  rmSync(out, { recursive: true, force: true });
  const own = ours(workload.run, { ...layout, expertParallel }, out);
  const peers = modes.map((mode) => theirs(setting, workload, layout, mode));
  const limits = await alternate([own, ...peers], setting.steps, setting.precision).finally(() =>
    Promise.all([own, ...peers].map((one) => one.end())),
  );
  for (const peer of peers) (workload.drawsSamples ? checkSameLengths : checkSameWork)(own, peer, setting.precision);
  return [Object.assign(own, { limits }), ...peers.map((peer) => Object.assign(peer, { limits, rival: own }))];
}

async function measureWorkload(setting, name) {
  const { prepare, ranks, expertParallel, targets, isLarge } = WORKLOADS[name];
  const { scratch, quick, alone, profile, precision } = setting;
  const workload = await prepare(setting);
  const { modes, operations, tokensOf } = workload;
  const [layout, out] = [{ ...layoutOf(ranks, setting), precision }, join(scratch, `run-${name}-${precision}`)];
  const chosen = Object.entries(modes).slice(0, alone ? 0 : quick ? 1 : undefined);
  const trainers = [];
  for (const together of isLarge && !alone ? chosen.map((mode) => [mode]) : [chosen])
    trainers.push(...(await compare(setting, workload, together, { layout, expertParallel, out })));
  const peers = trainers.filter(({ rival }) => rival);
  if (profile)
    cpSync(out, join(profile, `${name}-${precision}`), {
      recursive: true,
      filter: (path) => path === out || /trace-\d+\.json$/.test(path),
    });

  const speedOf = (stepper) => median(secondsOf(stepper).map((seconds, step) => tokensOf(step + 1) / seconds));
  const sharesOf = (stepper) =>
    secondsOf(stepper).map((seconds, step) => (100 * operations) / seconds / stepper.limits[step]);
  const figuresOf = (stepper) => [
    speedOf(stepper).toFixed(0),
    operations ? spread(sharesOf(stepper), 0) : '-',
    peakOf(stepper).toFixed(2),
  ];
  const [fastest] = peers.toSorted((a, b) => speedOf(b) - speedOf(a));
  const own = fastest?.rival ?? trainers[0];
  const row = [name, ...figuresOf(own), (median(own.limits) / 1e9).toFixed(0)];
  if (fastest) {
    const [speed = '-', memory = '-'] = targets[precision === 'f32' ? 'f32' : native.cpuBf16Verdict().kernel] ?? [];
    const ratios = secondsOf(fastest).map((seconds, step) => seconds / secondsOf(own)[step]);
    const leanest = Math.min(...peers.map(peakOf));
    row.push(spread(ratios, 2), speed, (peakOf(own) / leanest).toFixed(2), memory);
  }
  const peerRows = peers.map((peer) => [name, peer.name, ...figuresOf(peer)]);
  return { row, peerRows, shares: sharesIn(join(out, 'trace-0.json')) };
}

export async function benchStep(setting, wanted) {
  const { precision, quick, alone } = setting;
  const [names, results] = [wanted.filter((name) => (WORKLOADS[name].only ?? precision) === precision), []];
  if (names.length === 0) return;
  for (const name of names) {
    console.error(`measuring ${name} in ${precision}`);
    results.push(await measureWorkload({ ...setting, steps: setting.rounds + 1 }, name));
  }
  const figures = ['tokens/s', '% of the limit', 'peak GiB'];
  const ratios = alone ? [] : ['speed ratio', 'target', 'memory ratio', 'target'];
  printTable(
    `Training step: ${precision} and AdamW${quick ? ', on short examples, for which the targets do not hold' : ''}`,
    [['workload', ...figures, 'limit, GFLOP/s', ...ratios], ...results.map(({ row }) => row)],
  );
  if (!alone) printTable('PyTorch', [['workload', 'mode', ...figures], ...results.flatMap(({ peerRows }) => peerRows)]);
  printOpTable(Object.fromEntries(names.map((name, index) => [name, results[index].shares])));
}
