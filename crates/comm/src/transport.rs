use std::str::FromStr;

use shardline_core::{Error, Result, Tensor, error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReduceOp {
    Sum,
    Max,
    Min,
}

impl ReduceOp {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Max => "max",
            Self::Min => "min",
        }
    }
}

impl FromStr for ReduceOp {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = [Self::Sum, Self::Max, Self::Min].into_iter().find(|op| op.name() == name);
        found.ok_or_else(|| error!(Argument, "unknown reduction {name:?}; use sum, max or min"))
    }
}

/// `full` becomes the members' shards in order, without the padding that follows its last element.
pub struct GatherPart {
    pub shard: Tensor,
    pub full: Tensor,
}

/// `shard` receives this member's slot of the sum of all members' `full`. Its padding becomes zero.
pub struct ReducePart {
    /// `None` counts as zeros, and moves no data.
    pub full: Option<Tensor>,
    /// The number of elements of `full`.
    pub length: usize,
    pub shard: Tensor,
    /// Whether the sum starts from the content of `shard`: `((shard + g0) + g1) + ...`.
    pub accumulate: bool,
}

/// A collective whose arguments have been checked. Roots and counts go by index in the group.
pub enum Collective {
    Gather(Vec<GatherPart>),
    /// `given[member][part]` says whether that member has a `full` for that part.
    ReduceScatter {
        parts: Vec<ReducePart>,
        given: Vec<Vec<bool>>,
    },
    AllReduce {
        input: Tensor,
        output: Tensor,
        op: ReduceOp,
    },
    Broadcast {
        input: Tensor,
        output: Tensor,
        root: usize,
    },
    /// The sum at the root, and zeros elsewhere.
    Reduce {
        input: Tensor,
        output: Tensor,
        root: usize,
    },
    /// The counts are rows of the first dimension.
    AllToAll {
        input: Tensor,
        output: Tensor,
        send: Vec<usize>,
        receive: Vec<usize>,
    },
}

/// Moves tensors. A job runs one collective at a time, in launch order, once all members have agreed on it; the
/// caller does not wait for that, but gets a [`crate::Work`].
pub trait Transport: Send + Sync {
    fn name(&self) -> &'static str;

    /// Runs `collective` among the world ranks `members`, and gives up when the job fails. Errors call it `operation`.
    ///
    /// Reductions go in the order of `members`, and 16-bit floats accumulate in f32.
    fn run(&self, members: &[usize], collective: &Collective, operation: &str) -> Result<()>;
}
