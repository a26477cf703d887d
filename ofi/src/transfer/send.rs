//! Sending messages.

use weft::{PeerId, Tag};

use super::{Port, Report, SILENT, pieces::Pieces};
use crate::{abi::*, call::Result, cq::Entry, domain::Sinks, endpoint::Ep, info::INJECT_SIZE};

/// The completion levels that need word from the peer. Weft's own is `FI_INJECT_COMPLETE`.
const CONFIRMED: u64 = FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;

/// `what` is `FI_MSG` or `FI_TAGGED`.
#[inline(always)]
pub fn send(
    ep: &Ep,
    what: u64,
    pieces: Pieces,
    to: u64,
    tag: Tag,
    context: usize,
    flags: u64,
) -> Result {
    ep.transfer(
        what | FI_SEND,
        #[inline(always)]
        |port, sinks| {
            let peer = port.peers.get(to)?;
            let report = port.tx.report(context, what | FI_SEND, flags);
            if flags & CONFIRMED == 0
                && pieces.len <= INJECT_SIZE
                && let Some(bytes) = pieces.as_slice()
                && let Ok(true) = port.weft.try_send(peer, tag, bytes)
            {
                port.succeed(sinks, Entry::new(report.context, report.flags));
                return Ok(());
            }
            port.post_send(sinks, peer, tag, pieces, report, flags)
        },
    )
}

impl Port {
    #[inline(never)]
    fn post_send(
        &mut self,
        sinks: &mut Sinks,
        peer: PeerId,
        tag: Tag,
        pieces: Pieces,
        report: Report,
        flags: u64,
    ) -> Result {
        let key = self.begin(sinks, report, flags, pieces.len, 1)?;
        let memory = pieces.source(0, pieces.len, flags);
        let id = match flags & CONFIRMED {
            0 => self.weft.post_send(peer, tag, memory, key),
            _ => self.weft.post_send_confirmed(peer, tag, memory, key),
        };
        self.operations[key as usize].id = (flags & SILENT == 0).then_some(id);
        Ok(())
    }
}
