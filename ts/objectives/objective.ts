// What an objective is. docs/objectives.md describes it.
import type { Example } from '../data/examples.js';
import { isRowForm, type RowForm } from '../data/rows/groups.js';
import type { Mesh } from '../distributed/mesh.js';
import type { PretrainedDecoder } from '../models/pretrained.js';
import type { ShardedDecoder } from '../models/sharded/sharded-decoder.js';
import { checkOptions, ShardlineError } from '../native/index.js';
import { isRecord } from '../support/files.js';
import type { Tensor } from '../tensor/index.js';
import type { Tokenizer } from '../text/tokenizer.js';
import type { Microbatch } from './microbatch.js';
import type { Reference } from './reference.js';
import type { Prompts, Samples } from './samples.js';
import type { Figure } from './sums.js';

/** One rank's part of a loss. The trainer adds these up over ranks and microbatches, and divides once. */
export interface ObjectiveLoss {
  /** A floating-point tensor of one element. */
  readonly sum: Tensor;
  /** How many terms it has. */
  readonly count: number;
  /** What to report beside the loss. All ranks must give the same names. */
  readonly figures?: Readonly<Record<string, Figure>>;
}

/** What `prepare` is given. */
export interface Preparation {
  /** The run's model. Until `prepare` ends it has the weights that the run started from, also in a resume. */
  readonly model: ShardedDecoder;
  /** That model's decoder, which knows its files and its end tokens. */
  readonly decoder: PretrainedDecoder;
  /** Its tokenizer, which is loaded when this is first read. */
  readonly tokenizer: Tokenizer;
  /** The run's ranks. */
  readonly mesh: Mesh;
  /** The run's folder. An evaluation on its own has none. */
  readonly out: string | undefined;
  /** @internal In a plan, where `prepare` may wait for nothing but its preparation's own functions. */
  readonly isPlan?: true;
  /** Tells the user something, now or later in the run. Rank 0 is heard. */
  note(message: string): void;
  /** Like `note`, as a warning. */
  warn(message: string): void;
  /** Shards another model or an adapter over the run's ranks, frozen, in the run's precision and on its device. */
  loadModel(name: string): Promise<ShardedDecoder & { readonly model: PretrainedDecoder }>;
  /** Like `loadModel`, for the model without its adapter. Undefined if it has none. */
  loadBase(): Promise<ShardedDecoder | undefined>;
  /** Keeps the model as it is now, which is as the run started. */
  reference(): Reference;
  /**
   * Runs `compute`, which gives a value for each sequence, on the examples that the run will meet, without gradients or
   * dropout. The function that it resolves to gives those values for a later microbatch, in f32. With `keepAs`, they are
   * kept under that name in the run's folder, and a resume on the same data and model does not compute them again.
   */
  measure(
    compute: (microbatch: Microbatch) => Tensor,
    options?: { readonly keepAs?: string },
  ): Promise<(microbatch: Microbatch) => Tensor>;
}

/** What a run trains for. All ranks call its functions at the same points. */
export interface Objective<Prepared = unknown> {
  /** A run cannot be resumed under another name. */
  readonly name: string;
  /** `import.meta.url` of the module whose default export this is, for ranks in other processes to import. */
  readonly module?: string;
  /** What the loss's `count` counts. The model's balancing loss is weighted alike. */
  readonly unit: 'target' | 'example';
  /** The rows that it takes: the first form that fits is used. Default: those of supervised tuning. */
  readonly rowForms?: readonly RowForm[];
  /** With 'score', the model has a reward model's head, for a microbatch's `scores`. */
  readonly head?: 'score';
  /** False turns the model's and the adapter's dropout off. */
  readonly dropout?: boolean;
  /** The held-out figure that picks the best model. Default: `{ lowest: 'loss' }`. */
  readonly best?: { readonly lowest: string } | { readonly highest: string };
  /** Runs at each start, and gives what the other functions need. If that is disposable, the run disposes of it. */
  prepare?(preparation: Preparation): Prepared | Promise<Prepared>;
  /** Gives an example, or else any number, in place of each of these. A checkpoint keeps those of its step. */
  sample?(prompts: Prompts, prepared: Prepared): readonly Example[] | Samples | Promise<readonly Example[] | Samples>;
  /** For `plan`: zeros in the shape of the largest examples that `sample` can give for a prompt of `length` tokens. */
  largestSamples?(length: number, microBatchTokens: number): readonly Example[];
  /** Runs the model on one rank's microbatch, which may have no examples. */
  loss(microbatch: Microbatch, prepared: Prepared): ObjectiveLoss;
  /** Further figures of an evaluation, from its `loss` and its other figures. */
  summarize?(figures: { readonly loss: number; readonly [name: string]: number }): Readonly<Record<string, number>>;
}

const FIELDS = ['name', 'module', 'unit', 'rowForms', 'head', 'dropout', 'best'] as const;
const FUNCTIONS = ['prepare', 'sample', 'largestSamples', 'loss', 'summarize'] as const;

export const isObjective = (value: unknown): value is Objective =>
  isRecord(value) && typeof value.name === 'string' && typeof value.loss === 'function';

/** The figure that picks the best model, and the sign that makes lower better. */
export function bestFigureOf({ best = { lowest: 'loss' } }: Pick<Objective, 'best'>): { name: string; sign: 1 | -1 } {
  return 'lowest' in best ? { name: best.lowest, sign: 1 } : { name: best.highest, sign: -1 };
}

function faultOf(objective: Objective): string | undefined {
  if (!isObjective(objective)) return 'needs a `name` and a function `loss`';
  const { unit, head, rowForms, best } = objective;
  if (unit !== 'target' && unit !== 'example')
    return "needs a `unit`, 'target' or 'example', for what its count counts";
  if (head !== undefined && head !== 'score') return "needs 'score' as its `head`, or none";
  const odd = FUNCTIONS.find((name) => objective[name] !== undefined && typeof objective[name] !== 'function');
  if (odd) return `needs a function as its \`${odd}\``;
  if (best !== undefined && !(isRecord(best) && typeof bestFigureOf(objective).name === 'string'))
    return "needs a `best` such as { lowest: 'loss' } or { highest: 'accuracy' }";
  if (rowForms === undefined || (Array.isArray(rowForms) && rowForms.length > 0 && rowForms.every(isRowForm))) return;
  const example = "[{ sequences: [{ prompt: 'prompt', completion: 'chosen' }], numbers: { margin: 0 } }]";
  return `needs \`rowForms\` such as ${example}, where a sequence's keys are standard fields that go together`;
}

export function checkObjective(objective: Objective): void {
  checkOptions('an objective', objective, [...FIELDS, ...FUNCTIONS]);
  const fault = faultOf(objective);
  if (fault) throw new ShardlineError('argument', `an objective ${fault}`);
}

/** Checks an objective, and infers the type of what it prepares. Give it to a run as the option `objective`. */
export function defineObjective<Prepared = undefined>(objective: Objective<Prepared>): Objective<Prepared> {
  checkObjective(objective);
  return objective;
}
