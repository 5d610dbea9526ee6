import { Command } from 'commander';
import { describeWhole } from '../../distributed/sharding/keep-whole.js';
import { type Plan, type PlanOptions, plan } from '../../jobs/plan/index.js';
import type { Term } from '../../jobs/plan/ledger.js';
import { describeRemedy } from '../../jobs/plan/remedies.js';
import { PLAN_SCHEMA } from '../../options/commands.js';
import { counted, formatBytes } from '../../reporters/figures.js';
import { addFlags, givenOptions } from '../flags.js';
import { Progress } from '../progress.js';

const EXAMPLES = `
Examples:
  shardline plan --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --ranks 2
  shardline plan --model Qwen/Qwen3-235B-A22B --device cuda --memory 80 --hosts 8 --ranks 64 --expert-parallel 8
  shardline plan --config run.yaml --json`;

const TERMS: Record<Term, string> = {
  weights: 'weights',
  masters: 'f32 master weights',
  gradients: 'gradients',
  optimizer: 'optimizer state',
  gathered: 'gathered units',
  activations: 'activations',
  logits: 'logits',
  scratch: 'working space',
};

const cell = (bytes: number): string => (bytes > 0 ? formatBytes(bytes) : '-').padStart(11);
const row = (name: string, bytes: number, rest = ''): string => `  ${name.padEnd(20)}${cell(bytes)}  ${rest}`.trimEnd();

function describeRun({
  parameters,
  trained,
  device,
  precision,
  ranks,
  hosts,
  contextParallel,
  workload,
  assumedLength,
}: Plan): string[] {
  const microbatches = Number(workload.microbatches.toFixed(1));
  const holder = contextParallel > 1 ? `every ${contextParallel} ranks to divide` : 'each rank';
  const basis = assumedLength ? `if every example has ${counted(assumedLength, 'token')}` : 'from the data';
  return [
    `model    ${counted(parameters, 'parameter')}, ${trained.toLocaleString('en-US')} trained`,
    `layout   ${device}, ${precision}, ${counted(ranks, 'rank')} on ${counted(hosts, 'host')}`,
    `step     ${microbatches} × at most ${counted(workload.tokens, 'token')} for ${holder}, ${basis}`,
    ...(workload.evaluatedTokens ? [`eval     at most ${counted(workload.evaluatedTokens, 'token')} at a time`] : []),
  ];
}

function describeMemory({ tensors, largest, tensorPeak, process, peak, device, sent, offloaded }: Plan): string[] {
  return [
    `${(device === 'cuda' ? 'GPU memory of a rank' : 'Memory of a rank').padEnd(22)}at the peak      at most`,
    ...Object.entries(TERMS).map(([term, name]) => row(name, tensors[term as Term], cell(largest[term as Term]))),
    row('all tensors', tensorPeak),
    row('process overhead', process),
    row('peak', peak),
    ...(offloaded > 0 ? [row('offloaded', offloaded, "in the host's memory")] : []),
    ...(sent.experts > 0 ? ['This is for balanced routers. A rank whose experts are popular needs more.'] : []),
  ];
}

function describeTraffic({ sent, ranks, keptWhole }: Plan): string[] {
  if (ranks === 1) return ['One rank sends nothing.'];
  return [
    `Sent by a rank in a step, keeping ${keptWhole === 'none' ? 'nothing' : describeWhole(keptWhole)} whole`,
    row('weights', sent.gathers),
    row('gradients', sent.reductions),
    row("experts' rows", sent.experts),
    ...(sent.context > 0 ? [row("divided tokens' rows", sent.context)] : []),
    row('to other replicas', sent.replicas),
    row('total', sent.total),
  ];
}

function hostClause({ hostNeeded, hostAvailable }: Plan): string {
  const has = hostAvailable === null ? '' : `, and has ${formatBytes(hostAvailable)}`;
  return hostNeeded > 0 ? ` Its host needs ${formatBytes(hostNeeded)}${has}.` : '';
}

function verdict(plan: Plan): string[] {
  const { device, sharing, needed, available, fits, remedies, assumedLength } = plan;
  const place = device === 'cuda' ? 'GPU' : 'host';
  const need = `${place} with ${counted(sharing, 'rank')} needs ${formatBytes(needed)}`;
  if (available === null)
    return [`A ${need}.${hostClause(plan)} There is none here; give its size as --memory GIB to check the fit.`];
  const finding = `It ${fits ? 'fits' : 'does not fit'}: a ${need}, and has ${formatBytes(available)}.${hostClause(plan)}`;
  if (fits) return [finding];
  const ways = remedies.map((one) => `  ${describeRemedy(one)}: ${formatBytes(one.needed)}`);
  return [
    finding,
    ...(ways.length > 0
      ? ['It would fit', ...ways]
      : [`No flags make it fit; it needs a larger ${needed > available ? place : 'host'}.`]),
    ...(assumedLength ? ['Shorter examples may need less; --data plans for yours.'] : []),
  ];
}

export const planCommand: Command = addFlags(new Command('plan'), PLAN_SCHEMA)
  .description("say what memory and traffic a run would need, from train's flags and without loading weights")
  .option('--json', 'print one line of JSON, with sizes in bytes')
  .addHelpText('after', EXAMPLES)
  .action(async (_, command: Command) => {
    using progress = new Progress();
    const { json, ...options } = await givenOptions<PlanOptions & { json?: boolean }>(command);
    const result = await plan(options, { onEvent: progress.report });
    const sections = [describeRun, describeMemory, describeTraffic, verdict].map((part) => part(result).join('\n'));
    console.log(json ? JSON.stringify(result) : sections.join('\n\n'));
  });
