//! Collectives of host tensors, through MPI.
//!
//! Only nonblocking collectives are used, so that a rank can give up when the job fails. MPI moves bytes and the sums
//! are taken here, in rank order, which gives the bits of shared memory and covers the types that MPI lacks.

mod api;
mod collectives;
mod heap;
mod session;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use shardline_core::Result;

pub use self::api::Api as MpiLibrary;
use self::api::Handle;
use self::collectives::Exchange;
pub(crate) use self::session::Session;
use crate::control::lock;
use crate::{Collective, Control, Transport};

pub(crate) struct MpiTransport {
    session: &'static Session,
    control: Arc<dyn Control>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    communicators: HashMap<Vec<usize>, Handle>,
    /// Where the terms of sums arrive.
    inbox: Vec<u64>,
}

impl MpiTransport {
    pub fn new(session: &'static Session, control: Arc<dyn Control>) -> Self {
        Self { session, control, state: Mutex::default() }
    }
}

impl Transport for MpiTransport {
    fn name(&self) -> &'static str {
        "mpi"
    }

    fn run(&self, members: &[usize], collective: &Collective, _: &str) -> Result<()> {
        let (Self { session, control, .. }, State { communicators, inbox }) = (self, &mut *lock(&self.state));
        session.check_running()?;
        if !communicators.contains_key(members) {
            communicators.insert(members.into(), session.communicator(members, &**control)?);
        }
        let rank = control.index_in(members);
        let exchange =
            Exchange { session, control: &**control, communicator: communicators[members], rank, size: members.len() };
        exchange.run(collective, inbox).inspect_err(|_| {
            // MPI cannot cancel a collective, and may yet write to its buffers.
            std::mem::forget((collective.clone(), std::mem::take(inbox)));
        })
    }
}
