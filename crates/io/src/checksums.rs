//! CRC-32 checksums, as in zlib, over the blocks of a record's shard file.

use std::{fs::File, os::unix::fs::FileExt};

use shardline_core::{Result, Tensor, ensure, error};

/// Small enough that a reader of one range checks few bytes besides its own.
pub const BLOCK_BYTES: usize = 64 << 10;
/// Whole blocks that stay in the cache between a copy, a checksum and a system call.
pub(crate) const CHUNK_BYTES: usize = 8 * BLOCK_BYTES;

/// The checksum of a tensor's raw elements.
pub fn checksum_of(tensor: &Tensor) -> Result<u32> {
    let (mut hasher, mut buffer) = (crc32fast::Hasher::new(), vec![0; CHUNK_BYTES.min(tensor.bytes())]);
    let at_once = CHUNK_BYTES / tensor.dtype().size();
    for start in (0..tensor.len()).step_by(at_once) {
        let piece = tensor.view(start, &[at_once.min(tensor.len() - start)])?;
        piece.read_bytes(&mut buffer[..piece.bytes()])?;
        hasher.update(&buffer[..piece.bytes()]);
    }
    Ok(hasher.finalize())
}

/// The checksum of runs of bytes laid end to end, from each run's checksum and length.
pub fn join_checksums(runs: impl IntoIterator<Item = (u32, u64)>) -> u32 {
    let mut whole = crc32fast::Hasher::new();
    for (checksum, bytes) in runs {
        whole.combine(&crc32fast::Hasher::new_with_initial_len(checksum, bytes));
    }
    whole.finalize()
}

/// The data of a shard file. No byte is handed on before its block has passed its checksum.
pub struct CheckedData<'a> {
    pub file: &'a File,
    /// Names the file in errors.
    pub label: &'a str,
    /// Where in the file the data begin.
    pub begin: u64,
    pub bytes: usize,
    /// A little-endian checksum for each block.
    pub table: &'a [u8],
}

impl CheckedData<'_> {
    /// Fills `target` with the bytes from `offset` on.
    pub fn read_into(&self, offset: usize, target: &Tensor) -> Result<()> {
        let element = target.dtype().size();
        ensure!(offset.is_multiple_of(element), Format, "{} holds a tensor that is not aligned", self.label);
        self.for_range(offset, target.bytes(), |done, bytes| {
            target.view(done / element, &[bytes.len() / element])?.write_bytes(bytes)
        })
    }

    pub fn verify(&self) -> Result<()> {
        self.for_range(0, self.bytes, |_, _| Ok(()))
    }

    /// Calls `take` with successive parts of a range, and the number of bytes before each.
    fn for_range(&self, offset: usize, length: usize, take: impl Fn(usize, &[u8]) -> Result<()>) -> Result<()> {
        let Self { file, label, begin, bytes, table } = *self;
        let (checksums, end) = (table.as_chunks::<4>().0, offset.saturating_add(length));
        let fits = end <= bytes && checksums.len() == bytes.div_ceil(BLOCK_BYTES);
        ensure!(fits, Format, "{label} has no checksums for the bytes {offset} to {end} of its data");
        if length == 0 {
            return Ok(());
        }
        let (first, last) = (offset - offset % BLOCK_BYTES, end.next_multiple_of(BLOCK_BYTES).min(bytes));
        let mut buffer = vec![0; CHUNK_BYTES.min(last - first)];
        for start in (first..last).step_by(CHUNK_BYTES) {
            let chunk = &mut buffer[..CHUNK_BYTES.min(last - start)];
            file.read_exact_at(chunk, begin + start as u64)
                .map_err(|cause| error!(Io, "cannot read {label}: {cause}"))?;
            for (index, block) in (start / BLOCK_BYTES..).zip(chunk.chunks(BLOCK_BYTES)) {
                let position = begin + (index * BLOCK_BYTES) as u64;
                let is_sound = crc32fast::hash(block).to_le_bytes() == checksums[index];
                ensure!(is_sound, Format, "{label} is damaged: the block at byte {position} fails its checksum");
            }
            let (from, to) = (offset.max(start), end.min(start + chunk.len()));
            take(from - offset, &chunk[from - start..to - start])?;
        }
        Ok(())
    }
}
