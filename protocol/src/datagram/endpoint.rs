//! The wrapper itself. Only connections with something to do are ever visited.

use std::{cmp::Reverse, collections::BinaryHeap, mem, os::fd::BorrowedFd, time::Instant};

use weft_core::{
    Blob, CompletionQueue, ConnId, Endpoint, Error, ErrorKind, Events, Notice, Packet, Result,
    Route,
};

use super::{
    Counters,
    header::{Ack, Datagram},
    pool::Pool,
    receiver::{LARGEST_WINDOW, Receiver},
    sender::{LEAST_WINDOW, Sender},
    timer::PATIENCE,
};

/// Large datagrams get a smaller window, to stay near this.
const WINDOW_BYTES: usize = 1 << 20;

struct Connection {
    sender: Sender,
    receiver: Receiver,
    /// Whether the caller was refused, and waits for room.
    refused: bool,
    /// Whether it is in the list of that name.
    undated: bool,
    unsent: bool,
    /// Its one entry in `timers` that counts.
    alarm: Option<Instant>,
}

pub(super) struct Reliable {
    inner: Box<dyn Endpoint>,
    packet: usize,
    window: usize,
    /// By id, from when each is connected until it fails or is closed.
    connections: Vec<Option<Connection>>,
    /// Connections whose timers may have changed, and those with something to transmit.
    undated: Vec<ConnId>,
    unsent: Vec<ConnId>,
    timers: BinaryHeap<Reverse<(Instant, ConnId)>>,
    now: Option<Instant>,
    given_up: Vec<ConnId>,
    /// Whether a refused send would now be taken.
    room: bool,
    pool: Pool,
    reserved: Vec<u8>,
    /// Packets that came early, and that the caller is now reading.
    lent: Vec<Vec<u8>>,
    arrivals: Events,
    counters: Counters,
}

fn find(connections: &mut [Option<Connection>], conn: ConnId) -> Option<&mut Connection> {
    connections.get_mut(conn.index())?.as_mut()
}

fn enlist(listed: &mut bool, list: &mut Vec<ConnId>, conn: ConnId) {
    if !mem::replace(listed, true) {
        list.push(conn);
    }
}

impl Connection {
    /// Sends what is queued or owed. False if the provider had no room for some of it.
    fn transmit(
        &mut self,
        conn: ConnId,
        inner: &mut dyn Endpoint,
        counters: &mut Counters,
    ) -> bool {
        let receiver = &mut self.receiver;
        if receiver.urgent {
            if !inner.send(conn, &receiver.ack.encode(), &[]) {
                return false;
            }
            receiver.urgent = false;
            receiver.told();
            counters.acks += 1;
        }
        self.sender.transmit(receiver.ack.next, counters, |data, payload| {
            let sent = inner.send(conn, &data.encode(), payload);
            if sent {
                receiver.told();
            }
            sent
        })
    }
}

impl Reliable {
    pub fn new(inner: Box<dyn Endpoint>, packet: usize) -> Self {
        let window = (WINDOW_BYTES / packet).clamp(LEAST_WINDOW, LARGEST_WINDOW);
        Self {
            inner,
            packet,
            window,
            connections: Vec::new(),
            undated: Vec::new(),
            unsent: Vec::new(),
            timers: BinaryHeap::new(),
            now: None,
            given_up: Vec::new(),
            room: false,
            pool: Pool::new(2 * window),
            reserved: Vec::new(),
            lent: Vec::new(),
            arrivals: Events::default(),
            counters: Counters::default(),
        }
    }

    fn has_room(&mut self, conn: ConnId) -> bool {
        find(&mut self.connections, conn).is_some_and(|connection| {
            connection.refused = !connection.sender.has_room();
            !connection.refused
        })
    }

    fn push(&mut self, conn: ConnId, packet: Vec<u8>) {
        let Some(connection) = find(&mut self.connections, conn) else { return };
        connection.sender.push(packet);
        enlist(&mut connection.undated, &mut self.undated, conn);
        if !connection.transmit(conn, &mut *self.inner, &mut self.counters) {
            enlist(&mut connection.unsent, &mut self.unsent, conn);
        }
    }

    fn transmit(&mut self) {
        self.unsent.retain(|&conn| {
            find(&mut self.connections, conn).is_some_and(|connection| {
                enlist(&mut connection.undated, &mut self.undated, conn);
                connection.unsent =
                    !connection.transmit(conn, &mut *self.inner, &mut self.counters);
                connection.unsent
            })
        });
    }

    fn arrive(&mut self, conn: ConnId, bytes: &[u8], now: Instant, events: &mut Events) {
        let Some(connection) = find(&mut self.connections, conn) else { return };
        let Connection { sender, receiver, .. } = connection;
        let sound = match Datagram::decode(bytes).filter(|_| bytes.len() <= self.packet) {
            None => false,
            Some(Datagram::Ack(ack)) => sender.acknowledge(ack, now, &mut self.pool),
            Some(Datagram::Data(data, payload)) => {
                let ack = Ack { next: data.next, ..Ack::default() };
                let sound = sender.acknowledge(ack, now, &mut self.pool);
                if sound && receiver.accept(data, payload, now, &mut self.pool, &mut self.counters)
                {
                    events.packets.push(Packet::new(conn, payload));
                    while let Some(early) = receiver.release() {
                        self.lent.push(early);
                        events
                            .packets
                            .extend(self.lent.last().map(|early| Packet::new(conn, early)));
                    }
                }
                sound
            }
        };
        self.counters.malformed += u64::from(!sound);
        self.room |= sender.has_room() && mem::take(&mut connection.refused);
        enlist(&mut connection.unsent, &mut self.unsent, conn);
    }

    fn ring(&mut self, alarm: Instant, conn: ConnId, now: Instant) {
        let Some(connection) = find(&mut self.connections, conn) else { return };
        if connection.alarm.take_if(|current| *current == alarm).is_none() {
            return;
        }
        let Connection { sender, receiver, .. } = connection;
        receiver.urgent |= receiver.due.take_if(|due| *due <= now).is_some();
        sender.trim();
        if sender.due.is_some_and(|due| due <= now) {
            self.counters.timeouts += 1;
            if !sender.expire() {
                self.forget(conn);
                return self.given_up.push(conn);
            }
        }
        enlist(&mut connection.unsent, &mut self.unsent, conn);
    }

    fn forget(&mut self, conn: ConnId) {
        if let Some(gone) = self.connections.get_mut(conn.index()).and_then(Option::take) {
            if gone.unsent {
                self.unsent.retain(|listed| *listed != conn);
            }
            if gone.undated {
                self.undated.retain(|listed| *listed != conn);
            }
        }
    }
}

// SAFETY: a packet lies in the provider's memory, which only our own `poll`, `arm` and `close` take
// back, or in `lent`, which only `poll` empties. No operation is ever pending.
unsafe impl CompletionQueue for Reliable {
    fn poll(&mut self, events: &mut Events) {
        let now = self.now.expect("`service` comes before each poll");
        self.lent.drain(..).for_each(|packet| self.pool.put(packet));
        self.inner.poll(&mut self.arrivals);
        for index in 0..self.arrivals.packets.len() {
            let packet = self.arrivals.packets[index];
            // SAFETY: the provider has just lent it.
            self.arrive(packet.conn, unsafe { packet.bytes.as_ref() }, now, events);
        }
        self.arrivals.packets.clear();
        for notice in mem::take(&mut self.arrivals.notices) {
            if let Notice::Failed(conn, _) = notice
                && !self.given_up.contains(&conn)
            {
                self.forget(conn);
                events.notices.push(notice);
            }
        }
        events.notices.extend(self.given_up.drain(..).map(|conn| {
            let why = format!("no datagram was acknowledged for {PATIENCE:?}; check the network");
            Notice::Failed(conn, Error::new(ErrorKind::TimedOut, why))
        }));
        if !self.unsent.is_empty() {
            self.flush();
        }
    }

    fn arm(&mut self) -> bool {
        self.transmit();
        !mem::take(&mut self.room) && self.given_up.is_empty() && self.inner.arm()
    }

    fn wait_fd(&self) -> BorrowedFd<'_> {
        self.inner.wait_fd()
    }

    fn service(&mut self, now: Instant) -> Option<Instant> {
        self.now = Some(now);
        let mut rang = false;
        while let Some(&Reverse((alarm, conn))) = self.timers.peek().filter(|next| next.0.0 <= now)
        {
            self.timers.pop();
            self.ring(alarm, conn, now);
            rang = true;
        }
        if rang {
            self.flush();
        }
        for conn in self.undated.drain(..) {
            let Some(connection) = find(&mut self.connections, conn) else { continue };
            connection.undated = false;
            connection.sender.date(now);
            // An alarm that is too early is cheaper than one that is moved for each packet.
            let due = connection.sender.due.into_iter().chain(connection.receiver.due).min();
            if let Some(due) = due.filter(|due| connection.alarm.is_none_or(|alarm| *due < alarm)) {
                connection.alarm = Some(due);
                self.timers.push(Reverse((due, conn)));
            }
        }
        let alarm = self.timers.peek().map(|next| next.0.0);
        self.inner.service(now).into_iter().chain(alarm).min()
    }
}

// SAFETY: no span is ever taken.
unsafe impl Endpoint for Reliable {
    fn offer(&mut self, route: &Route) -> Result<(ConnId, Blob)> {
        self.inner.offer(route)
    }

    fn connect(&mut self, conn: ConnId, blob: Blob) -> Result<()> {
        self.inner.connect(conn, blob)?;
        if self.connections.len() <= conn.index() {
            self.connections.resize_with(conn.index() + 1, || None);
        }
        self.connections[conn.index()] = Some(Connection {
            sender: Sender::new(self.window),
            receiver: Receiver::default(),
            refused: false,
            undated: false,
            unsent: false,
            alarm: None,
        });
        self.room = true;
        Ok(())
    }

    fn close(&mut self, conn: ConnId) {
        self.forget(conn);
        self.given_up.retain(|listed| *listed != conn);
        self.inner.close(conn);
    }

    fn reserve(&mut self, conn: ConnId, len: usize) -> Option<&mut [u8]> {
        self.has_room(conn).then(|| {
            self.reserved.resize(len, 0);
            self.reserved.as_mut_slice()
        })
    }

    fn commit(&mut self, conn: ConnId, _: usize) {
        let packet = mem::replace(&mut self.reserved, self.pool.get());
        self.push(conn, packet);
    }

    fn send(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> bool {
        if !self.has_room(conn) {
            return false;
        }
        let mut packet = self.pool.get();
        packet.reserve_exact(head.len() + body.len());
        packet.extend_from_slice(head);
        packet.extend_from_slice(body);
        self.push(conn, packet);
        true
    }

    fn flush(&mut self) {
        self.transmit();
        self.inner.flush();
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.inner.counters(report);
        let held = self.connections.iter().flatten();
        let held = held.map(|both| both.sender.held_bytes() + both.receiver.held_bytes());
        report("datagram_window_bytes", held.sum::<usize>() as u64);
        report("datagrams_sent", self.counters.sent);
        report("datagrams_retransmitted", self.counters.retransmitted);
        report("datagram_acks_sent", self.counters.acks);
        report("datagram_timeouts", self.counters.timeouts);
        report("datagrams_duplicated", self.counters.duplicates);
        report("datagrams_reordered", self.counters.reordered);
        report("datagrams_malformed", self.counters.malformed);
    }
}
