//! One seed from start to end: random actions among faults, then calm, then a reckoning.

use std::time::Duration;

use weft_conformance::fault::Rates;
use weft_protocol::{Cancel, Selector};

use crate::{
    Tally,
    messages::SPACES,
    plan::{NOW, Weather, pick},
    world::{End, Purpose, World},
};

type Action = fn(&mut World, usize);

/// Each seed leaves some out and stresses others, since a bug that needs a few kinds hides among many.
const ACTIONS: [(Action, usize); 16] = [
    (World::send, 30),
    (World::look, 25),
    (World::request, 25),
    (World::use_channel, 30),
    (World::flush, 4),
    (World::abandon, 4),
    (|world, end| world.flood(end, World::send), 1),
    (|world, end| world.flood(end, World::look), 1),
    (World::cancel_one, 8),
    (World::connect, 2),
    (|world, end| _ = world.revoke(world.ends[end].node), 3),
    (World::wait, 6),
    (World::break_something, 5),
    (World::disconnect, 1),
    (|world, end| world.kill(world.ends[end].node), 1),
    (|world, _| _ = world.use_claim().map(|node| world.reap(node)), 3),
];

pub fn run(seed: u64, verbose: bool) -> Tally {
    let mut world = World::new(seed, verbose);
    note!(world, "{:?}", world.plan);
    world.play();
    world.calm_down();
    world.drain();
    world.reckon()
}

impl World {
    fn living(&self) -> Vec<usize> {
        (0..self.nodes.len()).filter(|node| self.is_alive(*node)).collect()
    }

    fn play(&mut self) {
        let mut weigh = |weight: usize| weight * pick(&mut self.rng, &[0, 0, 0, 1, 1, 1, 1, 6]);
        let drawn = ACTIONS.iter().flat_map(|(action, weight)| vec![*action; weigh(*weight)]);
        let actions: Vec<Action> = drawn.chain([World::send as Action; 10]).collect();
        if self.rng.u32(..3) > 0 {
            let end = self.link(0, 1);
            self.connect(end);
            self.reap(0);
            (0..30).for_each(|_| _ = self.turn());
        }
        for _ in 0..self.plan.actions {
            let Some(end) = self.choose_end() else { return };
            pick(&mut self.rng, &actions)(self, end);
            self.reap(self.ends[end].node);
            for _ in 0..self.rng.usize(..=self.plan.pace) {
                self.turn();
            }
        }
    }

    /// An end of a living node. Now and then it is a node's own, or one whose link has closed.
    fn choose_end(&mut self) -> Option<usize> {
        let node = self.rng.choice(self.living())?;
        if self.rng.u32(..15) == 0 {
            return Some(node);
        }
        let to = (node + self.rng.usize(1..self.nodes.len())) % self.nodes.len();
        let latest =
            self.ends.iter().rposition(|end| end.node == node && self.ends[end.other].node == to);
        match latest {
            Some(end) if !self.ends[end].closed || self.rng.bool() => Some(end),
            _ if self.is_alive(to) => Some(self.link(node, to)),
            _ => latest.or(Some(node)),
        }
    }

    /// Does one thing many times over, now and then often enough to fill a batch of envelopes.
    fn flood(&mut self, end: usize, action: Action) {
        let most = if self.plan.largest < 1000 && self.rng.u32(..10) == 0 { 200 } else { 12 };
        for _ in 0..self.rng.usize(..most) {
            action(self, end);
            self.reap(self.ends[end].node);
        }
    }

    fn connect(&mut self, end: usize) {
        let End { node, peer, .. } = self.ends[end];
        self.post(node, Some(end), Purpose::Connect, |engine, ticket| {
            let op = engine.post_connect(ticket);
            engine.resolve_connect(op, Ok(peer));
            op
        });
    }

    fn disconnect(&mut self, end: usize) {
        let End { node, peer, other, .. } = self.ends[end];
        let patience = Duration::from_millis(pick(&mut self.rng, &[0, 5, 10_000]));
        note!(self, "node {node} disconnects end {end} within {patience:?}");
        self.ends[end].leaving = end != other;
        self.engine(node).disconnect(peer, patience);
    }

    fn cancel_one(&mut self, end: usize) {
        let node = self.ends[end].node;
        let own: Vec<_> =
            self.pending.keys().filter(|(owner, _)| *owner == node).copied().collect();
        if let Some((_, op)) = self.rng.choice(own) {
            self.cancel(node, op);
        }
    }

    /// Lets time pass for all, or stops one node while the others go on.
    fn wait(&mut self, end: usize) {
        let time = Duration::from_millis(pick(&mut self.rng, &[2, 12, 12, 600, 5000]));
        let (node, stops) = (self.ends[end].node, self.rng.bool());
        note!(self, "{time:?} pass; node {node} stops: {stops}");
        if stops {
            self.nodes[node].stopped_until = NOW.get() + time;
        }
        for _ in 0..4 {
            self.pass(time / 4);
            (0..self.plan.pace * 2).for_each(|_| _ = self.turn());
        }
    }

    fn break_something(&mut self, end: usize) {
        let (node, kind) = (self.ends[end].node, self.rng.u32(..5));
        let provider = if self.rng.bool() { 0 } else { self.plan.poses.len() - 1 };
        if self.plan.weather != Weather::Calm {
            note!(
                self,
                "node {node}, provider {provider}: {}",
                ["outage", "repair", "cut"][kind.min(2) as usize]
            );
            let faults = &self.nodes[node].faults[provider];
            match kind {
                0 => faults.begin_outage(),
                1 => faults.end_outage(),
                _ => faults.cut_after(self.rng.u64(..12)),
            }
            self.nodes[node].asleep = None;
        }
    }

    /// Ends the faults, lets everything run out, and checks that only what has a reason still waits.
    fn calm_down(&mut self) {
        note!(self, "the faults end");
        let repairs = self.plan.weather != Weather::Fatal || self.rng.bool();
        for faults in self.nodes.iter().flat_map(|node| &node.faults) {
            faults.set(Rates { cut: 0.0, ..self.plan.rates });
            if repairs {
                faults.end_outage();
            }
        }
        self.settle();
        self.check_nothing_is_overlooked();
        self.check_channels();
        for (key, pending) in &self.pending {
            let may_wait = !matches!(
                pending.purpose,
                Purpose::Connect | Purpose::Remote(_) | Purpose::Revoke(_)
            );
            let open = pending.end.is_none_or(|end| self.is_healthy(end));
            assert!(may_wait && open, "{key:?} hangs: {pending:?}");
        }
        for node in self.living() {
            if !self.messages.overdrawn && self.nodes[node].budget < 1 << 20 {
                let stored = self.engine(node).stats().get("unmatched_bytes");
                assert!(stored <= self.nodes[node].budget as u64, "node {node} stores {stored}");
            }
        }
    }

    /// Receives every message that is left, and ends all else that users have begun.
    fn drain(&mut self) {
        note!(self, "the drain begins");
        self.cancel_looks();
        while let Some(node) = self.use_claim() {
            self.reap(node);
        }
        for at in 0..self.channels.len() {
            (0..2).for_each(|side| self.close_channel(at, side));
        }
        self.messages.draining = true;
        for node in self.living() {
            SPACES
                .iter()
                .for_each(|space| self.receive_bytes(node, Selector::ANY.in_space(*space)));
            self.reap(node);
            while self.revoke(node) {
                self.reap(node);
            }
        }
        self.settle();
        self.cancel_looks();
    }

    fn cancel_looks(&mut self) {
        let looks = self.pending.iter().filter(|(_, it)| matches!(it.purpose, Purpose::Look(_)));
        for (node, op) in looks.map(|(key, _)| *key).collect::<Vec<_>>() {
            assert_eq!(self.cancel(node, op), Cancel::Cancelled, "{op:?} matched, and hangs");
        }
    }

    fn reckon(mut self) -> Tally {
        assert!(self.pending.is_empty(), "these hang: {:?}", self.pending);
        self.check_messages();
        self.check_remote();
        self.check_retired();
        for node in self.living() {
            self.nodes[node].favourite = None;
            let stats = self.engine(node).stats();
            // A peer that has shared a large copy keeps one operation, for its board.
            let boards = if self.plan.largest > 100_000 { stats.get("peers") + 1 } else { 0 };
            assert!(stats.get("operations") <= boards, "operations are left on node {node}");
            for gauge in ["unmatched_bytes", "replay_bytes", "registered_bytes"] {
                assert_eq!(stats.get(gauge), 0, "{gauge} are left on node {node}");
            }
            assert!(!self.engine(node).has_quarantine());
            stats.iter().for_each(|(name, value)| self.count(name, value));
            if self.plan.weather == Weather::Rough {
                self.check_providers(node, stats.get("failovers"));
            }
        }
        for faults in self.nodes.iter().flat_map(|node| node.faults.clone()).collect::<Vec<_>>() {
            let counts = faults.counts();
            self.count("cuts", counts.cuts);
            self.count("lost", counts.lost);
            self.count("duplicated", counts.duplicated);
            self.count("reordered", counts.reordered);
            self.count("turned_away", counts.turned_away);
        }
        self.count("nanoseconds", self.elapsed().as_nanos() as u64);
        self.tally
    }

    /// Every peer is back on the best provider.
    fn check_providers(&mut self, node: usize, failovers: u64) {
        for end in self.nodes.len()..self.ends.len() {
            let End { node: owner, peer, joined, .. } = self.ends[end];
            if owner == node && joined && self.is_healthy(end) {
                let (provider, reason) = self.engine(node).provider_of(peer).unwrap();
                assert_eq!(provider, Some("best"), "end {end}: {reason}");
            }
        }
        self.count("returns_to_best", (failovers > 0).into());
    }
}
