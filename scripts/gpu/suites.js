// The tests that run with the GPU as their default device, on the simulator and on real cards alike.
const preload = new URL('../../__test__/support/on-cuda.js', import.meta.url);

const sample = (patterns, variables, flags = []) => ({
  args: ['node_modules/ava/entrypoints/cli.mjs', ...flags, ...patterns.map((pattern) => `__test__/${pattern}.test.js`)],
  env: { NODE_OPTIONS: `--import ${preload}`, ...variables },
});

const suite = (patterns, variables, flags) => sample(patterns, { SHARDLINE_TEST_SWEEPS: '1', ...variables }, flags);

export const GPU_SUITES = {
  // Without the allocator's cache, an overrun cannot hide in a neighbouring tensor.
  'op table': suite(['ops/**/*', 'cuda/{attention,kernels}', 'general-ops'], { SHARDLINE_CUDA_CACHING: '0' }),
  'models and optimizers': suite([
    'optim/*',
    'nn/*',
    'models/{families,adapters}',
    'cuda/{device,experts,records,setup,trials,versions}',
  ]),
  'ranks and resume': suite([
    'comm/{collectives,failures}',
    'distributed/{units,decoder}',
    'records/*',
    '{trainer/evaluation,run/resume}',
    'cuda/{grpo,nccl,nccl-alone,traffic,training}',
  ]),
  'weights and gradients kept whole': suite(['trainer/keep-whole'], {}, ['--match=each mode*', '--match=skipped*']),
  offload: suite(['cuda/offload']),
  // The peaks of 8,192 tokens are the CPU's.
  'long examples': suite(['distributed/{tiles,divided-tokens}'], {}, ['--match=!four ranks plan*']),
  'every family with every feature': suite(['models/features']),
  'every objective': sample(['objectives/built-ins'], { SHARDLINE_TEST_SWEEPS: '0' }),
  sampling: suite(['sampling/{families,ranks}', 'cuda/sampling']),
  "tokens' rows": sample(['models/token-{adapters,rows}'], { SHARDLINE_TEST_SWEEPS: '0' }),
  'the same bits on any ranks': suite(['{distributed,trainer}/reproducible']),
};

/** Hopper has kernels of its own, which the simulator's usual card does not reach. */
export const ON_HOPPER = suite(
  ['cuda/{attention,experts,kernels}'],
  { SHARDLINE_CUDA_CACHING: '0', SHARDLINE_SIM_CAPABILITY: '90' },
  ['--match=flash*', '--match=grouped*', '--match=gathered*'],
);

/** Each rank counts as a host, so control travels by TCP. It needs a GPU for each of 8 ranks. */
export const ACROSS_HOSTS = suite(['comm/{collectives,failures}'], {
  SHARDLINE_TEST_LAUNCHER: 'hosts',
  SHARDLINE_SIM_GPUS: '8',
});

/** What `npm test` runs on the simulator: the kernels in one type, every model family, and training over NCCL. */
export const QUICK_SUITES = [
  sample(
    ['ops/**/*', 'cuda/{attention,kernels}'],
    { SHARDLINE_CUDA_CACHING: '0' },
    // The row of attentionWithLogSumExp reaches attention's kernels in a fifth of the time.
    ['* in bf16 on cuda', 'flash* bf16*', 'grouped* bf16', '*aligned*', '!attention in *'].map(
      (title) => `--match=${title}`,
    ),
  ),
  sample([
    'cuda/{device,experts,nccl,offload,records,sampling,traffic,trials,versions}',
    'optim/optimizer',
    'models/families',
  ]),
  sample(['cuda/training'], {}, ['--match=on 2 ranks*', '--match=by default*']),
];
