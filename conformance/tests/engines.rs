//! Orders of events that only a driver of bare engines can arrange.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use weft_conformance::fault::{Faults, Rates};
use weft_core::{Capabilities, Domain, Error, ErrorKind, Limits, Provider, Reach, Route};
use weft_loopback::Loopback;
use weft_protocol::{
    Completion, Engine, Offered, OpId, Output, PeerId, Policies, Prepared, Rendezvous, Selector,
    Setup, Space, Tag, Ticket,
};

/// The first engine, joined to each of the others. Time stands still.
struct Star {
    hub: Engine,
    spokes: Vec<Spoke>,
}

struct Spoke {
    engine: Engine,
    /// The hub's name for it.
    id: PeerId,
    hub: PeerId,
}

impl Star {
    fn new(domain: &Arc<dyn Domain>, policies: Policies, spokes: usize) -> Self {
        let engine = || {
            let prepare = |domain, policies| {
                Prepared::new(Offered { name: "pose".into(), domain, policies }, Instant::now)
            };
            let own = Loopback::new().open(&Default::default()).unwrap();
            let setup = Setup {
                providers: vec![prepare(domain.clone(), policies)],
                own: prepare(own.clone(), Policies::derive(own.info())),
                budget: 1 << 20,
                allocation_limit: 1 << 20,
                peer_timeout: Duration::from_secs(30),
                first_generation: 1,
                wake: Arc::new(|| ()),
            };
            Engine::new(setup, Instant::now())
        };
        let route = |leads| Route { reach: Reach::Process, leads, local: vec![], remote: vec![] };
        let mut star = Self { hub: engine(), spokes: Vec::new() };
        for _ in 0..spokes {
            let mut engine = engine();
            let (id, hub) = (star.hub.add_peer(), engine.add_peer());
            star.hub.on_up(id, route(true));
            engine.on_up(hub, route(false));
            star.spokes.push(Spoke { engine, id, hub });
        }
        star.run();
        star
    }

    /// Gives every engine far more turns than any exchange here needs.
    fn run(&mut self) {
        for _ in 0..100 {
            self.hub.progress();
            while let Some(output) = self.hub.output() {
                if let Output::Control(id, blob) = output {
                    let spoke = self.spokes.iter_mut().find(|spoke| spoke.id == id).unwrap();
                    spoke.engine.on_control(spoke.hub, blob);
                }
            }
            for Spoke { engine, id, .. } in &mut self.spokes {
                engine.progress();
                while let Some(output) = engine.output() {
                    if let Output::Control(_, blob) = output {
                        self.hub.on_control(*id, blob);
                    }
                }
            }
        }
    }

    fn send(&mut self, spoke: usize, tag: u64, len: usize) -> OpId {
        let Spoke { engine, hub, .. } = &mut self.spokes[spoke];
        engine.post_send(*hub, Tag::new(tag), vec![7; len].into(), 0.into())
    }

    fn receive(&mut self, selector: Selector, len: usize) -> OpId {
        self.hub.post_recv(selector, vec![0; len].into(), 0.into())
    }
}

fn error(done: Option<Completion>) -> Error {
    done.expect("it has completed").result.unwrap_err()
}

/// Nothing would wait for a read of no bytes, so its failure would name a send that is over.
#[test]
fn one_byte_split_between_both_sides_needs_no_read() {
    let verbs = Loopback::poses().into_iter().find(|pose| pose.name() == "loopback:verbs").unwrap();
    let faults = Faults::new(0);
    let domain = faults.wrap(verbs).open(&Default::default()).unwrap();
    let derived = Policies::derive(domain.info());
    let policies = Policies { eager_limit: 0, rendezvous: Rendezvous::Both, ..derived };
    faults.set(Rates { transfer_failure: 1.0, ..Rates::default() });
    let mut star = Star::new(&domain, policies, 1);
    let (send, receive) = (star.send(0, 1, 1), star.receive(Selector::ANY, 1));
    star.run();
    assert_eq!(star.spokes[0].engine.stats().get("rendezvous_sends"), 1);
    assert_eq!(faults.counts().failed_transfers, 1, "the write, and nothing else");
    let done = star.hub.take(receive).unwrap();
    assert_eq!((done.result, done.memory.into_vec()), (Ok(()), vec![7]));
    assert_eq!(star.spokes[0].engine.take(send).unwrap().result, Ok(()));
    assert!(star.spokes[0].engine.has_peer(star.spokes[0].hub));
}

#[test]
fn peers_that_are_lost_together_each_leave_a_prefix_and_their_own_error() {
    let domain = Loopback::new().open(&Default::default()).unwrap();
    let policies = Policies { eager_limit: 100, ..Policies::derive(domain.info()) };
    let mut star = Star::new(&domain, policies, 4);
    // The second is only announced, so the third must go with it.
    for (tag, len) in [(1, 8), (2, 5000), (3, 8)] {
        (0..4).for_each(|spoke| _ = star.send(spoke, tag, len));
        star.run();
    }
    let ids: Vec<_> = star.spokes.iter().map(|spoke| spoke.id).collect();
    let from = |spoke: usize, tag| Selector::tag(tag).from(ids[spoke]);
    let mut post =
        |spoke| [star.receive(from(spoke, 9), 8), star.hub.post_probe(from(spoke, 8), 0.into())];
    let pending: Vec<_> = (0..4).map(&mut post).collect();
    let cause =
        |spoke: usize| (ids[spoke], Error::new(ErrorKind::PeerLost, format!("cause {spoke}")));
    star.hub.on_down(&[3, 0, 2, 3].map(cause));

    assert_eq!(star.hub.stats().get("unmatched_messages"), 3 + 3);
    for spoke in [0, 2, 3] {
        for op in pending[spoke] {
            assert!(error(star.hub.take(op)).to_string().ends_with(&format!("cause {spoke}")));
        }
        let [first, third] = [1, 3].map(|tag| star.receive(from(spoke, tag), 8));
        assert_eq!(star.hub.take(first).unwrap().result, Ok(()));
        assert_eq!(error(star.hub.take(third)).kind(), ErrorKind::PeerLost);
    }
    [9, 8].into_iter().for_each(|tag| _ = star.send(1, tag, 8));
    star.run();
    pending[1].into_iter().for_each(|op| assert_eq!(star.hub.take(op).unwrap().result, Ok(())));
}

fn pose(name: &str) -> Arc<dyn Domain> {
    let pose = Loopback::poses().into_iter().find(|pose| pose.name() == name).unwrap();
    pose.open(&Default::default()).unwrap()
}

#[test]
fn the_part_that_goes_with_an_announcement_is_sent_again_only_if_it_came_too_soon() {
    const LEN: usize = 100_000;
    let domain = pose("loopback:packets");
    let early = domain.info().costs.packet_bytes;
    let message: Vec<u8> = (0..LEN).map(|at| (at % 251) as u8).collect();
    for (expected, room, sent) in
        [(true, LEN, LEN), (false, LEN, early + LEN), (true, 100, early), (true, 0, early)]
    {
        let mut star = Star::new(&domain, Policies::derive(domain.info()), 1);
        let Spoke { engine, hub, .. } = &mut star.spokes[0];
        let send = engine.post_send(*hub, Tag::new(1), message.clone().into(), 0.into());
        if !expected {
            star.run();
        }
        let receive = star.receive(Selector::ANY, room);
        star.run();
        let done = star.hub.take(receive).unwrap();
        let truncated = (room < LEN).then_some(ErrorKind::Truncated);
        assert_eq!(done.result.err().map(|error| error.kind()), truncated);
        assert!(done.memory.into_vec() == message[..room]);
        let sender = &mut star.spokes[0].engine;
        assert_eq!(sender.take(send).unwrap().result, Ok(()));
        assert_eq!(sender.stats().get("bytes_copied_out"), sent as u64);
    }
}

/// Time stands still, so no delayed acknowledgement leaves.
#[test]
fn an_acknowledgement_rides_on_a_grant() {
    let domain = pose("loopback:tcp");
    let mut star = Star::new(&domain, Policies::derive(domain.info()), 1);
    let mut kept = vec![0];
    for _ in 0..200 {
        let _ = (star.receive(Selector::ANY, 8), star.send(0, 1, 8));
        star.run();
        kept.push(star.spokes[0].engine.stats().get("replay_bytes"));
    }
    assert!(kept.windows(2).any(|pair| pair[1] < pair[0]), "{kept:?}");
}

#[test]
fn peers_that_are_disconnected_together_leave_at_the_next_poll() {
    let domain = pose("loopback:packets");
    let mut star = Star::new(&domain, Policies::derive(domain.info()), 3);
    let ids: Vec<_> = star.spokes.iter().map(|spoke| spoke.id).collect();
    let posted: Vec<_> = ids.iter().map(|id| star.receive(Selector::ANY.from(*id), 8)).collect();
    ids[..2].iter().for_each(|id| star.hub.disconnect(*id, Duration::from_secs(10)));
    star.hub.progress();
    posted[..2]
        .iter()
        .for_each(|op| assert_eq!(error(star.hub.take(*op)).kind(), ErrorKind::PeerLost));
    assert!(star.hub.has_peer(ids[2]) && !star.hub.is_done(posted[2]));
}

#[test]
fn a_flood_on_one_provider_holds_up_no_message_on_another() {
    let domain = pose("loopback:packets");
    let mut star = Star::new(&domain, Policies::derive(domain.info()), 1);
    let own = star.hub.id();
    star.hub.post_send(own, Tag::new(3), vec![].into(), 0.into());
    star.run();
    let flood = |hub: &mut Engine| {
        hub.post_recv(Selector::tag(2), vec![].into(), Ticket::IGNORED);
        assert_eq!(hub.try_send(own, Tag::new(2), &[]), Ok(true));
        hub.progress();
    };
    for head_start in 40..80 {
        (0..head_start).for_each(|_| flood(&mut star.hub));
        let (receive, _) = (star.receive(Selector::tag(1), 8), star.send(0, 1, 8));
        (0..17).for_each(|_| flood(&mut star.hub));
        assert!(star.hub.is_done(receive));
        star.run();
    }
}

#[test]
fn taking_a_message_that_is_still_arriving_is_news_to_whoever_waits_behind_it() {
    let narrow = Loopback::posing(
        "narrow",
        Capabilities::RELIABLE | Capabilities::DURABLE,
        Limits::packets(256),
    );
    let domain = narrow.queueing(1).open(&Default::default()).unwrap();
    let mut star = Star::new(&domain, Policies::derive(domain.info()), 2);
    for (spoke, len) in [(0, 4000), (1, 8)] {
        star.send(spoke, 1, len);
        star.hub.progress();
    }
    assert_eq!(star.hub.stats().get("unmatched_messages"), 2);
    assert!(star.hub.try_recv_bytes(Space::TAGGED).unwrap().is_none());
    star.hub.take_news();
    star.receive(Selector::ANY, 4000);
    assert!(star.hub.take_news());
    assert_eq!(star.hub.try_recv_bytes(Space::TAGGED).unwrap().unwrap().1, [7; 8][..]);
}
