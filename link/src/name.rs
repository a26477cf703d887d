//! Places that people can type.

use std::{
    fmt,
    net::{SocketAddr, ToSocketAddrs},
    path::PathBuf,
    str::FromStr,
};

use weft_core::{Error, ErrorKind, Result};

/// A place to listen or connect: `host:port`, or the path of a Unix socket.
///
/// Text is a path if it holds a `/` or ends in `.sock`.
///
/// ```
/// use weft_link::Name;
/// assert_eq!("[::1]:7000".parse::<Name>()?, Name::Tcp { host: "::1".into(), port: 7000 });
/// assert_eq!("/run/kv".parse::<Name>()?, Name::Path("/run/kv".into()));
/// # Ok::<(), weft_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Name {
    /// A TCP port.
    Tcp {
        /// A DNS name, or an IP address without brackets.
        host: String,
        /// Listening at 0 takes a free port.
        port: u16,
    },
    /// A Unix socket, at a path of at most 107 bytes.
    Path(PathBuf),
}

/// Asks the system's resolver, which may block.
pub(crate) fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    (host, port).to_socket_addrs().map(Iterator::collect).map_err(|cause| {
        let message = format!("{host:?}: {cause}; check the name, or give an IP address");
        Error::new(ErrorKind::Unreachable, message)
    })
}

impl From<SocketAddr> for Name {
    fn from(address: SocketAddr) -> Self {
        let host = match address {
            SocketAddr::V6(v6) if v6.scope_id() != 0 => format!("{}%{}", v6.ip(), v6.scope_id()),
            _ => address.ip().to_string(),
        };
        Self::Tcp { host, port: address.port() }
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let bad = |why: &str| {
            let message = format!(
                "{text:?} is not a name: {why}; write host:port, [IPv6]:port or a path such as ./weft.sock"
            );
            Error::new(ErrorKind::Invalid, message)
        };
        if text.contains(char::is_control) {
            return Err(bad("it holds a control character"));
        }
        if text.contains("://") {
            return Err(bad("it is a URL"));
        }
        if text.contains('/') || text.ends_with(".sock") {
            return Ok(Self::Path(text.into()));
        }
        let (host, port) = text.rsplit_once(':').ok_or_else(|| bad("it has no port"))?;
        let port = port.parse().map_err(|_| bad("the port is not a number from 0 to 65535"))?;
        let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(host) => host,
            None if host.contains(':') => return Err(bad("an IPv6 address needs brackets")),
            None => host,
        };
        if host.is_empty() {
            return Err(bad("it has no host (0.0.0.0 listens on every interface)"));
        }
        if host.contains(|c: char| c.is_whitespace() || "[]".contains(c)) {
            return Err(bad("the host holds a space or a bracket"));
        }
        Ok(Self::Tcp { host: host.into(), port })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Path(path) => match path.to_string_lossy() {
                text if text.contains('/') || text.ends_with(".sock") => f.write_str(&text),
                text => write!(f, "./{text}"),
            },
        }
    }
}
