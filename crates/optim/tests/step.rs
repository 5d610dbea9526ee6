use std::cell::Cell;

use shardline_comm::{Group, run_threads};
use shardline_core::{DType, Device, ErrorKind, Result, Tensor, error};
use shardline_cpu::{Cpu, Isa};
use shardline_ops::general::storage::cast;
use shardline_optim::update::{Algorithm, Rule, State};
use shardline_optim::{Channel, Clip, ParameterGroup, Shard, step};

const ALONE: Option<&Group> = None;
const ADAMW: Rule = Rule::Adam { betas: [0.9, 0.999], eps: 1e-8, amsgrad: true, decoupled: true, cautious: true };
const RULES: [Rule; 5] = [
    ADAMW,
    Rule::Sgd { momentum: 0.9, dampening: 0.0, nesterov: true },
    Rule::Adagrad { lr_decay: 0.1, initial_sum: 0.5, eps: 0.0 },
    Rule::RmsProp { alpha: 0.9, eps: 0.0, momentum: 0.5, centered: true },
    Rule::Adan { betas: [0.98, 0.92, 0.99], eps: 0.0, no_prox: false },
];

fn cpu() -> &'static Cpu {
    Cpu::start(Isa::choose(None).unwrap(), 1).unwrap()
}

fn flat(cpu: &'static Cpu, values: &[f32]) -> Tensor {
    Tensor::from_slice(cpu, &[values.len()], values).unwrap()
}

fn waves(count: usize, phase: f32) -> Vec<f32> {
    (0..count).map(|index| (index as f32 * 0.7 + phase).sin()).collect()
}

fn shard(weight: Tensor, gradient: Tensor) -> Shard {
    let (length, gradient, edges) = (weight.len(), Some(gradient), Default::default());
    Shard { path: "weight".into(), length, counted: true, weight, gradient, state: None, edges }
}

fn group_of(rule: Rule, shards: Vec<Shard>) -> [ParameterGroup; 1] {
    let algorithm = Algorithm { rule, weight_decay: 0.1, maximize: false };
    [ParameterGroup { algorithm, lr: 0.01, clip: None, masters: true, shards }]
}

fn model(cpu: &'static Cpu, parameters: usize) -> [ParameterGroup; 1] {
    let stored = |index: usize| cast(&flat(cpu, &waves(37, index as f32)), DType::COMPUTE[index % 3]).unwrap();
    let mut groups = group_of(ADAMW, (0..parameters).map(|at| shard(stored(at), flat(cpu, &waves(37, 9.0)))).collect());
    groups[0].clip = Some(Clip::ModelNorm(1.0));
    groups
}

fn bytes(tensor: &Tensor) -> Vec<u8> {
    let mut bytes = vec![0; tensor.bytes()];
    tensor.read_bytes(&mut bytes).unwrap();
    bytes
}

/// Each shard's step count, and the bits of its weight and state.
fn snapshot([group]: &[ParameterGroup; 1]) -> Vec<(Option<u64>, Vec<Vec<u8>>)> {
    let one = |shard: &Shard| {
        let tensors = [&shard.weight].into_iter().chain(shard.state.iter().flat_map(State::tensors));
        (shard.state.as_ref().map(|state| state.steps), tensors.map(bytes).collect())
    };
    group.shards.iter().map(one).collect()
}

/// One rank, whose collective number `failing` fails.
#[derive(Default)]
struct Flaky {
    calls: Cell<usize>,
    failing: Option<usize>,
}

impl Channel for Flaky {
    fn exchange(&self, label: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let call = self.calls.replace(self.calls.get() + 1);
        if self.failing == Some(call) {
            Err(error!(Transport, "the peer left"))
        } else {
            ALONE.exchange(label, message)
        }
    }
}

fn collectives(parameters: usize) -> usize {
    let channel = Flaky::default();
    step(&channel, &mut model(cpu(), parameters), 1.0).unwrap();
    channel.calls.get()
}

#[test]
fn a_step_has_one_collective_however_many_parameters_there_are() {
    assert_eq!([1, 10, 300].map(collectives), [1; 3]);
}

#[test]
fn a_failure_at_any_collective_leaves_every_bit_and_byte_as_it_was() {
    let cpu = cpu();
    let mut groups = model(cpu, 6);
    for _without_and_with_state in 0..2 {
        let before = (snapshot(&groups), cpu.memory_use().live);
        for failing in 0..collectives(6) {
            let failure = step(&Flaky { failing: Some(failing), ..Flaky::default() }, &mut groups, 1.0).unwrap_err();
            assert_eq!(failure.kind, ErrorKind::Transport);
            assert_eq!((snapshot(&groups), cpu.memory_use().live), before);
        }
        step(&ALONE, &mut groups, 1.0).unwrap();
        assert_ne!(snapshot(&groups), before.0);
    }
}

#[test]
fn ranks_fail_together_when_one_has_no_memory_for_state_and_then_go_on_together() {
    run_threads(3, |ranks| {
        let cpu = cpu();
        let mut groups = model(cpu, 6);
        let before = snapshot(&groups);
        if ranks.rank() == 1 {
            cpu.set_memory_limit(cpu.memory_use().live + 1000);
        }
        let failure = step(&ranks, &mut groups, 1.0).unwrap_err();
        assert_eq!((failure.kind, failure.message.contains("rank 1")), (ErrorKind::OutOfMemory, ranks.rank() != 1));
        assert_eq!(snapshot(&groups), before);
        cpu.set_memory_limit(usize::MAX);
        assert!(step(&ranks, &mut groups, 1.0).unwrap().factors.iter().all(Option::is_some));
    });
}

#[test]
fn a_replica_adds_nothing_to_the_norm_but_its_nan_stops_all_ranks() {
    run_threads(2, |ranks| {
        let cpu = cpu();
        let norm_with = |on_replica: f32| {
            let counted = ranks.rank() == 0;
            let gradient = flat(cpu, &[3.0, if counted { 4.0 } else { on_replica }]);
            let mut groups = group_of(ADAMW, vec![Shard { counted, ..shard(flat(cpu, &[1.0, 2.0]), gradient) }]);
            let outcome = step(&ranks, &mut groups, 2.0).unwrap();
            (outcome.norm.is_nan(), outcome.norm == 10.0, outcome.factors)
        };
        assert_eq!(norm_with(4.0), (false, true, vec![Some(2.0)]));
        assert_eq!(norm_with(f32::NAN), (true, false, vec![None]));
    });
}

#[test]
fn written_memory_that_is_shared_is_refused() {
    let whole = flat(cpu(), &waves(12, 0.0));
    let part = |start| whole.view(start, &[4]).unwrap();
    let run = |shards| step(&ALONE, &mut group_of(ADAMW, shards), 1.0).map(drop).map_err(|error| error.kind);
    assert_eq!(run(vec![shard(part(0), part(8)), shard(part(4), part(8))]), Ok(()));
    assert_eq!(run(vec![shard(part(0), part(8)), shard(part(3), part(8))]), Err(ErrorKind::Argument));
    assert_eq!(run(vec![shard(part(0), part(2))]), Err(ErrorKind::Argument));
}

/// The weight's bits after three steps in which it is cut at `cuts`, and the last norm.
fn train_in_pieces(cpu: &'static Cpu, rule: &Rule, dtype: DType, cuts: &[usize]) -> (Vec<u8>, f64) {
    let count = *cuts.last().unwrap();
    let (weight, gradient) = (cast(&flat(cpu, &waves(count, 0.0)), dtype).unwrap(), flat(cpu, &waves(count, 1.0)));
    let piece = |whole: &Tensor, cut: &[usize]| whole.view(cut[0], &[cut[1] - cut[0]]).unwrap();
    let shards = cuts.windows(2).map(|cut| shard(piece(&weight, cut), piece(&gradient, cut))).collect();
    let mut groups = group_of(rule.clone(), shards);
    let [.., norm] = [0.3, 1.7, 1.0].map(|scale| step(&ALONE, &mut groups, scale).unwrap().norm);
    (bytes(&weight), norm)
}

#[test]
fn neither_threads_nor_shard_boundaries_change_a_bit() {
    const COUNT: usize = 140_003;
    let norm = waves(COUNT, 1.0).iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    for isa in Isa::available() {
        let [one, three] = [1, 3].map(|threads| Cpu::start(isa, threads).unwrap());
        for (rule, dtype) in RULES.iter().zip(DType::COMPUTE.into_iter().cycle()) {
            let whole = train_in_pieces(one, rule, dtype, &[0, COUNT]);
            assert!((whole.1 / norm - 1.0).abs() < 1e-12);
            assert!(whole == train_in_pieces(three, rule, dtype, &[0, COUNT]), "{isa:?} {rule:?}");
            let cut = train_in_pieces(three, rule, dtype, &[0, 1, 1, 8, 23, 1048, 66_585, COUNT]);
            assert!(whole.0 == cut.0, "{isa:?} {rule:?}");
        }
    }
}

#[test]
fn padding_is_zero_in_dirty_memory_and_a_zero_gradient_is_harmless_without_eps() {
    let cpu = cpu();
    for rule in RULES {
        let gradient = flat(cpu, &[1.0, 0.0, f32::NAN, 5.0]);
        let weight = cast(&flat(cpu, &[1.0, 0.0, 0.0, 0.0]), DType::BF16).unwrap();
        let mut groups = group_of(rule, vec![Shard { length: 2, ..shard(weight, gradient) }]);
        drop([(); 8].map(|()| flat(cpu, &[f32::NAN; 4])));
        assert_eq!([(); 2].map(|()| step(&ALONE, &mut groups, 1.0).unwrap().norm), [1.0; 2]);
        let Shard { weight, state, .. } = &groups[0].shards[0];
        assert_eq!(bytes(weight)[2..], [0; 6]);
        for tensor in state.as_ref().unwrap().tensors() {
            let values = tensor.to_vec::<f32>().unwrap();
            assert!(values[..2].iter().all(|value| value.is_finite()) && values[2..] == [0.0; 2], "{values:?}");
        }
    }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[test]
fn moments_reach_zero_without_becoming_denormal_and_the_callers_mode_is_kept() {
    let cpu = cpu();
    let mut groups = group_of(ADAMW, vec![shard(flat(cpu, &[1.0]), flat(cpu, &[1e-35]))]);
    let moments = [1.0].into_iter().chain([0.0; 100]).map(|scale| {
        step(&ALONE, &mut groups, scale).unwrap();
        groups[0].shards[0].state.as_ref().unwrap().slots[0].to_vec::<f32>().unwrap()[0]
    });
    let moments: Vec<_> = moments.collect();
    assert!(moments[0] > 0.0 && moments[100] == 0.0 && !moments.iter().any(|moment| moment.is_subnormal()));
    assert!((std::hint::black_box(f32::MIN_POSITIVE) / 2.0).is_subnormal());
}
