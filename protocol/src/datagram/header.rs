//! The two kinds of datagram. Numbers are 64 bits wide and little-endian, so none ever wraps.

/// The bytes in front of each payload.
pub(super) const DATA_LEN: usize = 24;
const ACK_LEN: usize = 40;

const IS_ACK: u64 = 1 << 63;
const URGENT: u64 = 1 << 62;

/// What a payload travels with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Data {
    /// Everything before this number has arrived in the other direction.
    pub next: u64,
    /// Counts transmissions from 1, so that an answer says which copy of a packet it saw.
    pub stamp: u64,
    pub number: u64,
    /// Whether the sender waits for the acknowledgement.
    pub urgent: bool,
}

/// An acknowledgement on its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Ack {
    /// Everything before this number has arrived.
    pub next: u64,
    /// The highest stamp that has arrived.
    pub echo: u64,
    /// Bit `i` says that `next + i` has arrived.
    pub early: u128,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Datagram<'a> {
    Data(Data, &'a [u8]),
    Ack(Ack),
}

fn join<const WORDS: usize, const BYTES: usize>(words: [u64; WORDS]) -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    bytes.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
    bytes
}

impl Data {
    pub fn encode(self) -> [u8; DATA_LEN] {
        join([self.number | if self.urgent { URGENT } else { 0 }, self.next, self.stamp])
    }
}

impl Ack {
    pub fn encode(self) -> [u8; ACK_LEN] {
        join([IS_ACK, self.next, self.echo, self.early as u64, (self.early >> 64) as u64])
    }
}

impl<'a> Datagram<'a> {
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (head, rest) = bytes.split_first_chunk::<DATA_LEN>()?;
        let words = head.as_chunks().0;
        let [first, next, stamp] = [0, 1, 2].map(|index| u64::from_le_bytes(words[index]));
        if first == IS_ACK {
            let early = u128::from_le_bytes(rest.try_into().ok()?);
            return Some(Self::Ack(Ack { next, echo: stamp, early }));
        }
        let data = Data { next, stamp, number: first & !URGENT, urgent: first & URGENT != 0 };
        (!rest.is_empty()).then_some(Self::Data(data, rest))
    }
}
