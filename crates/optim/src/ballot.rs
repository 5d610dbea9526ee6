//! The one exchange of a step.

use shardline_comm::Group;
use shardline_core::{Error, ErrorKind, Result, ensure, error};

/// An all-gather of small messages, which may differ in length.
pub trait Channel {
    fn exchange(&self, label: &str, message: &[u8]) -> Result<Vec<Vec<u8>>>;
}

impl Channel for Group {
    fn exchange(&self, label: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        Group::exchange(self, label, message)
    }
}

/// No channel stands for a single process.
impl<C: Channel> Channel for Option<&C> {
    fn exchange(&self, label: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.map_or_else(|| Ok(vec![message.to_vec()]), |channel| channel.exchange(label, message))
    }
}

const LABEL: &str = "optimizer step";
const READY: u8 = 0;
const REFUSED: u8 = 1;

/// A refusal keeps its kind on the other ranks, so that all callers take the same branch.
const KINDS: [ErrorKind; 7] = {
    use ErrorKind::*;
    [Argument, Shape, DType, Device, Freed, OutOfMemory, Internal]
};

/// A squared sum is never negative, so this value serves as the presence bit.
const ABSENT: f64 = -1.0;

/// What a rank that is ready to write tells the others.
pub struct Ballot {
    /// A hash of everything that must be equal on all ranks.
    pub settings: u64,
    /// For each parameter that has a gradient here, this rank's share of its squared norm.
    pub squares: Vec<Option<f64>>,
}

/// Takes part in a step's exchange only to make the other ranks fail too. `code` is that of an [`ErrorKind`].
pub fn refuse(channel: &impl Channel, code: &str, reason: &str) -> Result<()> {
    const MAX_REASON: usize = 1000;
    let kind = KINDS.iter().position(|kind| kind.code() == code).unwrap_or(0);
    let message: Vec<_> = [REFUSED, kind as u8].into_iter().chain(reason.bytes().take(MAX_REASON)).collect();
    channel.exchange(LABEL, &message).map(drop)
}

/// Refuses the step because of `error`, which stays the better report even if the exchange fails too.
pub fn share_failure(channel: &impl Channel, error: Error) -> Error {
    let _ = refuse(channel, error.kind.code(), &error.message);
    error
}

impl Ballot {
    /// Each parameter's whole squared norm, or `None` if no rank has a gradient for it. All ranks get the same bits,
    /// because each adds the same shares in rank order.
    pub fn count(self, channel: &impl Channel) -> Result<Vec<Option<f64>>> {
        let mut mine = vec![READY];
        mine.extend(self.settings.to_le_bytes());
        let header = mine.len();
        mine.extend(self.squares.iter().flat_map(|square| square.unwrap_or(ABSENT).to_le_bytes()));

        let messages = channel.exchange(LABEL, &mine)?;
        messages.iter().enumerate().try_for_each(|(rank, message)| check_ready(rank, message))?;
        let mut totals = vec![None; self.squares.len()];
        for (rank, message) in messages.iter().enumerate() {
            ensure!(
                message.len() == messages[0].len() && message.get(..header) == messages[0].get(..header),
                Collective,
                "{LABEL}: ranks 0 and {rank} differ in their parameters, algorithms, rates, clipping or step counts; \
                 give every rank the same"
            );
            for (total, bytes) in totals.iter_mut().zip(message[header..].as_chunks().0) {
                let square = f64::from_le_bytes(*bytes);
                if square != ABSENT {
                    *total = Some(total.unwrap_or(0.0) + square);
                }
            }
        }
        Ok(totals)
    }
}

fn check_ready(rank: usize, message: &[u8]) -> Result<()> {
    match message {
        [READY, ..] if message.len() > size_of::<u64>() => Ok(()),
        [REFUSED, kind, reason @ ..] if usize::from(*kind) < KINDS.len() => {
            let reason = String::from_utf8_lossy(reason);
            Err(Error::new(
                KINDS[usize::from(*kind)],
                format!("no rank took this step, because on rank {rank}: {reason}"),
            ))
        }
        _ => Err(error!(Collective, "{LABEL}: rank {rank} sent something else")),
    }
}
