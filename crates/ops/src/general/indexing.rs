//! Ops that take a tensor of indices.

use shardline_core::layout::{Around, NUMBERS, check_same_dtype, check_same_except, computed_as, resized};
use shardline_core::{DType, Result, Tensor, check, ensure};

use super::storage::{cast, full};

/// `around` describes the tensor that the indices point into. No kernel gets an empty `out`.
pub(crate) trait IndexKernels {
    /// The least and the greatest element of an i32 or i64 tensor that is not empty.
    fn index_bounds(&self, indices: &Tensor) -> Result<(i64, i64)>;
    fn index_select(&self, x: &Tensor, around: Around, indices: &Tensor, out: &Tensor) -> Result<()>;
    /// Adds the slices of `terms` to `base`, or to zero, in their own order.
    fn index_add(
        &self,
        base: Option<&Tensor>,
        around: Around,
        indices: &Tensor,
        terms: &Tensor,
        out: &Tensor,
    ) -> Result<()>;
    fn gather(&self, x: &Tensor, around: Around, indices: &Tensor, out: &Tensor) -> Result<()>;
    /// Adds `terms`, in their own order, to `out`, which is f32, f64 or i64. With `distinct`, no two of them meet.
    fn scatter_add(&self, around: Around, indices: &Tensor, distinct: bool, terms: &Tensor, out: &Tensor)
    -> Result<()>;
}

/// Checks that `indices` is an i32 or i64 tensor of values in `0..limit`. `what` names one of them: `"token id"`.
pub(crate) fn check_indices(op: &str, what: &str, indices: &Tensor, limit: usize) -> Result<()> {
    check::dtype(op, what, indices, &[DType::I32, DType::I64])?;
    let known_inside = indices.bounds().is_some_and(|(least, most)| least >= 0 && (most as usize) < limit);
    if !indices.is_empty() && !known_inside {
        let (least, greatest) = kernel!(indices.device(), index_bounds(indices))?;
        let value = if least < 0 { least } else { greatest };
        let inside = usize::try_from(value).is_ok_and(|value| value < limit);
        ensure!(inside, Index, "{op}: {what} {value} is out of range; it must be at least 0 and below {limit}");
    }
    Ok(())
}

/// Checks a list of positions in a dimension of `size`, and returns its length.
fn check_list(op: &str, x: &Tensor, indices: &Tensor, size: usize) -> Result<usize> {
    check::same_device(op, x, [indices])?;
    let [count] = check::dims(op, "indices", indices, "[count]")?;
    check_indices(op, "index", indices, size)?;
    Ok(count)
}

/// The slices of `x` at `indices` along `dim`.
pub fn index_select(x: &Tensor, dim: usize, indices: &Tensor) -> Result<Tensor> {
    let around = Around::dim("indexSelect", x, dim)?;
    let count = check_list("indexSelect", x, indices, around.size)?;
    let out = Tensor::empty(x.device(), &resized(x, dim, count), x.dtype())?;
    if !out.is_empty() {
        kernel!(x.device(), index_select(x, around, indices, &out))?;
    }
    out.set_bounds(x.bounds());
    Ok(out)
}

/// What [`add_slices`] adds to.
enum Base {
    Tensor(Tensor),
    /// Zeros, with this size in the indexed dimension.
    Zeros(usize),
}

/// A copy of `base` in which slice `i` of `terms` is added to slice `indices[i]`, along `dim`.
pub fn index_add(base: Tensor, dim: usize, indices: &Tensor, terms: &Tensor) -> Result<Tensor> {
    add_slices(&Base::Tensor(base), dim, indices, terms)
}

/// `index_add` to zeros that have `size` in `dim`, without making those zeros.
pub fn index_add_to_zeros(size: usize, dim: usize, indices: &Tensor, terms: &Tensor) -> Result<Tensor> {
    add_slices(&Base::Zeros(size), dim, indices, terms)
}

fn add_slices(base: &Base, dim: usize, indices: &Tensor, terms: &Tensor) -> Result<Tensor> {
    const OP: &str = "indexAdd";
    check::dtype(OP, "the source", terms, &NUMBERS)?;
    let around = Around::dim(OP, terms, dim)?;
    let (base, size) = match base {
        Base::Zeros(size) => (None, *size),
        Base::Tensor(base) => {
            check::same_device(OP, base, [terms])?;
            check_same_dtype(OP, base, terms)?;
            check_same_except(OP, terms, base, dim)?;
            (Some(base), base.shape()[dim])
        }
    };
    let count = check_list(OP, terms, indices, size)?;
    ensure!(count == around.size, Shape, "{OP}: {indices:?} must have one index per slice of {terms:?} along {dim}");
    let out = Tensor::empty(terms.device(), &resized(terms, dim, size), terms.dtype())?;
    if !out.is_empty() {
        kernel!(out.device(), index_add(base, Around { size, ..around }, indices, terms, &out))?;
    }
    Ok(out)
}

/// Each element comes from the same place in `x`, except that its position along `dim` is read from `indices`.
pub fn gather(x: &Tensor, dim: usize, indices: &Tensor) -> Result<Tensor> {
    let (device, around) = (check::same_device("gather", x, [indices])?, Around::dim("gather", x, dim)?);
    check_same_except("gather", x, indices, dim)?;
    check_indices("gather", "index", indices, around.size)?;
    let out = Tensor::empty(device, indices.shape(), x.dtype())?;
    if !out.is_empty() {
        kernel!(device, gather(x, around, indices, &out))?;
    }
    Ok(out)
}

/// The adjoint of [`gather`] from a tensor with `size` in `dim`. `distinct` promises that no index repeats along
/// `dim`, so that a GPU can add all terms at once.
pub fn scatter_add(
    size: usize,
    dim: usize,
    indices: &Tensor,
    terms: &Tensor,
    distinct: Option<bool>,
) -> Result<Tensor> {
    const OP: &str = "scatterAdd";
    let (device, around) = (check::same_device(OP, terms, [indices])?, Around::dim(OP, terms, dim)?);
    check::dtype(OP, "the source", terms, &NUMBERS)?;
    check::shape(OP, "indices", indices, terms.shape())?;
    check_indices(OP, "index", indices, size)?;
    let sums = full(&resized(terms, dim, size), 0.0, computed_as(terms.dtype()), device)?;
    if !terms.is_empty() {
        kernel!(device, scatter_add(Around { size, ..around }, indices, distinct == Some(true), terms, &sums))?;
    }
    if sums.dtype() == terms.dtype() { Ok(sums) } else { cast(&sums, terms.dtype()) }
}

mod cpu {
    use bytemuck::Pod;
    use shardline_core::layout::Around;
    use shardline_core::{DType, Result, Tensor};
    use shardline_cpu::Cpu;
    use shardline_cpu::buffer::{Scratch, read};
    use shardline_cpu::number::{Number, with_number, with_word};
    use shardline_cpu::simd::dispatch;
    use shardline_cpu::tiles::{GRAIN, Reader, TILE, pieces, row_runs, split_output, write_tasks};

    use super::IndexKernels;
    use crate::general::reduce::Fold;
    use crate::general::reduce::cpu::fold_into;

    /// Indices that have passed the range check.
    #[derive(Clone, Copy)]
    enum Indices<'a> {
        Narrow(&'a [i32]),
        Wide(&'a [i64]),
    }

    impl<'a> Indices<'a> {
        fn of(tensor: &'a Tensor) -> Self {
            if tensor.dtype() == DType::I32 { Self::Narrow(read(tensor)) } else { Self::Wide(read(tensor)) }
        }

        #[inline(always)]
        fn at(self, position: usize) -> usize {
            match self {
                Self::Narrow(indices) => indices[position] as usize,
                Self::Wide(indices) => indices[position] as usize,
            }
        }
    }

    /// The positions in a list of indices, sorted by the index that they hold and then by themselves.
    struct Groups<'a> {
        /// Where each index's positions start in `positions`, and where the last ones end.
        starts: Scratch<'a, usize>,
        positions: Scratch<'a, usize>,
    }

    impl<'a> Groups<'a> {
        fn new(cpu: &'a Cpu, indices: &Tensor, limit: usize) -> Result<Self> {
            let (count, indices) = (indices.len(), Indices::of(indices));
            let (mut starts, mut positions) = (cpu.scratch::<usize>(limit + 1)?, cpu.scratch(count)?);
            starts.fill(0);
            (0..count).for_each(|position| starts[indices.at(position)] += 1);
            (0..limit).for_each(|index| starts[index + 1] += starts[index]);
            for position in (0..count).rev() {
                let start = &mut starts[indices.at(position)];
                *start -= 1;
                positions[*start] = position;
            }
            Ok(Self { starts, positions })
        }

        fn positions_of(&self, index: usize) -> &[usize] {
            &self.positions[self.starts[index]..self.starts[index + 1]]
        }
    }

    fn index_select<W: Pod + Sync>(cpu: &Cpu, x: &Tensor, around: Around, indices: &Tensor, out: &Tensor) {
        let (source, count, indices) = (read::<W>(x), indices.len(), Indices::of(indices));
        split_output::<W>(cpu, out, GRAIN, &|range, target| {
            for (row, columns, places) in row_runs(range, around.inner) {
                let chosen = row / count * around.size + indices.at(row % count);
                target[places].copy_from_slice(&source[chosen * around.inner..][columns]);
            }
        });
    }

    /// Each output row collects its own terms, so tasks never meet and a half type is rounded once.
    fn index_add<N: Number>(
        cpu: &Cpu,
        base: Option<&Tensor>,
        around: Around,
        groups: &Groups,
        terms: &Tensor,
        out: &Tensor,
    ) {
        let (isa, count, Around { size, inner, .. }) = (cpu.isa(), groups.positions.len(), around);
        write_tasks::<N>(cpu, out, GRAIN, |out| {
            let (mut base, mut terms) = (base.map(|base| Reader::new(isa, base)), Reader::new(isa, terms));
            out.write_all(|tile, sums| {
                match &mut base {
                    Some(base) => sums.copy_from_slice(base.tile(tile.clone())),
                    None => sums.fill(N::zeroed()),
                }
                for (row, columns, places) in row_runs(tile, inner) {
                    for position in groups.positions_of(row % size) {
                        let start = (row / size * count + position) * inner;
                        let terms = terms.tile(start + columns.start..start + columns.end);
                        fold_into(isa, Fold::Sum, &mut sums[places.clone()], terms);
                    }
                }
            });
        });
    }

    fn gather<W: Pod + Sync>(cpu: &Cpu, x: &Tensor, around: Around, indices: &Tensor, out: &Tensor) {
        let (source, indices, Around { outer, size, inner }) = (read::<W>(x), Indices::of(indices), around);
        split_output::<W>(cpu, out, GRAIN, &|range, target| {
            for (slab, within, places) in row_runs(range.clone(), out.len() / outer) {
                let columns = (within.start % inner..inner).chain((0..inner).cycle());
                for (place, column) in places.zip(columns) {
                    target[place] = source[(slab * size + indices.at(range.start + place)) * inner + column];
                }
            }
        });
    }

    /// A task takes whole slabs of the outer dimension, within which any term may go anywhere.
    fn scatter_add<N: Number>(cpu: &Cpu, around: Around, indices: &Tensor, terms: &Tensor, out: &Tensor) {
        let (indices, Around { outer, size, inner }) = (Indices::of(indices), around);
        let (slab_sums, slab_terms) = (size * inner, terms.len() / outer);
        split_output::<N>(cpu, out, GRAIN.div_ceil(slab_terms).min(outer) * slab_sums, &|range, sums| {
            let mut terms = Reader::<N>::new(cpu.isa(), terms);
            for (sums, slab) in sums.chunks_mut(slab_sums).zip(range.start / slab_sums..) {
                let mut columns = (0..inner).cycle();
                for tile in pieces(slab * slab_terms..(slab + 1) * slab_terms, TILE) {
                    for ((&term, place), column) in terms.tile(tile.clone()).iter().zip(tile).zip(&mut columns) {
                        let sum = &mut sums[indices.at(place) * inner + column];
                        *sum = sum.plus(term);
                    }
                }
            }
        });
    }

    impl IndexKernels for Cpu {
        fn index_bounds(&self, indices: &Tensor) -> Result<(i64, i64)> {
            let (mut least, mut greatest) = (i64::MAX, i64::MIN);
            let mut reader = Reader::<i64>::new(self.isa(), indices);
            for tile in pieces(0..indices.len(), TILE) {
                let values = reader.tile(tile);
                dispatch!(self.isa(), _V => for &value in values {
                    (least, greatest) = (least.min(value), greatest.max(value));
                });
            }
            Ok((least, greatest))
        }

        fn index_select(&self, x: &Tensor, around: Around, indices: &Tensor, out: &Tensor) -> Result<()> {
            with_word!(x.dtype(), W => index_select::<W>(self, x, around, indices, out));
            Ok(())
        }

        fn index_add(
            &self,
            base: Option<&Tensor>,
            around: Around,
            indices: &Tensor,
            terms: &Tensor,
            out: &Tensor,
        ) -> Result<()> {
            let groups = Groups::new(self, indices, around.size)?;
            with_number!(out.dtype(), N => index_add::<N>(self, base, around, &groups, terms, out));
            Ok(())
        }

        fn gather(&self, x: &Tensor, around: Around, indices: &Tensor, out: &Tensor) -> Result<()> {
            with_word!(x.dtype(), W => gather::<W>(self, x, around, indices, out));
            Ok(())
        }

        fn scatter_add(&self, around: Around, indices: &Tensor, _: bool, terms: &Tensor, out: &Tensor) -> Result<()> {
            with_number!(out.dtype(), N => scatter_add::<N>(self, around, indices, terms, out));
            Ok(())
        }
    }
}

mod cuda {
    use shardline_core::layout::{Around, computed_as};
    use shardline_core::{Result, Tensor, integer_bounds};
    use shardline_cuda::Cuda;
    use shardline_cuda::counters::OPERAND_BYTES;
    use shardline_cuda::launch::{Array, Grid, array, launch, pointer, unit_of, variant};

    use super::IndexKernels;
    use crate::general::storage::StorageKernels;

    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Picking {
        indices: Array,
        outer: usize,
        size: usize,
        picks: usize,
        inner: usize,
        per_element: i32,
    }

    impl Picking {
        /// `picked` is the side of the op that has an element, or a slice, for each index.
        fn new(Around { outer, size, inner }: Around, indices: &Tensor, picked: &Tensor, per_element: bool) -> Self {
            let picks = picked.len() / (outer * inner);
            Self { indices: array(indices), outer, size, picks, inner, per_element: per_element.into() }
        }
    }

    fn pick(cuda: &Cuda, x: &Tensor, mut picking: Picking, out: &Tensor) -> Result<()> {
        let size = x.dtype().size();
        let unit =
            if picking.per_element != 0 { size } else { unit_of([x.address(), out.address(), picking.inner * size]) };
        picking.inner = picking.inner * size / unit;
        OPERAND_BYTES.add(out.bytes());
        launch!(
            cuda,
            "arrange/pick",
            Grid::threads(out.bytes() / unit),
            x.address(),
            pointer(out),
            picking,
            unit as i32
        )
    }

    fn add_picked(cuda: &Cuda, terms: &Tensor, picking: Picking, sums: &Tensor) -> Result<()> {
        let (kernel, grid) =
            (variant("arrange/add_picked", terms.dtype()), Grid::threads(picking.outer * picking.inner));
        launch!(cuda, kernel, grid, array(terms), pointer(sums), picking)
    }

    impl IndexKernels for Cuda {
        /// The answer takes a wait for the device in any case, so the host looks for it.
        fn index_bounds(&self, indices: &Tensor) -> Result<(i64, i64)> {
            Ok(integer_bounds(indices.dtype(), &indices.to_bytes()?).expect("some integers"))
        }

        fn index_select(&self, x: &Tensor, around: Around, indices: &Tensor, out: &Tensor) -> Result<()> {
            pick(self, x, Picking::new(around, indices, out, false), out)
        }

        fn index_add(
            &self,
            base: Option<&Tensor>,
            around: Around,
            indices: &Tensor,
            terms: &Tensor,
            out: &Tensor,
        ) -> Result<()> {
            let wide = computed_as(out.dtype());
            let sums = if wide == out.dtype() { out.clone() } else { self.empty(out.shape(), wide)? };
            base.map_or_else(|| self.fill(&sums, 0.0, 0.0), |base| self.convert(&sums, base))?;
            add_picked(self, terms, Picking::new(around, indices, terms, false), &sums)?;
            if wide == out.dtype() { Ok(()) } else { self.convert(out, &sums) }
        }

        fn gather(&self, x: &Tensor, around: Around, indices: &Tensor, out: &Tensor) -> Result<()> {
            pick(self, x, Picking::new(around, indices, out, true), out)
        }

        fn scatter_add(
            &self,
            around: Around,
            indices: &Tensor,
            distinct: bool,
            terms: &Tensor,
            out: &Tensor,
        ) -> Result<()> {
            let picking = Picking::new(around, indices, terms, true);
            if !distinct {
                return add_picked(self, terms, picking, out);
            }
            let kernel = variant("arrange/add_distinct", terms.dtype());
            launch!(self, kernel, Grid::threads(terms.len()), array(terms), pointer(out), picking)
        }
    }
}
