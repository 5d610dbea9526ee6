// A config's `quantization_config`. Only what it says of the weights matters, since activations are never quantized here.
import { dirname } from 'node:path';
import { z } from 'zod';
import { option, ShardlineError } from '../../../native/index.js';
import { isRecord } from '../../../support/files.js';
import { choice, listOf, notSupported, objectOf, off, parseConfig, size, unsupported } from '../../config-file.js';

type Fields = Readonly<Record<string, unknown>>;

/** How a model's files hold the weights that are not plain floats. */
export type FileQuantization =
  | { readonly format: 'mxfp4' }
  | {
      readonly format: 'nf4';
      /** Whether the blocks' matrices are `[inputs, outputs]` in the plain model. */
      readonly isConv1d: boolean;
      /** For a plan, which has no weights to look at: the modules that stayed plain. */
      readonly skipped: readonly string[];
      /** Likewise. bitsandbytes takes only linear layers, which most experts were before transformers 5. */
      readonly hasExperts: boolean;
    }
  /** `block` has the rows and columns that share a scale. Without it, the scales divide a matrix evenly. */
  | { readonly format: 'fp8'; readonly block?: readonly number[] };

const USE_OTHERS = 'Use the model in f32, bf16, f16, FP8 or MXFP4';

const blockSize = listOf(size)
  .refine(({ length }) => length === 2, { error: 'must be two sizes' })
  .nullable();
const only = (value: unknown) => z.unknown().refine((given) => given === value, notSupported(USE_OTHERS));
const inFp8 = (block?: readonly number[] | null): FileQuantization => ({ format: 'fp8', block: block ?? undefined });

const FP8 = z
  .object({ weight_block_size: blockSize.default([128, 128]), expert_dtype: off('fp8', USE_OTHERS) })
  .transform(({ weight_block_size }) => inFp8(weight_block_size));

const COMPRESSED_WEIGHTS = z.object({
  type: only('float'),
  num_bits: only(8),
  symmetric: off(true, USE_OTHERS),
  strategy: choice({ tensor: true, channel: true, block: true }).nullish(),
  block_structure: blockSize.optional(),
});

const COMPRESSED_TENSORS = z
  .object({
    format: choice({ 'float-quantized': true, 'naive-quantized': true }, `, with FP8 weights. ${USE_OTHERS}`),
    config_groups: objectOf(z.object({ weights: COMPRESSED_WEIGHTS.nullish() })).transform((groups) =>
      Object.values(groups).flatMap(({ weights }) => (weights?.block_structure ? [weights.block_structure] : [])),
    ),
    sparsity_config: off({}, USE_OTHERS),
    transform_config: off({}, USE_OTHERS),
  })
  .superRefine(({ config_groups: blocks }, context) => {
    if (new Set(blocks.map(String)).size > 1) unsupported(context, 'config_groups', 'Blocks must be of one size');
  })
  .transform(({ config_groups: [block] }) => inFp8(block));

const METHODS = new Map<unknown, z.ZodType<FileQuantization>>([
  ['fp8', FP8],
  ['compressed-tensors', COMPRESSED_TENSORS],
  ['mxfp4', z.unknown().transform(() => ({ format: 'mxfp4' }) as const)],
]);

const ALWAYS_STACKED = /^(gpt_oss|granitemoe)/;

/** Where it says nothing of the type, transformers takes FP4. */
function readBitsAndBytes(file: string, config: Fields, quantization: Fields): FileQuantization {
  const { load_in_8bit, bnb_4bit_quant_type: type = 'fp4', llm_int8_skip_modules: skipped } = quantization;
  if (load_in_8bit || type !== 'nf4') {
    const format = load_in_8bit ? 'int8' : String(type).toUpperCase();
    const problem = `the model in ${dirname(file)} was quantized by bitsandbytes to ${format}, and only its NF4 is supported`;
    const fix = `Give the 16-bit model that it was made from as ${option('model')}, and any adapter as ${option('adapter')}`;
    throw new ShardlineError('unsupported', `${problem}. ${fix}`);
  }
  return {
    format: 'nf4',
    isConv1d: config.model_type === 'gpt2',
    skipped: Array.isArray(skipped) ? skipped.map(String) : [],
    hasExperts:
      Number.parseInt(String(config.transformers_version), 10) < 5 && !ALWAYS_STACKED.test(String(config.model_type)),
  };
}

/** From the fields of a model's config.json, or else of its `text_config`. Other methods are refused. */
export function readQuantization(file: string, config: Fields): FileQuantization | undefined {
  const given: unknown = config.quantization_config ?? Object(config.text_config).quantization_config;
  if (given === undefined || given === null) return undefined;
  const fields = isRecord(given) ? given : {};
  const method = fields.quant_method;
  if (method === 'bitsandbytes' || fields.load_in_4bit || fields.load_in_8bit)
    return readBitsAndBytes(file, config, fields);
  const refusal = notSupported(`Its quant_method is ${JSON.stringify(method) ?? 'missing'}. ${USE_OTHERS}`);
  const schema = METHODS.get(method) ?? z.custom<FileQuantization>(() => false, refusal);
  return parseConfig(file, { quantization_config: given }, z.object({ quantization_config: schema }))
    .quantization_config;
}
