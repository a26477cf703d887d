//! Large remote copies on shm, which the target's core may help with.

use std::time::{Duration, Instant};

use weft::{Block, Config, Fabric, Rights};

const LEN: usize = (12 << 20) + 4097;
const PATIENCE: Duration = Duration::from_secs(120);

#[test]
fn a_copy_that_the_target_helps_with_is_exact_in_both_directions() -> weft::Result<()> {
    let fabric = Fabric::open(Config::new().set("provider", "shm")?)?;
    let (mut target, mut initiator) = (fabric.endpoint()?, fabric.endpoint()?);
    let key = target.expose(fabric.alloc(LEN)?, Rights::all()).map_err(|(error, _)| error)?;
    let peer = initiator.add_peer(&target.address());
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
            let before = target.stats().get("copies_shared");
            if reads {
                buffer.fill(0);
                initiator.post_read_batch(peer, key, buffer, blocks.clone(), None, 0);
            } else {
                initiator.post_write_batch(peer, key, buffer, blocks.clone(), None, 0);
            }
            let done = initiator.wait(Some(PATIENCE)).expect("the copy hangs");
            done.result?;
            buffer = done.memory.into_buffer();
            *helped |= target.stats().get("copies_shared") > before;
        }
        assert!(&buffer[..] == expected);
        if helped == [true; 2] {
            break;
        }
        if std::thread::available_parallelism().is_ok_and(|cores| cores.get() == 1) {
            println!("skipped the helping: it takes two cores");
            break;
        }
        assert!(start.elapsed() < PATIENCE, "the target never helped: {helped:?}");
    }
    Ok(())
}
