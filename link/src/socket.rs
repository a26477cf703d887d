//! Opening sockets, and asking the kernel about them.

use std::{
    fmt, fs, io, mem,
    net::{IpAddr, SocketAddr},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::{
    io::{Errno, Result},
    net::{self, AddressFamily, SocketAddrAny, SocketAddrUnix, SocketFlags, SocketType, sockopt},
    process,
};
use weft_core::{Error, ErrorKind, Reach};

use crate::{EndpointId, fork::PrivateFd};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The shortest idle time that the kernel takes.
pub(crate) const QUICK_KEEPALIVE: Duration = Duration::from_secs(1);

/// Somewhere that a socket listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// An endpoint's own Unix socket, which leaves no file behind.
    Abstract(EndpointId),
    Path(PathBuf),
    Tcp(SocketAddr),
}

impl Place {
    pub fn path(path: &Path) -> weft_core::Result<Self> {
        let len = path.as_os_str().len();
        if len > 107 {
            let message = format!(
                "the socket path has {len} bytes and the limit is 107; use a shorter or relative one"
            );
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        Ok(Self::Path(path.into()))
    }

    pub fn is_tcp(&self) -> bool {
        matches!(self, Self::Tcp(_))
    }

    fn address(&self) -> Result<SocketAddrAny> {
        Ok(match self {
            Self::Abstract(id) => {
                let name = format!("weft-{}", hex::encode(id.0));
                SocketAddrUnix::new_abstract_name(name.as_bytes())?.into()
            }
            Self::Path(path) => SocketAddrUnix::new(path)?.into(),
            Self::Tcp(address) => (*address).into(),
        })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Abstract(_) => f.write_str("its socket on this host"),
            Self::Path(path) => write!(f, "{path:?}"),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}

/// A non-blocking stream socket.
pub(crate) struct Socket {
    fd: PrivateFd,
    pub tcp: bool,
}

impl Socket {
    fn open(family: AddressFamily) -> Result<Self> {
        let fd = PrivateFd::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))?;
        Ok(Self { fd, tcp: family != AddressFamily::UNIX })
    }

    /// Starts to connect. Over TCP, the first write or read tells how it went.
    pub fn connect(place: &Place, peer_timeout: Duration) -> Result<Self> {
        let address = place.address()?;
        let socket = Self::open(address.address_family())?;
        socket.keep_alive(peer_timeout)?;
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(errno) => Err(errno),
        }
    }

    pub fn listen(place: &Place, peer_timeout: Duration) -> Result<Self> {
        let address = place.address()?;
        let socket = Self::open(address.address_family())?;
        // Accepted sockets inherit the options.
        socket.keep_alive(peer_timeout)?;
        if let Place::Tcp(address) = place {
            sockopt::set_socket_reuseaddr(&socket, true)?;
            if address.is_ipv6() {
                sockopt::set_ipv6_v6only(&socket, false)?;
            }
        }
        net::bind(&socket, &address)?;
        // The kernel lowers this to net.core.somaxconn.
        net::listen(&socket, i32::MAX)?;
        Ok(socket)
    }

    pub fn accept(&self) -> Result<Self> {
        Ok(Self { fd: PrivateFd::open(|| net::accept_with(self, FLAGS))?, tcp: self.tcp })
    }

    /// Has the kernel watch the other host. Its kernel answers even if the process is stopped.
    fn keep_alive(&self, peer_timeout: Duration) -> Result<()> {
        if !self.tcp {
            return Ok(());
        }
        let limit = silence_limit(peer_timeout).as_millis().clamp(1, i32::MAX as u128);
        sockopt::set_tcp_nodelay(self, true)?;
        sockopt::set_socket_keepalive(self, true)?;
        sockopt::set_tcp_keepidle(self, whole_seconds(peer_timeout / 6))?;
        sockopt::set_tcp_keepintvl(self, probe_interval(peer_timeout))?;
        sockopt::set_tcp_user_timeout(self, limit as u32)
    }

    /// Has the kernel soon find out about a reset that only the other end saw.
    pub fn quicken_keepalive(&self) {
        let _ = sockopt::set_tcp_keepidle(self, QUICK_KEEPALIVE);
    }

    /// For how long the other host has said nothing, if it owes an acknowledgement.
    pub fn silence(&self) -> Option<Duration> {
        let mut unacknowledged: libc::c_int = 0;
        // SAFETY: this request writes one int.
        unsafe { libc::ioctl(self.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut unacknowledged) };
        // SAFETY: `tcp_info` is all integers.
        let info: libc::tcp_info = unsafe { self.option(libc::IPPROTO_TCP, libc::TCP_INFO) }?;
        let millis = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
        (unacknowledged > 0).then(|| Duration::from_millis(millis.into()))
    }

    /// How near the other end is, by the kernel's word.
    pub fn reach(&self) -> Reach {
        // SAFETY: `ucred` is all integers.
        let peer = unsafe { self.option::<libc::ucred>(libc::SOL_SOCKET, libc::SO_PEERCRED) };
        match peer.filter(|peer| !self.tcp && peer.uid == process::geteuid().as_raw()) {
            Some(peer) if peer.pid as u32 == std::process::id() => Reach::Process,
            Some(_) => Reach::Host,
            None => Reach::Network,
        }
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        net::getsockname(self).ok()?.try_into().ok()
    }

    pub fn peer_ip(&self) -> Option<IpAddr> {
        let address = SocketAddr::try_from(net::getpeername(self).ok()??).ok()?;
        Some(address.ip().to_canonical())
    }

    /// # Safety
    /// Any bytes are a valid `T`.
    unsafe fn option<T>(&self, level: i32, name: i32) -> Option<T> {
        let mut len = size_of::<T>() as libc::socklen_t;
        // SAFETY: the kernel writes at most `len` bytes, and the caller vouches for them.
        unsafe {
            let mut value: T = mem::zeroed();
            let fd = self.as_fd().as_raw_fd();
            (libc::getsockopt(fd, level, name, (&raw mut value).cast(), &mut len) == 0)
                .then_some(value)
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // `posix_spawn` runs no fork handler, so a child may hold a copy until it calls exec.
        if !self.fd.is_inherited() {
            let _ = net::shutdown(&self.fd, net::Shutdown::Both);
        }
    }
}

/// The silence after which a host is given up. The kernel looks only when a probe is due, and its
/// timers may be an eighth late, so this leaves room for both within `peer_timeout`.
pub(crate) fn silence_limit(peer_timeout: Duration) -> Duration {
    (peer_timeout / 8 * 7).saturating_sub(probe_interval(peer_timeout)).max(peer_timeout / 2)
}

fn probe_interval(peer_timeout: Duration) -> Duration {
    whole_seconds(peer_timeout / 30)
}

/// Within the range of the keepalive options.
fn whole_seconds(time: Duration) -> Duration {
    Duration::from_secs(time.as_secs().clamp(1, 32767))
}

/// The file of a listening socket, removed on drop.
pub(crate) struct SocketFile {
    path: PathBuf,
    identity: (u64, u64),
    owner: u32,
}

impl SocketFile {
    /// Listens at `path`, replacing a socket on which nothing listens any more.
    pub fn listen(path: &Path) -> io::Result<(Socket, Self)> {
        let place = Place::Path(path.into());
        let socket = match Socket::listen(&place, Duration::ZERO) {
            Err(Errno::ADDRINUSE) => {
                if !fs::symlink_metadata(path)?.file_type().is_socket() {
                    return Err(io::Error::other(
                        "it exists and is not a socket; use another path",
                    ));
                }
                if !matches!(Socket::connect(&place, Duration::ZERO), Err(Errno::CONNREFUSED)) {
                    return Err(Errno::ADDRINUSE.into());
                }
                fs::remove_file(path)?;
                Socket::listen(&place, Duration::ZERO)?
            }
            other => other?,
        };
        let (path, identity) = (std::path::absolute(path)?, identity(path)?);
        Ok((socket, Self { path, identity, owner: std::process::id() }))
    }
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|file| (file.dev(), file.ino()))
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.owner == std::process::id() && identity(&self.path).ok() == Some(self.identity) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
