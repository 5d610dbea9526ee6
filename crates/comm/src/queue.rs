//! Runs collectives in launch order, on the communication thread.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use shardline_core::{Error, Result, error};

use crate::control::lock;

pub type Task = Box<dyn FnOnce() -> Result<()> + Send>;

#[derive(Default)]
struct Counts {
    launched: u64,
    finished: u64,
    /// The first task that failed. Later ones fail likewise without running, as the streams are out of step.
    failed: Option<(u64, Error)>,
}

#[derive(Default)]
struct Progress {
    counts: Mutex<Counts>,
    changed: Condvar,
}

impl Progress {
    /// The task, and so its hold on its tensors, is gone before anyone learns that it has finished.
    fn run(&self, task: Task) {
        let has_failed = lock(&self.counts).failed.is_some();
        let outcome = (!has_failed).then_some(task).map_or(Ok(()), |task| task());
        let mut counts = lock(&self.counts);
        counts.finished += 1;
        if let Err(error) = outcome {
            counts.failed = Some((counts.finished, error));
        }
        drop(counts);
        self.changed.notify_all();
    }
}

/// A collective that was launched. It runs to its end, and holds its tensors until then, even if this is dropped.
#[must_use = "a collective's results are ready only after `wait`"]
pub struct Work {
    progress: Arc<Progress>,
    number: u64,
    sequel: Option<Box<dyn Fn() -> Result<()> + Send>>,
}

impl Work {
    /// Has `wait` end with `sequel`.
    pub(crate) fn then(self, sequel: impl Fn() -> Result<()> + Send + 'static) -> Self {
        Self { sequel: Some(Box::new(sequel)), ..self }
    }

    /// Whether `wait` would return at once.
    pub fn is_done(&self) -> bool {
        lock(&self.progress.counts).finished >= self.number
    }

    pub fn wait(&self) -> Result<()> {
        let Progress { counts, changed } = &*self.progress;
        let counts = changed.wait_while(lock(counts), |counts| counts.finished < self.number);
        let failed = counts.unwrap_or_else(PoisonError::into_inner).failed.clone();
        match failed {
            Some((first, error)) if first <= self.number => Err(error),
            _ => self.sequel.as_ref().map_or(Ok(()), |sequel| sequel()),
        }
    }
}

pub struct Queue {
    progress: Arc<Progress>,
    /// A job of one rank waits for nobody, and so has no thread.
    thread: Option<Sender<Task>>,
}

impl Queue {
    pub fn new(has_thread: bool) -> Result<Self> {
        let (progress, (sender, tasks)) = (Arc::<Progress>::default(), channel());
        if has_thread {
            let progress = progress.clone();
            spawn("shardline-comm", move || tasks.into_iter().for_each(|task| progress.run(task)))?;
        }
        Ok(Self { progress, thread: has_thread.then_some(sender) })
    }

    /// One thread at a time may launch. If it `will_wait` and nothing is queued, it runs the task itself, which saves
    /// two changes of thread.
    pub fn launch(&self, task: Task, will_wait: bool) -> Work {
        let mut counts = lock(&self.progress.counts);
        let is_idle = counts.finished == counts.launched;
        counts.launched += 1;
        drop(counts);
        match &self.thread {
            Some(thread) if !(will_wait && is_idle) => thread.send(task).expect("the thread outlives the queue"),
            _ => self.progress.run(task),
        }
        self.latest()
    }

    /// Done when everything launched so far is.
    pub fn latest(&self) -> Work {
        Work { progress: self.progress.clone(), number: lock(&self.progress.counts).launched, sequel: None }
    }
}

pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let started = std::thread::Builder::new().name(name.into()).spawn(body);
    started.map(drop).map_err(|cause| error!(Transport, "cannot start the thread {name}: {cause}"))
}
