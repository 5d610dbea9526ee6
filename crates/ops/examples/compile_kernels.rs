//! Compiles every kernel for the compute capabilities given as arguments, and fails if any spills registers. Those
//! in f64 may: no training step spends time in them. Of attention's many forms, it takes those of known models.

use std::process::ExitCode;
use std::sync::Mutex;

use shardline_core::{DType, Result};
use shardline_cuda::compiler::{HOPPER, MODULES, compile, source_of};
use shardline_ops::layers::attention::flash::{Card, Form};

const HEADS: [[usize; 2]; 7] = [[64, 64], [80, 80], [96, 96], [128, 128], [192, 128], [256, 256], [512, 512]];
/// In bytes. For two forms of attention on sm_80, the compiler gives up a few registers to make room for a further block.
const SPILL_ON_A100: usize = 12;

fn modules(capability: i32) -> impl Iterator<Item = String> {
    let shared_kib = match capability {
        80 | 87 => 163,
        90..120 => 227,
        _ => 99,
    };
    let card = Card { wgmma: capability == HOPPER, shared_limit: shared_kib << 10 };
    let forms = HEADS.map(Form::plain).into_iter().flat_map(|plain| {
        [
            plain,
            Form { cached: true, ..plain },
            Form { drops: true, ..plain },
            Form { dtype: DType::F16, causal: false, caps: true, ..plain },
        ]
    });
    MODULES.iter().map(|(name, _)| name.to_string()).chain(forms.flat_map(move |form| form.modules(card)))
}

/// The number just before `words`.
fn figure(report: &str, words: &str) -> Option<usize> {
    report.split_once(words)?.0.split_whitespace().next_back()?.parse().ok()
}

/// Prints one line, and returns whether the module is sound.
fn check(module: &str, capability: i32) -> Result<bool> {
    let log = compile(module, &source_of(module)?, capability)?.log;
    let allowed = if capability == 80 && module.starts_with("flash") { SPILL_ON_A100 } else { 0 };
    let (mut kernels, mut most_registers, mut problems) = (0, 0, Vec::new());
    for report in log.split("Compiling entry function '").skip(1) {
        let name = report.split('\'').next().unwrap_or_default();
        (kernels, most_registers) = (kernels + 1, most_registers.max(figure(report, " registers").unwrap_or(0)));
        match figure(report, " bytes spill stores") {
            Some(bytes) if bytes <= allowed || name.ends_with("_f64") => {}
            Some(bytes) => problems.push(format!("{name} spills {bytes} bytes")),
            None => problems.push(format!("{name} has no report")),
        }
    }
    // The second says that MMAs which should run side by side were put one after another.
    let is_complaint = |line: &&str| line.contains("warning") || line.contains("Performance Loss");
    problems.extend(log.lines().filter(is_complaint).map(String::from));
    println!("sm_{capability} {module}: {kernels} kernels, at most {most_registers} registers {}", problems.join("; "));
    Ok(kernels > 0 && problems.is_empty())
}

fn main() -> ExitCode {
    let capabilities: Vec<i32> =
        std::env::args().skip(1).map(|text| text.parse().expect("a number such as 90")).collect();
    let jobs_for = |&capability| modules(capability).map(move |module| (module, capability));
    let jobs = Mutex::new(capabilities.iter().flat_map(jobs_for));
    let work = || {
        let run = |(module, capability): (String, i32)| check(&module, capability);
        let outcomes = std::iter::from_fn(|| jobs.lock().expect("no panic").next()).map(run);
        outcomes
            .filter(|outcome| !matches!(outcome.as_ref().inspect_err(|error| eprintln!("{error}")), Ok(true)))
            .count()
    };
    let failures: usize = std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        threads.into_iter().map(|thread| thread.join().expect("no panic")).sum()
    });
    ExitCode::from(u8::from(failures > 0))
}
