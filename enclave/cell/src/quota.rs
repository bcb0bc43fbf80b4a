//! The tenant's quotas of requests and tokens.

use std::{
    cell::RefCell,
    sync::Arc,
    time::{Duration, Instant},
};

use anchorite_wire::{host::Quota, rate::Bucket};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::http::Failure;

/// A cell computes outside the fair share, so it may prepare only this many requests at once.
const PREPARING: usize = 2;

pub struct Gate {
    /// Running and queued requests together.
    admitted: Arc<Semaphore>,
    running: Arc<Semaphore>,
    preparing: Arc<Semaphore>,
    tokens: RefCell<Option<Bucket>>,
}

impl Gate {
    pub fn new(quota: Quota) -> Self {
        let running = usize::from(quota.concurrent_requests.max(1));
        let bucket = |tokens| Bucket::new(tokens, Duration::from_secs(60), Instant::now());
        Self {
            admitted: Arc::new(Semaphore::new(running + usize::from(quota.queued_requests))),
            running: Arc::new(Semaphore::new(running)),
            preparing: Arc::new(Semaphore::new(PREPARING)),
            tokens: RefCell::new(quota.tokens_per_minute.map(bucket)),
        }
    }

    pub fn admit(&self) -> Result<OwnedSemaphorePermit, Failure> {
        let wait = self.tokens.borrow_mut().as_mut().map(|tokens| tokens.wait(Instant::now()));
        if let Some(wait) = wait.filter(|wait| !wait.is_zero()) {
            return Err(Failure::over_quota("tokens a minute", wait));
        }
        let full = |_| Failure::over_quota("running and queued requests", Duration::ZERO);
        self.admitted.clone().try_acquire_owned().map_err(full)
    }

    pub async fn thread(&self) -> Option<OwnedSemaphorePermit> {
        self.preparing.clone().acquire_owned().await.ok()
    }

    /// Waits in the queue, in order of arrival.
    pub async fn turn(&self) -> Option<OwnedSemaphorePermit> {
        self.running.clone().acquire_owned().await.ok()
    }

    /// A request that was admitted runs to its end, and later ones wait out any debt.
    pub fn charge(&self, used: usize) {
        if let Some(tokens) = &mut *self.tokens.borrow_mut() {
            tokens.charge(used as u64, Instant::now());
        }
    }

    pub fn is_rested(&self) -> bool {
        self.tokens.borrow_mut().as_mut().is_none_or(|tokens| tokens.is_full(Instant::now()))
    }
}
