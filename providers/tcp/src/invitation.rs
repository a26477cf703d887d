//! The blob: where one end listens, and the two secrets by which a caller and it know each other.

use rustix::rand::{GetRandomFlags, getrandom};
use weft_core::{Blob, Error, ErrorKind, Result};

const VERSION: u8 = 1;

pub(crate) type Secret = [u8; 16];

#[derive(Clone, Copy)]
pub(crate) struct Invitation {
    pub port: u16,
    /// What the caller says, and what it must hear back.
    pub knock: Secret,
    pub answer: Secret,
}

impl Invitation {
    pub fn new(port: u16) -> Result<Self> {
        let mut secrets = [Secret::default(); 2];
        // Requests of up to 256 bytes are never cut short.
        rustix::io::retry_on_intr(|| {
            getrandom(secrets.as_flattened_mut(), GetRandomFlags::empty())
        })
        .map_err(|cause| Error::os("drawing a TCP connection's secrets", cause))?;
        Ok(Self { port, knock: secrets[0], answer: secrets[1] })
    }

    pub fn encode(&self) -> Blob {
        let bytes = [&[VERSION][..], &self.port.to_le_bytes(), &self.knock, &self.answer].concat();
        Blob { bytes, descriptors: Vec::new() }
    }

    pub fn decode(blob: &Blob) -> Result<Self> {
        if let [VERSION, low, high, secrets @ ..] = &blob.bytes[..]
            && let (&[knock, answer], []) = secrets.as_chunks()
        {
            return Ok(Self { port: u16::from_le_bytes([*low, *high]), knock, answer });
        }
        let why =
            format!("the peer's TCP blob is not of version {VERSION}; run one release on both");
        Err(Error::new(ErrorKind::Protocol, why))
    }
}
