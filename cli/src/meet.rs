//! Meeting one peer at a name.

use std::{
    io::{IsTerminal, stderr},
    thread,
    time::{Duration, Instant},
};

use weft::{Endpoint, ErrorKind, Name, PeerId, Result};

/// How long a client keeps trying, so that a script can start both sides at once.
const PATIENCE: Duration = Duration::from_secs(5);

/// Listens at `name` until a client arrives.
pub fn accept(endpoint: &mut Endpoint, name: &Name) -> Result<PeerId> {
    let bound = endpoint.listen(name)?;
    if stderr().is_terminal() || name.to_string().ends_with(":0") {
        eprintln!("weft: listening at {bound}");
    }
    Ok(endpoint.accept())
}

/// Connects to the listener at `name`.
pub fn connect(endpoint: &mut Endpoint, name: &Name) -> Result<PeerId> {
    let start = Instant::now();
    loop {
        match endpoint.connect_name(name) {
            Err(error) if error.kind() == ErrorKind::Unreachable && start.elapsed() < PATIENCE => {
                thread::sleep(Duration::from_millis(5) + start.elapsed() / 10);
            }
            outcome => return outcome,
        }
    }
}
