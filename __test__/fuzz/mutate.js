// Seeded changes to valid input: to its bytes, its words or its JSON.
import { seededRandom } from '../support/seeded-random.js';

export function diceFor(seed) {
  const random = seededRandom(seed);
  const below = (count) => Math.floor(random() * count);
  return {
    below,
    oneIn: (count) => below(count) === 0,
    pick: (items) => items[below(items.length)],
    list: (least, most, make) => Array.from({ length: least + below(most - least + 1) }, (_, at) => make(at)),
  };
}

const LARGE = [
  [0xff, 0xff, 0xff, 0x7f],
  [0xfe, 0xff, 0xff, 0xff, 0x07],
  [0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff],
];

export function mutateBytes(dice, given) {
  const at = dice.below(given.length);
  const put = (count, bytes) => Buffer.concat([given.subarray(0, at), Buffer.from(bytes), given.subarray(at + count)]);
  const [large, from] = [dice.pick(LARGE), dice.below(given.length)];
  const bytes = dice.pick([
    () => put(1, [given[at] ^ (1 << dice.below(8))]),
    () => put(1, [given[at] + dice.pick([-2, -1, 1, 2])]),
    () => put(1, [dice.pick([0, 1, 0x7f, 0x80, 0xff, dice.below(256)])]),
    () => put(large.length, large),
    () => put(large.length, Buffer.alloc(large.length)),
    () => put(dice.below(9), given.subarray(from, from + dice.below(9))),
    () => (dice.oneIn(3) ? given.subarray(0, at) : put(1, large)),
  ])();
  return dice.oneIn(3) ? mutateBytes(dice, bytes) : bytes;
}

/** Removes or replaces a word or a sign, or adds one of `words`. */
export function mutateText(dice, text, words) {
  const parts = text.match(/\w+|[^\w]/gsu) ?? [];
  const added = dice.oneIn(4) ? [] : [dice.pick(dice.oneIn(4) && parts.length > 0 ? parts : words)];
  parts.splice(dice.below(parts.length + 1), dice.below(2), ...added);
  return dice.oneIn(3) ? mutateText(dice, parts.join(''), words) : parts.join('');
}

const NUMBERS = [0, 1, -1, 0.5, 2 ** 31, 2 ** 32, 2 ** 53 - 1, 2 ** 53, 1e308, 5e-324];
const TEXTS = ['', ' ', '__proto__', 'constructor', 'toString', '0', '[]', '{}', '[', '\0', '\ud800', '9'.repeat(19)];
const OTHERS = [null, true, false, [], {}, [[]], [null], { toString: 0 }];

function placesIn(owner) {
  if (typeof owner !== 'object' || owner === null) return [];
  return Object.keys(owner).flatMap((key) => [[owner, key], ...placesIn(owner[key])]);
}

/** Changes a few values or keys of a copy. `words` are further keys and strings to try. */
export function mutateJson(dice, given, words = TEXTS) {
  const root = [structuredClone(given)];
  const places = placesIn(root);
  const [owner, key] = dice.pick(places);
  const value = owner[key];
  const alike = places.map(([other, name]) => other[name]).filter((other) => typeof other === typeof value);
  const set = (name, to) =>
    Object.defineProperty(owner, name, { value: to, enumerable: true, writable: true, configurable: true });
  const word = dice.pick(dice.oneIn(2) ? words : TEXTS);
  dice.pick([
    () => set(key, structuredClone(dice.pick(alike))),
    () => set(key, typeof value === 'number' ? value + dice.pick([-1, 1]) : JSON.stringify(value)),
    () => set(key, typeof value === 'number' ? dice.pick(NUMBERS) : word),
    () => set(key, dice.pick([...NUMBERS, ...OTHERS, ...OTHERS, [value]])),
    () => (Array.isArray(owner) ? owner.splice(key, 1) : delete owner[key]),
    () => (Array.isArray(owner) ? owner.splice(key, 0, value) : set(word, value)),
  ])();
  const json = JSON.parse(JSON.stringify(root[0] ?? null));
  return dice.oneIn(3) ? mutateJson(dice, json, words) : json;
}
