import { native } from '../../native/index.js';
import type { Parameter } from '../../nn/parameter.js';
import { scope, Tensor } from '../../tensor/index.js';
import type { Group } from '../job/group.js';
import { byGpuBetweenHosts } from './offload.js';

/** A copy in the parameter's logical shape, on every rank, of a tensor that is laid out like its shard. */
export function unshard(
  own: Tensor,
  parameter: Pick<Parameter, 'shape' | 'region'> & { readonly isOffloaded?: boolean },
  group: Group | undefined,
  label: string,
): Tensor {
  const [{ shape }, { start, length, counted }] = [parameter, parameter.region];
  return scope(() => {
    // Each element is counted on one rank, and adding -0 changes no value, not even a zero's sign.
    const whole = new Tensor(native.full([...shape], -0, own.dtype, own.device));
    if (counted || !group) native.copyInto(whole.view(start, [length]).handle, own.view(0, [length]).handle);
    const op = own.dtype === 'bool' ? 'max' : 'sum';
    return group ? byGpuBetweenHosts(parameter, group, whole, (all) => group.allReduce(all, op, label)) : whole;
  });
}
