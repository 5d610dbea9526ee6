import { ShardlineError } from '../../native/index.js';
import type { Dispatcher, ExpertRows } from '../../nn/layers/experts.js';
import { activeRegion, onlyOnce } from '../../tensor/autograd/recompute.js';
import type { Tensor } from '../../tensor/index.js';
import { regroupRows } from '../../tensor/ops/experts/dispatch.js';
import { ExpertCounts } from '../../tensor/ops/support/expert-counts.js';
import { GatheredRows, gatherRows } from '../../tensor/ops/support/gathered-rows.js';
import { exchangeJson } from '../job/exchange-json.js';
import type { Group } from '../job/group.js';
import { addInOrder } from '../loss/counts.js';
import type { ScopedGroup } from '../loss/scoped-group.js';
import { ownedExperts } from '../mesh.js';

export type Compute = (local: ExpertRows) => Tensor;

/** Rows in the order of the ranks that sent them, and then of this rank's experts. */
export interface ArrivedRows extends Omit<ExpertRows, 'counts'> {
  /** For each sender, the rows of each expert. */
  readonly bySource: readonly (readonly number[])[];
}

/** Sends rows to the ranks that own their experts, and brings the results back in the order that they left in. */
export class AllToAllDispatcher implements Dispatcher {
  constructor(
    readonly group: Group,
    /** Names the layer in errors. */
    readonly name: string,
    /** The group's scope in the forward pass that is running. */
    readonly currentScope: () => ScopedGroup,
  ) {}

  /** The counts leave for the host first, and the rows are put in order while they travel. */
  announce({ rows, counts }: ExpertRows): void {
    if (activeRegion()?.replaying) return;
    counts.startReading();
    if (rows instanceof GatheredRows) rows.write();
  }

  dispatch(sorted: ExpertRows, compute: Compute): Tensor {
    const { group } = this;
    const { scoped, allCounts } = onlyOnce(() => ({
      scoped: this.currentScope(),
      allCounts: exchangeJson(group, `the row counts of ${this.name}`, sorted.counts.read()),
    }));
    const counts = allCounts[group.rank] as readonly number[];
    if (allCounts.some((theirs) => theirs.length !== counts.length)) {
      throw new ShardlineError('collective', `ranks disagree on the number of experts in ${this.name}`);
    }
    const ownedBy = (rank: number, perExpert: readonly number[]): number[] => {
      const { first, count } = ownedExperts(counts.length, group.size, rank);
      return perExpert.slice(first, first + count);
    };
    const bySource = allCounts.map((theirs) => ownedBy(group.rank, theirs));
    const sent = group.ranks.map((_, rank) => addInOrder(ownedBy(rank, counts)));
    const received = bySource.map(addInOrder);

    const bring = (x: Tensor): Tensor => scoped.allToAll(x, sent, received);
    const { rows, keys } = sorted;
    const arrived = { rows: bring(rows), keys: keys && { ...keys, rows: bring(keys.rows) }, bySource };
    return scoped.allToAll(this.run(arrived, compute), received, sent);
  }

  /** Returns the results in the order of `rows`. */
  protected run({ rows, keys, bySource }: ArrivedRows, compute: Compute): Tensor {
    const byExpert = (bySource[0] ?? []).map((_, expert) => bySource.map((source) => source[expert] ?? 0));
    const counts = new ExpertCounts(byExpert.map(addInOrder));
    if (byExpert.length === 1) return compute({ rows, counts, keys });
    const results = compute({
      rows: regroupRows(rows, bySource, gatherRows),
      counts,
      keys: keys && { ...keys, rows: regroupRows(keys.rows, bySource) },
    });
    return regroupRows(results, byExpert);
  }
}
