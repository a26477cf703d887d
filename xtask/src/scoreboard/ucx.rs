//! `ucx_perftest` as a contestant.

use std::{
    fs,
    net::TcpListener,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::{
    rig::{LIMIT, Rig, Transport},
    row::{Contestant, Figure, Unit},
};
use crate::process::{self, Running};

/// Runs `ucx_perftest -t TEST`, where `test` may go on with more options.
pub fn perftest(transport: Transport, test: &'static str) -> Contestant {
    Box::new(move |rig, sizes| {
        let batch = rig.directory.join("ucx-batch");
        let line = |&size: &usize| {
            let count = iterations(rig, transport, test, size);
            format!("{size} -t {test} -s {size} -n {count} -w {}\n", count.div_ceil(4))
        };
        fs::write(&batch, sizes.iter().map(line).collect::<String>())?;
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let side = |cpu: usize| {
            let mut command = rig.command(rig.peers.join("bin/ucx_perftest"), transport);
            command.args(["-p", &port.to_string(), "-c", &cpu.to_string(), "-b"]).arg(&batch);
            command
        };
        let server = Running::captured(&mut side(rig.cpus[1]))?;
        await_listener(port)?;
        let text = process::output(side(rig.cpus[0]).args(["-f", "-v", "127.0.0.1"]), LIMIT)?;
        server.finish(LIMIT)?;
        sizes.iter().map(|&size| figure(&text, test, size)).collect()
    })
}

/// It runs a count and not a time, so the count comes from a rough model of its speed.
fn iterations(rig: &Rig, transport: Transport, test: &str, size: usize) -> u64 {
    let (start_ns, bytes_per_ns) = match (transport, test) {
        (Transport::Shm, "tag_bw" | "ucp_fadd") if size <= 256 => (80.0, 4.0),
        (Transport::Shm, _) => (700.0, 12.0),
        (Transport::Tcp, _) => (7000.0, 2.0),
    };
    let trips = if test.ends_with("_lat") { 2.0 } else { 1.0 };
    let each = start_ns + trips * size as f64 / bytes_per_ns;
    ((rig.time.as_nanos() as f64 / each) as u64).max(3)
}

/// A trial connection would be taken for the client, so this looks at the kernel's table.
fn await_listener(port: u16) -> Result<()> {
    let (start, listening) = (Instant::now(), format!(":{port:04X} 00000000:0000 0A"));
    while !fs::read_to_string("/proc/net/tcp")?.contains(&listening) {
        ensure!(start.elapsed() < Duration::from_secs(20), "ucx_perftest does not listen");
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

/// Of the overall time and the overall rate, this takes the one that has more digits.
fn figure(csv: &str, test: &str, size: usize) -> Result<Figure> {
    let line = csv.lines().rfind(|line| line.starts_with(&format!("{size},")));
    let columns: Vec<f64> = line
        .into_iter()
        .flat_map(|line| line.split(',').flat_map(|text| text.trim().parse()))
        .collect();
    let [.., microseconds, _, _, _, rate] = columns[..] else {
        return None.with_context(|| format!("ucx_perftest printed no figure for {size}:\n{csv}"));
    };
    let nanoseconds = if microseconds > 10.0 { microseconds * 1e3 } else { 1e9 / rate };
    Ok(match test.starts_with("tag_bw") {
        true => Figure::new("UCX", size, 1e9 / nanoseconds, Unit::PerSecond),
        false => Figure::new("UCX", size, nanoseconds, Unit::Nanoseconds),
    })
}
