//! The rows of the libfabric provider: one MPI program on Weft, on UCX and on libfabric's own.

use super::{
    mpi::{Stack, mpich},
    rig::Transport,
    row::Row,
};

const SIZES: [usize; 5] = [8, 256, 4 << 10, 64 << 10, 1 << 20];

pub fn rows() -> Vec<Row> {
    let mut rows = Vec::new();
    for (transport, mean) in [(Transport::Shm, 1.5), (Transport::Tcp, 2.0)] {
        for pattern in ["latency", "stream"] {
            let stacks = [Stack::Weft, Stack::Ucx, Stack::Libfabric];
            let contestants = stacks.map(|stack| mpich(transport, stack, pattern, 2)).into();
            let row = Row::new(format!("{}/mpi/{pattern}", transport.name()), &SIZES, contestants);
            rows.push(row.in_mean(format!("{}, MPI", transport.name()), mean));
        }
    }
    rows
}
