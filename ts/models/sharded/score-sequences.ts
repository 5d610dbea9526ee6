// A reward model's scores of token sequences, without gradients.
import { exchangeJson } from '../../distributed/job/exchange-json.js';
import type { Mesh } from '../../distributed/mesh.js';
import type { Decoder } from '../decoder.js';
import { evaluating } from '../generation/generate.js';
import { scoreHeadOf } from '../score-head.js';
import type { ShardedDecoder } from './sharded-decoder.js';

/** The most tokens in a pass, unless one sequence has more. */
const PASS_TOKENS = 2048;

function packedInPasses(
  sequences: readonly Int32Array[],
  limit = PASS_TOKENS,
): { tokens: Int32Array; boundaries: number[] }[] {
  const passes: { tokens: number[]; boundaries: number[] }[] = [];
  for (const sequence of sequences) {
    const open = passes.at(-1);
    const pass = open && open.tokens.length + sequence.length <= limit ? open : { tokens: [], boundaries: [0] };
    if (pass !== open) passes.push(pass);
    for (const token of sequence) pass.tokens.push(token);
    pass.boundaries.push(pass.tokens.length);
  }
  return passes.map(({ tokens, boundaries }) => ({ tokens: Int32Array.from(tokens), boundaries }));
}

/** Collective. Each rank gives its own sequences, of which there may be none, and gets their scores. */
export function scoreSequences(model: ShardedDecoder, mesh: Mesh, sequences: readonly Int32Array[]): number[] {
  const head = scoreHeadOf(model.model);
  // On a GPU a row's bits depend on the rest of its pass, and so would on the ranks.
  const own = packedInPasses(sequences, mesh.reproducible && head.weight.device === 'cuda' ? 0 : PASS_TOKENS);
  const passes = Math.max(...exchangeJson(mesh.data, 'the passes that score', own.length));
  return Array.from({ length: passes }, (_, pass) => own[pass] ?? { tokens: [], boundaries: [0] }).flatMap((batch) =>
    evaluating(model.model, () =>
      model.runToHead(mesh.lossContext(), batch, { isOwn: true }, ({ hidden, input }) =>
        head.scores(hidden, input).toArray(),
      ),
    ),
  );
}

/** `scoreSequences` for a model that is whole in this process. */
export function scoreHere(decoder: Decoder, sequences: readonly Int32Array[]): number[] {
  const head = scoreHeadOf(decoder);
  return packedInPasses(sequences).flatMap((batch) =>
    evaluating(decoder, () => head.scores(decoder.call(batch).hidden, batch).toArray()),
  );
}
