//! How messages are labelled, selected and described.

use std::{fmt, num::NonZeroU64};

/// A peer of one endpoint. The id of a peer that has left never names another.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId(NonZeroU64);

impl PeerId {
    pub(crate) fn new(index: usize, generation: u32) -> Self {
        Self::from_bits(u64::from(generation.max(1)) << 32 | index as u64)
    }

    /// A small number for indexing tables. It is reused after the peer has left.
    #[inline]
    pub fn index(self) -> usize {
        self.0.get() as u32 as usize
    }

    /// The whole id as a number.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0.get()
    }

    /// Undoes [`to_bits`](Self::to_bits). Any other number names no peer.
    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        Self(NonZeroU64::new(bits).unwrap_or(NonZeroU64::MAX))
    }
}

impl fmt::Debug for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}.{:x}", self.to_bits() >> 32)
    }
}

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "peer {}", self.index())
    }
}

/// One of 256 independent sets of tags: a receive only matches messages of its own space.
///
/// Spaces 2 to 15 belong to Weft's own layers. Runtimes may use 16 and above.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Space(pub u8);

impl Space {
    /// Where tagged messages go by default.
    pub const TAGGED: Self = Self(0);
    /// Where untagged messages go.
    pub const UNTAGGED: Self = Self(1);
}

/// What a sender writes on a message. A plain `u64` converts to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    pub(crate) space: Space,
    pub(crate) bits: u64,
    pub(crate) data: Option<u64>,
}

impl Tag {
    /// The label of an untagged message.
    pub const UNTAGGED: Self = Self::new(0).in_space(Space::UNTAGGED);

    /// The tag `bits`.
    #[inline]
    pub const fn new(bits: u64) -> Self {
        Self { space: Space::TAGGED, bits, data: None }
    }

    /// Adds 64 bits that reach the receiver's [`Envelope`] and play no part in matching.
    #[inline]
    #[must_use]
    pub const fn with_data(self, data: u64) -> Self {
        Self { data: Some(data), ..self }
    }

    /// Moves the tag to another space.
    #[inline]
    #[must_use]
    pub const fn in_space(self, space: Space) -> Self {
        Self { space, ..self }
    }
}

impl From<u64> for Tag {
    #[inline]
    fn from(bits: u64) -> Self {
        Self::new(bits)
    }
}

/// Which messages a receive or a probe accepts. A plain `u64` selects that tag from any peer.
///
/// ```
/// use weft_protocol::{PeerId, Selector, Tag};
/// let (anyone, low_byte_free) = (PeerId::from_bits(1), Selector::tag(0x100).ignore(0xff));
/// assert!(low_byte_free.matches(anyone, Tag::new(0x142)));
/// assert!(!low_byte_free.matches(anyone, Tag::new(0x242)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Selector {
    /// A whole word, since copying a byte's padding stalls the path that posts a receive.
    space: u64,
    pub(crate) bits: u64,
    pub(crate) ignore: u64,
    pub(crate) source: Option<PeerId>,
}

impl Selector {
    /// Any tagged message.
    pub const ANY: Self = Self::tag(0).ignore(u64::MAX);
    /// Any untagged message.
    pub const UNTAGGED: Self = Self::ANY.in_space(Space::UNTAGGED);

    /// Exactly the tag `bits`, from any peer.
    #[inline]
    pub const fn tag(bits: u64) -> Self {
        Self { space: Space::TAGGED.0 as u64, bits, ignore: 0, source: None }
    }

    /// Leaves the bits that are set in `mask` out of the comparison.
    #[inline]
    #[must_use]
    pub const fn ignore(self, mask: u64) -> Self {
        Self { ignore: mask, ..self }
    }

    /// Accepts messages from `peer` only.
    #[inline]
    #[must_use]
    pub const fn from(self, peer: PeerId) -> Self {
        Self { source: Some(peer), ..self }
    }

    /// Looks in another space.
    #[inline]
    #[must_use]
    pub const fn in_space(self, space: Space) -> Self {
        Self { space: space.0 as u64, ..self }
    }

    /// The only peer that it accepts messages from, if there is one.
    #[inline]
    pub const fn source(&self) -> Option<PeerId> {
        self.source
    }

    /// The space that it looks in.
    #[inline]
    pub const fn space(&self) -> Space {
        Space(self.space as u8)
    }

    /// Whether it accepts a message with `tag` from `peer`.
    #[inline(always)]
    pub fn matches(&self, peer: PeerId, tag: Tag) -> bool {
        (self.bits ^ tag.bits) & !self.ignore == 0 && self.space() == tag.space && self.admits(peer)
    }

    /// A copy to pass out of line. Passing the original would keep it on the stack, where the hot
    /// path then stalls on reading two fields at once just after writing them one by one.
    #[inline(always)]
    pub(crate) fn spill(&self) -> Self {
        Self { space: self.space, bits: self.bits, ignore: self.ignore, source: self.source }
    }

    #[inline]
    pub(crate) fn admits(&self, peer: PeerId) -> bool {
        self.source.is_none_or(|source| source == peer)
    }
}

impl From<u64> for Selector {
    #[inline]
    fn from(bits: u64) -> Self {
        Self::tag(bits)
    }
}

/// What is known of a message apart from its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The other end: the sender of a received message, the target of anything else.
    pub peer: PeerId,
    /// The whole tag, ignored bits included.
    pub tag: u64,
    /// The sender's [`Tag::with_data`], or the old value that an atomic found.
    pub data: Option<u64>,
    /// The length that was sent, also when the receive was too small for it.
    pub len: usize,
}

impl Envelope {
    #[inline]
    pub(crate) fn new(peer: PeerId, tag: Tag, len: usize) -> Self {
        Self { peer, tag: tag.bits, data: tag.data, len }
    }

    /// The envelope of an operation that is no message.
    #[inline]
    pub(crate) fn blank(peer: PeerId) -> Self {
        Self::new(peer, Tag::new(0), 0)
    }

    #[inline]
    pub(crate) fn label(&self, space: Space) -> Tag {
        Tag { space, bits: self.tag, data: self.data }
    }
}
