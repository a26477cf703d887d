//! The dialler's end of the handshake, and how two ends agree on one connection.
//!
//! The acceptor decides. If both ends have sent their proofs at once, the connection that the lower
//! endpoint id dialled wins. A greeting that arrives after a later one is turned down.

use weft_core::{Error, ErrorKind, Reach};

use crate::{
    Address, DialId, Event, LinkId, Links,
    dial::{Failure, Goal},
    links::{Role, SocketId},
    proof::{Key, Secret, Side, random},
    socket::{Place, Socket},
    wire::{Frame, Greeting, Hello, Nonce, Refusal, Standing},
};

#[derive(Clone, Copy)]
pub(crate) struct Attempt {
    pub goal: Goal,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Connecting,
    SaidHello(Hello),
    Proved(Key),
}

impl Links {
    pub(crate) fn start_attempt(
        &mut self,
        goal: Goal,
        place: &Place,
    ) -> rustix::io::Result<SocketId> {
        let socket = Socket::connect(place, self.options.peer_timeout)?;
        let role = Role::Attempt(Attempt { goal, stage: Stage::Connecting });
        let id = self.add_connection(socket, role)?;
        self.say_hello(id, goal);
        Ok(id)
    }

    pub(crate) fn say_hello(&mut self, id: SocketId, goal: Goal) {
        let wanted = match goal {
            Goal::Link(link) => Some(self.links[&link].endpoint),
            Goal::Lookup(_) => None,
        };
        let hello = Hello { version: self.options.wire_version, wanted, nonce: random() };
        self.set_role(id, Role::Attempt(Attempt { goal, stage: Stage::SaidHello(hello) }));
        self.write(id, Frame::Hello(hello));
    }

    pub(crate) fn hear_acceptor(&mut self, id: SocketId, attempt: Attempt, frame: Frame<'_>) {
        let goal = attempt.goal;
        let heard = match (attempt.stage, frame) {
            (_, Frame::Refuse(Refusal::Busy, _)) => Err(Failure::Busy),
            (_, Frame::Refuse(why, version)) => Err(Failure::Refused(why, version)),
            (Stage::SaidHello(hello), Frame::Challenge(nonce)) => {
                return self.prove(id, goal, hello, &nonce);
            }
            (Stage::Proved(key), Frame::Sealed(proof)) => {
                match (key.open(Side::Acceptor, proof), goal) {
                    (None, _) => Err(Failure::Impostor),
                    (Some(plain), Goal::Lookup(dial)) => self.found(id, dial, &plain),
                    (Some(plain), Goal::Link(link)) => self.answered(id, link, &plain),
                }
            }
            _ => Err(Failure::NotWeft),
        };
        if let Err(failure) = heard {
            self.attempt_failed(id, goal, failure);
        }
    }

    fn prove(&mut self, id: SocketId, goal: Goal, hello: Hello, challenge: &Nonce) {
        let dial = self.dials.get_mut(&goal).expect("every attempt has a dial");
        for other in dial.prove_on(id, self.now) {
            self.remove_connection(other);
        }
        let (secret, plain) = match goal {
            Goal::Lookup(_) => (Secret::of_auth_key(self.options.auth_key.as_deref()), Vec::new()),
            Goal::Link(link) => {
                let secret = Secret::of_address(&self.links[&link].address);
                (secret, self.greeting(link, self.reach(id)).encode())
            }
        };
        let key = secret.key(hello, challenge);
        self.set_role(id, Role::Attempt(Attempt { goal, stage: Stage::Proved(key) }));
        self.write(id, Frame::Sealed(&key.seal(Side::Dialler, &plain)));
    }

    fn reach(&self, id: SocketId) -> Reach {
        self.connections[&id].stream.socket.reach()
    }

    fn greeting(&mut self, link: LinkId, reach: Reach) -> Greeting {
        let serial = self.next_serial();
        let link = &self.links[&link];
        Greeting {
            address: self.address,
            standing: if link.reach.is_some() { Standing::Up } else { Standing::New },
            reach,
            one_way: false,
            generation: link.generation,
            serial,
            received: link.received,
        }
    }

    /// The listener at a name has told its address.
    fn found(&mut self, id: SocketId, dial: DialId, plain: &[u8]) -> Result<(), Failure> {
        let address = Address::from_bytes(plain).or(Err(Failure::NotWeft))?;
        let lookup = self.end_dial(Goal::Lookup(dial), Some(id));
        let place = lookup.and_then(|lookup| lookup.place_of(id).cloned());
        let place = place.expect("every attempt has a target");
        let link = self.link_to(&address);
        let state = self.links.get_mut(&link).expect("just found or made");
        if state.reach.is_some() {
            self.events.push(Event::Named { dial, result: Ok(link) });
            self.remove_connection(id);
            return Ok(());
        }
        state.named.push(dial);
        // A neighbour is dialled at its Unix socket, which can pass descriptors.
        if !(place.is_tcp() && address.host() == self.address.host()) {
            state.way = Some(place.clone());
            if self.may_dial(link) {
                self.add_place(Goal::Link(link), place, id);
                return Ok(());
            }
        }
        self.remove_connection(id);
        self.start_link(link);
        Ok(())
    }

    /// The acceptor has answered our greeting.
    fn answered(&mut self, id: SocketId, link: LinkId, plain: &[u8]) -> Result<(), Failure> {
        let theirs = Greeting::decode(plain).or(Err(Failure::NotWeft))?;
        match theirs.standing {
            Standing::Crossed => return Err(Failure::Busy),
            Standing::Over => self.end_link(link, given_up()),
            Standing::New | Standing::Up => self.attach(link, id, &theirs),
        }
        Ok(())
    }

    /// A caller has proved our secret, and asks for a link.
    pub(crate) fn admit(&mut self, id: SocketId, key: Key, theirs: Greeting) {
        let reach = self.reach(id);
        let chosen = self.choose_link(&theirs);
        let ours = match chosen {
            Ok(link) => {
                let state = self.links.get_mut(&link).expect("it was just chosen");
                let one_way = !state.learn_way(&self.connections[&id].stream.socket);
                Greeting { generation: theirs.generation, one_way, ..self.greeting(link, reach) }
            }
            Err(standing) => Greeting { address: self.address, standing, ..theirs },
        };
        self.write(id, Frame::Sealed(&key.seal(Side::Acceptor, &ours.encode())));
        match chosen {
            Ok(link) => {
                self.attach(link, id, &theirs);
                self.try_way_back(link);
            }
            Err(_) => drop(self.remove_connection(id)),
        }
    }

    fn choose_link(&mut self, theirs: &Greeting) -> Result<LinkId, Standing> {
        let endpoint = theirs.address.endpoint();
        let current = self.peers.get(&endpoint).map(|peer| peer.current);
        let Some(id) = current else {
            let is_new = theirs.standing == Standing::New && endpoint != self.id;
            return if is_new { Ok(self.link_to(&theirs.address)) } else { Err(Standing::Over) };
        };
        let link = &self.links[&id];
        let same = link.generation == theirs.generation;
        if !same && theirs.standing != Standing::New {
            return Err(Standing::Over);
        }
        if theirs.serial < link.peer_serial {
            return Err(Standing::Crossed);
        }
        if !same && link.reach.is_some() {
            // The peer asks for a new link only once the old one is over at its end.
            self.end_link(id, given_up());
            return Ok(self.link_to(&theirs.address));
        }
        let proved = self.dials.get(&Goal::Link(id)).is_some_and(|dial| dial.proved.is_some());
        if proved && self.id < endpoint { Err(Standing::Crossed) } else { Ok(id) }
    }
}

fn given_up() -> Error {
    Error::new(ErrorKind::PeerLost, "the peer ended the link while the two were cut off")
}
