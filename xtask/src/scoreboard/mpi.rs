//! `patterns.c` on MPICH as a contestant.

use std::{ffi::OsString, fs, path::PathBuf, process::Command};

use anyhow::Result;

use super::{
    rig::{LIMIT, Rig, Transport},
    row::{Contestant, WEFT},
    weft,
};
use crate::{ofi, process};

/// What MPICH runs on.
#[derive(Clone, Copy)]
pub enum Stack {
    Ucx,
    /// libfabric's own provider for the transport.
    Libfabric,
    /// libfabric with Weft as its provider.
    Weft,
}

/// Runs the `pattern` that `weft bench` has under the same name, which `-touch` may follow.
pub fn mpich(transport: Transport, stack: Stack, pattern: &str, ranks: usize) -> Contestant {
    let pattern = pattern.to_owned();
    Box::new(move |rig, sizes| {
        let mut command = rig.command(rig.peers.join("bin/mpiexec"), transport);
        let (who, netmod, name) = match stack {
            Stack::Ucx => ("MPICH/UCX", "ucx", ""),
            Stack::Libfabric => ("MPICH/libfabric", "ofi", transport.name()),
            Stack::Weft => {
                command.env("FI_PROVIDER_PATH", provider(rig)?);
                (WEFT, "ofi", "weft")
            }
        };
        // Without NOLOCAL, MPICH would use its own shared memory.
        command.envs([
            ("MPIR_CVAR_NOLOCAL", "1"),
            ("MPIR_CVAR_CH4_NETMOD", netmod),
            ("FI_PROVIDER", name),
        ]);
        command.args(["-hosts", "127.0.0.1", "-launcher", "fork", "-iface", "lo", "-n"]);
        command.arg(ranks.to_string()).arg(program(rig)?).arg(&pattern);
        command.arg(rig.time.as_secs_f64().to_string());
        command.args(rig.cpus.iter().chain(sizes).map(usize::to_string));
        weft::figures(who, &process::output(&mut command, LIMIT)?)
    })
}

fn provider(rig: &Rig) -> Result<&PathBuf> {
    if let Some(directory) = rig.provider.get() {
        return Ok(directory);
    }
    let directory = ofi::build_with(&rig.profile, "")?;
    Ok(rig.provider.get_or_init(|| directory))
}

fn program(rig: &Rig) -> Result<&PathBuf> {
    if let Some(program) = rig.patterns.get() {
        return Ok(program);
    }
    let (source, program) = (rig.directory.join("patterns.c"), rig.directory.join("patterns"));
    fs::write(&source, include_str!("patterns.c"))?;
    let with = |flag: &str, directory: &str| {
        let mut flag = OsString::from(flag);
        flag.push(rig.peers.join(directory));
        flag
    };
    let mut cc = Command::new("cc");
    cc.args(["-O3", "-o"]).args([&program, &source]);
    cc.args([with("-I", "include"), with("-L", "lib"), with("-Wl,-rpath,", "lib")]);
    process::run(cc.args(["-lmpi", "-Wl,--allow-shlib-undefined"]), LIMIT)?;
    Ok(rig.patterns.get_or_init(|| program))
}
