use napi_derive::napi;
use shardline_core::ops::products::{self as ops, Destination, Factor, Groups};
use shardline_core::{self as core, Tensor};

use crate::boundary::{DTypeName, Handle, Result, guard, optional_tensor, register, sizes, tensor};

/// A product is added to `addTo` if that is given, and is otherwise a new tensor of `dtype`.
#[napi(object)]
pub struct ProductDestination {
    pub dtype: DTypeName,
    pub add_to: Option<Handle>,
}

impl ProductDestination {
    /// Returns a handle only for a new tensor.
    fn receive(self, compute: impl FnOnce(Destination) -> core::Result<Tensor>) -> Result<Option<Handle>> {
        guard(|| match optional_tensor(self.add_to)? {
            Some(sum) => compute(Destination::AddTo(&sum)).map(|_| None),
            None => compute(Destination::New(self.dtype.parse()?)).map(register).map(Some),
        })
    }
}

#[napi]
pub fn matmul(
    a: Handle,
    transpose_a: bool,
    b: Handle,
    transpose_b: bool,
    destination: ProductDestination,
) -> Result<Option<Handle>> {
    destination.receive(|destination| {
        let a = Factor { tensor: &tensor(a)?, transposed: transpose_a };
        ops::matmul(a, Factor { tensor: &tensor(b)?, transposed: transpose_b }, destination)
    })
}

/// `transposed` is for a weight of shape `[out, in]`.
#[napi]
pub fn linear(x: Handle, weight: Handle, transposed: bool, bias: Option<Handle>) -> Result<Handle> {
    guard(|| {
        let weight = Factor { tensor: &tensor(weight)?, transposed };
        ops::linear(&tensor(x)?, weight, optional_tensor(bias)?.as_ref()).map(register)
    })
}

/// `transposed` is for a weight of shape `[groups, out, in]`.
#[napi]
pub fn grouped_linear(
    x: Handle,
    weight: Handle,
    transposed: bool,
    counts: &[f64],
    independent: bool,
    destination: ProductDestination,
) -> Result<Option<Handle>> {
    destination.receive(|destination| {
        let weight = Factor { tensor: &tensor(weight)?, transposed };
        let counts = &sizes("groupedLinear: a count", counts)?;
        ops::grouped_linear(&tensor(x)?, weight, Groups { counts, independent }, destination)
    })
}

#[napi]
pub fn grouped_weight_gradient(
    x: Handle,
    dy: Handle,
    counts: &[f64],
    independent: bool,
    destination: ProductDestination,
) -> Result<Option<Handle>> {
    destination.receive(|destination| {
        let counts = &sizes("groupedLinear: a count", counts)?;
        ops::grouped_weight_gradient(&tensor(x)?, &tensor(dy)?, Groups { counts, independent }, destination)
    })
}
