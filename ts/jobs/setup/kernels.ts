import { exchangeJson } from '../../distributed/job/exchange-json.js';
import { agreeOnKernels } from '../../distributed/kernel-agreement.js';
import { native, option } from '../../native/index.js';
import type { EvalSettings } from '../../options/options.js';
import type { Placement } from '../../options/placement.js';
import type { Kernels } from '../../run/checkpoints/checkpoint-state.js';
import type { RankTask } from '../../run/rank-task.js';

export const describeBf16Fault = (fault: string): string =>
  `the ${native.cpuSettings().wantedBf16} kernel is set aside, so bf16 is widened and no faster than f32: ${fault}`;

function cpuKernels({ settings, group, report }: RankTask<EvalSettings>): Kernels {
  const { simd } = native.cpuSettings();
  if (settings.precision !== 'bf16') return { simd };
  const { kernel, fault } = native.cpuBf16Verdict();
  const byRank = exchangeJson(group, 'the kernels', { kernel, warning: fault && describeBf16Fault(fault) });
  const rank = byRank.findIndex(({ warning }) => warning);
  if (rank >= 0)
    report({ type: 'warning', message: `${group.size > 1 ? `on rank ${rank}, ` : ''}${byRank[rank]?.warning}` });
  return { simd, bf16: [...new Set(byRank.map((one) => one.kernel))].join(' and ') };
}

/** Collective. The result tells the kernels as they are when it is called, since a rank on its own may yet set one aside. */
export function chooseKernels(task: RankTask<EvalSettings>): () => Kernels {
  if (task.settings.device === 'cpu') {
    const kernels = cpuKernels(task);
    return () => kernels;
  }
  const { jobs, warnings } = agreeOnKernels(task.group, native.takeRehearsedKernels());
  for (const message of warnings) task.report({ type: 'warning', message });
  return () =>
    Object.fromEntries(
      native.kernelChoices(false).flatMap(({ job, kernel }) => (jobs.includes(job) ? [[job, kernel]] : [])),
    );
}

/** Below this, products are too small a part of a step. */
const LEAST_PARAMETERS_TO_GAIN = 10_000_000;

/** For a run in f32 on a processor that multiplies bf16 much faster. */
export function bf16Hint(
  { device, precision }: Placement,
  parameters: number,
  kernelOf = (): string => native.cpuBf16Verdict().kernel,
): string | undefined {
  if (device !== 'cpu' || precision !== 'f32' || parameters < LEAST_PARAMETERS_TO_GAIN) return undefined;
  if (/^(widened|portable)/.test(kernelOf())) return undefined;
  return `this processor multiplies bf16 itself, so a run with ${option('precision')} bf16 would be much faster`;
}
