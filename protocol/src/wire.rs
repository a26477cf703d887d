//! The wire format.
//!
//! Each direction between two peers is a numbered sequence of frames. A frame is a head and a body.
//! The head starts a packet; the body fills that packet and as many bare packets as it needs. Since
//! the numbers count frames and not packets, the sequence can resume on a provider of any packet size.

use weft_core::RemoteSpan;

use crate::{
    Atomic, OpId, Tag,
    codec::{Field, record, variants},
    remote::{Invitation, Refusal},
};

/// Peers of different versions refuse each other.
pub const WIRE_VERSION: u16 = 1;

/// The longest body of a frame.
pub(crate) const MAX_BODY: usize = 1 << 20;

/// A provider's name for some memory, which holds only for one generation of the path.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Exported {
    pub span: RemoteSpan,
    pub generation: u32,
}
record!(Exported { span, generation });

/// One piece of a remote read or write. `extent` is where the whole operation ends, so that a
/// target refuses all of its pieces or none.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub op: OpId,
    pub key: u64,
    pub offset: u64,
    pub extent: u64,
}
record!(Piece { op, key, offset, extent });

variants! {
    #[derive(Clone, Copy, Debug)]
    pub(crate) enum Frame {
        /// A whole message, in the body.
        1 Eager { tag: Tag },
        /// A message whose bytes stay with the sender until it is matched. With no `source`, the body
        /// may be the first of them, which are dropped unless it matches at once.
        2 Announce { tag: Tag, len: usize, send: OpId, source: Option<Exported> },
        /// Asks for bytes `start..end` of an announced message. Unless it is `last`, `Finish` follows.
        3 Clear { send: OpId, receive: OpId, start: usize, end: usize, target: Option<Exported>, last: bool },
        /// Bytes of a message or of a remote read, in the body. `total` is a channel message's length.
        4 Data { op: OpId, offset: usize, total: usize },
        /// So many more bytes have been written into a receive's buffer.
        5 Wrote { receive: OpId, len: usize },
        /// The receiver is done with the sender's buffer.
        6 Finish { send: OpId },
        /// Asks to withdraw a message. `held` says that it was only ever offered.
        7 Cancel { send: OpId, held: bool },
        8 Cancelled { send: OpId },

        /// More credit.
        10 Grant { bytes: usize },
        /// The sender needs this much credit at once, and may be `holding` messages for lack of it.
        11 Blocked { need: usize, holding: bool },
        /// Asks for the unspent credit above `keep` back.
        12 Reclaim { keep: usize },
        13 Release { bytes: usize },
        /// Asks for envelopes of held messages from a position on. The body may list selectors.
        14 Seek { from: u64, attended: bool },
        15 Offer { tag: Tag, len: usize, send: OpId },
        /// Ends the answer to `Seek`. Held messages go on from `next` to `end`.
        16 Offered { next: u64, end: u64 },
        /// An offered message has been matched, and now counts as announced.
        17 Take { send: OpId },
        18 Taken { send: OpId },

        /// Writes the body to exposed memory. The last piece gets an `Outcome`.
        20 Put { piece: Piece, last: bool },
        /// Asks for exposed memory as `Data` at `local`, and then an `Outcome`.
        21 Get { piece: Piece, len: usize, local: usize },
        22 Modify { op: OpId, key: u64, offset: u64, atomic: Atomic },
        23 Outcome { op: OpId, refusal: Option<Refusal>, value: Option<u64> },
        /// Asks for direct access to exposed memory.
        24 Borrow { key: u64 },
        /// No rights mean that the key is unknown.
        25 Lend { key: u64, len: usize, rights: u8, direct: Option<Exported> },
        26 Recall { key: u64 },
        27 Return { key: u64 },
        /// Gets an `Outcome` only if the target takes up the invitation.
        28 Help { invitation: Invitation },

        /// Opens a channel. The body is a lane's blob, if one is offered on this generation of the
        /// path. Here and below, `channel` is the sender's own id for it.
        30 Open { channel: u64, number: u64, largest: usize, lane: Option<u32> },
        /// Both ends are open, and this one has or has not connected its lane.
        31 Join { channel: u64, lane: bool },
        /// A receive is posted on an emulated channel.
        32 Ready { channel: u64, receive: OpId },
        /// The lane has stopped, after so many messages had landed.
        33 Halted { channel: u64, received: u64 },
        34 Shut { channel: u64 },

        /// Nothing. It is sent for its acknowledgement.
        40 Ping {},
        // The rest have no numbers, and are never replayed.
        /// So many frames have arrived whole. Another frame may start in the same packet.
        41 Ack { frames: u64 },
        /// The leader's first packet on a new connection.
        42 Knock {},
        /// Each side's position: whole frames, and the body bytes of one that was cut short.
        43 Resume { frames: u64, partial: Option<usize> },
    }
}

impl Frame {
    /// Whether nothing is lost if the peer leaves without seeing it.
    pub fn is_incidental(&self) -> bool {
        use Frame::*;
        let credit =
            matches!(self, Grant { .. } | Blocked { .. } | Reclaim { .. } | Release { .. });
        let seeking = matches!(self, Seek { .. } | Offer { .. } | Offered { .. } | Taken { .. });
        let lending = matches!(self, Borrow { .. } | Lend { .. } | Recall { .. } | Return { .. });
        credit
            || seeking
            || lending
            || matches!(self, Ping {} | Help { .. } | Ready { .. } | Join { .. } | Shut { .. })
    }
}

/// What precedes the frame in every head.
#[derive(Clone, Copy)]
pub(crate) struct Prefix {
    /// The sender waits for this frame's acknowledgement.
    pub urgent: bool,
    pub body: u32,
}
record!(Prefix { urgent, body });

/// An encoded prefix and frame.
#[derive(Clone, Copy)]
pub(crate) struct Head {
    bytes: [u8; Self::MAX],
    len: u8,
}

impl Head {
    /// The longest head, behind an acknowledgement.
    pub const MAX: usize = 103;

    pub fn new(frame: &Frame, body: usize, urgent: bool) -> Self {
        let mut bytes = [0; Self::MAX];
        let mut room = &mut bytes[..];
        Prefix { urgent, body: body as u32 }.put(&mut room);
        frame.put(&mut room);
        let len = (Self::MAX - room.len()) as u8;
        Self { bytes, len }
    }

    pub fn copy_of(head: &[u8]) -> Self {
        let mut bytes = [0; Self::MAX];
        bytes[..head.len()].copy_from_slice(head);
        Self { bytes, len: head.len() as u8 }
    }

    /// The head of `ack`, and then this one.
    pub fn behind(&self, ack: &Frame) -> Self {
        let mut both = Self::new(ack, 0, false);
        both.bytes[both.len.into()..][..self.len.into()].copy_from_slice(self.as_slice());
        both.len += self.len;
        both
    }

    pub fn as_slice(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

/// [`Frame::Eager`] as whole words, for the path that small messages take.
pub(crate) mod eager {
    use crate::{Space, Tag};

    const KIND: u8 = 1;
    const ANNOUNCE: u8 = 2;
    /// The length of a head without user data.
    pub const SHORT_HEAD: usize = 16;

    #[inline]
    pub fn head_len(tag: Tag) -> usize {
        SHORT_HEAD + if tag.data.is_some() { 8 } else { 0 }
    }

    #[inline(always)]
    pub fn put(head: &mut [u8], tag: Tag, body: usize) {
        let kind =
            u64::from(KIND) | u64::from(tag.space.0) << 8 | u64::from(tag.data.is_some()) << 16;
        head[..8].copy_from_slice(&((body as u64) << 8 | kind << 40).to_le_bytes());
        head[8..16].copy_from_slice(&tag.bits.to_le_bytes());
        if let Some(data) = tag.data {
            head[16..24].copy_from_slice(&data.to_le_bytes());
        }
    }

    /// The space of the message, eager or announced, that `packet` seems to start.
    #[inline]
    pub fn space(packet: &[u8]) -> Option<Space> {
        let [.., kind, space, _] = *packet.first_chunk::<8>()?;
        matches!(kind, KIND | ANNOUNCE).then_some(Space(space))
    }

    /// The tag and the body of `packet`, if it is a whole eager message that is not urgent.
    #[inline(always)]
    pub fn plain(packet: &[u8]) -> Option<(Tag, &[u8])> {
        let (head, mut body) = packet.split_first_chunk::<SHORT_HEAD>()?;
        let first = u64::from_le_bytes(*head.first_chunk()?);
        let mut tag =
            Tag::new(u64::from_le_bytes(*head.last_chunk()?)).in_space(Space((first >> 48) as u8));
        if first >> 56 != 0 {
            let (data, rest) = body.split_first_chunk()?;
            (tag.data, body) = (Some(u64::from_le_bytes(*data)), rest);
        }
        let expected = (body.len() as u64) << 8 | u64::from(KIND) << 40;
        if first << 16 == expected << 16 { Some((tag, body)) } else { None }
    }
}

variants! {
    /// What peers say over their control connection.
    #[derive(Debug)]
    pub(crate) enum Control {
        /// The providers that this side allows, best first, and the largest eager message that it takes.
        1 Hello { providers: Vec<String>, eager_limit: usize },
        /// The leader proposes a new connection.
        2 Propose { generation: u32, provider: String, terms: Terms },
        3 Accept { generation: u32, terms: Terms },
        /// A `lasting` refusal would come again if the leader retried at once.
        4 Refuse { generation: u32, reason: String, lasting: bool },
        /// The follower has lost its connection.
        5 Broken { generation: u32 },
        /// The last word: so many frames had arrived.
        6 Goodbye { frames: u64 },
    }
}

/// One side's half of a new connection.
#[derive(Debug)]
pub(crate) struct Terms {
    pub packet: usize,
    pub resilient: bool,
    pub blob: Vec<u8>,
}
record!(Terms { packet, resilient, blob });

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Space;

    #[test]
    fn the_eager_shortcut_is_the_general_encoding() {
        for tag in [Tag::new(0x0102_0304_0506_0708), Tag::new(7).with_data(9).in_space(Space(200))]
        {
            let mut head = vec![0; eager::head_len(tag)];
            eager::put(&mut head, tag, 0x0a_0b0c);
            assert_eq!(head, Head::new(&Frame::Eager { tag }, 0x0a_0b0c, false).as_slice());
            let send = OpId { serial: 1, slot: 2 };
            let announce =
                Head::new(&Frame::Announce { tag, len: 3, send, source: None }, 0, false);
            assert_eq!([&head, announce.as_slice()].map(eager::space), [Some(tag.space); 2]);
            let packet = |len, urgent| {
                [Head::new(&Frame::Eager { tag }, len, urgent).as_slice(), b"abc"].concat()
            };
            assert_eq!(eager::plain(&packet(3, false)), Some((tag, &b"abc"[..])));
            assert_eq!(
                (eager::plain(&packet(3, true)), eager::plain(&packet(4, false))),
                (None, None)
            );
        }
    }

    #[test]
    fn whatever_decodes_as_a_frame_fits_a_head() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut decoded = 0;
        for _ in 0..100_000 {
            let bytes: Vec<u8> = (0..rng.usize(..120)).map(|_| rng.u8(..48)).collect();
            let _ = Control::get(&mut &bytes[..]);
            if let Some(frame) = Frame::get(&mut &bytes[..]) {
                let head = Head::new(&frame, 0, false);
                let again = Frame::get(&mut &head.as_slice()[5..]).unwrap();
                assert_eq!(format!("{frame:?}"), format!("{again:?}"));
                assert!(
                    head.behind(&Frame::Ack { frames: 1 }).as_slice().ends_with(head.as_slice())
                );
                decoded += 1;
            }
        }
        assert!(decoded > 10_000);
    }
}
