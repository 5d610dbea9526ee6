use napi_derive::napi;
use shardline_core::ops::layers;

use crate::boundary::{DTypeName, Handle, Result, guard, register, sizes, tensor};

#[napi(js_name = "nf4Quantize")]
pub fn nf4_quantize(values: Handle) -> Result<Handle> {
    guard(|| layers::nf4_quantize(&tensor(values)?).map(register))
}

#[napi(js_name = "nf4Dequantize")]
pub fn nf4_dequantize(packed: Handle, shape: Vec<f64>, dtype: DTypeName) -> Result<Handle> {
    guard(|| layers::nf4_dequantize(&tensor(packed)?, &sizes("a dimension", &shape)?, dtype.parse()?).map(register))
}
