/*
 * Note: 8-bit moments need only gradients from other ranks
 * A block's scale depends on all of its moments, and those on nothing but gradients. So a rank whose shard begins or ends
 * inside a block fetches the rest of that block's gradients, and the kernel computes the block's moments as the
 * neighbour's does. The gradients travel scaled and clipped, which takes a vote before the step's own.
 */
import { allOrNone } from '../distributed/job/all-or-none.js';
import type { Group } from '../distributed/job/group.js';
import type { Parameter } from '../nn/parameter.js';
import type { Tensor } from '../tensor/index.js';
import { CODED_BLOCKS } from './algorithms.js';
import { type Lack, lacksOf } from './custom/blocks.js';
import { gradientOf, type Job } from './custom/pieces.js';
import { copyInto, LABEL, regionsOf, transfer } from './custom/transfers.js';
import { zeros } from './state.js';

const { size: BLOCK } = CODED_BLOCKS;

const keepsCodes = ({ group }: Job): boolean => group.algorithm.blocks === CODED_BLOCKS;

/** The blocks of 8-bit moments that ranks share. All ranks make the same calls, and get the same answers. */
export class SharedBlocks {
  /** An optimizer's parameters never change their layout. */
  readonly #lacks = new Map<Parameter, readonly Lack[]>();

  constructor(private readonly ranks: Group | undefined) {}

  /** False once it is known that every shard of these consists of whole blocks. */
  mayBeAmong(jobs: readonly Job[]): boolean {
    const mayShare = (job: Job): boolean => keepsCodes(job) && this.#lacks.get(job.parameter)?.length !== 0;
    return this.ranks !== undefined && jobs.some(mayShare);
  }

  /** For those of `all` that are `due`, what the native step takes as `edges`. They last until the open scope ends. */
  fetch(all: readonly Job[], due: readonly Job[]): Map<Parameter, Tensor> {
    const { ranks } = this;
    const unknown = all.filter((job) => keepsCodes(job) && !this.#lacks.has(job.parameter));
    const regions = unknown.length > 0 ? regionsOf(ranks, unknown) : [];
    for (const [index, { parameter }] of unknown.entries())
      this.#lacks.set(parameter, lacksOf(regions[index] ?? [], BLOCK));

    const parts = due.flatMap((job) => (this.#lacks.get(job.parameter) ?? []).map((lack) => ({ ...lack, job })));
    const wanting = new Set(parts.flatMap(({ to, job }) => (to === ranks?.rank ? job.parameter : [])));
    const edges = allOrNone(
      ranks,
      LABEL,
      () => new Map([...wanting].map((one) => [one, zeros([2, BLOCK], 'f32', one.shard.device)])),
    );
    transfer(
      ranks,
      parts,
      (part, target) => copyInto(target, gradientOf(part.job, part)),
      ({ job: { parameter }, start, length }, values) => {
        const at = (start < parameter.region.start ? 0 : BLOCK) + (start % BLOCK);
        copyInto((edges.get(parameter) as Tensor).view(at, [length]), values);
      },
    );
    return edges;
  }
}
