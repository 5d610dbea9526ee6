// Random programs over a 2 × 2 grid of ranks. One runs as one rank with real collectives, or as all four in one process.
import { backward, LossContext, ops, tensor } from '../../dist/index.js';
import { range, total } from '../support/arrays.js';
import { seededRandom } from '../support/seeded-random.js';

export const RANKS = 4;
const [ROWS, COLUMNS, VARIABLES] = [4, 2, 3];
/** By slot, the ranks that share a group with `rank`. */
const MEMBERS = [(rank) => [rank & 2, (rank & 2) + 1], (rank) => [rank & 1, (rank & 1) + 2], () => range(RANKS)];

/** The rows that member `from` sends to each of `size` members. Some get none. */
const sendCounts = (from, size) => range(size).map((to) => (to === from ? 1 : to === (from + 1) % size ? ROWS - 1 : 0));
const rowsOf = (x, first, count) => ops.slice(x, 0, first, first + count);
const sumOf = (parts) => parts.reduce((sum, part) => ops.add(sum, part));
const blend = (x, size) => sumOf(range(size).map((part) => ops.mul(rowsOf(x, part * ROWS, ROWS), 1 / (part + 1))));
const spread = (x, size) => ops.concat(range(size).map((part) => ops.mul(x, 1 / (part + 1))));

/** Each keeps the shape. `alone` gives a member's result from all members' inputs, without collectives. */
const COLLECTIVES = {
  allReduce: { scoped: (group, x) => group.allReduce(x), alone: sumOf },
  broadcast: { scoped: (group, x) => group.broadcast(x, 1), alone: (inputs) => inputs[1] },
  allGather: {
    scoped: (group, x) => blend(group.allGather(x), group.size),
    alone: (inputs) => blend(ops.concat(inputs), inputs.length),
  },
  reduceScatter: {
    scoped: (group, x) => group.reduceScatter(spread(x, group.size)),
    alone: (inputs, member) => rowsOf(sumOf(inputs.map((x) => spread(x, inputs.length))), member * ROWS, ROWS),
  },
  allToAll: {
    scoped: (group, x) => {
      const received = range(group.size).map((from) => sendCounts(from, group.size)[group.rank]);
      return group.allToAll(x, sendCounts(group.rank, group.size), received);
    },
    alone: (inputs, member) =>
      ops.concat(
        inputs.map((x, from) => {
          const counts = sendCounts(from, inputs.length);
          return rowsOf(x, total(counts.slice(0, member)), counts[member]);
        }),
      ),
  },
};

/** Values are numbered: the variables, a constant, and then each step's result. Every rank makes its own choices. */
export function randomProgram(seed) {
  const random = seededRandom(seed);
  const below = (limit) => Math.floor(random() * limit);
  const slots = 2 + below(2);
  const steps = range(3 + below(6)).map((step) => {
    const known = VARIABLES + 1 + step;
    const pick = () => (random() < 0.6 ? known - 1 - below(2) : below(known));
    const operands = range(RANKS).map(() => range(1 + below(2)).map(pick));
    return { slot: below(slots), collective: Object.keys(COLLECTIVES)[below(5)], operands };
  });
  const kept = range(RANKS).map(() => range(VARIABLES + 1 + steps.length).filter(() => random() < 0.12));
  const starts = range(RANKS).map(() =>
    range(VARIABLES + 1).map(() => range(ROWS * COLUMNS).map(() => random() - 0.5)),
  );
  return { slots, steps, kept, starts };
}

const startOf = ({ starts }, rank) =>
  starts[rank].map((values, index) => {
    const value = tensor(values, { shape: [ROWS, COLUMNS] });
    return index < VARIABLES ? value.requireGradient() : value;
  });
const inputOf = (values, operands) => ops.tanh(sumOf(operands.map((index) => values[index])));
const lossOf = (values, kept) => sumOf([tensor(0), ...kept.map((index) => ops.sum(ops.sin(values[index])))]);
const gradientsOf = (values, gradients) =>
  values.slice(0, VARIABLES).map((one) => gradients?.get(one)?.toArray() ?? null);

export function runAsRank(program, group) {
  const slots = range(program.slots).map((slot) => group.subgroup(MEMBERS[slot](group.rank)));
  const context = new LossContext({ slots, coordinator: group });
  const values = startOf(program, group.rank);
  for (const { slot, collective, operands } of program.steps) {
    values.push(COLLECTIVES[collective].scoped(context.slot(slot), inputOf(values, operands[group.rank])));
  }
  const { sum, rounds, anchors } = context.complete(lossOf(values, program.kept[group.rank]), 1);
  return { rounds, anchors, gradients: gradientsOf(values, backward(sum)) };
}

/** Each rank's gradients. */
export function runAlone(program) {
  const byRank = range(RANKS).map((rank) => startOf(program, rank));
  for (const { slot, collective, operands } of program.steps) {
    const inputs = byRank.map((values, rank) => inputOf(values, operands[rank]));
    for (const [rank, values] of byRank.entries()) {
      const members = MEMBERS[slot](rank);
      values.push(
        COLLECTIVES[collective].alone(
          members.map((member) => inputs[member]),
          members.indexOf(rank),
        ),
      );
    }
  }
  const loss = sumOf(byRank.map((values, rank) => lossOf(values, program.kept[rank])));
  const gradients = loss.needsGradient ? backward(loss) : undefined;
  return byRank.map((values) => gradientsOf(values, gradients));
}
