//! Breaks a collective down into ranges of memory to send, receive, copy and fold.

use std::collections::VecDeque;

use shardline_core::{DType, Tensor};

use crate::fold::Folding;
use crate::span::Span;
use crate::{Collective, GatherPart, ReduceOp, ReducePart};

/// Up to this many bytes sent, an all-reduce takes one round in which everyone folds everything, rather than two.
const SMALL_ALL_REDUCE: usize = 64 << 10;

/// Fills `target` from the `sources` in order. Without any, it becomes zero unless it accumulates.
pub struct Fold<'a> {
    pub target: Span<'a>,
    /// Indices in the group. This rank's stands for `own`, and any other for the next bytes from that member.
    pub sources: Vec<usize>,
    pub own: Option<Span<'a>>,
    pub folding: Folding,
}

/// Work that can go on in any order between the queues. What it writes overlaps nothing else in it.
pub struct Round<'a> {
    rank: usize,
    /// By index in the group. This rank's own entries pair up as local copies.
    pub sends: Vec<VecDeque<Span<'a>>>,
    pub receives: Vec<VecDeque<Span<'a>>>,
    /// A round has these or receives, never both.
    pub folds: VecDeque<Fold<'a>>,
}

impl<'a> Round<'a> {
    fn new(rank: usize, size: usize) -> Self {
        Self { rank, sends: vec![VecDeque::new(); size], receives: vec![VecDeque::new(); size], folds: VecDeque::new() }
    }

    fn members(&self) -> std::ops::Range<usize> {
        0..self.sends.len()
    }

    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank;
        self.members().filter(move |&member| member != rank)
    }

    fn send(&mut self, to: usize, span: Span<'a>) {
        self.sends[to].extend((span.bytes > 0).then_some(span));
    }

    fn receive(&mut self, from: usize, span: Span<'a>) {
        self.receives[from].extend((span.bytes > 0).then_some(span));
    }

    fn fold(&mut self, target: Span<'a>, sources: Vec<usize>, own: Option<Span<'a>>, folding: Folding) {
        self.folds.extend((target.bytes > 0).then_some(Fold { target, sources, own, folding }));
    }

    fn fold_all(&mut self, target: Span<'a>, own: Span<'a>, dtype: DType, op: ReduceOp) {
        self.fold(target, self.members().collect(), Some(own), Folding::plain(dtype, op));
    }

    fn zero(&mut self, target: Span<'a>, dtype: DType) {
        self.fold(target, Vec::new(), None, Folding::plain(dtype, ReduceOp::Sum));
    }

    fn slots(&self, tensor: &'a Tensor) -> Vec<Span<'a>> {
        Span::slots(tensor, self.sends.len())
    }

    /// Sends the other members their slots, and returns this rank's.
    fn scatter(&mut self, tensor: &'a Tensor) -> Span<'a> {
        let slots = self.slots(tensor);
        self.others().for_each(|member| self.send(member, slots[member]));
        slots[self.rank]
    }

    fn gather(&mut self, GatherPart { shard, full }: &'a GatherPart) {
        let slots = self.slots(full);
        for member in self.members() {
            self.send(member, Span::of(shard).take(slots[self.rank].bytes));
            self.receive(member, slots[member]);
        }
    }

    fn reduce_scatter(&mut self, part: &'a ReducePart, sources: Vec<usize>) {
        let (folding, mut padding) = (part.folding(), Span::of(&part.shard));
        let values = padding.take(part.own_length(self.rank) * folding.target.size());
        let own = part.full.as_ref().map(|full| self.scatter(full));
        self.fold(values, sources, own, folding);
        self.zero(padding, folding.target);
    }

    fn all_to_all(&mut self, input: &'a Tensor, output: &'a Tensor, send: &[usize], receive: &[usize]) {
        let row = input.shape()[1..].iter().product::<usize>() * input.dtype().size();
        let (mut input, mut output) = (Span::of(input), Span::of(output));
        for member in self.members() {
            self.send(member, input.take(send[member] * row));
            self.receive(member, output.take(receive[member] * row));
        }
    }
}

/// The rounds of the member at index `rank`, in order.
pub fn plan(collective: &Collective, rank: usize, size: usize) -> Vec<Round<'_>> {
    let mut round = Round::new(rank, size);
    match collective {
        Collective::Gather(parts) => parts.iter().for_each(|part| round.gather(part)),
        Collective::ReduceScatter { parts, given } => {
            for (index, part) in parts.iter().enumerate() {
                round.reduce_scatter(part, round.members().filter(|&member| given[member][index]).collect());
            }
        }
        Collective::AllReduce { input, output, op } if input.bytes() * (size - 1) <= SMALL_ALL_REDUCE => {
            round.others().for_each(|member| round.send(member, Span::of(input)));
            round.fold_all(Span::of(output), Span::of(input), input.dtype(), *op);
        }
        Collective::AllReduce { input, output, op } => {
            let (own, slots, mut gather) = (round.scatter(input), round.slots(output), Round::new(rank, size));
            round.fold_all(slots[rank], own, input.dtype(), *op);
            for member in round.others() {
                gather.send(member, slots[rank]);
                gather.receive(member, slots[member]);
            }
            return vec![round, gather];
        }
        Collective::Broadcast { input, output, root } => {
            if rank == *root {
                round.members().for_each(|member| round.send(member, Span::of(input)));
            }
            round.receive(*root, Span::of(output));
        }
        Collective::Reduce { input, output, root } if rank == *root => {
            round.fold_all(Span::of(output), Span::of(input), input.dtype(), ReduceOp::Sum);
        }
        Collective::Reduce { input, output, root } => {
            round.send(*root, Span::of(input));
            round.zero(Span::of(output), output.dtype());
        }
        Collective::AllToAll { input, output, send, receive, .. } => round.all_to_all(input, output, send, receive),
    }
    vec![round]
}
