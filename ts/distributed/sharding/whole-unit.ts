// A unit's whole parameters during one pass.
import { native } from '../../native/index.js';
import type { Parameter } from '../../nn/parameter.js';
import { scope, Tensor } from '../../tensor/index.js';
import { Transfer } from '../../tensor/offload.js';
import type { Group, Work } from '../job/group.js';

/** The parameters of one unit that are sharded over one group. */
export interface UnitPart {
  /** The unit's position in the declared order. */
  readonly position: number;
  readonly name: string;
  readonly parameters: readonly Parameter[];
}

export abstract class WholeUnit {
  /** It has all parameters once they have been gathered for the first time. */
  readonly values = new Map<Parameter, Tensor>();
  /** The parameters whose values some rank's backward pass reads. Only these are gathered again. */
  regathered: readonly Parameter[] = [];
  #wanted: readonly Parameter[] | undefined;
  #gather: { parameters: readonly Parameter[]; work?: Work<Tensor[]> } | undefined;
  readonly #uploads = new Map<Parameter, Transfer>();

  constructor(
    readonly part: UnitPart,
    readonly group: Group,
  ) {}

  /** Starts to bring offloaded shards to the GPU. */
  upload(wanted = this.part.parameters): void {
    if (this.#wanted) return;
    for (const one of wanted)
      if (one.isOffloaded && !one.shardOnGpu && !this.#uploads.has(one) && !this.reuse(one))
        this.#uploads.set(one, new Transfer(one.shard).keep());
  }

  prefetch(purpose: string, wanted = this.part.parameters): void {
    if (this.#wanted) return;
    this.upload(wanted);
    this.#wanted = wanted;
    const parameters = wanted.filter((parameter) => !this.reuse(parameter));
    if (parameters.length === 0) return;
    const start = (): Work<Tensor[]> => {
      const parts = parameters.map((one) => ({ shard: this.#shardOf(one), shape: [...one.localShape] }));
      return this.group.startGather(`${this.part.name} for ${purpose}`, parts);
    };
    this.#gather = { parameters, work: this.group.size > 1 ? scope(start).keep() : undefined };
  }

  awaitGather(): void {
    const parameters = this.#gather?.parameters ?? [];
    using work = this.#gather?.work;
    this.#gather = undefined;
    scope(() => {
      const wholes = work?.wait() ?? parameters.map((one) => this.#shardOf(one).view(0, one.localShape));
      for (const [i, whole] of wholes.entries()) this.receive(parameters[i] as Parameter, whole);
    });
    for (const parameter of this.#wanted ?? []) parameter.gathered = this.values.get(parameter);
  }

  reshard(): void {
    this.#gather?.work?.dispose();
    for (const upload of this.#uploads.values()) upload.dispose();
    this.#uploads.clear();
    this.#gather = this.#wanted = undefined;
    for (const [parameter, value] of this.values) if (parameter.gathered === value) parameter.gathered = undefined;
  }

  /** On the device that it is computed with. */
  #shardOf(parameter: Parameter): Tensor {
    const copy = this.#uploads.get(parameter)?.wait();
    this.#uploads.delete(parameter);
    if (copy && this.group.size > 1 && parameter.placement.offload === 'optimizer')
      parameter.shardOnGpu = copy.detach();
    return copy ?? parameter.shardOnGpu ?? parameter.shard;
  }

  /** Says whether it has the parameter's values without a gather. */
  protected abstract reuse(parameter: Parameter): boolean;
  protected abstract receive(parameter: Parameter, whole: Tensor): void;
}

/** Its storage is emptied and refilled, so saved views stay valid. */
export class ReshardedUnit extends WholeUnit {
  constructor(part: UnitPart, group: Group) {
    super(part, group);
    for (const parameter of part.parameters) {
      const { localShape, dtype, device } = parameter;
      this.values.set(parameter, new Tensor(native.unfilled([...localShape], dtype, device)).keep());
    }
  }

  override reshard(): void {
    super.reshard();
    for (const value of this.values.values()) if (!value.disposed) native.emptyStorage(value.handle);
  }

  protected reuse(): boolean {
    return false;
  }

  protected receive(parameter: Parameter, whole: Tensor): void {
    native.refillStorage((this.values.get(parameter) as Tensor).handle, whole.handle);
  }
}

/** It leaves what it gathers with the parameters, and gathers only those that have nothing. */
export class KeptUnit extends WholeUnit {
  /** Of each parameter when its gather began. */
  readonly #versions = new Map<Parameter, Parameter['version']>();

  protected reuse(parameter: Parameter): boolean {
    const { kept, version } = parameter;
    if (kept && !this.values.has(parameter)) this.values.set(parameter, kept.detach().keep());
    this.#versions.set(parameter, version);
    return this.values.has(parameter);
  }

  protected receive(parameter: Parameter, whole: Tensor): void {
    this.values.set(parameter, whole.detach().keep());
    if (parameter.version === this.#versions.get(parameter)) parameter.kept = whole;
  }
}
