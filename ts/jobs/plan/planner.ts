import { addInOrder } from '../../distributed/loss/counts.js';
import { keepsGradients, keepsWeights } from '../../distributed/sharding/keep-whole.js';
import type { PretrainedDecoder } from '../../models/pretrained.js';
import { isRewardModel } from '../../models/score-head.js';
import { Experts } from '../../nn/layers/experts.js';
import type { Parameter } from '../../nn/parameter.js';
import { reward } from '../../objectives/built-in/reward.js';
import { sft } from '../../objectives/built-in/sft.js';
import { isBuiltIn, loadObjective } from '../../objectives/load.js';
import type { Objective } from '../../objectives/objective.js';
import { isRewardModule } from '../../rollouts/rewards.js';
import { DTYPE_BYTES } from '../../tensor/tensor.js';
import { maxLengthOf } from '../setup/data/examples.js';
import { applyRows, rowsOf } from '../setup/data/token-rows.js';
import { openModel } from '../setup/model.js';
import { openOtherModel } from '../setup/other-models.js';
import { type Machine, PROCESS_BYTES, ranksSharing } from './machine.js';
import { offloads, type Rehearsal, type Run, type StepCost, stepCostOf, tensorPeakOf } from './rehearsal.js';
import { type Data, dealtSample, fullSample, longestOf, type Sample, shapeOf, type Workload } from './workload.js';

export interface Estimate extends StepCost {
  readonly workload: Workload;
  readonly process: number;
  /** One rank's tensors and process. */
  readonly peak: number;
  /** The ranks on one host or, for CUDA, on one GPU. */
  readonly sharing: number;
  /** What those need together. A save adds nothing. */
  readonly needed: number;
  /** What the ranks of a host need of its memory if they offload, and else 0. */
  readonly hostNeeded: number;
}

const ranksOnHost = ({ ranks, hosts }: Run): number => Math.ceil(ranks / hosts);

/** The run's model, from its config alone. */
const openConfig = (run: Run, modelFolder: string, { head }: Objective): Promise<PretrainedDecoder> =>
  openModel({ settings: { ...run, fromScratch: true }, modelFolder }, head);

/** A bound from below on the bytes that stay whole, which spares a large model the rehearsal. */
function leastKept(parameters: readonly Parameter[], { keepWhole, expertParallel }: Run): number {
  const bytesOf = ({ size, dtype, trainable }: Parameter): number =>
    size *
    ((keepsWeights(keepWhole) ? DTYPE_BYTES[dtype] : 0) +
      (trainable && keepsGradients(keepWhole) ? DTYPE_BYTES.f32 : 0));
  return addInOrder(parameters.map(bytesOf)) / expertParallel;
}

/** Estimates a run, and others like it, on one kind of machine. It reads no weights. */
export class Planner {
  /** The run's data, and the length that it was cut to. Without them, every example is as long as it may be. */
  data: (Data & { readonly maxLength: number }) | undefined;

  private constructor(
    /** It never gets values. Each estimate has a decoder of its own, with the token rows of this one. */
    readonly decoder: PretrainedDecoder,
    readonly machine: Machine,
  ) {}

  static async open(run: Run, modelFolder: string, machine: Machine): Promise<Planner> {
    return new Planner(await openConfig(run, modelFolder, await loadObjective(run)), machine);
  }

  get mostExperts(): number {
    return Math.max(0, ...this.decoder.modules().map((module) => (module instanceof Experts ? module.count : 0)));
  }

  maxLengthOf(run: Run): number {
    return maxLengthOf(run, this.decoder, () => {});
  }

  sharingOf(run: Run): number {
    return ranksSharing(run.device, this.machine, ranksOnHost(run));
  }

  async sampleOf(run: Run): Promise<Sample> {
    const [objective, maxLength] = [await this.objectiveOf(run), this.maxLengthOf(run)];
    const data = this.data?.maxLength === maxLength ? this.data : undefined;
    if (data && !objective.sample) return dealtSample(run, run.ranks, data);
    const prompts = [data?.training, data?.heldOut].flatMap((all) => all?.lengthOf(longestOf(all).index) ?? []);
    return fullSample(
      run,
      run.ranks,
      shapeOf(objective, data ? Math.max(...prompts) : maxLength, run.microBatchTokens),
    );
  }

  /** The run's objective. `sft` or `reward` stands in for a user's that would lack its rows, or what it prepares or samples. */
  async objectiveOf(run: Run): Promise<Objective> {
    if (isBuiltIn(run)) return await loadObjective(run);
    const standIn = isRewardModel(this.decoder) ? reward() : sft(run);
    if (this.data?.maxLength !== this.maxLengthOf(run)) return standIn;
    const own = await loadObjective(run);
    return own.prepare || own.sample ? standIn : own;
  }

  async estimate(run: Run): Promise<Estimate> {
    const rehearsal = await this.#rehearsalOf(run);
    const [cost, process, sharing] = [await stepCostOf(rehearsal), PROCESS_BYTES[run.device], this.sharingOf(run)];
    const peak = cost.tensorPeak + process;
    const hostNeeded = offloads(run) ? ranksOnHost(run) * (cost.offloaded + PROCESS_BYTES.cpu) : 0;
    return { ...cost, workload: rehearsal.sample.workload, process, peak, sharing, needed: sharing * peak, hostNeeded };
  }

  /** An estimate's `needed`, if the machine has that much. It is quicker, most of all for a run that is far too large. */
  async neededIfFitting(run: Run): Promise<number | undefined> {
    const [process, sharing] = [PROCESS_BYTES[run.device], this.sharingOf(run)];
    const limit = this.#roomFor(run);
    const { hostMemory } = this.machine;
    const hostLimit = hostMemory && Math.max(0, Math.floor(hostMemory / ranksOnHost(run)) - PROCESS_BYTES.cpu);
    const tensorPeak = limit > 0 ? await tensorPeakOf(await this.#rehearsalOf(run), limit, hostLimit) : undefined;
    return tensorPeak === undefined ? undefined : sharing * (tensorPeak + process);
  }

  /** How much of a rank's room `sample` takes if every router sends all rows to one rank. Infinity if more than all. */
  async worstShare(run: Run, sample: Sample): Promise<number> {
    const room = this.#roomFor(run);
    if (room <= leastKept(this.decoder.parameters(), run)) return Infinity;
    const rehearsal = { ...(await this.#rehearsalOf(run, sample)), isCrowded: true };
    return ((await tensorPeakOf(rehearsal, room)) ?? Infinity) / room;
  }

  /** The bytes that one rank's tensors may take. */
  #roomFor(run: Run): number {
    return Math.floor((this.machine.memory ?? 0) / this.sharingOf(run)) - PROCESS_BYTES[run.device];
  }

  async #rehearsalOf(run: Run, sample?: Sample): Promise<Rehearsal> {
    const objective = await this.objectiveOf(run);
    const decoder = await openConfig(run, this.decoder.folder, objective);
    applyRows(decoder, rowsOf(this.decoder));
    const others = new Map<string, PretrainedDecoder>();
    const rewardModels = run.reward?.filter((one) => !isRewardModule(one)) ?? [];
    for (const name of [run.teacher ?? [], run.reference ?? [], rewardModels].flat())
      others.set(name, await openOtherModel(name, run, () => {}, false));
    return {
      decoder,
      others,
      run,
      objective,
      sample: sample ?? (await this.sampleOf(run)),
      memoryLimit: this.machine.memory,
      usesNccl: run.device === 'cuda' && this.sharingOf(run) === 1,
    };
  }
}
