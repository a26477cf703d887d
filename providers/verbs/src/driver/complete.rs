//! Reaping completion queues.

use std::{ffi::CStr, ptr::NonNull};

use weft_core::{ConnId, Error, ErrorKind, Notice};

use super::{
    pool::Pool,
    queues::Queues,
    receive::{Arrival, Lent, Receives},
    sys::{self, ibv_wc_status::*},
};
use crate::Mode;

/// How many completions one poll takes from each queue.
pub(super) const BATCH: usize = 32;

/// What a completion is for. A failed one says little else.
pub(super) enum RequestId {
    /// The request that brought a wire's count of posted ones to `count`.
    Send {
        wire: usize,
        count: u32,
    },
    Shared {
        slot: u32,
    },
    Own {
        wire: usize,
        slot: u32,
    },
    Lane {
        wire: usize,
    },
}

impl RequestId {
    #[inline]
    pub fn pack(self) -> u64 {
        let (kind, wire, number) = match self {
            Self::Send { wire, count } => (0, wire, count),
            Self::Shared { slot } => (1, 0, slot),
            Self::Own { wire, slot } => (2, wire, slot),
            Self::Lane { wire } => (3, wire, 0),
        };
        (wire as u64) << 34 | kind << 32 | u64::from(number)
    }

    #[inline]
    fn unpack(id: u64) -> Self {
        let (wire, number) = ((id >> 34) as usize, id as u32);
        match id >> 32 & 3 {
            0 => Self::Send { wire, count: number },
            1 => Self::Shared { slot: number },
            2 => Self::Own { wire, slot: number },
            _ => Self::Lane { wire },
        }
    }
}

#[inline]
fn filled(pool: &Pool, slot: u32, len: u32) -> NonNull<[u8]> {
    NonNull::slice_from_raw_parts(pool.slots[slot as usize].start, len as usize)
}

impl Queues {
    /// Handles one batch from each completion queue, and returns how many completions that was.
    #[inline]
    pub fn reap(&mut self) -> usize {
        let mut total = 0;
        for at in 0..self.cqs.len() {
            let Some(count) = self.cqs[at].cq.poll(&mut self.batch[..]) else {
                self.ruin("a completion queue cannot be polled");
                continue;
            };
            (0..count).for_each(|index| self.complete(index));
            total += count;
        }
        total
    }

    /// Empties the completion queues. This ends, because it posts nothing.
    pub fn reap_all(&mut self) {
        while self.reap() > 0 {}
    }

    #[inline]
    fn complete(&mut self, index: usize) {
        let entry = &self.batch[index];
        let (id, number) = (RequestId::unpack(entry.wr_id), entry.qp_num);
        if entry.status != IBV_WC_SUCCESS {
            return self.complete_badly(id, entry.status, number);
        }
        // A peer's write with immediate data also takes a receive, and reports a length that went
        // elsewhere and may exceed the buffer. No Weft posts one, so it counts as an empty packet.
        let len = if entry.opcode == sys::ibv_wc_opcode::IBV_WC_RECV { entry.byte_len } else { 0 };
        let counters = &mut self.ledger.counters;
        match id {
            RequestId::Send { wire, count } => {
                counters.send_completions += 1;
                self.retire(wire, count, Ok(0));
            }
            RequestId::Shared { slot } => {
                counters.receive_completions += 1;
                let Some(shared) = &mut self.shared else { return };
                // SAFETY: both members of the union are plain numbers.
                let label = u32::from_be(unsafe { entry.imm_data_invalidated_rkey_union.imm_data });
                let conn = if self.plan.mode == Mode::Ud {
                    Some(ConnId(label))
                } else {
                    let wire = self.wires.get(label as usize);
                    wire.filter(|it| it.number == number).and_then(|it| it.owner)
                };
                if let Some(conn) = conn.filter(|_| len > 0) {
                    let bytes = filled(&shared.pool, slot, len);
                    self.arrived.push(Arrival { conn, bytes, buffer: Lent { wire: label, slot } });
                } else {
                    counters.stray_packets += 1;
                    shared.pool.free.push(slot);
                    self.mislabelled(number);
                }
            }
            RequestId::Own { wire: index, slot } => {
                counters.receive_completions += 1;
                let wire = &self.wires[index];
                if let (Receives::Own(pool), Some(conn), 1..) = (&wire.receives, wire.owner, len) {
                    let buffer = Lent { wire: index as u32, slot };
                    self.arrived.push(Arrival { conn, bytes: filled(pool, slot, len), buffer });
                } else {
                    self.mislabelled(number);
                }
            }
            RequestId::Lane { wire } => {
                counters.receive_completions += 1;
                self.end_lane_receive(wire, Ok(len as usize));
            }
        }
    }

    fn end_lane_receive(&mut self, wire: usize, result: Result<usize, Error>) {
        let wire = &mut self.wires[wire];
        if let (Receives::Lane(tokens), Some(conn)) = (&mut wire.receives, wire.owner)
            && let Some(token) = tokens.pop_front()
        {
            self.ledger.notices.push(Notice::Done { conn, token, result });
            self.relieved |= self.refused;
        }
    }

    /// Ends the reliable connection whose peer sent an empty packet, or one under another's label.
    #[cold]
    fn mislabelled(&mut self, number: u32) {
        if let Some(&wire) = self.by_number.get(&number).filter(|_| self.plan.mode != Mode::Ud) {
            self.fail(wire, || Error::new(ErrorKind::Protocol, "the peer sent a malformed packet"));
        }
    }

    #[cold]
    fn complete_badly(&mut self, id: RequestId, status: Type, number: u32) {
        if let (RequestId::Shared { slot }, Some(shared)) = (&id, &mut self.shared) {
            shared.pool.free.push(*slot);
        }
        let Some(&wire) = self.by_number.get(&number) else { return };
        self.fail(wire, || explain(status));
        if let (RequestId::Lane { .. }, Some(error)) = (id, self.wires[wire].error.clone()) {
            self.end_lane_receive(wire, Err(error));
        }
    }
}

fn explain(status: Type) -> Error {
    let (kind, cause) = match status {
        IBV_WC_RETRY_EXC_ERR => (
            ErrorKind::Unreachable,
            "; the peer's device does not answer: check the link, verbs.gid_index and verbs.mtu, \
             or raise verbs.timeout",
        ),
        IBV_WC_LOC_LEN_ERR => (ErrorKind::Truncated, "; a message was longer than its receive"),
        IBV_WC_REM_ACCESS_ERR => (ErrorKind::Denied, "; the peer's key does not allow this access"),
        _ => (ErrorKind::Io, ""),
    };
    // SAFETY: for any number it returns a static, terminated string.
    let name = unsafe { CStr::from_ptr(sys::ibv_wc_status_str(status)) }.to_string_lossy();
    Error::new(kind, format!("an RDMA request failed: {name}{cause}"))
}
