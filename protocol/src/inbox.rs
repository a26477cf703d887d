//! The frames that come from one peer: put together from packets, acted on, and acknowledged.

use std::{ptr::NonNull, time::Duration};

use weft_core::{ConnId, copy_part};

use crate::{
    Engine, OpId,
    codec::Field,
    engine::{Checked, Violation},
    peer::Peer,
    wire::{Frame, Head, MAX_BODY, Piece, Prefix, eager},
};

/// An acknowledgement leaves with the frame that follows this many bytes, counting `FRAME_WEIGHT` for each frame.
const ACK_BYTES: usize = 1 << 20;
const FRAME_WEIGHT: usize = Head::MAX;
/// Otherwise it leaves after this long.
const ACK_DELAY: Duration = Duration::from_millis(5);
/// The longest body that is gathered before its frame is acted on.
const MAX_NOTE: usize = 8 << 10;
/// More frames than a whole replay log, and all the answers that a correct peer can be owed.
const MAX_UNREAD: usize = 1 << 20;

/// Where a body goes.
pub(crate) enum Target {
    /// Into a pinned operation's memory, from this offset. What does not fit is dropped.
    Op(OpId, usize),
    Window {
        piece: Piece,
        last: bool,
    },
    /// Into a buffer, to act on the frame when it is whole.
    Note(Box<Frame>, Vec<u8>),
    Nowhere,
}

/// A frame whose body is still arriving.
pub(crate) struct Sink {
    pub target: Target,
    pub done: usize,
    prefix: Prefix,
}

#[derive(Default)]
pub(crate) struct Inbox {
    /// How many frames have arrived whole.
    pub frames: u64,
    pub sink: Option<Sink>,
    /// The weight of what has arrived since the last acknowledgement.
    unacked: usize,
    pub ack_due: bool,
    pub ack_at: Option<std::time::Instant>,
}

impl Inbox {
    /// Whether the peer keeps frames for want of an acknowledgement.
    pub fn is_owing(&self) -> bool {
        self.unacked > 0
    }

    /// The peer has just been told `frames`.
    pub fn acknowledged(&mut self) {
        (self.unacked, self.ack_due, self.ack_at) = (0, false, None);
    }
}

impl Peer {
    /// Counts frames that have arrived whole. True if [`Engine::schedule_ack`] must follow.
    #[inline(always)]
    pub fn count_frames(&mut self, count: usize, bytes: usize, urgent: bool) -> bool {
        let inbox = &mut self.inbox;
        inbox.frames += count as u64;
        if self.outbox.log.is_none() && !urgent {
            return false;
        }
        inbox.ack_due |= urgent || inbox.unacked >= ACK_BYTES;
        inbox.unacked += bytes + count * FRAME_WEIGHT;
        inbox.ack_due || inbox.ack_at.is_none()
    }
}

impl Engine {
    /// Acts on one packet of a live connection.
    #[inline(never)]
    pub(crate) fn on_packet(&mut self, p: usize, packet: &[u8]) -> Checked {
        if self.peers[p].inbox.sink.is_none()
            && let Some((tag, body)) = eager::plain(packet)
        {
            self.count_frames(p, 1, body.len(), false);
            return self.on_whole_message(p, tag, body);
        }
        self.on_other_packet(p, packet)
    }

    #[inline(never)]
    fn on_other_packet(&mut self, p: usize, mut packet: &[u8]) -> Checked {
        if self.peers[p].inbox.sink.is_none() {
            let (mut prefix, mut frame) = parse(&mut packet)?;
            if let Frame::Ack { frames } = frame {
                self.acknowledge(p, frames)?;
                if packet.is_empty() {
                    return Ok(());
                }
                (prefix, frame) = parse(&mut packet)?;
            }
            let len = prefix.body as usize;
            let target = match frame {
                _ if len > MAX_BODY => return Err(Violation("sent an oversized frame")),
                Frame::Eager { tag } if len == packet.len() => {
                    self.count_frames(p, 1, len, prefix.urgent);
                    return self.on_whole_message(p, tag, packet);
                }
                Frame::Eager { tag } => self.on_message_start(p, tag, len)?,
                Frame::Announce { tag, len: whole, send, source } => {
                    self.on_announce(p, (tag, whole), (send, source), len)?
                }
                Frame::Data { op, offset, total } => self.on_data(p, op, offset, len, total)?,
                Frame::Put { piece, last } => self.on_put(p, piece, len, last)?,
                _ if len > MAX_NOTE => return Err(Violation("sent an oversized control frame")),
                _ if len == packet.len() => {
                    self.count_frames(p, 1, prefix.body as usize, prefix.urgent);
                    return self.on_frame(p, frame, packet);
                }
                _ => Target::Note(Box::new(frame), vec![0; len]),
            };
            self.peers[p].inbox.sink = Some(Sink { target, done: 0, prefix });
            // What is due for earlier frames leaves now, while the rest of this one is on its way.
            if self.peers[p].inbox.unacked >= ACK_BYTES {
                self.count_frames(p, 0, 0, true);
            }
        }
        self.counters.bytes_copied_in += packet.len() as u64;
        let whole = match self.peers[p].inbox.sink {
            Some(Sink { target: Target::Op(op, _), .. }) => self.ops[op].envelope.len,
            _ => 0,
        };
        loop {
            let (room, most) =
                self.sink_room(p).ok_or(Violation("sent a packet longer than its frame"))?;
            let len = packet.len().min(most);
            if let Some(room) = room {
                // SAFETY: `room` is writable for `most` bytes, and is not the provider's memory.
                unsafe { copy_part(packet[..len].into(), room, whole) };
            }
            self.advance_sink(p, len)?;
            packet = &packet[len..];
            if packet.is_empty() {
                return Ok(());
            }
        }
    }

    /// Has the provider put the rest of a packet straight where it belongs.
    pub(crate) fn on_more(&mut self, p: usize, rail: usize, conn: ConnId) -> Checked {
        let mut first = true;
        while let Some((room, most)) = self.sink_room(p) {
            let mut waste = Vec::new();
            let into = match room {
                // SAFETY: `room` is writable for `most` bytes, and nothing else refers to it.
                Some(room) => unsafe { NonNull::slice_from_raw_parts(room, most).as_mut() },
                None => {
                    waste.resize(most.min(64 << 10), 0);
                    &mut waste[..]
                }
            };
            let len = self.rails[rail].endpoint().take(conn, into).min(into.len());
            self.advance_sink(p, len)?;
            first = false;
            if len < into.len() {
                break;
            }
        }
        if first { Err(Violation("sent a packet longer than its frame")) } else { Ok(()) }
    }

    /// Where the next bytes of the body go, if anywhere, and how many may go there.
    fn sink_room(&mut self, p: usize) -> Option<(Option<NonNull<u8>>, usize)> {
        let sink = self.peers[p].inbox.sink.as_mut()?;
        let left = sink.prefix.body as usize - sink.done;
        let room = match &mut sink.target {
            Target::Op(op, offset) => Some(self.ops[*op].memory.range_at(*offset + sink.done)),
            Target::Window { piece, .. } => {
                self.windows.room(piece.key, piece.offset as usize + sink.done)
            }
            Target::Note(_, bytes) => Some(NonNull::from(&mut bytes[sink.done..])),
            Target::Nowhere => None,
        };
        Some(match room.filter(|room| !room.is_empty()) {
            Some(room) => (Some(room.cast()), room.len().min(left)),
            None => (None, left),
        })
    }

    fn advance_sink(&mut self, p: usize, len: usize) -> Checked {
        let whole = |sink: &mut Sink| {
            sink.done += len;
            sink.done == sink.prefix.body as usize
        };
        let Some(Sink { target, done, prefix }) = self.peers[p].inbox.sink.take_if(whole) else {
            return Ok(());
        };
        self.count_frames(p, 1, prefix.body as usize, prefix.urgent);
        match target {
            Target::Op(op, _) => {
                self.moved(p, op, done);
                self.unpin(op);
            }
            Target::Window { piece, last } => self.on_put_end(p, piece, last),
            Target::Note(frame, bytes) => return self.on_frame(p, *frame, &bytes),
            Target::Nowhere => {}
        }
        Ok(())
    }

    #[inline(always)]
    fn count_frames(&mut self, p: usize, count: usize, bytes: usize, urgent: bool) {
        if self.peers[p].count_frames(count, bytes, urgent) {
            self.schedule_ack(p);
        }
    }

    /// Has an acknowledgement leave now if it is due, or after a delay if anything is owed.
    pub(crate) fn schedule_ack(&mut self, p: usize) {
        let inbox = &mut self.peers[p].inbox;
        if inbox.ack_due {
            self.stir(p);
        } else if inbox.is_owing() && inbox.ack_at.is_none() {
            inbox.ack_at = Some(self.now + ACK_DELAY);
            self.watch(p);
        }
    }

    fn on_frame(&mut self, p: usize, frame: Frame, body: &[u8]) -> Checked {
        if self.peers[p].outbox.queue.len() > MAX_UNREAD + 4 * self.ops.len() {
            return Err(Violation("keeps asking, and does not read the answers"));
        }
        match frame {
            Frame::Clear { send, receive, start, end, target, last } => {
                return self.on_clear(p, send, receive, start..end, target, last);
            }
            Frame::Wrote { receive, len } => return self.on_wrote(p, receive, len),
            Frame::Finish { send } => return self.on_verdict(p, send, false),
            Frame::Cancelled { send } => return self.on_verdict(p, send, true),
            Frame::Cancel { send, held } => self.on_cancel(p, send, held),
            Frame::Grant { bytes } => self.on_grant(p, bytes),
            Frame::Blocked { need, holding } => self.on_blocked(p, need, holding),
            Frame::Reclaim { keep } => self.on_reclaim(p, keep),
            Frame::Release { bytes } => return self.on_release(p, bytes),
            Frame::Seek { from, attended } => return self.on_seek(p, from, attended, body),
            Frame::Offer { tag, len, send } => return self.on_offer(p, tag, len, send),
            Frame::Offered { next, end } => self.on_offered(p, next, end),
            Frame::Take { send } => self.on_take(p, send),
            Frame::Taken { send } => self.on_taken(p, send),
            Frame::Get { piece, len, local } => return self.on_get(p, piece, len, local),
            Frame::Modify { op, key, offset, atomic } => self.on_modify(p, op, key, offset, atomic),
            Frame::Outcome { op, refusal, value } => return self.on_outcome(p, op, refusal, value),
            Frame::Borrow { key } => self.on_borrow(p, key),
            Frame::Lend { key, len, rights, direct } => self.on_lend(p, key, len, rights, direct),
            Frame::Recall { key } => self.on_recall(p, key),
            Frame::Help { invitation } => self.on_help(p, invitation),
            Frame::Return { key } => self.on_return(p, key),
            Frame::Open { channel, number, largest, lane } => {
                return self.on_open(
                    p,
                    channel,
                    number,
                    largest,
                    lane.map(|generation| (generation, body.into())),
                );
            }
            Frame::Join { channel, lane } => self.on_join(p, channel, lane),
            Frame::Ready { channel, receive } => return self.on_ready(p, channel, receive),
            Frame::Halted { channel, received } => self.on_halted(p, channel, received),
            Frame::Shut { channel } => self.on_shut(p, channel),
            Frame::Ping {} => {}
            _ => return Err(Violation("sent a frame out of turn")),
        }
        Ok(())
    }
}

/// Takes the head off the front of `packet`.
pub(crate) fn parse(packet: &mut &[u8]) -> Result<(Prefix, Frame), Violation> {
    let head = Prefix::get(packet).and_then(|prefix| Some((prefix, Frame::get(packet)?)));
    head.ok_or(Violation("sent a malformed frame"))
}
