//! Erases the read buffers of rustls and hyper, which a busy connection would otherwise keep full
//! of an earlier request. Each reuses its buffer from the start and reads again after a request,
//! so zeroing what a read is offered reaches all of it.

use std::{
    cell::Cell,
    io::{self, IoSlice},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// The size of hyper's buffer for HTTP/1. It grows if a read fills it, or a head comes in parts.
const BUFFER_BYTES: usize = 8192;

pub struct WipingIo<T> {
    pub inner: T,
    /// Set if the buffer has grown. It is then not reused from its start for every read.
    pub grown: Rc<Cell<bool>>,
}

impl<T: AsyncRead + Unpin> AsyncRead for WipingIo<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let spare = buffer.initialize_unfilled();
        spare.fill(0);
        self.grown.update(|grown| grown || spare.len() > BUFFER_BYTES);
        let most = spare.len().min(BUFFER_BYTES - 1);
        let mut part = ReadBuf::new(&mut spare[..most]);
        ready!(Pin::new(&mut self.inner).poll_read(context, &mut part))?;
        let read = part.filled().len();
        buffer.advance(read);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for WipingIo<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write_vectored(context, parts)
    }

    /// Without this, hyper would copy replies into a buffer that it keeps.
    fn is_write_vectored(&self) -> bool {
        self.inner.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(context)
    }
}
