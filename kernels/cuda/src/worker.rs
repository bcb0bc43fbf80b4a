//! A thread that waits for the device.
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

use crate::{Gpu, stream::Stream};

const HEARTBEAT: Duration = Duration::from_millis(50);
/// Far longer than a step, even when it shares the GPU with every other context that the device allows.
const PATIENCE: Duration = Duration::from_secs(60);

type Task = Box<dyn FnOnce(&Stream) -> io::Result<Vec<u32>> + Send>;

pub struct Worker {
    tasks: Sender<Task>,
    results: Receiver<io::Result<Vec<u32>>>,
    gpu: Gpu,
}

impl Worker {
    pub fn spawn(stream: &Arc<Stream>) -> io::Result<Self> {
        let ((tasks, queue), (replies, results)) = (mpsc::channel::<Task>(), mpsc::channel());
        // The context ends with its owner, and not whenever this thread gets round to it.
        let (gpu, stream) = (stream.gpu.clone(), Arc::downgrade(stream));
        thread::Builder::new().spawn(move || {
            let run = |task: Task| Some(task(&*stream.upgrade()?));
            queue.iter().map_while(run).try_for_each(|result| replies.send(result)).is_ok()
        })?;
        Ok(Self { tasks, results, gpu })
    }

    /// If the thread has gone, [`Self::end`] says so.
    pub fn begin(&self, task: impl FnOnce(&Stream) -> io::Result<Vec<u32>> + Send + 'static) {
        let _ = self.tasks.send(Box::new(task));
    }

    /// The result of the oldest task. The device's faults show here, and none is recoverable.
    pub fn end(&self, checkpoint: Checkpoint) -> io::Result<Vec<u32>> {
        let deadline = Instant::now() + PATIENCE;
        let result = loop {
            match self.results.recv_timeout(HEARTBEAT) {
                Ok(result) => break result,
                Err(RecvTimeoutError::Timeout) if Instant::now() < deadline => _ = checkpoint(),
                Err(_) => break Err(io::Error::other("the GPU did not answer")),
            }
        };
        result.inspect_err(|_| self.gpu.abandon())
    }
}
