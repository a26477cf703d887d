//! Where the provider's sockets listen.

use std::net::{IpAddr, UdpSocket};

use weft_core::{Provider, Reach, Route, Settings};

#[test]
fn a_socket_is_bound_only_at_the_address_of_its_route() {
    let mut endpoint = weft_udp::Udp.open(&Settings::default()).unwrap().endpoint().unwrap();
    let mut port_at = |ip: IpAddr| {
        let route = Route { reach: Reach::Network, leads: true, local: vec![ip], remote: vec![ip] };
        let (_, blob) = endpoint.offer(&route).unwrap();
        u16::from_le_bytes(*blob.bytes.last_chunk().unwrap())
    };
    for ip in [[127, 0, 77, 1], [127, 0, 77, 2]].map(IpAddr::from) {
        let port = port_at(ip);
        assert_eq!(port_at(ip), port, "peers at one address share a socket");
        assert!(UdpSocket::bind((ip, port)).is_err());
        // No other socket can hold this port on every address, as ours has it on one.
        UdpSocket::bind(("127.0.77.3", port)).expect("the port is free on other addresses");
    }
}
