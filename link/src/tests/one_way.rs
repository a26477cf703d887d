//! Clients that cannot be dialled, as behind NAT. A killed one is in `processes`.

use std::net::TcpListener;

use rustix::net::{connect_unspec, sockopt::tcp_keepidle};
use weft_core::ErrorKind;

use super::*;
use crate::way_back::WayBack;

#[test]
fn a_client_watches_for_resets_and_has_exited_if_it_stays_away_after_losing_every_connection() {
    let (client, mut server) = came_by_name("127.0.0.1:0");
    assert_eq!(tcp_keepidle(client.carrier()), Ok(Duration::from_secs(1)));
    assert_eq!(client.reset(), 1);
    let start = now();
    run([&mut server], |[server]| server.story == "UDG" && server.is_empty());
    assert!(now() - start > Duration::from_millis(1500), "it had no time for a keepalive");
    assert_says(&server.down[0], ErrorKind::PeerLost, "exited");
}

#[test]
fn a_stopped_client_outlasts_a_reset_of_its_control_connection() {
    let (mut client, mut server) = came_by_name("127.0.0.1:0");
    connect_unspec(client.carrier()).unwrap();
    run([&mut server], |[server]| !server.links.dials.is_empty());
    run_for([&mut server], Duration::from_secs(2));
    converse(&mut client, &mut server);
    assert_eq!((&*client.story, &*server.story), ("UNM", "UM"));
}

#[test]
fn a_lifeline_that_is_reset_is_replaced() {
    let (mut client, mut server) = came_by_name("127.0.0.1:0");
    let lifeline = client.links.links[&client.link()].lifeline.socket().unwrap();
    connect_unspec(&client.links.connections[&lifeline].stream.socket).unwrap();
    run([&mut server], |[server]| !watches(server));
    run([&mut client, &mut server], |[_, server]| watches(server));
    converse(&mut client, &mut server);
    assert_eq!([&client, &server].map(|end| end.links.connections.len()), [2, 2]);
}

#[test]
fn a_client_whose_firewall_drops_connections_keeps_a_lifeline_too() {
    let (mut client, mut server) = (End::far(options()), End::far(options()));
    if !client.links.door.sockets().filter(|socket| socket.tcp).all(black_hole) {
        return;
    }
    connect(&mut client, &mut server);
    run([&mut client, &mut server], |[_, server]| watches(server));
    // As an exit with unread bytes does it.
    connect_unspec(client.carrier()).unwrap();
    drop(client);
    let start = now();
    run([&mut server], |[server]| server.story == "UDG" && server.is_empty());
    assert!(now() - start < Duration::from_secs(1));
    assert_says(&server.down[0], ErrorKind::PeerLost, "exited");
}

#[test]
fn a_client_that_can_be_dialled_keeps_no_lifeline() {
    let (mut client, mut server) = (End::far(options()), End::far(options()));
    connect(&mut client, &mut server);
    run([&mut client, &mut server], |ends| ends.iter().all(|end| end.links.deadline().is_none()));
    converse(&mut client, &mut server);
    assert!(server.links.links[&server.link()].way_back == WayBack::Open && !watches(&client));
}

#[test]
fn a_silent_listener_at_a_clients_advertised_address_does_not_hide_its_exit() {
    let elsewhere = Ipv4Addr::new(127, 0, 0, 7).into();
    let mut client = End::far(Options { advertise: vec![elsewhere], ..options() });
    let _silent = TcpListener::bind((elsewhere, client.address().port())).unwrap();
    let mut server = End::far(options());
    connect(&mut client, &mut server);
    drop(client);
    let start = now();
    run([&mut server], |[server]| server.story == "UDG");
    assert!(now() - start < Duration::from_secs(1));
    assert_says(&server.down[0], ErrorKind::PeerLost, "exited");
}
