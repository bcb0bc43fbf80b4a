//! Idle connections. Each counts against its tenant's quota, so few are kept, and not for long.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    task::AbortHandle,
    time::{self, Instant},
};

use crate::lock;

const MAX_IDLE: usize = 16;

struct Idle<T> {
    connection: T,
    expires: Instant,
    _timer: Timer,
}

struct Timer(AbortHandle);

impl Drop for Timer {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// The longest idle first.
pub struct Pool<T>(Arc<Mutex<VecDeque<Idle<T>>>>);

impl<T: Send + 'static> Pool<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    /// Drops the connection once `life` has passed, whether or not the pool is used again.
    pub fn put(&self, connection: T, life: Duration) {
        let (expires, pool) = (Instant::now() + life, Arc::downgrade(&self.0));
        let mut idle = lock(&self.0);
        let timer = tokio::spawn(async move {
            time::sleep_until(expires).await;
            pool.upgrade().inspect(|pool| lock(pool).retain(|idle| idle.expires > expires));
        });
        if idle.len() >= MAX_IDLE {
            idle.pop_front();
        }
        idle.push_back(Idle { connection, expires, _timer: Timer(timer.abort_handle()) });
    }

    /// The one used last, after dropping those that are no longer `usable`.
    pub fn take(&self, usable: impl Fn(&T) -> bool) -> Option<T> {
        let mut idle = lock(&self.0);
        idle.retain(|idle| idle.expires > Instant::now() && usable(&idle.connection));
        idle.pop_back().map(|idle| idle.connection)
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }

    pub fn len(&self) -> usize {
        lock(&self.0).len()
    }
}
