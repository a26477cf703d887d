//! Settings.

use std::{fmt, net::IpAddr, time::Duration};

/// How an endpoint meets its peers.
#[derive(Clone)]
pub struct Options {
    /// Peers with another number refuse each other.
    pub wire_version: u16,
    /// How long a host may stay silent before it counts as vanished. The kernel needs at least 2 s.
    pub peer_timeout: Duration,
    /// What both ends of a connection by name must know.
    pub auth_key: Option<String>,
    /// Allows listening at a name beyond loopback without a key.
    pub allow_unauthenticated: bool,
    /// If false, no TCP port is opened unless [`listen`](crate::Links::listen) names one.
    pub network: bool,
    /// The IP address to listen on, rather than all of them.
    pub bind: Option<IpAddr>,
    /// At most two IP addresses for peers to try, in order. If empty, they are chosen.
    pub advertise: Vec<IpAddr>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            wire_version: 1,
            peer_timeout: Duration::from_secs(30),
            auth_key: None,
            allow_unauthenticated: false,
            network: true,
            bind: None,
            advertise: Vec::new(),
        }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("wire_version", &self.wire_version)
            .field("peer_timeout", &self.peer_timeout)
            .field("auth_key", &self.auth_key.as_ref().map(|_| "hidden"))
            .field("allow_unauthenticated", &self.allow_unauthenticated)
            .field("network", &self.network)
            .field("bind", &self.bind)
            .field("advertise", &self.advertise)
            .finish()
    }
}
