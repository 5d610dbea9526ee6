import test from 'ava';
import { grpo } from '../../dist/objectives/built-in/grpo.js';
import { grpoRun, train } from '../objectives/grpo-support.js';
import { metricsOf } from '../trainer/support.js';

test("GRPO's training pass takes the sampler's experts, and reports what gap is left", async (t) => {
  const { at, options } = await grpoRun(t, { device: 'cuda', steps: 1 });
  const { reward, samples, maxNewTokens, ...rest } = options;
  const { lastStep } = await train(options);
  t.true(lastStep.logprobGap < 1e-4 && lastStep.gradNorm > 0, JSON.stringify(lastStep));

  // If a pass chose for itself, other experts in the samples would change nothing.
  const own = grpo({ reward: [reward], samples, maxNewTokens });
  async function sample(prompts, prepared) {
    const given = await own.sample(prompts, prepared);
    for (const { perToken } of given.examples.flat())
      perToken.experts.set(perToken.experts.map((expert) => (expert < 0 ? expert : (expert + 1) % 3)));
    return given;
  }
  await train({ ...rest, objective: { ...own, sample }, out: at('shifted') });
  const [shifted] = metricsOf(at('shifted'));
  t.is(shifted.reward, lastStep.reward);
  t.true(shifted.logprobGap > 1e-3, JSON.stringify(shifted));
});
