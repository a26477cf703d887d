//! Reading and writing a byte stream.

use std::{
    io,
    mem::MaybeUninit,
    pin::Pin,
    task::{Context, Poll},
};

use weft_core::Result;

use super::{ByteStream, flow::Rest};
use crate::{
    asynchronous::{duty::Wait, seats::Seat},
    driver::Driver,
};

struct Read<'a> {
    key: usize,
    room: &'a mut [MaybeUninit<u8>],
    rest: &'a mut Rest,
    /// What has gone straight from the provider into `room`.
    caught: usize,
}

impl Wait for Read<'_> {
    type Output = Result<usize>;

    fn check(&mut self, driver: &mut Driver) -> Option<Result<usize>> {
        let flow = &mut driver.tasks.streams.flows[self.key];
        let read = match self.caught {
            0 => flow.read(&mut driver.engine, self.room, self.rest)?,
            caught => Ok(caught),
        };
        driver.tasks.rota.expecting = false;
        Some(read)
    }

    fn enrol(&mut self, driver: &mut Driver, seat: Seat) {
        driver.tasks.streams.flows[self.key].await_bytes(&mut driver.engine, seat);
    }

    fn progress(&mut self, driver: &mut Driver) -> bool {
        let Some(selector) = driver.tasks.streams.flows[self.key].next_bytes() else {
            return driver.progress();
        };
        let caught = driver.progress_by(|engine| engine.progress_into(selector, self.room));
        let flow = &mut driver.tasks.streams.flows[self.key];
        if caught.messages > 0 && flow.admit(caught.messages, caught.bytes) {
            flow.consume(&mut driver.engine, caught.messages, caught.bytes);
            self.caught = caught.bytes;
        }
        caught.worked
    }
}

struct Write<'a> {
    key: usize,
    bytes: &'a [u8],
}

impl Wait for Write<'_> {
    type Output = Result<usize>;

    fn check(&mut self, driver: &mut Driver) -> Option<Result<usize>> {
        let written = driver.tasks.streams.flows[self.key].write(&mut driver.engine, self.bytes)?;
        driver.tasks.rota.note_send();
        Some(written)
    }

    fn enrol(&mut self, driver: &mut Driver, seat: Seat) {
        driver.tasks.streams.flows[self.key].writer = seat;
    }
}

impl ByteStream {
    /// Initialises as many bytes at the start of `room` as it returns.
    fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        room: &mut [MaybeUninit<u8>],
    ) -> Poll<io::Result<usize>> {
        let len = self.rest.read(room);
        if len > 0 || room.is_empty() {
            return Poll::Ready(Ok(len));
        }
        let mut read = Read { key: self.key, room, rest: &mut self.rest, caught: 0 };
        self.handle.poll_until(&mut self.reader, cx, &mut read).map_err(Into::into)
    }

    fn poll_send(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if bytes.is_empty() {
            return Poll::Ready(Ok(0));
        }
        let mut write = Write { key: self.key, bytes };
        self.handle.poll_until(&mut self.writer, cx, &mut write).map_err(Into::into)
    }

    fn shut(&self) -> Poll<io::Result<()>> {
        let shut = self.handle.with(|inside| {
            let Driver { engine, tasks, .. } = &mut **inside;
            tasks.rota.note_send();
            tasks.streams.flows[self.key].shut(engine)
        });
        Poll::Ready(shut.map_err(Into::into))
    }
}

impl futures_io::AsyncRead for ByteStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        // SAFETY: the layouts are the same, and only initialised bytes are written.
        let room = unsafe { &mut *(std::ptr::from_mut(buffer) as *mut [MaybeUninit<u8>]) };
        self.get_mut().poll_fill(cx, room)
    }
}

impl futures_io::AsyncWrite for ByteStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().poll_send(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.shut()
    }
}

#[cfg(feature = "tokio")]
impl tokio::io::AsyncRead for ByteStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut tokio::io::ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // SAFETY: only initialised bytes are written.
        let room = unsafe { buffer.unfilled_mut() };
        self.get_mut().poll_fill(cx, room).map_ok(|len| {
            // SAFETY: `poll_fill` has written that many.
            unsafe { buffer.assume_init(len) };
            buffer.advance(len);
        })
    }
}

#[cfg(feature = "tokio")]
impl tokio::io::AsyncWrite for ByteStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().poll_send(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.shut()
    }
}
