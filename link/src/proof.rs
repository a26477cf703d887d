//! Proving a shared secret without showing it.
//!
//! Both ends hash the secret, the dialler's hello and the acceptor's nonce into a key for this one
//! handshake. Each then seals one message with it. The side is hashed in, so a message cannot be
//! reflected; both nonces are, so it cannot be replayed.

use rustix::{io::retry_on_intr, rand};

use crate::{
    Address,
    wire::{Frame, Hello, Nonce},
};

/// What both ends know beforehand.
#[derive(Clone, Copy)]
pub(crate) struct Secret([u8; 32]);

impl Secret {
    pub fn of_address(address: &Address) -> Self {
        Self(blake3::derive_key("weft link 1 address secret", address.secret()))
    }

    pub fn of_auth_key(key: Option<&str>) -> Self {
        Self(blake3::derive_key("weft link 1 auth key", key.unwrap_or_default().as_bytes()))
    }

    pub fn key(&self, hello: Hello, challenge: &Nonce) -> Key {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        Key(hasher.update(&Frame::Hello(hello).encode()).update(challenge).finalize().into())
    }
}

/// Who sealed a message.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Dialler,
    Acceptor,
}

/// Seals one message from each side.
#[derive(Clone, Copy)]
pub(crate) struct Key([u8; 32]);

impl Key {
    /// Encrypts `plain`, and appends a tag over the result.
    pub fn seal(&self, side: Side, plain: &[u8]) -> Vec<u8> {
        let mut sealed = self.mask(side, plain);
        sealed.extend(self.tag(side, &sealed).as_bytes());
        sealed
    }

    /// `None` unless `side` sealed this with the same key.
    pub fn open(&self, side: Side, sealed: &[u8]) -> Option<Vec<u8>> {
        let (body, tag) = sealed.split_last_chunk::<32>()?;
        // `Hash` compares in constant time.
        (self.tag(side, body) == *tag).then(|| self.mask(side, body))
    }

    fn mask(&self, side: Side, bytes: &[u8]) -> Vec<u8> {
        let mut masked = vec![0; bytes.len()];
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        hasher.update(&[b'm', side as u8]).finalize_xof().fill(&mut masked);
        masked.iter_mut().zip(bytes).for_each(|(mask, byte)| *mask ^= byte);
        masked
    }

    fn tag(&self, side: Side, bytes: &[u8]) -> blake3::Hash {
        blake3::Hasher::new_keyed(&self.0).update(&[b't', side as u8]).update(bytes).finalize()
    }
}

/// Shows that its holder is an end of the link with `generation`, which only ever travels sealed.
pub(crate) fn ticket(generation: u64) -> blake3::Hash {
    blake3::derive_key("weft link 1 lifeline", &generation.to_le_bytes()).into()
}

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let filled = retry_on_intr(|| rand::getrandom(&mut bytes[..], rand::GetRandomFlags::empty()));
    assert_eq!(filled, Ok(N), "getrandom fills requests of up to 256 bytes");
    bytes
}
