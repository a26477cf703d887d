//! What users can change.

use std::time::Duration;

use weft_core::{
    Setting,
    SettingKind::{Choice, Count, Size, Text, Time},
    Settings,
};

use crate::choice::Wish;

/// How often a reliable connection sends again. Soft-RoCE takes 7, the largest, to mean for ever.
pub(crate) const RETRIES: u8 = 6;

pub(crate) const ALL: &[Setting] = &[
    Setting::new("verbs.device", Text, "the best active one", "The RDMA device, such as mlx5_0"),
    Setting::new("verbs.port", Count(1, 255), "the best active one", "The device's port"),
    Setting::new("verbs.gid_index", Count(0, 255), "chosen for each peer", "The port's address"),
    Setting::new(
        "verbs.mtu",
        Choice(&["256", "512", "1024", "2048", "4096"]),
        "the port's",
        "The largest packet on the wire",
    ),
    Setting::new("verbs.pkey_index", Count(0, 65535), "0", "The InfiniBand partition"),
    Setting::new("verbs.service_level", Count(0, 15), "0", "The InfiniBand service level"),
    Setting::new(
        "verbs.traffic_class",
        Count(0, 255),
        "0",
        "The RoCE traffic class: 4 times the DSCP",
    ),
    Setting::new("verbs.timeout", Time, "1s", "How long a silent path is tried before it fails"),
    Setting::new(
        "verbs.inline",
        Size(0, 1024),
        "220",
        "The largest packet inside its work request",
    ),
    Setting::new(
        "verbs.receives",
        Count(4, 4096),
        "32, or 128 for verbs:ud",
        "Receive buffers for each peer (verbs:rc), or in the shared queue at first",
    ),
    Setting::new(
        "verbs.max_receives",
        Count(4, 1 << 16),
        "1024, within an eighth of `ulimit -l`",
        "Receive buffers that the shared queue may grow to",
    ),
    Setting::new(
        "verbs.lanes",
        Count(0, 1 << 16),
        "256",
        "Channels that get a queue pair of their own",
    ),
];

/// The settings as read. `None` leaves the choice to the device and the locked-memory limit.
#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub wish: Wish,
    pub pkey_index: u16,
    pub service_level: u8,
    pub traffic_class: u8,
    /// One try waits 4.096 µs times two to this power.
    pub ack_timeout: u8,
    pub inline: usize,
    pub receives: Option<usize>,
    pub max_receives: Option<usize>,
    pub lanes: usize,
}

impl Options {
    pub fn read(settings: &Settings) -> Self {
        let byte = |key| settings.number(key).map(|number| number as u8);
        let count = |key| settings.number(key).map(|number| number as usize);
        Self {
            wish: Wish {
                device: settings.text("verbs.device").map(str::to_owned),
                port: byte("verbs.port"),
                gid_index: byte("verbs.gid_index"),
                mtu: settings.text("verbs.mtu").and_then(|mtu| mtu.parse().ok()),
            },
            pkey_index: count("verbs.pkey_index").unwrap_or(0) as u16,
            service_level: byte("verbs.service_level").unwrap_or(0),
            traffic_class: byte("verbs.traffic_class").unwrap_or(0),
            ack_timeout: ack_timeout(
                settings.time("verbs.timeout").unwrap_or(Duration::from_secs(1)),
            ),
            inline: count("verbs.inline").unwrap_or(220),
            receives: count("verbs.receives"),
            max_receives: count("verbs.max_receives"),
            lanes: count("verbs.lanes").unwrap_or(256),
        }
    }
}

/// The exponent at which all tries together come nearest to `total`. Zero would mean for ever.
fn ack_timeout(total: Duration) -> u8 {
    let one_try = total.as_secs_f64() / f64::from(RETRIES + 1);
    (one_try / 4.096e-6).log2().round().clamp(1.0, 31.0) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_timeout_is_spread_over_all_tries_and_never_means_for_ever() {
        for (millis, exponent) in [(0, 1), (500, 14), (1000, 15), (2000, 16), (u64::MAX, 31)] {
            assert_eq!(ack_timeout(Duration::from_millis(millis)), exponent, "{millis} ms");
        }
    }
}
