import { checkOptions, native } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { Tensor } from '../../tensor.js';

/** How `route` chooses and weights experts. */
export interface RouteOptions {
  /** How many experts each token gets. */
  topK: number;
  /** Softmax by default. */
  scoring?: 'softmax' | 'sigmoid';
  /** Divides a token's weights by their sum. */
  renormalize?: boolean;
  /** Multiplies the weights, last of all. */
  scale?: number;
  /** `[experts]`, added to the scores to choose experts but not to weight them, so it has no gradient. */
  bias?: Tensor;
  /** Cuts the experts into this many equal runs, and lets a token choose only from its best `topGroups`. */
  groups?: number;
  /** By default all groups. */
  topGroups?: number;
  /** A group scores as its best expert (the default), or as the sum of its best two. */
  groupScore?: 'max' | 'top-two';
  /** @internal i32 `[tokens, topK]`, to take in place of the best. A row of -1 leaves the choice open. */
  given?: Tensor;
}

const OPTIONS = [
  'topK',
  'scoring',
  'renormalize',
  'scale',
  'bias',
  'groups',
  'topGroups',
  'groupScore',
  'given',
] as const;

/** What `route` decided. */
export interface Routing {
  /** i32 `[tokens, topK]`, the best first. */
  readonly experts: Tensor;
  /** f32 `[tokens, topK]`. */
  readonly weights: Tensor;
  /** f32 `[tokens, experts]`: the softmax, or the sigmoids divided by their sum. */
  readonly probabilities: Tensor;
}

/** Chooses experts from `logits [tokens, experts]`, in f32. The lower index wins a tie, and NaN ranks last. */
export function route(logits: Tensor, options: RouteOptions): Routing {
  checkOptions('route', options, OPTIONS);
  const { topK, scoring = 'softmax', renormalize = false, scale = 1, bias } = options;
  const { groups = 1, topGroups = groups, groupScore = 'max' } = options;
  const settings = { topK, scoring, renormalize, scale, groups, topGroups, groupScore };
  const [experts, weights, probabilities] = withGradient({
    name: 'route',
    inputs: [logits],
    forward: () => {
      const routed = native.route(settings, logits.handle, bias?.handle, options.given?.handle);
      const output = [
        new Tensor(routed.experts),
        new Tensor(routed.weights),
        new Tensor(routed.probabilities),
      ] as const;
      return { output, saved: { logits, experts: output[0] } };
    },
    backward: ({ grad, saved }) => [
      new Tensor(
        native.routeBackward(settings, saved.logits.handle, saved.experts.handle, grad[1]?.handle, grad[2]?.handle),
      ),
    ],
  });
  return { experts, weights, probabilities };
}
