// A tool, and rewards for using it. One module may hold both. docs/how-to/reinforcement.md has the commands.
import { defineTool, type Reward, type RewardInput } from 'shardline';
import { z } from 'zod';

type Row = { answer: number };

const OPERATIONS = {
  '+': (a: number, b: number) => a + b,
  '-': (a: number, b: number) => a - b,
  '*': (a: number, b: number) => a * b,
};

export const calculator = defineTool({
  description: 'Calculates',
  parameters: z.object({ sum: z.string() }),
  // What a model writes is never given to `eval`. An error goes back to the model as the call's result.
  execute({ sum }) {
    const [, a, sign, b] = /^(\d+) *([-+*]) *(\d+)$/.exec(sum) ?? [];
    if (!sign) throw new Error('write it like 2*3');
    return OPERATIONS[sign as keyof typeof OPERATIONS](Number(a), Number(b));
  },
});

function finalAnswer(messages: RewardInput['messages']): string {
  const last = messages.at(-1);
  return last?.role === 'assistant' ? String(last.content) : '';
}

/** What we want: a final answer in plain words, whose last number is the right one. */
export const correct: Reward<Row> = ({ messages, row }) => {
  const answer = finalAnswer(messages);
  return Number(!/[<>]/.test(answer) && answer.match(/\d+/g)?.at(-1) === `${row.answer}`);
};

/** Credit for each step on the way: making a call, getting the right result from it, and repeating that. */
export const steps: Reward<Row> = ({ messages, row }) => {
  const results = messages.filter(({ role }) => role === 'tool').map(({ content }) => String(content));
  const done = [results.length > 0, results.includes(`${row.answer}`), finalAnswer(messages).includes(`${row.answer}`)];
  return done.filter(Boolean).length / done.length;
};
