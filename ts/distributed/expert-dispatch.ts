import { ShardlineError } from '../native/index.js';
import type { Dispatcher, ExpertRows } from '../nn/experts.js';
import type { Tensor } from '../tensor/index.js';
import { regroupRows } from '../tensor/ops/layers.js';
import { onlyOnce } from '../tensor/recompute.js';
import { exchangeJson } from './exchange-json.js';
import type { Group } from './group.js';
import { ownedExperts } from './mesh.js';
import type { ScopedGroup } from './scoped-group.js';

const sum = (counts: readonly number[]): number => counts.reduce((total, count) => total + count, 0);

/** Sends rows to the ranks that own their experts, and brings the results back in the order that they left in. */
export class AllToAllDispatcher implements Dispatcher {
  constructor(
    readonly group: Group,
    /** Names the layer in errors. */
    readonly name: string,
    /** The group's scope in the forward pass that is running. */
    readonly currentScope: () => ScopedGroup,
  ) {}

  dispatch({ rows, counts, keys }: ExpertRows, compute: (local: ExpertRows) => Tensor): Tensor {
    const { group } = this;
    const { scoped, allCounts } = onlyOnce(() => ({
      scoped: this.currentScope(),
      allCounts: exchangeJson(group, `the row counts of ${this.name}`, counts),
    }));
    if (allCounts.some((theirs) => theirs.length !== counts.length)) {
      throw new ShardlineError('collective', `ranks disagree on the number of experts in ${this.name}`);
    }
    const ownedBy = (rank: number, perExpert: readonly number[]): number[] => {
      const { first, count } = ownedExperts(counts.length, group.size, rank);
      return perExpert.slice(first, first + count);
    };
    const bySource = allCounts.map((theirs) => ownedBy(group.rank, theirs));
    const byExpert = ownedBy(group.rank, counts).map((_, expert) => bySource.map((source) => source[expert] ?? 0));
    const sent = group.ranks.map((_, rank) => sum(ownedBy(rank, counts)));
    const received = bySource.map(sum);

    const bring = (x: Tensor): Tensor => regroupRows(scoped.allToAll(x, sent, received), bySource);
    const results = compute({
      rows: bring(rows),
      counts: byExpert.map(sum),
      keys: keys && { ...keys, rows: bring(keys.rows) },
    });
    return scoped.allToAll(regroupRows(results, byExpert), received, sent);
  }
}
