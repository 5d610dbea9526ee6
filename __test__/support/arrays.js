// Index arithmetic for references, on arrays of the form `{ shape, data }`.

export const sizeOf = (shape) => shape.reduce((product, size) => product * size, 1);

/** One past the number of elements that a general kernel gives to a task. */
export const PAST_GRAIN = 32 * 1024 + 1;

/** An array whose elements are `valueAt(position)`. The position is reused between calls. */
export function build(shape, valueAt, dtype) {
  const [data, position] = [new Float64Array(sizeOf(shape)), shape.map(() => 0)];
  for (let i = 0; i < data.length; i++) {
    data[i] = valueAt(position);
    for (let dim = shape.length - 1; dim >= 0 && ++position[dim] === shape[dim]; dim--) position[dim] = 0;
  }
  return { shape, data, dtype };
}

/** Where a position lies in the data of an array of `shape`, which broadcasts. */
export function offsetOf(shape, position) {
  const added = position.length - shape.length;
  let offset = 0;
  for (let dim = 0; dim < shape.length; dim++)
    offset = offset * shape[dim] + (shape[dim] === 1 ? 0 : position[added + dim]);
  return offset;
}

/** The element of an array at a position. A number is the same everywhere. */
export const at = (x, position) => (typeof x === 'number' ? x : x.data[offsetOf(x.shape, position)]);

/** Applies `combine` to the elements of up to three arrays or numbers, which broadcast. */
export function elementwise([a, b = 0, c = 0], combine, dtype) {
  const shapes = [a, b, c].map((x) => x.shape ?? []);
  const rank = Math.max(...shapes.map((shape) => shape.length));
  const shape = Array.from(
    { length: rank },
    (_, dim) => shapes.map((own) => own.at(dim - rank) ?? 1).find((size) => size !== 1) ?? 1,
  );
  return build(shape, (position) => combine(at(a, position), at(b, position), at(c, position)), dtype);
}

/** Applies `summarize` to each list of elements that differ only in `dims`, and keeps those dimensions with size 1. */
export function summarized(x, dims, summarize) {
  const shape = x.shape.map((size, dim) => (dims.includes(dim) || dims.includes(dim - x.shape.length) ? 1 : size));
  const lists = Array.from({ length: sizeOf(shape) }, () => []);
  build(x.shape, (position) => lists[offsetOf(shape, position)].push(at(x, position)));
  return { shape, data: Float64Array.from(lists.map(summarize)) };
}

export const total = (values) => values.reduce((sum, value) => sum + value, 0);
export const greatest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
export const range = (length) => Array.from({ length }, (_, i) => i);

export function logSumExp(values) {
  const shift = Number.isFinite(greatest(values)) ? greatest(values) : 0;
  return shift + Math.log(total(values.map((value) => Math.exp(value - shift))));
}

/** The rows of an array along its last dimension. */
export function rowsOf({ shape, data }) {
  const width = shape.at(-1);
  return range(sizeOf(shape.slice(0, -1))).map((row) => data.subarray(row * width, (row + 1) * width));
}

/** The inverse of `rowsOf`. */
export function fromRows(shape, rows, dtype) {
  const data = new Float64Array(sizeOf(shape));
  for (const [index, row] of rows.entries()) data.set(row, index * row.length);
  return { shape, data, dtype };
}
