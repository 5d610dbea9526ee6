// Arrays that are laid end to end.

/** Where each part starts, and then where the last one ends. */
export function offsetsOf(lengths: readonly number[]): number[] {
  const offsets = [0];
  for (const length of lengths) offsets.push((offsets.at(-1) as number) + length);
  return offsets;
}

/** The parts in one new array of the given type. */
export function joined<Joined extends Int32Array | Float32Array>(
  Type: new (length: number) => Joined,
  parts: readonly ArrayLike<number>[],
): Joined {
  const all = new Type(parts.reduce((total, { length }) => total + length, 0));
  let end = 0;
  for (const part of parts) {
    all.set(part, end);
    end += part.length;
  }
  return all;
}
