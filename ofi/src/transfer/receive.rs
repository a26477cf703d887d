//! Receiving, peeking at, claiming and discarding messages.

use weft::{PeerId, Selector};

use super::{Kind, Port, Report, pieces::Pieces};
use crate::{
    abi::*,
    call::{Result, ensure},
    cq::{Entry, Failure},
    domain::Sinks,
    endpoint::Ep,
    info::RX_FLAGS,
};

#[derive(Clone, Copy)]
pub enum Pattern {
    Untagged,
    Tagged { tag: u64, ignore: u64 },
}

impl Pattern {
    #[inline(always)]
    fn what(self) -> u64 {
        FI_RECV | if matches!(self, Self::Untagged) { FI_MSG } else { FI_TAGGED }
    }

    #[inline(always)]
    fn selector(self, source: Option<PeerId>) -> Selector {
        let selector = match self {
            Self::Untagged => Selector::UNTAGGED,
            Self::Tagged { tag, ignore } => Selector::tag(tag).ignore(ignore),
        };
        source.map_or(selector, |peer| selector.from(peer))
    }
}

#[inline(always)]
pub fn receive(
    ep: &Ep,
    pieces: Pieces,
    from: u64,
    pattern: Pattern,
    context: usize,
    flags: u64,
) -> Result {
    ep.transfer(
        pattern.what(),
        #[inline(always)]
        |port, _| {
            let source = port.source(from)?;
            let report = port.rx.report(context, pattern.what(), flags);
            let selector = pattern.selector(source);
            match pattern {
                Pattern::Untagged if flags & FI_MULTI_RECV != 0 => {
                    // It would hold up later receives for other peers.
                    ensure(source.is_none(), FI_EOPNOTSUPP)?;
                    port.receive_many(report, pieces.single().ok_or(FI_EINVAL)?);
                }
                Pattern::Untagged if port.multi.is_busy() => {
                    port.multi.hold(report, selector, pieces.target(0, pieces.len));
                }
                _ => port.post(
                    report,
                    Kind::Receive,
                    #[inline(always)]
                    |weft, key| weft.post_recv(selector, pieces.target(0, pieces.len), key),
                ),
            }
            Ok(())
        },
    )
}

/// A receive with the application's own flags. Some of them mean that `pieces` are not to be read.
#[inline(always)]
pub fn receive_with<'a>(
    ep: &Ep,
    pieces: impl FnOnce() -> Result<Pieces<'a>>,
    from: u64,
    pattern: Pattern,
    context: usize,
    flags: u64,
) -> Result {
    const SEARCH: u64 = FI_PEEK | FI_CLAIM | FI_DISCARD;
    // Open MPI passes `FI_REMOTE_CQ_DATA` to say that it expects some.
    let allowed = FI_MORE
        | FI_REMOTE_CQ_DATA
        | match pattern {
            Pattern::Untagged => RX_FLAGS,
            Pattern::Tagged { .. } => RX_FLAGS & !FI_MULTI_RECV | SEARCH,
        };
    ensure(flags & !allowed == 0, FI_EBADFLAGS)?;
    if flags & SEARCH == 0 {
        return receive(ep, pieces()?, from, pattern, context, flags);
    }
    ensure(!matches!(flags & SEARCH, FI_DISCARD | SEARCH), FI_EBADFLAGS)?;
    ep.transfer(pattern.what(), |port, sinks| {
        let report = port.rx.report(context, pattern.what(), flags);
        if flags & FI_PEEK != 0 {
            let selector = pattern.selector(port.source(from)?);
            return port.peek(sinks, report, selector, flags);
        }
        let pieces = (flags & FI_DISCARD == 0).then(pieces).transpose()?;
        let claim = port.claims.remove(&context).ok_or(FI_EINVAL)?;
        match pieces {
            Some(pieces) => port.post(report, Kind::Receive, |weft, key| {
                weft.post_recv_claimed(claim, pieces.target(0, pieces.len), key)
            }),
            None => port.announce(sinks, port.arrival(report, &claim.envelope())),
        }
        Ok(())
    })
}

impl Port {
    #[inline(always)]
    fn source(&self, from: u64) -> Result<Option<PeerId>> {
        let directed = self.caps & FI_DIRECTED_RECV != 0 && from != FI_ADDR_UNSPEC;
        directed.then(|| self.peers.get(from)).transpose()
    }

    fn peek(
        &mut self,
        sinks: &mut Sinks,
        report: Report,
        selector: Selector,
        flags: u64,
    ) -> Result {
        let keep = flags & FI_CLAIM != 0;
        ensure(
            !keep || report.context != 0 && !self.claims.contains_key(&report.context),
            FI_EINVAL,
        )?;
        let found = if flags & (FI_CLAIM | FI_DISCARD) == 0 {
            self.weft.try_probe(selector)
        } else {
            self.weft.try_claim(selector).map(|claim| {
                let envelope = claim.as_ref()?.envelope();
                self.claims.extend(claim.filter(|_| keep).map(|claim| (report.context, claim)));
                Some(envelope)
            })
        };
        // The entry is the answer, so there is one even under selective completion.
        let report = Report { flags: report.flags | FI_COMPLETION, ..report };
        match found {
            Ok(Some(envelope)) => self.announce(sinks, self.arrival(report, &envelope)),
            missed => {
                let none = Failure { code: FI_ENOMSG, overflow: 0, cause: None };
                let failure = missed.err().map_or(none, Failure::from);
                self.announce_failure(sinks, Entry::new(report.context, report.flags), failure);
            }
        }
        Ok(())
    }
}
