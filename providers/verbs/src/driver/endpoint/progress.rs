//! Polling, sleeping, and reporting what has failed.

use super::*;

/// How long a send pool that could not grow waits before it tries again.
const GROWTH_RETRY: Duration = Duration::from_millis(100);
/// Some drivers, Soft-RoCE among them, announce no removal: they wait for the device to be closed.
const REMOVAL_CHECK: Duration = Duration::from_secs(1);

impl VerbsEndpoint {
    /// Stops and reports whatever has failed.
    #[inline]
    pub(super) fn settle(&mut self) {
        if let Some(queues) = &self.queues
            && (!queues.broken.is_empty() || queues.ruin.is_some() || !queues.device.is_live())
        {
            self.report_failures();
        }
    }

    #[cold]
    fn report_failures(&mut self) {
        while let Some(queues) = &mut self.queues {
            if !queues.device.is_live() {
                queues.ledger.counters.device_losses += 1;
                queues.ruin("the device failed or was removed");
            }
            if let Some(error) = queues.ruin.clone() {
                return self.abandon(&error);
            }
            let Some(wire) = queues.broken.pop() else { return };
            let wire = &queues.wires[wire];
            if let (Some(id), Some(error)) = (wire.owner, wire.error.clone()) {
                self.stop(id, &error);
                self.ledger().notices.push(Notice::Failed(id, error));
            }
        }
    }

    /// Fails every connection and drops the queues. A later offer makes new ones.
    fn abandon(&mut self, error: &Error) {
        let Some(mut queues) = self.queues.take() else { return };
        for (id, conn) in &mut self.conns {
            if let State::Offered | State::Open = mem::replace(&mut conn.state, State::Lost) {
                queues.stop(conn.wire, error);
                queues.ledger.notices.push(Notice::Failed(ConnId(id as u32), error.clone()));
            }
            conn.address = None;
        }
        self.queues = Some(queues);
        let buffers = self.release().map(Queues::into_buffers);
        self.orphans.extend(buffers.into_iter().flatten());
    }

    /// Flushes, and takes back the packets of the last poll.
    #[inline]
    fn begin(&mut self) -> Option<&mut Queues> {
        if !self.orphans.is_empty() {
            self.orphans.clear();
        }
        let queues = self.queues.as_mut()?;
        queues.flush();
        queues.reclaim();
        Some(queues)
    }
}

/// The packet in a datagram, if its sender knew the nonce of the connection that it names.
#[inline]
fn unwrap_datagram(conn: Option<&Conn>, datagram: NonNull<[u8]>) -> Option<NonNull<[u8]>> {
    // SAFETY: the device has finished with the buffer, and it is not yet posted again.
    let (nonce, packet) = unsafe { datagram.as_ref() }.get(GRH..)?.split_first_chunk::<NONCE>()?;
    let ours = conn.filter(|conn| conn.state == State::Open)?.ours.nonce;
    (u64::from_le_bytes(*nonce) == ours && !packet.is_empty()).then(|| packet.into())
}

// SAFETY: a packet's buffer is posted again only by `begin` and freed only with its connection, and
// `Done` follows a completion or the destruction of the queue pair.
unsafe impl CompletionQueue for VerbsEndpoint {
    fn poll(&mut self, events: &mut Events) {
        if let Some(queues) = self.begin() {
            queues.reap();
        }
        self.settle();
        if let Some(queues) = self.queues.as_mut().filter(|queues| !queues.arrived.is_empty()) {
            for arrival in queues.arrived.drain(..) {
                queues.lent.push(arrival.buffer);
                let (conn, bytes) = (arrival.conn, arrival.bytes);
                if queues.plan.mode != Mode::Ud {
                    events.packets.push(Packet { conn, bytes });
                } else if let Some(bytes) = unwrap_datagram(self.conns.get(conn.index()), bytes) {
                    events.packets.push(Packet { conn, bytes });
                } else {
                    queues.ledger.counters.stray_packets += 1;
                }
            }
        }
        let notices = &mut self.ledger().notices;
        if !notices.is_empty() {
            events.notices.append(notices);
        }
    }

    fn arm(&mut self) -> bool {
        let mut idle = true;
        if let Some(queues) = self.begin() {
            // A completion that came before the request to be notified raises no notification.
            queues.notify();
            idle = queues.reap() == 0 && queues.arrived.is_empty();
            if mem::take(&mut queues.relieved) {
                (queues.refused, idle) = (false, false);
            }
        }
        self.settle();
        idle && self.ledger().notices.is_empty()
    }

    fn wait_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn service(&mut self, now: Instant) -> Option<Instant> {
        self.queues.as_mut()?.take_events();
        if self.next_check.is_none_or(|due| now >= due) {
            self.shared.check_device();
            self.next_check = Some(now + REMOVAL_CHECK);
        }
        self.settle();
        let queues = self.queues.as_mut()?;
        if queues.cramped && now >= *self.retry.get_or_insert(now + GROWTH_RETRY) {
            (queues.cramped, self.retry) = (false, None);
            queues.relieved |= queues.refused;
        }
        self.retry.filter(|_| queues.cramped).or(self.next_check)
    }
}
