use std::sync::LazyLock;

/// Each comes from the variable `SHARDLINE_SIM_` and its name in capitals.
pub struct Settings {
    pub gpus: usize,
    pub seed: u64,
    /// The memory of a GPU, in MiB.
    pub memory: usize,
    pub capability: i32,
    /// The shared memory that a block may have, in KiB.
    pub shared: u32,
    /// The driver's CUDA version, as in 12040.
    pub cuda: i32,
    /// The name of a kind of NCCL call whose results go wrong on the last rank, and from how many bytes on.
    pub bad_call: String,
    pub bad_bytes: usize,
    /// Plants a bug in the caller: no stream waits for another.
    pub lost_waits: bool,
    /// Checks calls, but runs no work and touches no memory, so that a large model's host side can be measured.
    pub dry: bool,
    /// How many seconds a wait for NCCL may last before it counts as a deadlock.
    pub patience: u64,
}

fn variable(name: &str, default: u64) -> u64 {
    let given = std::env::var(format!("SHARDLINE_SIM_{name}"));
    given.map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("SHARDLINE_SIM_{name} must be a number")))
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    gpus: variable("GPUS", 4) as usize,
    seed: variable("SEED", 1),
    memory: variable("MEMORY", 8 << 10) as usize,
    capability: variable("CAPABILITY", 80) as i32,
    // Hopper's own, or else the least of any supported GPU: that of compute capability 8.6.
    shared: variable("SHARED", if variable("CAPABILITY", 80) == 90 { 227 } else { 99 }) as u32,
    cuda: variable("CUDA", 13_000) as i32,
    bad_call: std::env::var("SHARDLINE_SIM_BAD_CALL").unwrap_or_default(),
    bad_bytes: variable("BAD_BYTES", 1) as usize,
    lost_waits: variable("LOST_WAITS", 0) != 0,
    dry: variable("DRY", 0) != 0,
    patience: variable("PATIENCE", 300),
});
