use shardline_core::ops::general::StorageKernels;
use shardline_core::ops::layers::{self, *};
use shardline_core::{DType, Result, Tensor};

use crate::Cuda;
use crate::launch::{Grid, array, launch, pointer};

#[derive(Clone, Copy)]
#[repr(C)]
struct Router {
    /// The experts, the top k, and the groups' count, kept and summed.
    sizes: [i32; 5],
    is_sigmoid: i32,
    renormalize: i32,
    scale: f32,
    sum_floor: f32,
}

/// A warp for each token, with three rows of shared memory.
fn routing_launch(router: layers::Router, logits: &Tensor) -> (Grid, Router) {
    let (tokens, experts, ExpertGroups { count, kept, summed }) = (logits.shape()[0], logits.shape()[1], router.groups);
    let router = Router {
        sizes: [experts, router.top_k, count, kept, summed].map(|size| size as i32),
        is_sigmoid: (router.scoring == Scoring::Sigmoid).into(),
        renormalize: router.renormalize.into(),
        scale: router.scale,
        sum_floor: SCORE_SUM_FLOOR,
    };
    (Grid::blocks(tokens, 32).shared(3 * experts * size_of::<f32>()), router)
}

impl RoutingKernels for Cuda {
    fn route(&self, router: layers::Router, logits: &Tensor, bias: Option<&Tensor>, out: &Routing) -> Result<()> {
        let (grid, router) = routing_launch(router, logits);
        let [experts, weights, probabilities] = [&out.experts, &out.weights, &out.probabilities].map(pointer);
        launch!(self, "routing/route", grid, router, array(logits), array(bias), experts, weights, probabilities)
    }

    fn route_backward(&self, router: layers::Router, tensors: &RouteBackward, out: &Tensor) -> Result<()> {
        let &RouteBackward { logits, experts, weights_gradient, probabilities_gradient } = tensors;
        let ((grid, router), [weights, probabilities]) =
            (routing_launch(router, logits), [weights_gradient, probabilities_gradient].map(pointer));
        launch!(
            self,
            "routing/route_backward",
            grid,
            router,
            array(logits),
            pointer(experts),
            weights,
            probabilities,
            array(out)
        )
    }
}

impl DispatchKernels for Cuda {
    fn combine_rows(&self, rows: &Tensor, weights: Option<&Tensor>, slots: &Tensor, out: &Tensor) -> Result<()> {
        let (tokens, top_k, width) = (slots.shape()[0], slots.shape()[1], out.shape()[1]);
        let grid = Grid::row_packs(tokens, width);
        launch!(
            self,
            "experts/combine_rows",
            grid,
            array(rows),
            pointer(weights),
            pointer(slots),
            tokens,
            top_k,
            width,
            array(out)
        )
    }

    fn combine_rows_backward(&self, tensors: &CombineBackward, rows_out: &Tensor, weights_out: &Tensor) -> Result<()> {
        let &CombineBackward { rows, weights, choices, gradient } = tensors;
        let (top_k, width) = (weights.shape()[1], rows.shape()[1]);
        let (grid, [weights, choices, weights_out]) =
            (Grid::rows(choices.len(), width), [weights, choices, weights_out].map(pointer));
        let [rows, gradient, rows_out] = [rows, gradient, rows_out].map(array);
        launch!(
            self,
            "experts/combine_rows_backward",
            grid,
            rows,
            weights,
            choices,
            gradient,
            top_k,
            width,
            rows_out,
            weights_out
        )
    }
}

impl BalancingKernels for Cuda {
    fn balancing_loss(
        &self,
        layers: &[RoutedLayer],
        boundaries: &[usize],
        factors: &[f64],
        out: &Balance,
    ) -> Result<()> {
        let (length, count) = (out.slopes.len(), out.slopes.shape()[1]);
        let (tallies, boundaries, factors) =
            (self.empty(&[length, 2], DType::F64)?, self.table(boundaries)?, self.table(factors)?);
        self.fill(&tallies, 0.0, 0.0)?;
        for RoutedLayer { experts, probabilities } in layers {
            let ([chosen, probabilities, boundaries, tallies], top_k) =
                ([experts, probabilities, &boundaries, &tallies].map(pointer), experts.shape()[1]);
            launch!(
                self,
                "experts/tally_layer",
                Grid::blocks(length, 32),
                chosen,
                probabilities,
                boundaries,
                count,
                top_k,
                tallies
            )?;
        }
        let [tallies, factors, slopes, loss] = [&tallies, &factors, &out.slopes, &out.loss].map(pointer);
        launch!(self, "experts/balancing_loss", Grid::blocks(1, 256), tallies, factors, length, count, slopes, loss)
    }
}
