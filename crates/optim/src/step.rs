use std::hash::{DefaultHasher, Hash, Hasher};

use shardline_core::{Result, Tensor, ensure};

use crate::ballot::{Ballot, Channel, share_failure};
use crate::update::{Algorithm, Batch, Edges, Parameter, SquareSum, State, check_amount};

const OP: &str = "optimizer step";

/// The limit applies to gradients after scaling.
#[derive(Clone, Copy, Debug)]
pub enum Clip {
    Value(f64),
    ParameterNorm(f64),
    /// The norm over all groups, however those are clipped.
    ModelNorm(f64),
}

/// Parameters that are updated alike.
pub struct ParameterGroup {
    pub algorithm: Algorithm,
    pub lr: f64,
    pub clip: Option<Clip>,
    /// Whether weights stored in a half type get an f32 master along with their first state.
    pub masters: bool,
    pub shards: Vec<Shard>,
}

/// This rank's part of a parameter.
pub struct Shard {
    pub path: String,
    pub weight: Tensor,
    /// How many of the weight's elements are not padding.
    pub length: usize,
    /// False on a replica, whose elements another rank counts in norms.
    pub counted: bool,
    pub gradient: Option<Tensor>,
    pub state: Option<State>,
    /// Matters only to moments in 8 bits.
    pub edges: Edges,
}

#[derive(Debug, PartialEq)]
pub struct Outcome {
    /// The norm of all scaled gradients, before clipping.
    pub norm: f64,
    /// For each shard of each group in turn, what its gradient was multiplied by, or `None` if it was left alone.
    /// When the norm is not finite, all were.
    pub factors: Vec<Option<f64>>,
}

/// Updates each shard whose parameter has a gradient on any rank, and gives it state if it has none. Gradients are
/// first multiplied by `scale`. Every rank of `channel` calls this, or else [`refuse`](crate::refuse).
pub fn step(channel: &impl Channel, groups: &mut [ParameterGroup], scale: f64) -> Result<Outcome> {
    let refused = |error| share_failure(channel, error);
    let states = candidate_states(groups).map_err(refused)?;
    let (batch, ballot) = prepare(groups, &states, scale).map_err(refused)?;
    let outcome = decide(groups, &ballot.count(channel)?, scale);
    batch.write(&outcome.factors)?;

    let shards = groups.iter_mut().flat_map(|group| &mut group.shards);
    for ((shard, state), _) in shards.zip(states).zip(&outcome.factors).filter(|(_, factor)| factor.is_some()) {
        shard.state = Some(State { steps: state.steps + 1, ..state });
    }
    Ok(outcome)
}

fn shards_of(groups: &[ParameterGroup]) -> impl Iterator<Item = (&ParameterGroup, &Shard)> {
    groups.iter().flat_map(|group| group.shards.iter().map(move |shard| (group, shard)))
}

/// Before the exchange, any parameter may turn out to have a gradient elsewhere. Memory that is not needed after all is
/// returned untouched.
fn candidate_states(groups: &[ParameterGroup]) -> Result<Vec<State>> {
    let state = |(group, shard): (&ParameterGroup, &Shard)| match &shard.state {
        Some(state) => Ok(state.clone()),
        None => State::allocate(&group.algorithm, &shard.weight, shard.length, &shard.edges, group.masters),
    };
    shards_of(groups).map(state).collect()
}

fn prepare<'a>(groups: &'a [ParameterGroup], states: &'a [State], scale: f64) -> Result<(Batch<'a>, Ballot)> {
    check_amount(OP, "the gradients' scale", scale)?;
    let mut settings = DefaultHasher::new();
    for ParameterGroup { algorithm, lr, clip, masters, shards } in groups {
        check_amount(OP, "the learning rate", *lr)?;
        if let Some(Clip::Value(limit) | Clip::ParameterNorm(limit) | Clip::ModelNorm(limit)) = *clip {
            ensure!(limit > 0.0, Argument, "{OP}: the clipping limit is {limit}, but must be above 0");
        }
        (format!("{algorithm:?} {clip:?}"), lr.to_bits(), masters, shards.len()).hash(&mut settings);
    }

    let mut parameters = Vec::new();
    for ((group, shard), state) in shards_of(groups).zip(states) {
        (&shard.path, state.steps).hash(&mut settings);
        parameters.push(Parameter {
            path: &shard.path,
            algorithm: &group.algorithm,
            lr: group.lr,
            bound: if let Some(Clip::Value(limit)) = group.clip { limit } else { f64::INFINITY },
            weight: &shard.weight,
            length: shard.length,
            gradient: shard.gradient.as_ref(),
            state,
            edges: &shard.edges,
        });
    }
    let batch = Batch::new(parameters)?;

    // A replica adds nothing to the norm, but must still stop the step if its own copy is not finite.
    let share = |shard: &Shard, sum: SquareSum| {
        if shard.counted || !sum.value().is_finite() { sum } else { SquareSum::default() }
    };
    let sums = shards_of(groups).zip(batch.squared_sums()?);
    let squares = sums.map(|((_, shard), sum)| Some(share(shard, sum?))).collect();
    Ok((batch, Ballot { settings: settings.finish(), scale, squares }))
}

fn decide(groups: &[ParameterGroup], squares: &[Option<f64>], scale: f64) -> Outcome {
    let norm = squares.iter().flatten().fold(0.0, |total, square| total + square).sqrt();
    // Updates compute in f32, where a greater norm is infinite.
    let norm = if norm > f64::from(f32::MAX) { f64::INFINITY } else { norm };
    let shrink = |limit: f64, norm: f64| (limit / (norm + 1e-6)).min(1.0);
    let factor = |group: &ParameterGroup, square: f64| match group.clip {
        Some(Clip::ModelNorm(limit)) => scale * shrink(limit, norm),
        Some(Clip::ParameterNorm(limit)) => scale * shrink(limit, square.sqrt()),
        Some(Clip::Value(_)) | None => scale,
    };
    let present = shards_of(groups).zip(squares);
    let factors =
        present.map(|((group, _), square)| square.filter(|_| norm.is_finite()).map(|square| factor(group, square)));
    Outcome { norm, factors: factors.collect() }
}
