// OLMo 3 has OLMoE's attention, and norms after each branch in place of those before. Three layers of four have a
// window, and only the others' rotary table is stretched for long texts.

import { z } from 'zod';
import { Block, type BlockOutput } from '../../../nn/layers/block.js';
import type { FeedForward } from '../../../nn/layers/feed-forward.js';
import type { Norm } from '../../../nn/layers/norm.js';
import { inTiles } from '../../../nn/layers/tiles.js';
import type { Attention } from '../../../nn/mixers/attention.js';
import type { Documents } from '../../../nn/mixers/mixer.js';
import type { Tensor } from '../../../tensor/index.js';
import { add } from '../../../tensor/ops/general.js';
import { flag, integer, notNegative, positive, size, unsupported } from '../../config-file.js';
import { byLayerType, checkLayerRotary, LAYER_ROTARY_FIELDS, layerRotaryFields } from '../common/layer-rotary.js';
import { rotaryOf } from '../common/rotary.js';
import { checkWindows, layerTypes, windowAt } from '../common/windows.js';
import { below, defineFamily } from '../family.js';
import {
  checkLlama,
  decoderConfigOf,
  eachLayer,
  headSizeOf,
  headsOf,
  LLAMA_FIELDS,
  LLAMA_FILES,
  type LlamaConfig,
  mlpOf,
  normOf,
} from '../llama.js';
import { OlmoeAttention } from './olmoe.js';

const THETA = 500000;

class OlmoBlock extends Block {
  static override readonly batches = true;
  readonly afterAttention: Norm;
  readonly feedForward: FeedForward;
  readonly afterFeedForward: Norm;

  constructor(
    config: LlamaConfig,
    readonly attention: Attention,
  ) {
    super();
    this.afterAttention = normOf(config);
    this.feedForward = mlpOf(config);
    this.afterFeedForward = normOf(config);
  }

  protected forward(x: Tensor, documents: Documents): BlockOutput {
    return inTiles(x, this.attention.call(x, documents), documents, (input, mixed, keys) => {
      const hidden = add(input, this.afterAttention.call(mixed));
      return { hidden: add(hidden, this.afterFeedForward.call(this.feedForward.call(hidden, keys))) };
    });
  }
}

export const olmo3 = defineFamily({
  modelType: 'olmo3',
  architecture: 'Olmo3ForCausalLM',
  schema: z
    .object({
      ...LLAMA_FIELDS,
      ...LAYER_ROTARY_FIELDS,
      vocab_size: size.default(50304),
      rms_norm_eps: notNegative.default(1e-5),
      rope_theta: positive.nullable().default(THETA),
      pad_token_id: integer.nullable().default(1),
      attention_bias: flag(),
      sliding_window: size.nullable().default(4096),
      layer_types: layerTypes,
    })
    .transform((config) => byLayerType(config, THETA))
    .superRefine(checkLlama)
    .superRefine(checkWindows)
    .superRefine((config, context) => {
      checkLayerRotary(config, headSizeOf(config), context);
      if ((config.rope_theta ?? THETA) === THETA || config.sliding.rope_parameters?.rope_theta) return;
      const problem = 'Transformers 4 gives it to the layers with a window too, and 5 does not';
      unsupported(context, 'rope_theta', `${problem}; give theirs as rope_parameters.sliding_attention.rope_theta`);
    }),
  build(config) {
    const global = headsOf(config);
    const local = { ...global, rotary: rotaryOf(config.sliding, headSizeOf(config)) };
    return {
      config: decoderConfigOf(config),
      layers: eachLayer(config, (layer) => {
        const window = windowAt(config, layer, (layer + 1) % 4 !== 0);
        return new OlmoBlock(config, new OlmoeAttention(config, window ? { ...local, window } : global));
      }),
      head: { norm: normOf(config) },
    };
  },
  ...LLAMA_FILES,
  names: {
    ...LLAMA_FILES.names,
    ...below('layers.#', 'layers.#', {
      afterAttention: 'post_attention_layernorm',
      afterFeedForward: 'post_feedforward_layernorm',
    }),
  },
  savedFields: layerRotaryFields,
});
