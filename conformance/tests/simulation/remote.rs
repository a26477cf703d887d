//! Remote memory. A window is a counter that all peers add to, and then one share for each node. Only
//! that node touches its share, in order, so the model is a plain copy that each post changes at once.

use weft_core::ErrorKind;
use weft_protocol::{Atomic, AtomicOp, Block, Completion, Direction, RemoteKey, Rights};

use crate::{
    memory::payload,
    messages::{Fate, NOTICES},
    plan::pick,
    world::{End, Purpose, World},
};

const COUNTER: usize = 8;

struct Window {
    node: usize,
    key: RemoteKey,
    rights: Rights,
    share: usize,
    model: Vec<u8>,
    /// By node: the one link that it uses, since two links keep no order between them.
    users: Vec<Option<usize>>,
    /// What the counter's users found in it.
    counted: Vec<u64>,
    revoking: bool,
    returned: Option<Vec<u8>>,
}

#[derive(Debug)]
enum Expects {
    Refusal,
    Bytes(Vec<u8>),
    Written,
    Word(u64),
    Count,
}

struct Request {
    window: usize,
    end: usize,
    expects: Expects,
    notice: Option<usize>,
    /// Once it has succeeded: whether it found what the model held.
    agreed: Option<bool>,
}

impl Request {
    /// Whether it may have changed any part of its share, or none.
    fn blurs(&self, window: usize, end: usize) -> bool {
        let changes = matches!(self.expects, Expects::Written | Expects::Word(_));
        (self.window, self.end) == (window, end) && changes && self.agreed.is_none()
    }
}

#[derive(Default)]
pub struct Remote {
    windows: Vec<Window>,
    requests: Vec<Request>,
}

impl Window {
    fn share_of(&self, node: usize) -> std::ops::Range<usize> {
        COUNTER + node * self.share..COUNTER + (node + 1) * self.share
    }
}

impl World {
    fn expose(&mut self, node: usize) -> usize {
        let share = self.length(self.plan.largest).max(1).next_multiple_of(8);
        let mut model = payload(node, share).repeat(self.nodes.len());
        model.splice(..0, [0; COUNTER]);
        let rights = Rights::from_bits_truncate(pick(&mut self.rng, &[7, 7, 7, 7, 1, 3, 6]));
        let memory = self.contiguous(node, &model);
        let key = self.engine(node).expose(memory, rights).unwrap();
        note!(self, "node {node} exposes window {} with {rights:?}", self.remote.windows.len());
        let (users, counted) = (vec![None; self.nodes.len()], Vec::new());
        let window = Window {
            node,
            key,
            rights,
            share,
            model,
            users,
            counted,
            revoking: false,
            returned: None,
        };
        self.remote.windows.push(window);
        self.remote.windows.len() - 1
    }

    /// Posts a request to the latest window of `end`'s peer.
    pub fn request(&mut self, end: usize) {
        let End { node, peer, other, .. } = self.ends[end];
        let target = self.ends[other].node;
        let latest = self.remote.windows.iter().rposition(|window| window.node == target);
        let latest = latest.filter(|at| !self.remote.windows[*at].revoking || self.rng.bool());
        let Some(at) = latest.or_else(|| self.is_alive(target).then(|| self.expose(target))) else {
            return;
        };
        let window = &mut self.remote.windows[at];
        if *window.users[node].get_or_insert(end) != end {
            return;
        }
        let (key, rights, share, size) =
            (window.key, window.rights, window.share_of(node), window.model.len());
        let refused = |right| !rights.contains(right);
        let (number, kind) = (self.remote.requests.len(), self.rng.u32(..6));
        let purpose = Purpose::Remote(number);
        let mut request =
            Request { window: at, end, expects: Expects::Refusal, notice: None, agreed: None };
        if kind < 2 {
            let (mut offset, mut atomic) = (0, Atomic::u64(AtomicOp::Add(1)));
            if !refused(Rights::ATOMIC) {
                request.expects = Expects::Count;
                if kind == 1 {
                    offset = share.start + self.rng.usize(..share.len() / 8) * 8;
                    (atomic, request.expects) = modify(&mut self.rng, &mut window.model[offset..]);
                }
            }
            note!(self, "request {number} on window {at}: {atomic:?} at {offset}");
            self.remote.requests.push(request);
            self.post(node, Some(end), purpose, |engine, ticket| {
                engine.post_atomic(peer, key, offset as u64, atomic, ticket)
            });
            return;
        }
        let (direction, right) = if kind < 4 {
            (Direction::Read, Rights::READ)
        } else {
            (Direction::Write, Rights::WRITE)
        };
        let mut allowed = !refused(right);
        let (mut blocks, mut total, count) = (Vec::new(), 0, pick(&mut self.rng, &[1, 1, 1, 2, 5]));
        for _ in 0..count {
            let len = self.length(share.len() / count);
            let remote = (share.start + self.rng.usize(..=share.len() - len)) as u64;
            blocks.push(Block { local: total, remote, len });
            total += len;
        }
        if self.rng.u32(..20) == 0 {
            (blocks[count - 1].remote, allowed) =
                ((size + 1 - blocks[count - 1].len) as u64, false);
        }
        let (source, model) = (payload(number, total), &mut self.remote.windows[at].model);
        let range = |block: &Block| block.remote as usize..block.remote as usize + block.len;
        if allowed && direction == Direction::Read {
            request.expects = Expects::Bytes(
                blocks.iter().map(|it| &model[range(it)]).collect::<Vec<_>>().concat(),
            );
        } else if allowed {
            blocks
                .iter()
                .for_each(|it| model[range(it)].copy_from_slice(&source[it.local..][..it.len]));
            request.expects = Expects::Written;
        }
        let memory = match direction {
            Direction::Read => self.writable(node, &vec![0; total]),
            Direction::Write => self.readable(node, source),
        };
        request.notice = (count > 1).then(|| self.new_message(end, NOTICES, 0));
        let notice = request.notice.map(|notice| {
            self.messages.all[notice].fate = Fate::Pending;
            self.messages.all[notice].tag
        });
        note!(self, "request {number} on window {at}: {direction:?} {blocks:?}, allowed {allowed}");
        self.remote.requests.push(request);
        self.post(node, Some(end), purpose, |engine, ticket| match blocks[..] {
            [only] => engine.post_move(peer, key, only.remote, direction, memory, ticket),
            _ => engine.post_batch(peer, key, direction, memory, blocks, notice, ticket),
        });
    }

    pub fn on_remote(&mut self, number: usize, done: Completion) {
        let request = &mut self.remote.requests[number];
        let window = &mut self.remote.windows[request.window];
        let denied = done.result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Denied);
        if let Some(notice) = request.notice {
            self.messages.all[notice].fate = match done.result {
                Ok(()) => Fate::Sent,
                Err(_) if denied => Fate::Cancelled,
                Err(_) => Fate::Failed,
            };
        }
        match (&done.result, &request.expects) {
            (Err(error), expects) if denied => {
                assert!(window.revoking || matches!(expects, Expects::Refusal), "{error}");
            }
            (Err(error), _) => self.check_lost(self.remote.requests[number].end, error),
            (Ok(()), Expects::Refusal) => panic!("request {number} went beyond its key"),
            (Ok(()), Expects::Bytes(bytes)) => {
                request.agreed = Some(done.memory.to_vec() == *bytes)
            }
            (Ok(()), Expects::Word(word)) => {
                request.agreed = Some(done.envelope.data == Some(*word))
            }
            (Ok(()), Expects::Written) => request.agreed = Some(true),
            (Ok(()), Expects::Count) => window.counted.push(done.envelope.data.unwrap()),
        }
        self.retire(done.memory);
    }

    /// A notice has come, so its bytes are there, unless something later has changed them.
    pub fn on_notice(&mut self, message: usize) {
        let requests = &self.remote.requests;
        let number = requests.iter().position(|request| request.notice == Some(message)).unwrap();
        let Request { window: at, end, .. } = requests[number];
        let blurred =
            requests.iter().enumerate().any(|(other, it)| other != number && it.blurs(at, end));
        let window = &self.remote.windows[at];
        if !blurred && !window.revoking {
            let share = window.share_of(self.ends[end].node);
            let (mut bytes, engine) =
                (vec![0; share.len()], self.nodes[window.node].engine.as_mut());
            engine.unwrap().read_exposed(window.key, share.start as u64, &mut bytes).unwrap();
            assert!(bytes == window.model[share], "the notice of request {number} came early");
        }
    }

    /// Revokes one window of `node`. False if it has none.
    pub fn revoke(&mut self, node: usize) -> bool {
        let open = |window: &Window| window.node == node && !window.revoking;
        let Some(at) = self.remote.windows.iter().position(open) else { return false };
        self.remote.windows[at].revoking = true;
        let key = self.remote.windows[at].key;
        self.post(node, None, Purpose::Revoke(at), |engine, ticket| {
            engine.post_revoke(key, ticket)
        });
        true
    }

    pub fn on_revoked(&mut self, window: usize, done: Completion) {
        done.result.unwrap();
        self.remote.windows[window].returned = Some(done.memory.to_vec());
        self.retire(done.memory);
    }

    /// With every window revoked: each request took effect once, and in order.
    pub fn check_remote(&self) {
        let Remote { windows, requests } = &self.remote;
        for (number, request) in requests.iter().enumerate() {
            let blurred =
                || requests[..number].iter().any(|it| it.blurs(request.window, request.end));
            assert!(
                request.agreed != Some(false) || blurred(),
                "request {number} found wrong bytes"
            );
        }
        for (at, window) in windows.iter().enumerate() {
            let Some(bytes) = &window.returned else { continue };
            for (node, user) in window.users.iter().enumerate() {
                let blurred = user.is_some_and(|end| requests.iter().any(|it| it.blurs(at, end)));
                let share = window.share_of(node);
                assert!(
                    blurred || bytes[share.clone()] == window.model[share],
                    "window {at}, share {node}"
                );
            }
            let total = u64::from_ne_bytes(*bytes.first_chunk().unwrap());
            let adds = requests
                .iter()
                .filter(|it| it.window == at && matches!(it.expects, Expects::Count));
            let mut counted = window.counted.clone();
            counted.sort_unstable();
            counted.push(total);
            let once = counted.is_sorted_by(|a, b| a < b) && total <= adds.count() as u64;
            assert!(once, "the counter of window {at} read {counted:?}");
        }
    }
}

/// Draws an atomic, and applies it to the start of `model`.
fn modify(rng: &mut fastrand::Rng, model: &mut [u8]) -> (Atomic, Expects) {
    let (wide, operand) = (rng.bool(), rng.u64(..));
    let old = match wide {
        true => u64::from_ne_bytes(*model.first_chunk().unwrap()),
        false => u32::from_ne_bytes(*model.first_chunk().unwrap()).into(),
    };
    let choices = [
        (AtomicOp::Add(operand), old.wrapping_add(operand)),
        (AtomicOp::Swap(operand), operand),
        (AtomicOp::CompareSwap { expected: old, new: operand }, operand),
        (AtomicOp::CompareSwap { expected: !old, new: operand }, old),
        (AtomicOp::And(operand), old & operand),
        (AtomicOp::Or(operand), old | operand),
        (AtomicOp::Xor(operand), old ^ operand),
    ];
    let (op, new) = pick(rng, &choices);
    match wide {
        true => model[..8].copy_from_slice(&new.to_ne_bytes()),
        false => model[..4].copy_from_slice(&(new as u32).to_ne_bytes()),
    }
    (if wide { Atomic::u64(op) } else { Atomic::u32(op) }, Expects::Word(old))
}
