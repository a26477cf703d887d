//! The fault wrapper does what it counts, and does it again for the same seed.

use weft_conformance::fault::{Faults, Rates};
use weft_core::{
    Capabilities, ConnId, Endpoint, Events, Limits, Notice, Provider, Reach, Result, Route,
    Settings,
};
use weft_loopback::Loopback;

type End = (Box<dyn Endpoint>, ConnId);

/// A sound sender, and a receiver with `faults`.
fn connect(faults: &Faults, capabilities: Capabilities) -> Result<(End, End)> {
    let provider = Loopback::posing("test", capabilities, Limits::packets(256));
    let mut a = provider.open(&Settings::default())?.endpoint()?;
    let mut b = faults.wrap(provider).breakable().open(&Settings::default())?.endpoint()?;
    let route = |leads| Route { reach: Reach::Process, leads, local: vec![], remote: vec![] };
    let ((ab, offer), (ba, answer)) = (a.offer(&route(true))?, b.offer(&route(false))?);
    b.connect(ba, offer)?;
    a.connect(ab, answer)?;
    Ok(((a, ab), (b, ba)))
}

/// Sends the bytes below 200, and returns those that came and how many failures were reported.
fn stream(((mut a, conn), (mut b, _)): (End, End)) -> (Vec<u8>, usize) {
    let (mut came, mut failures) = (Vec::new(), 0);
    for byte in 0..210 {
        assert!(byte >= 200 || a.send(conn, &[byte], &[]));
        let mut events = Events::default();
        b.poll(&mut events);
        // SAFETY: there has been no poll since.
        came.extend(events.packets.iter().map(|packet| unsafe { packet.bytes.as_ref()[0] }));
        failures += events.notices.iter().filter(|it| matches!(it, Notice::Failed(..))).count();
    }
    (came, failures)
}

fn stormy(seed: u64) -> Faults {
    let faults = Faults::new(seed);
    faults.set(Rates { loss: 0.1, duplication: 0.1, reordering: 0.1, ..Rates::default() });
    faults
}

#[test]
fn datagram_faults_match_their_counts_and_their_seed() -> Result<()> {
    let run = |faults: &Faults| connect(faults, Capabilities::empty()).map(|ends| stream(ends).0);
    let faults = stormy(1);
    let (came, counts) = (run(&faults)?, faults.counts());
    assert!(counts.lost > 0 && counts.duplicated > 0 && counts.reordered > 0 && !came.is_sorted());
    assert_eq!(came.len() as u64, 200 - counts.lost + counts.duplicated);
    assert_eq!(run(&stormy(1))?, came);
    assert_ne!(run(&stormy(2))?, came);
    Ok(())
}

#[test]
fn a_reliable_provider_gives_a_prefix_and_then_one_failure() -> Result<()> {
    let faults = stormy(1);
    faults.cut_after(50);
    let (came, failures) = stream(connect(&faults, Capabilities::RELIABLE)?);
    assert_eq!((came, failures), ((0..50).collect(), 1));
    assert_eq!((faults.counts().cuts, faults.counts().lost), (1, 150));
    Ok(())
}

#[test]
fn an_outage_cuts_connections_and_refuses_new_ones_until_it_ends() -> Result<()> {
    let faults = Faults::new(1);
    faults.begin_outage_after(3);
    assert_eq!(stream(connect(&faults, Capabilities::RELIABLE)?), (vec![0, 1, 2], 1));
    assert!(connect(&faults, Capabilities::RELIABLE).is_err());
    faults.end_outage();
    assert_eq!(stream(connect(&faults, Capabilities::RELIABLE)?).0.len(), 200);
    assert_eq!(faults.counts().turned_away, 1);
    Ok(())
}
