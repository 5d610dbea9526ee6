use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardline_core::{Error, Result};

use crate::control::lock;
use crate::order::{Order, brief};
use crate::queue::{Queue, spawn};
use crate::{Collective, Control, DEFAULT_TIMEOUT, Transport, Work, watchdog};

/// What a rank's groups share: its channels and its threads.
pub struct Job {
    pub order: Arc<Order>,
    pub transport: Arc<dyn Transport>,
    pub timeout: Arc<Mutex<Duration>>,
    /// Locked from an announcement to its launch, so that the two orders are the same.
    queue: Mutex<Queue>,
    _stops_watchdog: Sender<()>,
}

/// A tensor collective that is about to be announced.
pub struct Call<F> {
    /// Must be the same on all members.
    pub description: Arc<str>,
    pub payload: Vec<u8>,
    /// Makes the collective from all members' payloads, or says how they disagree.
    pub complete: F,
}

impl Job {
    pub fn start(control: Arc<dyn Control>, transport: Arc<dyn Transport>) -> Result<Self> {
        let has_peers = control.size() > 1;
        let (order, timeout) = (Arc::new(Order::new(control)), Arc::new(Mutex::new(DEFAULT_TIMEOUT)));
        let (stop, stopped) = channel();
        if has_peers {
            let (order, timeout) = (order.clone(), timeout.clone());
            spawn("shardline-watch", move || watchdog::watch(&order, &timeout, &stopped))?;
        }
        Ok(Self { order, transport, timeout, queue: Mutex::new(Queue::new(has_peers)?), _stops_watchdog: stop })
    }

    pub fn exchange(&self, members: &Arc<[usize]>, description: &Arc<str>, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let id = self.order.announce(members, description, bytes)?;
        let payloads = self.order.agree(id);
        self.order.finish(id);
        payloads
    }

    pub fn launch<F>(&self, members: &Arc<[usize]>, call: Call<F>, will_wait: bool) -> Result<Work>
    where
        F: FnOnce(Vec<Vec<u8>>) -> std::result::Result<Collective, String> + Send + 'static,
    {
        let Call { description, payload, complete } = call;
        let queue = lock(&self.queue);
        let id = self.order.announce(members, &description, &payload)?;
        let (order, transport, members) = (self.order.clone(), self.transport.clone(), members.clone());
        let task = move || {
            let control = &*order.control;
            let run = || {
                let operation = brief(&description);
                let disagree = |how| control.disagree(format!("{operation}: {how}"));
                transport.run(&members, &complete(order.agree(id)?).map_err(disagree)?, &operation)
            };
            let outcome = catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| Err(Error::from_panic(&*panic)));
            order.finish(id);
            outcome.map_err(|error| control.blame(control.rank(), error.message))
        };
        Ok(queue.launch(Box::new(task), will_wait))
    }

    /// Waits for all tensor collectives launched so far.
    pub fn drain(&self) -> Result<()> {
        let latest = lock(&self.queue).latest();
        latest.wait()
    }

    pub fn leave(&self) {
        // Peers may wait for collectives that this rank launched and dropped. If one fails, the job has its error.
        let _ = self.drain();
        self.order.control.leave();
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.leave();
    }
}
