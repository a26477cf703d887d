//! The rows of the async API, from the example `async_bench`.

use std::{cell::OnceCell, path::PathBuf, rc::Rc};

use anyhow::Result;

use super::{
    rig::{LIMIT, Rig, Transport},
    row::{Contestant, Row, Target, WEFT},
    weft::figures,
};
use crate::{cargo, process};

/// The program, which is built only if one of these rows is run.
#[derive(Clone, Default)]
struct Bench(Rc<OnceCell<PathBuf>>);

impl Bench {
    fn program(&self, rig: &Rig) -> Result<&PathBuf> {
        if let Some(program) = self.0.get() {
            return Ok(program);
        }
        let args = ["--package=weft-fabric", "--features=tokio", "--example=async_bench"];
        let program = cargo::build(&rig.profile, &args)?.join("examples/async_bench");
        Ok(self.0.get_or_init(|| program))
    }

    /// `test` over Weft on `transport`, and over each of the `others`, by name and carrier.
    fn row(
        &self,
        transport: Transport,
        test: &'static str,
        sizes: &[usize],
        others: &[(&'static str, &'static str)],
    ) -> Row {
        let contestant = |&(who, carrier): &(&'static str, &'static str)| -> Contestant {
            let bench = self.clone();
            Box::new(move |rig, sizes| {
                let mut all = Vec::new();
                for size in sizes {
                    let mut command = rig.command(bench.program(rig)?, transport);
                    command.args([test, carrier, &size.to_string()]);
                    command.args([rig.time.as_millis().max(1).to_string(), rig.cpu_list()]);
                    all.extend(figures(who, &process::output(&mut command, LIMIT)?)?);
                }
                Ok(all)
            })
        };
        let contestants = [(WEFT, "weft")].iter().chain(others).map(contestant).collect();
        Row::new(format!("{}/async/{test}", transport.name()), sizes, contestants)
    }
}

pub fn rows() -> Vec<Row> {
    let (bench, shm) = (Bench::default(), Transport::Shm);
    let (sockets, polled) =
        ([("tokio Unix", "unix"), ("tokio TCP", "tcp")], [("polled", "polled")]);
    let mut rows = vec![
        bench.row(shm, "reply", &[64], &sockets).target(|_, _| Target::Ratio(5.0)),
        bench
            .row(shm, "throughput", &[8 << 10, 64 << 10, 1 << 20], &sockets)
            .target(|_, _| Target::Ratio(3.0)),
        bench.row(shm, "http", &[64], &sockets).target(|_, _| Target::Ratio(2.0)),
        bench.row(shm, "http-16", &[64], &sockets).target(|_, _| Target::Ratio(2.0)),
    ];
    for test in ["threads-1", "threads-2", "threads-4"] {
        rows.push(bench.row(shm, test, &[64], &[]).target(|_, _| Target::None));
    }
    for transport in Transport::ALL {
        rows.push(
            bench.row(transport, "message", &[8], &polled).target(|_, _| Target::Within(150.0)),
        );
        rows.push(bench.row(transport, "idle", &[0], &[]).target(|_, _| Target::Value(1.0)));
    }
    for (test, size) in [("reply", 64), ("throughput", 64 << 10), ("http", 64)] {
        rows.push(bench.row(Transport::Tcp, test, &[size], &sockets[1..]));
    }
    rows
}
