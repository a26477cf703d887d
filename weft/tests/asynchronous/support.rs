use std::{
    pin::Pin,
    sync::mpsc::{RecvTimeoutError, channel},
    task::{Context, Poll, Waker},
    time::Duration,
};

use weft::{Config, Fabric, PeerId, asynchronous::Handle, provider::Provider};
use weft_loopback::Loopback;

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Runs `test` on a thread of its own, and fails if that does not end.
pub fn watched(test: impl FnOnce() -> Result + Send + 'static) {
    let (done, outcome) = channel();
    std::thread::spawn(move || done.send(test()));
    match outcome.recv_timeout(Duration::from_secs(120)) {
        Ok(result) => result.unwrap(),
        Err(RecvTimeoutError::Timeout) => panic!("the test hangs"),
        Err(RecvTimeoutError::Disconnected) => panic!("the test panicked"),
    }
}

pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// `provider` may be a pose of loopback, and may be followed by settings such as `budget=64k`.
pub fn fabric(provider: &str) -> Result<Fabric> {
    let mut words = provider.split(' ');
    let name = words.next().unwrap();
    let poses = Loopback::poses().into_iter().filter(|pose| pose.name() == name);
    let mut config = poses.fold(Config::new(), Config::register).set("provider", name)?;
    for (key, value) in words.filter_map(|word| word.split_once('=')).chain([("bind", "127.0.0.1")])
    {
        config = config.set(key, value)?;
    }
    Ok(Fabric::open(config)?)
}

/// Two connected endpoints.
pub struct Pair {
    pub left: Handle,
    pub right: Handle,
    pub to_right: PeerId,
    pub to_left: PeerId,
}

impl Pair {
    pub async fn new(provider: &str) -> Result<Self> {
        let fabric = fabric(provider)?;
        let (left, right) = (Handle::new(fabric.endpoint()?), Handle::new(fabric.endpoint()?));
        let to_right = left.connect(&right.address()).await?;
        let to_left = right.connect(&left.address()).await?;
        Ok(Self { left, right, to_right, to_left })
    }

    /// Returns once the right endpoint has the whole message.
    pub async fn deliver(&self, tag: u64, bytes: &[u8]) -> Result {
        self.left.send(self.to_right, tag, bytes.to_vec()).await?;
        Ok(self.left.flush(self.to_right).await?)
    }
}

/// Runs `test` on each way that messages can move, in turn on tokio and on a plain executor.
pub fn everywhere(test: impl AsyncFn(Pair) -> Result + Send + Copy + 'static) {
    let ways = ["shm", "tcp", "shm budget=64k", "loopback:verbs", "loopback:datagram", "shm"];
    for (turn, provider) in ways.into_iter().enumerate() {
        println!("on {provider}");
        watched(move || {
            let run = async { test(Pair::new(provider).await?).await };
            if turn % 2 == 0 { runtime().block_on(run) } else { futures_executor::block_on(run) }
        });
    }
}

/// One poll, with a waker that leads nowhere.
pub fn poll_once<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// `future`, after a poll that has left it waiting.
pub fn started<F: Future>(future: F) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    assert!(poll_once(future.as_mut()).is_pending());
    future
}

/// `len` bytes that depend on `seed`.
pub fn payload(seed: u64, len: usize) -> Vec<u8> {
    let mut block = [0; 251];
    fastrand::Rng::with_seed(seed).fill(&mut block);
    let mut bytes = block.repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

pub fn pause() {
    std::thread::sleep(Duration::from_millis(1));
}
