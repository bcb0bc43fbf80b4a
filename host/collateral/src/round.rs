//! Decides, for each document, between the cache and the network.

use std::time::Duration;

use anchorite_protocol::{framed, sha256};
use anchorite_verify::{Blob, Collateral, Refusal, Time, pki::Crl};

use crate::{
    Fetcher, Problem, Refresh,
    cache::Entry,
    http::{self, Failure, Request},
};

const MINUTE: i64 = 60;
const HOUR: i64 = 60 * MINUTE;
const DAY: i64 = 24 * HOUR;
/// AMD answers one repeated request in about this many seconds.
const FIRST_PAUSE: i64 = 10;

/// A document that was read from a reply.
pub struct Dated<T> {
    pub value: T,
    pub expires: Time,
}

/// Why a reply is no use.
pub struct Unusable(pub String);

impl From<Refusal> for Unusable {
    fn from(refusal: Refusal) -> Self {
        let finding = refusal.finding();
        Self(format!("expected {}, saw {}", finding.expected, finding.seen))
    }
}

pub fn read_crl(entry: &Entry) -> Result<Dated<Blob>, Unusable> {
    Ok(Dated { expires: Crl::parse(&entry.body)?.validity.until, value: entry.body.clone() })
}

pub struct Pause {
    failures: u32,
    until: i64,
    cause: String,
}

/// One pass over the documents of one request.
pub struct Round<'a> {
    fetcher: &'a mut Fetcher,
    pub now: Time,
    pub problems: Vec<Problem>,
    next: i64,
}

impl<'a> Round<'a> {
    pub fn new(fetcher: &'a mut Fetcher, now: Time) -> Self {
        Self { fetcher, now, problems: Vec::new(), next: now.0.saturating_add(HOUR) }
    }

    pub fn finish(self, collateral: Collateral) -> Refresh {
        let again_in = Duration::from_secs((self.next - self.now.0).max(1).unsigned_abs());
        Refresh { collateral, problems: self.problems, again_in }
    }

    /// For a document that cannot be had.
    pub fn report(&mut self, document: &str, cause: impl Into<String>) {
        self.note(document, cause.into(), true);
    }

    fn note(&mut self, document: &str, cause: String, leaves_gap: bool) {
        self.problems.push(Problem { document: document.into(), cause, leaves_gap });
    }

    /// Says that clients can do without the documents of all problems from this one on.
    pub fn excuse(&mut self, first: usize) {
        self.problems[first..].iter_mut().for_each(|problem| problem.leaves_gap = false);
    }

    pub fn is_cached(&self, request: &Request) -> bool {
        self.fetcher.cache.get(&key(request)).is_some()
    }

    /// The newest good copy. It is an expired one only if nothing better can be had.
    pub fn get<T>(
        &mut self,
        document: &str,
        request: &Request,
        read: impl Fn(&Entry) -> Result<Dated<T>, Unusable>,
    ) -> Option<Dated<T>> {
        let (key, now) = (key(request), self.now);
        let cached =
            self.fetcher.cache.get(&key).and_then(|it| Some((it.fetched, read(&it).ok()?)));
        if let Some((fetched, copy)) = &cached
            && (*fetched..due(*fetched, copy.expires)).contains(&now.0)
        {
            self.next = self.next.min(due(*fetched, copy.expires));
            return cached.map(|(_, copy)| copy);
        }
        let cached = cached.map(|(_, copy)| copy);
        let unexpired = |entry: &Entry| match read(entry)? {
            Dated { expires, .. } if expires <= now => {
                Err(Unusable(format!("it expired at {expires}")))
            }
            fresh => Ok(fresh),
        };
        match self.download(request, unexpired) {
            Ok((entry, fresh)) => {
                if let Err(error) = self.fetcher.cache.put(&key, &entry) {
                    self.note(document, format!("cannot write to the cache: {error}"), false);
                }
                self.next = self.next.min(due(now.0, fresh.expires));
                Some(fresh)
            }
            Err(cause) => {
                let fallback = match cached.as_ref().map(|copy| copy.expires) {
                    Some(expires) if expires > now => {
                        format!("the cached copy lasts until {expires}")
                    }
                    Some(expires) => format!("the cached copy expired at {expires}"),
                    None => "there is no cached copy".into(),
                };
                let lasts_until = cached.as_ref().map(|copy| copy.expires).filter(|&it| it > now);
                self.next = self.next.min(lasts_until.map_or(i64::MAX, |expires| expires.0));
                self.note(document, format!("{cause}; {fallback}"), lasts_until.is_none());
                cached
            }
        }
    }

    /// [`Self::get`] for a document that a client's policy may do without, but not have expired.
    pub fn get_current<T>(
        &mut self,
        document: &str,
        request: &Request,
        read: impl Fn(&Entry) -> Result<Dated<T>, Unusable>,
    ) -> Option<T> {
        let earlier = self.problems.len();
        let copy = self.get(document, request, read).filter(|copy| copy.expires > self.now);
        if !self.fetcher.services.require_revocation {
            self.excuse(earlier);
        }
        let copy = copy?;
        self.next = self.next.min(copy.expires.0);
        Some(copy.value)
    }

    fn download<T>(
        &mut self,
        request: &Request,
        read: impl Fn(&Entry) -> Result<T, Unusable>,
    ) -> Result<(Entry, T), String> {
        let Fetcher { services, agent, pauses, .. } = &mut *self.fetcher;
        let (service, document, now) = (format!("{:?}", request.service), key(request), self.now.0);
        let paused = [pauses.get(&service), pauses.get(&document)];
        if let Some(pause) = paused.into_iter().flatten().find(|pause| now < pause.until) {
            self.next = self.next.min(pause.until);
            return Err(format!("{}, so the next try is at {}", pause.cause, Time(pause.until)));
        }
        let outcome = http::send(agent, services, request, self.now).and_then(|entry| {
            let value = read(&entry).map_err(|Unusable(cause)| Failure::Document(cause))?;
            Ok((entry, value))
        });
        let (name, cause, retry_after) = match outcome {
            Ok(downloaded) => {
                pauses.retain(|name, _| *name != service && *name != document);
                return Ok(downloaded);
            }
            Err(Failure::Service { cause, retry_after }) => (service, cause, retry_after),
            Err(Failure::Document(cause)) => (document, cause, 0),
        };
        let failures = pauses.get(&name).map_or(0, |pause| pause.failures);
        let doubled = (FIRST_PAUSE << failures.min(16)).min(HOUR);
        let until = now.saturating_add(doubled.max(retry_after.min(DAY)));
        pauses.insert(name, Pause { failures: failures + 1, until, cause: cause.clone() });
        self.next = self.next.min(until);
        Err(cause)
    }
}

/// Halfway to expiry leaves the other half for an outage. Daily, a revocation gets through soon.
fn due(fetched: i64, expires: Time) -> i64 {
    fetched.saturating_add((expires.0.saturating_sub(fetched) / 2).clamp(MINUTE, DAY))
}

/// Leaves out the service's address, so that a change of mirror keeps the cache.
fn key(request: &Request) -> String {
    let service = format!("{:?}", request.service);
    let parts = [request.path.as_bytes(), request.ocsp.as_deref().unwrap_or_default()];
    format!("{}-{}", service.to_lowercase(), sha256(&framed(&service, &parts)))
}
