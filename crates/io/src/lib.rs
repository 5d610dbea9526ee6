//! Reads and writes ranges of safetensors files, and runs tokenizers.
