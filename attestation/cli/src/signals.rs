use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// SIGINT and SIGTERM. From the moment that this exists, neither ends the process by itself.
pub struct Stop([Signal; 2]);

impl Stop {
    pub fn listen() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    /// Does the work, unless a signal comes first.
    pub async fn or<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            outcome = work => Some(outcome),
            _ = interrupt.recv() => None,
            _ = terminate.recv() => None,
        }
    }
}
