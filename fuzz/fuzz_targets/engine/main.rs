//! Two real engines at work, one of which also says whatever the input tells it to.
//!
//! Real traffic makes the operations, ids and keys that forged frames need in order to get far. So
//! the input may also alter or repeat what the liar really sent.

#![no_main]

mod tap;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use arbitrary::Arbitrary;
use tap::Tap;
use weft_core::{Blob, Capabilities, Domain, Limits, Memory, Provider, Reach, Route};
use weft_loopback::Loopback;
use weft_protocol::{
    Atomic, AtomicOp, ChannelId, Direction, Engine, Offered, OpId, Output, PeerId, Policies,
    Prepared, RemoteKey, Rights, Selector, Setup, Tag,
};

const VICTIM: usize = 0;
const LIAR: usize = 1;
const WINDOW: usize = 3000;
const GUARDED: u8 = 0x5a;

#[derive(Arbitrary, Debug)]
enum Step {
    Call(bool, Call),
    /// Both engines run.
    Run,
    Wait(u8),
    /// One byte of one of the liar's next packets is changed.
    Alter {
        packet: u8,
        at: u8,
        byte: u8,
    },
    /// The same, with eight bytes changed to a large or small number.
    Stretch {
        packet: u8,
        at: u8,
        number: u8,
        shift: u8,
    },
    Repeat {
        packet: u8,
    },
    Packet(Vec<u8>),
    Control(Vec<u8>),
    /// A frame of this kind, whose fields are these small numbers.
    Frame {
        kind: u8,
        body: u8,
        words: Vec<u8>,
    },
}

#[derive(Arbitrary, Debug)]
enum Call {
    Send { tag: u8, len: u16 },
    Receive { tag: u8, len: u16 },
    ReceiveBytes,
    Probe { tag: u8 },
    Claim,
    Cancel(u8),
    Flush,
    Move { write: bool, key: bool, offset: u8, len: u16 },
    Atomic { key: bool, offset: u8 },
    Revoke,
    Open,
    ChannelSend(u8),
    ChannelReceive,
    Shut,
    Disconnect,
}

struct End {
    engine: Engine,
    peer: PeerId,
    /// One with every right, and one that may only be read.
    keys: [RemoteKey; 2],
    channel: Option<ChannelId>,
    posted: Vec<OpId>,
    completed: Vec<OpId>,
}

fn memory(len: usize) -> Memory {
    vec![GUARDED; len].into()
}

impl End {
    fn new(domain: Arc<dyn Domain>, now: Instant) -> Self {
        let prepare = |domain: Arc<dyn Domain>| {
            let policies = Policies { eager_limit: 1000, ..Policies::derive(domain.info()) };
            Prepared::new(Offered { name: "pose".into(), domain, policies }, Instant::now)
        };
        let setup = Setup {
            providers: vec![prepare(domain)],
            own: prepare(Loopback::new().open(&Default::default()).unwrap()),
            budget: 8 << 10,
            allocation_limit: 1 << 20,
            peer_timeout: Duration::from_secs(30),
            first_generation: 1,
            wake: Arc::new(|| ()),
        };
        let mut engine = Engine::new(setup, now);
        let keys = [Rights::all(), Rights::READ]
            .map(|rights| engine.expose(memory(WINDOW), rights).unwrap());
        Self {
            peer: engine.add_peer(),
            engine,
            keys,
            channel: None,
            posted: vec![],
            completed: vec![],
        }
    }

    fn call(&mut self, call: Call, keys: [RemoteKey; 2]) {
        let (engine, peer, ticket) = (&mut self.engine, self.peer, 0.into());
        let selector =
            |tag: u8| if tag > 200 { Selector::ANY } else { Selector::tag(u64::from(tag % 4)) };
        let op = match call {
            Call::Send { tag, len } => {
                engine.post_send(peer, Tag::new(u64::from(tag % 4)), memory(len.into()), ticket)
            }
            Call::Receive { tag, len } => {
                engine.post_recv(selector(tag), memory(len.into()), ticket)
            }
            Call::ReceiveBytes => engine.post_recv_bytes(Selector::ANY.from(peer), ticket),
            Call::Probe { tag } => engine.post_probe(selector(tag), ticket),
            Call::Claim => match engine.try_claim(Selector::ANY) {
                Ok(Some(claim)) => engine.post_recv_claimed(claim, memory(2000), ticket),
                _ => return,
            },
            Call::Cancel(back) => {
                let op = self.posted.iter().rev().nth(usize::from(back % 4));
                return op.into_iter().for_each(|op| _ = engine.cancel(*op));
            }
            Call::Flush => engine.post_flush(peer, ticket),
            Call::Move { write, key, offset, len } => {
                let direction = if write { Direction::Write } else { Direction::Read };
                let memory = memory(usize::from(len) % (WINDOW + 100));
                engine.post_move(
                    peer,
                    keys[usize::from(key)],
                    offset.into(),
                    direction,
                    memory,
                    ticket,
                )
            }
            Call::Atomic { key, offset } => {
                let add = Atomic::u64(AtomicOp::Add(1));
                engine.post_atomic(peer, keys[usize::from(key)], offset.into(), add, ticket)
            }
            Call::Revoke => engine.post_revoke(self.keys[0], ticket),
            Call::Open => {
                return self.channel = engine.open_channel(peer, 0, 600).ok().or(self.channel);
            }
            Call::Disconnect => return engine.disconnect(peer, Duration::from_secs(1)),
            on_channel => match (on_channel, self.channel) {
                (_, None) => return,
                (Call::ChannelSend(len), Some(channel)) => {
                    engine.post_channel_send(channel, memory(usize::from(len) * 2), ticket)
                }
                (Call::ChannelReceive, Some(channel)) => {
                    engine.post_channel_recv(channel, memory(600), ticket)
                }
                (_, Some(channel)) => return engine.close_channel(channel),
            },
        };
        self.posted.push(op);
    }

    fn collect(&mut self) {
        self.completed.extend(std::iter::from_fn(|| self.engine.completion()).map(|done| done.op));
    }
}

/// Gives each engine a turn, and carries their control messages.
fn run(ends: &mut [End; 2], now: Instant) {
    for side in [VICTIM, LIAR] {
        ends[side].engine.set_time(now);
        ends[side].engine.progress();
        ends[side].engine.service(now);
        ends[side].collect();
        while let Some(output) = ends[side].engine.output() {
            let End { engine, peer, .. } = &mut ends[1 - side];
            match output {
                Output::Control(_, blob) => engine.on_control(*peer, blob),
                Output::Close(_, error) => engine.on_down(&[(*peer, error)]),
                Output::Dial(_) | Output::Watch(_) => {}
            }
        }
    }
}

/// Providers that reach the network, and so do not trust their peers with memory.
fn pose(choice: u8) -> Loopback {
    use Capabilities as C;
    let packets = Limits::packets(512);
    let device =
        C::RELIABLE | C::REGISTRATION | C::FENCE | C::GATHER | C::READ | C::WRITE | C::LANES;
    let pinned =
        Limits { gather: 512, transfer: 1 << 14, registered: 1 << 30, lanes: 2, ..packets };
    let (capabilities, limits) = match choice % 4 {
        0 => (C::RELIABLE | C::DURABLE, packets),
        1 => (C::RELIABLE, packets),
        2 => (
            C::RELIABLE | C::GATHER | C::PIECES | C::BATCHES,
            Limits { gather: 1 << 14, ..packets },
        ),
        _ => (device, pinned),
    };
    Loopback::posing("pose", capabilities, limits)
}

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<Step>)| {
    let (choice, steps) = input;
    let domain = pose(choice).open(&Default::default()).unwrap();
    let (tap, mut now) = (Tap::default(), Instant::now());
    let mut ends = [End::new(tap.wrap(domain.clone()), now), End::new(domain, now)];
    for (side, end) in ends.iter_mut().enumerate() {
        let leads = (side == VICTIM) == (choice & 4 == 0);
        end.engine
            .on_up(end.peer, Route { reach: Reach::Process, leads, local: vec![], remote: vec![] });
    }
    // Often the input starts in the middle of the meeting.
    (0..choice >> 4).for_each(|_| run(&mut ends, now));

    for step in steps {
        match step {
            Step::Call(liar, call) => {
                let keys = ends[usize::from(!liar)].keys;
                ends[usize::from(liar)].call(call, keys);
                continue;
            }
            Step::Run => {}
            Step::Wait(time) => now += Duration::from_millis(u64::from(time).pow(2) / 8),
            Step::Alter { packet, at, byte } => tap.overwrite(packet, at, vec![byte]),
            Step::Stretch { packet, at, number, shift } => {
                let number = (i64::from(number.cast_signed())).rotate_left(shift.into());
                tap.overwrite(packet, at, number.to_le_bytes().into());
            }
            Step::Repeat { packet } => tap.repeat(packet),
            Step::Packet(bytes) => tap.inject(bytes),
            Step::Frame { kind, body, words } => {
                let mut bytes = vec![0, body, 0, 0, 0, kind % 48];
                bytes.extend(words.iter().flat_map(|&word| u32::from(word).to_le_bytes()));
                tap.inject(bytes);
            }
            Step::Control(bytes) => {
                let victim = &mut ends[VICTIM];
                victim.engine.on_control(victim.peer, Blob { bytes, descriptors: Vec::new() });
            }
        }
        run(&mut ends, now);
    }

    let victim = &mut ends[VICTIM];
    let mut guarded = [0; WINDOW];
    victim.engine.read_exposed(victim.keys[1], 0, &mut guarded).unwrap();
    assert!(guarded == [GUARDED; WINDOW], "memory that may only be read was written");
    for end in &mut ends {
        end.engine.shut_down();
    }
    for end in &mut ends {
        end.engine.on_gone(end.peer);
        end.posted.iter().for_each(|op| _ = end.engine.cancel(*op));
        end.engine.service(now);
        end.collect();
        end.posted.sort_unstable();
        end.completed.sort_unstable();
        assert_eq!(end.posted, end.completed, "every operation completes exactly once");
    }
});
