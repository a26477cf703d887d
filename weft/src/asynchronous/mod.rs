//! Futures, streams and byte streams on a shared [`Handle`], for any executor.
//!
//! ```
//! use weft::asynchronous::Handle;
//! # futures_executor::block_on(async {
//! let fabric = weft::Fabric::new()?;
//! let (left, right) = (Handle::new(fabric.endpoint()?), Handle::new(fabric.endpoint()?));
//! let peer = left.connect(&right.address()).await?;
//! left.send(peer, 7, b"hello".to_vec()).await?;
//!
//! let (envelope, memory) = right.recv(7, vec![0; 16]).await?;
//! assert_eq!(&memory.into_vec()[..envelope.len], b"hello");
//! # Ok::<(), weft::Error>(()) }).unwrap();
//! ```
//!
//! A future may be dropped or forgotten at any point, so it owns the memory that it works on.
//! Lending it a local buffer is not possible:
//!
//! ```compile_fail,E0277
//! # async fn f(handle: weft::asynchronous::Handle) {
//! let mut buffer = [0u8; 16];
//! handle.recv(7, &mut buffer[..]).await;
//! # }
//! ```
//!
//! ```compile_fail,E0597
//! # async fn f(handle: weft::asynchronous::Handle) {
//! let bytes = vec![0u8; 1 << 20];
//! handle.send(handle.id(), 7, &bytes[..]).await;
//! # }
//! ```
//!
//! Nor is looking at a buffer that a receive or a peer may be writing:
//!
//! ```compile_fail,E0382
//! # async fn f(handle: weft::asynchronous::Handle) {
//! let buffer = vec![0u8; 16];
//! std::mem::forget(handle.recv(7, buffer));
//! println!("{buffer:?}");
//! # }
//! ```
//!
//! ```compile_fail,E0382
//! # fn f(handle: weft::asynchronous::Handle) {
//! let buffer = weft::Buffer::zeroed(16);
//! handle.expose(buffer, weft::Rights::WRITE);
//! println!("{}", buffer[0]);
//! # }
//! ```

// `tasks` and `seats` know who waits for what, and live beside the engine so that the service thread
// can wake them too. `duty` decides who polls the engine meanwhile, and `reactor` sleeps on tokio.
mod channels;
mod duty;
mod handle;
mod incoming;
mod lookout;
mod messages;
mod operation;
mod peers;
#[cfg(feature = "tokio")]
mod reactor;
mod remote;
mod seats;
mod stream;
mod tasks;
mod transport;

pub use handle::Handle;
pub use incoming::Incoming;
pub use operation::Failure;
pub use peers::Events;
pub(crate) use seats::Woken;
pub use stream::{ByteStream, Listener};
pub(crate) use tasks::Tasks;
pub use transport::Transport;
