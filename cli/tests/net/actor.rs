//! A process with one endpoint, which answers each line of orders with one line.

use std::{
    io::{self, BufRead, BufReader, Write},
    process::{Command, Stdio},
    sync::mpsc,
    thread,
};

use weft::{Endpoint, Fabric, PeerId, Result, Selector};

use crate::host::{Process, WATCHDOG};

pub const FLAG: &str = "--actor";

/// The test's handle on an actor.
pub struct Actor {
    pub process: Process,
    pub address: String,
    replies: mpsc::Receiver<String>,
}

impl Actor {
    /// Starts an actor through `wrapper`, which runs the rest of its arguments.
    pub fn start(wrapper: &mut Command) -> Self {
        wrapper.arg(std::env::current_exe().unwrap()).arg(FLAG);
        let mut process = Process::start(wrapper.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let lines = BufReader::new(process.0.stdout.take().unwrap()).lines();
        let (sender, replies) = mpsc::channel();
        thread::spawn(move || {
            lines.map_while(io::Result::ok).try_for_each(|line| sender.send(line))
        });
        let mut actor = Self { process, address: String::new(), replies };
        actor.address = actor.ask("address");
        actor
    }

    /// Gives an order without waiting for its reply.
    pub fn tell(&mut self, order: &str) {
        writeln!(self.process.0.stdin.as_ref().unwrap(), "{order}").unwrap();
    }

    #[track_caller]
    pub fn reply(&mut self) -> String {
        self.replies.recv_timeout(WATCHDOG).expect("the actor replies")
    }

    pub fn has_replied(&mut self) -> Option<String> {
        self.replies.try_recv().ok()
    }

    #[track_caller]
    pub fn ask(&mut self, order: &str) -> String {
        self.tell(order);
        self.reply()
    }

    /// Connects to `other`, and returns the provider that both chose.
    #[track_caller]
    pub fn connect(&mut self, other: &mut Self, order: &str) -> String {
        let provider = self.ask(order);
        assert!(!provider.contains(' '), "{provider}");
        assert_eq!(other.ask("accept"), provider);
        provider
    }

    /// Passes checked messages of each protocol's size both ways with its latest peer, `other`.
    #[track_caller]
    pub fn converse(&mut self, other: &mut Self) {
        let pass = |from: &mut Self, to: &mut Self, len: usize| {
            from.tell(&format!("send 1 {len}"));
            assert_eq!([to.ask("receive"), from.reply()], [format!("1 {len}"), "sent".into()]);
        };
        for len in [0, 100, 30_000, 5_000_000] {
            pass(self, other, len);
            pass(other, self, len);
        }
    }
}

/// The actor's own side.
pub fn serve() {
    let mut endpoint = Fabric::new().and_then(|fabric| fabric.endpoint()).unwrap();
    let mut peer = endpoint.id();
    for order in io::stdin().lines().map(Result::unwrap) {
        match obey(&mut endpoint, &mut peer, &order.split(' ').collect::<Vec<_>>()) {
            Ok(reply) => println!("{reply}"),
            Err(error) => println!("{error:?}"),
        }
    }
}

/// `peer` is the latest that it met.
fn obey(endpoint: &mut Endpoint, peer: &mut PeerId, order: &[&str]) -> Result<String> {
    match *order {
        ["address"] => return Ok(endpoint.address().to_string()),
        ["peer"] => return Ok(peer.to_bits().to_string()),
        ["listen", name] => return Ok(endpoint.listen(&name.parse()?)?.to_string()),
        ["connect", address] => *peer = endpoint.connect(&address.parse()?)?,
        ["connect-name", name] => *peer = endpoint.connect_name(&name.parse()?)?,
        ["accept"] => *peer = endpoint.accept(),
        ["send", tag, len] => {
            let tag: u64 = tag.parse().unwrap();
            endpoint.send(*peer, tag, &payload(tag, len.parse().unwrap()))?;
            return endpoint.flush(*peer).map(|()| "sent".into());
        }
        ["receive"] => return receive(endpoint, peer, Selector::ANY.from(*peer)),
        ["receive-any"] => {
            let message = receive(endpoint, peer, Selector::ANY)?;
            return Ok(format!("{message} {}", provider(endpoint, *peer)?));
        }
        _ => panic!("unknown order {order:?}"),
    }
    provider(endpoint, *peer)
}

fn provider(endpoint: &mut Endpoint, peer: PeerId) -> Result<String> {
    Ok(endpoint.peer(peer)?.provider.unwrap_or_default())
}

fn receive(endpoint: &mut Endpoint, peer: &mut PeerId, selector: Selector) -> Result<String> {
    let (envelope, bytes) = endpoint.recv_bytes(selector)?;
    assert!(bytes == payload(envelope.tag, envelope.len), "the message is corrupt");
    *peer = envelope.peer;
    Ok(format!("{} {}", envelope.tag, envelope.len))
}

/// Bytes that depend on `seed`, with a prime period so that a misplaced piece shows.
pub fn payload(seed: u64, len: usize) -> Vec<u8> {
    let mut period = [0; 4099];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}
