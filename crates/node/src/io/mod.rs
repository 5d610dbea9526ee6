//! Weights files, records and tokenizers.

pub mod ranges;
pub mod records;
pub mod tokenizer;
