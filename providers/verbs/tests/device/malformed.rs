//! A request that Weft never posts, from a queue pair made by hand.

use std::{ffi::CStr, net::Ipv4Addr, ptr};

use weft_core::*;

use self::sys::{Plain, ibv_qp_attr_mask as Mask, ibv_qp_state::*, made, status};
use crate::rig::*;

#[path = "../../src/driver/sys.rs"]
#[allow(dead_code, unused_imports)]
mod sys;

/// Where a blob has its queue pair's number, its first sequence number and its label.
const NUMBER: usize = 4;
const START: usize = 8;
const LABEL: usize = 12;

fn field(blob: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(blob[at..at + 4].try_into().unwrap())
}

/// Joins `qp`, on `rxe0`, to the end on `rxe1` that made `theirs`.
///
/// # Safety
/// `qp` is alive.
unsafe fn join_by_hand(qp: *mut sys::ibv_qp, ours: &[u8], theirs: &[u8]) {
    let mut attr = sys::ibv_qp_attr {
        port_num: 1,
        path_mtu: sys::ibv_mtu::IBV_MTU_4096,
        dest_qp_num: field(theirs, NUMBER),
        sq_psn: field(ours, START) & 0xff_ffff,
        timeout: 18,
        retry_cnt: 6,
        ..Plain::zero()
    };
    let path = &mut attr.ah_attr;
    (path.port_num, path.is_global, path.grh.sgid_index, path.grh.hop_limit) = (1, 1, 1, 64);
    path.grh.dgid.raw = Ipv4Addr::new(198, 51, 100, 1).to_ipv6_mapped().octets();
    let port = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
    let peer = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN;
    let receiving =
        Mask::IBV_QP_RQ_PSN | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
    let tries = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
    let sending = Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
    for (state, mask) in
        [(IBV_QPS_INIT, port), (IBV_QPS_RTR, peer | receiving), (IBV_QPS_RTS, tries | sending)]
    {
        attr.qp_state = state;
        // SAFETY: the caller's promise.
        status(unsafe { sys::ibv_modify_qp(qp, &mut attr, (mask | Mask::IBV_QP_STATE).0 as _) })
            .unwrap();
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_write_with_immediate_data_is_no_packet_and_ends_only_its_connection() {
    // Its completion claims this length for a receive buffer of 8 KiB.
    const LEN: usize = 100_000;
    for mode in RELIABLE {
        let (mut a, mut b, lasting, _) = pair(mode);
        let (mut source, target) = (vec![7u8; LEN], Pinned::new(&b, vec![0; LEN]));
        let (_, mut ours) = a.endpoint.offer(&route(true)).unwrap();
        let (conn, theirs) = b.endpoint.offer(&route(false)).unwrap();
        // SAFETY: each object is used only between its making and its destruction, and the memory
        // outlives the queue pairs.
        unsafe {
            let mut count = 0;
            let list = made(sys::ibv_get_device_list(&mut count)).unwrap().as_ptr();
            let mut devices = (0..count as usize).map(|at| *list.add(at));
            let device = devices.find(|it| CStr::from_ptr((**it).name.as_ptr()) == c"rxe0");
            let context = made(sys::ibv_open_device(device.unwrap())).unwrap().as_ptr();
            sys::ibv_free_device_list(list);
            let pd = made(sys::ibv_alloc_pd(context)).unwrap().as_ptr();
            let cq = sys::ibv_create_cq(context, 2, ptr::null_mut(), ptr::null_mut(), 0);
            let mr =
                made(sys::ibv_reg_mr(pd, source.as_mut_ptr().cast(), LEN, 0)).unwrap().as_ptr();
            let mut init = sys::ibv_qp_init_attr::zero();
            (init.send_cq, init.recv_cq) = (made(cq).unwrap().as_ptr(), cq);
            (init.cap.max_send_wr, init.cap.max_send_sge) = (1, 1);
            init.qp_type = sys::ibv_qp_type::IBV_QPT_RC;
            let qp = made(sys::ibv_create_qp(pd, &mut init)).unwrap().as_ptr();
            ours.bytes[NUMBER..START].copy_from_slice(&(*qp).qp_num.to_be_bytes());
            join_by_hand(qp, &ours.bytes, &theirs.bytes);
            b.endpoint.connect(conn, ours).unwrap();

            let remote = b.endpoint.export(conn, target.span(), Access::REMOTE_WRITE).unwrap();
            let mut piece =
                sys::ibv_sge { addr: (*mr).addr as u64, length: LEN as u32, lkey: (*mr).lkey };
            let mut write = sys::ibv_send_wr { sg_list: &mut piece, num_sge: 1, ..Plain::zero() };
            write.opcode = sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM;
            write.imm_data_invalidated_rkey_union.imm_data = field(&theirs.bytes, LABEL).to_be();
            write.wr.rdma = sys::rdma_t { remote_addr: remote.address, rkey: remote.key as u32 };
            status(sys::ibv_post_send(qp, &mut write, &mut ptr::null_mut())).unwrap();
            until([&mut b], |[b]| !b.failed.is_empty() || !b.packets.is_empty());

            sys::ibv_destroy_qp(qp);
            sys::ibv_dereg_mr(mr);
            sys::ibv_destroy_cq(cq);
            sys::ibv_dealloc_pd(pd);
            sys::ibv_close_device(context);
        }
        assert!(target.copy() == source, "the write did not land");
        assert_eq!(b.packets.first().map(|(_, packet)| packet.len()), None);
        assert_eq!(b.failed[&conn].kind(), ErrorKind::Protocol);
        stream(&mut a, &mut b, lasting, &[8; 40]);
    }
}
