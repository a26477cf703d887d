//! `fi_atomic`: each element is one of Weft's atomics.

use std::ffi::c_int;

use weft::{Atomic, AtomicOp};

use super::{Kind, SILENT, tx_flags};
use crate::{
    abi::*,
    call::{self, Out, Result, ensure},
    domain::Domain,
    endpoint::Ep,
    info::IOV_LIMIT,
    mr::remote_key,
};

pub const CALLS: &fi_ops_atomic = table!(fi_ops_atomic {
    write: write,
    writev: writev,
    writemsg: writemsg,
    inject: inject,
    readwrite: fetch,
    readwritev: fetchv,
    readwritemsg: fetchmsg,
    compwrite: compare,
    compwritev: comparev,
    compwritemsg: comparemsg,
    writevalid: valid::<0>,
    readwritevalid: valid::<FI_FETCH_ATOMIC>,
    compwritevalid: valid::<FI_COMPARE_ATOMIC>,
});

/// The most elements in one call.
const COUNT: usize = 256;

/// Makes Weft's operation from an operand and a value to compare with.
type Make = fn(u64, u64) -> AtomicOp;

/// The size of `datatype` and the way to do `op` on it. `family` is as for `fi_query_atomic`.
fn translate(datatype: c_int, op: c_int, family: u64) -> Result<(usize, Make)> {
    let (size, integer) = match datatype {
        FI_INT32 | FI_UINT32 | FI_FLOAT => (4, datatype != FI_FLOAT),
        FI_INT64 | FI_UINT64 | FI_DOUBLE => (8, datatype != FI_DOUBLE),
        _ => return Err(FI_EOPNOTSUPP),
    };
    let make: Make = match (op, family, integer) {
        (FI_CSWAP, FI_COMPARE_ATOMIC, true) => {
            |new, expected| AtomicOp::CompareSwap { expected, new }
        }
        (_, FI_COMPARE_ATOMIC, _) => return Err(FI_EOPNOTSUPP),
        (FI_ATOMIC_READ, FI_FETCH_ATOMIC, _) => |_, _| AtomicOp::Add(0),
        (FI_ATOMIC_WRITE, ..) => |value, _| AtomicOp::Swap(value),
        (FI_SUM, _, true) => |value, _| AtomicOp::Add(value),
        (FI_BOR, _, true) => |value, _| AtomicOp::Or(value),
        (FI_BAND, _, true) => |value, _| AtomicOp::And(value),
        (FI_BXOR, _, true) => |value, _| AtomicOp::Xor(value),
        _ => return Err(FI_EOPNOTSUPP),
    };
    Ok((size, make))
}

pub extern "C" fn query(
    _: &Domain,
    datatype: c_int,
    op: c_int,
    out: Out<fi_atomic_attr>,
    family: u64,
) -> c_int {
    call::status(|| {
        ensure(family & FI_TAGGED == 0, FI_EOPNOTSUPP)?;
        ensure(matches!(family, 0 | FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC), FI_EBADFLAGS)?;
        let (size, _) = translate(datatype, op, family)?;
        out.ok_or(FI_EINVAL)?.write(fi_atomic_attr { count: COUNT, size });
        Ok(())
    })
}

extern "C" fn valid<const FAMILY: u64>(
    _: &Ep,
    datatype: c_int,
    op: c_int,
    out: Out<usize>,
) -> c_int {
    call::status(|| {
        translate(datatype, op, FAMILY)?;
        out.ok_or(FI_EINVAL)?.write(COUNT);
        Ok(())
    })
}

/// The addresses of the `count` elements that `vector` must hold.
fn elements(vector: &[fi_ioc], count: usize, size: usize) -> Result<impl Iterator<Item = *mut u8>> {
    ensure(vector.len() <= IOV_LIMIT && total(vector) == count, FI_EINVAL)?;
    ensure(vector.iter().all(|piece| piece.count == 0 || !piece.addr.is_null()), FI_EINVAL)?;
    let each = move |piece: &fi_ioc| {
        let start = piece.addr;
        (0..piece.count).map(move |at| start.wrapping_add(at * size))
    };
    Ok(vector.iter().flat_map(each))
}

fn total(vector: &[fi_ioc]) -> usize {
    vector.iter().fold(0, |total, piece| total.saturating_add(piece.count))
}

/// The arguments that fetching and comparing add.
#[derive(Clone, Copy)]
enum Family<'a> {
    Base,
    Fetch { results: &'a [fi_ioc] },
    Compare { results: &'a [fi_ioc], compared: &'a [fi_ioc] },
}

/// Operands are read during the call, so `FI_INJECT` needs no copy.
///
/// # Safety
/// The vectors are as long as stated, and the results stay writable until the completion.
unsafe fn apply(ep: &Ep, msg: &fi_msg_atomic, family: Family, flags: u64) -> Result {
    let (what, flag, results, compared) = match family {
        Family::Base => (FI_WRITE, 0, None, None),
        Family::Fetch { results } => (FI_READ, FI_FETCH_ATOMIC, Some(results), None),
        Family::Compare { results, compared } => {
            (FI_READ, FI_COMPARE_ATOMIC, Some(results), Some(compared))
        }
    };
    let (size, make) = translate(msg.datatype, msg.op, flag)?;
    ensure(msg.rma_iov_count <= IOV_LIMIT, FI_EINVAL)?;
    // SAFETY: the caller's promise.
    let (operands, remote) = unsafe {
        let operands = (msg.op != FI_ATOMIC_READ).then(|| call::array(msg.msg_iov, msg.iov_count));
        (operands.transpose()?, call::array(msg.rma_iov, msg.rma_iov_count)?)
    };
    let count = remote.iter().fold(0usize, |count, range| count.saturating_add(range.count));
    ensure(count > 0, FI_EINVAL).and(ensure(count <= COUNT, FI_EMSGSIZE))?;
    let [operands, compared, results] = [operands, compared, results]
        .map(|all| all.map(|all| elements(all, count, size)).transpose());
    let (mut operands, mut compared, mut results) = (operands?, compared?, results?);
    let narrow = size == 4;
    // SAFETY: the caller's promise.
    let load = |from: *mut u8| unsafe {
        if narrow {
            from.cast::<u32>().read_unaligned().into()
        } else {
            from.cast::<u64>().read_unaligned()
        }
    };
    ep.transfer(FI_ATOMIC | what, |port, sinks| {
        let peer = port.peers.get(msg.addr)?;
        let report = port.tx.report(msg.context, FI_ATOMIC | what, flags);
        let whole = port.begin(sinks, report, flags, count * size, count)?;
        for (range, at) in
            remote.iter().flat_map(|range| (0..range.count).map(move |at| (range, at)))
        {
            let [operand, compared, result] =
                [&mut operands, &mut compared, &mut results].map(|all| all.as_mut()?.next());
            let op = make(operand.map_or(0, load), compared.map_or(0, load));
            let part = result.map_or(whole, |into| {
                let kind = Kind::Fetch { whole: whole as usize, into, narrow };
                port.operations.insert(report, kind).0
            });
            let offset = range.addr.saturating_add((at * size) as u64);
            let atomic = if narrow { Atomic::u32(op) } else { Atomic::u64(op) };
            port.weft.post_atomic(peer, remote_key(range.key), offset, atomic, part);
        }
        Ok(())
    })
}

/// An atomic on one remote range, with the arguments in libfabric's order.
///
/// # Safety
/// As for `apply`.
unsafe fn simple(
    ep: &Ep,
    operands: &[fi_ioc],
    family: Family,
    [peer, addr, key]: [u64; 3],
    [datatype, op]: [c_int; 2],
    context: usize,
    flags: u64,
) -> Result {
    let count =
        if let Family::Fetch { results } = family { total(results) } else { total(operands) };
    let msg = fi_msg_atomic {
        msg_iov: operands.as_ptr(),
        desc: 0,
        iov_count: operands.len(),
        addr: peer,
        rma_iov: &fi_rma_ioc { addr, count, key },
        rma_iov_count: 1,
        datatype,
        op,
        context,
        data: 0,
    };
    // SAFETY: the caller's promise.
    unsafe { apply(ep, &msg, family, flags) }
}

forms! {
    fn write(
        ep: &Ep, buf: *mut u8, count: usize, _desc: usize, peer: u64, addr: u64, key: u64,
        datatype: c_int, op: c_int, cx: usize,
    ) {
        let operands = [fi_ioc { addr: buf, count }];
        simple(ep, &operands, Family::Base, [peer, addr, key], [datatype, op], cx, ep.tx_flags())
    }
    fn writev(
        ep: &Ep, iov: *const fi_ioc, _desc: usize, count: usize, peer: u64, addr: u64, key: u64,
        datatype: c_int, op: c_int, cx: usize,
    ) {
        let operands = call::array(iov, count)?;
        simple(ep, operands, Family::Base, [peer, addr, key], [datatype, op], cx, ep.tx_flags())
    }
    fn writemsg(ep: &Ep, msg: Option<&fi_msg_atomic>, flags: u64) {
        apply(ep, msg.ok_or(FI_EINVAL)?, Family::Base, tx_flags(flags, 0)?)
    }
    fn inject(
        ep: &Ep, buf: *mut u8, count: usize, peer: u64, addr: u64, key: u64, datatype: c_int,
        op: c_int,
    ) {
        let (operands, flags) = ([fi_ioc { addr: buf, count }], FI_INJECT | SILENT);
        simple(ep, &operands, Family::Base, [peer, addr, key], [datatype, op], 0, flags)
    }

    fn fetch(
        ep: &Ep, buf: *mut u8, count: usize, _desc: usize, result: *mut u8, _result_desc: usize,
        peer: u64, addr: u64, key: u64, datatype: c_int, op: c_int, cx: usize,
    ) {
        let [operands, results] = &[buf, result].map(|addr| [fi_ioc { addr, count }]);
        let family = Family::Fetch { results };
        simple(ep, operands, family, [peer, addr, key], [datatype, op], cx, ep.tx_flags())
    }
    fn fetchv(
        ep: &Ep, iov: *const fi_ioc, _desc: usize, count: usize,
        results: *const fi_ioc, _result_desc: usize, result_count: usize,
        peer: u64, addr: u64, key: u64, datatype: c_int, op: c_int, cx: usize,
    ) {
        let operands = call::array(iov, if op == FI_ATOMIC_READ { 0 } else { count })?;
        let family = Family::Fetch { results: call::array(results, result_count)? };
        simple(ep, operands, family, [peer, addr, key], [datatype, op], cx, ep.tx_flags())
    }
    fn fetchmsg(
        ep: &Ep, msg: Option<&fi_msg_atomic>,
        results: *const fi_ioc, _result_desc: usize, result_count: usize, flags: u64,
    ) {
        let family = Family::Fetch { results: call::array(results, result_count)? };
        apply(ep, msg.ok_or(FI_EINVAL)?, family, tx_flags(flags, 0)?)
    }

    fn compare(
        ep: &Ep, buf: *mut u8, count: usize, _desc: usize, compared: *mut u8, _compared_desc: usize,
        result: *mut u8, _result_desc: usize,
        peer: u64, addr: u64, key: u64, datatype: c_int, op: c_int, cx: usize,
    ) {
        let [operands, compared, results] =
            &[buf, compared, result].map(|addr| [fi_ioc { addr, count }]);
        let family = Family::Compare { results, compared };
        simple(ep, operands, family, [peer, addr, key], [datatype, op], cx, ep.tx_flags())
    }
    fn comparev(
        ep: &Ep, iov: *const fi_ioc, _desc: usize, count: usize,
        compared: *const fi_ioc, _compared_desc: usize, compared_count: usize,
        results: *const fi_ioc, _result_desc: usize, result_count: usize,
        peer: u64, addr: u64, key: u64, datatype: c_int, op: c_int, cx: usize,
    ) {
        let (operands, results) = (call::array(iov, count)?, call::array(results, result_count)?);
        let family = Family::Compare { results, compared: call::array(compared, compared_count)? };
        simple(ep, operands, family, [peer, addr, key], [datatype, op], cx, ep.tx_flags())
    }
    fn comparemsg(
        ep: &Ep, msg: Option<&fi_msg_atomic>,
        compared: *const fi_ioc, _compared_desc: usize, compared_count: usize,
        results: *const fi_ioc, _result_desc: usize, result_count: usize, flags: u64,
    ) {
        let results = call::array(results, result_count)?;
        let family = Family::Compare { results, compared: call::array(compared, compared_count)? };
        apply(ep, msg.ok_or(FI_EINVAL)?, family, tx_flags(flags, 0)?)
    }
}
