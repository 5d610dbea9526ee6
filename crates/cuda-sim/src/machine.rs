//! The simulated GPU of this process: its streams, and the order in which their work runs.

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::ops::{Deref, DerefMut, Range};
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use shardline_cuda::api::driver::sys::CUresult::*;

use crate::memory::Memory;
use crate::settings::SETTINGS;
use crate::{Failure, Outcome, refuse, require};

/// Returns false while it is blocked, and is then called again.
pub type Work = Box<dyn FnMut(&Memory, u64) -> Outcome<bool> + Send>;

/// A stream, and how many of its items must have run.
pub type Position = (usize, u64);

pub enum Item {
    Work(Work),
    Wait(Position),
}

#[derive(Default)]
struct Stream {
    items: VecDeque<Item>,
    finished: u64,
}

pub struct Machine {
    pub ordinal: Option<i32>,
    pub memory: Memory,
    pub pinned: Vec<Range<usize>>,
    /// An event that was never recorded has no position.
    pub events: HashMap<usize, Option<Position>>,
    pub events_made: usize,
    streams: Vec<Stream>,
    random: u64,
    /// As on hardware, a fault in device work fails every later call.
    fault: Option<Failure>,
}

static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(|| {
    let (pinned, events, streams) = Default::default();
    let (memory, random) = (Memory::new(), SETTINGS.seed);
    Mutex::new(Machine { ordinal: None, memory, pinned, events, events_made: 0, streams, random, fault: None })
});

thread_local! {
    pub static HAS_CONTEXT: Cell<bool> = const { Cell::new(false) };
}

/// Closes device memory to the host when it is dropped.
pub struct Locked(MutexGuard<'static, Machine>);

impl Deref for Locked {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.0
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut Machine {
        &mut self.0
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        self.0.memory.set_open(false);
    }
}

pub fn lock_without_context() -> Locked {
    Locked(MACHINE.lock().expect("no panic"))
}

pub fn machine() -> Outcome<Locked> {
    require!(HAS_CONTEXT.get(), CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
    let machine = lock_without_context();
    machine.fault.map_or(Ok(machine), Err)
}

/// Blocks until all of `positions` are reached.
pub fn wait_for(positions: &[Position]) -> Outcome {
    let began = Instant::now();
    while !machine()?.advance(positions)? {
        if began.elapsed() > Duration::from_secs(SETTINGS.patience) {
            let why = "a deadlock: streams wait for NCCL calls that no peer matches";
            return Err(*machine()?.fault.insert(refuse(CUDA_ERROR_LAUNCH_TIMEOUT as u32, why)));
        }
        std::thread::sleep(Duration::from_micros(300));
    }
    Ok(())
}

impl Machine {
    /// Handles count from 1, as null is the default stream, which would order all the others.
    pub fn new_stream(&mut self) -> usize {
        self.streams.push(Stream::default());
        self.streams.len()
    }

    pub fn end_of(&self, stream: usize) -> Outcome<Position> {
        require!((1..=self.streams.len()).contains(&stream), CUDA_ERROR_INVALID_HANDLE, "{stream:#x} is not a stream");
        Ok((stream, self.streams[stream - 1].finished + self.streams[stream - 1].items.len() as u64))
    }

    pub fn all_ends(&self) -> Outcome<Vec<Position>> {
        (1..=self.streams.len()).map(|stream| self.end_of(stream)).collect()
    }

    pub fn push(&mut self, stream: usize, item: Item) -> Outcome {
        self.end_of(stream)?;
        if !SETTINGS.dry {
            self.streams[stream - 1].items.push_back(item);
        }
        Ok(())
    }

    /// Queues work that never blocks. It gets a seed.
    pub fn queue(&mut self, stream: usize, mut work: impl FnMut(&Memory, u64) -> Outcome + Send + 'static) -> Outcome {
        self.push(stream, Item::Work(Box::new(move |memory, seed| work(memory, seed).map(|()| true))))
    }

    fn draw(&mut self) -> u64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        (self.random ^ self.random >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 24
    }

    fn has_reached(&self, (stream, count): Position) -> bool {
        self.streams[stream - 1].finished >= count
    }

    /// Runs the first item of a stream, if it can.
    fn step(&mut self, index: usize) -> Outcome<bool> {
        let seed = self.draw();
        let is_done = match self.streams[index].items.front_mut() {
            None => false,
            Some(&mut Item::Wait(position)) => self.has_reached(position),
            Some(Item::Work(work)) => {
                self.memory.set_open(true);
                work(&self.memory, seed).inspect_err(|&fault| self.fault = Some(fault))?
            }
        };
        if is_done {
            self.streams[index].items.pop_front();
            self.streams[index].finished += 1;
        }
        Ok(is_done)
    }

    /// Runs work until `positions` are reached, or all streams are blocked. Streams have a random order of priority, so
    /// that one runs as far ahead of the others as its waits allow.
    pub fn advance(&mut self, positions: &[Position]) -> Outcome<bool> {
        let mut order: Vec<_> = (0..self.streams.len()).collect();
        order.sort_by_cached_key(|_| self.draw());
        'items: while !positions.iter().all(|&position| self.has_reached(position)) {
            for &index in &order {
                if self.step(index)? {
                    continue 'items;
                }
            }
            return Ok(false);
        }
        Ok(true)
    }
}
