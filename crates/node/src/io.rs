//! Weights files and tokenizers.
