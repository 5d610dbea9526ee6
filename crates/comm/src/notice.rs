//! What a rank that makes no progress tells its peers' watchdogs.

use crate::order::{Announced, brief};

/// Ends each description. Labels cannot hold it, as they are quoted with escapes.
const SEPARATOR: char = '\n';

pub struct Notice {
    /// Zero, unless the rank is excused; then it keeps rising, which shows that the process still runs.
    pub excuse: u64,
    /// Of its oldest unfinished collective, or else its last. For each world rank: the number of collectives shared with
    /// it up to that one, and whether it is a member.
    pub peers: Vec<(u64, bool)>,
    pub description: String,
    /// Its last announcements, oldest first.
    pub recent: Vec<String>,
}

impl Notice {
    pub fn encode(excuse: u64, subject: Option<&Announced>, recent: &[Announced], ranks: usize) -> Vec<u8> {
        let word =
            |peer: usize| subject.map_or(0, |one| one.shared[peer] << 1 | u64::from(one.members.contains(&peer)));
        let words = [excuse].into_iter().chain((0..ranks).map(word)).flat_map(u64::to_le_bytes);
        let texts = subject.into_iter().chain(recent).map(|one| format!("{}{SEPARATOR}", brief(&one.description)));
        words.chain(texts.flat_map(String::into_bytes)).collect()
    }

    pub fn decode(bytes: &[u8], ranks: usize) -> Option<Self> {
        let (words, text) = bytes.split_at_checked((ranks + 1) * 8)?;
        let mut words = words.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        let text = String::from_utf8_lossy(text);
        let mut texts = text.split_terminator(SEPARATOR).map(String::from);
        let (excuse, peers) = (words.next()?, words.map(|word| (word >> 1, word & 1 == 1)).collect());
        Some(Self { excuse, peers, description: texts.next().unwrap_or_default(), recent: texts.collect() })
    }
}
