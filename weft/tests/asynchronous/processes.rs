//! Peers that are stopped or killed.

use std::{
    env,
    io::{BufRead, BufReader, ErrorKind},
    process::{Child, Command, Stdio},
};

use futures_util::{AsyncReadExt, AsyncWriteExt, StreamExt};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use weft::{
    Selector,
    asynchronous::{ByteStream, Handle, Listener},
};

use crate::support::*;

const SERVER: &str = "WEFT_TEST_SERVER";
const LARGE: usize = 8 << 20;
/// Too small to take the large message before its receive is posted.
const PROVIDERS: [&str; 2] = ["shm budget=1M", "tcp budget=1M"];

/// Writes on a stream, starts a large message and a small one, says so, and waits for its parent.
#[test]
#[ignore = "the other tests run this as their peer"]
fn client() {
    let Ok(server) = env::var(SERVER) else { return };
    watched(move || {
        futures_executor::block_on(async {
            let (address, provider) = server.split_once(' ').unwrap();
            let handle = Handle::new(fabric(provider)?.endpoint()?);
            let peer = handle.connect(&address.parse()?).await?;
            let mut stream = ByteStream::connect(&handle, peer, 1).await?;
            stream.write_all(b"so far").await?;
            handle.flush(peer).await?;
            let _large = started(handle.send(peer, 1, payload(1, LARGE)));
            handle.send(peer, 2, vec![2]).await?;
            println!("started");
            Ok(std::io::stdin().read_line(&mut String::new()).map(drop)?)
        })
    });
}

struct Client(Child);

impl Client {
    /// Returns once the client has been stopped with its large message announced.
    async fn stopped(server: &Handle, provider: &str) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["--exact", "processes::client", "--ignored", "--nocapture"]);
        command.env(SERVER, format!("{} {provider}", server.address()));
        let mut client = Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
        let mut lines = BufReader::new(client.0.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with("started")));
        server.probe(2).await?;
        client.signal(Signal::STOP)?;
        waitpid(Some(Pid::from_child(&client.0)), WaitOptions::UNTRACED)?;
        Ok(client)
    }

    fn signal(&self, signal: Signal) -> Result {
        Ok(kill_process(Pid::from_child(&self.0), signal)?)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn a_client_stopped_in_mid_message_holds_up_no_other_and_loses_nothing() {
    for provider in PROVIDERS {
        watched(move || {
            runtime().block_on(async {
                let pair = Pair::new(provider).await?;
                let _listener = Listener::bind(&pair.right, 1)?;
                let client = Client::stopped(&pair.right, provider).await?;
                drop(started(pair.right.recv(1, vec![0; LARGE])));
                let mut requests = pair.right.incoming(Selector::ANY);
                pair.left.send(pair.to_right, 3, vec![3]).await?;
                assert_eq!(requests.next().await.unwrap()?.0.tag, 3);

                drop(requests);
                client.signal(Signal::CONT)?;
                assert!(pair.right.recv_bytes(Selector::ANY).await?.1 == payload(1, LARGE));
                assert_eq!(pair.right.recv_bytes(Selector::ANY).await?.0.tag, 2);
                Ok(())
            })
        });
    }
}

#[test]
fn a_killed_peer_fails_its_stream_and_its_message_and_is_never_a_clean_end() {
    for provider in PROVIDERS {
        watched(move || {
            runtime().block_on(async {
                let server = Handle::new(fabric(provider)?.endpoint()?);
                let listener = Listener::bind(&server, 1)?;
                let client = Client::stopped(&server, provider).await?;
                let (mut stream, receive) =
                    (listener.accept().await, started(server.recv_bytes(1)));
                drop(client);
                assert_eq!(receive.await.unwrap_err().kind(), weft::ErrorKind::PeerLost);
                let mut bytes = Vec::new();
                let end = stream.read_to_end(&mut bytes).await.unwrap_err();
                assert_eq!((&bytes[..], end.kind()), (&b"so far"[..], ErrorKind::ConnectionReset));
                assert_eq!(
                    stream.write(b"?").await.unwrap_err().kind(),
                    ErrorKind::ConnectionReset
                );
                Ok(())
            })
        });
    }
}
