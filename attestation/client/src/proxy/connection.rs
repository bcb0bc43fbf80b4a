//! An application's connection. It is closed once the application stalls, whether in sending a
//! head or in reading a reply, which would otherwise keep the key lent for ever.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use hyper::{
    Request,
    body::{Body, Frame, Incoming, SizeHint},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::{sync::watch, time};

use super::{
    listener::Stream,
    reply::{Failure, Reply},
};

pub async fn serve<F>(
    stream: impl Stream,
    stall_wait: Duration,
    answer: impl Fn(Request<Incoming>) -> F,
) where
    F: Future<Output = Reply> + Send + 'static,
{
    let (count, mut changes) = watch::channel(0);
    let service = service_fn(move |request| {
        let (busy, reply) = (Busy::new(&count), answer(request));
        async move {
            let reply = reply.await;
            Ok::<_, Infallible>(reply.map(|body| Watched {
                body,
                count: busy.0.clone(),
                busy: None,
            }))
        }
    });
    let stalled = async {
        while changes.wait_for(|busy| *busy == 0).await.is_ok()
            && time::timeout(stall_wait, changes.changed()).await.is_ok()
        {}
    };
    let builder = auto::Builder::new(TokioExecutor::new());
    tokio::select! {
        biased;
        _ = builder.serve_connection(TokioIo::new(stream), service) => {}
        () = stalled => {}
    }
}

/// While one exists, the next move is not the application's.
struct Busy(watch::Sender<usize>);

impl Busy {
    fn new(count: &watch::Sender<usize>) -> Self {
        count.send_modify(|busy| *busy += 1);
        Self(count.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.send_modify(|busy| *busy -= 1);
    }
}

/// Busy from when a frame is asked for until it has come.
struct Watched {
    body: BoxBody<Bytes, Failure>,
    count: watch::Sender<usize>,
    busy: Option<Busy>,
}

impl Body for Watched {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let busy = self.busy.take().unwrap_or_else(|| Busy::new(&self.count));
        let frame = Pin::new(&mut self.body).poll_frame(context);
        self.busy = frame.is_pending().then_some(busy);
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::channel::Channel;
    use hyper::Response;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;
    use crate::proxy::reply::boxed;

    const WAIT: Duration = Duration::from_millis(200);
    const REQUEST: &str = "GET / HTTP/1.1\r\n\r\n";

    /// Its head and each of its pieces take `pause`.
    async fn reply(pieces: usize, pause: Duration) -> Reply {
        time::sleep(pause).await;
        let (mut sender, body) = Channel::<Bytes>::new(1);
        tokio::spawn(async move {
            for _ in 0..pieces {
                time::sleep(pause).await;
                sender.send_data(vec![b'#'; 1 << 16].into()).await.ok()?;
            }
            Some(())
        });
        Response::new(boxed(body))
    }

    #[tokio::test]
    async fn an_application_that_stalls_at_any_point_is_disconnected() {
        for sent in ["", "PRI * HT", "GET / HT", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", REQUEST] {
            let (mut application, stream) = duplex(1024);
            application.write_all(sent.as_bytes()).await.unwrap();
            let served = serve(stream, WAIT, |_| reply(usize::MAX, Duration::ZERO));
            assert!(time::timeout(300 * WAIT, served).await.is_ok(), "{sent:?}");
        }
    }

    #[tokio::test]
    async fn a_slow_appliance_is_not_held_against_the_application() {
        let ((mut application, stream), mut read) = (duplex(1 << 20), String::new());
        application.write_all(REQUEST.as_bytes()).await.unwrap();
        serve(stream, WAIT, |_| reply(2, 2 * WAIT)).await;
        application.read_to_string(&mut read).await.unwrap();
        assert!(read.matches('#').count() == 2 << 16 && read.ends_with("\r\n0\r\n\r\n"));
    }
}
