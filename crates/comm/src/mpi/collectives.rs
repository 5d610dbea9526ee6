//! Each collective as calls of MPI, whose counts and displacements have only 31 bits.

use std::ffi::c_int;

use shardline_core::{Result, Tensor};
use shardline_cuda::call;

use super::api::Handle;
use super::session::Session;
use crate::fold::Folding;
use crate::span::Span;
use crate::{Collective, Control, GatherPart, ReduceOp, ReducePart};

/// The most bytes that one call may count, or reach into a buffer.
const REACH: usize = 1 << 30;
/// The terms of a sum arrive in pieces of this size in all, so that they are added while still in cache.
const INBOX_BYTES: usize = 2 << 20;
const LEAST_PIECE: usize = 128 << 10;
/// Up to this size, an all-reduce takes one call rather than two.
const SMALL_ALL_REDUCE: usize = 16 << 10;

pub struct Exchange<'a> {
    pub session: &'a Session,
    pub control: &'a dyn Control,
    pub communicator: Handle,
    pub rank: usize,
    pub size: usize,
}

/// The lowest address of some spans, and their counts and displacements.
fn layout(spans: &[Span]) -> (usize, Vec<c_int>, Vec<c_int>) {
    let used = spans.iter().filter(|span| span.bytes > 0);
    // MPI rejects two buffers at one address even if they are empty, so an unused side points at its own list.
    let base = used.map(|span| span.address).min().unwrap_or(spans.as_ptr() as usize);
    let place = |span: &Span| (span.bytes as c_int, if span.bytes > 0 { (span.address - base) as c_int } else { 0 });
    let (counts, displacements) = spans.iter().map(place).unzip();
    (base, counts, displacements)
}

fn copy(source: Span, target: Span) {
    // SAFETY: a collective's outputs overlap nothing else in it, and its caller leaves them alone until the end.
    unsafe { target.write() }.copy_from_slice(&source.read()[..target.bytes]);
}

fn zero(target: Span) {
    // SAFETY: as above.
    unsafe { target.write() }.fill(0);
}

impl Exchange<'_> {
    pub fn run(&self, collective: &Collective, inbox: &mut Vec<u64>) -> Result<()> {
        match collective {
            Collective::Gather(parts) => parts.iter().try_for_each(|GatherPart { shard, full }| {
                copy(Span::of(shard), Span::slots(full, self.size)[self.rank]);
                self.fill_slots(full)
            }),
            Collective::ReduceScatter { parts, given } => parts.iter().enumerate().try_for_each(|(index, part)| {
                self.reduce_scatter(part, &given.iter().map(|flags| flags[index]).collect::<Vec<_>>(), inbox)
            }),
            Collective::AllReduce { input, output, op } => self.all_reduce(input, output, *op, inbox),
            Collective::Reduce { input, output, root } => {
                self.all_reduce(input, output, ReduceOp::Sum, inbox)?;
                if self.rank != *root {
                    zero(Span::of(output));
                }
                Ok(())
            }
            Collective::Broadcast { input, output, root } => {
                if self.rank == *root {
                    copy(Span::of(input), Span::of(output));
                }
                self.broadcast(Span::of(output), *root)
            }
            Collective::AllToAll { input, output, send, receive, most_rows } => {
                let row = input.shape()[1..].iter().product::<usize>() * input.dtype().size();
                let cut = |tensor, counts: &[usize]| Span::of(tensor).split(counts.iter().map(|rows| rows * row));
                let (mut sends, mut receives, extent) = (cut(input, send), cut(output, receive), most_rows * row);
                (0..extent.div_ceil(REACH))
                    .try_for_each(|_| self.swap(&take(&mut sends, REACH), &take(&mut receives, REACH), extent))
            }
        }
    }

    fn broadcast(&self, mut span: Span, root: usize) -> Result<()> {
        let (api, byte) = (&self.session.api, self.session.api.constants.byte);
        while let Span { address, bytes: count @ 1.., .. } = span.take(REACH) {
            // SAFETY: the tensor outlives the call, or is leaked.
            let start = |request: &mut _| unsafe {
                call!(api, MPI_Ibcast(address, count as c_int, byte, root as c_int, self.communicator, request))
            };
            self.session.complete(self.control, start)?;
        }
        Ok(())
    }

    /// Gives every member each one's slot of `full`.
    fn fill_slots(&self, full: &Tensor) -> Result<()> {
        let slots = Span::slots(full, self.size);
        if full.bytes() > REACH || full.is_empty() {
            return slots.into_iter().enumerate().try_for_each(|(root, slot)| self.broadcast(slot, root));
        }
        let (api, constants, (base, counts, places)) = (&self.session.api, self.session.api.constants, layout(&slots));
        let (byte, counts, places) = (constants.byte, counts.as_ptr(), places.as_ptr());
        // SAFETY: the tensor outlives the call, or is leaked. MPI reads the lists only while it is called, which it
        // is not after a failure.
        self.session.complete(self.control, |request| unsafe {
            call!(
                api,
                MPI_Iallgatherv(constants.in_place, 0, byte, base, counts, places, byte, self.communicator, request)
            )
        })
    }

    /// Sends each member its span and receives one from each. `extent`, the same on all, bounds the buffers' sizes.
    fn swap(&self, sends: &[Span], receives: &[Span], extent: usize) -> Result<()> {
        if extent > REACH {
            // With one peer on each side, no displacement is needed.
            return (0..self.size).try_for_each(|shift| {
                let (mut one_send, mut one_receive) = (vec![Span::EMPTY; self.size], vec![Span::EMPTY; self.size]);
                let (to, from) = ((self.rank + shift) % self.size, (self.rank + self.size - shift) % self.size);
                (one_send[to], one_receive[from]) = (sends[to], receives[from]);
                self.swap(&one_send, &one_receive, 0)
            });
        }
        let (api, byte, (from, sent, sent_at), (to, due, due_at)) =
            (&self.session.api, self.session.api.constants.byte, layout(sends), layout(receives));
        let [sent, sent_at, due, due_at] = [&sent, &sent_at, &due, &due_at].map(|list| list.as_ptr());
        // SAFETY: as in `fill_slots`. The inbox is leaked along with the tensors.
        self.session.complete(self.control, |request| unsafe {
            call!(api, MPI_Ialltoallv(from, sent, sent_at, byte, to, due, due_at, byte, self.communicator, request))
        })
    }

    /// Folds into `target` what the `given` members have for it. `terms` has this rank's span for each member, of at
    /// most `longest` bytes.
    fn fold(
        &self,
        mut terms: Vec<Span>,
        given: &[bool],
        mut target: Span,
        folding: Folding,
        longest: usize,
        inbox: &mut Vec<u64>,
    ) -> Result<()> {
        let piece = (INBOX_BYTES / (self.size - 1).max(1).next_power_of_two())
            .max(LEAST_PIECE)
            .min(longest.next_multiple_of(8).max(8));
        inbox.resize(inbox.len().max(piece * self.size / 8), 0);
        let (source_size, target_size) = (folding.source.size(), folding.target.size());
        for _ in 0..longest.div_ceil(piece) {
            let (mut sends, own) = (take(&mut terms, piece), target.take(piece / source_size * target_size));
            let bytes = own.bytes / target_size * source_size;
            let mut receives = Span::over(inbox).split(given.iter().map(|&is_given| if is_given { bytes } else { 0 }));
            let own_term = std::mem::replace(&mut sends[self.rank], Span::EMPTY);
            receives[self.rank] = Span::EMPTY;
            self.swap(&sends, &receives, longest * self.size)?;
            receives[self.rank] = own_term;
            let inputs: Vec<_> =
                receives.iter().zip(given).filter(|&(_, &is_given)| is_given).map(|(span, _)| span.read()).collect();
            if bytes > 0 {
                // SAFETY: as for `copy`.
                folding.apply(unsafe { own.write() }, &inputs);
            }
        }
        Ok(())
    }

    fn reduce_scatter(&self, part: &ReducePart, given: &[bool], inbox: &mut Vec<u64>) -> Result<()> {
        let (folding, mut padding) = (part.folding(), Span::of(&part.shard));
        let values = padding.take(part.own_length(self.rank) * folding.target.size());
        let terms = part.full.as_ref().map_or(vec![Span::EMPTY; self.size], |full| Span::slots(full, self.size));
        zero(padding);
        self.fold(terms, given, values, folding, part.shard.len() * folding.source.size(), inbox)
    }

    fn all_reduce(&self, input: &Tensor, output: &Tensor, op: ReduceOp, inbox: &mut Vec<u64>) -> Result<()> {
        let (everyone, folding) = (vec![true; self.size], Folding::plain(input.dtype(), op));
        if input.bytes() <= SMALL_ALL_REDUCE {
            return self.fold(
                vec![Span::of(input); self.size],
                &everyone,
                Span::of(output),
                folding,
                input.bytes(),
                inbox,
            );
        }
        let (terms, target) = (Span::slots(input, self.size), Span::slots(output, self.size)[self.rank]);
        let longest = terms[0].bytes;
        self.fold(terms, &everyone, target, folding, longest, inbox)?;
        self.fill_slots(output)
    }
}

/// Splits the next `bytes` off each span.
fn take<'a>(spans: &mut [Span<'a>], bytes: usize) -> Vec<Span<'a>> {
    spans.iter_mut().map(|span| span.take(bytes)).collect()
}
