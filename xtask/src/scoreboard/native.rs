//! The rows of the blocking and polled APIs and of `weft cat`.

use anyhow::Result;

use super::{
    limits,
    mpi::{Stack, mpich},
    rig::{Rig, Transport},
    row::{Contestant, Figure, Row, Target, Unit, WEFT, edited, named},
    ucx::perftest,
    weft::{self, bench},
};

const K: usize = 1 << 10;
const M: usize = 1 << 20;
const SIZES: [usize; 10] = [0, 8, 256, K, 4 * K, 16 * K, 64 * K, M, 16 * M, 64 * M];
const FEW: [usize; 2] = [8, M];

pub fn rows(rig: &Rig) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for transport in Transport::ALL {
        let mut own = Rows { transport, all: &mut rows };
        own.headline(&sweep(rig, transport)?);
        own.patterns();
        match transport {
            Transport::Shm => own.shared_memory(),
            Transport::Tcp => own.resilience(),
        }
        own.alone();
        own.scale();
    }
    Ok(rows)
}

/// Round sizes, both sides of each protocol switch, and an odd size in each of three ranges.
fn sweep(rig: &Rig, transport: Transport) -> Result<Vec<usize>> {
    let mut sizes = SIZES.to_vec();
    sizes.extend(weft::switches(rig, transport)?.into_iter().flat_map(|size| [size, size + 1]));
    let mut random = fastrand::Rng::with_seed(rig.seed);
    let mut odd = |bits: f64| (bits + 6.0 * random.f64()).exp2() as usize | 1;
    sizes.extend([odd(4.0), odd(10.0), odd(16.0)]);
    sizes.sort_unstable();
    sizes.dedup();
    Ok(sizes)
}

struct Rows<'a> {
    transport: Transport,
    all: &'a mut Vec<Row>,
}

impl Rows<'_> {
    /// A row in which `weft bench WORDS` meets `others`.
    fn row(&self, name: &str, sizes: &[usize], words: &str, others: Vec<Contestant>) -> Row {
        let contestants = [bench(self.transport, words)].into_iter().chain(others).collect();
        Row::new(format!("{}/{name}", self.transport.name()), sizes, contestants)
    }

    fn mpi(&self, pattern: &str, ranks: usize) -> Vec<Contestant> {
        [Stack::Ucx, Stack::Libfabric]
            .map(|stack| mpich(self.transport, stack, pattern, ranks))
            .into()
    }

    fn headline(&mut self, sizes: &[usize]) {
        let transport = self.transport;
        let others = |ucx, pattern, limit| {
            vec![perftest(transport, ucx), mpich(transport, Stack::Libfabric, pattern, 2), limit]
        };
        let peers = others("tag_lat", "latency", limits::latency(transport));
        let latency = self.row("latency", sizes, "latency", peers).target(move |size, _| {
            let middle = transport == Transport::Shm && (256..=16 * K).contains(&size);
            Target::Ratio(if middle { 1.3 } else { 1.0 })
        });
        let peers = others("tag_bw", "stream", limits::stream(transport));
        let stream =
            self.row("stream", sizes, "stream", peers).target(move |size, _| match transport {
                Transport::Shm if size <= 64 => Target::ByDistance { near: 1.3, far: 3.0 },
                Transport::Shm if size >= 64 * K => Target::Ratio(2.0),
                Transport::Tcp if size <= 64 => Target::Ratio(20.0),
                Transport::Tcp if size >= M => Target::OfLimit(0.9),
                _ => Target::Ratio(1.0),
            });
        let mean = format!("{}, ping-pong and stream", transport.name());
        self.all.extend([latency, stream].map(|row| row.in_mean(mean.clone(), 2.0)));
    }

    fn patterns(&mut self) {
        for (test, ucx) in [("latency", "tag_lat"), ("stream", "tag_bw")] {
            // The headline rows have the other interface at these sizes.
            for (api, sizes) in [("polled", &[8, 256, 4 * K][..]), ("blocking", &[64 * K, M])] {
                let (words, peer) = (format!("{test} --api {api}"), perftest(self.transport, ucx));
                self.all.push(self.row(&format!("{test}/{api}"), sizes, &words, vec![peer]));
            }
            let (words, peers) = (format!("{test} --touch"), self.mpi(&format!("{test}-touch"), 2));
            self.all.push(self.row(&format!("{test}/touch"), &[4 * K, M], &words, peers));
        }
        let probing = perftest(self.transport, "tag_bw -U");
        let rows = [
            self.row("both", &FEW, "both", self.mpi("both", 2)),
            self.row(
                "unexpected",
                &FEW,
                "unexpected",
                vec![probing, mpich(self.transport, Stack::Libfabric, "unexpected", 2)],
            ),
            self.row("many-to-one", &[8], "many-to-one --peers 4", self.mpi("many-to-one", 5)),
            self.row("ring", &[8], "ring --peers 8", self.mpi("ring", 8)),
        ];
        self.all.extend(rows);
    }

    fn shared_memory(&mut self) {
        let ucx = |test| vec![perftest(Transport::Shm, test)];
        let large = |size, _: &str| Target::Ratio(if size >= 64 * K { 2.0 } else { 1.0 });
        let sizes = [64 * K, M, 16 * M, 64 * M];
        let mut matching = self.row("matching", &[8], "matching", self.mpi("matching", 2));
        matching.contestants[0] = edited(bench(Transport::Shm, "matching"), add_spreads);
        let rows = [
            self.row("stream/fabric", &sizes, "stream --memory fabric", ucx("tag_bw"))
                .target(|_, _| Target::Ratio(4.0)),
            self.row("read", &FEW, "read --memory fabric", ucx("ucp_get")).target(large),
            self.row("write", &FEW, "write --memory fabric", ucx("ucp_put_lat")).target(large),
            self.row("atomic", &[8], "atomic --memory fabric", ucx("ucp_fadd")),
            matching.target(|_, case| match case.ends_with(SPREAD) {
                true => Target::Value(2.0),
                false => Target::Ratio(1.0),
            }),
            against_itself("shm/batch", 64 * K, "batch --memory fabric", "contiguous")
                .target(|_, _| Target::Ratio(0.8)),
            against_itself("shm/idle-peers", 8, "idle-peers", "0 idle")
                .target(|_, _| Target::Ratio(1.0 / 1.1)),
        ];
        self.all.extend(rows);
    }

    fn resilience(&mut self) {
        for test in ["latency", "stream"] {
            let off = bench(self.transport, &format!("{test} FABRIC_RELIABILITY=transport"));
            let row = self.row(
                &format!("{test}/resilience"),
                &[8],
                test,
                vec![named("resilience off", off)],
            );
            self.all.push(row.target(|_, _| Target::Ratio(0.97)));
        }
    }

    /// A growth of 1 is linear. Time may double, since the large job no longer fits in a cache, and
    /// memory may be half as much again, since tables grow by doubling.
    fn scale(&mut self) {
        let row = self.row("scale", &[16 * M], "scale", vec![]);
        self.all.push(row.target(|_, case| match case.ends_with("growth") {
            true => Target::Value(if case.starts_with("memory") { 1.5 } else { 2.0 }),
            false => Target::None,
        }));
    }

    fn alone(&mut self) {
        self.all.push(self.row("idle", &[0], "idle", vec![]).target(|_, _| Target::Value(1.0)));
        for (test, size) in [("open", 0), ("cat", 0), ("channel", 4 * K), ("overlap", M)] {
            self.all.push(self.row(test, &[size], test, vec![]).target(|_, _| Target::None));
        }
    }
}

/// A row on shm whose peer is the `baseline` case of the same run.
fn against_itself(name: &str, size: usize, words: &str, baseline: &'static str) -> Row {
    let contestant = edited(bench(Transport::Shm, words), move |figures| {
        for pair in figures.chunks_exact_mut(2).filter(|pair| pair[0].case == baseline) {
            (pair[0].who, pair[0].case) = (baseline.into(), pair[1].case.clone());
        }
    });
    Row::new(name.into(), &[size], vec![contestant])
}

const SPREAD: &str = "most over least";

/// Adds, for each kind of queue, its slowest depth over its quickest.
fn add_spreads(figures: &mut Vec<Figure>) {
    let kind = |figure: &Figure| figure.case.trim_end_matches(char::is_numeric).to_owned();
    let spread = |depths: &[Figure]| {
        let values = depths.iter().map(|figure| figure.value);
        let factor = values.clone().fold(0.0, f64::max) / values.fold(f64::MAX, f64::min);
        let case = kind(&depths[0]) + SPREAD;
        Figure { case, ..Figure::new(WEFT, depths[0].size, factor, Unit::Factor) }
    };
    let spreads: Vec<_> =
        figures.chunk_by(|one, next| kind(one) == kind(next)).map(spread).collect();
    figures.extend(spreads);
}
