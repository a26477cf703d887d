//! The 64 bytes that find an endpoint and admit their holder to it.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
    ops::Range,
    str::FromStr,
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use weft_core::{Error, ErrorKind, Result};

use crate::host::HostId;

const FORMAT: u8 = 1;
const PORT: Range<usize> = 2..4;
const HOST: Range<usize> = 4..12;
const SECRET: Range<usize> = 12..28;
const IPS: Range<usize> = 28..60;
const CHECKSUM: Range<usize> = 60..64;

/// Names one endpoint for its lifetime. It is a hash of the secret, so it may be shown, and nobody
/// can claim it without the secret.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EndpointId(pub(crate) [u8; 16]);

impl fmt::Display for EndpointId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(&self.0[..6]))
    }
}

impl fmt::Debug for EndpointId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Where an endpoint is, and the secret that it asks of its peers. Treat it as a password:
/// `Display` and `serde` write all of it, and `Debug` leaves the secret out.
///
/// ```
/// use weft_link::{Address, Links, Options};
/// let address = Links::open(Options::default())?.address();
/// assert_eq!(address.to_string().parse::<Address>()?, address);
/// assert_eq!(Address::from_bytes(&address.to_bytes())?, address);
/// # Ok::<(), weft_core::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address([u8; Self::LEN]);

impl Address {
    /// The length in bytes.
    pub const LEN: usize = 64;

    pub(crate) fn new(host: HostId, secret: [u8; 16], port: u16, ips: &[IpAddr]) -> Self {
        let mut bytes = [0; Self::LEN];
        bytes[0] = FORMAT;
        bytes[PORT].copy_from_slice(&port.to_le_bytes());
        bytes[HOST].copy_from_slice(&host.0);
        bytes[SECRET].copy_from_slice(&secret);
        for (room, ip) in bytes[IPS].chunks_mut(16).zip(ips) {
            room.copy_from_slice(&match ip {
                IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
                IpAddr::V6(ip) => ip.octets(),
            });
        }
        let sum = checksum(&bytes);
        bytes[CHECKSUM].copy_from_slice(&sum);
        Self(bytes)
    }

    /// The form that [`from_bytes`](Self::from_bytes) reads, the same on every architecture.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        self.0
    }

    /// Reads an address, refusing one that was cut short or altered.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let bytes: [u8; Self::LEN] = bytes
            .try_into()
            .map_err(|_| malformed(format_args!("it has {} bytes, not 64", bytes.len())))?;
        if bytes[CHECKSUM] != checksum(&bytes) {
            return Err(malformed("its checksum is wrong"));
        }
        if bytes[0] != FORMAT {
            let message = format!(
                "the address has format {}, not {FORMAT}; run one version of Weft at both ends",
                bytes[0]
            );
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        Ok(Self(bytes))
    }

    /// The endpoint that this address leads to.
    pub fn endpoint(&self) -> EndpointId {
        EndpointId(array(&blake3::derive_key("weft link 1 endpoint id", self.secret())))
    }

    pub(crate) fn secret(&self) -> &[u8] {
        &self.0[SECRET]
    }

    pub(crate) fn host(&self) -> HostId {
        HostId(array(&self.0[HOST]))
    }

    /// Zero if the endpoint has no TCP listener.
    pub(crate) fn port(&self) -> u16 {
        u16::from_le_bytes(array(&self.0[PORT]))
    }

    pub(crate) fn ips(&self) -> impl Iterator<Item = IpAddr> {
        let ips = self.0[IPS].chunks(16).map(|bytes| Ipv6Addr::from(array::<16>(bytes)));
        ips.filter(|ip| !ip.is_unspecified()).map(|ip| ip.to_canonical())
    }
}

/// The first `N` of `bytes`.
pub(crate) fn array<const N: usize>(bytes: &[u8]) -> [u8; N] {
    *bytes.first_chunk().expect("the caller has at least N bytes")
}

fn checksum(bytes: &[u8; Address::LEN]) -> [u8; 4] {
    array(blake3::hash(&bytes[..CHECKSUM.start]).as_bytes())
}

fn malformed(why: impl fmt::Display) -> Error {
    let message = format!("malformed address: {why}; copy all of the peer's address, unchanged");
    Error::new(ErrorKind::Invalid, message)
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Address")
            .field("endpoint", &self.endpoint())
            .field("ips", &self.ips().collect::<Vec<_>>())
            .field("port", &self.port())
            .finish_non_exhaustive()
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut bytes = [0; Self::LEN];
        hex::decode_to_slice(text.trim(), &mut bytes)
            .map_err(|_| malformed("it is not 128 hexadecimal digits"))?;
        Self::from_bytes(&bytes)
    }
}

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            serializer.serialize_bytes(&self.0)
        }
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            deserializer.deserialize_str(TextOrBytes)
        } else {
            deserializer.deserialize_bytes(TextOrBytes)
        }
    }
}

struct TextOrBytes;

impl de::Visitor<'_> for TextOrBytes {
    type Value = Address;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a Weft address")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Address, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Address, E> {
        Address::from_bytes(bytes).map_err(E::custom)
    }
}
