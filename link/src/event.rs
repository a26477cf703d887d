//! What a poll reports.

use weft_core::{Blob, Error, Result, Route};

use crate::Address;

/// One link to one peer. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LinkId(pub(crate) u64);

/// One call of [`dial_name`](crate::Links::dial_name). Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DialId(pub(crate) u64);

/// Something that happened to a link.
#[derive(Debug)]
pub enum Event {
    /// Each end has proved itself to the other. At most once per link, dialled or accepted.
    Up {
        /// The link.
        link: LinkId,
        /// The peer's address.
        address: Address,
        /// The way to the peer.
        route: Route,
    },
    /// The peer sent this. Once and in order, even across resets of the socket.
    Message {
        /// The link.
        link: LinkId,
        /// What was sent.
        blob: Blob,
    },
    /// The link failed, or the peer closed it. Once per link, unless this end closed it first.
    ///
    /// Stop writing the peer's memory before the next poll, which tells the peer that this end has.
    Down {
        /// The link.
        link: LinkId,
        /// Why.
        error: Error,
    },
    /// The peer has closed its end, exited or vanished, or was never reached. Always a link's last
    /// event. After [`close`](crate::Links::close) it waits for the peer, however long that takes.
    Gone {
        /// The link.
        link: LinkId,
    },
    /// A dial by name has ended. On success it follows the link's `Up`, which may be long past.
    Named {
        /// The dial.
        dial: DialId,
        /// The link to the endpoint that listens there.
        result: Result<LinkId>,
    },
}
