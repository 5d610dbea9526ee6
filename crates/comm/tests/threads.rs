//! Ranks as threads. The JavaScript tests cover every collective, and ranks as processes.

use std::sync::Barrier;
use std::time::Duration;

use shardline_comm::{Group, ReduceOp, ReducePart, run_threads};
use shardline_core::{DeviceRef, ErrorKind, Tensor};
use shardline_cpu::{Cpu, Isa};

fn cpu() -> DeviceRef {
    Cpu::start(Isa::Portable, 1).unwrap()
}

fn vector(device: DeviceRef, values: &[f32]) -> Tensor {
    Tensor::from_slice(device, &[values.len()], values).unwrap()
}

#[test]
fn one_rank_needs_no_launcher() {
    let world = Group::solo().unwrap();
    assert_eq!((world.rank(), world.size()), (0, 1));
    assert_eq!(world.exchange("alone", b"abc").unwrap(), [b"abc"]);
    let sum = world.all_reduce("", &vector(cpu(), &[1.5]), ReduceOp::Sum).unwrap();
    assert_eq!(sum.to_vec::<f32>().unwrap(), [1.5]);
}

#[test]
fn messages_may_differ_in_length_and_exceed_the_ring() {
    let message = |rank: usize| (0..rank * 300_001).map(|index| (index % 251 + rank) as u8).collect::<Vec<_>>();
    for received in run_threads(3, |world| world.exchange("big", &message(world.rank())).unwrap()) {
        assert!(received == [message(0), message(1), message(2)]);
    }
}

#[test]
fn launching_never_waits_for_a_peer() {
    let (device, launched) = (cpu(), Barrier::new(2));
    run_threads(2, |world| {
        // Rank 0 announces far more than the control ring holds before rank 1 starts.
        let start = |step: usize| {
            let shard = vector(device, &[(step * 2 + world.rank()) as f32]);
            world.start_gather(&"long label ".repeat(20), &[(shard, vec![2])]).unwrap()
        };
        if world.rank() == 1 {
            launched.wait();
        }
        let gathers: Vec<_> = (0..2000).map(start).collect();
        if world.rank() == 0 {
            assert!(!gathers[0].0.is_done());
            launched.wait();
        }
        for (step, (work, wholes)) in gathers.iter().enumerate() {
            work.wait().unwrap();
            assert_eq!(wholes[0].to_vec::<f32>().unwrap(), [step as f32 * 2.0, step as f32 * 2.0 + 1.0]);
        }
    });
    assert_eq!(device.memory_use().live, 0);
}

#[test]
fn a_reduction_folds_onto_the_shard_in_rank_order() {
    let device = cpu();
    let shards = run_threads(3, |world| {
        let full = Some(vector(device, &[[1e8, -1e8, 0.5][world.rank()]; 2]));
        let shard = vector(device, &[1.0]);
        let part = ReducePart { full, length: 2, shard: shard.clone(), accumulate: true, ordered: false };
        world.start_reduce("", vec![part]).unwrap().wait().unwrap();
        shard.to_vec::<f32>().unwrap()[0]
    });
    assert_eq!(shards, [0.5, 0.5, 0.0]);
}

#[test]
fn a_rank_that_leaves_fails_only_those_that_need_it() {
    let errors = run_threads(3, |world| {
        (world.rank() < 2).then(|| {
            let pair = world.subgroup(&[0, 1]).unwrap();
            std::thread::sleep(Duration::from_millis(250));
            pair.barrier().unwrap();
            world.barrier().unwrap_err()
        })
    });
    for error in errors.into_iter().flatten() {
        assert_eq!(error.kind, ErrorKind::Transport);
        assert!(error.message.starts_with("rank 2 failed: it exited"), "{error}");
    }
}

#[test]
#[should_panic]
fn a_panic_on_one_rank_ends_the_others() {
    run_threads(2, |world| {
        assert_eq!(world.rank(), 0);
        world.barrier().unwrap_err();
    });
}

#[test]
fn a_collective_that_one_rank_finished_before_it_failed_finishes_on_all() {
    let device = cpu();
    for _ in 0..50 {
        run_threads(6, |world| {
            let outcome = world.exchange("vote", &[1]);
            world.abort("the vote says stop");
            assert_eq!(outcome.unwrap().len(), 6);
        });
        run_threads(6, |world| {
            let outcome = world.all_gather("", &vector(device, &[1.0]));
            world.abort("the result says stop");
            assert_eq!(outcome.unwrap().to_vec::<f32>().unwrap(), [1.0; 6]);
        });
    }
}
