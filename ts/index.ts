/// <reference lib="esnext.disposable" preserve="true" />
// The public API. Every name here must keep working, so api/shardline.api.md records them, and `npm run lint` compares.
// A class that only the library may construct is exported as a type alone.
export {
  Batches,
  type BatchItem,
  type BatchOptions,
  cutMicrobatches,
  type ExampleLengths,
  type PackedExamples,
  pack,
} from './data/batches.js';
export type { Example, Examples, Prompt } from './data/examples.js';
export { type LoadExamplesOptions, loadExamples } from './data/load-examples.js';
export { type MixturePart, mixExamples } from './data/mixture.js';
export type { DataReport } from './data/report.js';
export { type BuiltInForm, type FieldsForm, PAIR_FORMS, PROMPT_FORMS, type RowForm } from './data/rows/groups.js';
export { type ScoreOptions, scoreChats } from './data/score-chats.js';
export type { LoadedExamples } from './data/tokens/load.js';
export type { Group, Reduction } from './distributed/job/group.js';
export { type LaunchOptions, type LaunchResult, launch } from './distributed/job/launch.js';
export { Interrupted } from './distributed/job/signal-watch.js';
export { isLaunched, type Transport, type WorldOptions, world } from './distributed/job/world.js';
export type { CompletedLoss, Denominator } from './distributed/loss/completed-loss.js';
export {
  type CompletionOptions,
  HybridContext,
  type HybridContextOptions,
  LossContext,
  type LossContextOptions,
} from './distributed/loss/loss-context.js';
export type { ScopedGroup } from './distributed/loss/scoped-group.js';
export { Mesh, type MeshGroups, type MeshOptions } from './distributed/mesh.js';
export type { Offload } from './distributed/sharding/offload.js';
export { type ShardedModel, type ShardOptions, shard } from './distributed/sharding/sharding.js';
export type { TrainerCallbacks } from './jobs/callbacks.js';
export { type CheckpointSummary, inspectCheckpoint } from './jobs/inspect.js';
export {
  evaluate,
  exportCheckpoint,
  generateRows,
  generateText,
  pushToHub,
  type RunOptions,
  serve,
  Trainer,
} from './jobs/library.js';
export type { GenerateRowsResult } from './jobs/sampling/generate-rows.js';
export type { PushResult } from './jobs/shipping/push.js';
export type { ModelServer } from './jobs/shipping/serve.js';
export { type AdapterOptions, addAdapter, mergeAdapter, quantizeBase } from './models/adapters/adapter.js';
export { loadAdapter } from './models/adapters/load.js';
export { type SaveAdapterOptions, saveAdapter } from './models/adapters/save.js';
export type { ConfigIssue, ConfigSchema } from './models/config-file.js';
export type {
  Decoder,
  DecoderInput,
  DecoderOutput,
  LayerInput,
} from './models/decoder.js';
export type { DecoderConfig, DecoderParts, EmbeddingParts, HeadParts, InputRows } from './models/decoder-parts.js';
export type { Family, TensorNames } from './models/families/family.js';
export { registerFamily } from './models/families/registry.js';
export { type GenerateOptions, generate } from './models/generation/generate.js';
export { Sampler, type SamplerOptions } from './models/generation/sampler.js';
export type { SamplingOptions } from './models/generation/sampling.js';
export type { Sequence, SequenceOptions, Turn, TurnOptions } from './models/generation/sequence.js';
export { type AnswerPiece, type GenerateManyOptions, generateMany } from './models/generation/stream.js';
export type { Head as DecoderHead } from './models/head.js';
export type { Input as DecoderEmbedding } from './models/input.js';
export { type LoadDecoderOptions, loadDecoder } from './models/load.js';
export type { PretrainedDecoder } from './models/pretrained.js';
export type { DownloadProgress } from './models/resolve.js';
export { type SaveDecoderOptions, saveDecoder } from './models/save.js';
export {
  type Batch,
  type PackedBatch,
  type PaddedBatch,
  type Rows,
  rowsOf,
  type TargetOptions,
} from './models/sharded/batch.js';
export {
  type ForwardOptions,
  type HeadInput,
  type LayerCall,
  type LossOptions,
  type ShardDecoderOptions,
  type ShardedDecoder,
  shardDecoder,
} from './models/sharded/sharded-decoder.js';
export type { SaveTextOptions } from './models/text-files.js';
export { type ErrorCode, ShardlineError } from './native/errors.js';
export * as nn from './nn.js';
export type { Microbatch, MicrobatchExample } from './objectives/microbatch.js';
export {
  defineObjective,
  type Objective,
  type ObjectiveLoss,
  type Preparation,
} from './objectives/objective.js';
export type { Reference } from './objectives/reference.js';
export type { Prompts, Samples } from './objectives/samples.js';
export type { Figure } from './objectives/sums.js';
export * as ops from './ops.js';
export {
  Accumulator,
  type AccumulatorOptions,
  type FinishedWindow,
  type MicrobatchLoss,
  type MicrobatchShare,
  type WindowTotals,
} from './optim/accumulator.js';
export {
  type AdagradOptions,
  type AdamOptions,
  type AdanOptions,
  type Algorithm,
  type AlgorithmOptions,
  adagrad,
  adam,
  adamw,
  adamw8bit,
  adan,
  type CommonAlgorithmOptions,
  type RmspropOptions,
  rmsprop,
  type SgdOptions,
  sgd,
} from './optim/algorithms.js';
export {
  type AlgorithmDefinition,
  type BlockAlgorithmDefinition,
  defineAlgorithm,
  defineBlockAlgorithm,
  defineMatrixAlgorithm,
  type ElementwiseUpdate,
  type MatrixAlgorithmDefinition,
  type UpdateElements,
  type UpdateInput,
} from './optim/custom/define.js';
export type { Clip, ParameterGroup, ParameterGroupOptions } from './optim/groups.js';
export { type MuonOptions, muon } from './optim/muon.js';
export { Optimizer, type OptimizerOptions, type StepOptions, type StepResult } from './optim/optimizer.js';
export {
  type DecayOptions,
  Schedule,
  type ScheduleDefinition,
  schedules,
  type WarmupOptions,
} from './optim/schedules.js';
export type { BlockSlot } from './optim/slot-layout.js';
export type { ParameterState, StateForm } from './optim/state.js';
export type {
  DataSource,
  EvalOptions,
  ExportOptions,
  GenerateRowsOptions,
  GenerateTextOptions,
  ModelOptions,
  PushOptions,
  ServeOptions,
  TrainOptions,
} from './options/published.js';
export { capture, captureAsync, type PendingRecord } from './records/capture.js';
export type { CaptureOptions, HasParameters, RecordContents } from './records/contents.js';
export {
  type FullTensorOptions,
  fullGradient,
  fullTensor,
  type ReadFullTensorOptions,
  setFullTensor,
} from './records/full-tensor.js';
export { type Restored, type RestoreOptions, restore } from './records/restore.js';
export type {
  EvalMetrics,
  EvalResult,
  Figures,
  RewardResult,
  RewardScore,
  RunEvent,
  Score,
  SourceMetrics,
  StepMetrics,
} from './reporters/events.js';
export {
  defineTool,
  type Reward,
  type RewardInput,
  type Tool,
  type ToolContext,
  type ToolSchema,
} from './rollouts/definitions.js';
export type { TrainResult } from './run/outcome.js';
export { type BackwardOptions, backward } from './tensor/autograd/backward.js';
export {
  type BackwardCall,
  type FunctionDefinition,
  type FunctionOutputs,
  type GradientOf,
  withGradient,
} from './tensor/autograd/function.js';
export { noGrad } from './tensor/autograd/grad-mode.js';
export { Gradients, type Variable } from './tensor/autograd/gradients.js';
export type { GradientTarget, InputGradient, SavedTensors } from './tensor/autograd/graph.js';
export { recompute } from './tensor/autograd/recompute.js';
export {
  type MemoryUse,
  memoryUse,
  resetPeakMemory,
  setDefaultDevice,
  setMemoryLimit,
  setTf32,
  setThreads,
} from './tensor/device.js';
export { type TensorOptions, type TensorValues, tensor } from './tensor/from-values.js';
export { type Owned, scope } from './tensor/ownership.js';
export { type Device, type DType, type HostArray, type Shape, Tensor } from './tensor/tensor.js';
export { type ChatMessage, type PromptOptions, renderPrompt } from './text/chat/index.js';
export {
  type DecodeOptions,
  type EncodeOptions,
  Tokenizer,
} from './text/tokenizer.js';
