/*
 * Note: a block that ranks share is updated by each of them
 * Blocks are counted in the logical parameter, so a shard may begin or end inside one. Its rank fetches the rest of that
 * block's weights and gradients before anything is written, computes the whole block as its neighbour does, keeps all of
 * the block's state, and writes only its own weights.
 */
import { allOrNone } from '../../distributed/job/all-or-none.js';
import type { Group } from '../../distributed/job/group.js';
import type { Parameter, Region } from '../../nn/parameter.js';
import type { Tensor } from '../../tensor/index.js';
import {
  type BlockSlot,
  type Blocks,
  blocksTouching,
  endOf,
  layoutOf,
  overlap,
  type Range,
  scaled,
} from '../slot-layout.js';
import { mapValues, zeros } from '../state.js';
import {
  gradientOf,
  inAlgorithm,
  type Job,
  type Pass,
  PIECE,
  piecesOf,
  updatePiece,
  viewOf,
  weightOf,
} from './pieces.js';
import { copyInto, LABEL, regionsOf, type Transfer, transfer } from './transfers.js';

const READERS = { weight: weightOf, gradient: gradientOf };
type Input = keyof typeof READERS;

/** Elements of one of a rank's blocks that another rank holds. */
interface Edge extends Transfer {
  readonly input: Input;
  /** Only on the rank that needs them. */
  values?: Tensor;
}

const blocksOf = ({ group }: Job): Blocks => group.algorithm.blocks as Blocks;

/** This rank's slots before the first step. */
export const firstSlots = (parameter: Parameter, blocks: Blocks): Record<string, Tensor> =>
  mapValues(blocks.slots, ({ dtype }, name) =>
    zeros([layoutOf(parameter, blocks, name).capacity], dtype, parameter.shard.device),
  );

/** Elements that lie in the blocks of the rank `to`, and in the region of the rank `from`. */
export type Lack = Omit<Transfer, 'job'>;

export function lacksOf(regions: readonly Region[], size: number): Lack[] {
  return regions.flatMap((region, to) => {
    if (region.length === 0) return [];
    const seen = scaled(blocksTouching(region, size), size);
    const before = { start: seen.start, length: region.start - seen.start };
    const after = { start: endOf(region), length: endOf(seen) - endOf(region) };
    return [before, after]
      .filter(({ length }) => length > 0)
      .flatMap((lacking) => regions.flatMap((held, from) => (held.counted ? { ...overlap(lacking, held), from } : [])))
      .filter(({ length }) => length > 0)
      .map((part) => ({ ...part, to }));
  });
}

const edgesOf = (job: Job, regions: readonly Region[]): Edge[] =>
  lacksOf(regions, blocksOf(job).size).flatMap((lack) =>
    (['weight', 'gradient'] as const).map((input) => ({ ...lack, job, input })),
  );

/** One row for each of the blocks `rows`. */
function rowsOf(job: Job, input: Input, rows: Range, edges: readonly Edge[]): Tensor {
  const [{ size }, { region, shard }] = [blocksOf(job), job.parameter];
  const seen = scaled(rows, size);
  const own = overlap(seen, region);
  if (own.length === seen.length) return READERS[input](job, own).view(0, [rows.length, size]);
  const values = zeros([rows.length, size], 'f32', shard.device);
  copyInto(viewOf(values, seen, own), READERS[input](job, own));
  for (const edge of edges) {
    const isWanted = edge.input === input && overlap(edge, seen).length > 0;
    if (isWanted && edge.values) copyInto(viewOf(values, seen, edge), edge.values);
  }
  return values;
}

export function blockPass(ranks: Group | undefined, jobs: readonly Job[]): Pass {
  const regions = regionsOf(ranks, jobs);
  const edges = jobs.map((job, index) => edgesOf(job, regions[index] ?? []));
  allOrNone(ranks, LABEL, () => {
    for (const edge of edges.flat().filter(({ to }) => to === ranks?.rank)) {
      edge.values = zeros([edge.length], 'f32', edge.job.parameter.shard.device);
    }
  });
  transfer(
    ranks,
    edges.flat(),
    (edge, target) => copyInto(target, READERS[edge.input](edge.job, edge)),
    (edge, values) => copyInto(edge.values as Tensor, values),
  );

  return (write) =>
    allOrNone(ranks, LABEL, () => {
      for (const [index, job] of jobs.entries()) {
        const [{ size, slots }, { parameter, lr, step }] = [blocksOf(job), job];
        const held = blocksTouching(parameter.region, size);
        for (const rows of piecesOf(held, Math.ceil(PIECE / size))) {
          inAlgorithm(job, () => {
            const read = (input: Input): Tensor => rowsOf(job, input, rows, edges[index] ?? []);
            const state = mapValues(job.state?.slots ?? {}, (values, name) => {
              const { width } = slots[name] as BlockSlot;
              return values.view((rows.start - held.start) * width, [rows.length, width]);
            });
            const current = { weight: read('weight'), gradient: read('gradient'), state, lr, step };
            const seen = scaled(rows, size);
            updatePiece(job, current, seen, overlap(seen, parameter.region), write);
          });
        }
      }
    });
}
