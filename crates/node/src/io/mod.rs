//! Weights files and tokenizers.

pub mod ranges;
pub mod tokenizer;
