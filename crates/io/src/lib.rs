//! Reads and writes ranges of safetensors files, and runs tokenizers.

mod ranges;
mod tokenizer;

pub use ranges::FileRange;
pub use tokenizer::{Encoded, Tokenizer};
