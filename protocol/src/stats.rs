//! Counters and gauges.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::Engine;

/// An endpoint's counters and gauges by name, its providers' included.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Stats(BTreeMap<String, u64>);

impl Stats {
    /// The value of `name`, or 0 if nothing reports it.
    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    /// Every name and value, in alphabetical order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, value)| (name.as_str(), *value))
    }

    /// Adds `value` to `name`.
    #[doc(hidden)]
    pub fn add(&mut self, name: &str, value: u64) {
        *self.0.entry(name.to_owned()).or_default() += value;
    }
}

macro_rules! counters {
    ($($name:ident),* $(,)?) => {
        #[derive(Default)]
        pub(crate) struct Counters {
            $(pub $name: u64,)*
        }

        impl Counters {
            fn report(&self, stats: &mut Stats) {
                $(stats.add(stringify!($name), self.$name);)*
            }
        }
    };
}

counters! {
    eager_sends, zero_copy_eager_sends, rendezvous_sends, messages_received, control_frames,
    bytes_copied_out, bytes_copied_in, bytes_gathered, bytes_read, bytes_written,
    absorbed_messages, envelopes_offered, tagged_searches, remote_operations, copies_shared, lane_messages, lanes_halted,
    connections_broken, reconnects, failovers, replayed_frames,
}

impl Engine {
    /// A snapshot of the counters and gauges.
    pub fn stats(&self) -> Stats {
        let mut stats = Stats::default();
        self.counters.report(&mut stats);
        stats.add("messages_sent", self.counters.eager_sends + self.counters.rendezvous_sends);
        stats.add("peers", self.peers.len() as u64 - 1);
        stats.add("operations", self.ops.len() as u64);
        stats.add("posted_receives", self.posted.len() as u64);
        stats.add("unmatched_messages", self.unmatched.len() as u64);
        stats.add("unmatched_bytes", self.pool.stored() as u64);
        let replay: usize = self.peers.iter().map(|(_, peer)| peer.outbox.replay_bytes()).sum();
        stats.add("replay_bytes", replay as u64);
        for rail in &self.rails {
            rail.counters(&mut |name, value| stats.add(name, value));
        }
        stats
    }
}
