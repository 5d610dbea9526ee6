// Where and how fast a job runs, and what a run writes.
import { z } from 'zod';
import { KEEP_WHOLE } from '../distributed/sharding/keep-whole.js';
import { OFFLOADS } from '../distributed/sharding/offload.js';
import { option } from '../native/option-names.js';
import { runOptions } from './declaration.js';
import { listOf, oneOf, positive, text, toggle, wholeFrom } from './option-types.js';

const WHERE = 'Where and how fast';

export const LAYOUT_OPTIONS = runOptions(WHERE, {
  ranks: {
    type: wholeFrom(1).optional(),
    role: 'layout',
    perRank: true,
    value: 'N',
    help: 'processes to shard the model over',
    defaultText: "1, or as many as a cluster's launcher started",
    otherNames: [
      [
        'num_processes gpus num_gpus nproc_per_node fsdp fsdp_config fsdp_version deepspeed dp_shard_size',
        'over which the model is always sharded',
      ],
    ],
  },
  expertParallel: {
    type: wholeFrom(1).default(1),
    role: 'layout',
    value: 'E',
    help: "ranks that divide each layer's experts",
  },
  contextParallel: {
    type: wholeFrom(1).default(1),
    role: 'layout',
    value: 'C',
    help: "ranks that divide each microbatch's tokens, for long examples",
    otherNames: ['context_parallel_size sequence_parallel_degree cp_size'],
  },
  replicas: {
    type: z.union([wholeFrom(1), z.literal('hosts')], 'a whole number from 1, or hosts').default(1),
    role: 'layout',
    value: 'N|hosts',
    help: 'whole copies of the model, each sharded over its share of the ranks',
    otherNames: ['dp_replicate_size'],
  },
  device: {
    type: oneOf('auto', 'cpu', 'cuda').default('auto'),
    role: 'layout',
    help: 'where to compute; auto takes a GPU if one can be used',
    otherNames: ['use_cpu no_cuda'],
  },
  transport: {
    type: oneOf('auto', 'shm', 'mpi', 'nccl').default('auto'),
    role: 'layout',
    help: 'how ranks exchange tensors',
  },
  threads: {
    type: wholeFrom(1).optional(),
    role: 'layout',
    perRank: true,
    value: 'N',
    help: 'threads per rank',
    defaultText: 'the cores, divided among the ranks',
  },
  reproducible: {
    type: toggle.default(false),
    role: 'layout',
    changesBits: true,
    help: `with the same ${option('microBatchTokens')}, get the same bits on any ranks, threads and expert layout`,
    otherNames: ['full_determinism'],
  },
  microBatchTokens: {
    type: wholeFrom(1).default(2048),
    role: 'layout',
    changesBits: true,
    value: 'N',
    help: 'the most tokens in one forward pass',
    otherNames: [['per_device_eval_batch_size eval_batch_size', 'the most tokens in one forward pass']],
  },
  tf32: {
    type: toggle.default(false),
    role: 'layout',
    changesBits: true,
    help: "let a GPU's f32 matrix multiplications round their inputs, for speed",
  },
  timeout: {
    type: positive.default(1800),
    role: 'layout',
    perRank: true,
    value: 'SECONDS',
    help: 'the longest wait for a peer, in seconds',
    otherNames: ['ddp_timeout'],
  },
});

export const BACKWARD_OPTIONS = runOptions(WHERE, {
  recompute: {
    type: toggle.default(false),
    role: 'layout',
    help: "compute each block's activations again in the backward pass, to save memory",
    otherNames: ['gradient_checkpointing activation_checkpointing disable_gradient_checkpointing'],
  },
  offload: {
    type: listOf(oneOf(...OFFLOADS)).optional(),
    role: 'layout',
    value: 'A,B',
    help: "what a GPU keeps in the host's memory: any of activations, optimizer and weights",
    otherNames: [
      [
        'activation_offloading cpu_offload fsdp_offload_params offload_optimizer offload_param',
        'which lists what goes to the host',
      ],
    ],
  },
  keepWhole: {
    type: oneOf('auto', ...KEEP_WHOLE).default('auto'),
    role: 'layout',
    remembered: true,
    help: 'what each rank keeps whole between microbatches, to send less; auto takes what fits on a GPU, and none on the CPU',
    otherNames: ['reshard_after_forward zero_stage'],
  },
});

export const OUTPUT_OPTIONS = runOptions('Output and checkpoints', {
  out: {
    type: text,
    role: 'layout',
    perRank: true,
    value: 'DIR',
    help: 'the folder for the model, the checkpoints and the logs',
    otherNames: ['output_dir output export_dir'],
  },
  exportDtype: {
    type: oneOf('f32', 'bf16', 'f16').optional(),
    role: 'layout',
    remembered: true,
    help: "the saved model's type",
    defaultText: "the precision, or a merge's base's; f32 where that would lose training",
  },
  profile: {
    type: toggle.default(false),
    role: 'layout',
    help: 'write a trace of the first steps for each rank, which Perfetto opens',
  },
  saveEvery: {
    type: wholeFrom(1).optional(),
    role: 'layout',
    remembered: true,
    value: 'STEPS',
    help: 'save a checkpoint after every so many steps',
    otherNames: [['save_steps save_strategy saves_per_epoch', 'which counts steps']],
  },
  saveMinutes: {
    type: positive.default(30),
    role: 'layout',
    remembered: true,
    value: 'M',
    help: 'save a checkpoint this many minutes after the last, even inside a step',
  },
  keep: {
    type: wholeFrom(1).default(2),
    role: 'layout',
    remembered: true,
    value: 'N',
    help: 'how many checkpoints to keep',
    otherNames: ['save_total_limit'],
  },
  checkpoints: {
    type: toggle.default(true),
    role: 'layout',
    help: 'save no checkpoint, not even at a stop or at the end',
    otherNames: [['save_only_model', 'which saves only the result']],
  },
  resume: {
    type: toggle.default(false),
    role: 'layout',
    help: `go on from the newest whole checkpoint in ${option('out')}, if it has one`,
    otherNames: ['resume_from_checkpoint auto_resume_from_checkpoints'],
  },
  maxRestarts: {
    type: wholeFrom(0).default(0),
    role: 'layout',
    value: 'N',
    help: 'how often a job that fails is started again',
  },
  allowChanges: {
    type: toggle.default(false),
    role: 'layout',
    help: 'resume although the data, the model or the options differ',
  },
});
