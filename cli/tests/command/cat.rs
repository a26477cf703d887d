use std::{
    fs::{self, File},
    io::Write,
    process::Stdio,
    thread,
    time::Duration,
};

use crate::{Process, Scratch, first_line, run, weft};

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

fn client(provider: &str, name: &str) -> Process {
    Process::start(weft(provider, "cat --connect").arg(name))
}

/// A listener and a client between which a first line has passed.
fn under_way(provider: &str) -> (Process, Process, String) {
    let (mut listener, name) = Process::listening(provider, "cat");
    let mut client = client(provider, &name);
    writeln!(client.0.stdin.as_ref().unwrap(), "first").unwrap();
    assert_eq!(first_line(listener.0.stdout.as_mut().unwrap()), "first");
    assert!(client.0.try_wait().unwrap().is_none());
    (listener, client, name)
}

#[test]
fn a_stream_of_any_length_arrives_whole() {
    for provider in ["shm", "tcp"] {
        for len in [0, 1, 256 << 10, 5_000_003] {
            let (listener, name) = Process::listening(provider, "cat");
            let mut client = client(provider, &name);
            let mut input = client.0.stdin.take().unwrap();
            let feeder = thread::spawn(move || input.write_all(&noise(len)));
            assert!(listener.end().bytes() == noise(len), "{len} bytes on {provider}");
            assert!(client.end().bytes().is_empty());
            feeder.join().unwrap().unwrap();
        }
    }
}

#[test]
fn a_client_may_start_before_its_listener_at_a_socket_path() {
    for provider in ["shm", "tcp"] {
        let scratch = Scratch::new();
        let (socket, input) = (scratch.0.join("cat.sock"), scratch.0.join("input"));
        fs::write(&input, noise(3_000_000)).unwrap();
        let input = File::open(input).unwrap();
        let client = Process::start(weft(provider, "cat --connect").arg(&socket).stdin(input));
        thread::sleep(Duration::from_millis(100));
        assert!(run(weft(provider, "cat --listen").arg(&socket)).bytes() == noise(3_000_000));
        client.end().bytes();
        assert!(!socket.exists());
    }
}

#[test]
fn either_side_fails_when_the_other_is_killed() {
    for provider in ["shm", "tcp"] {
        let (listener, client, _) = under_way(provider);
        drop(client);
        listener.end().failed_with("the stream broke off after 6 bytes");
        let (listener, client, _) = under_way(provider);
        drop(listener);
        client.end().failed_with("did not confirm");
    }
}

#[test]
fn both_fail_when_the_output_cannot_be_written() {
    let scratch = Scratch::new();
    let (socket, full) = (scratch.0.join("cat.sock"), File::create("/dev/full").unwrap());
    let listener = Process::start(weft("shm", "cat --listen").arg(&socket).stdout(full));
    let mut client = client("shm", socket.to_str().unwrap());
    client.0.stdin.take().unwrap().write_all(b"one short line").unwrap();
    listener.end().failed_with("writing the output");
    client.end().failed_with("did not confirm");
}

#[test]
fn both_fail_when_the_input_cannot_be_read() {
    let (listener, name) = Process::listening("shm", "cat");
    let directory = Stdio::from(File::open("/").unwrap());
    run(weft("shm", "cat --connect").arg(name).stdin(directory)).failed_with("reading the input");
    listener.end().failed_with("broke off");
}

#[test]
fn a_second_client_is_turned_away_and_the_first_carries_on() {
    let (listener, mut first, name) = under_way("shm");
    let mut second = client("shm", &name);
    drop(second.0.stdin.take());
    assert!(!second.end().ok);
    writeln!(first.0.stdin.take().unwrap(), "last").unwrap();
    assert_eq!(listener.end().text(), "last\n");
    first.end().bytes();
}

#[test]
fn a_wrong_key_and_a_malformed_name_are_refused() {
    let scratch = Scratch::new();
    let socket = scratch.0.join("cat.sock");
    let _listener =
        Process::start(weft("shm", "cat --listen").arg(&socket).env("FABRIC_AUTH_KEY", "one"));
    run(weft("shm", "cat --connect").arg(&socket).env("FABRIC_AUTH_KEY", "two"))
        .failed_with("FABRIC_AUTH_KEY");
    run(&mut weft("shm", "cat --connect nowhere")).failed_with("host:port");
    run(&mut weft("shm", "cat")).failed_with("--listen");
}
