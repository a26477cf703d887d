use std::{fmt, io, sync::Arc};

/// The result of anything in Weft that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, address or setting is malformed or unknown.
    Invalid,
    /// The provider, device or host cannot do this.
    Unsupported,
    /// A limit of the system or of the configuration was hit.
    Exhausted,
    /// The peer could not be reached. Connecting again may work.
    Unreachable,
    /// A secret, a user or a remote key does not allow this.
    Denied,
    /// The peer exited, closed, vanished or was disconnected.
    PeerLost,
    /// The peer sent something malformed, or speaks another wire version.
    Protocol,
    /// The message was longer than the receive's buffer.
    Truncated,
    /// The operation was cancelled and had no effect.
    Cancelled,
    /// The deadline passed.
    TimedOut,
    /// The endpoint or channel is closed.
    Closed,
    /// Any other failure of the system or the device.
    Io,
}

/// A kind, and a sentence that names the cause and the cure. One word wide and cheap to clone.
///
/// ```
/// use weft_core::{Error, ErrorKind};
/// let error = Error::new(ErrorKind::Exhausted, "8 MiB are locked; raise `ulimit -l`");
/// assert_eq!(error.context("registering").to_string(), "registering: 8 MiB are locked; raise `ulimit -l`");
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Arc<(ErrorKind, String)>);

impl Error {
    /// An error of `kind` that displays as `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new((kind, message.into())))
    }

    /// The failure of a system call while `doing` something, with the cure where one is known.
    #[cold]
    pub fn os(doing: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        const ENFILE: i32 = 23;
        const EMFILE: i32 = 24;
        let cause = cause.into();
        let (kind, cure) = match (cause.raw_os_error(), cause.kind()) {
            (Some(EMFILE), _) => (ErrorKind::Exhausted, "; raise `ulimit -n`"),
            (Some(ENFILE), _) => (ErrorKind::Exhausted, "; raise the sysctl fs.file-max"),
            (_, io::ErrorKind::OutOfMemory | io::ErrorKind::StorageFull) => {
                (ErrorKind::Exhausted, "; free memory, or raise `ulimit -v` or the cgroup's limit")
            }
            (_, io::ErrorKind::PermissionDenied) => (ErrorKind::Denied, ""),
            _ => (ErrorKind::Io, ""),
        };
        Self::new(kind, format!("{doing}: {cause}{cure}"))
    }

    pub(crate) fn lacks(what: &str) -> Self {
        Self::new(ErrorKind::Unsupported, format!("this provider has no {what}"))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    /// The same error, with what was being done in front.
    #[must_use]
    pub fn context(&self, doing: impl fmt::Display) -> Self {
        Self::new(self.kind(), format!("{doing}: {self}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::Invalid => io::ErrorKind::InvalidInput,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::Unreachable => io::ErrorKind::ConnectionRefused,
            ErrorKind::Denied => io::ErrorKind::PermissionDenied,
            ErrorKind::PeerLost => io::ErrorKind::ConnectionReset,
            ErrorKind::Protocol => io::ErrorKind::InvalidData,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::Closed => io::ErrorKind::BrokenPipe,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
