use super::{Flavour::*, *};

type Table<'a> = &'a [(u8, Flavour, &'a str)];

/// What a dual-stack ConnectX card lists.
const DUAL: Table = &[
    (0, RoceV1, "fe80::1"),
    (1, RoceV2, "fe80::1"),
    (2, RoceV1, "::ffff:192.0.2.1"),
    (3, RoceV2, "::ffff:192.0.2.1"),
    (4, RoceV1, "2001:db8::1"),
    (5, RoceV2, "2001:db8::1"),
];
const IPV6_ONLY: Table = &[(0, RoceV2, "fe80::2"), (1, RoceV2, "2001:db8::2")];
const LINK_LOCAL: Table = &[(0, RoceV1, "fe80::3"), (1, RoceV2, "fe80::3")];
const V1_ONLY: Table = &[(0, RoceV1, "fe80::4"), (1, RoceV1, "::ffff:192.0.2.4")];
const IB: Table = &[(0, InfiniBand, "fe80::2:c903:0:1"), (1, InfiniBand, "fe80::")];

fn port(device: &str, table: Table) -> Port {
    let gid =
        |&(index, flavour, raw): &(_, _, &str)| Gid { index, flavour, raw: raw.parse().unwrap() };
    Port {
        device: device.into(),
        number: 1,
        active: true,
        iwarp: false,
        lid: 0,
        needs_grh: false,
        mtu: 4096,
        megabits: 100_000,
        gids: table.iter().map(gid).collect(),
    }
}

fn place(table: Table) -> Place {
    port("card", table).place(&Wish::default(), &[]).unwrap()
}

#[test]
fn the_best_address_is_v2_before_v1_and_routable_before_link_local() {
    let cases: &[(Table, u8)] = &[
        (DUAL, 3),
        (IPV6_ONLY, 1),
        (LINK_LOCAL, 1),
        (V1_ONLY, 1),
        (IB, 0),
        // A container sees only its own entries of the table.
        (&[(0, RoceV2, "::"), (6, RoceV1, "::ffff:192.0.2.9"), (207, RoceV2, "fd00::9")], 207),
        (&[(0, RoceV2, "::ffff:169.254.0.1"), (1, RoceV2, "2001:db8::1")], 1),
    ];
    for (table, index) in cases {
        assert_eq!(place(table).gids[0].index, *index, "{table:?}");
    }
}

#[test]
fn the_address_that_the_peer_already_reaches_wins_within_its_class() {
    let port = port("card", &[(1, RoceV2, "::ffff:192.0.2.1"), (2, RoceV2, "::ffff:203.0.113.1")]);
    let place = port.place(&Wish::default(), &["203.0.113.1".parse().unwrap()]).unwrap();
    assert_eq!(place.gids.iter().map(|gid| gid.index).collect::<Vec<_>>(), [2]);
}

#[test]
fn two_ends_meet_on_the_best_class_that_both_have() {
    for (other, ours, theirs) in
        [(DUAL, 3, 3), (IPV6_ONLY, 5, 1), (LINK_LOCAL, 1, 1), (V1_ONLY, 2, 1)]
    {
        let source = |from, to| place(from).path_to(&place(to)).unwrap().global.unwrap().0;
        assert_eq!((source(DUAL, other), source(other, DUAL)), (ours, theirs), "{other:?}");
    }
    for (one, other) in [(IB, DUAL), (IPV6_ONLY, V1_ONLY)] {
        let error = place(one).path_to(&place(other)).unwrap_err();
        assert!(error.to_string().contains("verbs.gid_index"), "{error}");
    }
}

#[test]
fn infiniband_goes_by_lid_unless_it_must_be_routed() {
    let here = Place { lid: 4, ..place(IB) };
    let near = Place { lid: 9, mtu: 2048, ..place(&[(0, InfiniBand, "fe80::7")]) };
    assert_eq!(here.path_to(&near).unwrap(), Path { lid: 9, mtu: 2048, global: None });
    let far = Place { lid: 9, ..place(&[(0, InfiniBand, "fec0::7")]) };
    for peer in [far, Place { needs_grh: true, ..near }] {
        assert_eq!(here.path_to(&peer).unwrap().global, Some((0, peer.gids[0].raw)));
    }
}

#[test]
fn the_best_port_is_active_then_routable_then_fast_then_first_by_name() {
    let slow = |port| Port { megabits: 25_000, ..port };
    let pairs = [
        (Port { active: false, ..port("a", IB) }, port("b", V1_ONLY)),
        (Port { iwarp: true, ..port("a", DUAL) }, port("b", V1_ONLY)),
        (port("a", &[]), port("b", LINK_LOCAL)),
        (port("a", LINK_LOCAL), slow(port("b", IPV6_ONLY))),
        (port("a", DUAL), port("b", IB)),
        (slow(port("a", DUAL)), port("b", IPV6_ONLY)),
        (port("b", DUAL), port("a", DUAL)),
    ];
    for (worse, better) in pairs {
        let ports = [worse, better];
        assert_eq!(best_port(&ports, &Wish::default()), Ok(1), "{ports:?}");
    }
}

#[test]
fn a_wish_is_followed_or_refused_with_the_choices() {
    let ports = [
        port("mlx5_0", DUAL),
        Port { mtu: 1024, ..port("rxe0", IPV6_ONLY) },
        Port { number: 2, active: false, ..port("mlx5_0", DUAL) },
    ];
    let on = |device: &str| Wish { device: Some(device.into()), ..Wish::default() };
    assert_eq!(best_port(&ports, &on("RXE0")), Ok(1));
    let wish = Wish { gid_index: Some(0), mtu: Some(512), ..on("mlx5_0") };
    let place = ports[0].place(&wish, &[]).unwrap();
    assert_eq!((place.gids.len(), place.gids[0].index, place.mtu), (1, 0, 512));
    for (wish, says) in [
        (on("mlx\n"), "verbs.device (mlx\\n) and verbs.port (any) match none of mlx5_0 port 1"),
        (Wish { port: Some(2), ..on("mlx5_0") }, "mlx5_0 port 2 is down"),
        (Wish { gid_index: Some(3), ..on("rxe0") }, "GID 1 (RoCE v2, 2001:db8::2)"),
        (Wish { mtu: Some(4096), ..on("rxe0") }, "has an MTU of 1024"),
    ] {
        let error = best_port(&ports, &wish).unwrap_err();
        assert!(error.to_string().contains(says), "{error}");
    }
}
