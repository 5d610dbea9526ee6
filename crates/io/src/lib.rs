//! Reads and writes safetensors files and their checksums, and runs tokenizers.

mod checksums;
mod ranges;
mod shard_writer;
mod system;
mod tokenizer;

pub use checksums::{BLOCK_BYTES, CheckedData, checksum_of, join_checksums};
pub use ranges::FileRange;
pub use shard_writer::ShardWriter;
pub use system::{Lock, try_lock};
pub use tokenizer::{Encoded, Tokenizer};
