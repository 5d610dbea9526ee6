use std::str::FromStr;

use shardline_core::{DType, Error, Result, Tensor, error};

use crate::fold::Folding;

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
#[derive(Clone)]
pub struct GatherPart {
    pub shard: Tensor,
    pub full: Tensor,
}

/// `shard` receives this member's slot of the sum of all members' `full`. Its padding becomes zero.
#[derive(Clone)]
pub struct ReducePart {
    /// `None` counts as zeros, and moves no data.
    pub full: Option<Tensor>,
    /// The number of elements of `full`.
    pub length: usize,
    pub shard: Tensor,
    /// Whether the sum starts from the content of `shard`: `((shard + g0) + g1) + ...`.
    pub accumulate: bool,
    /// Whether NCCL too must add in the order of the members. It then only moves the terms.
    pub ordered: bool,
}

impl ReducePart {
    /// How many elements of the shard are not padding, on the member at index `rank`.
    pub(crate) fn own_length(&self, rank: usize) -> usize {
        self.length.saturating_sub(rank * self.shard.len()).min(self.shard.len())
    }

    pub(crate) fn folding(&self) -> Folding {
        // Only f32 parts can be absent.
        let source = self.full.as_ref().map_or(DType::F32, Tensor::dtype);
        Folding { source, target: self.shard.dtype(), op: ReduceOp::Sum, accumulate: self.accumulate }
    }
}

/// A collective whose arguments have been checked. Roots and counts go by index in the group.
#[derive(Clone)]
pub enum Collective {
    Gather(Vec<GatherPart>),
    /// `given[member][part]` says whether that member has a `full` for that part. It is filled in when they agree.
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
        /// The most that any member sends or receives in all. It is filled in when they agree.
        most_rows: usize,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Read,
    Written,
    Updated,
}

impl Collective {
    /// What the other members must know of this one's arguments.
    pub(crate) fn payload(&self) -> Vec<u8> {
        match self {
            Self::ReduceScatter { parts, .. } => parts.iter().map(|part| u8::from(part.full.is_some())).collect(),
            Self::AllToAll { send, receive, .. } => {
                send.iter().chain(receive).flat_map(|&count| (count as u64).to_le_bytes()).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Takes in all members' payloads, or says how they disagree.
    pub(crate) fn settle(&mut self, members: &[usize], payloads: &[Vec<u8>]) -> std::result::Result<(), String> {
        match self {
            Self::ReduceScatter { given, .. } => {
                *given = payloads.iter().map(|flags| flags.iter().map(|&flag| flag != 0).collect()).collect();
                Ok(())
            }
            Self::AllToAll { most_rows, .. } => {
                let total =
                    |counts: &[u8]| counts.as_chunks().0.iter().map(|&count| u64::from_le_bytes(count) as usize).sum();
                *most_rows =
                    payloads.iter().flat_map(|counts| counts.chunks(8 * members.len())).map(total).max().unwrap_or(0);
                count_mismatch(members, payloads).map_or(Ok(()), Err)
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn tensors_mut(&mut self) -> Vec<(&mut Tensor, Role)> {
        match self {
            Self::Gather(parts) => parts
                .iter_mut()
                .flat_map(|part| [(&mut part.shard, Role::Read), (&mut part.full, Role::Written)])
                .collect(),
            Self::ReduceScatter { parts, .. } => (parts.iter_mut())
                .flat_map(|ReducePart { full, shard, accumulate, .. }| {
                    let written = (shard, if *accumulate { Role::Updated } else { Role::Written });
                    full.iter_mut().map(|full| (full, Role::Read)).chain([written])
                })
                .collect(),
            Self::AllReduce { input, output, .. }
            | Self::Broadcast { input, output, .. }
            | Self::Reduce { input, output, .. }
            | Self::AllToAll { input, output, .. } => vec![(input, Role::Read), (output, Role::Written)],
        }
    }
}

/// `counts` holds each member's send counts and then its receive counts.
fn count_mismatch(members: &[usize], counts: &[Vec<u8>]) -> Option<String> {
    let size = members.len();
    let count = |member: usize, index: usize| u64::from_le_bytes(counts[member].as_chunks().0[index]);
    (0..size).flat_map(|from| (0..size).map(move |to| (from, to))).find_map(|(from, to)| {
        let (sent, expected, from, to) = (count(from, to), count(to, size + from), members[from], members[to]);
        (sent != expected).then(|| {
            format!(
                "rank {from} sends {sent} rows to rank {to}, but rank {to} expects {expected} rows from rank {from}"
            )
        })
    })
}

/// Moves host tensors. A job runs one collective at a time, in launch order, once all members have agreed on it; the
/// caller does not wait for that, but gets a [`crate::Work`].
pub trait Transport: Send + Sync {
    fn name(&self) -> &'static str;

    /// Runs `collective` among the world ranks `members`, and gives up when the job fails. Errors call it `operation`.
    ///
    /// Reductions go in the order of `members`, and 16-bit floats accumulate in f32.
    fn run(&self, members: &[usize], collective: &Collective, operation: &str) -> Result<()>;
}
