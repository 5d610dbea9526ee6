// A trainer that stays loaded and takes one step at a time, so that two can alternate within seconds.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { readProc } from '../measure.js';

const POLL_MILLISECONDS = 25;

const kibibytesIn = (file, field) => (pid) =>
  Number(new RegExp(`^${field}:\\s*(\\d+)`, 'm').exec(readProc(`${pid}/${file}`))?.[1] ?? 0);
const childrenOf = (pid) => readProc(`${pid}/task/${pid}/children`).split(' ').filter(Boolean);
const familyOf = (pid) => [pid, ...childrenOf(pid).flatMap(familyOf)];

export class Stepper {
  /** Each has its `loss`, its `seconds`, and the peak of the processes' summed proportional set sizes in `gibibytes`. */
  steps = [];
  processes = [];

  constructor(name, commands, env) {
    Object.assign(this, { name, commands, env });
  }

  /** In its first turn, so that its start takes nothing from another's. */
  #start() {
    const { commands, env } = this;
    this.processes = commands.map(([program, ...args]) => {
      const child = spawn(program, args, { env: { ...process.env, ...env } });
      const errors = [];
      child.stderr.on('data', (text) => errors.push(text));
      child.stdin.on('error', (error) => errors.push(error.message));
      return {
        child,
        errors,
        lines: createInterface(child.stdout)[Symbol.asyncIterator](),
        ended: once(child, 'close'),
      };
    });
  }

  async step() {
    if (this.steps.length === 0) this.#start();
    // Reading a proportional size walks all pages, so the poll reads resident sizes, and what is shared comes off later.
    let peak = 0;
    const poll = setInterval(() => {
      peak = Math.max(peak, this.#sum(kibibytesIn('status', 'VmRSS')));
    }, POLL_MILLISECONDS);
    const answers = this.processes.map((process) => this.#answer(process));
    const [step] = await Promise.all(answers).finally(() => clearInterval(poll));
    const shared = this.#sum(kibibytesIn('smaps_rollup', 'Rss')) - this.#sum(kibibytesIn('smaps_rollup', 'Pss'));
    this.steps.push({ ...step, gibibytes: (peak - shared) / 2 ** 20 });
  }

  async end() {
    for (const { child } of this.processes) child.stdin.end();
    await Promise.all(this.processes.map(({ ended }) => ended));
  }

  #sum(sizeOf) {
    return this.processes.flatMap(({ child }) => familyOf(child.pid)).reduce((total, pid) => total + sizeOf(pid), 0);
  }

  async #answer({ child, lines, errors }) {
    child.stdin.write('\n');
    for (let line = await lines.next(); !line.done; line = await lines.next()) {
      if (line.value.startsWith('step ')) return JSON.parse(line.value.slice('step '.length));
    }
    throw new Error(`${this.name} failed:\n${errors.join('').slice(-3000)}`);
  }
}
