// Rewards for answers in a JSON form that a zod schema checks. docs/how-to/reinforcement.md has the commands.
import type { Reward } from 'shardline';
import { z } from 'zod';

const Person = z.strictObject({ name: z.string(), age: z.int() });
type Row = z.infer<typeof Person>;

function parsed(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

/** What we want: the whole answer is JSON that fits the schema, and has the row's facts. */
export const valid: Reward<Row> = ({ completion, row }) => {
  const person = Person.safeParse(parsed(completion)).data;
  return Number(person?.name === row.name && person.age === row.age);
};

/** Credit for parts of that, so that a prompt's samples differ before any is valid. */
export const parts: Reward<Row> = ({ completion, row }) => {
  const marks = [/^\{/, new RegExp(`"name":\\s*"${row.name}"`), new RegExp(`"age":\\s*${row.age}\\b`), /\}$/];
  return marks.filter((mark) => mark.test(completion)).length / marks.length;
};
