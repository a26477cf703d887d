//! A connection's one descriptor. It wakes the peer, carries heap segments, and tells of an exit.

use std::{
    io::{IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    cmsg_space,
    io::Errno,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
    },
};
use weft_core::{Error, Result};

const QUIETLY: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// One end of a socket pair. Each message is one byte, with or without a file.
pub struct Socket(pub OwnedFd);

impl Socket {
    /// This end, and the peer's.
    pub fn pair() -> Result<(Self, OwnedFd)> {
        net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
            .map(|(ours, theirs)| (Self(ours), theirs))
            .map_err(|cause| Error::os("creating a socket pair", cause))
    }

    /// Makes the peer's end readable. If that fails, it is readable already or closed.
    pub fn wake(&self) {
        let _ = net::send(&self.0, &[0], QUIETLY);
    }

    /// Hands over segment `number`. False if the system has no room for it now.
    pub fn pass(&self, number: u8, file: BorrowedFd<'_>) -> bool {
        let (mut space, files) = ([MaybeUninit::uninit(); cmsg_space!(ScmRights(1))], [file]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(&self.0, &[IoSlice::new(&[number])], &mut control, QUIETLY).is_ok()
    }

    /// Reads all that has arrived, and hands each segment to `adopt`. False if the peer's end is closed.
    pub fn drain(&self, mut adopt: impl FnMut(u8, OwnedFd)) -> bool {
        loop {
            let (mut space, mut number) = ([MaybeUninit::uninit(); cmsg_space!(ScmRights(1))], [0]);
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            match net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut number)], &mut control, flags) {
                Ok(message) if message.bytes == 0 => return false,
                // A reset is reported once, ahead of the messages that are still queued.
                Ok(_) | Err(Errno::INTR | Errno::CONNRESET) => {}
                Err(_) => return true,
            }
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(files) = message {
                    files.for_each(|file| adopt(number[0], file));
                }
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
