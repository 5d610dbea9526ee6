//! The divergence between a student's and a teacher's distributions of the next token, a chunk of rows at a time.
//!
//! With p the student's probabilities, q the teacher's and m = (1 - β)p + βq, a row's loss is KL(q ‖ p) at β = 0,
//! KL(p ‖ q) at β = 1, and β KL(q ‖ m) + (1 - β) KL(p ‖ m) between them. The kernels call p times the loss's slope in p
//! the pull. The slope in the student's logits is then the pull minus p times the row's sum of pulls.

use shardline_core::{DType, Result, Tensor, check, ensure};

use super::projection::{
    ChunkedProjection, HeadLoss, Projection, ProjectionKernels, Targets, WantedGradients, check_temperature, rows_of,
};

const OP: &str = "linearDivergence";

/// What the row kernel is given.
pub struct LogitPairs<'a> {
    /// The student's and the teacher's, f32 `[rows, classes]`. The kernel overwrites them.
    pub logits: [&'a Tensor; 2],
    pub softcaps: [Option<f32>; 2],
    pub temperature: f32,
    pub beta: f64,
    /// f32 `[rows]`, written.
    pub losses: &'a Tensor,
    /// Where the gradient of the student's logits goes, which may be their own place.
    pub slopes: Option<&'a Tensor>,
}

pub(crate) trait DivergenceKernels {
    fn divergence(&self, rows: &LogitPairs) -> Result<()>;
}

pub struct DivergenceCall {
    pub student: Projection,
    pub teacher: Projection,
    /// One for each token. Those with 0 are ignored.
    pub mask: Option<Vec<f64>>,
    /// How many of the weights' first rows are compared; by default all.
    pub classes: Option<usize>,
    pub beta: f64,
    /// Divides both models' logits, after any cap.
    pub temperature: f32,
    pub wanted: WantedGradients,
}

impl DivergenceCall {
    /// Returns the targets and the classes.
    fn check(&self) -> Result<(Targets, usize)> {
        let ([tokens, own], [taught_tokens, taught]) = (self.student.check(OP)?, self.teacher.check(OP)?);
        check::same_device(OP, &self.student.hidden, [&self.teacher.hidden])?;
        ensure!(tokens == taught_tokens, Shape, "{OP}: the student has {tokens} rows, but the teacher {taught_tokens}");
        let sizes = format!("the student has {own} logits and the teacher {taught}");
        ensure!(self.classes.is_some() || own == taught, Shape, "{OP}: {sizes}; give the `classes` that they share");
        let classes = self.classes.unwrap_or(own);
        ensure!((1..=own.min(taught)).contains(&classes), Shape, "{OP}: cannot compare {classes} classes, as {sizes}");
        ensure!((0.0..=1.0).contains(&self.beta), Argument, "{OP}: beta is {}, but must be from 0 to 1", self.beta);
        check_temperature(OP, self.temperature)?;
        let given = self.mask.as_ref().map_or(tokens, Vec::len);
        ensure!(given == tokens, Shape, "{OP}: the mask has {given} values for {tokens} rows; give one for each");
        let counts = |row: &usize| self.mask.as_ref().is_none_or(|mask| mask[*row] != 0.0);
        Ok((Targets { tokens, rows: (0..tokens).filter(counts).map(|row| row as i64).collect() }, classes))
    }
}

pub fn linear_divergence(call: DivergenceCall) -> Result<HeadLoss> {
    let (targets, classes) = call.check()?;
    let (weight, device) = (&call.student.weight, call.student.weight.device());
    let mut student = ChunkedProjection::new(OP, &call.student, &targets, classes, call.wanted)?;
    let teacher = ChunkedProjection::new(OP, &call.teacher, &targets, classes, WantedGradients::default())?;
    let losses = targets.zeros(&[], weight)?;
    for chunk in targets.chunks(weight, 2 * classes * size_of::<f32>()) {
        let logits = student.logits(&chunk, DType::F32)?;
        let place = || kernel!(device, place_for_slopes(&logits, weight.dtype()));
        let slopes = student.wants_gradient().then(place).transpose()?;
        let rows = LogitPairs {
            logits: [&logits, &teacher.logits(&chunk, DType::F32)?],
            softcaps: [call.student.softcap, call.teacher.softcap],
            temperature: call.temperature,
            beta: call.beta,
            losses: &rows_of(&losses, &chunk)?,
            slopes: slopes.as_ref(),
        };
        kernel!(device, divergence(&rows))?;
        if let Some(slopes) = &slopes {
            student.add_gradients(&chunk, slopes)?;
        }
    }
    student.finish(losses)
}

mod cpu {
    use shardline_core::{DType, Result};
    use shardline_cpu::Cpu;
    use shardline_cpu::buffer::Output;
    use shardline_cpu::simd::{Math, Vector, dispatch, write_f32};

    use super::{DivergenceKernels, LogitPairs};
    use crate::matmul::logit_row::{Softmax, apply_cap, load_logits, sum_over, through_cap, unless_negligible};

    /// The terms of the loss and the pulls, from the two log-probabilities.
    #[inline(always)]
    fn terms<V: Vector>(log_p: V, log_q: V, beta: f64) -> (V, V) {
        if beta == 0.0 {
            let q = log_q.exp();
            return (unless_negligible(q, q * (log_q - log_p)), unless_negligible(q, -q));
        }
        let p = log_p.exp();
        if beta == 1.0 {
            let pull = unless_negligible(p, p * (log_p - log_q));
            return (pull, pull);
        }
        let (own, taught) = (p * V::splat((1.0 - beta) as f32), log_q.exp() * V::splat(beta as f32));
        let log_m = (own + taught).log();
        let pull = unless_negligible(own, own * (log_p - log_m));
        (pull + unless_negligible(taught, taught * (log_q - log_m)), pull)
    }

    #[inline(always)]
    fn row_loss<V: Vector>(student: &mut [f32], teacher: &mut [f32], rows: &LogitPairs) -> f32 {
        let &LogitPairs { softcaps, temperature, beta, .. } = rows;
        apply_cap::<V>(student, softcaps[0]);
        apply_cap::<V>(teacher, softcaps[1]);
        let (own, taught) = (Softmax::of::<V>(student, temperature), Softmax::of::<V>(teacher, temperature));
        let (own_log_total, taught_log_total) = (V::splat(own.total.ln() as f32), V::splat(taught.total.ln() as f32));
        // The pulls take the place of the teacher's logits.
        let loss = sum_over(
            student.len(),
            #[inline(always)]
            |at| {
                let log_p = own.exponent(load_logits::<V>(&student[at.clone()])) - own_log_total;
                let chunk = &mut teacher[at];
                let (term, pull) = terms(log_p, taught.exponent(load_logits::<V>(chunk)) - taught_log_total, beta);
                pull.store_partial(chunk);
                term
            },
        );
        if rows.slopes.is_some() {
            let all_pulls = sum_over(
                teacher.len(),
                #[inline(always)]
                |at| V::load_partial(&teacher[at], 0.0),
            );
            let (all_pulls, sharpness) = (V::splat(all_pulls as f32), V::splat(own.sharpness));
            for (chunk, pulls) in student.chunks_mut(V::LANES).zip(teacher.chunks(V::LANES)) {
                let logits = V::load_partial(chunk, 0.0);
                let p = (own.exponent(logits) - own_log_total).exp();
                let slope = V::load_partial(pulls, 0.0) - unless_negligible(p, p) * all_pulls;
                through_cap(slope * sharpness, logits, softcaps[0]).store_partial(chunk);
            }
        }
        loss as f32
    }

    impl DivergenceKernels for Cpu {
        fn divergence(&self, rows: &LogitPairs) -> Result<()> {
            let (isa, classes) = (self.isa(), rows.logits[0].shape()[1]);
            let ([students, teachers], losses) = (rows.logits.map(Output::<f32>::of), Output::<f32>::of(rows.losses));
            let narrowed = rows.slopes.filter(|slopes| slopes.dtype() != DType::F32);
            self.pool().run_ranges(rows.losses.len(), (1 << 14) / classes, |range, _| {
                for row in range {
                    let own = row * classes..(row + 1) * classes;
                    // SAFETY: each task has its own rows.
                    let (student, teacher, loss) =
                        unsafe { (students.slice(own.clone()), teachers.slice(own), losses.slice(row..row + 1)) };
                    loss[0] = dispatch!(isa, V => row_loss::<V>(student, teacher, rows));
                    if let Some(narrowed) = narrowed {
                        // SAFETY: as above.
                        unsafe { write_f32(isa, narrowed, row * classes, student) };
                    }
                }
            });
            Ok(())
        }
    }
}

mod cuda {
    use shardline_core::Result;
    use shardline_cuda::Cuda;
    use shardline_cuda::launch::{Grid, array, launch, pointer};

    use super::{DivergenceKernels, LogitPairs};

    impl DivergenceKernels for Cuda {
        fn divergence(&self, rows: &LogitPairs) -> Result<()> {
            let &LogitPairs { logits: [student, teacher], softcaps, temperature, beta, losses, slopes } = rows;
            let classes = student.shape()[1];
            let grid = if classes > 4096 { Grid::blocks(losses.len(), 512) } else { Grid::rows(losses.len(), classes) };
            let (student, teacher, losses, slopes) = (array(student), array(teacher), pointer(losses), array(slopes));
            let ([own_cap, cap], sharpness) = (softcaps.map(|cap| cap.unwrap_or(0.0)), temperature.recip());
            let kernel = "divergence/divergence";
            launch!(self, kernel, grid, student, teacher, classes, own_cap, cap, sharpness, beta, losses, slopes)
        }
    }
}
