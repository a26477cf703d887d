//! The calls of `fi_msg` and `fi_tagged`.

use weft::Tag;

use super::{
    SILENT,
    pieces::Pieces,
    receive::{Pattern, receive, receive_with},
    send::send,
    tx_flags,
};
use crate::{abi::*, call::Result, endpoint::Ep};

pub const UNTAGGED: &fi_ops_msg = table!(fi_ops_msg {
    recv: recv,
    recvv: recvv,
    recvmsg: recvmsg,
    send: usend,
    sendv: sendv,
    sendmsg: sendmsg,
    inject: inject,
    senddata: senddata,
    injectdata: injectdata,
});

pub const TAGGED: &fi_ops_tagged = table!(fi_ops_tagged {
    recv: trecv,
    recvv: trecvv,
    recvmsg: trecvmsg,
    send: tsend,
    sendv: tsendv,
    sendmsg: tsendmsg,
    inject: tinject,
    senddata: tsenddata,
    injectdata: tinjectdata,
});

const INJECT: u64 = FI_INJECT | SILENT;

/// `tag`, with `data` if the flags say that there is some.
#[inline(always)]
fn label(tag: Tag, data: u64, flags: u64) -> Result<Tag> {
    let with_data = tx_flags(flags, FI_REMOTE_CQ_DATA)? & FI_REMOTE_CQ_DATA != 0;
    Ok(if with_data { tag.with_data(data) } else { tag })
}

/// The pieces of a call that takes one buffer.
macro_rules! one {
    ($start:ident, $len:ident) => {
        Pieces::new(&iovec { iov_base: $start, iov_len: $len }, 1)?
    };
}
pub(super) use one;

forms! {
    fn usend(ep: &Ep, buf: *mut u8, len: usize, _desc: usize, to: u64, cx: usize) {
        send(ep, FI_MSG, one!(buf, len), to, Tag::UNTAGGED, cx, ep.tx_flags())
    }
    fn sendv(ep: &Ep, iov: *const iovec, _desc: usize, count: usize, to: u64, cx: usize) {
        send(ep, FI_MSG, Pieces::new(iov, count)?, to, Tag::UNTAGGED, cx, ep.tx_flags())
    }
    fn sendmsg(ep: &Ep, msg: Option<&fi_msg>, flags: u64) {
        let msg = msg.ok_or(FI_EINVAL)?;
        let tag = label(Tag::UNTAGGED, msg.data, flags)?;
        send(ep, FI_MSG, Pieces::new(msg.msg_iov, msg.iov_count)?, msg.addr, tag, msg.context, flags)
    }
    fn inject(ep: &Ep, buf: *mut u8, len: usize, to: u64) {
        send(ep, FI_MSG, one!(buf, len), to, Tag::UNTAGGED, 0, INJECT)
    }
    fn senddata(ep: &Ep, buf: *mut u8, len: usize, _desc: usize, data: u64, to: u64, cx: usize) {
        send(ep, FI_MSG, one!(buf, len), to, Tag::UNTAGGED.with_data(data), cx, ep.tx_flags())
    }
    fn injectdata(ep: &Ep, buf: *mut u8, len: usize, data: u64, to: u64) {
        send(ep, FI_MSG, one!(buf, len), to, Tag::UNTAGGED.with_data(data), 0, INJECT)
    }

    fn tsend(ep: &Ep, buf: *mut u8, len: usize, _desc: usize, to: u64, tag: u64, cx: usize) {
        send(ep, FI_TAGGED, one!(buf, len), to, Tag::new(tag), cx, ep.tx_flags())
    }
    fn tsendv(ep: &Ep, iov: *const iovec, _desc: usize, count: usize, to: u64, tag: u64, cx: usize) {
        send(ep, FI_TAGGED, Pieces::new(iov, count)?, to, Tag::new(tag), cx, ep.tx_flags())
    }
    fn tsendmsg(ep: &Ep, msg: Option<&fi_msg_tagged>, flags: u64) {
        let msg = msg.ok_or(FI_EINVAL)?;
        let pieces = Pieces::new(msg.msg_iov, msg.iov_count)?;
        let tag = label(Tag::new(msg.tag), msg.data, flags)?;
        send(ep, FI_TAGGED, pieces, msg.addr, tag, msg.context, flags)
    }
    fn tinject(ep: &Ep, buf: *mut u8, len: usize, to: u64, tag: u64) {
        send(ep, FI_TAGGED, one!(buf, len), to, Tag::new(tag), 0, INJECT)
    }
    fn tsenddata(
        ep: &Ep, buf: *mut u8, len: usize, _desc: usize, data: u64, to: u64, tag: u64, cx: usize,
    ) {
        send(ep, FI_TAGGED, one!(buf, len), to, Tag::new(tag).with_data(data), cx, ep.tx_flags())
    }
    fn tinjectdata(ep: &Ep, buf: *mut u8, len: usize, data: u64, to: u64, tag: u64) {
        send(ep, FI_TAGGED, one!(buf, len), to, Tag::new(tag).with_data(data), 0, INJECT)
    }

    fn recv(ep: &Ep, buf: *mut u8, len: usize, _desc: usize, from: u64, cx: usize) {
        receive(ep, one!(buf, len), from, Pattern::Untagged, cx, ep.rx_flags())
    }
    fn recvv(ep: &Ep, iov: *const iovec, _desc: usize, count: usize, from: u64, cx: usize) {
        receive(ep, Pieces::new(iov, count)?, from, Pattern::Untagged, cx, ep.rx_flags())
    }
    fn recvmsg(ep: &Ep, msg: Option<&fi_msg>, flags: u64) {
        let msg = msg.ok_or(FI_EINVAL)?;
        let pieces = || Pieces::new(msg.msg_iov, msg.iov_count);
        receive_with(ep, pieces, msg.addr, Pattern::Untagged, msg.context, flags)
    }

    fn trecv(
        ep: &Ep, buf: *mut u8, len: usize, _desc: usize, from: u64, tag: u64, ignore: u64, cx: usize,
    ) {
        receive(ep, one!(buf, len), from, Pattern::Tagged { tag, ignore }, cx, ep.rx_flags())
    }
    fn trecvv(
        ep: &Ep, iov: *const iovec, _desc: usize, count: usize, from: u64, tag: u64, ignore: u64,
        cx: usize,
    ) {
        let pattern = Pattern::Tagged { tag, ignore };
        receive(ep, Pieces::new(iov, count)?, from, pattern, cx, ep.rx_flags())
    }
    fn trecvmsg(ep: &Ep, msg: Option<&fi_msg_tagged>, flags: u64) {
        let msg = msg.ok_or(FI_EINVAL)?;
        let pieces = || Pieces::new(msg.msg_iov, msg.iov_count);
        let pattern = Pattern::Tagged { tag: msg.tag, ignore: msg.ignore };
        receive_with(ep, pieces, msg.addr, pattern, msg.context, flags)
    }
}
