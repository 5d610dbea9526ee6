/*
 * Note: catching up
 * A rank that skips a unit still owes its peers the unit's gathers, and serves them when it enters a later one. If it
 * comes to a collective first, it cannot tell by itself how many units its peers ran before that collective. So it peeks
 * at their next calls, and serves one unit after another until all have come to the collective and are as far as it is.
 * The collective then has one place among the gathers on all ranks, and so it has in the backward pass.
 */
import { ShardlineError } from '../../native/index.js';
import type { AnyModule } from '../../nn/module.js';
import { isRecording } from '../../tensor/autograd/grad-mode.js';
import { activeRegion } from '../../tensor/autograd/recompute.js';
import { type Group, prepareFor, preparingCollectives } from '../job/group.js';
import { UnitGathers } from '../sharding/unit-gathers.js';
import type { UnitPart } from '../sharding/whole-unit.js';
import type { LossContext } from './loss-context.js';

/** The parts of some units that are sharded over one group. */
export interface Lane {
  readonly group: Group;
  readonly parts: UnitPart[];
}

export const nameOf = (module: AnyModule): string => module.path || 'the model';

/** One forward pass: it takes every unit's gather in the declared order, whether or not this rank runs the unit. */
export class Pass {
  readonly #outer: UnitGathers[] = [];
  readonly #inner: UnitGathers[] = [];
  #next = 0;
  #running: AnyModule | undefined;

  constructor(
    readonly context: LossContext,
    readonly units: readonly AnyModule[],
    readonly keepsWeights: boolean,
  ) {}

  run<T>(outer: readonly Lane[], inner: readonly Lane[], body: () => T): T {
    // This may run between the units of another model.
    prepareFor(this.context.coordinator);
    try {
      for (const lane of outer) this.#outer.push(this.#open(lane));
      for (const lane of inner) this.#inner.push(this.#open(lane));
      for (const gathers of this.#outer) gathers.enter(0);
      const result = preparingCollectives((group) => this.#running || this.#catchUp(group, inner), body);
      this.#serveSkipped(this.units.length);
      for (const gathers of this.#outer) gathers.exit();
      return result;
    } catch (error) {
      for (const gathers of [...this.#outer, ...this.#inner]) gathers.dispose();
      throw error;
    } finally {
      for (const gathers of [...this.#outer, ...this.#inner]) if (!gathers.closer) gathers.dispose();
    }
  }

  runUnit<T>(unit: AnyModule, run: () => T): T {
    if (this.#running === unit) return run();
    const position = this.units.indexOf(unit, this.#next);
    const refuse = (problem: string): ShardlineError =>
      new ShardlineError('state', `the unit ${nameOf(unit)} ${problem}`);
    if (this.#running) throw refuse(`was called inside the unit ${nameOf(this.#running)}; units cannot nest`);
    if (activeRegion()) throw refuse('was called inside a recomputed function; set `recomputes` on the unit instead');
    if (position < 0) {
      const fix = 'list the units as they run, on the same side of each collective on all ranks';
      throw refuse(`ran out of order; ${fix}, or start another forward()`);
    }
    this.#serveSkipped(position);
    this.#running = unit;
    try {
      return this.#serve(run);
    } finally {
      this.#running = undefined;
    }
  }

  #open({ group, parts }: Lane): UnitGathers {
    const scoped = group.size > 1 ? this.context.slotOf(group) : this.context.alone(group);
    const gathers = new UnitGathers(parts, scoped, isRecording(), this.keepsWeights);
    if (gathers.closer) this.context.alwaysRun(gathers.closer);
    return gathers;
  }

  #catchUp(group: Group, lanes: readonly Lane[]): void {
    const sharesGathers = (rank: number): boolean => lanes.some((lane) => lane.group.ranks.includes(rank));
    let awaited = group.ranks.flatMap((rank, index) => (sharesGathers(rank) ? [index] : []));
    let furthest = this.#next;
    while (awaited.length > 1) {
      const answers = group.subgroup(awaited).peek(this.#next);
      furthest = Math.max(furthest, ...answers.filter((answer) => typeof answer === 'number'));
      awaited = awaited.filter((member, i) => member === group.rank || answers[i] === 'gather');
      // A gather after the last unit is a disagreement, which the collective itself will report.
      if (awaited.length === 1 || this.#next === this.units.length) break;
      this.#serveSkipped(this.#next + 1);
    }
    this.#serveSkipped(Math.min(furthest, this.units.length));
  }

  #serveSkipped(until: number): void {
    while (this.#next < until) this.#serve(() => {});
  }

  #serve<T>(run: () => T): T {
    const position = this.#next++;
    for (const gathers of this.#inner) gathers.enter(position);
    try {
      return run();
    } finally {
      for (const gathers of this.#inner) gathers.exit();
    }
  }
}
