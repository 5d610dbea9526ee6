// Rotary scalings in llama.cpp's terms.
import { type RotaryConfig, rotaryOf, type Scaling, settingsOf } from '../../models/families/common/rotary.js';
import { float } from '../file.js';
import type { RotarySettings } from './architecture.js';

/** A divisor that makes a pair stand still. */
const STILL = 1e30;

/**
 * What an architecture takes: `table` is a divisor for each frequency, which can stand for any fixed scaling. `rounding`
 * is for a family whose every release has a ramp that llama.cpp rounds, and which could otherwise not be exported at all.
 */
export type Takes = readonly ('linear' | 'yarn' | 'longrope' | 'table' | 'rounding')[];

const hasUsualRamp = ({ beta_fast, beta_slow }: Scaling<'yarn'>): boolean =>
  (beta_fast || 32) === 32 && (beta_slow || 1) === 1;

export function rotarySettings(
  config: RotaryConfig,
  headSize: number,
  takes: Takes = ['linear', 'yarn'],
): RotarySettings {
  const { scaling, theta, maxPositions, originalPositions } = settingsOf(config);
  const { inverseFrequencies: frequencies, scale } = rotaryOf(config, headSize);
  const plain = { 'rope.freq_base': float(theta), 'rope.dimension_count': 2 * frequencies.length };
  const scaled = (type?: string, factor?: number, magnitude = scale) => ({
    ...plain,
    'rope.scaling.type': type,
    'rope.scaling.factor': factor === undefined ? undefined : float(factor),
    'rope.scaling.original_context_length': originalPositions,
    'rope.scaling.attn_factor': magnitude === 1 ? undefined : float(magnitude),
  });
  const refused = (what: string) => ({ settings: plain, lacks: { [what]: true } });
  const hasTable = takes.includes('table');

  if (scaling.kind === 'default' && takes.join() !== 'table') return { settings: plain };
  if (scaling.kind === 'linear' && takes.includes('linear')) return { settings: scaled('linear', scaling.factor) };
  if (scaling.kind === 'longrope') {
    if (!takes.includes('longrope')) return refused('the rope_type longrope');
    return {
      settings: scaled('longrope'),
      tables: { rope_factors_long: scaling.long_factor, rope_factors_short: scaling.short_factor },
      shortContext: originalPositions,
    };
  }
  if (
    scaling.kind === 'yarn' &&
    takes.includes('yarn') &&
    hasUsualRamp(scaling) &&
    (scaling.truncate || takes.includes('rounding'))
  ) {
    const factor = scaling.factor ?? maxPositions / originalPositions;
    const warning =
      "llama.cpp rounds the ends of YaRN's ramp for every model of this family, so its logits differ, the more the longer the text";
    // llama.cpp applies YaRN's usual magnitude by itself.
    const magnitude = scale / (factor <= 1 ? 1 : 0.1 * Math.log(factor) + 1);
    return { settings: scaled('yarn', factor, magnitude), warning: scaling.truncate ? undefined : warning };
  }
  if (!hasTable)
    return refused(
      scaling.kind === 'yarn' && takes.includes('yarn')
        ? "YaRN's beta_fast, beta_slow or truncate"
        : `the rope_type ${scaling.kind}`,
    );
  const divisors = frequencies.map((own, pair) => (own ? theta ** (-pair / frequencies.length) / own : STILL));
  return { settings: scaled(), tables: { rope_freqs: divisors } };
}

export const isScaled = (config: RotaryConfig): boolean => settingsOf(config).scaling.kind !== 'default';
