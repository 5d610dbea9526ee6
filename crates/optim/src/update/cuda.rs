use shardline_core::{DType, Result, Tensor};
use shardline_cuda::Cuda;
use shardline_cuda::launch::{Array, Grid, PACK, array, launch, pointer};
use shardline_ops::general::storage::StorageKernels;

use super::formula::{self, Adam, Adan, Average, RmsProp, Sgd};
use super::{Edges, SquareSum, UpdateKernels};

const SUMMED_PER_BLOCK: usize = 1 << 16;
const UPDATED_PER_BLOCK: usize = 1 << 14;

/// As many as fit in a kernel's 4 KiB of arguments, beside a pointer.
const fn capacity<Entry>() -> usize {
    (4096 - size_of::<usize>()) / (size_of::<Entry>() + size_of::<u32>())
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Table<Entry, const N: usize> {
    entries: [Entry; N],
    first_blocks: [u32; N],
}

/// Cuts entries, each with its number of elements, into launches.
fn tables<Entry: Copy + Default, const N: usize>(
    entries: &[(Entry, usize)],
    per_block: usize,
) -> impl Iterator<Item = (Table<Entry, N>, Grid)> {
    entries.chunks(N).map(move |chunk| {
        let mut table = Table { entries: [Entry::default(); N], first_blocks: [u32::MAX; N] };
        let (mut blocks, mut longest) = (0, PACK);
        for (index, &(entry, length)) in chunk.iter().enumerate() {
            (table.entries[index], table.first_blocks[index]) = (entry, blocks as u32);
            (blocks, longest) = (blocks + length.div_ceil(per_block), longest.max(length));
        }
        (table, Grid::rows(blocks, longest))
    })
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Summed {
    values: Array,
    length: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Formula {
    rule: i32,
    options: i32,
    first: [f32; 2],
    second: [f32; 2],
    change: [f32; 2],
    lr: f32,
    change_lr: f32,
    correction: f32,
    eps: f32,
    l2: f32,
    shrink: f32,
}

impl Formula {
    fn of(formula: formula::Formula) -> Self {
        let [amsgrad_bit, cautious_bit, momentum_bit, nesterov_bit, centered_bit, previous_bit] =
            [0, 1, 2, 3, 4, 5].map(|bit| move |is_set: bool| i32::from(is_set) << bit);
        let (pair, rest) = (|Average { keep, take }| [keep, take], Self::default());
        match formula {
            formula::Formula::Adam(Adam { first, second, correction, eps, lr, l2, shrink, amsgrad, cautious }) => {
                let (options, first, second) =
                    (amsgrad_bit(amsgrad) | cautious_bit(cautious), pair(first), pair(second));
                Self { rule: 0, options, first, second, correction, eps, lr, l2, shrink, ..rest }
            }
            formula::Formula::Sgd(Sgd { momentum, nesterov, lr, l2 }) => {
                let options = momentum_bit(momentum.is_some()) | nesterov_bit(nesterov);
                Self { rule: 1, options, first: momentum.map(pair).unwrap_or_default(), lr, l2, ..rest }
            }
            formula::Formula::RmsProp(RmsProp { average, centered, momentum, eps, lr, l2 }) => {
                let options = momentum_bit(momentum.is_some()) | centered_bit(centered);
                Self {
                    rule: 2,
                    options,
                    first: [momentum.unwrap_or(0.0), 1.0],
                    second: pair(average),
                    eps,
                    lr,
                    l2,
                    ..rest
                }
            }
            formula::Formula::Adan(adan) => {
                let Adan { first_lr: lr, change_lr, correction, eps, shrink, .. } = adan;
                let ([first, second, change], options) =
                    ([adan.first, adan.second, adan.change].map(pair), previous_bit(adan.has_previous));
                Self { rule: 3, options, first, second, change, lr, change_lr, correction, eps, shrink, ..rest }
            }
        }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Update {
    weight: Array,
    gradient: Array,
    master: usize,
    slots: [usize; 4],
    length: usize,
    factor: f64,
    bound: f32,
    formula: Formula,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct CodedUpdate {
    update: Update,
    edges: usize,
    lead: usize,
}

fn initialize_state(cuda: &Cuda, update: &super::Update, value: f32) -> Result<()> {
    let &super::Update { weight, state, length, .. } = update;
    for tensor in update.plain_slots().iter().chain(&state.master) {
        cuda.fill(&tensor.view(length, &[tensor.len() - length])?, 0.0, 0.0)?;
    }
    for slot in &state.slots {
        cuda.fill(&slot.view(0, &[update.edges.map_or(length, |_| slot.len())])?, value.into(), 0.0)?;
    }
    let Some(master) = &state.master else { return Ok(()) };
    cuda.convert(&master.view(0, &[length])?, &weight.view(0, &[length])?)
}

impl UpdateKernels for Cuda {
    fn squared_sums(&self, tensors: &[&Tensor]) -> Result<Vec<SquareSum>> {
        // Ranks vote after this call, so whatever could fail in the update must fail here.
        ["update", "storage"].into_iter().try_for_each(|name| self.load(name))?;
        let entries: Vec<_> = tensors
            .iter()
            .map(|&tensor| (Summed { values: array(tensor), length: tensor.len() }, tensor.len()))
            .collect();
        let blocks = || tensors.iter().map(|tensor| tensor.len().div_ceil(SUMMED_PER_BLOCK));
        let sums = self.empty(&[blocks().sum(), 3], DType::I64)?;
        let mut address = pointer(&sums);
        for (table, grid) in tables::<_, { capacity::<Summed>() }>(&entries, SUMMED_PER_BLOCK) {
            launch!(self, "update/squared_sums", grid, table, address)?;
            address += grid.blocks[0] * size_of::<[i64; 3]>();
        }
        let sums = sums.to_vec::<i64>()?;
        let mut sums = sums.as_chunks().0.iter().map(|&[bin, high, low]| SquareSum::new(bin, high, low));
        Ok(blocks().map(|count| sums.by_ref().take(count).sum()).collect())
    }

    fn update(&self, updates: &[&super::Update]) -> Result<()> {
        let (mut entries, mut coded) = (Vec::new(), Vec::new());
        for &update in updates {
            let &super::Update { weight, state, length, gradient, factor, bound, .. } = update;
            update.initial_state.map_or(Ok(()), |value| initialize_state(self, update, value))?;
            let Some(formula) = update.formula.map(Formula::of) else { continue };
            let (master, slots) =
                (pointer(state.master.as_ref()), std::array::from_fn(|slot| pointer(state.slots.get(slot))));
            let entry = Update {
                weight: array(weight),
                gradient: array(gradient),
                master,
                slots,
                length,
                factor,
                bound,
                formula,
            };
            match update.edges {
                None => entries.push((entry, length)),
                Some(Edges { lead, gradients }) => {
                    let entry = CodedUpdate { update: entry, edges: pointer(gradients.as_ref()), lead: *lead };
                    coded.push((entry, update.positions()));
                }
            }
        }
        tables::<_, { capacity::<CodedUpdate>() }>(&coded, UPDATED_PER_BLOCK)
            .try_for_each(|(table, grid)| launch!(self, "update/update_coded", grid, table))?;
        tables::<_, { capacity::<Update>() }>(&entries, UPDATED_PER_BLOCK)
            .try_for_each(|(table, grid)| launch!(self, "update/update", grid, table))
    }
}
