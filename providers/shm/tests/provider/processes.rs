use std::{
    io::{IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::AsFd,
        unix::{net::UnixDatagram, process::CommandExt},
    },
    panic::{AssertUnwindSafe, catch_unwind},
    process::Command,
    time::Duration,
};

use rustix::{
    cmsg_space,
    net::{self, RecvAncillaryMessage, RecvFlags, SendAncillaryMessage, SendFlags},
    process::{Pid, Signal, WaitOptions, kill_process, waitpid},
};
use weft_core::{Blob, ErrorKind, RemoteSpan};

use crate::support::{End, domain, pair_of, watched};

/// A forked process, killed on drop.
struct Child(Pid);

impl Child {
    fn fork(work: impl FnOnce()) -> Self {
        // SAFETY: the child takes no lock but the allocator's, and never returns into the harness.
        unsafe {
            match libc::fork() {
                0 => {
                    libc::alarm(120);
                    libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into())
                }
                pid => Self(Pid::from_raw(pid).unwrap()),
            }
        }
    }

    fn succeeds(self) -> bool {
        let pid = std::mem::ManuallyDrop::new(self).0;
        waitpid(Some(pid), WaitOptions::empty()).unwrap().unwrap().1.exit_status() == Some(0)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        kill_process(self.0, Signal::KILL).unwrap();
        waitpid(Some(self.0), WaitOptions::empty()).unwrap();
    }
}

fn linger() {
    std::thread::sleep(Duration::from_secs(120));
}

/// A new end, joined to the one that is opened at the other end of `socket`.
fn meet(socket: &UnixDatagram, leads: bool) -> End {
    let mut end = End::new(&*domain());
    let blob = end.offer(leads);
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(8))];
    let files: Vec<_> = blob.descriptors.iter().map(AsFd::as_fd).collect();
    let mut control = net::SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(socket, &[IoSlice::new(&blob.bytes)], &mut control, SendFlags::empty()).unwrap();

    let (mut control, mut bytes) = (net::RecvAncillaryBuffer::new(&mut space), vec![0; 4096]);
    let into = &mut [IoSliceMut::new(&mut bytes)];
    let len = net::recvmsg(socket, into, &mut control, RecvFlags::CMSG_CLOEXEC).unwrap().bytes;
    bytes.truncate(len);
    let Some(RecvAncillaryMessage::ScmRights(files)) = control.drain().next() else { panic!() };
    end.connect(Blob { bytes, descriptors: files.collect() }).unwrap();
    end
}

/// A child that has exported `b"child"` and then does `work`.
fn exporter(work: impl FnOnce(&mut End)) -> (Child, End, RemoteSpan) {
    let (ours, theirs) = UnixDatagram::pair().unwrap();
    let child = Child::fork(|| {
        let (mut end, mut bytes) = (meet(&theirs, true), *b"child");
        let span = end.export(&mut bytes[..]);
        assert!(end.send(&span.address.to_le_bytes()));
        next(&mut end);
        work(&mut end);
        linger();
    });
    let mut end = meet(&ours, false);
    let address = u64::from_le_bytes(next(&mut end).try_into().unwrap());
    let span = RemoteSpan { address, key: 0, mapped: false };
    end.write(b"C", span).unwrap();
    assert_eq!(end.read(span, 5).unwrap(), b"Child");
    assert!(end.send(b"go on"));
    (child, end, span)
}

fn next(end: &mut End) -> Vec<u8> {
    loop {
        match end.drain().pop() {
            Some(packet) => return packet,
            None => end.sleep(),
        }
    }
}

#[test]
fn a_killed_peers_packets_arrive_and_its_memory_does_not() {
    watched(|| {
        let (sent, hear) = UnixDatagram::pair().unwrap();
        let (child, mut end, span) = exporter(|end| {
            assert!((0..100).all(|number| end.send(&[number; 1000])));
            sent.send(b"!").unwrap();
        });
        hear.recv(&mut [0]).unwrap();
        drop(child);
        assert_eq!(end.read(span, 5).unwrap_err().kind(), ErrorKind::PeerLost);
        assert!(!end.endpoint.arm());
        assert!(end.drain().into_iter().eq((0..100).map(|number| vec![number; 1000])));
        assert_eq!(end.failure.unwrap().kind(), ErrorKind::PeerLost);
    });
}

#[test]
fn the_program_that_a_peer_turns_into_is_left_alone() {
    for writes in [true, false] {
        watched(move || {
            let (child, mut end, span) =
                exporter(|_| panic!("{}", Command::new("sleep").arg("120").exec()));
            while end.failure.is_none() {
                end.sleep();
                end.drain();
            }
            let error = if writes { end.write(b"x", span) } else { end.read(span, 5).map(drop) };
            assert_eq!(error.unwrap_err().kind(), ErrorKind::PeerLost);
            assert!(rustix::process::test_kill_process(child.0).is_ok());
        });
    }
}

/// As in another PID namespace, or after reuse. A fork is the hardest case: it has the same addresses.
#[test]
fn a_pid_that_names_another_process_is_never_copied_to_or_from() {
    for writes in [true, false] {
        watched(move || {
            let (mut a, mut b) = (End::new(&*domain()), End::new(&*domain()));
            let (mut bytes, (ask, asked)) = (vec![1u8; 8], UnixDatagram::pair().unwrap());
            let stranger = Child::fork(|| {
                asked.recv(&mut [0]).unwrap();
                assert_eq!(std::hint::black_box(&bytes), &[1; 8]);
            });
            let (mut to_b, to_a) = (a.offer(true), b.offer(false));
            assert_eq!(to_b.bytes[24..28], std::process::id().to_le_bytes());
            to_b.bytes[24..28].copy_from_slice(&stranger.0.as_raw_nonzero().get().to_le_bytes());
            b.connect(to_b).and(a.connect(to_a)).unwrap();
            let span = a.export(&mut bytes[..]);
            let result = if writes { b.write(&[2; 8], span) } else { b.read(span, 8).map(drop) };
            assert_eq!(result.unwrap_err().kind(), ErrorKind::Unsupported);
            ask.send(b"?").unwrap();
            assert!(stranger.succeeds());
        });
    }
}

#[test]
fn a_forked_child_that_drops_everything_does_not_hurt_its_parent() {
    watched(|| {
        let domain = domain();
        let mut buffer = domain.allocate(1 << 16).unwrap();
        buffer.fill(9);
        let mut all = Some((pair_of(&*domain, &*domain), buffer, domain));
        let child = Child::fork(|| {
            let ((_a, mut b), _buffer, domain) = all.take().unwrap();
            b.endpoint.close(b.conn);
            assert!(domain.allocate(8).is_err() && domain.endpoint().is_err());
        });
        assert!(child.succeeds());
        let ((mut a, mut b), buffer, _) = all.unwrap();
        assert_eq!(b.read(a.export(&buffer[..]), 1 << 16).unwrap(), [9; 1 << 16]);
        assert!(b.endpoint.arm() && a.send(b"alive") && b.is_woken_within(0));
        assert!(b.drain() == [b"alive"] && a.drain().is_empty());
        assert_eq!((a.failure, b.failure), (None, None));
    });
}
