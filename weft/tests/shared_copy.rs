//! Large remote copies on shm, which the target's core may help with.

use std::{
    sync::mpsc::{self, TryRecvError},
    thread,
    time::{Duration, Instant},
};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use weft::{Block, Config, Fabric, Rights};

const LEN: usize = (12 << 20) + 4097;
const PATIENCE: Duration = Duration::from_secs(120);

fn pin(cpu: usize) {
    let mut one = CpuSet::new();
    one.set(cpu);
    sched_setaffinity(None, &one).unwrap();
}

#[test]
fn a_copy_that_the_target_helps_with_is_exact_in_both_directions() -> weft::Result<()> {
    let fabric = Fabric::open(Config::new().set("provider", "shm")?)?;
    let (mut target, mut initiator) = (fabric.endpoint()?, fabric.endpoint()?);
    let key = target.expose(fabric.alloc(LEN)?, Rights::all()).map_err(|(error, _)| error)?;
    let peer = initiator.add_peer(&target.address());

    // A target that shares the initiator's core never runs during a copy, so each gets its own.
    let allowed = sched_getaffinity(None).unwrap();
    let cpus: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect();
    let (first, last) = (cpus[0], cpus[cpus.len() - 1]);
    let ((ask, asked), (answer, answered)) = (mpsc::channel(), mpsc::channel());
    thread::spawn(move || {
        pin(last);
        loop {
            match asked.try_recv() {
                Ok(()) => answer.send(target.stats().get("copies_shared")).unwrap(),
                Err(TryRecvError::Empty) => _ = target.progress(),
                Err(TryRecvError::Disconnected) => return,
            }
        }
    });
    pin(first);
    let shared = || ask.send(()).map(|()| answered.recv_timeout(PATIENCE).unwrap()).unwrap();

    let pattern: Vec<u8> = (0..LEN + 251).map(|at| (at % 251) as u8).collect();
    // The two halves change places on the way there, and again on the way back.
    let cut = LEN / 2;
    let blocks = vec![
        Block { local: 0, remote: (LEN - cut) as u64, len: cut },
        Block { local: cut, remote: 0, len: LEN - cut },
    ];
    let (mut buffer, mut helped, start) = (fabric.alloc(LEN)?, [false; 2], Instant::now());
    for expected in pattern.windows(LEN).cycle() {
        buffer.copy_from_slice(expected);
        for (reads, helped) in [false, true].into_iter().zip(&mut helped) {
            let before = shared();
            if reads {
                buffer.fill(0);
                initiator.post_read_batch(peer, key, buffer, blocks.clone(), None, 0);
            } else {
                initiator.post_write_batch(peer, key, buffer, blocks.clone(), None, 0);
            }
            let done = initiator.wait(Some(PATIENCE)).expect("the copy hangs");
            done.result?;
            buffer = done.memory.into_buffer();
            *helped |= shared() > before;
        }
        assert!(&buffer[..] == expected);
        if helped == [true; 2] {
            break;
        }
        if first == last {
            println!("skipped the helping: it takes two cores");
            break;
        }
        assert!(start.elapsed() < PATIENCE, "the target never helped: {helped:?}");
    }
    Ok(())
}
