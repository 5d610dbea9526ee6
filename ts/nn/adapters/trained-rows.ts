import { native } from '../../native/index.js';
import { withGradient } from '../../tensor/autograd/function.js';
import { isRecording } from '../../tensor/autograd/grad-mode.js';
import { noGrad, scope, type Tensor, tensor } from '../../tensor/index.js';
import * as ops from '../../tensor/ops/general.js';
import { embedding } from '../../tensor/ops/layers.js';
import { linearCrossEntropyAtRows, type UntemperedOptions } from '../../tensor/ops/matmul/cross-entropy.js';
import { detachSnapshotsFromFrozen } from '../../tensor/snapshots.js';
import { type Initializer, Parameter, type Region } from '../parameter.js';

/** Rows with neighbouring ids, which one copy moves. */
interface Stretch {
  readonly first: number;
  readonly id: number;
  count: number;
}

function stretchesOf(ids: readonly number[]): Stretch[] {
  const stretches: Stretch[] = [];
  for (const [first, id] of ids.entries()) {
    const last = stretches.at(-1);
    if (last && last.id + last.count === id) last.count++;
    else stretches.push({ first, id, count: 1 });
  }
  return stretches;
}

/** Values that take the place of some rows of a frozen embedding or head. They are f32 in any model. */
export class TrainedRows extends Parameter {
  readonly #stretches: readonly Stretch[];

  constructor(
    /** The table's row for each of these. */
    readonly ids: readonly number[],
    width: number,
    initializer: Initializer,
  ) {
    super([ids.length, width], initializer);
    this.#stretches = stretchesOf(ids);
  }

  /** Copies all these rows' `values` to where they lie in a part of the table. */
  writeInto(part: Tensor, { start, length }: Pick<Region, 'start' | 'length'>, values: Tensor): void {
    const [, width = 0] = this.shape;
    for (const { first, id, count } of this.#stretches) {
      const from = Math.max(start, id * width);
      const size = Math.min(start + length, (id + count) * width) - from;
      if (size <= 0) continue;
      scope(() => {
        const source = values.view((first - id) * width + from, [size]);
        native.copyInto(part.view(from - start, [size]).handle, source.handle);
      });
    }
  }

  /** What looking up `tokens` gives with these rows, given `found`, what it gave in the table. */
  lookUp(tokens: Tensor, found: Tensor, tableRows: number, paddingIndex?: number): Tensor {
    const { device, dtype } = found;
    const numbers = ops.arange(1, this.ids.length + 1, { dtype: 'f32', device });
    const numberOfId = ops.indexAdd(ops.zeros([tableRows], numbers), 0, this.#idsOn(found), numbers);
    // 0 for a token that has no row here.
    const own = ops.indexSelect(numberOfId, 0, tokens.reshape([tokens.size])).reshape(tokens.shape);
    const padding = paddingIndex === undefined ? -1 : this.ids.indexOf(paddingIndex);
    const replacing = embedding(ops.cast(this.value, dtype), ops.cast(ops.maximum(ops.sub(own, 1), 0), 'i32'), {
      paddingIndex: padding < 0 ? undefined : padding,
    });
    return ops.where(ops.gt(own, 0).reshape([...tokens.shape, 1]), replacing, found);
  }

  /** Gives `use` the table with these rows in it. For a gradient that takes a copy, and the gradient of all of it. */
  inTable<T>(table: Tensor, use: (table: Tensor) => T): T {
    if (!isRecording()) return this.#lend(table, () => use(table));
    const { value } = this;
    const copy = withGradient({
      name: 'trainedRows',
      inputs: [value],
      forward: () => {
        const output = ops.clone(table);
        this.#fill(output, value);
        return { output, saved: { ids: this.#idsOn(table) } };
      },
      backward: ({ grad, saved }) => [ops.indexSelect(grad.reshape(table.shape), 0, saved.ids)],
    });
    return use(copy);
  }

  /** @internal `linearCrossEntropy` on the table with these rows in it, which needs neither a copy nor its gradient. */
  crossEntropy(hidden: Tensor, table: Tensor, labels: Int32Array, options: UntemperedOptions) {
    const rows = { ids: this.#idsOn(table), values: this.value };
    return this.#lend(table, () => linearCrossEntropyAtRows(hidden, table, rows, labels, options));
  }

  /** The table gets its own rows back before anything else can see it, since checkpoints hold its checksum. */
  #lend<T>(table: Tensor, body: () => T): T {
    const own = noGrad(() => ops.indexSelect(table, 0, this.#idsOn(table)));
    detachSnapshotsFromFrozen();
    this.#fill(table, this.value);
    try {
      return body();
    } finally {
      this.#fill(table, own);
    }
  }

  #fill(table: Tensor, values: Tensor): void {
    noGrad(() => this.writeInto(table, { start: 0, length: table.size }, values));
  }

  #idsOn({ device }: Tensor): Tensor {
    return tensor(Int32Array.from(this.ids), { device });
  }
}
