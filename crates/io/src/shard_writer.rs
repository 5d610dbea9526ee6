//! Writes one rank's file of a record on a thread of its own.
//!
//! # Note: a snapshot without a copy
//! Weights and optimizer state stay as they are until the next optimizer step, so the thread reads the live tensors.
//! Before that step writes, [`ShardWriter::detach`] copies what is still left, which is usually nothing.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use memmap2::MmapMut;
use shardline_core::{Error, Result, Tensor, ensure, error};

use crate::checksums::{BLOCK_BYTES, CHUNK_BYTES};

/// Data that are still to be written. A tensor's elements are all in one run or another.
enum Run {
    Live(Tensor),
    Copied { bytes: MmapMut, taken: usize },
}

#[derive(Default)]
struct State {
    runs: VecDeque<Run>,
    is_cancelled: bool,
    outcome: Option<Result<u32>>,
}

impl State {
    /// Moves the next bytes into `chunk`, and returns their number. Only the last chunk is short.
    fn take(&mut self, chunk: &mut [u8]) -> Result<usize> {
        ensure!(!self.is_cancelled, Io, "the save was cancelled");
        let mut filled = 0;
        while filled < chunk.len() {
            let room = &mut chunk[filled..];
            let Some(run) = self.runs.front_mut() else { break };
            let (moved, left) = match run {
                Run::Live(tensor) => {
                    let count = tensor.len().min(room.len() / tensor.dtype().size());
                    let head = tensor.view(0, &[count])?;
                    head.device().download_snapshot(&head, &mut room[..head.bytes()])?;
                    *tensor = tensor.view(count, &[tensor.len() - count])?;
                    (head.bytes(), tensor.len())
                }
                Run::Copied { bytes, taken } => {
                    let count = room.len().min(bytes.len() - *taken);
                    room[..count].copy_from_slice(&bytes[*taken..][..count]);
                    *taken += count;
                    (count, bytes.len() - *taken)
                }
            };
            filled += moved;
            if left == 0 {
                self.runs.pop_front();
            }
        }
        Ok(filled)
    }

    fn copy_live_runs(&mut self) -> Result<()> {
        for run in &mut self.runs {
            let Run::Live(tensor) = run else { continue };
            let mut bytes = crate::system::fresh_memory(tensor.bytes())?;
            tensor.device().download_snapshot(tensor, &mut bytes)?;
            *run = Run::Copied { bytes, taken: 0 };
        }
        Ok(())
    }
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    ended: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_for_end(&self) {
        drop(self.ended.wait_while(self.lock(), |state| state.outcome.is_none()));
    }
}

/// Writes a header, the tensors' bytes and a checksum for each block of those, and then syncs the file.
pub struct ShardWriter(Arc<Shared>);

impl ShardWriter {
    /// Wider types come first in `tensors`, so that no element straddles two blocks.
    pub fn start(path: PathBuf, header: Vec<u8>, tensors: Vec<Tensor>) -> Result<Self> {
        let widest_first = tensors.is_sorted_by(|a, b| a.dtype().size() >= b.dtype().size());
        ensure!(widest_first, Argument, "a shard's tensors must be ordered by the width of their types");
        let mut devices: Vec<_> = tensors.iter().map(Tensor::device).collect();
        devices.dedup_by_key(|device| device.name());
        devices.iter().try_for_each(|device| device.begin_snapshot())?;
        let runs = tensors.into_iter().map(Run::Live).collect();
        let shared = Arc::new(Shared { state: Mutex::new(State { runs, ..State::default() }), ..Shared::default() });
        let writer = Self(shared.clone());
        let work = move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| write_file(&path, &header, &shared)));
            let mut state = shared.lock();
            state.runs.clear();
            state.outcome = Some(outcome.unwrap_or_else(|payload| Err(Error::from_panic(payload.as_ref()))));
            shared.ended.notify_all();
        };
        let spawned = std::thread::Builder::new().name("shardline-save".into()).spawn(work);
        spawned.map_err(|cause| error!(Io, "cannot start a thread for a save: {cause}"))?;
        Ok(writer)
    }

    /// Waits for up to `patience`. Once the file is on disk, returns the checksum of its header and table.
    pub fn outcome(&self, patience: Duration) -> Option<Result<u32>> {
        let waited = self.0.ended.wait_timeout_while(self.0.lock(), patience, |state| state.outcome.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.outcome.clone()
    }

    /// After this, the tensors may change. Without memory for a copy of what is left, it waits for the writing.
    pub fn detach(&self) {
        let copied = self.0.lock().copy_live_runs();
        if copied.is_err() {
            self.0.wait_for_end();
        }
    }

    /// Stops writing, and waits until the thread has let go of the file and the tensors.
    pub fn cancel(&self) {
        self.0.lock().is_cancelled = true;
        self.0.wait_for_end();
    }
}

fn write_file(path: &std::path::Path, header: &[u8], shared: &Shared) -> Result<u32> {
    let failure = |cause: io::Error| {
        let fix = match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "; free some space, or save to another disk",
            io::ErrorKind::NotFound => "; all ranks must see the same folder",
            _ => "",
        };
        error!(Io, "cannot write {}: {cause}{fix}", path.display())
    };
    let mut file = File::create_new(path).map_err(failure)?;
    file.write_all(header).map_err(failure)?;
    let (mut chunk, mut table) = (vec![0; CHUNK_BYTES], Vec::new());
    for chunks in 1usize.. {
        let filled = shared.lock().take(&mut chunk)?;
        table.extend(chunk[..filled].chunks(BLOCK_BYTES).flat_map(|block| crc32fast::hash(block).to_le_bytes()));
        file.write_all(&chunk[..filled]).map_err(failure)?;
        if filled < CHUNK_BYTES {
            break;
        }
        if chunks.is_multiple_of(32) {
            shardline_system::start_flushing(&file);
        }
    }
    file.write_all(&table).and_then(|()| file.sync_all()).map_err(failure)?;
    Ok(crc32fast::hash(&[header, &table].concat()))
}
