// Reads and writes all of a parameter, whatever part of it each rank holds.
import { shareResults } from '../distributed/job/all-or-none.js';
import { abandonOnError } from '../distributed/job/failure.js';
import { Group } from '../distributed/job/group.js';
import { unshard } from '../distributed/sharding/unshard.js';
import { checkOptions, native, ShardlineError } from '../native/index.js';
import { Parameter } from '../nn/parameter.js';
import { masterOf, writeShard } from '../optim/write.js';
import { type DType, Gradients, scope, Tensor } from '../tensor/index.js';
import { formatShape, hostType, isFloat, sameShape } from '../tensor/tensor.js';
import { checkLikeShard } from './caller-tensors.js';
import type { Piece } from './format/manifest.js';
import { checkCopies, type Holding, holdingOf, piecesOf, unshardedCopies } from './holdings.js';

/** Options of `setFullTensor` and `fullGradient`. */
export interface FullTensorOptions {
  /** All ranks that hold a part of the model. Each of them makes the same call. */
  readonly group?: Group;
}

/** Options of `fullTensor`. */
export interface ReadFullTensorOptions extends FullTensorOptions {
  /** Joins these in place of the weights: each rank's tensor that is laid out like the parameter's `shard`. */
  readonly shard?: Tensor;
}

/** What the ranks have agreed on. */
interface Call {
  readonly caller: string;
  readonly parameter: Parameter;
  readonly group: Group | undefined;
  readonly byRank: readonly Holding[];
  readonly pieces: readonly Piece[];
  /** Of the values. Undefined if no rank has any. */
  readonly dtype: DType | undefined;
}

/**
 * Runs each rank's checks, which end with its values if it has any. A mistake on one rank is thrown on all, before any
 * tensor moves, so the group stays usable.
 */
function agree(
  caller: string,
  parameter: Parameter,
  options: FullTensorOptions,
  prepare: () => Tensor | undefined,
): [Call, Tensor | undefined] {
  const group = options?.group;
  let values: Tensor | undefined;
  const reports = shareResults(group, caller, () => {
    if (!(parameter instanceof Parameter)) {
      throw new ShardlineError('argument', `${caller}: the first argument must be a parameter, but is ${parameter}`);
    }
    if (options instanceof Group) throw new ShardlineError('argument', `${caller}: give the group as { group }`);
    values = prepare();
    const subject = `${parameter.path} ${formatShape(parameter.shape)}`;
    return { subject, dtype: values?.dtype, holding: holdingOf(parameter) };
  });
  const dtype = reports.find((report) => report.dtype)?.dtype;
  const asked = reports.map((report) => `${report.subject} in ${report.dtype ?? dtype ?? parameter.dtype}`);
  const odd = asked.findIndex((own) => own !== asked[0]);
  if (odd >= 0) {
    const [first, other] = [0, odd].map((rank) => `rank ${group?.ranks[rank]} has ${asked[rank]}`);
    throw new ShardlineError('collective', `${caller}: ${first}, but ${other}; all ranks must make the same call`);
  }
  const byRank = reports.map(({ holding }) => holding);
  return [{ caller, parameter, group, byRank, pieces: piecesOf(parameter, byRank), dtype }, values];
}

/** A rank without a `part` gives zeros. */
function gather(
  { caller, parameter, group, byRank, pieces }: Call,
  what: string,
  part: Tensor | undefined,
  dtype: DType,
): Tensor {
  checkCopies(caller, group, unshardedCopies(parameter, byRank, [[what, part]]));
  const { shape, region, shard, path, size, isOffloaded } = parameter;
  const join = (counted: boolean, over?: Group): Tensor => {
    const own = part ?? new Tensor(native.full([region.length], 0, dtype, shard.device));
    return unshard(own, { shape, region: { ...region, counted }, isOffloaded }, over, `${caller} of ${path}`);
  };
  if (!group || byRank.every(({ length, counted }) => counted && length === size)) return join(true);
  return abandonOnError(group, () =>
    join(
      pieces.some(([rank]) => rank === group.rank),
      group,
    ),
  );
}

/**
 * A copy of all of a parameter, in its logical shape, on every rank. It has no gradient. A bf16 or f16 parameter
 * arrives in f32, from the optimizer's master if there is one, so that writing it back loses nothing.
 */
export function fullTensor(parameter: Parameter, options: ReadFullTensorOptions = {}): Tensor {
  return scope(() => {
    const [call, part] = agree('fullTensor', parameter, options, () => {
      checkOptions('fullTensor', options, ['group', 'shard']);
      // A lookup that found nothing must not give the weights instead.
      if ('shard' in options) {
        checkLikeShard(`fullTensor: the shard for ${parameter}`, options.shard, parameter);
        return options.shard.detach();
      }
      const [own, dtype] = [masterOf(parameter) ?? parameter.shard, hostType(parameter.dtype)];
      return own.dtype === dtype ? own : new Tensor(native.cast(own.handle, dtype));
    });
    return gather(call, String(parameter), part, call.dtype as DType);
  });
}

/**
 * A copy of all of a parameter's gradient, in its logical shape, on every rank. If no rank has one, all get undefined.
 * If only some have, the others' parts are zero, as in the optimizer's step.
 */
export function fullGradient(
  parameter: Parameter,
  gradients: Gradients,
  options: FullTensorOptions = {},
): Tensor | undefined {
  return scope(() => {
    const [call, part] = agree('fullGradient', parameter, options, () => {
      checkOptions('fullGradient', options, ['group']);
      if (gradients instanceof Gradients) return gradients.get(parameter);
      throw new ShardlineError(
        'argument',
        "fullGradient: give it the gradients from backward() or a window's finish()",
      );
    });
    return call.dtype && gather(call, `the gradient of ${parameter}`, part, call.dtype);
  });
}

function checkWritable(parameter: Parameter, values: unknown): void {
  const subject = `setFullTensor: ${parameter}`;
  if (parameter.gathered)
    throw new ShardlineError('state', `${subject} is in use; write it outside the model's forward()`);
  if (!(values instanceof Tensor))
    throw new ShardlineError('argument', `${subject} needs a tensor; make one with tensor()`);
  const problem = `${subject} is ${parameter.dtype}${formatShape(parameter.shape)}, but the values are ${values}`;
  if (!sameShape(values.shape, parameter.shape)) throw new ShardlineError('shape', problem);
  if (values.dtype === parameter.dtype || (isFloat(values.dtype) && isFloat(parameter.dtype))) return;
  throw new ShardlineError('dtype', `${problem}; only floats are converted`);
}

/**
 * Replaces all of a parameter with `values`, which have its logical shape and are the same on every rank. It keeps its
 * storage type and its optimizer state. An f32 master takes the values unrounded, and a save in flight keeps the old ones.
 */
export function setFullTensor(parameter: Parameter, values: Tensor, options: FullTensorOptions = {}): void {
  scope(() => {
    const [{ caller, group, byRank }] = agree('setFullTensor', parameter, options, () => {
      checkOptions('setFullTensor', options, ['group']);
      checkWritable(parameter, values);
      return values.detach();
    });
    const ranges = byRank.map(() => ({ start: 0, length: parameter.size }));
    const fix = "give all ranks the same values, such as one rank's by group.broadcast";
    checkCopies(caller, group, [{ what: `the new value of ${parameter}`, fix, values, ranges }]);
    const { start, length } = parameter.region;
    const write = (): void => writeShard(parameter, values.view(start, [length]), caller);
    if (group) abandonOnError(group, write);
    else write();
  });
}
