import { checkOptions, type DeltaRuleCall, native } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { Tensor } from '../../tensor.js';
import { hostNumbers } from '../support/gemm.js';
import { stateHandles } from '../support/states.js';

/** Options of `gatedDeltaRule`. */
export interface DeltaRuleOptions {
  /** Where each document starts, and then the number of tokens: `[0, ..., tokens]`. Documents may be empty. */
  boundaries: ArrayLike<number>;
  /** The number of queries and of keys in a row. Each serves a run of heads. */
  keyHeads: number;
  /** The size of a query and of a key. */
  keySize: number;
  /** @internal For each document one from `deltaRuleState`. They are brought up to date in place. */
  states?: readonly Tensor[];
}

/**
 * The recurrence of Gated DeltaNet, within each of the packed documents. A row of `qkv` holds its queries, its keys and a
 * value for each head. `logDecays` (log α) and `strengths` (β) are f32 `[tokens, heads]`.
 *
 * Keys are scaled to length 1, and queries to 1 / √keySize. From S = 0, each token sets `S ← αS + βk(v − αSᵀk)ᵀ` and
 * gives `Sᵀq`. The result is `[tokens, heads, valueSize]`. Memory is linear in the tokens.
 */
export function gatedDeltaRule(qkv: Tensor, logDecays: Tensor, strengths: Tensor, options: DeltaRuleOptions): Tensor {
  const name = 'gatedDeltaRule';
  checkOptions(name, options, ['boundaries', 'keyHeads', 'keySize', 'states']);
  const boundaries = hostNumbers(name, 'boundaries', options?.boundaries);
  const [{ keyHeads, keySize, states }, inputs] = [options, { qkv, logDecays, strengths }];
  const callWith = ({ qkv, logDecays, strengths }: typeof inputs): DeltaRuleCall => ({
    qkv: qkv.handle,
    logDecays: logDecays.handle,
    strengths: strengths.handle,
    keyHeads,
    keySize,
    boundaries,
  });
  return withGradient({
    name,
    inputs: [qkv, logDecays, strengths],
    forward: (needs) => ({
      output: new Tensor(native.gatedDeltaRule(callWith(inputs), stateHandles(name, needs, states))),
      saved: inputs,
    }),
    backward: ({ grad, saved }) =>
      native.gatedDeltaRuleBackward(callWith(saved), grad.handle).map((handle) => new Tensor(handle)),
  });
}

/** @internal What generation keeps of a document, before its first token. Its layout is the device's own. */
export function deltaRuleState(heads: number, keySize: number, valueSize: number, device: Tensor['device']): Tensor {
  return new Tensor(native.deltaRuleState(heads, keySize, valueSize, device));
}
