//! Real processes on hosts made of network namespaces. It needs root: run `cargo xtask net`.
//!
//! A `host` runs `actor`s, which are this program again, told line by line what to do. The cases are
//! in `routes` and `faults`.

mod actor;
mod faults;
mod host;
mod routes;

use libtest_mimic::{Arguments, Trial};

macro_rules! trials {
    ($($case:path),* $(,)?) => {
        vec![$(Trial::test(stringify!($case), || Ok($case())).with_ignored_flag(true)),*]
    };
}

fn main() {
    if std::env::args().nth(1).as_deref() == Some(actor::FLAG) {
        return actor::serve();
    }
    let trials = trials![
        routes::near_peers_use_shm_far_ones_tcp_and_any_source_sees_all,
        routes::a_wrong_first_address_is_passed_over,
        routes::hosts_with_only_ipv6_meet,
        routes::a_client_behind_nat_is_served_and_survives_resets,
        routes::containers_that_share_only_a_socket_directory_use_shm,
        faults::cat_is_exact_through_100_resets,
        faults::a_vanished_host_fails_its_operations_and_no_others,
        faults::an_outage_shorter_than_the_time_out_loses_nothing,
        faults::a_far_peer_that_is_stopped_past_the_time_out_loses_nothing,
        faults::a_new_process_at_the_same_port_is_a_new_peer,
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
