// Dropout's masks, worked out from the definition of the random numbers.

export const KEY = 0xfedc_ba98_7654_3210n;

function absorb(state, word) {
  let x = BigInt.asUintN(64, (state ^ BigInt(word)) + 0x9e3779b97f4a7c15n);
  x = BigInt.asUintN(64, (x ^ (x >> 30n)) * 0xbf58476d1ce4e5b9n);
  x = BigInt.asUintN(64, (x ^ (x >> 27n)) * 0x94d049bb133111ebn);
  return x ^ (x >> 31n);
}

/** Dropout's factor for each position in a row. */
export function keepFactors(probability, rowKey, head) {
  const state = [KEY, rowKey, head].reduce(absorb, 0n);
  const [offset, salt] = [state, state >> 32n].map((half) => Number(BigInt.asIntN(32, half)));
  return (position) => {
    let x = (position + offset) | 0;
    x = Math.imul(x ^ (x >>> 17), 0xed5ad4bb) ^ salt;
    x = Math.imul(x ^ (x >>> 11), 0xac4c1b51);
    x = Math.imul(x ^ (x >>> 15), 0x31848bab);
    return (x ^ (x >>> 14)) >>> 1 >= Math.round(probability * 2 ** 31) ? 1 / (1 - probability) : 0;
  };
}
