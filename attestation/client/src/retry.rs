//! Decides whether, when and by which name a call is tried again.

use std::time::{Duration, Instant};

use anchorite_protocol::random;

use crate::{Error, server_name::ServerNameIndex};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(1600);
/// No attempt begins later than this.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Attempts {
    pub name_index: ServerNameIndex,
    /// The first replica that failed the policy.
    pub distrust: Option<Error>,
    pause: Duration,
    began: Instant,
}

impl Attempts {
    pub fn begin() -> Self {
        Self {
            name_index: ServerNameIndex::FIRST,
            distrust: None,
            pause: FIRST_PAUSE,
            began: Instant::now(),
        }
    }

    /// How long to wait before the next attempt, or the error to give up with.
    pub fn after(&mut self, error: Error) -> Result<Duration, Error> {
        let pause = match error {
            // Waiting would not change that replica's answer, but another's may differ.
            Error::Refused(_) | Error::Certificate | Error::UnknownTenant(_) => {
                Some(Duration::ZERO)
            }
            _ if error.is_transient() => self.next_pause(),
            _ => return Err(error),
        };
        self.distrust = self.distrust.take().or(error.as_distrust());
        match pause.zip(self.name_index.next()).filter(|_| self.began.elapsed() < PATIENCE) {
            Some((pause, name_index)) => {
                self.name_index = name_index;
                Ok(pause)
            }
            None => Err(self.distrust.take().unwrap_or(error)),
        }
    }

    /// Up to half is left out at random, so that the clients of a dead replica spread out.
    fn next_pause(&mut self) -> Option<Duration> {
        let pause = Some(self.pause).filter(|pause| *pause <= LONGEST_PAUSE)?;
        self.pause *= 2;
        Some(pause - pause * random::<1>()[0].into() / 512)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every pause before it gives up, and the error that it then gives.
    fn pauses(mut errors: impl FnMut() -> Error) -> (Vec<Duration>, Error) {
        let (mut attempts, mut pauses) = (Attempts::begin(), Vec::new());
        loop {
            match attempts.after(errors()) {
                Ok(pause) => pauses.push(pause),
                Err(error) => return (pauses, error),
            }
        }
    }

    fn status(status: u16) -> Error {
        Error::Status { status, message: String::new() }
    }

    #[test]
    fn an_outage_is_waited_out_for_a_bounded_time_and_a_refusal_not_at_all() {
        let (waits, _) = pauses(|| status(503));
        assert!(waits.len() == 6 && waits.is_sorted());
        assert!((1575..=3150).contains(&waits.iter().sum::<Duration>().as_millis()));
        assert_eq!(pauses(|| Error::Certificate).0, [Duration::ZERO; 15]);
        assert!(pauses(|| status(429)).0.is_empty());
    }

    #[test]
    fn an_untrusted_replica_is_not_hidden_by_an_unreachable_one() {
        let mut first = Some(Error::Certificate);
        assert!(matches!(pauses(|| first.take().unwrap_or(status(503))).1, Error::Certificate));
    }
}
