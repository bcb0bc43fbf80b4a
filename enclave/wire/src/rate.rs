//! A token bucket, for every rate that the appliance bounds.

use std::time::{Duration, Instant};

pub struct Bucket {
    per_second: f64,
    capacity: f64,
    level: f64,
    filled_at: Instant,
}

impl Bucket {
    /// Starts full, and refills its whole capacity once in each period.
    pub fn new(capacity: u64, period: Duration, now: Instant) -> Self {
        let capacity = capacity.max(1) as f64;
        Self {
            per_second: capacity / period.as_secs_f64(),
            capacity,
            level: capacity,
            filled_at: now,
        }
    }

    /// A larger bucket gains the difference, and a smaller one forgives no debt.
    pub fn resize(&mut self, capacity: u64, period: Duration, now: Instant) {
        self.refill(now);
        let resized = Self::new(capacity, period, now);
        let level = self.level + (resized.capacity - self.capacity).max(0.0);
        *self = Self { level: level.min(resized.capacity), ..resized };
    }

    /// Resizes, makes or removes a bucket that is optional.
    pub fn set_rate(
        bucket: &mut Option<Self>,
        capacity: Option<u64>,
        period: Duration,
        now: Instant,
    ) {
        match (bucket, capacity) {
            (Some(bucket), Some(capacity)) => bucket.resize(capacity, period, now),
            (bucket, _) => *bucket = capacity.map(|capacity| Self::new(capacity, period, now)),
        }
    }

    /// How long until one unit can be taken; zero if it can now.
    pub fn wait(&mut self, now: Instant) -> Duration {
        self.refill(now);
        Duration::from_secs_f64((1.0 - self.level).max(0.0) / self.per_second)
    }

    /// Takes one unit if there is one.
    pub fn take(&mut self, now: Instant) -> bool {
        let granted = self.wait(now).is_zero();
        self.level -= f64::from(u8::from(granted));
        granted
    }

    /// Takes what was already used, even into debt.
    pub fn charge(&mut self, units: u64, now: Instant) {
        self.refill(now);
        self.level -= units as f64;
    }

    pub fn is_full(&mut self, now: Instant) -> bool {
        self.refill(now);
        self.level >= self.capacity
    }

    fn refill(&mut self, now: Instant) {
        let earned = now.saturating_duration_since(self.filled_at).as_secs_f64() * self.per_second;
        self.level = (self.level + earned).min(self.capacity);
        self.filled_at = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_allows_a_burst_then_its_rate_and_remembers_debt() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let mut bucket = Bucket::new(2, second, start);
        assert!(bucket.take(start) && bucket.take(start) && !bucket.take(start));
        assert_eq!(bucket.wait(start), second / 2);
        bucket.charge(3, start);
        assert_eq!(bucket.wait(start), 2 * second);
        assert!(!bucket.is_full(start + 2 * second) && bucket.is_full(start + 9 * second));
    }
}
