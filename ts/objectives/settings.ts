// The options that the built-in objectives read, and their defaults.

export interface ObjectiveSettings {
  /** A built-in objective's name, a module's path, or what `specifierOf` gave. Default: 'sft'. */
  readonly objective?: string;
  readonly seed?: number;
  readonly templateArgs?: Readonly<Record<string, unknown>>;
  readonly labelSmoothing?: number;

  readonly beta?: number;
  readonly preferenceLoss?: 'sigmoid' | 'ipo' | 'hinge';
  readonly reference?: string;
  readonly teacher?: string;
  /** A number is TRL's mixture, between `forward` at 0 and `reverse` at 1. */
  readonly divergence?: 'forward' | 'reverse' | number;
  readonly onPolicy?: boolean;
  readonly grpoLoss?: 'dapo' | 'dr-grpo' | 'gspo';
  readonly epsilon?: number;
  readonly epsilonHigh?: number;

  readonly reward?: readonly string[];
  readonly tools?: string;
  readonly samples?: number;
  readonly maxNewTokens?: number;
  readonly temperature?: number;
  readonly topK?: number;
  readonly topP?: number;
  readonly stop?: string | readonly string[];
  readonly callTimeout?: number;
  readonly cacheTokens?: number;
  readonly keepWhole?: string;
}

/** Whether the run trains on the model's own samples. */
export const trainsOnSamples = ({ objective, onPolicy }: ObjectiveSettings): boolean =>
  objective === 'grpo' || (objective === 'distill' && onPolicy === true);

/** TRL's defaults, for an objective that trains with these options. TRL distils only on the student's samples. */
export function withDefaults<Settings extends ObjectiveSettings>(settings: Settings) {
  const { objective, onPolicy = false, epsilon = 0.2 } = settings;
  return {
    ...settings,
    seed: settings.seed ?? 0,
    beta: settings.beta ?? (objective === 'dpo' ? 0.1 : 0),
    preferenceLoss: settings.preferenceLoss ?? 'sigmoid',
    divergence: settings.divergence ?? (onPolicy ? 'reverse' : 'forward'),
    onPolicy,
    grpoLoss: settings.grpoLoss ?? 'dapo',
    epsilon,
    epsilonHigh: settings.epsilonHigh ?? epsilon,
    samples: settings.samples ?? (objective === 'grpo' ? 8 : 1),
    maxNewTokens: settings.maxNewTokens ?? 512,
    temperature: settings.temperature ?? 1,
    topK: settings.topK ?? 0,
    topP: settings.topP ?? 1,
  } as const;
}
