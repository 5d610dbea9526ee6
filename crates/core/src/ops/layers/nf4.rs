//! The 4-bit NormalFloat format of QLoRA (Dettmers et al., 2023).
//!
//! Packed values are i32 `[blocks, 9]`. A block's first 32 bytes hold 64 codes, the earlier of each pair in the high
//! half of its byte, and its last word is its f32 scale. With the scales inside, a weight is one tensor to shard.

use crate::{DType, Result, Tensor, check, element_count};

/// Values in a block.
pub const NF4_BLOCK: usize = 64;
/// Words in a packed block.
pub const NF4_WORDS: usize = 9;
/// What each code stands for, as a share of its block's scale.
pub const NF4_LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

pub trait Nf4Kernels {
    /// A block's scale is its greatest magnitude, or NaN if it holds one. A value times the reciprocal of the scale
    /// gets the nearest level's code, the lower on a tie. A short last block is filled up with zeros.
    fn nf4_quantize(&self, values: &Tensor, packed: &Tensor) -> Result<()>;

    /// Each value is its level times its scale in f32, rounded to the type of `values`.
    fn nf4_dequantize(&self, packed: &Tensor, values: &Tensor) -> Result<()>;
}

fn packed_shape(values: usize) -> [usize; 2] {
    [values.div_ceil(NF4_BLOCK), NF4_WORDS]
}

/// Packs the elements of `values` in row-major order.
pub fn nf4_quantize(values: &Tensor) -> Result<Tensor> {
    check::dtype("nf4Quantize", "values", values, &DType::COMPUTE)?;
    let packed = Tensor::empty(values.device(), &packed_shape(values.len()), DType::I32)?;
    values.device().nf4_quantize(values, &packed)?;
    Ok(packed)
}

pub fn nf4_dequantize(packed: &Tensor, shape: &[usize], dtype: DType) -> Result<Tensor> {
    const OP: &str = "nf4Dequantize";
    check::dtype(OP, "packed", packed, &[DType::I32])?;
    check::shape(OP, "packed", packed, &packed_shape(element_count(shape)?))?;
    let values = Tensor::empty(packed.device(), shape, dtype)?;
    check::dtype(OP, "the result", &values, &DType::COMPUTE)?;
    packed.device().nf4_dequantize(packed, &values)?;
    Ok(values)
}
