//! What the control channel sends over TCP: a kind, a 32-bit length and that many bytes.

use crate::Failure;

/// Nothing longer is read.
pub const MAX_BODY: usize = 64 << 10;

#[derive(Debug, PartialEq)]
pub enum Frame<'a> {
    Data(&'a [u8]),
    /// So many bytes of data were taken, and as many more may be sent. With none, it is a heartbeat.
    Credit(u32),
    Notice(&'a [u8]),
    /// A failure for rank 0 to confirm, unless it knows of an earlier one.
    Proposal(Failure),
    Verdict(Failure),
    Leave,
}

/// The bytes cannot be from a peer of this version.
#[derive(Debug, PartialEq)]
pub struct Malformed;

impl<'a> Frame<'a> {
    /// Cuts off a body that is too long.
    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        let (kind, body): (u8, &[u8]) = match self {
            Self::Data(data) => (0, data),
            Self::Credit(count) => (1, &count.to_le_bytes()),
            Self::Notice(notice) => (2, notice),
            Self::Proposal(failure) => (3, &failure.encode()),
            Self::Verdict(failure) => (4, &failure.encode()),
            Self::Leave => (5, &[]),
        };
        let body = &body[..body.len().min(MAX_BODY)];
        bytes.push(kind);
        bytes.extend((body.len() as u32).to_le_bytes());
        bytes.extend_from_slice(body);
    }

    /// Takes the first frame off `bytes`, if it has arrived whole.
    pub fn parse(bytes: &mut &'a [u8]) -> Result<Option<Self>, Malformed> {
        let Some((&[kind, a, b, c, d], rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes([a, b, c, d]) as usize;
        if length > MAX_BODY {
            return Err(Malformed);
        }
        let Some((body, rest)) = rest.split_at_checked(length) else { return Ok(None) };
        *bytes = rest;
        let frame = match kind {
            0 => Some(Self::Data(body)),
            1 => body.try_into().ok().map(u32::from_le_bytes).map(Self::Credit),
            2 => Some(Self::Notice(body)),
            3 => Failure::decode(body).map(Self::Proposal),
            4 => Failure::decode(body).map(Self::Verdict),
            5 => body.is_empty().then_some(Self::Leave),
            _ => None,
        };
        frame.map(Some).ok_or(Malformed)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn frames_come_back_however_they_are_cut() {
        let frames =
            [Frame::Data(b"abc"), Frame::Credit(7), Frame::Verdict(Failure::of_rank(70_000, "why")), Frame::Leave];
        let mut bytes = Vec::new();
        frames.iter().for_each(|frame| frame.append_to(&mut bytes));
        for cut in 0..=bytes.len() {
            let mut rest = &bytes[..cut];
            let found: Vec<_> = std::iter::from_fn(|| Frame::parse(&mut rest).unwrap()).collect();
            assert!(frames.starts_with(&found) && (found.len() == frames.len()) == (cut == bytes.len()));
        }
    }

    #[test]
    fn a_long_frame_is_refused_before_its_body_is_read() {
        assert_eq!(Frame::parse(&mut &[0, 1, 0, 1, 0][..]), Err(Malformed));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_body_is_taken_whole_or_refused(kind in 0u8..8, body in prop::collection::vec(any::<u8>(), 0..20)) {
            let bytes = [&[kind][..], &(body.len() as u32).to_le_bytes(), &body].concat();
            let mut rest = &bytes[..];
            prop_assert!(Frame::parse(&mut rest) != Ok(None) && rest.is_empty());
        }
    }
}
