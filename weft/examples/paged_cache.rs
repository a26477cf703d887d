//! Moves one sequence of a paged cache from a worker to another, as inference servers do.
//!
//! The pages are scattered at both ends. The target exposes its pool and names free pages. The source
//! writes all of them in one batch, whose notice tells the target that every byte has landed.
//!
//! `cargo run --release -p weft-fabric --example paged_cache`

mod support;

use std::time::Instant;

use support::{Peer, Result};
use weft::{Block, Fabric, RemoteKey, Rights, Selector, Tag};

const PAGE: usize = 64 << 10;
const POOL: usize = 1024;
/// How many pages the sequence has.
const PAGES: usize = 512;

const WANTED: u64 = 1;
const GRANTED: u64 = 2;
const LANDED: u64 = 3;
const CHECKED: u64 = 4;

fn main() -> Result {
    let fabric = Fabric::new()?;
    if support::is_peer() { target(&fabric) } else { source(&fabric) }
}

/// Where a worker keeps the pages of the sequence.
fn page_table(seed: u64) -> Vec<usize> {
    let mut places: Vec<usize> = (0..POOL).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut places);
    places.truncate(PAGES);
    places
}

fn contents(number: usize) -> Vec<u8> {
    (number as u64 + 1).to_le_bytes().repeat(PAGE / 8)
}

fn source(fabric: &Fabric) -> Result {
    let (mut pool, table) = (fabric.alloc(POOL * PAGE)?, page_table(1));
    for (number, place) in table.iter().enumerate() {
        pool[place * PAGE..][..PAGE].copy_from_slice(&contents(number));
    }
    let worker = Peer::start()?;
    let mut endpoint = fabric.endpoint()?;
    let target = endpoint.connect(&worker.address.parse()?)?;
    endpoint.send(target, WANTED, &[])?;
    let (grant, places) = endpoint.recv_bytes(Selector::tag(GRANTED).from(target))?;
    let key = RemoteKey::from_bits(grant.data.ok_or("the grant has no key")?);
    let blocks = table.iter().zip(places.as_chunks().0).map(|(ours, theirs)| Block {
        local: ours * PAGE,
        remote: u64::from_le_bytes(*theirs) * PAGE as u64,
        len: PAGE,
    });

    let start = Instant::now();
    let batch =
        endpoint.post_write_batch(target, key, pool, blocks.collect(), Some(LANDED.into()), 0);
    endpoint.wait_for(batch)?.result?;
    let took = start.elapsed();
    endpoint.recv(Selector::tag(CHECKED).from(target), &mut [])?;
    println!("{PAGES} pages of {PAGE} bytes moved in {took:.2?}, and each is in its place");
    Ok(endpoint.close()?)
}

fn target(fabric: &Fabric) -> Result {
    let (mut endpoint, table) = (fabric.endpoint()?, page_table(2));
    let pool = fabric.alloc(POOL * PAGE)?;
    let key = endpoint.expose(pool, Rights::WRITE).map_err(|(error, _)| error)?;
    support::announce(endpoint.address());
    let source = endpoint.recv(WANTED, &mut [])?.peer;
    let places: Vec<u8> = table.iter().flat_map(|place| (*place as u64).to_le_bytes()).collect();
    endpoint.send(source, Tag::new(GRANTED).with_data(key.to_bits()), &places)?;

    endpoint.recv(Selector::tag(LANDED).from(source), &mut [])?;
    let pool = endpoint.revoke(key)?.into_buffer();
    for (place, page) in pool.chunks(PAGE).enumerate() {
        let number = table.iter().position(|taken| *taken == place);
        assert!(page == number.map_or_else(|| vec![0; PAGE], contents), "page {place} is wrong");
    }
    endpoint.send(source, CHECKED, &[])?;
    Ok(endpoint.close()?)
}
