//! Turns every wait that cannot end into a failure of the job.
//!
//! # Note: cycles of waits
//! Three ranks can agree pair by pair and still wait in a circle, each in a different group. So each rank posts its
//! oldest unfinished collective, with the number of collectives that it shares with each peer up to that one. If A's
//! collective X includes B, and A counts more shared collectives than B does, then B's collective comes before X in
//! B's program. A cycle of such steps proves that no one order of collectives suits all ranks. That is a fact about
//! the programs, not about timing, so old notices never raise a false alarm.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::Control;
use crate::control::lock;
use crate::order::{Announced, Order, brief};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const INTERVAL: Duration = Duration::from_millis(100);
/// Time counts in ticks of at most this, so that a job that was suspended as a whole does not time out on waking.
const LONGEST_TICK: Duration = Duration::from_secs(2);

/// Watches the job until it fails or the sender of `stop` is dropped.
pub fn watch(order: &Order, timeout: &Arc<Mutex<Duration>>, stop: &Receiver<()>) {
    let control = &*order.control;
    let (mut watched, mut waited, mut last_tick) = (None, Duration::ZERO, Instant::now());
    while stop.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) && control.failure().is_none() {
        let tick = std::mem::replace(&mut last_tick, Instant::now()).elapsed().min(LONGEST_TICK);
        control.check_peers();
        let Some((oldest, silent)) = order.oldest() else { continue };
        if watched.replace(oldest.id) != Some(oldest.id) {
            control.post(&Notice::encode(&oldest));
            waited = Duration::ZERO;
            continue;
        }
        waited += tick;
        let (waits, timeout) = (Waits::read(control), *lock(timeout));
        if let Some(cycle) = waits.cycle_from(control.rank()) {
            control.disagree(waits.describe_cycle(&cycle));
        } else if waited >= timeout {
            waits.time_out(control, &oldest, &silent, timeout);
        }
    }
}

struct Notice {
    /// For each world rank: the number of shared collectives, and whether it is a member of this one.
    peers: Vec<(u64, bool)>,
    description: String,
}

impl Notice {
    fn encode(announced: &Announced) -> Vec<u8> {
        let word = |(peer, count): (usize, &u64)| count << 1 | u64::from(announced.members.contains(&peer));
        let words = announced.shared.iter().enumerate().flat_map(|entry| word(entry).to_le_bytes());
        words.chain(brief(&announced.description).into_bytes()).collect()
    }

    fn decode(bytes: &[u8], ranks: usize) -> Option<Self> {
        let (words, description) = bytes.split_at_checked(ranks * 8)?;
        let words = words.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        let peers = words.map(|word| (word >> 1, word & 1 == 1)).collect();
        Some(Self { peers, description: String::from_utf8_lossy(description).into() })
    }
}

/// Each rank's notice, if it has one.
struct Waits(Vec<Option<Notice>>);

impl Waits {
    fn read(control: &dyn Control) -> Self {
        Self((0..control.size()).map(|rank| Notice::decode(&control.notice(rank)?, control.size())).collect())
    }

    /// The members of `rank`'s collective whose notices are of an earlier one.
    fn behind(&self, rank: usize) -> impl Iterator<Item = usize> {
        let peers = self.0[rank].iter().flat_map(|notice| notice.peers.iter().enumerate());
        peers.filter_map(move |(peer, &(count, is_member))| {
            (is_member && self.0[peer].as_ref()?.peers[rank].0 < count).then_some(peer)
        })
    }

    /// Ranks of which each waits for the next, and the last for the first.
    fn cycle_from(&self, start: usize) -> Option<Vec<usize>> {
        let mut seen = vec![false; self.0.len()];
        let mut paths = vec![vec![start]];
        while let Some(path) = paths.pop() {
            for peer in self.behind(*path.last()?) {
                if peer == start {
                    return Some(path);
                }
                if !std::mem::replace(&mut seen[peer], true) {
                    paths.push([&path[..], &[peer]].concat());
                }
            }
        }
        None
    }

    fn describe_cycle(&self, cycle: &[usize]) -> String {
        let steps = cycle.iter().zip(cycle.iter().cycle().skip(1)).filter_map(|(&rank, next)| {
            Some(format!("rank {rank} waits for rank {next} in {}", self.0[rank].as_ref()?.description))
        });
        let steps = steps.collect::<Vec<_>>().join("; ");
        format!("ranks wait in a circle, so their groups' collectives must be put in one order: {steps}")
    }

    fn time_out(&self, control: &dyn Control, oldest: &Announced, silent: &[usize], timeout: Duration) {
        let rank = control.rank();
        let others = oldest.members.iter().copied().filter(|&peer| peer != rank);
        // A rank that waits in this collective too has posted it by now; one that has stopped has not.
        let has_arrived = |peer: usize| self.0[peer].as_ref().is_some_and(|n| n.peers[rank].0 >= oldest.shared[peer]);
        let suspects = silent.iter().copied().chain(others.clone().filter(|&peer| !has_arrived(peer)));
        let Some(late) = suspects.chain(others).next() else { return };
        let (seconds, operation) = (timeout.as_secs_f64(), brief(&oldest.description));
        let message = format!("rank {rank} waited {seconds} seconds for rank {late} in {operation}");
        control.blame(late, format!("{message}; raise the timeout if it is only slow"));
    }
}
