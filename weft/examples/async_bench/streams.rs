//! The same code over Weft's byte streams and over tokio's sockets.

use std::time::{Duration, Instant};

use http_body_util::{BodyExt, Empty, Full};
use hyper::{Request, Response, client, server, service::service_fn};
use hyper_util::rt::TokioIo;
use rustix::time::{ClockId, clock_gettime};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    task::JoinSet,
};
use weft::{
    Bytes, Fabric,
    asynchronous::{ByteStream, Handle, Listener},
};

use crate::{Figure, Job, pattern, support, support::Result};

trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

pub async fn run(job: Job, server: Option<String>) -> Result<Figure> {
    let quick = |stream: TcpStream| stream.set_nodelay(true).map(|()| stream);
    match (&*job.carrier, server) {
        ("weft", None) => {
            let handle = Handle::new(Fabric::new()?.endpoint()?);
            let listener = Listener::bind(&handle, 0)?;
            support::announce(handle.address());
            serve(&job, || async { Ok(listener.accept().await) }).await
        }
        ("weft", Some(address)) => {
            let handle = Handle::new(Fabric::new()?.endpoint()?);
            let peer = handle.add_peer(&address.parse()?);
            measure(&job, || async { Ok(ByteStream::connect(&handle, peer, 0).await?) }).await
        }
        ("unix", None) => {
            let name = format!("weft-async-bench-{}", std::process::id());
            let listener = UnixListener::bind(format!("\0{name}"))?;
            support::announce(name);
            serve(&job, || async { Ok(listener.accept().await?.0) }).await
        }
        ("unix", Some(name)) => {
            measure(&job, || async { Ok(UnixStream::connect(format!("\0{name}")).await?) }).await
        }
        ("tcp", None) => {
            let listener = TcpListener::bind("127.0.0.1:0").await?;
            support::announce(listener.local_addr()?);
            serve(&job, || async { Ok(quick(listener.accept().await?.0)?) }).await
        }
        ("tcp", Some(address)) => {
            measure(&job, || async { Ok(quick(TcpStream::connect(&address).await?)?) }).await
        }
        (other, _) => Err(format!("there is no carrier {other:?}").into()),
    }
}

async fn serve<S: Stream, F>(job: &Job, accept: impl Fn() -> F) -> Result<Figure>
where
    F: Future<Output = Result<S>>,
{
    job.pin()?;
    loop {
        tokio::spawn(answer(job.clone(), accept().await?));
    }
}

async fn measure<S: Stream, F>(job: &Job, connect: impl Fn() -> F) -> Result<Figure>
where
    F: Future<Output = Result<S>>,
{
    job.pin()?;
    let (mut streams, mut total) = (Vec::new(), (0.0, ""));
    for _ in 0..job.count {
        streams.push(connect().await?);
    }
    let clients: JoinSet<_> = streams.into_iter().map(|stream| ask(job.clone(), stream)).collect();
    for figure in clients.join_all().await {
        let (value, unit) = figure?;
        total = (total.0 + value, unit);
    }
    Ok(total)
}

async fn answer(job: Job, mut stream: impl Stream) -> Result {
    let mut buffer = vec![0; job.size];
    match &*job.test {
        "reply" => loop {
            stream.read_exact(&mut buffer).await?;
            stream.write_all(&buffer).await?;
        },
        "throughput" => {
            let mut blocks = 0;
            while stream.read_exact(&mut buffer).await.is_ok() {
                blocks += 1;
            }
            Ok(stream.write_u64(if buffer == pattern(job.size) { blocks } else { 0 }).await?)
        }
        "idle" => {
            let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
            stream.read_u8().await?;
            let (start, before) = (Instant::now(), used()?);
            stream.read_u8().await?;
            Ok(stream.write_f64((used()? - before).div_duration_f64(start.elapsed())).await?)
        }
        _ => {
            let body = Bytes::from(pattern(job.size));
            let respond =
                |_| std::future::ready(hyper::Result::Ok(Response::new(Full::new(body.clone()))));
            let server = server::conn::http1::Builder::new();
            Ok(server.serve_connection(TokioIo::new(stream), service_fn(respond)).await?)
        }
    }
}

async fn ask(job: Job, mut stream: impl Stream) -> Result<Figure> {
    let (sent, mut timer) = (pattern(job.size), job.timer());
    match &*job.test {
        "reply" => {
            let mut reply = vec![0; job.size];
            while timer.goes_on() {
                stream.write_all(&sent).await?;
                stream.read_exact(&mut reply).await?;
            }
            assert!(reply == sent);
            Ok((1e9 / timer.rate(), "ns"))
        }
        "throughput" => {
            let mut blocks = 0;
            while timer.goes_on() {
                stream.write_all(&sent).await?;
                blocks += 1;
            }
            stream.shutdown().await?;
            assert_eq!(stream.read_u64().await?, blocks);
            Ok((timer.rate() * job.size as f64, "B/s"))
        }
        "idle" => {
            stream.write_u8(0).await?;
            tokio::time::sleep(job.time * 10).await;
            stream.write_u8(0).await?;
            Ok((stream.read_f64().await? * 100.0, "%"))
        }
        _ => {
            let (mut sender, connection) =
                client::conn::http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            let mut body = Bytes::new();
            while timer.goes_on() {
                sender.ready().await?;
                let response = sender.send_request(Request::new(Empty::<Bytes>::new())).await?;
                body = response.collect().await?.to_bytes();
            }
            assert!(body == sent);
            Ok((timer.rate(), "msg/s"))
        }
    }
}
