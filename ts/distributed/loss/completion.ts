import { ShardlineError } from '../../native/index.js';
import { type Edge, type Node, Reach } from '../../tensor/autograd/graph.js';
import { exchangeJson } from '../job/exchange-json.js';
import type { Group } from '../job/group.js';
import type { ScopedGroup, ScopeEntry } from './scoped-group.js';

/*
 * Note: rounds and anchors
 * Ranks differ in which collectives their loss reaches, and one that a rank left out of its backward pass would leave
 * its peers waiting. In a round, each rank tells the coordinator group which entries of each scope it reaches. A rank
 * anchors those that a peer reaches and it does not, which can make it reach further entries, so rounds repeat. Every
 * rank sees every report, so all of them know, without another vote, when a round has found nothing new.
 */

/** Ranks disagree about a loss context. `slot` is the scope in question, if the problem lies in one. */
export class CompletionError extends ShardlineError {
  constructor(
    message: string,
    /** The context's slot at fault, if there is one. */
    readonly slot?: number,
  ) {
    super('completion', slot === undefined ? message : `slot ${slot}: ${message}`);
  }
}

interface ScopeReport {
  ranks: readonly number[];
  /** A digit per entry. */
  reached: string;
  /** Digits per entry. */
  flags: string[];
}

interface Report<Facts> {
  scopes: ScopeReport[];
  facts: Facts;
}

export interface Agreement<Facts> {
  /** The last, quiet round counts. */
  rounds: number;
  /** How many entries this rank anchored. */
  anchors: number;
  /** What the backward pass must run on this rank, whether or not its loss reaches it. */
  nodes: Set<Node>;
  /** What each rank sent along, by world rank. */
  facts: Map<number, Facts>;
}

const digits = (bits: readonly boolean[]): string => bits.map(Number).join('');

function reportOn({ group, entries }: ScopedGroup, reach: Reach): ScopeReport {
  const reached = digits(entries.map(({ node }) => reach.nodes.has(node)));
  return { ranks: group.ranks, reached, flags: entries.map((entry) => digits(entry.flags?.(reach) ?? [])) };
}

/** Every rank checks all reports, so that all of them throw the same error. */
function checkAlike(reports: Map<number, Report<unknown>>): void {
  const counts = [...reports].map(([rank, { scopes }]) => ({ rank, slots: scopes.length }));
  const odd = counts.find(({ slots }) => slots !== counts[0]?.slots);
  if (odd) {
    const problem = `rank ${odd.rank} gave ${odd.slots} slots, but rank ${counts[0]?.rank} gave ${counts[0]?.slots}`;
    throw new CompletionError(`${problem}; all ranks must give the same number`);
  }
  // A group's members make one claim, and checking it for each of them would take the cube of their number.
  const checked = new Set<string>();
  for (const [rank, { scopes }] of reports) {
    for (const [slot, own] of scopes.entries()) {
      const claim = `${slot} ${own.reached.length} ${own.ranks}`;
      if (checked.has(claim)) continue;
      checked.add(claim);
      for (const peer of own.ranks) {
        const theirs = reports.get(peer)?.scopes[slot];
        if (String(theirs?.ranks) !== String(own.ranks)) {
          throw new CompletionError(
            `rank ${rank} has the group [${own.ranks}], but rank ${peer} has [${theirs?.ranks}]`,
            slot,
          );
        }
        if (theirs?.reached.length !== own.reached.length) {
          const problem = `rank ${rank} recorded ${own.reached.length} collectives, but rank ${peer} ${theirs?.reached.length}`;
          throw new CompletionError(problem, slot);
        }
      }
    }
  }
}

/** Whether no rank, in any group, has an entry left to anchor. */
function isQuiet(reports: Map<number, Report<unknown>>): boolean {
  return [...reports.values()].every(({ scopes }) =>
    scopes.every(({ ranks: [first = 0], reached }, slot) => reports.get(first)?.scopes[slot]?.reached === reached),
  );
}

/** This rank's entries, each with what any rank of its group reported. */
function* merged(
  scopes: readonly ScopedGroup[],
  reports: Map<number, Report<unknown>>,
): Generator<{ entry: ScopeEntry; reached: boolean; flags: boolean[] }> {
  for (const { group, entries, slot } of scopes) {
    const peers = group.ranks.flatMap((rank) => reports.get(rank)?.scopes[slot] ?? []);
    for (const [i, entry] of entries.entries()) {
      const flags = Array.from(peers[0]?.flags[i] ?? '', (_, bit) =>
        peers.some((peer) => peer.flags[i]?.[bit] === '1'),
      );
      yield { entry, reached: peers.some((peer) => peer.reached[i] === '1'), flags };
    }
  }
}

/** Runs rounds until all ranks reach the same entries. `facts` travel with the reports. */
export function agree<Facts>(
  coordinator: Group,
  scopes: readonly ScopedGroup[],
  loss: Edge | undefined,
  facts: Facts,
): Agreement<Facts> {
  const reach = new Reach(scopes.some(({ entries }) => entries.length > 0) ? loss : undefined);
  let anchors = 0;
  for (let rounds = 1; ; rounds++) {
    const own: Report<Facts> = { scopes: scopes.map((scoped) => reportOn(scoped, reach)), facts };
    const reports = exchangeJson(coordinator, `completing a loss, round ${rounds}`, own);
    const byRank = new Map(reports.map((report, i) => [coordinator.ranks[i] ?? i, report]));
    if (rounds === 1) checkAlike(byRank);

    const entries = [...merged(scopes, byRank)];
    if (isQuiet(byRank)) {
      const nodes = entries.flatMap(({ entry, reached, flags }) => [
        ...(reached ? [entry.node] : []),
        ...(entry.settle?.(flags) ?? []),
      ]);
      return {
        rounds,
        anchors,
        nodes: new Set(nodes),
        facts: new Map([...byRank].map(([rank, report]) => [rank, report.facts])),
      };
    }
    const missing = entries.filter(({ entry, reached }) => reached && !reach.nodes.has(entry.node));
    for (const { entry } of missing) reach.addNode(entry.node);
    anchors += missing.length;
  }
}

/** Adds to the agreed `nodes` those that a scope of this rank alone must run with them. */
export function settleAlone({ entries }: ScopedGroup, loss: Edge | undefined, nodes: Set<Node>): void {
  const reach = new Reach(loss);
  for (const node of nodes) reach.addNode(node);
  for (const { node, flags, settle } of entries) {
    if (reach.nodes.has(node)) nodes.add(node);
    for (const brought of settle?.(flags?.(reach) ?? []) ?? []) nodes.add(brought);
  }
}
