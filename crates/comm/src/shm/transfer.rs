//! The transport: streams a collective's rounds through the rings, a piece at a time.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use shardline_core::Result;

use super::endpoint::Endpoint;
use super::plan::{Fold, Round, plan};
use super::primitives::Ring;
use super::segment::Lane;
use crate::control::Patience;
use crate::span::Span;
use crate::{Collective, Control, Transport};

/// Spans are padded to this in a ring, so that elements are aligned there and never straddle its end.
const UNIT: usize = 64;
/// The most bytes moved in one go: both ends of a ring work at once, and a piece sent to many peers stays in cache.
const PIECE: usize = 128 << 10;

static BYTES_SENT: AtomicUsize = AtomicUsize::new(0);

/// The bytes of tensors that this process has written for its peers.
pub fn bytes_sent() -> usize {
    BYTES_SENT.load(Relaxed)
}

impl Transport for Endpoint {
    fn name(&self) -> &'static str {
        "shm"
    }

    fn run(&self, members: &[usize], collective: &Collective, operation: &str) -> Result<()> {
        let rank = <dyn Control>::index_in(self, members);
        for round in plan(collective, rank, members.len()) {
            Transfer { endpoint: self, members, rank, round }.finish(operation)?;
        }
        Ok(())
    }
}

struct Transfer<'a> {
    endpoint: &'a Endpoint,
    members: &'a [usize],
    /// This rank's index in `members`.
    rank: usize,
    round: Round<'a>,
}

impl<'a> Transfer<'a> {
    fn finish(mut self, operation: &str) -> Result<()> {
        let control: &dyn Control = self.endpoint;
        let bell = self.endpoint.segment.bell(Lane::Tensors, self.endpoint.rank);
        let mut patience = Patience::default();
        while !self.is_done() {
            if self.advance() {
                continue;
            }
            // Read before one more try, so that what a peer sent before it left or failed still counts.
            let (ticket, failure) = (bell.ticket(), control.failure());
            let leaver =
                (0..self.members.len()).find(|&index| control.has_left(self.members[index]) && self.awaits(index));
            if self.advance() {
                continue;
            }
            let index_of = |rank: usize| self.members.iter().position(|&member| member == rank);
            patience
                .check(failure, |rank| index_of(rank).is_some_and(|index| index == self.rank || self.awaits(index)))?;
            if let Some(index) = leaver {
                return Err(control.blame_leaver(self.members[index], operation));
            }
            bell.wait(ticket, self.endpoint.spin);
        }
        Ok(())
    }

    fn is_done(&self) -> bool {
        let Round { sends, receives, folds, .. } = &self.round;
        folds.is_empty() && sends.iter().chain(receives).all(VecDeque::is_empty)
    }

    fn awaits(&self, member: usize) -> bool {
        let Round { sends, receives, folds, .. } = &self.round;
        let starves = |fold: &Fold| fold.sources.contains(&member) && self.ring_from(member).peek().is_empty();
        let has_spans = !(sends[member].is_empty() && receives[member].is_empty());
        member != self.rank && (has_spans || folds.front().is_some_and(starves))
    }

    /// Moves one piece of each queue that can move, and says whether any did.
    fn advance(&mut self) -> bool {
        let (rank, size) = (self.rank, self.members.len());
        let others = (1..size).map(|step| (rank + step) % size);
        let sent: usize = others.clone().map(|member| self.send(member)).sum();
        BYTES_SENT.fetch_add(sent, Relaxed);
        let copied = self.copy_own();
        let received: usize = others.map(|member| self.receive(member)).sum();
        sent + copied + received + self.fold() > 0
    }

    fn ring_from(&self, member: usize) -> Ring<'a> {
        self.endpoint.segment.ring(Lane::Tensors, self.members[member], self.endpoint.rank)
    }

    fn send(&mut self, member: usize) -> usize {
        let ring = self.endpoint.segment.ring(Lane::Tensors, self.endpoint.rank, self.members[member]);
        consume(&mut self.round.sends[member], |piece| ring.write(piece.read(), UNIT))
    }

    fn receive(&mut self, member: usize) -> usize {
        let ring = self.ring_from(member);
        consume(&mut self.round.receives[member], |piece| {
            let count = fill(piece, ring.peek());
            if count > 0 {
                ring.release(count.next_multiple_of(UNIT));
            }
            count
        })
    }

    fn copy_own(&mut self) -> usize {
        let Round { sends, receives, .. } = &mut self.round;
        consume(&mut sends[self.rank], |source| consume(&mut receives[self.rank], |target| fill(target, source.read())))
    }

    fn fold(&mut self) -> usize {
        let Some(Fold { target, sources, own, folding }) = self.round.folds.front() else { return 0 };
        let (source_size, target_size) = (folding.source.size(), folding.target.size());
        let rings: Vec<_> =
            sources.iter().map(|&member| (member != self.rank).then(|| self.ring_from(member))).collect();
        let own = own.map_or(&[][..], Span::read);
        let mut inputs: Vec<_> = rings.iter().map(|ring| ring.as_ref().map_or(own, Ring::peek)).collect();
        let wanted = (target.bytes / target_size * source_size).min(PIECE);
        let bytes = inputs.iter().map(|input| input.len()).fold(wanted, usize::min);
        if bytes == 0 {
            return 0;
        }
        inputs.iter_mut().for_each(|input| *input = &input[..bytes]);
        let fold = &mut self.round.folds[0];
        // SAFETY: what a round writes overlaps nothing else in it, and the caller leaves it alone until the end.
        fold.folding.apply(unsafe { fold.target.take(bytes / source_size * target_size).write() }, &inputs);
        rings.iter().flatten().for_each(|ring| ring.release(bytes.next_multiple_of(UNIT)));
        if let Some(own) = &mut fold.own {
            own.take(bytes);
        }
        if fold.target.bytes == 0 {
            self.round.folds.pop_front();
        }
        bytes
    }
}

/// Offers the next piece of a queue to `step`, which returns how many of its bytes it has dealt with.
fn consume<'a>(queue: &mut VecDeque<Span<'a>>, step: impl FnOnce(Span<'a>) -> usize) -> usize {
    let Some(span) = queue.front_mut() else { return 0 };
    let count = step({ *span }.take(PIECE));
    span.take(count);
    if span.bytes == 0 {
        queue.pop_front();
    }
    count
}

/// Copies as much of `source` as fits, and returns the number of bytes.
fn fill(mut target: Span, source: &[u8]) -> usize {
    // SAFETY: as for a fold's target.
    let target = unsafe { target.take(source.len()).write() };
    target.copy_from_slice(&source[..target.len()]);
    target.len()
}
