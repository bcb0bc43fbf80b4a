//! The tenant's quotas of requests and tokens. A new quota binds only what has not yet started.

use std::{
    cell::{Cell, RefCell},
    hash::{BuildHasher, RandomState},
    rc::Rc,
    time::{Duration, Instant},
};

use anchorite_protocol::{TrafficShaping, usage::Totals};
use anchorite_wire::{host::Quota, rate::Bucket};

use crate::{
    failure::Failure,
    memory::{Budget, Charge},
    queue::{Queue, Stage},
};

const MINUTE: Duration = Duration::from_secs(60);

/// Held by each request that is queued or running. The number of clones is the number of requests.
#[derive(Clone, Default)]
pub struct Admitted(Rc<()>);

pub struct Quotas {
    quota: Cell<Quota>,
    admitted: Admitted,
    pub queue: Rc<Queue>,
    bodies: Rc<Budget>,
    users: RandomState,
    tokens: RefCell<Option<Bucket>>,
    /// The host can time refusals and the cell's end, so tokens are charged only in whole steps.
    step: u64,
    /// Less than a step. `None` until a token is counted.
    uncharged: Cell<Option<u64>>,
    full_since: Cell<Option<Instant>>,
}

fn permits(quota: Quota) -> usize {
    quota.concurrent_requests.max(1).into()
}

fn full_bucket(tokens: u64) -> Bucket {
    Bucket::new(tokens, MINUTE, Instant::now())
}

impl Quotas {
    pub fn new(quota: Quota, shaping: TrafficShaping) -> Self {
        Self {
            quota: Cell::new(quota),
            admitted: Admitted::default(),
            queue: Queue::new(permits(quota)),
            bodies: Budget::for_bodies(),
            users: RandomState::new(),
            tokens: RefCell::new(quota.tokens_per_minute.map(full_bucket)),
            step: if shaping == TrafficShaping::None { 1 } else { Totals::TOKEN_STEP },
            uncharged: Cell::new(None),
            full_since: Cell::new(None),
        }
    }

    pub fn quota(&self) -> Quota {
        self.quota.get()
    }

    pub fn set_quota(&self, quota: Quota) {
        self.quota.set(quota);
        self.queue.set_most_permits(permits(quota));
        Bucket::set_rate(
            &mut self.tokens.borrow_mut(),
            quota.tokens_per_minute,
            MINUTE,
            Instant::now(),
        );
    }

    pub fn admit(&self) -> Result<Admitted, Failure> {
        let wait = self.tokens.borrow_mut().as_mut().map(|tokens| tokens.wait(Instant::now()));
        if let Some(wait) = wait.filter(|wait| !wait.is_zero()) {
            return Err(Failure::over_quota("tokens a minute", wait));
        }
        if self.admitted() >= permits(self.quota()) + usize::from(self.quota().queued_requests) {
            return Err(Failure::over_quota("running and queued requests", Duration::ZERO));
        }
        Ok(self.admitted.clone())
    }

    pub fn room_for_body(&self) -> Charge {
        self.bodies.charge(0)
    }

    /// A number for a user, so that the queue and the engine can tell users apart without their names.
    pub fn number_of(&self, user: &str) -> u64 {
        self.users.hash_one(user)
    }

    /// A request that was admitted runs to its end, and later ones wait out any debt.
    pub fn charge(&self, used: usize) {
        if let Some(tokens) = &mut *self.tokens.borrow_mut() {
            let owed = self.uncharged.get().unwrap_or(0) + used as u64;
            tokens.charge(owed - owed % self.step, Instant::now());
            self.uncharged.set(Some(owed % self.step));
            self.full_since.set(None);
        }
    }

    /// Whether the token bucket is full again, so that a new cell would gain the tenant nothing.
    /// Tokens that were too few to charge count as one whole step.
    pub fn is_refilled(&self, now: Instant) -> bool {
        let (Some(bucket), Some(per_minute), Some(_)) =
            (&mut *self.tokens.borrow_mut(), self.quota().tokens_per_minute, self.uncharged.get())
        else {
            return true;
        };
        self.full_since.update(|since| bucket.is_full(now).then(|| since.unwrap_or(now)));
        let step_time = MINUTE.mul_f64((self.step - 1) as f64 / per_minute.max(1) as f64);
        self.full_since.get().is_some_and(|since| now - since >= step_time)
    }

    pub fn running_and_queued(&self) -> (u32, u32) {
        let running = self.queue.count(Stage::Running);
        (running as u32, self.admitted().saturating_sub(running) as u32)
    }

    fn admitted(&self) -> usize {
        Rc::strong_count(&self.admitted.0) - 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn running_at_once(concurrent_requests: u16) -> Quota {
        Quota {
            weight: 1,
            concurrent_requests,
            queued_requests: 0,
            tokens_per_minute: None,
            connections: 1,
            attestations_per_second: 1,
            kv_bytes: 0,
            engine_bytes: None,
            sealed_bytes: 0,
            adapter_bytes: 0,
        }
    }

    #[test]
    fn under_shaping_the_end_of_a_cell_shows_only_whole_steps_and_forgives_nothing() {
        let lifetime = |shaping, used| {
            let quotas =
                Quotas::new(Quota { tokens_per_minute: Some(60), ..running_at_once(1) }, shaping);
            quotas.charge(used);
            let start = Instant::now() + Duration::from_millis(500);
            (0..).find(|&second| quotas.is_refilled(start + Duration::from_secs(second))).unwrap()
        };
        let shaped = [12, 24, 255, 300, 511].map(|used| lifetime(TrafficShaping::FixedSize, used));
        assert_eq!(shaped, [255, 255, 255, 511, 511]);
        assert_eq!(
            [12, 24].map(|used| lifetime(TrafficShaping::None, used)),
            [12, 24],
            "the control"
        );
    }
}
