// Writes the prompts of both examples, with held-out ones that training never sees.
// Usage: node build/examples/reinforcement/make-data.js FOLDER
import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';

const [folder = 'prompts'] = process.argv.slice(2);

let state = 1;
/** From `least` up to `end`, by Park and Miller's generator. */
function between(least: number, end: number): number {
  state = (state * 48_271) % 2_147_483_647;
  return least + (state % (end - least));
}
const oneOf = <Item>(items: readonly Item[]): Item => items[between(0, items.length)] as Item;

const NAMES = 'Anna Ben Carla David Emma Frank Grace Hugo Ida Jack Kate Leo Maria Noah Olga Paul Rosa Sam Tina Victor';

function person(isHeldOut: boolean): object {
  const names = NAMES.split(' ');
  const [name, age] = [oneOf(isHeldOut ? names.slice(14) : names.slice(0, 14)), between(18, 90)];
  const fact = oneOf([`${name} is ${age}.`, `${name} turned ${age} today.`, `My friend ${name} is ${age} years old.`]);
  const prompt = [
    { role: 'system', content: 'Reply in JSON with name and age.' },
    { role: 'user', content: fact },
  ];
  return { prompt, name, age };
}

/** A small model calls no tool by itself, so each prompt shows one call. What to do with a result is not shown. */
const WORKED_CALL = [
  { role: 'user', content: 'What is 52*17?' },
  { role: 'assistant', content: '', tool_calls: [{ function: { name: 'calculator', arguments: { sum: '52*17' } } }] },
];

function product(isHeldOut: boolean): object {
  const [a, b] = [isHeldOut ? between(80, 100) : between(12, 80), between(12, 100)];
  return { prompt: [...WORKED_CALL, { role: 'user', content: `What is ${a}*${b}?` }], answer: a * b };
}

mkdirSync(folder, { recursive: true });
for (const [task, rowOf] of Object.entries({ json: person, calculator: product })) {
  for (const [part, length] of Object.entries({ train: 200, test: 16 })) {
    const rows = Array.from({ length }, () => `${JSON.stringify(rowOf(part === 'test'))}\n`);
    writeFileSync(join(folder, `${task}-${part}.jsonl`), rows.join(''));
  }
}
