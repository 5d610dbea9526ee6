use napi_derive::napi;
use shardline_core as core;
use shardline_core::ops::layers::{self, Activated};

use crate::boundary::{Handle, Result, guard, optional_tensor, register, tensor};

/// Without `up`, `halves` tells whether each row of `x` holds a gate half and an up half.
fn operands(x: Handle, up: Option<Handle>, halves: bool) -> core::Result<Activated> {
    let x = tensor(x)?;
    Ok(match optional_tensor(up)? {
        Some(up) => Activated::Gated { gate: x, up },
        None if halves => Activated::Halves(x),
        None => Activated::Plain(x),
    })
}

#[napi]
pub fn activation(kind: String, x: Handle, up: Option<Handle>, halves: bool) -> Result<Handle> {
    guard(|| layers::activation(kind.parse()?, &operands(x, up, halves)?).map(register))
}

/// Returns one gradient for each tensor operand.
#[napi]
pub fn activation_backward(
    kind: String,
    x: Handle,
    up: Option<Handle>,
    halves: bool,
    gradient: Handle,
) -> Result<Vec<Handle>> {
    guard(|| {
        Ok(match layers::activation_backward(kind.parse()?, &operands(x, up, halves)?, &tensor(gradient)?)? {
            Activated::Plain(only) | Activated::Halves(only) => vec![register(only)],
            Activated::Gated { gate, up } => vec![register(gate), register(up)],
        })
    })
}
