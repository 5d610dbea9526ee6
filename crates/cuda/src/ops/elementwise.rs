use shardline_core::ops::general::{Binary, ElementwiseKernels, Operand, StorageKernels, Strided, Unary};
use shardline_core::{DType, MAX_DIMS, Result, Tensor};

use crate::Cuda;
use crate::launch::{Array, Grid, array, launch, variant};

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Walk {
    array: Array,
    pub sizes: [usize; MAX_DIMS],
    pub strides: [usize; MAX_DIMS],
    levels: i32,
}

impl Walk {
    pub fn of(Strided { tensor, levels }: &Strided) -> Self {
        let mut walk = Self { array: array(tensor), levels: levels.len() as i32, ..Self::default() };
        for (index, &level) in levels.iter().rev().enumerate() {
            (walk.sizes[index], walk.strides[index]) = level;
        }
        walk
    }
}

impl ElementwiseKernels for Cuda {
    fn unary(&self, op: Unary, x: &Tensor, out: &Tensor) -> Result<()> {
        launch!(
            self,
            variant("elementwise/unary", x.dtype()),
            Grid::packs(x.len()),
            op as i32,
            array(x),
            array(out),
            x.len()
        )
    }

    fn binary(&self, op: Binary, a: &Strided, b: &Strided, out: &Tensor) -> Result<()> {
        let kernel = variant("elementwise/binary", a.tensor.dtype());
        launch!(self, kernel, Grid::packs(out.len()), op as i32, Walk::of(a), Walk::of(b), array(out), out.len())
    }

    fn select(&self, condition: &Strided, a: &Strided, b: &Strided, out: &Tensor) -> Result<()> {
        let (kernel, [condition, a, b]) = (variant("elementwise/select", out.dtype()), [condition, a, b].map(Walk::of));
        launch!(self, kernel, Grid::packs(out.len()), condition, a, b, array(out), out.len())
    }
}

impl Cuda {
    fn scale_or_add(&self, target: &Tensor, x: Option<&Tensor>, scale: &Operand) -> Result<()> {
        let widest = x.map(Tensor::dtype).filter(|&dtype| dtype == DType::F64).unwrap_or(target.dtype());
        let (number, factor) = match scale {
            Operand::Number(number) => (*number, None),
            Operand::Tensor(factor) => (0.0, Some(factor)),
        };
        let (kernel, length) = (variant("storage/scale_or_add", widest), target.len());
        launch!(self, kernel, Grid::packs(length), array(target), array(x), length, number, array(factor))
    }
}

impl StorageKernels for Cuda {
    fn fill(&self, target: &Tensor, start: f64, step: f64) -> Result<()> {
        launch!(self, "storage/fill", Grid::packs(target.len()), array(target), target.len(), start, step)
    }

    fn convert(&self, target: &Tensor, x: &Tensor) -> Result<()> {
        if target.dtype() == x.dtype() {
            return self.copy_rows(x, x.bytes(), target.address(), x.bytes());
        }
        launch!(self, variant("storage/convert", x.dtype()), Grid::packs(x.len()), array(x), array(target), x.len())
    }

    fn add_scaled(&self, target: &Tensor, x: &Tensor, scale: &Operand) -> Result<()> {
        self.scale_or_add(target, Some(x), scale)
    }

    fn scale(&self, target: &Tensor, scale: &Operand) -> Result<()> {
        self.scale_or_add(target, None, scale)
    }
}
