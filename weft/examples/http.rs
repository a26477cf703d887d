//! An unmodified hyper client and server, in two processes, with Weft in place of TCP.
//!
//! `cargo run --release -p weft-fabric --features tokio --example http`

mod support;

use std::time::Instant;

use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, client, server, service::service_fn};
use hyper_util::rt::TokioIo;
use support::{Peer, Result};
use tokio::task::JoinSet;
use weft::{
    Bytes, Fabric, PeerId,
    asynchronous::{ByteStream, Handle, Listener},
};

const PORT: u16 = 80;
const CONNECTIONS: usize = 8;
const REQUESTS: usize = 2000;

#[tokio::main]
async fn main() -> Result {
    let handle = Handle::new(Fabric::new()?.endpoint()?);
    if support::is_peer() {
        return serve(&handle).await;
    }
    let server = Peer::start()?;
    let peer = handle.connect(&server.address.parse()?).await?;
    let start = Instant::now();
    let clients: JoinSet<_> = (0..CONNECTIONS).map(|id| fetch(handle.clone(), peer, id)).collect();
    clients.join_all().await.into_iter().collect::<Result>()?;
    let (took, provider) = (start.elapsed(), handle.peer(peer)?.provider.unwrap_or_default());
    println!("{} answers over {provider} in {took:.2?}, all correct", CONNECTIONS * REQUESTS);
    Ok(handle.flush_all().await?)
}

async fn serve(handle: &Handle) -> Result {
    let listener = Listener::bind(handle, PORT)?;
    support::announce(handle.address());
    loop {
        let stream = TokioIo::new(listener.accept().await);
        tokio::spawn(
            server::conn::http1::Builder::new().serve_connection(stream, service_fn(shout)),
        );
    }
}

async fn shout(request: Request<Incoming>) -> hyper::Result<Response<Full<Bytes>>> {
    let body = request.collect().await?.to_bytes();
    Ok(Response::new(body.to_ascii_uppercase().into()))
}

async fn fetch(handle: Handle, peer: PeerId, id: usize) -> Result {
    let stream = TokioIo::new(ByteStream::connect(&handle, peer, PORT).await?);
    let (mut sender, connection) = client::conn::http1::handshake(stream).await?;
    let connection = tokio::spawn(connection);
    for number in 0..REQUESTS {
        // A few bodies are larger than a stream's window.
        let times = if number % 1000 == 0 { 100_000 } else { 1 };
        let text = format!("request {number} of client {id}. ").repeat(times);
        let request = Request::post("/shout").header("host", "example");
        sender.ready().await?;
        let response =
            sender.send_request(request.body(Full::<Bytes>::from(text.clone()))?).await?;
        assert!(response.status().is_success());
        assert!(response.collect().await?.to_bytes() == text.to_ascii_uppercase());
    }
    drop(sender);
    Ok(connection.await??)
}
