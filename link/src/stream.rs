//! A socket with its queues of bytes and descriptors.

use std::{
    collections::VecDeque,
    io::{IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
};

use rustix::{
    io::{Errno, retry_on_intr},
    net::{
        self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    },
};
use weft_core::Blob;

use crate::{socket::Socket, wire::MAX_DESCRIPTORS};

const CONTROL: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

/// How a stream ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    /// The other end closed its socket, or exited.
    Closed,
    /// By the other host or by something on the way.
    Reset,
    Failed(Errno),
}

impl From<Errno> for End {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::PIPE => Self::Closed,
            Errno::CONNRESET | Errno::CONNABORTED => Self::Reset,
            _ => Self::Failed(errno),
        }
    }
}

/// What a flush leaves to wait for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flushed {
    Done,
    Full,
    /// The kernel lacks memory or has too many descriptors in flight. No event says when that ends.
    Stalled,
}

pub(crate) struct Stream {
    pub socket: Socket,
    /// The start of a frame whose end has not arrived.
    pub input: Vec<u8>,
    pub descriptors: VecDeque<OwnedFd>,
    /// The kernel dropped descriptors that did not fit in our table.
    pub lost_descriptors: bool,
    /// The kernel has taken bytes, so the other host has accepted the connection.
    pub connected: bool,
    output: VecDeque<Blob>,
    written: usize,
    /// Kept for the reader, which first gets what the other end had sent.
    write_error: Option<Errno>,
}

impl Stream {
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            input: Vec::new(),
            descriptors: VecDeque::new(),
            lost_descriptors: false,
            connected: false,
            output: VecDeque::new(),
            written: 0,
            write_error: None,
        }
    }

    pub fn push(&mut self, bytes: Vec<u8>, descriptors: Vec<OwnedFd>) {
        if self.write_error.is_none() {
            self.output.push_back(Blob { bytes, descriptors });
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.output.is_empty()
    }

    /// True if it holds more descriptors than the `partial` frame can claim.
    pub fn hoards_descriptors(&self, partial: &[u8]) -> bool {
        self.descriptors.len() > if partial.is_empty() { 0 } else { MAX_DESCRIPTORS }
    }

    pub fn flush(&mut self) -> Flushed {
        while let Some(frame) = self.output.front_mut() {
            match retry_on_intr(|| send(&self.socket, frame, self.written)) {
                Ok(len) => {
                    self.connected = true;
                    frame.descriptors.clear();
                    self.written += len;
                    if self.written == frame.bytes.len() {
                        self.written = 0;
                        self.output.pop_front();
                    }
                }
                Err(Errno::AGAIN) => return Flushed::Full,
                Err(Errno::TOOMANYREFS | Errno::NOBUFS | Errno::NOMEM) => return Flushed::Stalled,
                Err(errno) => {
                    self.write_error = Some(errno);
                    self.output.clear();
                    // Makes sure that the reader wakes and comes to the end.
                    let _ = net::shutdown(&self.socket, net::Shutdown::Read);
                }
            }
        }
        Flushed::Done
    }

    /// Appends to `input` what one read gives, which may be nothing.
    pub fn fill(&mut self, take_descriptors: bool) -> Result<(), End> {
        let mut bytes = [0; 8192];
        let mut space = [MaybeUninit::uninit(); CONTROL];
        let space = if take_descriptors { &mut space[..] } else { &mut [] };
        let mut control = RecvAncillaryBuffer::new(space);
        let received = retry_on_intr(|| {
            let buffers = &mut [IoSliceMut::new(&mut bytes)];
            net::recvmsg(&self.socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)
        });
        match (received, self.write_error) {
            (Ok(received), _) if received.bytes > 0 => {
                self.lost_descriptors |= received.flags.contains(ReturnFlags::CTRUNC);
                for message in control.drain() {
                    if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                        self.descriptors.extend(descriptors);
                    }
                }
                self.input.extend_from_slice(&bytes[..received.bytes]);
                Ok(())
            }
            (_, Some(errno)) => Err(errno.into()),
            (Err(Errno::AGAIN), None) => Ok(()),
            (Err(errno), None) => Err(errno.into()),
            (Ok(_), None) => Err(End::Closed),
        }
    }
}

fn send(socket: &Socket, frame: &Blob, from: usize) -> rustix::io::Result<usize> {
    let descriptors: Vec<_> = frame.descriptors.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); CONTROL];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
    }
    net::sendmsg(socket, &[IoSlice::new(&frame.bytes[from..])], &mut control, SendFlags::NOSIGNAL)
}
