//! `weft cat`: one byte stream from a client to a listener.
//!
//! The client sends chunks, and last an empty message whose user data is the stream's length. The
//! listener answers once it has written that many bytes out.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::fd::AsFd,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::{Errno, retry_on_intr},
};
use weft::{Buffer, Completion, Endpoint, Fabric, Memory, Name, PeerEvent, PeerId, Selector, Tag};

use crate::meet;

/// Small enough that a chunk is still in the cache when it is sent on.
const CHUNK: usize = 256 << 10;
/// Chunks in flight on each side.
const WINDOW: usize = 4;
const TAG: u64 = u64::from_be_bytes(*b"weft cat");
/// The context of the receive for the listener's answer.
const ANSWER: u64 = u64::MAX;

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Args {
    /// Write what one client sends to standard output. NAME is host:port or a socket path
    #[arg(long, value_name = "NAME")]
    listen: Option<Name>,
    /// Send standard input to the listener at NAME
    #[arg(long, value_name = "NAME")]
    connect: Option<Name>,
}

pub fn run(args: &Args) -> Result<()> {
    let fabric = Fabric::new()?;
    let mut endpoint = fabric.endpoint()?;
    // Files of our own, to get past the buffers of `Stdin` and `Stdout`.
    if let Some(name) = &args.listen {
        let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let client = meet::accept(&mut endpoint, name)?;
        receive(&fabric, &mut endpoint, client, &output)?;
    } else if let Some(name) = &args.connect {
        let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        let listener = meet::connect(&mut endpoint, name)?;
        send(&fabric, &mut endpoint, listener, &input, u64::MAX)?;
    }
    Ok(())
}

/// Sends `input`, or its first `limit` bytes, and returns once the listener has written it all out.
pub fn send(
    fabric: &Fabric,
    endpoint: &mut Endpoint,
    listener: PeerId,
    input: &File,
    limit: u64,
) -> Result<()> {
    let slots = (0..WINDOW).map(|_| Ok(Slot::Free(fabric.alloc(CHUNK)?)));
    let mut sender = Sender { slots: slots.collect::<Result<_>>()?, endpoint, answer: None };
    sender.endpoint.post_recv(Selector::tag(TAG).from(listener), Memory::Empty, ANSWER);
    let mut total = 0;
    for index in (0..WINDOW).cycle() {
        let mut chunk = sender.take(index)?;
        let len = loop {
            sender.await_input(input)?;
            match input.take(limit - total).read(&mut chunk) {
                Err(error)
                    if matches!(Errno::from_io_error(&error), Some(Errno::AGAIN | Errno::INTR)) => {
                }
                outcome => break outcome.context("reading the input")?,
            }
        };
        if len == 0 {
            break;
        }
        total += len as u64;
        sender.slots[index] = Slot::Sending { rest: chunk.split_off(len) };
        sender.endpoint.post_send(listener, TAG, chunk, index as u64);
    }
    sender.endpoint.send(listener, Tag::new(TAG).with_data(total), &[]).context(LOST)?;
    while sender.answer.is_none() || sender.slots.iter().any(Slot::is_sending) {
        sender.wait()?;
    }
    ensure!(sender.answer == Some(total), "the listener did not confirm all {total} bytes");
    Ok(())
}

const LOST: &str = "the listener did not confirm the whole stream";

#[derive(Default)]
enum Slot {
    Free(Buffer),
    /// The front is being sent.
    Sending {
        rest: Buffer,
    },
    #[default]
    Taken,
}

impl Slot {
    fn is_sending(&self) -> bool {
        matches!(self, Self::Sending { .. })
    }
}

struct Sender<'a> {
    endpoint: &'a mut Endpoint,
    slots: Vec<Slot>,
    /// How many bytes the listener has confirmed.
    answer: Option<u64>,
}

impl Sender<'_> {
    fn take(&mut self, index: usize) -> Result<Buffer> {
        loop {
            match std::mem::take(&mut self.slots[index]) {
                Slot::Free(buffer) => return Ok(buffer),
                busy => self.slots[index] = busy,
            }
            self.wait()?;
        }
    }

    fn wait(&mut self) -> Result<()> {
        self.endpoint.wait(None).map_or(Ok(()), |done| self.complete(done))
    }

    fn complete(&mut self, done: Completion) -> Result<()> {
        if done.context == ANSWER {
            done.result.context(LOST)?;
            self.answer = Some(done.envelope.data.unwrap_or(0));
            return Ok(());
        }
        // A listener that has answered may leave before our last sends hear that they arrived.
        if self.answer.is_none() {
            done.result.context(LOST)?;
        }
        let (slot, mut front) = (&mut self.slots[done.context as usize], done.memory.into_buffer());
        if let Slot::Sending { rest } = std::mem::take(slot) {
            ensure!(front.join(rest).is_ok(), "a send handed back another buffer");
        }
        *slot = Slot::Free(front);
        Ok(())
    }

    /// Waits for `input` to be readable, and meanwhile notices if the listener dies.
    fn await_input(&mut self, input: &File) -> Result<()> {
        let mut timeout = Some(Timespec::default());
        loop {
            let mut fds = [input.as_fd(), self.endpoint.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
            if !fds[0].revents().is_empty() {
                return Ok(());
            }
            while let Some(done) = self.endpoint.poll() {
                self.complete(done)?;
            }
            while self.endpoint.next_event().is_some() {}
            timeout = (!self.endpoint.arm()).then(Timespec::default);
        }
    }
}

/// Writes what `client` sends to `output`, and confirms it to the client.
pub fn receive(
    fabric: &Fabric,
    endpoint: &mut Endpoint,
    client: PeerId,
    output: &File,
) -> Result<()> {
    let chunks = Selector::tag(TAG).from(client);
    let mut posted = Vec::new();
    for index in 0..WINDOW {
        posted.push(endpoint.post_recv(chunks, fabric.alloc(CHUNK)?, index as u64));
    }
    // Chunks match in order, but a short one may complete before a long one.
    let (mut arrived, mut total) = ([const { None }; WINDOW], 0);
    for index in (0..WINDOW).cycle() {
        let done = loop {
            if let Some(done) = arrived[index].take() {
                break done;
            }
            let done = next_from(endpoint, client)?;
            let slot = done.context as usize;
            arrived[slot] = Some(done);
        };
        done.result.with_context(|| format!("the stream broke off after {total} bytes"))?;
        if let Some(sent) = done.envelope.data {
            ensure!(sent == total, "{total} bytes arrived, but {sent} were sent");
            posted.remove(index);
            break;
        }
        let chunk = done.memory.into_buffer();
        write_all(output, &chunk[..done.envelope.len]).context("writing the output")?;
        total += done.envelope.len as u64;
        posted[index] = endpoint.post_recv(chunks, chunk, index as u64);
    }
    for spare in posted {
        if !arrived.iter().flatten().any(|done| done.op == spare) {
            endpoint.cancel(spare);
            endpoint.wait_for(spare)?;
        }
    }
    // The stream is whole, whether or not the client is still there to hear it.
    let _ = endpoint.send(client, Tag::new(TAG).with_data(total), &[]);
    Ok(())
}

/// The next completion. Meanwhile any peer but `client` is turned away.
fn next_from(endpoint: &mut Endpoint, client: PeerId) -> Result<Completion> {
    loop {
        while let Some(event) = endpoint.next_event() {
            match event {
                PeerEvent::Joined(other) if other != client => endpoint.disconnect(other),
                _ => {}
            }
        }
        if let Some(done) = endpoint.wait(Some(Duration::from_millis(1))) {
            return Ok(done);
        }
        // Unlike `wait`, the descriptor also wakes us for a new peer.
        if endpoint.arm() {
            retry_on_intr(|| poll(&mut [PollFd::new(endpoint, PollFlags::IN)], None))?;
        }
    }
}

/// As `Write::write_all`, and also for a pipe that another program has made non-blocking.
fn write_all(mut output: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match output.write(bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => bytes = &bytes[written..],
            Err(error)
                if matches!(Errno::from_io_error(&error), Some(Errno::AGAIN | Errno::INTR)) =>
            {
                retry_on_intr(|| poll(&mut [PollFd::new(output, PollFlags::OUT)], None))?;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
