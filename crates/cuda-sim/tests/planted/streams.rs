use shardline_cuda::call;

use crate::harness::{ONCE, SEEDED, plant};

#[test]
fn a_host_read_of_device_memory() {
    plant(ONCE, "SIGSEGV", |gpu, trial| {
        let x = gpu.upload(&[7.0]);
        gpu.synchronize();
        assert_eq!(
            if trial.has_bug { unsafe { (x as *const f32).read_volatile() } } else { gpu.download(x, 1)[0] },
            7.0
        );
    });
}

#[test]
fn memory_that_is_taken_for_zeros() {
    plant(ONCE, "NaN", |gpu, trial| {
        let x = if trial.has_bug { gpu.allocate(3) } else { gpu.upload(&[0.0; 3]) };
        assert_eq!(gpu.download(x, 3), [0.0; 3]);
    });
}

#[test]
fn a_missing_wait_between_streams() {
    plant(SEEDED, "NaN", |gpu, trial| {
        let (x, reader) = (gpu.upload(&[7.0]), gpu.with_new_stream());
        if !trial.has_bug {
            unsafe { call!(gpu.driver, cuStreamWaitEvent(reader.stream, gpu.record(), 0)) }.unwrap();
        }
        assert_eq!(reader.download(x, 1), [7.0]);
    });
}

#[test]
fn pinned_memory_that_is_reused_too_soon() {
    plant(ONCE, "[8.0]", |gpu, trial| {
        let (pinned, x) = (gpu.pinned(1), gpu.allocate(1));
        pinned[0] = 7.0;
        gpu.copy_up(pinned, x);
        if !trial.has_bug {
            gpu.synchronize();
        }
        pinned[0] = 8.0;
        assert_eq!(gpu.download(x, 1), [7.0]);
    });
}

#[test]
fn memory_that_is_freed_under_queued_work() {
    plant(ONCE, "outside every allocation", |gpu, trial| {
        let x = gpu.upload(&[7.0]);
        if !trial.has_bug {
            gpu.synchronize();
        }
        unsafe { call!(gpu.driver, cuMemFree_v2(x)) }.unwrap();
        gpu.synchronize();
    });
}

#[test]
fn a_thread_without_a_context() {
    plant(ONCE, "no current context", |gpu, trial| {
        if trial.has_bug {
            unsafe { call!(gpu.driver, cuCtxSetCurrent(std::ptr::null_mut())) }.unwrap();
        }
        gpu.allocate(1);
    });
}
