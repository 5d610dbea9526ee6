// How messages and the report write numbers. A figure that is not finite turns null on its way through JSON.
import { OWN_FIELDS } from '../objectives/sums.js';
import type { Figures } from './events.js';

export type Reading = number | null | undefined;

export const isFiniteReading = (figure: Reading): figure is number => Number.isFinite(figure);

const orNone =
  (format: (value: number) => string) =>
  (figure: Reading): string =>
    isFiniteReading(figure) ? format(figure) : 'none';

export const formatCount = orNone((count) => String(Math.round(count)).replace(/\B(?=(\d{3})+$)/g, ','));
/** Such as "1 rank" and "2,048 tokens". */
export const counted = (count: number, noun: string, plural = `${noun}s`): string =>
  `${count.toLocaleString('en-US')} ${count === 1 ? noun : plural}`;

export const formatLoss = orNone((loss) => (loss < 1e6 ? loss.toFixed(4) : loss.toExponential(2)));
export const formatShare = orNone((share) => `${(100 * share).toFixed(1)}%`);

/** Four significant digits at most. */
export const formatNumber = orNone((value) => {
  const rounded = Number(value.toPrecision(4));
  const size = Math.abs(rounded);
  if (size >= 1e6 || (size > 0 && size < 0.01)) return rounded.toExponential().replace('+', '');
  return size >= 1000 ? formatCount(rounded) : String(rounded);
});

/** The objective's figures among some metrics. Reporters show each of them, whatever it is. */
export const figuresIn = (metrics: Figures): [name: string, value: Reading][] =>
  Object.entries(metrics).filter(([name]) => !OWN_FIELDS.has(name)) as [string, Reading][];

/** A figure whose name ends so is shown in percent. */
export const isShare = (name: string): boolean => /(accuracy|share)$/i.test(name);

export const formatFigure = (name: string, value: Reading): string =>
  name === 'loss' ? formatLoss(value) : isShare(name) ? formatShare(value) : formatNumber(value);

/** What a person looks for first. */
const LEADING = /^(accuracy |reward[ /])/;

/** The loss, and then the figures by name: "loss 1.1520", "accuracy 80.6%". */
export function describeFigures(metrics: Figures): string[] {
  const figures = figuresIn(metrics).map(([name, value]) => `${name} ${formatFigure(name, value)}`);
  const [leading, others] = [true, false].map((leads) => figures.filter((one) => LEADING.test(one) === leads).sort());
  return [
    ...('loss' in metrics ? [`loss ${formatLoss(metrics.loss as Reading)}`] : []),
    ...(leading ?? []),
    ...(others ?? []),
  ];
}

/** As short as an axis needs it: 20k, 1.5M. */
export function formatShort(value: number): string {
  const power = Math.floor(Math.log10(Math.abs(value)) / 3);
  const suffix = ['k', 'M', 'B', 'T'][power - 1];
  return suffix ? `${formatNumber(value / 1000 ** power)}${suffix}` : formatNumber(value);
}

export function formatDuration(seconds: number): string {
  const whole = Math.round(seconds);
  const pair = (large: number, unit: string, small: number, next: string): string =>
    `${large}${unit}${String(small).padStart(2, '0')}${next}`;
  if (whole >= 86_400) return pair(Math.floor(whole / 86_400), 'd', Math.floor((whole % 86_400) / 3600), 'h');
  if (whole >= 3600) return pair(Math.floor(whole / 3600), 'h', Math.floor((whole % 3600) / 60), 'm');
  return whole >= 60 ? pair(Math.floor(whole / 60), 'm', whole % 60, 's') : `${whole}s`;
}

export function formatBytes(bytes: number): string {
  const power = Math.min(4, Math.max(1, Math.floor(Math.log2(bytes || 1) / 10)));
  const scaled = bytes / 1024 ** power;
  return `${scaled.toFixed(scaled < 10 ? 2 : scaled < 100 ? 1 : 0)} ${'KMGT'[power - 1]}iB`;
}
