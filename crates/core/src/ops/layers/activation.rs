//! Activations, alone or as the gate of a product.

use std::str::FromStr;

use super::{check_operand, empty_like, row_width};
use crate::{DType, Error, Result, Tensor, check, ensure, error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    Relu,
}

impl FromStr for Activation {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "silu" => Ok(Self::Silu),
            "gelu" => Ok(Self::Gelu),
            "gelu-tanh" => Ok(Self::GeluTanh),
            "relu" => Ok(Self::Relu),
            _ => Err(error!(Argument, "unknown activation {name:?}; use one of silu, gelu, gelu-tanh, relu")),
        }
    }
}

/// The operands of an activation, or their gradients.
#[derive(Clone, Debug)]
pub enum Activated {
    /// `act(x)`.
    Plain(Tensor),
    /// `act(gate) * up`.
    Gated { gate: Tensor, up: Tensor },
    /// The same, where each row holds its gate half and then its up half.
    Halves(Tensor),
}

impl Activated {
    /// Returns the op's name, the first operand and the shape of the result.
    fn check(&self) -> Result<(&'static str, &Tensor, Vec<usize>)> {
        const GATED: &str = "gatedActivation";
        match self {
            Self::Plain(x) => {
                check::dtype("activation", "x", x, &DType::COMPUTE)?;
                Ok(("activation", x, x.shape().to_vec()))
            }
            Self::Gated { gate, up } => {
                check::dtype(GATED, "gate", gate, &DType::COMPUTE)?;
                check_operand(GATED, "up", up, gate, gate.shape(), &[gate.dtype()])?;
                Ok((GATED, gate, gate.shape().to_vec()))
            }
            Self::Halves(both) => {
                let (width, shape) = (row_width(GATED, "gateUp", both)?, both.shape());
                ensure!(width % 2 == 0, Shape, "{GATED}: gateUp has shape {shape:?}, but must be [..., 2 * width]");
                Ok((GATED, both, [&shape[..shape.len() - 1], &[width / 2]].concat()))
            }
        }
    }
}

pub trait ActivationKernels {
    fn activation(&self, kind: Activation, input: &Activated, out: &Tensor) -> Result<()>;

    /// `out` has the form of `input`.
    fn activation_backward(
        &self,
        kind: Activation,
        input: &Activated,
        gradient: &Tensor,
        out: &Activated,
    ) -> Result<()>;
}

pub fn activation(kind: Activation, input: &Activated) -> Result<Tensor> {
    let (_, first, shape) = input.check()?;
    let out = Tensor::empty(first.device(), &shape, first.dtype())?;
    if !out.is_empty() {
        first.device().activation(kind, input, &out)?;
    }
    Ok(out)
}

/// Returns the gradients of the operands.
pub fn activation_backward(kind: Activation, input: &Activated, gradient: &Tensor) -> Result<Activated> {
    let (op, first, shape) = input.check()?;
    check_operand(op, "the gradient", gradient, first, &shape, &DType::COMPUTE)?;
    let out = match input {
        Activated::Plain(x) => Activated::Plain(empty_like(x)?),
        Activated::Gated { gate, up } => Activated::Gated { gate: empty_like(gate)?, up: empty_like(up)? },
        Activated::Halves(both) => Activated::Halves(empty_like(both)?),
    };
    if !gradient.is_empty() {
        first.device().activation_backward(kind, input, gradient, &out)?;
    }
    Ok(out)
}
