//! Slows the restarts of a process that keeps failing.

use std::time::Duration;

use tokio::time::{self, Instant};

const FIRST_DELAY: Duration = Duration::from_millis(20);
/// A process that ran this long between two failures starts afresh.
const HEALTHY: Duration = Duration::from_secs(30);

pub struct Backoff {
    longest: Duration,
    delay: Duration,
    until: Instant,
}

impl Backoff {
    pub fn new(longest: Duration) -> Self {
        Self { longest, delay: Duration::ZERO, until: Instant::now() }
    }

    pub fn failed(&mut self, now: Instant) {
        let earlier = if now > self.until + HEALTHY { Duration::ZERO } else { self.delay };
        self.delay = (2 * earlier).max(FIRST_DELAY).min(self.longest);
        self.until = now + self.delay;
    }

    pub async fn wait(&self) {
        if Instant::now() < self.until {
            time::sleep_until(self.until).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_to_its_limit_and_health_resets_it() {
        let (now, mut backoff) = (Instant::now(), Backoff::new(Duration::from_millis(100)));
        let delays = [now, now, now, now, now + 2 * HEALTHY].map(|time| {
            backoff.failed(time);
            backoff.delay.as_millis()
        });
        assert_eq!(delays, [20, 40, 80, 100, 20]);
    }
}
