//! Telling a path that swallows packets from a peer that does not read.
//!
//! `TCP_USER_TIMEOUT` cannot: it also ends a connection whose window stays shut. But the kernel of a
//! stopped peer still answers, and `TCP_INFO` shows whether it does.

use std::{mem, os::fd::AsRawFd, time::Duration};

use crate::socket::Socket;

pub(crate) const CHECK_EVERY: Duration = Duration::from_secs(1);
/// So many checks in a row must find a stream unanswered before it counts as broken.
pub(crate) const STRIKES: u8 = 3;

pub(crate) enum Health {
    /// Everything that was written has been acknowledged.
    Drained,
    Answering,
    Unanswered,
}

pub(crate) fn check(socket: &Socket) -> Health {
    let (fd, mut queued) = (socket.as_raw_fd(), 0 as libc::c_int);
    // SAFETY: `tcp_info` is plain integers, and each call writes no more than the size it is given.
    let info = unsafe {
        let mut info: libc::tcp_info = mem::zeroed();
        let mut len = size_of_val(&info) as libc::socklen_t;
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len);
        libc::ioctl(fd, libc::TIOCOUTQ, &mut queued);
        info
    };
    // Both times are milliseconds ago. One window probe may just be on its way.
    let resent = info.tcpi_retransmits > 0 && info.tcpi_last_data_sent < info.tcpi_last_ack_recv;
    let silent = u128::from(info.tcpi_last_ack_recv) >= CHECK_EVERY.as_millis() / 2;
    match queued {
        0 => Health::Drained,
        _ if silent && (resent || info.tcpi_probes > 1) => Health::Unanswered,
        _ => Health::Answering,
    }
}
