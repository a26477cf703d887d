//! Every setting that is not one provider's own.

use weft_core::{
    Setting,
    SettingKind::{Choice, Flag, Size, Text, Time},
    Value,
};
use weft_protocol::{EagerCopy, Policies, Registration, Reliability, Rendezvous};

const MOST: u64 = 1 << 50;
const MAX_EAGER: u64 = Policies::MAX_EAGER as u64;

/// The settings of the whole fabric. A default is read like any value, unless it is for `Text`.
#[rustfmt::skip]
pub(super) const GENERAL: &[Setting] = &[
    Setting::new("provider", Text, "the best for each peer", "The providers to use, in order of preference"),
    Setting::new("budget", Size(4 << 10, MOST), "64 MiB", "An endpoint's memory for unmatched messages"),
    Setting::new("untagged_limit", Size(0, MOST), "1 GiB", "The largest message that a receive allocates for"),
    Setting::new("peer_timeout", Time, "30s", "How soon a vanished host is noticed"),
    Setting::new("close_timeout", Time, "10s", "How long closing waits for sends to leave"),
    Setting::new("spin", Time, "200us", "How long a wait polls before it sleeps"),
    Setting::new("auth_key", Text, "none", "The secret that peers who meet by name must share"),
    Setting::new("allow_unauthenticated", Flag, "false", "Listen beyond loopback with no key"),
    Setting::new("bind", Text, "every interface", "The IP address at which an endpoint listens"),
    Setting::new("advertise", Text, "chosen from the interfaces", "The one or two IP addresses that peers dial"),
];

/// A field of [`Policies`], as a setting.
pub(super) struct Policy {
    pub setting: Setting,
    pub get: fn(&Policies) -> Value,
    pub set: fn(&mut Policies, &Value),
}

macro_rules! size {
    ($field:ident, $most:expr, $help:literal) => {
        Policy {
            setting: Setting::new(stringify!($field), Size(0, $most), "", $help),
            get: |policies| Value::Number(policies.$field as u64),
            set: |policies, value| {
                if let Value::Number(size) = value {
                    policies.$field = usize::try_from(*size).unwrap_or(usize::MAX);
                }
            },
        }
    };
}

macro_rules! choice {
    ($field:ident: $type:ident { $($word:literal => $variant:ident),* }, $help:literal) => {
        Policy {
            setting: Setting::new(stringify!($field), Choice(&[$($word),*]), "", $help),
            get: |policies| Value::Text(match policies.$field { $($type::$variant => $word),* }.into()),
            set: |policies, value| $(if *value == Value::Text($word.into()) {
                policies.$field = $type::$variant;
            })else*,
        }
    };
}

/// The policies, whose defaults follow from each provider's capabilities.
pub(super) const POLICIES: &[Policy] = &[
    size!(inline_limit, MAX_EAGER, "Packets up to this size are filled in place"),
    size!(eager_limit, MAX_EAGER, "Messages up to this size leave before their receive is posted"),
    size!(mapped_limit, MAX_EAGER, "The eager limit for memory that the peer can map"),
    choice!(eager_copy: EagerCopy { "always" => Always, "adaptive" => Adaptive },
        "Whether a buffer in frequent use is sent with no copy"),
    choice!(rendezvous: Rendezvous {
        "auto" => Auto, "read" => Read, "write" => Write, "pipeline" => Pipeline, "both" => Both
    }, "How larger messages move"),
    choice!(reliability: Reliability {
        "transport" => Transport, "retransmit" => Retransmit, "resilient" => Resilient
    }, "What happens when packets or connections are lost"),
    choice!(registration: Registration {
        "per-operation" => PerOperation, "cached" => Cached, "predictive" => Predictive
    }, "When memory is pinned and unpinned"),
    size!(registration_budget, MOST, "The most bytes that stay pinned for reuse"),
];

/// The policies' settings alone.
pub(super) fn policies() -> impl Iterator<Item = &'static Setting> + Clone {
    POLICIES.iter().map(|policy| &policy.setting)
}
