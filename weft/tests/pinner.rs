//! The helper thread of predictive registration.

use std::time::{Duration, Instant};

use weft::{Buffer, Config, Fabric, Memory, provider::Provider};
use weft_loopback::Loopback;

#[test]
fn the_helper_unpins_a_buffer_between_its_uses_and_pins_it_ahead_of_the_next() -> weft::Result<()> {
    const POSE: &str = "loopback:verbs";
    let pose = Loopback::poses().into_iter().find(|pose| pose.name() == POSE).unwrap();
    let config = Config::new().register(pose).set("provider", POSE)?;
    let fabric =
        Fabric::open(config.set("registration", "predictive")?.set("eager_limit", "256")?)?;
    let (mut sender, mut receiver) = (fabric.endpoint()?, fabric.endpoint()?);
    let peer = sender.connect(&receiver.address())?;
    let mut buffers: Vec<Memory> =
        (0..8).map(|fill| Buffer::from(vec![fill; 8192]).into()).collect();
    let (start, mut seen_unpinned, mut turn) = (Instant::now(), false, 0);
    while !seen_unpinned || sender.stats().get("registrations_ahead") == 0 {
        assert!(start.elapsed() < Duration::from_secs(120), "{:?}", sender.stats());
        let send = sender.post_send(peer, 0, std::mem::take(&mut buffers[turn % 8]), 0);
        assert!(receiver.recv_bytes(0)?.1 == vec![(turn % 8) as u8; 8192]);
        buffers[turn % 8] = sender.wait_for(send)?.memory;
        turn += 1;
        // Longer pauses outgrow the jitter of a loaded machine.
        std::thread::sleep(Duration::from_millis(10) + start.elapsed() / 200);
        seen_unpinned |= turn > 8 && sender.stats().get("registration_cached_bytes") < 8 * 8192;
    }
    Ok(())
}
