//! Listening and connecting by name.

use std::{fs, net::TcpListener, os::unix::net::UnixListener};

use weft_core::{ErrorKind, Reach};

use super::*;

fn keyed(key: Option<&str>) -> Options {
    Options { auth_key: key.map(Into::into), ..options() }
}

fn meet(client: &mut End, server: &mut End, name: &Name) -> Reach {
    client.dial_name(name);
    run([client, server], |[client, _]| !client.named.is_empty());
    assert_eq!(client.named[0], Ok(client.link()));
    assert_eq!((&*client.story, client.up[0].1), ("UN", server.address()));
    converse(client, server);
    client.up[0].2.reach
}

#[test]
fn names_parse_as_people_type_them() {
    for text in ["node7:7000", "[::1]:0", "[fe80::1%eth0]:1", "/run/a:b", "./x", "weft.sock"] {
        assert_eq!(format!(" {text}\r\n").parse::<Name>().unwrap().to_string(), text);
    }
    for text in ["", "node7", ":7000", "::1:7000", "a:70000", "tcp://a:1", "a b:1", "/a\0b"] {
        assert_says(&text.parse::<Name>().unwrap_err(), ErrorKind::Invalid, "write host:port");
    }
}

#[test]
fn a_neighbour_found_at_a_port_is_joined_over_its_unix_socket() {
    let (mut client, mut server) = (End::near(no_network()), End::near(no_network()));
    let port = socket_address(&server.listen("localhost:0")).port();
    let name = Name::Tcp { host: "localhost".into(), port };
    assert_eq!(meet(&mut client, &mut server, &name), Reach::Process);
}

#[test]
fn a_name_may_be_ipv6() {
    if TcpListener::bind("[::1]:0").is_err() {
        return eprintln!("skipped: this host has no IPv6 loopback");
    }
    let (mut client, mut server) = (End::far(no_network()), End::far(no_network()));
    let name = server.listen("[::1]:0");
    assert_eq!(meet(&mut client, &mut server, &name), Reach::Network);
    assert_eq!(client.up[0].2.remote, [socket_address(&name).ip()]);
}

#[test]
fn a_path_joins_network_namespaces_and_is_removed_on_drop() {
    let scratch = Scratch::new();
    let (mut client, mut server) = (End::far(no_network()), End::far(no_network()));
    let name = server.listen(&scratch.path());
    assert_eq!(meet(&mut client, &mut server, &name), Reach::Process);
    drop(server);
    assert!(!fs::exists(scratch.path()).unwrap());
}

#[test]
fn a_name_of_a_known_peer_gives_the_old_link() {
    for (mut a, mut b) in pairs() {
        connect(&mut b, &mut a);
        a.dial_name(&b.listen("127.0.0.1:0"));
        run([&mut a, &mut b], |[a, b]| a.story == "UN" && b.links.connections.len() == 1);
        assert_eq!((&a.named[0], &*b.story), (&Ok(a.link()), "U"));
    }
}

#[test]
fn only_a_stale_socket_file_is_replaced() {
    let (scratch, mut end) = (Scratch::new(), End::near(no_network()));
    let name = Name::Path(scratch.path().into());
    fs::write(scratch.path(), "precious").unwrap();
    assert_says(&end.links.listen(&name).unwrap_err(), ErrorKind::Io, "not a socket");
    assert_eq!(fs::read(scratch.path()).unwrap(), b"precious");
    fs::remove_file(scratch.path()).unwrap();

    let live = UnixListener::bind(scratch.path()).unwrap();
    assert_says(&end.links.listen(&name).unwrap_err(), ErrorKind::Io, "listens there already");
    // Another test's child may hold a copy of the descriptor for a moment.
    rustix::net::shutdown(&live, rustix::net::Shutdown::Both).unwrap();
    end.links.listen(&name).unwrap();
    meet(&mut End::near(no_network()), &mut end, &name);
}

#[test]
fn a_successors_socket_file_is_left_alone() {
    let (scratch, mut old, mut new) = (Scratch::new(), End::near(options()), End::near(options()));
    old.listen(&scratch.path());
    fs::remove_file(scratch.path()).unwrap();
    let name = new.listen(&scratch.path());
    drop(old);
    meet(&mut End::near(options()), &mut new, &name);
}

#[test]
fn names_that_lead_nowhere_say_why() {
    let (scratch, mut end) = (Scratch::new(), End::near(options()));
    let long = Name::Path(format!("/tmp/{}", "x".repeat(200)).into());
    assert_says(&end.links.listen(&long).unwrap_err(), ErrorKind::Invalid, "limit is 107");
    let cases = [
        (long, ErrorKind::Invalid, "limit is 107"),
        (Name::Path(scratch.path().into()), ErrorKind::Unreachable, "nothing listens"),
        (End::near(options()).listen("127.0.0.3:0"), ErrorKind::Unreachable, "nothing listens"),
        (end.listen("127.0.0.1:0"), ErrorKind::Invalid, "itself"),
        // Refused by the resolver without a query.
        (Name::Tcp { host: "a\0b".into(), port: 1 }, ErrorKind::Unreachable, "check the name"),
    ];
    for (name, kind, words) in cases {
        end.dial_name(&name);
        run([&mut end], |[end]| end.named.len() == 1 && end.is_empty());
        assert_says(&end.named.remove(0).unwrap_err(), kind, words);
    }
}

#[test]
fn a_port_that_says_nothing_times_out() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut end = End::near(impatient());
    end.dial_name(&silent.local_addr().unwrap().into());
    run([&mut end], |[end]| end.story == "N");
    assert_says(end.named[0].as_ref().unwrap_err(), ErrorKind::Unreachable, "FABRIC_PEER_TIMEOUT");
}

#[test]
fn a_path_that_says_nothing_times_out() {
    let scratch = Scratch::new();
    let _silent = UnixListener::bind(scratch.path()).unwrap();
    let mut end = End::near(Options { peer_timeout: Duration::from_millis(50), ..options() });
    end.dial_name(&Name::Path(scratch.path().into()));
    run([&mut end], |[end]| end.story == "N" && end.is_empty());
    assert_says(end.named[0].as_ref().unwrap_err(), ErrorKind::Unreachable, "said nothing");
}

#[test]
fn listening_beyond_loopback_needs_a_key_or_the_opt_out() {
    let anywhere = "0.0.0.0:0".parse().unwrap();
    for key in [None, Some("")] {
        let error = End::near(keyed(key)).links.listen(&anywhere).unwrap_err();
        assert_says(&error, ErrorKind::Denied, "FABRIC_AUTH_KEY");
        assert_says(&error, ErrorKind::Denied, "FABRIC_ALLOW_UNAUTHENTICATED");
    }
    End::near(keyed(Some("k"))).links.listen(&anywhere).unwrap();
    let open = Options { allow_unauthenticated: true, ..options() };
    End::near(open).links.listen(&anywhere).unwrap();
}

#[test]
fn both_ends_must_have_the_same_key() {
    for (ours, theirs) in [(Some("a"), Some("b")), (None, Some("b")), (Some("a"), None)] {
        let (mut client, mut server) = (End::far(keyed(ours)), End::far(keyed(theirs)));
        let name = server.listen("127.0.0.1:0");
        client.dial_name(&name);
        run([&mut client, &mut server], |[client, _]| client.story == "N");
        assert_says(client.named[0].as_ref().unwrap_err(), ErrorKind::Denied, "FABRIC_AUTH_KEY");
        assert_eq!(server.story, "");
        meet(&mut End::far(keyed(theirs)), &mut server, &name);
    }
}

#[test]
fn an_addresss_own_port_tells_the_address_to_nobody() {
    let (mut client, mut server) = (End::far(options()), End::far(options()));
    client.dial_name(&SocketAddr::new(LOOPBACK, server.address().port()).into());
    run([&mut client, &mut server], |[client, _]| client.story == "N");
    assert!(client.named[0].is_err() && server.story.is_empty());
}
