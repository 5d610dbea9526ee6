//! The connection to one peer. No call blocks.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

use super::frame::{Frame, MAX_BODY, Malformed};
use crate::Failure;

/// The most data that may be sent and not yet taken. It bounds what a peer can make this rank hold, and keeps a failure
/// from waiting behind data.
const WINDOW: usize = 4 * MAX_BODY;

pub const DIED: &str = "its process died; it was killed, ran out of memory or crashed";
const UNREACHABLE: &str = "its host cannot be reached; the host or the network is down";
const GARBLED: &str = "it sent something that is not Shardline's protocol";

pub enum Report {
    Proposal(Failure),
    Verdict(Failure),
}

pub struct Link {
    pub stream: TcpStream,
    /// The size of the job.
    ranks: usize,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    data: Vec<u8>,
    /// Bytes of data that the peer has yet to give credit for, and those that this rank has.
    sent: usize,
    taken: usize,
    pub notice: Option<Vec<u8>>,
    pub has_left: bool,
    /// Why the connection has ended.
    pub ended: Option<&'static str>,
}

impl Link {
    pub fn new(stream: TcpStream, ranks: usize) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        let (outgoing, incoming, data) = Default::default();
        Ok(Self {
            stream,
            ranks,
            outgoing,
            incoming,
            data,
            sent: 0,
            taken: 0,
            notice: None,
            has_left: false,
            ended: None,
        })
    }

    pub fn is_flushed(&self) -> bool {
        self.outgoing.is_empty() || self.ended.is_some()
    }

    pub fn send(&mut self, frame: &Frame) {
        if self.ended.is_none() {
            frame.append_to(&mut self.outgoing);
            self.flush();
        }
    }

    /// Returns how many of `bytes` there was room for.
    pub fn send_data(&mut self, bytes: &[u8]) -> usize {
        let bytes = &bytes[..bytes.len().min(WINDOW - self.sent)];
        bytes.chunks(MAX_BODY).for_each(|chunk| self.send(&Frame::Data(chunk)));
        self.sent += bytes.len();
        bytes.len()
    }

    pub fn take_data(&mut self, into: &mut Vec<u8>) {
        self.taken += self.data.len();
        into.append(&mut self.data);
        if self.taken >= WINDOW / 4 {
            self.give_credit();
        }
    }

    pub fn give_credit(&mut self) {
        let taken = std::mem::take(&mut self.taken);
        self.send(&Frame::Credit(taken as u32));
    }

    pub fn flush(&mut self) {
        while !self.is_flushed() {
            match self.stream.write(&self.outgoing) {
                Ok(count) => drop(self.outgoing.drain(..count)),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => return,
                // What the peer sent before it closed is still to be read, and reading then finds the end.
                Err(error) if cause_of(&error) == DIED => self.outgoing.clear(),
                Err(error) => self.ended = Some(cause_of(&error)),
            }
        }
    }

    /// Reads some of what has arrived, and returns the failures in it.
    pub fn read(&mut self, buffer: &mut [u8]) -> Vec<Report> {
        match self.stream.read(buffer) {
            Ok(0) => self.ended = Some(DIED),
            Ok(count) => self.incoming.extend_from_slice(&buffer[..count]),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => self.ended = Some(cause_of(&error)),
        }
        let (incoming, mut reports) = (std::mem::take(&mut self.incoming), Vec::new());
        let mut rest = &incoming[..];
        match self.handle_frames(&mut rest, &mut reports) {
            Ok(()) => self.incoming = rest.into(),
            Err(Malformed) => self.ended = Some(GARBLED),
        }
        reports
    }

    fn handle_frames(&mut self, bytes: &mut &[u8], reports: &mut Vec<Report>) -> Result<(), Malformed> {
        while let Some(frame) = Frame::parse(bytes)? {
            match frame {
                Frame::Data(data) if self.data.len() + data.len() > WINDOW => return Err(Malformed),
                Frame::Data(data) => self.data.extend_from_slice(data),
                Frame::Credit(count) => self.sent = self.sent.checked_sub(count as usize).ok_or(Malformed)?,
                Frame::Notice(notice) => self.notice = Some(notice.into()),
                // No rank would tell the user of a failure whose reporter does not exist.
                Frame::Proposal(failure) | Frame::Verdict(failure)
                    if failure.rank.max(failure.reporter) >= self.ranks =>
                {
                    return Err(Malformed);
                }
                Frame::Proposal(failure) => reports.push(Report::Proposal(failure)),
                Frame::Verdict(failure) => reports.push(Report::Verdict(failure)),
                Frame::Leave => self.has_left = true,
            }
        }
        Ok(())
    }
}

fn cause_of(error: &io::Error) -> &'static str {
    if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) { DIED } else { UNREACHABLE }
}
