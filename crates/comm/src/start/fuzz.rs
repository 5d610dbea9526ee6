//! Damaged cards and replies of the store, over socket pairs. The addresses in a card are never dialled here.

use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::os::{fd::OwnedFd, unix::net::UnixStream};

use proptest::{collection::vec, prelude::*};

use super::*;
use crate::fuzz::{config, edited, edits};

/// A stream that gives these bytes and then ends, and its other end.
fn replying(bytes: &[u8]) -> (TcpStream, UnixStream) {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(bytes).and_then(|()| theirs.shutdown(Shutdown::Write)).unwrap();
    (OwnedFd::from(ours).into(), theirs)
}

/// The store's replies to a wait for a key, and to a request for its value.
fn stored(value: &[u8]) -> Vec<u8> {
    [&[0][..], &(value.len() as u64).to_ne_bytes(), value].concat()
}

fn cards_of(hosts: &[u64]) -> Vec<u8> {
    let cards: Vec<_> = hosts.iter().map(|&host| Card { version: [b'1'; 32], host, ..Card::zeroed() }).collect();
    bytemuck::cast_slice(&cards).into()
}

fn compare(meeting: Meeting, rank: usize, size: usize) -> Result<Vec<usize>> {
    let seat = Seat { rank, size, variable: "RANK".into(), has_launcher: false, rendezvous: Rendezvous::Mpi };
    Joining { seat: &seat, meeting, deadline: Instant::now() }.compare()
}

fn at_store(stream: TcpStream) -> Meeting {
    Meeting::Store { stream, prefix: "job".into(), rounds: 0 }
}

#[test]
fn another_server_is_not_taken_for_the_store() {
    let (stream, _open) = replying(b"HTTP/1.1 400 Bad Request\r\n\r\n");
    let message = compare(at_store(stream), 1, 2).unwrap_err().message;
    assert!(message.contains("is not torchrun's store; check MASTER_ADDR and MASTER_PORT"), "{message}");
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn cards_give_their_hosts_or_an_error(hosts in vec(0..3u64, 2..5), way in 0..3, edits in edits()) {
        let (cards, size) = (cards_of(&hosts), hosts.len());
        // The store's framing comes before the cards, and for rank 0 between them.
        let before = match way {
            0 => vec![],
            1 => stored(&cards)[..9].to_vec(),
            _ => cards.chunks(size_of::<Card>()).skip(1).flat_map(stored).chain(stored(&cards)[..9].to_vec()).collect(),
        };
        let (head, rest) = edits.split_at(edits.len() / 2);
        let bytes = edited(&[edited(&before, head), cards].concat(), rest);
        let (stream, _open) = replying(&bytes);
        let found = compare(if way == 0 { Meeting::Spoke(stream) } else { at_store(stream) }, usize::from(way < 2), size);

        let sent = bytes.get(before.len()..).unwrap_or_default().chunks_exact(size_of::<Card>()).take(size);
        let sent: Vec<Card> = sent.map(bytemuck::pod_read_unaligned).collect();
        let Ok(found) = found else { return if edits.is_empty() { Err(TestCaseError::fail("refused")) } else { Ok(()) } };
        prop_assert_eq!(&bytes[before.len().saturating_sub(9)..before.len()], &before[before.len().saturating_sub(9)..]);
        prop_assert!(found.len() == size && sent.len() == size && found[0] == 0);
        for (index, card) in found.iter().zip(&sent) {
            prop_assert!(*index < size && String::from_utf8_lossy(&card.version) == String::from_utf8_lossy(&sent[0].version));
            prop_assert!(found.iter().zip(&sent).all(|(other, theirs)| (index == other) == (card.host == theirs.host)));
        }
    }

    #[test]
    fn stale_or_damaged_replies_never_name_an_attempt(pair in any::<[u8; 16]>(), rank in 0..2usize, edits in edits()) {
        let (mut stream, _open) = replying(&edited(&stored(&pair), &edits));
        prop_assert!(store::agree_on_attempt(&mut stream, "job", (rank, 2), Instant::now()).is_err());
    }
}
