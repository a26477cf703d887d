//! Every process of a job sends a small, a medium and a large message to every process.
//!
//! ```sh
//! cargo build -p weft-fabric --example all_to_all
//! mpiexec -n 8 target/debug/examples/all_to_all
//! ```

use weft::{Fabric, Selector};

const SIZES: [usize; 3] = [8, 20_000, 1 << 20];

fn message(from: usize, to: usize, len: usize) -> Vec<u8> {
    let mut bytes = format!("{from}>{to} ").repeat(len / 4 + 1).into_bytes();
    bytes.truncate(len);
    bytes
}

fn main() -> weft::Result<()> {
    let mut endpoint = Fabric::new()?.endpoint()?;
    let weft::pmi::Job { rank, peers } = weft::pmi::join(&mut endpoint)?;

    for len in SIZES {
        let tag = len as u64;
        let send = |(to, &peer)| endpoint.post_send(peer, tag, message(rank, to, len), 0);
        let sends: Vec<_> = peers.iter().enumerate().map(send).collect();
        let mut received = vec![0; len];
        for (from, &peer) in peers.iter().enumerate() {
            let envelope = endpoint.recv(Selector::tag(tag).from(peer), &mut received)?;
            assert!(envelope.len == len && received == message(from, rank, len));
        }
        for send in sends {
            endpoint.wait_for(send)?.result?;
        }
    }
    println!("rank {rank} of {} checked {} messages", peers.len(), peers.len() * SIZES.len());
    endpoint.close()
}
