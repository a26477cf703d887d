//! The loop of `bench/overhead.c` on Weft's own API, which shows what libfabric's calls add.

use std::time::Instant;

use weft::{Fabric, Memory, Selector};

const BATCH: u64 = 10_000;
const BATCHES: usize = 100;

fn main() -> weft::Result<()> {
    let fabric = Fabric::new()?;
    let mut ends = [fabric.endpoint()?, fabric.endpoint()?];
    let addresses = ends.each_ref().map(|end| end.address());
    let peers = [ends[0].add_peer(&addresses[1]), ends[1].add_peer(&addresses[0])];
    let mut room = Memory::from(vec![0; 8]);
    let mut best = f64::MAX;
    for _ in 0..BATCHES {
        let start = Instant::now();
        for number in 0..BATCH {
            let (from, to) = (number as usize % 2, 1 - number as usize % 2);
            ends[to].post_recv(Selector::tag(1).from(peers[to]), room, 0);
            while !ends[from].try_send(peers[from], 1, &number.to_ne_bytes())? {
                ends[from].progress();
                ends[to].progress();
            }
            room = loop {
                match ends[to].poll() {
                    Some(done) => break done.result.map(|()| done.memory)?,
                    None => _ = ends[from].progress(),
                }
            };
            assert_eq!(room.as_slice(), Some(&number.to_ne_bytes()[..]));
        }
        best = best.min(start.elapsed().as_nanos() as f64 / BATCH as f64);
    }
    println!("{best:.1}");
    Ok(())
}
