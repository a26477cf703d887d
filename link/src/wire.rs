//! The frames of a control connection: a kind, a count of descriptors, a 16-bit length and a body.
//!
//! ```text
//! dialler: Hello        Sealed(Greeting)                    Message, Ack, Close ...
//! acceptor:     Challenge               Sealed(Greeting)    Message, Ack, Close ...
//! ```
//!
//! By name, a first round under the auth key seals nothing one way and the listener's address the
//! other. The acceptor may answer any step with `Refuse`. `Hello` and `Refuse` keep their layout in
//! every version, so that versions can refuse each other.
//!
//! A connection that starts with `Lifeline` carries nothing else, either way.

use weft_core::Reach;

use crate::{Address, EndpointId};

/// The most bytes in a message.
pub(crate) const MAX_MESSAGE: usize = 32 << 10;
/// The most descriptors with a message.
pub(crate) const MAX_DESCRIPTORS: usize = 8;
/// The most bytes in any other frame, and so the most that a stranger can make us hold.
pub(crate) const MAX_SMALL: usize = 1024;

const HEADER: usize = 4;
const MAGIC: [u8; 4] = *b"WEFT";

const HELLO: u8 = 0xf1;
const CHALLENGE: u8 = 0xf2;
const REFUSE: u8 = 0xf3;
const SEALED: u8 = 0xf4;
const MESSAGE: u8 = 0xf5;
const ACK: u8 = 0xf6;
const CLOSE: u8 = 0xf7;
const LIFELINE: u8 = 0xf8;
const ONE_WAY: u8 = 0xf9;

pub(crate) type Nonce = [u8; 16];

/// Bytes that no peer of this version sends.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Malformed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame<'a> {
    Hello(Hello),
    Challenge(Nonce),
    /// With the acceptor's wire version.
    Refuse(Refusal, u16),
    Sealed(&'a [u8]),
    Message {
        descriptors: u8,
        bytes: &'a [u8],
    },
    /// How many messages the link has received in all.
    Ack(u64),
    /// With the reason.
    Close(&'a [u8]),
    /// As [`Greeting::one_way`], but found out later.
    OneWay,
    Lifeline {
        from: EndpointId,
        ticket: [u8; 32],
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub version: u16,
    /// `None` asks whoever listens at a name.
    pub wanted: Option<EndpointId>,
    pub nonce: Nonce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// This is not the endpoint that was asked for.
    Stranger,
    Version,
    Denied,
    /// The acceptor has no descriptor left.
    Exhausted,
    /// The handshake was dropped to make room. Dial again.
    Busy,
}

/// What each end says of the link that a connection is to carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Greeting {
    pub address: Address,
    pub standing: Standing,
    pub reach: Reach,
    /// The sender knows no way to dial the receiver, which must notice resets and keep a lifeline.
    pub one_way: bool,
    /// Tells this link from earlier and later ones between the same two endpoints.
    pub generation: u64,
    /// Rises with each greeting of an endpoint, so that one that was overtaken is recognised.
    pub serial: u64,
    pub received: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    /// The link has not been up at this end.
    New,
    Up,
    /// Another connection has precedence. Dial again if it does not come through.
    Crossed,
    /// The link has ended at this end.
    Over,
}

impl<'a> Frame<'a> {
    pub fn encode(&self) -> Vec<u8> {
        let frame = |kind: u8, descriptors: u8, parts: &[&[u8]]| {
            let len = parts.iter().map(|part| part.len()).sum::<usize>();
            let mut bytes = Vec::with_capacity(HEADER + len);
            bytes.extend([kind, descriptors]);
            bytes.extend((len as u16).to_le_bytes());
            parts.iter().for_each(|part| bytes.extend_from_slice(part));
            bytes
        };
        match *self {
            Self::Hello(Hello { version, wanted, nonce }) => {
                let wanted = wanted.map_or([0; 16], |id| id.0);
                frame(HELLO, 0, &[&MAGIC, &version.to_le_bytes(), &wanted, &nonce])
            }
            Self::Challenge(nonce) => frame(CHALLENGE, 0, &[&nonce]),
            Self::Refuse(why, version) => frame(REFUSE, 0, &[&[why as u8], &version.to_le_bytes()]),
            Self::Sealed(bytes) => frame(SEALED, 0, &[bytes]),
            Self::Message { descriptors, bytes } => frame(MESSAGE, descriptors, &[bytes]),
            Self::Ack(received) => frame(ACK, 0, &[&received.to_le_bytes()]),
            Self::Close(reason) => frame(CLOSE, 0, &[reason]),
            Self::OneWay => frame(ONE_WAY, 0, &[]),
            Self::Lifeline { from, ticket } => frame(LIFELINE, 0, &[&from.0, &ticket]),
        }
    }

    /// Takes one frame from the front of `input`, if it is all there. Messages are only for a
    /// connection that is `trusted`.
    pub fn decode(input: &mut &'a [u8], trusted: bool) -> Result<Option<Self>, Malformed> {
        let Some((&[kind, descriptors, low, high], rest)) = input.split_first_chunk() else {
            return Ok(None);
        };
        let len = usize::from(u16::from_le_bytes([low, high]));
        let (max_len, max_descriptors) = match kind {
            HELLO | CHALLENGE | REFUSE | SEALED | LIFELINE => (MAX_SMALL, 0),
            ACK | CLOSE | ONE_WAY if trusted => (MAX_SMALL, 0),
            MESSAGE if trusted => (MAX_MESSAGE, MAX_DESCRIPTORS),
            _ => return Err(Malformed),
        };
        if len > max_len || usize::from(descriptors) > max_descriptors {
            return Err(Malformed);
        }
        let Some((bytes, rest)) = rest.split_at_checked(len) else { return Ok(None) };
        *input = rest;
        let mut body = Reader(bytes);
        let frame = match kind {
            HELLO if body.take()? == MAGIC => Self::Hello(Hello {
                version: u16::from_le_bytes(body.take()?),
                wanted: Some(body.take()?).filter(|id| *id != [0; 16]).map(EndpointId),
                nonce: body.take()?,
            }),
            CHALLENGE => Self::Challenge(body.take()?),
            REFUSE => {
                use Refusal::*;
                let why = body.one_of(&[Stranger, Version, Denied, Exhausted, Busy])?;
                Self::Refuse(why, u16::from_le_bytes(body.take()?))
            }
            ACK => Self::Ack(u64::from_le_bytes(body.take()?)),
            ONE_WAY => Self::OneWay,
            LIFELINE => Self::Lifeline { from: EndpointId(body.take()?), ticket: body.take()? },
            SEALED => return Ok(Some(Self::Sealed(bytes))),
            MESSAGE => return Ok(Some(Self::Message { descriptors, bytes })),
            CLOSE => return Ok(Some(Self::Close(bytes))),
            _ => return Err(Malformed),
        };
        body.finish(Some(frame))
    }
}

impl Greeting {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = self.address.to_bytes().to_vec();
        bytes.extend([self.standing as u8, self.reach as u8, self.one_way.into()]);
        for number in [self.generation, self.serial, self.received] {
            bytes.extend(number.to_le_bytes());
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        use Standing::*;
        let mut body = Reader(bytes);
        let greeting = Self {
            address: Address::from_bytes(&body.take::<{ Address::LEN }>()?).or(Err(Malformed))?,
            standing: body.one_of(&[New, Up, Crossed, Over])?,
            reach: body.one_of(&[Reach::Process, Reach::Host, Reach::Network])?,
            one_way: body.one_of(&[false, true])?,
            generation: u64::from_le_bytes(body.take()?),
            serial: u64::from_le_bytes(body.take()?),
            received: u64::from_le_bytes(body.take()?),
        };
        body.finish(greeting)
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (front, rest) = self.0.split_first_chunk().ok_or(Malformed)?;
        self.0 = rest;
        Ok(*front)
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> Result<T, Malformed> {
        let [index] = self.take()?;
        choices.get(usize::from(index)).copied().ok_or(Malformed)
    }

    fn finish<T>(self, value: T) -> Result<T, Malformed> {
        if self.0.is_empty() { Ok(value) } else { Err(Malformed) }
    }
}
