//! How connections begin and end.

use super::*;

/// How many of a peer's reads are served at once, if the device can.
const READS: i32 = 16;

fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        .map_err(|cause| Error::os("drawing a random number", cause))?;
    Ok(u64::from_ne_bytes(bytes))
}

impl VerbsEndpoint {
    pub(super) fn add(&mut self, purpose: Purpose, route: &Route) -> Result<(ConnId, Blob)> {
        self.shared.check_device();
        self.settle();
        let added = self.try_add(purpose, route);
        self.release_if_unused();
        added
    }

    fn try_add(&mut self, purpose: Purpose, route: &Route) -> Result<(ConnId, Blob)> {
        let (shared, nonce) = (self.shared.clone(), random()?);
        let device = match &self.queues {
            Some(queues) => queues.device.clone(),
            None => shared.device()?,
        };
        let mut place = device.current_port()?.place(&shared.options.wish, &route.local)?;
        let reads = device.attributes().max_qp_rd_atom.min(READS) as u8;
        let queues = match &mut self.queues {
            Some(queues) => queues,
            None => {
                let mut queues = Queues::new(device, shared.plan)?;
                queues.ledger = mem::take(&mut self.ledger);
                let queues = self.queues.insert(queues);
                for fd in queues.descriptors() {
                    epoll::add(
                        &self.epoll,
                        fd,
                        epoll::EventData::new_u64(0),
                        epoll::EventFlags::IN,
                    )
                    .map_err(|cause| Error::os("watching the RDMA device", cause))?;
                }
                queues
            }
        };
        let id = ConnId(self.conns.vacant_key() as u32);
        let mut start = random()? as u32;
        let (wire, label) = if purpose == Purpose::Datagrams {
            if queues.wires.is_empty() {
                queues.add_wire(purpose, None, start, &shared.options)?;
                self.qkey = start;
            }
            // The buffers were sized for the MTU that the port had at first.
            place.mtu = place.mtu.min(shared.plan.packet as u16);
            start = self.qkey;
            (0, id.0)
        } else {
            let wire = queues.add_wire(purpose, Some(id), start, &shared.options)?;
            (wire, wire as u32)
        };
        let qp_number = queues.wires[wire].number;
        let ours = Card { purpose, qp_number, start, label, nonce, reads, place };
        let blob = Blob { bytes: ours.encode(), descriptors: Vec::new() };
        let target = sys::ud_t { ah: ptr::null_mut(), remote_qpn: 0, remote_qkey: 0 };
        let state = State::Offered;
        let (address, sent) = (None, None);
        self.conns.insert(Conn { state, wire, ours, label: 0, nonce: 0, target, address, sent });
        Ok((id, blob))
    }

    pub(super) fn join(&mut self, id: ConnId, card: &[u8]) -> Result<()> {
        let conn = self.conns.get_mut(id.index()).filter(|conn| conn.state == State::Offered);
        let (Some(conn), Some(queues)) = (conn, &mut self.queues) else {
            return Err(Error::new(ErrorKind::Closed, "the connection is no longer on offer"));
        };
        let theirs = Card::decode(card, conn.ours.purpose)?;
        let (path, options) = (conn.ours.place.path_to(&theirs.place)?, &self.shared.options);
        let wire = &mut queues.wires[conn.wire];
        if theirs.purpose == Purpose::Datagrams {
            let sizes = [queues.plan.packet as u16, conn.ours.place.mtu, theirs.place.mtu];
            if sizes.iter().any(|size| *size != path.mtu) {
                let why = format!(
                    "verbs:ud needs one MTU at both ends; set verbs.mtu to {} on both",
                    path.mtu
                );
                return Err(Error::new(ErrorKind::Unsupported, why));
            }
            let ah = conn.address.insert(Ah::new(&queues.device, path, options)?).raw();
            let remote_qkey = theirs.start & QKEY_MASK;
            conn.target = sys::ud_t { ah, remote_qpn: theirs.qp_number, remote_qkey };
        } else if let Some(qp) = &wire.qp {
            qp.connect(&conn.ours, &theirs, path, options)?;
            wire.draws = matches!(wire.receives, Receives::Shared);
        }
        (conn.state, conn.label, conn.nonce) = (State::Open, theirs.label, theirs.nonce);
        queues.relieved |= queues.refused;
        Ok(())
    }

    /// Stops a reliable connection, and reports each of its pending operations.
    pub(super) fn stop(&mut self, id: ConnId, why: &Error) {
        let conn = &mut self.conns[id.index()];
        if let (Some(queues), State::Offered | State::Open) = (&mut self.queues, conn.state) {
            queues.stop(conn.wire, why);
            conn.state = State::Stopped;
        }
    }

    pub(super) fn remove(&mut self, id: ConnId) {
        let Some(conn) = self.conns.try_remove(id.index()) else { return };
        self.lanes -= usize::from(conn.ours.purpose == Purpose::Lane);
        match &mut self.queues {
            Some(queues) if conn.state != State::Lost && queues.plan.mode == Mode::Ud => {
                // An address must outlast the sends that use it.
                let sends = &queues.wires[conn.wire].sends;
                let pending = conn.sent.filter(|count| sends.is_pending(*count));
                queues.departed.extend(pending.zip(conn.address));
            }
            Some(queues) if conn.state != State::Lost => queues.remove_wire(conn.wire),
            _ => {}
        }
        self.ledger().notices.retain(|notice| {
            let (Notice::Done { conn, .. } | Notice::More(conn) | Notice::Failed(conn, _)) = notice;
            *conn != id
        });
        self.release_if_unused();
    }

    /// An endpoint with no connection pins nothing, and does not hold up the removal of a device.
    fn release_if_unused(&mut self) {
        if self.conns.iter().all(|(_, conn)| conn.state == State::Lost) {
            self.release();
        }
    }

    pub(super) fn release(&mut self) -> Option<Queues> {
        let mut queues = self.queues.take()?;
        for fd in queues.descriptors() {
            // It fails only if adding it had failed.
            let _ = epoll::delete(&self.epoll, fd);
        }
        self.ledger = mem::take(&mut queues.ledger);
        self.shared.forget_lost();
        Some(queues)
    }
}
