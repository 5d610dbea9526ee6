// How a family is described to llama.cpp, and what most of its architectures share.
import { parseConfig } from '../../models/config-file.js';
import type { Decoder } from '../../models/decoder.js';
import type { Family } from '../../models/families/family.js';
import { headSizeOf, type LlamaConfig } from '../../models/families/llama.js';
import type { PretrainedDecoder } from '../../models/pretrained.js';
import { AttentionMixer } from '../../nn/mixers/attention-mixer.js';
import type { Tensor } from '../../tensor/index.js';
import type { Shape } from '../../tensor/tensor.js';
import { float, type Metadata } from '../file.js';

/** Which of `count` rows or columns are taken, in their new order. */
export type Order = (count: number) => number[];

/** A tensor that is made from a parameter. Rows are outputs, and columns inputs. */
export interface Place {
  readonly name: string;
  readonly rows?: Order;
  readonly columns?: Order;
  /** Comes after those two. */
  readonly change?: (values: Tensor) => Tensor;
  readonly shape?: Shape;
  /** llama.cpp would load an adapter's matrices for it, and then ignore them or fail. */
  readonly ignoresAdapter?: boolean;
}

/** By the path of a module or a parameter, without `layers.N.`. A module's `.weight` and `.bias` keep their ending. */
export type Names = Readonly<Record<string, string | Place | readonly Place[]>>;

/** Things that llama.cpp cannot do, each with whether this model needs it. */
export type Lacks = Readonly<Record<string, unknown>>;

export interface RotarySettings {
  readonly settings: Metadata;
  /** Tensors that are not parameters. */
  readonly tables?: Readonly<Record<string, readonly number[]>>;
  readonly lacks?: Lacks;
  /** In a context above this, llama.cpp would rotate short texts as if they were long. */
  readonly shortContext?: number;
  readonly warning?: string;
}

/** One of llama.cpp's architectures, filled in for a model. */
export interface Architecture {
  readonly name: string;
  readonly names: Names;
  /** Without the architecture's name before each key. */
  readonly settings: Metadata;
  readonly rotary?: RotarySettings;
  readonly lacks: Lacks;
  /** It cannot take the embedding for the head, so a tied weight is written twice. */
  readonly needsHead?: boolean;
}

export type ConfigOf<Of> = Of extends Family<infer Config> ? Config : never;

export interface Conversion {
  readonly family: Family;
  describe(decoder: PretrainedDecoder): Architecture;
}

export function conversion<Config>(
  family: Family<Config>,
  describe: (config: Config, decoder: Decoder) => Architecture,
): Conversion {
  return {
    family,
    describe: (decoder) => describe(parseConfig('config.json', decoder.textFields, family.schema), decoder),
  };
}

export const orderBy =
  (source: (at: number, count: number) => number, share = 1): Order =>
  (count) =>
    Array.from({ length: count * share }, (_, at) => source(at, count));

/** For an architecture that rotates neighbours together rather than halves, in the last `turning` rows of each head. */
export const inPairs = (headSize: number, turning = headSize): Order =>
  orderBy((at) => {
    const within = (at % headSize) - (headSize - turning);
    return within < 0 ? at : at - within + (within >> 1) + (within % 2) * (turning / 2);
  });

export const gateAndUp = (ending: string): Place[] => [
  { name: `ffn_gate${ending}`, rows: orderBy((at) => at, 0.5) },
  { name: `ffn_up${ending}`, rows: orderBy((at, count) => count / 2 + at, 0.5) },
];

export const NAMES: Names = {
  'input.tokens': 'token_embd',
  'head.norm': 'output_norm',
  head: 'output',
  attentionNorm: 'attn_norm',
  'attention.query': 'attn_q',
  'attention.key': 'attn_k',
  'attention.value': 'attn_v',
  'attention.joined': 'attn_qkv',
  'attention.output': 'attn_output',
  'attention.queryNorm': 'attn_q_norm',
  'attention.keyNorm': 'attn_k_norm',
  afterAttention: 'post_attention_norm',
  feedForwardNorm: 'ffn_norm',
  'feedForward.gate': 'ffn_gate',
  'feedForward.up': 'ffn_up',
  'feedForward.down': 'ffn_down',
  'feedForward.router': 'ffn_gate_inp',
  'feedForward.routerBias': 'exp_probs_b.bias',
  'feedForward.experts.gateUp': gateAndUp('_exps'),
  'feedForward.experts.down': 'ffn_down_exps',
  'feedForward.shared.gate': 'ffn_gate_shexp',
  'feedForward.shared.up': 'ffn_up_shexp',
  'feedForward.shared.down': 'ffn_down_shexp',
  'feedForward.sharedGate': 'ffn_gate_inp_shexp',
  afterFeedForward: 'post_ffw_norm',
};

export const sizesOf = (config: LlamaConfig): Metadata => ({
  feed_forward_length: config.intermediate_size,
  'attention.head_count': config.num_attention_heads,
  'attention.head_count_kv': config.num_key_value_heads ?? config.num_attention_heads,
  'attention.key_length': headSizeOf(config),
  'attention.value_length': headSizeOf(config),
  'attention.layer_norm_rms_epsilon': float(config.rms_norm_eps),
});

export const expertsOf = (count: number, used: number, width?: number): Metadata => ({
  expert_count: count,
  expert_used_count: used,
  expert_feed_forward_length: width,
});

export const onlySilu = (config: LlamaConfig): Lacks => ({
  'a hidden_act other than silu': config.hidden_act !== 'silu',
});

export const onlyEvenHeads = (config: LlamaConfig): Lacks => ({
  'a head_dim other than hidden_size over the heads':
    headSizeOf(config) * config.num_attention_heads !== config.hidden_size,
});

/** Each layer's attention, if it has one. */
export const attentionsOf = ({ layers }: Decoder): (AttentionMixer | undefined)[] =>
  layers.map((layer) => layer.modules().find((module): module is AttentionMixer => module instanceof AttentionMixer));

export const windowsOf = (decoder: Decoder) => attentionsOf(decoder).map((attention) => attention?.options.window);

/** The n for which just every nth layer is marked, if there is one. */
export function periodOf(marked: readonly boolean[], usual: number): number | undefined {
  const fits = (period: number): boolean => marked.every((is, layer) => is === ((layer + 1) % period === 0));
  return [usual, marked.indexOf(true) + 1 || marked.length + 1].find(fits);
}

/** For an architecture in which all but every nth layer have a window. */
export function periodicWindows(decoder: Decoder, usual: number): { settings: Metadata; lacks: Lacks } {
  const windows = windowsOf(decoder);
  const period = periodOf(
    windows.map((window) => !window),
    usual,
  );
  return {
    settings: {
      'attention.sliding_window': windows.find(Boolean) ?? decoder.config.maxPositions,
      'attention.sliding_window_pattern': period === usual ? undefined : period,
    },
    lacks: { 'layer_types that do not repeat evenly': !period },
  };
}
