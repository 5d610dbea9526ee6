//! Lays attention out on tensor cores. The note on variants in `flash.cuh` says what the constants mean.

use std::fmt;

use shardline_core::DType;
use shardline_cuda::launch::{Grid, PACK};

/// The rows of one of Hopper's MMAs, and the columns of a panel's bricks.
const TILE: usize = 64;
const MOST_THREADS: usize = 256;

/// What a kernel is compiled for. Its text, as in `bf16_192_128_cap`, names a trial.
#[derive(Clone, Copy)]
pub struct Form {
    pub dtype: DType,
    /// Of the queries and keys, and of the values. Both are multiples of [`PACK`].
    pub sizes: [usize; 2],
    pub causal: bool,
    pub caps: bool,
    pub drops: bool,
    /// Whether the keys lie in a cache. Such a form has only a forward pass.
    pub cached: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pass {
    Forward,
    /// The queries' gradient.
    Queries,
    /// The keys' and the values' gradients.
    Keys,
}

/// What a GPU offers.
#[derive(Clone, Copy)]
pub struct Card {
    pub wgmma: bool,
    /// The most bytes of shared memory that a block may have.
    pub shared_limit: usize,
}

/// How one pass of one form runs on one card.
pub(super) struct Layout {
    form: Form,
    pass: Pass,
    pub rows: usize,
    passing: usize,
    widths: [usize; 2],
    shares: usize,
    threads: usize,
}

impl Form {
    /// If the flash kernels take such heads. Smaller ones would leave most of their panels empty.
    pub(super) fn fits(dtype: DType, sizes: [usize; 2]) -> bool {
        dtype.size() == 2 && (64..=512).contains(&sizes[0].max(sizes[1]))
    }

    pub fn plain(sizes: [usize; 2]) -> Self {
        let sizes = sizes.map(|size| size.next_multiple_of(PACK));
        Self { dtype: DType::BF16, sizes, causal: true, caps: false, drops: false, cached: false }
    }

    /// Those of most models. They are compiled and tried where a model's own are not known.
    pub fn usual() -> [Self; 2] {
        [64, 128].map(|size| Self::plain([size; 2]))
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let words: Vec<_> = text.split('_').collect();
        let [dtype, size, value_size, flags @ ..] = &words[..] else { return None };
        let [noncausal, caps, drops, cached] = FLAGS.map(|flag| flags.contains(&flag));
        let dtype = [DType::BF16, DType::F16].into_iter().find(|one| one.to_string() == *dtype)?;
        Some(Self {
            dtype,
            sizes: [size.parse().ok()?, value_size.parse().ok()?],
            causal: !noncausal,
            caps,
            drops,
            cached,
        })
    }

    /// What the compiler calls its passes.
    pub fn modules(self, card: Card) -> Vec<String> {
        let passes = [Pass::Forward, Pass::Queries, Pass::Keys].into_iter().take(if self.cached { 1 } else { 3 });
        passes.map(|pass| Layout::new(self, pass, card).module()).collect()
    }
}

const FLAGS: [&str; 4] = ["noncausal", "cap", "dropout", "cached"];

impl fmt::Display for Form {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}_{}_{}", self.dtype, self.sizes[0], self.sizes[1])?;
        let mut flags =
            FLAGS.iter().zip([!self.causal, self.caps, self.drops, self.cached]).filter(|&(_, is_set)| is_set);
        flags.try_for_each(|(flag, _)| write!(out, "_{flag}"))
    }
}

impl Layout {
    /// The largest tiles that the registers and the shared memory hold.
    pub fn new(form: Form, pass: Pass, card: Card) -> Self {
        let is_summed = [pass != Pass::Forward, pass != Pass::Queries];
        let widths =
            |shares| [0, 1].map(|i| form.sizes[i].next_multiple_of(TILE * if is_summed[i] { shares } else { 1 }));
        let summed = |shares| (0..2).filter(|&i| is_summed[i]).map(|i| widths(shares)[i] / shares).sum::<usize>();
        // A thread has the registers for 256 columns beside the scores of 64 passing rows, or 320 beside those of 32.
        let room = if pass == Pass::Keys { 320 } else { 256 };
        let fewest = [1, 2].into_iter().find(|&shares| summed(shares) <= room).unwrap_or(4);
        let most_passing = if summed(fewest) > 256 { 32 } else { 64 };

        let width: usize = widths(1).iter().sum();
        // Two tiles share the loads of a warp's own MMAs, where the registers allow it.
        let has_two_tiles = pass == Pass::Forward && width == 2 * TILE && !form.drops && !card.wgmma;
        // Where only one block fits in a multiprocessor, a second group of warps fills the first one's pauses.
        let has_two_groups = pass == Pass::Forward && fewest == 1 && width > 5 * TILE;
        let most_rows = if has_two_tiles || has_two_groups { 2 * TILE } else { TILE };

        let layout = |(rows, passing): (usize, usize)| {
            // A block has at least four warps.
            let shares = fewest.max(TILE / rows);
            let threads = if has_two_tiles { 128 } else { MOST_THREADS.min(2 * rows * shares) };
            Self { form, pass, rows, passing, widths: widths(shares), shares, threads }
        };
        [(128, 64), (128, 32), (64, 64), (64, 32), (64, 16), (32, 16)]
            .into_iter()
            .filter(|&(rows, passing)| rows <= most_rows && passing <= most_passing)
            .map(layout)
            .find(|layout| layout.shared_bytes() <= card.shared_limit)
            .unwrap_or_else(|| layout((16, 16)))
    }

    fn shared_bytes(&self) -> usize {
        let Self { rows, passing, widths: [width, value_width], .. } = *self;
        let stages = 2 * passing * (width + value_width);
        match self.pass {
            // At the end, the output takes the place of all else.
            Pass::Forward => 2 * (rows * width + stages).max(rows * value_width),
            _ => 2 * (rows * (width + value_width) + stages) + 2 * passing * size_of::<[f32; 2]>(),
        }
    }

    pub fn grid(&self, blocks: usize) -> Grid {
        let across = if self.shares == 1 { 1 } else { 2 * self.rows * self.shares / self.threads };
        Grid { blocks: [blocks, across], threads: self.threads, shared: self.shared_bytes() }
    }

    fn name(&self) -> &'static str {
        if self.pass == Pass::Forward { "flash_forward" } else { "flash_backward" }
    }

    fn module(&self) -> String {
        let Self { rows, passing, widths: [width, value_width], shares, threads, .. } = *self;
        let Form { dtype, sizes: [size, value_size], causal, caps, drops, cached } = self.form;
        let (name, dtype, owns_keys) = (self.name(), dtype.to_string().to_uppercase(), self.pass == Pass::Keys);
        format!(
            "{name}<TYPE={dtype},SIZE={size},VALUE_SIZE={value_size},CAUSAL={causal},CAPS={caps},DROPS={drops},\
             CACHED={cached},OWNS_KEYS={owns_keys},ROWS={rows},PASSING={passing},WIDTH={width},\
             VALUE_WIDTH={value_width},SHARES={shares},THREADS={threads}>"
        )
    }

    pub fn kernel(&self) -> String {
        format!("{}/{}", self.module(), self.name())
    }
}
