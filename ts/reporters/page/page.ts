import { createHash } from 'node:crypto';
import { basename, resolve } from 'node:path';
import { bestFigureOf, type Objective } from '../../objectives/objective.js';
import type { TrainSettings } from '../../options/options.js';
import { flagOf } from '../../options/parse-options.js';
import {
  counted,
  describeFigures,
  formatBytes,
  formatCount,
  formatDuration,
  formatFigure,
  formatLoss,
  formatShort,
  isShare,
  type Reading,
} from '../figures.js';
import type { History, Series } from '../history.js';
import { REFRESH_SECONDS, SCRIPT, STYLE } from './assets.js';
import { type Chart, drawChart, type Line } from './chart.js';
import { Html, html } from './html.js';
import { drawLoadMap } from './load-map.js';
import { drawTexts, type Texts } from './texts.js';

export type RunState = 'running' | 'stopped' | 'failed' | 'finished';

export interface RunDescription {
  readonly options: TrainSettings;
  readonly ranks: number;
  readonly steps: number;
  readonly objective: Pick<Objective, 'unit' | 'best' | 'sample'>;
}

const STATE_NAMES = { running: 'Running', stopped: 'Stopped', failed: 'Failed', finished: 'Finished' };
const SCRIPT_HASH = createHash('sha256').update(SCRIPT).digest('base64');
const POLICY = `default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-${SCRIPT_HASH}'`;
/** A killed run cannot say so, and the page says how long it has been silent once this and three steps have passed. */
const PATIENCE_SECONDS = 300;

const peakOf = ({ points }: Series): number => Math.max(0, ...points.map(({ max }) => max));

const first = (name: string, series: Series, isNoisy = true): Line => ({ name, series, colour: 'first', isNoisy });
const second = (name: string, series: Series, isNoisy = false): Line => ({ name, series, colour: 'second', isNoisy });

/** A chart for each of the objective's figures. */
function figureCharts({ figures, heldOutFigures }: History): Chart[] {
  return [...new Set([...figures.keys(), ...heldOutFigures.keys()])].sort().map((name) => {
    const [training, heldOut] = [figures.get(name), heldOutFigures.get(name)];
    return {
      title: training ? name.replace(/^./, (letter) => letter.toUpperCase()) : `Held-out ${name}`,
      ...(isShare(name) && { unit: '%', factor: 100 }),
      lines: [...(training ? [first('training', training)] : []), ...(heldOut ? [second('held-out', heldOut)] : [])],
    };
  });
}

function chartsOf(history: History, { objective }: RunDescription): Chart[] {
  const { loss, heldOutLoss, lr, gradNorm, speed, memory, worstImbalance, meanImbalance } = history;
  const memoryUnit = peakOf(memory) >= 2 ** 30 ? { name: 'GiB', bytes: 2 ** 30 } : { name: 'MiB', bytes: 2 ** 20 };
  return [
    {
      title: 'Loss',
      unit: `per ${objective.unit}`,
      isWide: true,
      lines: [first('training', loss), second('held-out', heldOutLoss)],
    },
    ...[...history.lossBySource].map(([title, series]) => ({
      title,
      unit: 'held-out loss',
      lines: [second('loss', series)],
    })),
    ...figureCharts(history),
    { title: 'Learning rate', fromZero: true, lines: [first('learning rate', lr, false)] },
    { title: 'Gradient norm', unit: 'before clipping', lines: [first('norm', gradNorm)] },
    { title: 'Speed', unit: 'tokens/s', fromZero: true, lines: [first('tokens/s', speed)] },
    {
      title: 'Memory',
      unit: `${memoryUnit.name} at the fullest rank's peak`,
      factor: 1 / memoryUnit.bytes,
      fromZero: true,
      lines: [first(memoryUnit.name, memory, false)],
    },
    {
      title: 'Expert imbalance',
      unit: '1 is even',
      lines: [first('mean', meanImbalance), second('worst layer', worstImbalance, true)],
    },
  ];
}

function tilesOf(history: History, { steps, objective }: RunDescription, state: RunState): Html {
  const { latest, latestEvaluation: evaluation, best, skipped } = history;
  const step = latest?.step ?? 0;
  const tile = (name: string, value: string, detail: string | false): Html =>
    html`<div><dt>${name}</dt><dd>${value}<small>${detail}</small></dd></div>`;
  const left = state === 'running' && latest && `${formatDuration(history.pace.secondsFor(steps - step))} left`;
  const peak = peakOf(history.memory);
  const { name: deciding } = bestFigureOf(objective);
  return html`<dl class="tiles">${[
    tile('Step', formatCount(step), `of ${formatCount(steps)}${skipped ? `, ${formatCount(skipped)} skipped` : ''}`),
    latest && tile('Loss', formatLoss(latest.loss), 'at the latest step'),
    evaluation && tile('Held-out loss', formatLoss(evaluation.loss), describeFigures(evaluation)[1] ?? false),
    best &&
      tile(
        'Best held-out',
        formatFigure(deciding, best[deciding] as Reading),
        `${deciding} at step ${formatCount(best.step)}`,
      ),
    latest && tile('Tokens/s', formatCount(latest.tokensPerSecond), `${formatShort(history.targets)} targets in all`),
    peak > 0 && tile('Peak memory', formatBytes(peak), 'on one rank'),
    latest && tile('Time', formatDuration(history.seconds), left || 'spent computing'),
  ]}</dl>`;
}

function optionsOf(options: TrainSettings): Html[] {
  const shown = (value: unknown): string => {
    if (Array.isArray(value)) return value.map(shown).join(', ');
    return typeof value === 'object' ? JSON.stringify(value) : String(value);
  };
  const given = Object.entries(options).filter(([, value]) => value !== undefined);
  given.sort(([a], [b]) => (a < b ? -1 : 1));
  return given.map(([name, value]) => html`<div><dt>${flagOf(name).slice(2)}</dt><dd>${shown(value)}</dd></div>`);
}

/** The text of report.html. */
export function renderPage(run: RunDescription, history: History, state: RunState, texts?: Texts): string {
  const { options, ranks, steps } = run;
  const name = basename(resolve(options.out));
  const step = history.latest?.step ?? 0;
  const isRunning = state === 'running';
  const patience = PATIENCE_SECONDS + 3 * history.pace.secondsFor(1) + (history.latestEvaluation?.seconds ?? 0);
  const layout = `${counted(ranks, 'rank')} on ${options.device}, ${options.precision}`;
  const now = new Date();
  return html`<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="${POLICY}">
${isRunning && html`<noscript><meta http-equiv="refresh" content="${REFRESH_SECONDS}"></noscript>`}
<title>${name}: ${state}, step ${formatCount(step)} of ${formatCount(steps)}</title>
<style>${new Html(STYLE)}</style>
</head>
<body>
<header class="${state}">
<div><h1>${name}</h1><span id="state" data-patience="${isRunning && Math.ceil(patience)}">${STATE_NAMES[state]}</span></div>
<p><bdi>${options.model}</bdi> · ${layout} · updated <time datetime="${now.toISOString()}">${now.toUTCString()}</time></p>
<div class="bar"><i style="width:${((100 * step) / steps).toFixed(1)}%"></i></div>
</header>
${tilesOf(history, run, state)}
<main>
${chartsOf(history, run).map((chart) => drawChart(chart, step))}
${drawLoadMap(history.recentLoad)}
</main>
${texts && drawTexts(texts)}
<section><h2>Options</h2><dl>${optionsOf(options)}</dl></section>
<div id="cursor" hidden></div><div id="tip" hidden></div>
<script>${new Html(SCRIPT)}</script>
</body>
</html>
`.markup;
}
