//! One rank's end of a segment, and the control channel over it.

use std::sync::Arc;
use std::time::Duration;

use shardline_core::{Result, error};

use super::segment::{Lane, Segment};
use crate::{Control, Failure};

/// About what it costs to sleep and be woken.
const SPIN: Duration = Duration::from_micros(20);

pub struct Endpoint {
    pub segment: Arc<Segment>,
    pub rank: usize,
    pub spin: Duration,
}

impl Endpoint {
    pub fn join(segment: Arc<Segment>, rank: usize) -> Result<Self> {
        segment.join(rank)?;
        // With more ranks than cores, spinning only keeps the awaited rank from running.
        let has_own_core = std::thread::available_parallelism().is_ok_and(|cores| segment.ranks() <= cores.get());
        Ok(Self { segment, rank, spin: if has_own_core { SPIN } else { Duration::ZERO } })
    }
}

impl Control for Endpoint {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.segment.ranks()
    }

    fn send(&self, peer: usize, bytes: &[u8]) -> usize {
        let ring = self.segment.ring(Lane::Control, self.rank, peer);
        let mut sent = 0;
        while let count @ 1.. = ring.write(&bytes[sent..], 1) {
            sent += count;
        }
        sent
    }

    fn receive(&self, peer: usize, into: &mut Vec<u8>) -> Result<()> {
        let ring = self.segment.ring(Lane::Control, peer, self.rank);
        while let bytes @ [_, ..] = ring.peek() {
            into.try_reserve(bytes.len()).map_err(|_| error!(OutOfMemory, "no memory for rank {peer}'s message"))?;
            into.extend_from_slice(bytes);
            ring.release(bytes.len());
        }
        Ok(())
    }

    fn ticket(&self) -> u32 {
        self.segment.bell(Lane::Control, self.rank).ticket()
    }

    fn wait(&self, ticket: u32) {
        self.segment.bell(Lane::Control, self.rank).wait(ticket, self.spin);
    }

    fn fail(&self, failure: Failure) -> Failure {
        self.segment.fail(self.rank, failure)
    }

    fn failure(&self) -> Option<Failure> {
        self.segment.failure()
    }

    fn leave(&self) {
        self.segment.leave(self.rank);
    }

    fn has_left(&self, peer: usize) -> bool {
        self.segment.has_left(peer)
    }

    fn loss_of(&self, peer: usize) -> Option<&'static str> {
        self.segment.has_died(peer).then_some(crate::tcp::DIED)
    }

    fn post(&self, notice: &[u8]) {
        self.segment.seat(self.rank).notice.write(notice);
    }

    fn notice(&self, peer: usize) -> Option<Vec<u8>> {
        self.segment.seat(peer).notice.read()
    }
}
