// Gemma 4 has Gemma 3's block, with plain norms, a norm on the values, and larger heads in its global layers. The small
// models' late layers attend to earlier layers' keys and values, and each layer has an embedding of its own. The large
// ones' global layers take their keys' projection for the values too, and one of them has experts beside the dense part.
import { z } from 'zod';
import { ShardlineError } from '../../../native/index.js';
import { BufferParameter } from '../../../nn/buffer.js';
import { constant, normal } from '../../../nn/initializers.js';
import { Block, type BlockOutput, times } from '../../../nn/layers/block.js';
import type { RowKeys } from '../../../nn/layers/dropout.js';
import { MixtureOfExperts } from '../../../nn/layers/experts.js';
import type { FeedForward } from '../../../nn/layers/feed-forward.js';
import { callLinears } from '../../../nn/layers/joined.js';
import { Linear } from '../../../nn/layers/linear.js';
import type { Norm } from '../../../nn/layers/norm.js';
import { SpreadEmbedding } from '../../../nn/layers/spread-embedding.js';
import { inTiles } from '../../../nn/layers/tiles.js';
import { AttentionMixer, inHeads, type ScoreOptions } from '../../../nn/mixers/attention-mixer.js';
import type { Documents } from '../../../nn/mixers/mixer.js';
import type { Rotary } from '../../../nn/mixers/rotary.js';
import { Module } from '../../../nn/module.js';
import { Parameter } from '../../../nn/parameter.js';
import type { Tensor } from '../../../tensor/index.js';
import { add, broadcastTo, cast, gather, mul, ones, split } from '../../../tensor/ops/general.js';
import { type ActivationKind, gatedActivation, rmsNorm } from '../../../tensor/ops/layers.js';
import { off, size } from '../../config-file.js';
import type { DecoderParts, InputRows } from '../../decoder-parts.js';
import { STACKED } from '../common/experts.js';
import { styleOf } from '../common/layers.js';
import { rotaryOf } from '../common/rotary.js';
import { below, defineFamily } from '../family.js';
import { decoderConfigOf, headSizeOf, mlpOf, normOf } from '../llama.js';
import type { Multimodal } from '../multimodal.js';
import { GEMMA_FILES } from './gemma.js';
import { GEMMA4_FIELDS, type Gemma4Config, gemma4Schema, type LayerType } from './gemma4-config.js';

type Shared = Readonly<Record<string, Tensor>>;

/** What a layer's attention is made from. The layers of one type share a rotary table. */
interface LayerPlace {
  readonly layer: number;
  readonly type: LayerType;
  readonly rotary: Rotary;
}

/** The layer whose keys and values the late layers of this type attend to. */
const sourceOf = ({ types, firstSharing }: Gemma4Config, type: LayerType): number =>
  types.lastIndexOf(type, firstSharing - 1);

/** Queries and their output. Its subclasses differ in where keys and values come from. */
abstract class Gemma4Attention extends AttentionMixer<ScoreOptions, [mixed: Tensor, shared?: Shared]> {
  readonly query: Linear;
  readonly queryNorm: Norm;
  readonly output: Linear;
  readonly headSize: number;
  readonly rotary: Rotary;

  constructor(config: Gemma4Config, { type, rotary }: LayerPlace) {
    const window = type === 'sliding_attention' ? config.sliding_window : undefined;
    super({ scale: 1, window, dropout: config.attention_dropout ?? 0 });
    [this.headSize, this.rotary] = [headSizeOf(config.byType[type]), rotary];
    const [width, style] = [config.num_attention_heads * this.headSize, styleOf(config)(config.attention_bias)];
    this.query = new Linear(config.hidden_size, width, style);
    this.queryNorm = normOf(config, this.headSize);
    this.output = new Linear(width, config.hidden_size, style);
  }

  protected mix(projected: Tensor, key: Tensor, value: Tensor, documents: Documents): Tensor {
    const query = this.rotary.rotate(this.queryNorm.call(inHeads(projected, this.headSize)), documents);
    return this.output.call(this.attend(query, key, value, documents)[0], documents.keys);
  }
}

class OwnKeysAttention extends Gemma4Attention {
  static override readonly batches = true;
  readonly key: Linear;
  readonly keyNorm: Norm;
  /** Without it, the values are the keys before their norm and their rotation. */
  readonly value: Linear | undefined;
  /** Its number, if later layers attend to its keys and values. */
  readonly sharesAs: number | undefined;

  constructor(config: Gemma4Config, place: LayerPlace) {
    super(config, place);
    const { layer, type } = place;
    const width = (config.byType[type].num_key_value_heads ?? 1) * this.headSize;
    const projection = () => new Linear(config.hidden_size, width, styleOf(config)(config.attention_bias));
    this.key = projection();
    this.keyNorm = normOf(config, this.headSize);
    this.value = config.attention_k_eq_v && type === 'full_attention' ? undefined : projection();
    // A server that copies this weight to make a value projection would apply its adapter to the keys alone.
    this.key.isDefaultTarget = this.value !== undefined;
    this.sharesAs = layer === sourceOf(config, type) && config.types.includes(type, layer + 1) ? layer : undefined;
  }

  protected forward(x: Tensor, documents: Documents): [mixed: Tensor, shared?: Shared] {
    const { headSize, sharesAs } = this;
    const layers = [this.query, this.key, ...(this.value ? [this.value] : [])] as const;
    const [query, ownKey, ownValue = ownKey] = callLinears(layers, x, documents.keys);
    const [key, value] = this.withEarlier(
      this.rotary.rotate(this.keyNorm.call(inHeads(ownKey, headSize)), documents),
      rmsNorm(inHeads(ownValue, headSize), ones([headSize], x), this.keyNorm.eps),
      documents,
    );
    const mixed = this.mix(query, key, value, documents);
    return sharesAs === undefined ? [mixed] : [mixed, { [`keys.${sharesAs}`]: key, [`values.${sharesAs}`]: value }];
  }
}

/** In generation too it keeps nothing, since the other layer hands on the earlier rows with the new ones. */
class SharedKeysAttention extends Gemma4Attention {
  static override readonly batches = true;
  readonly source: number;

  constructor(config: Gemma4Config, place: LayerPlace) {
    super(config, place);
    this.source = sourceOf(config, place.type);
  }

  protected forward(x: Tensor, documents: Documents): [mixed: Tensor] {
    const { [`keys.${this.source}`]: key, [`values.${this.source}`]: value } = documents.shared ?? {};
    if (key && value) return [this.mix(this.query.call(x, documents.keys), key, value, documents)];
    const problem = `${this.path} attends to the keys and values of layer ${this.source}, which has not run`;
    throw new ShardlineError('model', `${problem}; run that layer, or skip this one too`);
  }
}

/** The router has a norm of its own, and each expert a learned factor. */
class Gemma4Experts extends MixtureOfExperts {
  readonly routerNorm: Norm;
  readonly expertScales: Parameter;
  readonly before: Norm;
  readonly after: Norm;

  constructor(config: Gemma4Config) {
    const [experts, width, topK] = [
      config.num_experts ?? 0,
      config.moe_intermediate_size ?? 0,
      config.top_k_experts ?? 0,
    ];
    const routing = { topK, renormalize: true };
    super(config.hidden_size, { experts, width, activation: config.hidden_act, routing }, styleOf(config));
    this.routerNorm = normOf(config);
    this.expertScales = new Parameter([experts], constant(1));
    this.before = normOf(config);
    this.after = normOf(config);
  }

  protected override forward(x: Tensor, keys?: RowKeys) {
    const choice = this.choose(times(this.routerNorm.call(x), x.dim(1) ** -0.5), keys);
    const scales = broadcastTo(cast(this.expertScales.value, 'f32'), choice.probabilities.shape);
    const weights = mul(choice.weights, gather(scales, 1, choice.experts));
    const { output, routing } = this.mix(this.before.call(x), { ...choice, weights }, keys);
    return { output: this.after.call(output), routing };
  }
}

/** Makes each layer's embedding, from a table of its own and from the tokens' embedding. */
class LayerEmbeddings extends Module<[embedded: Tensor, rows: InputRows], Shared> {
  readonly table: SpreadEmbedding;
  readonly projection: Linear;
  readonly norm: Norm;

  constructor(
    config: Gemma4Config,
    readonly width: number,
  ) {
    super();
    const [all, { paddingIndex }] = [config.num_hidden_layers * width, decoderConfigOf(config)];
    this.table = new SpreadEmbedding(
      config.vocab_size_per_layer_input,
      all,
      normal(config.initializer_range),
      paddingIndex,
    );
    this.projection = new Linear(config.hidden_size, all, styleOf(config)(false));
    this.norm = normOf(config, width);
  }

  protected forward(embedded: Tensor, { ids, keys }: InputRows): Shared {
    const [{ width }, layers] = [this, this.projection.outputs / this.width];
    const stored = mul(this.table.call(ids), Math.sqrt(width));
    const projected = mul(this.projection.call(embedded, keys), embedded.dim(1) ** -0.5);
    const all = mul(add(this.norm.call(inHeads(projected, width)).reshape(stored.shape), stored), Math.SQRT1_2);
    const parts = split(all, Array<number>(layers).fill(width), 1);
    return Object.fromEntries(parts.map((part, layer) => [`embedding.${layer}`, part]));
  }
}

/** A block's third branch, in which the hidden state gates the layer's embedding. */
class EmbeddingBranch extends Module<[hidden: Tensor, documents: Documents]> {
  readonly gate: Linear;
  readonly projection: Linear;
  readonly norm: Norm;
  readonly activation: ActivationKind;

  constructor(
    config: Gemma4Config,
    width: number,
    readonly layer: number,
  ) {
    super();
    this.gate = new Linear(config.hidden_size, width, styleOf(config)(false));
    this.projection = new Linear(width, config.hidden_size, styleOf(config)(false));
    this.norm = normOf(config);
    this.activation = config.hidden_act;
  }

  protected forward(hidden: Tensor, { shared, keys }: Documents): Tensor {
    const embedding = shared?.[`embedding.${this.layer}`] as Tensor;
    const gated = gatedActivation(this.gate.call(hidden, keys), embedding, this.activation);
    return this.norm.call(this.projection.call(gated, keys));
  }
}

class Gemma4Block extends Block {
  static override readonly batches = true;
  readonly attentionNorm: Norm;
  readonly attention: Gemma4Attention;
  readonly afterAttention: Norm;
  readonly feedForwardNorm: Norm;
  readonly feedForward: FeedForward;
  /** Only beside experts. */
  readonly afterDense: Norm | undefined;
  readonly mixture: Gemma4Experts | undefined;
  readonly afterFeedForward: Norm;
  readonly embeddingBranch: EmbeddingBranch | undefined;
  readonly scale = new BufferParameter([1], constant(1));

  constructor(config: Gemma4Config, place: LayerPlace) {
    super();
    const [sharesKeys, embeddingWidth] = [place.layer >= config.firstSharing, config.hidden_size_per_layer_input];
    const width = config.intermediate_size * (sharesKeys && config.use_double_wide_mlp ? 2 : 1);
    this.attentionNorm = normOf(config);
    this.attention = new (sharesKeys ? SharedKeysAttention : OwnKeysAttention)(config, place);
    this.afterAttention = normOf(config);
    this.feedForwardNorm = normOf(config);
    this.feedForward = mlpOf({ ...config, intermediate_size: width });
    this.afterDense = config.enable_moe_block ? normOf(config) : undefined;
    this.mixture = config.enable_moe_block ? new Gemma4Experts(config) : undefined;
    this.afterFeedForward = normOf(config);
    this.embeddingBranch = embeddingWidth ? new EmbeddingBranch(config, embeddingWidth, place.layer) : undefined;
    this.attentionNorm.redoes = this.feedForwardNorm.redoes = true;
  }

  protected forward(x: Tensor, documents: Documents): BlockOutput {
    const [mixed, shared] = this.attention.call(this.attentionNorm.call(x), documents);
    const { hidden: fed, routing } = inTiles(x, mixed, documents, (...tile) => this.#feed(...tile));
    const hidden = this.embeddingBranch ? add(fed, this.embeddingBranch.call(fed, documents)) : fed;
    return { hidden: mul(hidden, this.scale.value), routing, shared };
  }

  #feed(x: Tensor, mixed: Tensor, keys: RowKeys | undefined): BlockOutput {
    const [normed, attended] = this.feedForwardNorm.addAndCall(this.afterAttention.call(mixed), x);
    const dense = this.feedForward.call(normed, keys);
    const routed = this.mixture?.call(attended, keys);
    const both = routed && this.afterDense ? add(this.afterDense.call(dense), routed.output) : dense;
    return { hidden: add(attended, this.afterFeedForward.call(both)), routing: routed?.routing };
  }
}

function build(config: Gemma4Config): DecoderParts {
  const { types, byType, hidden_size_per_layer_input: width } = config;
  const tables = new Map(types.map((type) => [type, rotaryOf(byType[type], headSizeOf(byType[type]))]));
  return {
    config: decoderConfigOf(config),
    embedding: {
      scale: Math.sqrt(config.hidden_size),
      sideInputs: width ? new LayerEmbeddings(config, width) : undefined,
    },
    layers: types.map((type, layer) => new Gemma4Block(config, { layer, type, rotary: tables.get(type) as Rotary })),
    head: { norm: normOf(config), softcap: config.final_logit_softcapping ?? undefined },
  };
}

const names = {
  ...GEMMA_FILES.names,
  'input.sideInputs.table': 'embed_tokens_per_layer',
  'input.sideInputs.projection': 'per_layer_model_projection',
  'input.sideInputs.norm': 'per_layer_projection_norm',
  ...below('layers.#', 'layers.#', {
    afterDense: 'post_feedforward_layernorm_1',
    'embeddingBranch.gate': 'per_layer_input_gate',
    'embeddingBranch.projection': 'per_layer_projection',
    'embeddingBranch.norm': 'post_per_layer_input_norm',
    scale: 'layer_scalar',
  }),
  ...below('layers.#.mixture', 'layers.#', {
    ...STACKED,
    router: 'router.proj',
    'routerNorm.weight': 'router.scale',
    expertScales: 'router.per_expert_scale',
    before: 'pre_feedforward_layernorm_2',
    after: 'post_feedforward_layernorm_2',
  }),
};

/** The makers' files have keys' and values' weights for the layers that do not use them, too. */
function isUnusedProjection(name: string, { firstSharing }: Gemma4Config): boolean {
  return Number(/(?:^|\.)layers\.(\d+)\.self_attn\.[kv]_(?:proj|norm)\./.exec(name)?.[1]) >= firstSharing;
}

export const gemma4Text = defineFamily({
  modelType: 'gemma4_text',
  architecture: 'Gemma4ForCausalLM',
  schema: gemma4Schema(z.object(GEMMA4_FIELDS)),
  build,
  names,
  passesThrough: isUnusedProjection,
  savedFields: ({ hidden_size_per_layer_input: width, vocab_size_per_layer_input: rows }, { vocabularySize }) =>
    width ? { vocab_size_per_layer_input: Math.max(rows, vocabularySize) } : {},
});

export const gemma4: Multimodal = {
  modelType: 'gemma4',
  architecture: 'Gemma4ForConditionalGeneration',
  textTypes: ['gemma4_text'],
  towers: ['vision_tower', 'audio_tower', 'embed_vision', 'embed_audio'],
  tied: true,
};

const ONLY_GEMMA4 = 'Transformers has that only for the model_type gemma4_text';

/** That of Gemma 4 12B, which has neither experts nor embeddings for each layer. */
export const gemma4UnifiedText = defineFamily({
  ...gemma4Text,
  modelType: 'gemma4_unified_text',
  architecture: 'Gemma4UnifiedForCausalLM',
  schema: gemma4Schema(
    z.object({
      ...GEMMA4_FIELDS,
      max_position_embeddings: size.default(262144),
      sliding_window: size.default(1024),
      hidden_size_per_layer_input: off(0, ONLY_GEMMA4).transform(() => 0),
      enable_moe_block: off(false, ONLY_GEMMA4).transform(() => false),
    }),
  ),
});

export const gemma4Unified: Multimodal = {
  modelType: 'gemma4_unified',
  architecture: 'Gemma4UnifiedForConditionalGeneration',
  textTypes: ['gemma4_unified_text'],
  towers: ['vision_embedder', 'embed_vision', 'embed_audio'],
  tied: true,
};
