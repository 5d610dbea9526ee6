//! The layers one after another, each with an output of its own. This suits any layers, on any device.

use shardline_core::{DType, Result, Tensor};

use super::{Found, InputGradient, LinearAdapter, LinearLayer, LinearResults, LinearsBackward, Wanted};
use super::{as_matrix, given, product, sum_rows};
use crate::general::elementwise::Operand;
use crate::general::storage::{add_into, cast, scale_into};
use crate::layers::random::dropout;
use crate::matmul::dense::{check_linear, linear};
use crate::matmul::gemm::MatmulOut;

fn in_type(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.dtype() == dtype { Ok(tensor.clone()) } else { cast(tensor, dtype) }
}

impl LinearAdapter {
    /// `values` after the dropout, as a matrix. Their first dimension is the tokens.
    fn dropped(&self, values: &Tensor) -> Result<Tensor> {
        let Some(mask) = &self.dropout else { return as_matrix(values) };
        as_matrix(&dropout(values, mask.probability, mask.key, &mask.row_keys)?)
    }

    /// `scale × rows · factor`, which has the adapter's rank as its width.
    fn narrowed(&self, rows: &Tensor, (factor, transposed): (&Tensor, bool)) -> Result<Tensor> {
        let dtype = rows.dtype();
        let narrow = product((rows, false), (&in_type(factor, dtype)?, transposed), MatmulOut::new(dtype))?;
        scale_into(&narrow, &Operand::Number(self.scale))?;
        Ok(narrow)
    }

    /// Adds the adapter's term to the gradient of an input of this shape.
    fn widen_into(&self, dx: &mut InputGradient, dnarrow: &Tensor, shape: &[usize]) -> Result<()> {
        let a = in_type(&self.a, dnarrow.dtype())?;
        if self.dropout.is_none() {
            return dx.add_product(dnarrow, (&a, false));
        }
        let spread = product((dnarrow, false), (&a, false), MatmulOut::new(dnarrow.dtype()))?;
        let term = self.dropped(&spread.view(0, shape)?)?;
        match &dx.sum {
            Some(sum) => add_into(sum, &term, &Operand::Number(1.0))?,
            None => dx.sum = Some(in_type(&term, dx.wanted.dtype)?),
        }
        Ok(())
    }
}

pub(super) fn forward(x: &Tensor, layers: &[LinearLayer]) -> Result<LinearResults> {
    let rows = as_matrix(x)?;
    let (inputs, dtype) = (rows.shape()[1], x.dtype());
    let (mut outputs, mut narrow) = (Vec::new(), Vec::new());
    for layer in layers {
        let (weight, bias) = (layer.matrix(inputs, dtype)?, layer.bias.as_ref());
        let Some(adapter) = &layer.adapter else {
            outputs.push(linear(x, &weight, layer.transposed, bias)?);
            continue;
        };
        let shape = check_linear(x, &weight, layer.transposed, bias)?;
        layer.check_adapter(x, inputs)?;
        let own = adapter.narrowed(&adapter.dropped(x)?, (&adapter.a, true))?;
        // The small term comes first. Added to a result that is rounded to a half type already, it would be lost.
        let output = linear(&own, &in_type(&adapter.b, dtype)?, true, bias)?;
        product((&rows, false), (&weight, layer.transposed), MatmulOut::add_to(&output))?;
        outputs.push(output.view(0, &shape)?);
        narrow.push(own);
    }
    Ok(LinearResults { outputs, narrow })
}

/// Computes a gradient if it is wanted, and returns it if it is a new tensor.
fn deliver(wanted: &Option<MatmulOut>, compute: impl FnOnce(MatmulOut) -> Result<Tensor>) -> Result<Option<Tensor>> {
    let Some(out) = wanted else { return Ok(None) };
    compute(out.clone()).map(|result| out.add_to.is_none().then_some(result))
}

pub(super) fn backward(
    layers: &[LinearLayer],
    inputs: usize,
    call: &LinearsBackward,
    wanted: &[Wanted],
    mut dx: Option<&mut InputGradient>,
) -> Result<Vec<Found>> {
    let (x, mut narrow, mut found) = (|| given("x", call.x.as_ref()), call.narrow.iter(), Vec::new());
    for ((layer, gradient), [weight, bias, a, b]) in layers.iter().zip(&call.gradients).zip(wanted) {
        let (dy, [mut da, mut db]) = (&as_matrix(gradient)?, [None, None]);
        if let Some(adapter) = &layer.adapter {
            let (narrow, dnarrow) =
                (given("a narrow product", narrow.next())?, adapter.narrowed(dy, (&adapter.b, false))?);
            if let Some(dx) = &mut dx {
                adapter.widen_into(
                    dx,
                    &dnarrow,
                    &[&gradient.shape()[..gradient.shape().len() - 1], &[inputs]].concat(),
                )?;
            }
            da = deliver(a, |out| product((&dnarrow, true), (&adapter.dropped(x()?)?, false), out))?;
            db = deliver(b, |out| product((dy, true), (narrow, false), out))?;
        }
        if let Some(dx) = &mut dx {
            dx.add_product(dy, (&layer.matrix(inputs, dy.dtype())?, !layer.transposed))?;
        }
        let dweight = deliver(weight, |out| {
            let x = &as_matrix(x()?)?;
            if layer.transposed { product((dy, true), (x, false), out) } else { product((x, true), (dy, false), out) }
        })?;
        found.push([dweight, deliver(bias, |out| sum_rows(dy, out))?, da, db]);
    }
    Ok(found)
}
