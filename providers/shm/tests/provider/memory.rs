use std::ptr::{self, NonNull};

use fastrand::Rng;
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};
use weft_core::{Buffer, ErrorKind, Provider, RemoteSpan, Settings, Value};

use crate::support::{denying, domain, pair, pair_of, resident};

#[test]
fn buffers_start_zero_and_never_overlap() {
    let domain = domain();
    for seed in 0..8 {
        let mut rng = Rng::with_seed(seed);
        let mut live: Vec<(Buffer, u8)> = Vec::new();
        for _ in 0..1500 {
            if rng.usize(..100) < live.len() {
                let (buffer, fill) = live.swap_remove(rng.usize(..live.len()));
                assert!(*buffer == *vec![fill; buffer.len()], "seed {seed}");
            } else {
                let bits = rng.u32(..18);
                let len = rng.usize(..=1 << bits);
                let (mut buffer, fill) = (domain.allocate(len).unwrap(), rng.u8(1..));
                assert!(*buffer == *vec![0; len], "seed {seed}");
                buffer.copy_from_slice(&vec![fill; len]);
                live.push((buffer, fill));
            }
        }
    }
}

#[test]
fn small_buffers_share_pages_and_freed_pages_are_given_back() {
    let domain = domain();
    let mut buffers: Vec<_> = (0..4096).map(|_| domain.allocate(50).unwrap()).collect();
    buffers.push(domain.allocate(1 << 20).unwrap());
    buffers.iter_mut().for_each(|buffer| buffer.fill(1));
    let heap = NonNull::slice_from_raw_parts(NonNull::from(&buffers[0][0]), 8 << 20);
    assert!((5 << 18..=2 << 20).contains(&resident(heap)));
    drop(buffers);
    assert_eq!(resident(heap), 0);
}

#[test]
fn more_than_the_host_has_is_refused() {
    for len in [1 << 46, usize::MAX] {
        assert_eq!(domain().allocate(len).unwrap_err().kind(), ErrorKind::Exhausted);
    }
}

#[test]
fn buffers_of_every_segment_are_mapped_with_no_cross_memory_call() {
    denying(libc::SYS_process_vm_readv, || {
        let owner = domain();
        let (mut a, mut b) = pair_of(&*owner, &*domain());
        let mut buffers = [100, 20 << 20, 100 << 20].map(|len| owner.allocate(len).unwrap());
        for buffer in &mut buffers {
            let start = buffer.len() - 9;
            let tail = &mut buffer[start..];
            tail.copy_from_slice(b"old bytes");
            let span = a.export(&mut *tail);
            assert!(span.mapped);
            assert_eq!(b.read(span.at(4), 5).unwrap(), b"bytes");
            b.write(b"new", span).unwrap();
            // SAFETY: the connection is open, and the byte is within the span.
            unsafe { b.endpoint.map(b.conn, span.at(8), 1).unwrap().write(b'!') };
            assert_eq!(tail, b"new byte!");
        }
    });
}

#[test]
fn a_span_outside_every_segment_is_an_error() {
    let owner = domain();
    let ((mut a, mut b), buffer) = (pair_of(&*owner, &*domain()), owner.allocate(8).unwrap());
    let span = a.export(&buffer[..]);
    for wrong in [span.at(1 << 40), span.at(u64::MAX), RemoteSpan { key: u64::MAX, ..span }] {
        assert!(b.read(wrong, 8).is_err() && b.write(&[1; 8], wrong).is_err());
        assert_eq!(b.endpoint.map(b.conn, wrong, 8), None);
    }
    assert_eq!(b.read(span, 8).unwrap(), [0; 8]);
}

#[test]
fn nothing_is_read_or_written_once_the_exporter_has_closed() {
    let owner = domain();
    for mut buffer in [owner.allocate(8).unwrap(), Buffer::zeroed(8)] {
        let (mut a, mut b) = pair_of(&*owner, &*domain());
        let span = a.export(&mut buffer[..]);
        assert_eq!(b.read(span, 8).unwrap(), [0; 8]);
        a.endpoint.close(a.conn);
        assert_eq!(b.read(span, 8).unwrap_err().kind(), ErrorKind::PeerLost);
        assert_eq!(b.write(&[1; 8], span).unwrap_err().kind(), ErrorKind::PeerLost);
        assert_eq!(*buffer, [0; 8]);
    }
}

#[test]
fn a_short_copy_is_never_taken_for_a_whole_one() {
    let ((mut a, mut b), page) = (pair(), rustix::param::page_size());
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping, whose second page the kernel cannot reach.
    let start = unsafe {
        let start = mmap_anonymous(ptr::null_mut(), 2 * page, access, MapFlags::PRIVATE).unwrap();
        mprotect(start.byte_add(page), page, MprotectFlags::empty()).unwrap();
        NonNull::new(start.cast()).unwrap()
    };
    let span = a.export(NonNull::slice_from_raw_parts(start, 2 * page));
    assert_eq!(b.write(&vec![5; 2 * page], span).unwrap_err().kind(), ErrorKind::Unsupported);
    assert_eq!(b.read(span, 2 * page).unwrap_err().kind(), ErrorKind::Unsupported);
    assert_eq!(b.read(span, page).unwrap(), vec![5; page], "the write got as far as the hole");
}

#[test]
fn a_denied_copy_is_unsupported_and_packets_still_flow() {
    for call in [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev] {
        denying(call, || {
            let ((mut a, mut b), mut bytes) = (pair(), [0; 8]);
            let span = a.export(&mut bytes[..]);
            let error = b.write(&[1; 8], span).unwrap_err();
            assert_eq!((error.kind(), bytes), (ErrorKind::Unsupported, [0; 8]));
            assert!(error.to_string().contains("seccomp"), "{error}");
            assert!(a.send(b"still") && b.drain() == [b"still"]);
        });
    }
}

#[test]
fn either_end_can_turn_cross_memory_off() {
    let off = Settings::default().with("shm.cross_memory", Value::Flag(false));
    let (mut a, mut b) = pair_of(&*weft_shm::Shm.open(&off).unwrap(), &*domain());
    let (of_a, of_b) = (a.export(&b"a"[..]), b.export(&b"b"[..]));
    for error in [b.read(of_a, 1).unwrap_err(), a.read(of_b, 1).unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("shm.cross_memory"), "{error}");
    }
}

#[test]
fn denied_memory_files_make_the_provider_unusable() {
    let opened = denying(libc::SYS_memfd_create, || weft_shm::Shm.open(&Settings::default()));
    assert_eq!(opened.err().unwrap().kind(), ErrorKind::Denied);
}
