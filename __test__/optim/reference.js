// f64 references for what torch.optim lacks. Each updates one element: (weight, gradient, state, step) => weight.
import { fixture, SHAPES, STEPS, values } from './support.js';

const average = (old, value, beta) => beta * (old ?? 0) + (1 - beta) * value;

function adan(lr, { betas: [b1, b2, b3] = [0.98, 0.92, 0.99], eps = 1e-8, weightDecay = 0, noProx, maximize }) {
  return (p, gradient, state, step) => {
    const g = maximize ? -gradient : gradient;
    const change = g - (state.previous_grad ?? g);
    state.previous_grad = g;
    state.exp_avg = average(state.exp_avg, g, b1);
    state.exp_avg_diff = average(state.exp_avg_diff, change, b2);
    state.exp_avg_sq = average(state.exp_avg_sq, (g + b2 * change) ** 2, b3);
    const hat = (value, beta) => value / (1 - beta ** step);
    const u =
      (hat(state.exp_avg, b1) + b2 * hat(state.exp_avg_diff, b2)) / (Math.sqrt(hat(state.exp_avg_sq, b3)) + eps);
    return noProx ? p * (1 - lr * weightDecay) - lr * u : (p - lr * u) / (1 + lr * weightDecay);
  };
}

const cautiousAdam = (decoupled) => (lr, options) => (p, plain, state, step) => {
  const decay = p * average(state.exp_avg, plain, 0.9) < 0 ? 0 : options.weightDecay * p;
  const g = decoupled ? plain : plain + decay;
  state.exp_avg = average(state.exp_avg, g, 0.9);
  state.exp_avg_sq = average(state.exp_avg_sq, g * g, 0.999);
  const u = state.exp_avg / (1 - 0.9 ** step) / (Math.sqrt(state.exp_avg_sq / (1 - 0.999 ** step)) + 1e-8);
  return p - lr * (decoupled ? u + decay : u);
};

function lion(lr, { weightDecay }, clip) {
  return (p, gradient, state) => {
    const g = Math.max(-clip.limit, Math.min(clip.limit, gradient));
    const direction = Math.sign(average(state.momentum, g, 0.9));
    state.momentum = average(state.momentum, g, 0.99);
    return p * (1 - lr * weightDecay) - lr * direction;
  };
}

/** A run in the form of the fixture's. */
function run(rule, name, options, lr, clip) {
  const update = rule(lr ?? 1e-3, options, clip);
  const elements = SHAPES.flatMap((_, parameter) =>
    values(parameter, 0).map((first, index) => {
      const steps = Array.from({ length: STEPS }, (_, step) => values(parameter, step + 1)?.[index]);
      const [state, gradients] = [{}, steps.filter((gradient) => gradient !== undefined)];
      return {
        state,
        weight: gradients.reduce((weight, gradient, at) => update(weight, gradient, state, at + 1), first),
      };
    }),
  );
  const slots = Object.keys(elements[0].state).map((slot) => [slot, elements.map(({ state }) => state[slot])]);
  return { name, options, lr, clip, weights: elements.map(({ weight }) => weight), slots: Object.fromEntries(slots) };
}

export const runs = [
  ...fixture.runs,
  run(adan, 'adan', {}),
  run(adan, 'adan', { betas: [0.9, 0.8, 0.95], eps: 1e-3, weightDecay: 0.5 }, 0.03),
  run(adan, 'adan', { weightDecay: 0.5, noProx: true, maximize: true }, 0.03),
  run(cautiousAdam(true), 'adamw', { weightDecay: 0.5, cautious: true }, 0.02),
  run(cautiousAdam(false), 'adam', { weightDecay: 0.5, cautious: true }, 0.02),
  run(lion, 'lion', { weightDecay: 0.3 }, 0.01, { by: 'value', limit: 0.6 }),
];
