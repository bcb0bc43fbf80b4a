//! The thread that reads results back.
//!
//! In confidential mode even an asynchronous copy blocks its caller, and nothing interrupts it.
//! With that left to this thread, the serving thread keeps its heartbeat, and can give up.

use std::{
    io,
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use anchorite_model::Checkpoint;

use crate::stream::{Span, Stream};

const HEARTBEAT: Duration = Duration::from_millis(50);
/// Far longer than a step, even when it shares the GPU with every other context that the device allows.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Reader {
    requests: Sender<Span>,
    results: Receiver<io::Result<Vec<u32>>>,
}

impl Reader {
    pub fn spawn(stream: &Arc<Stream>) -> io::Result<Self> {
        let ((requests, spans), (replies, results)) = (mpsc::channel::<Span>(), mpsc::channel());
        // The context ends with its owner, and not whenever this thread gets round to it.
        let stream = Arc::downgrade(stream);
        thread::Builder::new().spawn(move || {
            let read = |span: Span| {
                let mut words = vec![0; span.bytes / 4];
                let done = stream.upgrade()?.download(span, bytemuck::cast_slice_mut(&mut words));
                Some(done.map(|()| words))
            };
            spans.iter().map_while(read).try_for_each(|result| replies.send(result)).is_ok()
        })?;
        Ok(Self { requests, results })
    }

    /// The span's words, once all earlier work on the stream is done.
    pub fn read(&self, span: Span, checkpoint: Checkpoint) -> io::Result<Vec<u32>> {
        self.begin(span);
        self.end(checkpoint)
    }

    /// If the thread has gone, [`Self::end`] says so.
    pub fn begin(&self, span: Span) {
        let _ = self.requests.send(span);
    }

    pub fn end(&self, checkpoint: Checkpoint) -> io::Result<Vec<u32>> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.results.recv_timeout(HEARTBEAT) {
                Ok(result) => return result,
                Err(RecvTimeoutError::Timeout) if Instant::now() < deadline => _ = checkpoint(),
                Err(_) => return Err(io::Error::other("the GPU did not answer")),
            }
        }
    }
}
