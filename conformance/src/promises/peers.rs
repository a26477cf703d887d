//! Meeting, peer ids and events.

use weft::{Address, ErrorKind, PeerEvent, PeerId, Selector};

use super::side::{Side, departure, expect, fails, names};
use crate::{
    harness::{Context, Outcome, cases},
    pattern,
    system::PATIENCE,
};

cases![
    both_may_dial_at_once_and_each_sees_one_peer,
    a_peer_is_dialled_on_first_use,
    peers_meet_at_a_path_or_a_port,
    a_failed_connect_can_be_retried,
    a_disconnect_ends_both_sides_and_retires_the_id,
];

fn both_may_dial_at_once_and_each_sees_one_peer(cx: &Context) -> Outcome {
    let part = |side: &mut Side| {
        side.send(1, 8)?;
        side.expect(1, 8)?;
        side.joined();
        assert!(side.ep.next_event().is_none(), "one peer joined twice");
        let info = side.ep.peer(side.peer)?;
        assert_eq!(info.provider.as_deref(), Some(cx.provider.name()));
        assert!(!info.reason.is_empty(), "a peer says why it uses its provider");
        assert_eq!(side.ep.add_peer(&info.address), side.peer);
        assert_eq!(PeerId::from_bits(side.peer.to_bits()), side.peer);
        assert_eq!((side.stat("peers"), side.stat("messages_sent")), (1, 1));
        assert_eq!(side.stat("messages_received"), 1);
        side.other.sync();
        Ok(())
    };
    (0..3).try_for_each(|_| cx.pair(part, part))
}

fn a_peer_is_dialled_on_first_use(cx: &Context) -> Outcome {
    let (mut a, mut b) = (cx.endpoint()?, cx.endpoint()?);
    let peer = a.add_peer(&b.address().to_string().parse::<Address>()?);
    assert!(b.wait_event(Some(super::side::MOMENT)).is_none(), "adding a peer dialled it");
    a.post_send(peer, 1, pattern::make(1, cx.large()), 0);
    a.send(peer, 2, &pattern::make(2, 8))?;
    expect(&mut b, Selector::ANY, 1, cx.large())?;
    expect(&mut b, Selector::ANY, 2, 8)?;
    let joined = b.accept();
    assert_eq!(b.peer(joined)?.address, a.address());
    Ok(())
}

fn peers_meet_at_a_path_or_a_port(cx: &Context) -> Outcome {
    let (_directory, names) = names();
    let mut server = cx.endpoint()?;
    for name in names {
        let name = server.listen(&name)?;
        let mut client = cx.endpoint()?;
        let peer = client.connect_name(&name)?;
        assert_eq!(client.connect_name(&name)?, peer, "one endpoint is one peer");
        client.send(peer, 1, &pattern::make(1, 100))?;
        let joined = server.accept();
        expect(&mut server, Selector::ANY.from(joined), 1, 100)?;
        client.close()?;
        assert_eq!(departure(&mut server, joined).kind(), ErrorKind::PeerLost);
    }
    Ok(())
}

fn a_failed_connect_can_be_retried(cx: &Context) -> Outcome {
    let (_directory, [name, _]) = names();
    let mut client = cx.endpoint()?;
    let error = fails(client.connect_name(&name), ErrorKind::Unreachable);
    assert!(error.to_string().contains(&name.to_string()), "{error}");
    let mut known = Vec::new();
    for _ in 0..2 {
        let mut server = cx.endpoint()?;
        server.listen(&name)?;
        let peer = client.connect_name(&name)?;
        assert!(!known.contains(&peer), "a new endpoint at an old name is a new peer");
        known.push(peer);
        client.send(peer, 1, &[])?;
        expect(&mut server, Selector::ANY, 1, 0)?;
        drop(server);
        departure(&mut client, peer);
    }
    Ok(())
}

fn a_disconnect_ends_both_sides_and_retires_the_id(cx: &Context) -> Outcome {
    let part = |side: &mut Side, hangs_up: bool| {
        let (old, address) = (side.peer, side.ep.peer(side.peer)?.address);
        let directed = side.ep.post_recv(Selector::ANY.from(old), vec![0; 8], 0);
        side.other.sync();
        if hangs_up {
            side.ep.disconnect(old);
        } else {
            departure(&mut side.ep, old);
        }
        fails(side.finish(directed), ErrorKind::PeerLost);
        while side.ep.next_event().is_some() {}
        side.other.sync();
        side.peer = match hangs_up {
            true => side.ep.connect(&address)?,
            false => match side.ep.wait_event(Some(PATIENCE)) {
                Some(PeerEvent::Joined(peer)) => peer,
                other => panic!("expected the peer to join again, not {other:?}"),
            },
        };
        assert_ne!(side.peer, old);
        fails(side.ep.send(old, 2, &[]), ErrorKind::PeerLost);
        side.send(1, 8)?;
        Ok(side.expect_next(1, 8)?)
    };
    cx.pair(|a| part(a, true), |b| part(b, false))
}
