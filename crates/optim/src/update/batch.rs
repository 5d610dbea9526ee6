use shardline_core::{DType, DeviceRef, Result, Tensor, check, ensure};
use shardline_ops::kernel;

use super::{Algorithm, Edges, SquareSum, Update, UpdateKernels, check_amount, codes};

/// What an optimizer keeps for one rank's part of a parameter.
#[derive(Clone, Debug)]
pub struct State {
    /// The steps taken so far. While there are none, the tensors' content is unspecified.
    pub steps: u64,
    /// In the order of [`Algorithm::slots`].
    pub slots: Vec<Tensor>,
    /// The authoritative f32 value of a weight that is stored in a half type.
    pub master: Option<Tensor>,
}

/// The type and the size of each slot, for a shard of `length` elements that `weight` pads.
fn slot_forms(algorithm: &Algorithm, weight: &Tensor, length: usize, edges: &Edges) -> Vec<(DType, usize)> {
    if algorithm.keeps_codes() {
        return codes::SLOTS.map(|(_, dtype, width)| (dtype, width * edges.blocks(length))).into();
    }
    vec![(DType::F32, weight.len()); algorithm.slots().len()]
}

impl State {
    /// Memory for the state of `weight`, which the first update fills.
    pub fn allocate(
        algorithm: &Algorithm,
        weight: &Tensor,
        length: usize,
        edges: &Edges,
        master: bool,
    ) -> Result<Self> {
        let tensor = |(dtype, size)| Tensor::empty(weight.device(), &[size], dtype);
        let slots = slot_forms(algorithm, weight, length, edges).into_iter().map(tensor).collect::<Result<_>>()?;
        let master = (master && weight.dtype() != DType::F32).then(|| tensor((DType::F32, weight.len())));
        Ok(Self { steps: 0, slots, master: master.transpose()? })
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.slots.iter().chain(&self.master)
    }
}

/// One rank's part of a parameter, with all that a step needs to know about it.
pub struct Parameter<'a> {
    pub path: &'a str,
    pub algorithm: &'a Algorithm,
    pub lr: f64,
    /// Each scaled gradient element is clamped to this magnitude, which may be infinite.
    pub bound: f64,
    pub weight: &'a Tensor,
    /// How many of the weight's elements are not padding.
    pub length: usize,
    pub gradient: Option<&'a Tensor>,
    pub state: &'a State,
    pub edges: &'a Edges,
}

impl Parameter<'_> {
    fn check(&self) -> Result<()> {
        let Self { weight, state, length, bound, edges, .. } = *self;
        let op = &format!("optimizer step of {}", self.path);
        self.algorithm.check()?;
        check_amount(op, "the learning rate", self.lr)?;
        ensure!(bound > 0.0, Argument, "{op}: the clipping limit is {bound}, but must be above 0");
        check::dtype(op, "the weight", weight, &DType::COMPUTE)?;
        check::same_device(op, weight, state.tensors().chain(self.gradient).chain(&edges.gradients))?;
        ensure!(length <= weight.len(), Shape, "{op}: a region of {length} elements does not fit in {weight:?}");
        if let Some(gradient) = self.gradient {
            check::dtype(op, "the gradient", gradient, &[DType::F32, DType::F64])?;
            let fits = gradient.len() == weight.len();
            ensure!(fits, Shape, "{op}: the gradient is {gradient:?}, but this rank's shard is {weight:?}");
        }
        let (names, given) = (self.algorithm.slots(), state.slots.len());
        ensure!(given == names.len(), Argument, "{op}: the state has {given} slots, but must have {names:?}");
        ensure!(edges.lead < codes::BLOCK, Argument, "{op}: a shard cannot start {} into a block", edges.lead);
        if let Some(gradients) = &edges.gradients {
            check::dtype(op, "the edges", gradients, &[DType::F32])?;
            check::shape(op, "the edges", gradients, &[2, codes::BLOCK])?;
        }
        let forms = slot_forms(self.algorithm, weight, length, edges).into_iter().chain([(DType::F32, weight.len())]);
        for ((name, tensor), (dtype, size)) in names.into_iter().chain(["the master"]).zip(state.tensors()).zip(forms) {
            check::dtype(op, name, tensor, &[dtype])?;
            check::shape(op, name, tensor, &[size])?;
        }
        let needless = state.master.is_some() && weight.dtype() == DType::F32;
        ensure!(!needless, DType, "{op}: the weight is f32, but has a master; make a new optimizer after a cast");
        Ok(())
    }
}

/// Sorting by address makes this cheap for thousands of tensors. Gradients may share memory with each other.
fn check_disjoint(parameters: &[Parameter]) -> Result<()> {
    let mut ranges = Vec::new();
    for parameter in parameters {
        ranges.extend(parameter.state.tensors().chain([parameter.weight]).map(|tensor| (tensor, parameter.path, true)));
        let read = parameter.gradient.into_iter().chain(&parameter.edges.gradients);
        ranges.extend(read.map(|tensor| (tensor, parameter.path, false)));
    }
    ranges.retain(|(tensor, ..)| !tensor.is_empty());
    ranges.sort_by_key(|(tensor, ..)| (std::ptr::from_ref(tensor.device()).addr(), tensor.address()));
    for (index, &(tensor, path, written)) in ranges.iter().enumerate() {
        for &(_, other, also_written) in ranges[index + 1..].iter().take_while(|(next, ..)| tensor.overlaps(next)) {
            let harmless = !written && !also_written;
            ensure!(harmless, Argument, "optimizer step: tensors of {path} and {other} share memory that is written");
        }
    }
    Ok(())
}

/// Parameters that have passed every check.
pub struct Batch<'a> {
    parameters: Vec<Parameter<'a>>,
    devices: Vec<DeviceRef>,
}

impl<'a> Batch<'a> {
    pub fn new(parameters: Vec<Parameter<'a>>) -> Result<Self> {
        parameters.iter().try_for_each(Parameter::check)?;
        check_disjoint(&parameters)?;
        let mut devices: Vec<DeviceRef> = Vec::new();
        for parameter in &parameters {
            if !devices.iter().any(|&device| is_on(parameter.weight, device)) {
                devices.push(parameter.weight.device());
            }
        }
        Ok(Self { parameters, devices })
    }

    /// Each parameter's sum of squared gradient elements, padding aside; `None` where it has no gradient.
    pub fn squared_sums(&self) -> Result<Vec<Option<SquareSum>>> {
        let mut sums = vec![None; self.parameters.len()];
        for &device in &self.devices {
            let mut gradients = Vec::new();
            for (index, parameter) in self.parameters.iter().enumerate() {
                if let Some(gradient) = parameter.gradient.filter(|gradient| is_on(gradient, device)) {
                    gradients.push((index, gradient.view(0, &[parameter.length])?));
                }
            }
            let tensors: Vec<_> = gradients.iter().map(|(_, gradient)| gradient).collect();
            let found = kernel!(device, squared_sums(&tensors))?;
            gradients.iter().zip(found).for_each(|((index, _), sum)| sums[*index] = Some(sum));
        }
        Ok(sums)
    }

    /// Updates each parameter that has a factor for its gradient, and leaves the others alone.
    pub fn write(self, factors: &[Option<f64>]) -> Result<()> {
        let chosen =
            self.parameters.iter().zip(factors).filter_map(|(parameter, factor)| Some((parameter, (*factor)?)));
        let updates: Vec<_> = chosen
            .map(|(&Parameter { algorithm, lr, bound, weight, length, gradient, state, edges, .. }, factor)| Update {
                formula: algorithm.formula(lr, state.steps + 1),
                weight,
                state,
                initial_state: (state.steps == 0).then(|| algorithm.initial_state()),
                length,
                gradient,
                factor: if algorithm.maximize { -factor } else { factor },
                bound: bound as f32,
                edges: algorithm.keeps_codes().then_some(edges),
            })
            .collect();
        self.devices.iter().try_for_each(|&device| {
            let own: Vec<_> = updates.iter().filter(|update| is_on(update.weight, device)).collect();
            kernel!(device, update(&own))
        })
    }
}

fn is_on(tensor: &Tensor, device: DeviceRef) -> bool {
    std::ptr::addr_eq(tensor.device(), device)
}
