import { range } from '../support/arrays.js';
import { runRanks } from '../support/ranks.js';

/** Starts the ranks at the first call, so that several tests can share a launch. It rejects if a rank throws. */
export function sharedRun(count, moduleUrl, exportName, args) {
  let running;
  const run = async () => {
    const results = await runRanks(count, moduleUrl, exportName, args);
    const errors = results.flatMap((result, rank) => (result?.error ? `rank ${rank}: ${result.error.message}` : []));
    if (errors.length > 0) throw new Error(errors.join('\n'));
    return results;
  };
  return () => {
    running ??= run();
    return running;
  };
}

/** Compares lists of numbers, relative to the largest expected one. JSON turns NaN into null, which fails too. */
export function assertClose(t, actual, expected, label, tolerance = 2e-5) {
  const limit = tolerance * Math.max(...expected.map(Math.abs));
  const odd = expected.findIndex((value, i) => !(actual[i] !== null && Math.abs(actual[i] - value) <= limit));
  t.is(actual.length, expected.length, `${label}: length`);
  t.is(odd, -1, `${label}: element ${odd} is ${actual[odd]}, not ${expected[odd]}`);
}

/** This rank's part of each parameter's gradient, or of what `tensorOf` gives, by path. Absent ones are null. */
export function shardsOf(parameters, tensorOf) {
  const describe = (parameter) => ({ ...parameter.region, values: tensorOf(parameter)?.toArray() ?? null });
  return Object.fromEntries(parameters.map((parameter) => [parameter.path, describe(parameter)]));
}

export const gradientShards = (model, gradients) => shardsOf(model.parameters(), (one) => gradients.get(one));

/** Checks the ranks' `shardsOf` against one process's: the values, absence, zero padding, and each element's owner. */
export function assertShardsMatch(t, byRank, whole, label, tolerance) {
  for (const [path, { values: expected }] of Object.entries(whole)) {
    const shards = byRank.map((own) => own[path]);
    if (!expected) {
      t.deepEqual(
        shards.map(({ values }) => values),
        shards.map(() => null),
        `${label}: ${path} must be absent`,
      );
      continue;
    }
    const owners = expected.map(() => 0);
    const [actual, wanted] = [[], []];
    for (const { start, length, counted, values } of shards) {
      if (!values && length > 0) return t.fail(`${label}: ${path} is absent`);
      if (values?.slice(length).some((value) => value !== 0)) return t.fail(`${label}: ${path} has dirty padding`);
      actual.push(...(values ?? []).slice(0, length));
      wanted.push(...expected.slice(start, start + length));
      for (const i of range(length)) owners[start + i] += Number(counted);
    }
    t.deepEqual([...new Set(owners)], [1], `${label}: each element of ${path} must count once`);
    assertClose(t, actual, wanted, `${label}: ${path}`, tolerance);
  }
}

/** What `body` throws, in a form that survives JSON. */
export function thrownBy(body) {
  try {
    body();
  } catch ({ name, code, message, slot, cause }) {
    return { name, code, message, slot, cause: cause?.message };
  }
  return { code: 'none', message: 'nothing was thrown' };
}
