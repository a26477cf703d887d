//! `fi_rma`. A write completes when it has landed, which meets every completion level.

use weft::{Block, Memory, Selector, Space, Tag};

use super::{Kind, Port, Report, SILENT, complete::Done, message::one, pieces::Pieces, tx_flags};
use crate::{
    abi::*,
    call::{self, Result, ensure},
    domain::Sinks,
    endpoint::Ep,
    info::IOV_LIMIT,
    mr::remote_key,
};

pub const CALLS: &fi_ops_rma = table!(fi_ops_rma {
    read: read,
    readv: readv,
    readmsg: readmsg,
    write: write,
    writev: writev,
    writemsg: writemsg,
    inject: inject,
    writedata: writedata,
    injectdata: injectdata,
});

/// Where a write's CQ data travels: in the write's notice, whose tag is the length.
const NOTICES: Space = Space(16);
/// The flags of a notice's entry.
const NOTICED: u64 = FI_RMA | FI_REMOTE_WRITE;

#[derive(Clone, Copy)]
enum Access {
    Read,
    /// With CQ data, or without.
    Write(Option<u64>),
}

fn access(
    ep: &Ep,
    access: Access,
    local: Pieces,
    peer: u64,
    remote: &[fi_rma_iov],
    context: usize,
    flags: u64,
) -> Result {
    ensure((1..=IOV_LIMIT).contains(&remote.len()), FI_EINVAL)?;
    let len = remote.iter().try_fold(0usize, |len, range| len.checked_add(range.len));
    ensure(len == Some(local.len), FI_EINVAL)?;
    let (what, flags) = match access {
        Access::Read => (FI_RMA | FI_READ, flags & !FI_INJECT),
        Access::Write(_) => (FI_RMA | FI_WRITE, flags),
    };
    ep.transfer(what, |port, sinks| {
        let peer = port.peers.get(peer)?;
        let report = port.tx.report(context, what, flags);
        let whole = port.begin(sinks, report, flags, local.len, remote.len())?;
        let mut start = 0;
        for (at, &fi_rma_iov { addr, len, key }) in remote.iter().enumerate() {
            let (weft, key) = (&mut port.weft, remote_key(key));
            match access {
                Access::Read => weft.post_read(peer, key, addr, local.target(start, len), whole),
                Access::Write(Some(data)) if at + 1 == remote.len() => {
                    let notice = Tag::new(local.len as u64).with_data(data).in_space(NOTICES);
                    let blocks = vec![Block { local: 0, remote: addr, len }];
                    let memory = local.source(start, len, flags);
                    weft.post_write_batch(peer, key, memory, blocks, Some(notice), whole)
                }
                Access::Write(_) => {
                    weft.post_write(peer, key, addr, local.source(start, len, flags), whole)
                }
            };
            start += len;
        }
        Ok(())
    })
}

/// An access to one remote range, with the arguments in libfabric's order.
fn simple(
    ep: &Ep,
    how: Access,
    local: Pieces,
    [peer, addr, key]: [u64; 3],
    context: usize,
    flags: u64,
) -> Result {
    access(ep, how, local, peer, &[fi_rma_iov { addr, len: local.len, key }], context, flags)
}

/// # Safety
/// The vectors of `msg` are as `Pieces::new` and `call::array` want them.
unsafe fn described(ep: &Ep, how: Access, msg: &fi_msg_rma, flags: u64) -> Result {
    // SAFETY: the caller's promise.
    let (local, remote) = unsafe {
        (Pieces::new(msg.msg_iov, msg.iov_count)?, call::array(msg.rma_iov, msg.rma_iov_count)?)
    };
    access(ep, how, local, msg.addr, remote, msg.context, flags)
}

forms! {
    fn read(
        ep: &Ep, buf: *mut u8, len: usize, _desc: usize, peer: u64, addr: u64, key: u64, cx: usize,
    ) {
        simple(ep, Access::Read, one!(buf, len), [peer, addr, key], cx, ep.tx_flags())
    }
    fn readv(
        ep: &Ep, iov: *const iovec, _desc: usize, count: usize, peer: u64, addr: u64, key: u64,
        cx: usize,
    ) {
        simple(ep, Access::Read, Pieces::new(iov, count)?, [peer, addr, key], cx, ep.tx_flags())
    }
    fn readmsg(ep: &Ep, msg: Option<&fi_msg_rma>, flags: u64) {
        described(ep, Access::Read, msg.ok_or(FI_EINVAL)?, tx_flags(flags, 0)?)
    }
    fn write(
        ep: &Ep, buf: *mut u8, len: usize, _desc: usize, peer: u64, addr: u64, key: u64, cx: usize,
    ) {
        simple(ep, Access::Write(None), one!(buf, len), [peer, addr, key], cx, ep.tx_flags())
    }
    fn writev(
        ep: &Ep, iov: *const iovec, _desc: usize, count: usize, peer: u64, addr: u64, key: u64,
        cx: usize,
    ) {
        let local = Pieces::new(iov, count)?;
        simple(ep, Access::Write(None), local, [peer, addr, key], cx, ep.tx_flags())
    }
    fn writemsg(ep: &Ep, msg: Option<&fi_msg_rma>, flags: u64) {
        let (msg, flags) = (msg.ok_or(FI_EINVAL)?, tx_flags(flags, FI_REMOTE_CQ_DATA)?);
        described(ep, Access::Write((flags & FI_REMOTE_CQ_DATA != 0).then_some(msg.data)), msg, flags)
    }
    fn inject(ep: &Ep, buf: *mut u8, len: usize, peer: u64, addr: u64, key: u64) {
        simple(ep, Access::Write(None), one!(buf, len), [peer, addr, key], 0, FI_INJECT | SILENT)
    }
    fn writedata(
        ep: &Ep, buf: *mut u8, len: usize, _desc: usize, data: u64, peer: u64, addr: u64, key: u64,
        cx: usize,
    ) {
        simple(ep, Access::Write(Some(data)), one!(buf, len), [peer, addr, key], cx, ep.tx_flags())
    }
    fn injectdata(ep: &Ep, buf: *mut u8, len: usize, data: u64, peer: u64, addr: u64, key: u64) {
        let how = Access::Write(Some(data));
        simple(ep, how, one!(buf, len), [peer, addr, key], 0, FI_INJECT | SILENT)
    }
}

impl Port {
    /// Whether peers may write with CQ data, and there is somewhere to report that.
    #[inline]
    pub(super) fn takes_notices(&self) -> bool {
        self.caps & NOTICED == NOTICED && self.rx.queue.is_some()
    }

    /// Posts the receive for the next write with CQ data.
    pub fn await_notice(&mut self) {
        if self.takes_notices() {
            self.post(
                Report { context: 0, flags: NOTICED | FI_COMPLETION },
                Kind::Notice,
                |weft, key| weft.post_recv(Selector::ANY.in_space(NOTICES), Memory::Empty, key),
            );
        }
    }

    pub(super) fn noticed(&mut self, sinks: &mut Sinks, report: Report, done: Done) {
        if done.result.is_ok() {
            let mut entry = self.arrival(report, &done.envelope);
            entry.body.len = done.envelope.tag as usize;
            self.announce(sinks, entry);
        }
        self.await_notice();
    }
}
