import type { Parameter } from '../../nn/parameter.js';
import { type Edge, marker, type Node, nextSequence, type Reach } from '../../tensor/autograd/graph.js';
import type { Tensor } from '../../tensor/index.js';
import type { ScopedGroup } from '../loss/scoped-group.js';
import { checkPresence, GradientReductions, reachedOutputs, reductionEdges } from './gradient-reductions.js';
import { KeptUnit, ReshardedUnit, type UnitPart, type WholeUnit } from './whole-unit.js';

/**
 * The gathers and reductions of one group in one forward pass and its backward pass.
 *
 * Each group prefetches along its own units only. What a rank launches in a group then depends on nothing but that
 * group's agreement, so any two ranks launch the collectives that they share in the same order.
 */
export class UnitGathers {
  readonly #units: readonly WholeUnit[];
  readonly #scoped: ScopedGroup;
  /** A tied parameter's gradient goes to its first unit, whose backward comes last, and is reduced once there. */
  readonly #gradientEdges = new Map<Parameter, Edge>();
  readonly #regatherNodes: Node[] = [];
  #onExit: (() => void) | undefined;
  readonly #reductions: GradientReductions;
  #inBackward: WholeUnit | undefined;
  /** Runs last in the backward pass, and frees all this when the graph goes. Absent if no graph is recorded. */
  readonly closer: Node | undefined;

  constructor(parts: readonly UnitPart[], scoped: ScopedGroup, recording: boolean, keepsWeights: boolean) {
    this.#scoped = scoped;
    this.#reductions = new GradientReductions(scoped.group);
    // On one rank, the GPU's copy of a shard is the whole.
    const stays = ({ placement }: Parameter): boolean => scoped.size === 1 && placement.offload === 'optimizer';
    this.#units = parts.map(
      (part) => new (keepsWeights || part.parameters.some(stays) ? KeptUnit : ReshardedUnit)(part, scoped.group),
    );
    const finish = (): void => {
      this.#inBackward?.reshard();
      this.#reductions.finish();
    };
    this.closer = recording ? marker('sharded forward pass', finish, () => this.dispose()) : undefined;
  }

  enter(position: number): void {
    const index = this.#units.findIndex(({ part }) => part.position === position);
    const unit = this.#units[index];
    if (!unit) return;
    const purpose = this.closer ? 'the forward pass' : 'a forward pass without gradients';
    unit.prefetch(purpose);
    this.#units[index + 1]?.prefetch(purpose);
    if (this.#scoped.size > 1) this.#units[index + 2]?.upload();
    unit.awaitGather();
    const recordExit = this.closer && this.#record(unit);
    this.#onExit = () => {
      unit.reshard();
      recordExit?.();
    };
  }

  exit(): void {
    this.#onExit?.();
    this.#onExit = undefined;
  }

  dispose(): void {
    this.#reductions.dispose();
    for (const node of this.#regatherNodes.splice(0)) node.release();
    for (const unit of this.#units) {
      unit.reshard();
      for (const value of unit.values.values()) value.dispose();
    }
  }

  /** Records the unit's reduction now, and returns what records its second gather when the unit ends. */
  #record(unit: WholeUnit): () => void {
    const trained = unit.part.parameters.filter(
      (parameter) => parameter.trainable && !this.#gradientEdges.has(parameter),
    );
    let present: readonly boolean[] = [];
    let regather: Node | undefined;
    const began = nextSequence();
    const valuesRead = ({ saved: { storages, recomputed } }: Reach): boolean[] => {
      const runsAgain = recomputed.some((sequence) => sequence > began && sequence < (regather?.sequence ?? 0));
      return unit.part.parameters.map((one) => runsAgain || storages.has((unit.values.get(one) as Tensor).storage));
    };

    const reduction: Node = this.#scoped.record(
      {
        name: `the gather of ${unit.part.name}`,
        ...reductionEdges(trained),
        startsFrom: ({ unreduced }) => trained.map(({ wholeLeaf }) => unreduced.take(wholeLeaf)),
        validate: (reach) => checkPresence(reduction, trained, present, reach),
        rule: (call) => {
          unit.reshard();
          this.#reductions.start(trained, present, call);
          return [];
        },
      },
      {
        flags: (reach) => [...valuesRead(reach), ...reachedOutputs(reduction, reach)],
        settle: (flags) => {
          present = flags.slice(unit.values.size);
          unit.regathered = unit.part.parameters.filter((_, i) => flags[i]);
          return unit.regathered.length > 0 && regather ? [regather] : [];
        },
      },
    );
    for (const [i, parameter] of trained.entries()) this.#gradientEdges.set(parameter, reduction.outputs[i] as Edge);
    for (const [parameter, value] of unit.values) value.track(this.#gradientEdges.get(parameter));
    return () => {
      regather = marker(`the second gather of ${unit.part.name}`, () => this.#regather(unit)).retain();
      this.#regatherNodes.push(regather);
    };
  }

  #regather(unit: WholeUnit): void {
    this.#inBackward?.reshard();
    this.#inBackward = unit;
    const after = ({ part }: WholeUnit): WholeUnit | undefined =>
      this.#units.findLast((earlier) => earlier.regathered.length > 0 && earlier.part.position < part.position);
    const next = after(unit);
    unit.prefetch('the backward pass', unit.regathered);
    next?.prefetch('the backward pass', next.regathered);
    const third = next && this.#scoped.size > 1 ? after(next) : undefined;
    third?.upload(third.regathered);
    unit.awaitGather();
  }
}
