//! A client of PyTorch's TCPStore. A request is an opcode, and then native-endian integers and strings with 64-bit lengths.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

pub const VALIDATE: [u8; 5] = {
    let [a, b, c, d] = 0x3c85_f7ce_u32.to_ne_bytes();
    [0, a, b, c, d]
};

/// The only answer to a wait that was not cancelled.
const STOP_WAITING: u8 = 0;

fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

pub fn set(stream: &mut TcpStream, key: &str, value: &[u8]) -> io::Result<()> {
    stream.write_all(&[&[1][..], &string(key.as_bytes()), &string(value)].concat())
}

/// Waits for the key, whose value must have the length of `value`.
pub fn get(stream: &mut TcpStream, key: &str, value: &mut [u8]) -> io::Result<()> {
    let (key, mut status, mut length) = (string(key.as_bytes()), [0], [0; 8]);
    stream.write_all(&[&[6][..], &1u64.to_ne_bytes(), &key].concat())?;
    stream.read_exact(&mut status)?;
    if status != [STOP_WAITING] {
        let cause = "what answers there is not torchrun's store; check MASTER_ADDR and MASTER_PORT";
        return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
    }
    stream.write_all(&[&[3][..], &key].concat())?;
    stream.read_exact(&mut length)?;
    if u64::from_ne_bytes(length) != value.len() as u64 {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "a rank runs another version of Shardline"));
    }
    stream.read_exact(value)
}

/// Returns a number that names this start of the job. The store keeps what earlier starts wrote, and agents count
/// restarts each by themselves, so a rank believes only an answer that repeats its own random number.
pub fn agree_on_attempt(
    stream: &mut TcpStream,
    prefix: &str,
    (rank, size): (usize, usize),
    deadline: Instant,
) -> io::Result<u64> {
    let own = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), rank);
    let keys = |rank: usize| ["asks", "is-told"].map(|name| format!("{prefix}/{rank}/{name}"));
    let write = |stream: &mut _, key: &str, pair: [u64; 2]| set(stream, key, bytemuck::bytes_of(&pair));
    let read = |stream: &mut _, key: &str| {
        let mut pair = [0u64; 2];
        get(stream, key, bytemuck::bytes_of_mut(&mut pair)).map(|()| pair)
    };
    let pause = || {
        std::thread::sleep(Duration::from_millis(10));
        if Instant::now() < deadline { Ok(()) } else { Err(io::Error::from(io::ErrorKind::TimedOut)) }
    };
    if rank > 0 {
        let [asks, is_told] = keys(rank);
        write(stream, &asks, [own, 0])?;
        loop {
            match read(stream, &is_told)? {
                [asker, attempt] if asker == own => return write(stream, &asks, [own, attempt]).map(|()| attempt),
                _ => pause()?,
            }
        }
    }
    let mut waiting: Vec<_> = (1..size).map(keys).collect();
    while !waiting.is_empty() {
        for peer in std::mem::take(&mut waiting) {
            let [asker, attempt] = read(stream, &peer[0])?;
            if attempt != own {
                write(stream, &peer[1], [asker, own])?;
                waiting.push(peer);
            }
        }
        pause()?;
    }
    Ok(own)
}
