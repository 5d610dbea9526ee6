//! The tensor collectives: their checks, their results and what members must agree on.

use shardline_core::{DType, Result, Tensor, check, element_count, ensure, error};

use crate::{Collective, GatherPart, Group, ReduceOp, ReducePart, Work};

impl Group {
    /// The same reduction of all members' `input` on each of them.
    pub fn all_reduce(&self, label: &str, input: &Tensor, op: ReduceOp) -> Result<Tensor> {
        check_reducible("allReduce", input, op)?;
        let arguments = format!("{input:?} by {}", op.name());
        self.run("allReduce", label, &arguments, input, input.shape(), |input, output| Collective::AllReduce {
            input,
            output,
            op,
        })
    }

    /// All members' `input`, joined along the first dimension. Scalars become a vector.
    pub fn all_gather(&self, label: &str, input: &Tensor) -> Result<Tensor> {
        let (rows, row) = input.shape().split_first().unwrap_or((&1, &[]));
        let shape = [&[rows * self.size()], row].concat();
        self.run("allGather", label, &format!("{input:?}"), input, &shape, |shard, full| {
            Collective::Gather(vec![GatherPart { shard, full }])
        })
    }

    /// This member's equal share, along the first dimension, of the sum of all members' `input`.
    pub fn reduce_scatter(&self, label: &str, input: &Tensor) -> Result<Tensor> {
        check_reducible("reduceScatter", input, ReduceOp::Sum)?;
        let ((rows, row), size) = (split_rows("reduceScatter", input)?, self.size());
        ensure!(
            rows % size == 0,
            Shape,
            "reduceScatter: the {rows} rows of {input:?} do not divide among {size} ranks"
        );
        let shape = [&[rows / size], row].concat();
        self.run("reduceScatter", label, &format!("{input:?}"), input, &shape, |full, shard| {
            let part = ReducePart { length: full.len(), full: Some(full), shard, accumulate: false, ordered: false };
            Collective::ReduceScatter { parts: vec![part], given: Vec::new() }
        })
    }

    /// The root's `input`. The other members' give only the shape and type.
    pub fn broadcast(&self, label: &str, input: &Tensor, root: usize) -> Result<Tensor> {
        let arguments = format!("{input:?} from rank {}", self.root_rank("broadcast", root)?);
        let collective = |input, output| Collective::Broadcast { input, output, root };
        self.run("broadcast", label, &arguments, input, input.shape(), collective)
    }

    /// The sum of all members' `input` at the root, and zeros elsewhere.
    pub fn reduce(&self, label: &str, input: &Tensor, root: usize) -> Result<Tensor> {
        check_reducible("reduce", input, ReduceOp::Sum)?;
        let arguments = format!("{input:?} to rank {}", self.root_rank("reduce", root)?);
        let collective = |input, output| Collective::Reduce { input, output, root };
        self.run("reduce", label, &arguments, input, input.shape(), collective)
    }

    /// Sends each member in turn its `send` rows of `input`, and returns the `receive` rows from each in turn.
    pub fn all_to_all(&self, label: &str, input: &Tensor, send: &[usize], receive: &[usize]) -> Result<Tensor> {
        let (rows, row) = split_rows("allToAll", input)?;
        let total = |counts: &[usize]| {
            let (found, size) = (counts.len(), self.size());
            ensure!(found == size, Argument, "allToAll: {counts:?} has {found} counts, but the group has {size} ranks");
            Ok(counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count)))
        };
        let (sent, received) = (total(send)?, total(receive)?);
        ensure!(sent == rows, Shape, "allToAll: the counts {send:?} send {sent} rows, but {input:?} has {rows}");
        let output = result_for(input, &[&[received], row].concat())?;
        let description = self.describe("allToAll", label, &format!("rows of {}{row:?}", input.dtype()));
        let (input, send, receive) = (input.clone(), send.to_vec(), receive.to_vec());
        let collective = Collective::AllToAll { input, output: output.clone(), send, receive, most_rows: 0 };
        self.job.launch(&self.members, description, collective, true)?.wait()?;
        Ok(output)
    }

    /// Starts one gather of many parts, each a shard and the shape of its whole. The wholes are returned at once, but
    /// hold their values only when the work is done.
    pub fn start_gather(&self, label: &str, parts: &[(Tensor, Vec<usize>)]) -> Result<(Work, Vec<Tensor>)> {
        let part = |(shard, shape): &(Tensor, Vec<usize>)| {
            self.check_slot("startGather", shard, element_count(shape)?)?;
            Ok(GatherPart { shard: shard.clone(), full: result_for(shard, shape)? })
        };
        let parts = parts.iter().map(part).collect::<Result<Vec<_>>>()?;
        let wholes: Vec<_> = parts.iter().map(|part| part.full.clone()).collect();
        let description = self.describe("startGather", label, &format!("{wholes:?}"));
        Ok((self.job.launch(&self.members, description, Collective::Gather(parts), false)?, wholes))
    }

    /// Starts one reduce-scatter of many f32 parts, into shards of f32 or f64 that nothing else uses until it is done.
    pub fn start_reduce(&self, label: &str, parts: Vec<ReducePart>) -> Result<Work> {
        const OP: &str = "startReduce";
        for (index, ReducePart { full, length, shard, .. }) in parts.iter().enumerate() {
            check::dtype(OP, "a shard", shard, &[DType::F32, DType::F64])?;
            check::same_device(OP, shard, full)?;
            self.check_slot(OP, shard, *length)?;
            check::disjoint(OP, shard, parts.iter().filter_map(|part| part.full.as_ref()))?;
            check::disjoint(OP, shard, parts[..index].iter().map(|part| &part.shard))?;
            if let Some(full) = full {
                check::dtype(OP, "a full tensor", full, &[DType::F32])?;
                ensure!(full.len() == *length, Shape, "{OP}: {full:?} must have its part's length, {length}");
            }
        }
        let lengths: Vec<_> = parts.iter().map(|part| part.length).collect();
        let ordered: Vec<_> = (0..parts.len()).filter(|&index| parts[index].ordered).collect();
        let order = if ordered.is_empty() { String::new() } else { format!(", with parts {ordered:?} in order") };
        let description = self.describe(OP, label, &format!("f32 lengths {lengths:?}{order}"));
        self.job.launch(&self.members, description, Collective::ReduceScatter { parts, given: Vec::new() }, false)
    }

    /// Runs a blocking collective from `input` to a new tensor of `shape`.
    fn run(
        &self,
        kind: &str,
        label: &str,
        arguments: &str,
        input: &Tensor,
        shape: &[usize],
        collective: impl FnOnce(Tensor, Tensor) -> Collective,
    ) -> Result<Tensor> {
        let output = result_for(input, shape)?;
        let collective = collective(input.clone(), output.clone());
        self.job.launch(&self.members, self.describe(kind, label, arguments), collective, true)?.wait()?;
        Ok(output)
    }

    fn root_rank(&self, op: &str, root: usize) -> Result<usize> {
        let size = self.size();
        let found = self.members.get(root).copied();
        found.ok_or_else(|| error!(Argument, "{op}: the root is {root}, but must be an index in a group of {size}"))
    }

    fn check_slot(&self, op: &str, shard: &Tensor, length: usize) -> Result<()> {
        let (size, slot) = (self.size(), length.div_ceil(self.size()));
        let fits = shard.len() == slot;
        ensure!(fits, Shape, "{op}: a shard of {length} elements over {size} ranks has {slot}, but got {shard:?}");
        Ok(())
    }
}

fn result_for(input: &Tensor, shape: &[usize]) -> Result<Tensor> {
    Tensor::empty(input.device(), shape, input.dtype())
}

fn check_reducible(op: &str, input: &Tensor, reduction: ReduceOp) -> Result<()> {
    let sums_flags = input.dtype() == DType::Bool && reduction == ReduceOp::Sum;
    ensure!(!sums_flags, DType, "{op}: cannot sum {input:?}; cast it to i32, or use allReduce with max or min");
    Ok(())
}

fn split_rows<'a>(op: &str, input: &'a Tensor) -> Result<(usize, &'a [usize])> {
    let split = input.shape().split_first().map(|(&rows, row)| (rows, row));
    split.ok_or_else(|| error!(Shape, "{op}: {input:?} has no first dimension to split"))
}
