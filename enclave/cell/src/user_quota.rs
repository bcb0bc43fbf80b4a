//! The quotas that a tenant sets for each of its users, within its own.

use std::{
    cell::RefCell,
    collections::HashMap,
    rc::Rc,
    time::{Duration, Instant},
};

use anchorite_protocol::{Hex, UserQuota};
use anchorite_wire::rate::Bucket;

use crate::failure::Failure;

const MINUTE: Duration = Duration::from_secs(60);
/// Of those who have used a quota in the last minute.
const MAX_USERS: usize = 1 << 16;

#[derive(Default)]
struct Allowance {
    quota: UserQuota,
    requests: Option<Bucket>,
    tokens: Option<Bucket>,
}

impl Allowance {
    fn is_refilled(&mut self, now: Instant) -> bool {
        self.requests.iter_mut().chain(&mut self.tokens).all(|bucket| bucket.is_full(now))
    }
}

/// Held by each of a user's requests. The number of clones is the number of requests.
#[derive(Clone, Default)]
pub struct UserPermit(Rc<RefCell<Allowance>>);

impl UserPermit {
    /// A request that was admitted runs to its end, and the user's later ones wait out any debt.
    pub fn charge(&self, tokens: usize) {
        if let Some(bucket) = &mut self.0.borrow_mut().tokens {
            bucket.charge(tokens as u64, Instant::now());
        }
    }

    fn requests(&self) -> u64 {
        Rc::strong_count(&self.0) as u64 - 1
    }
}

#[derive(Default)]
pub struct UserQuotas(RefCell<HashMap<Hex<16>, UserPermit>>);

impl UserQuotas {
    pub fn admit(
        &self,
        user: Hex<16>,
        quota: UserQuota,
        now: Instant,
    ) -> Result<UserPermit, Failure> {
        if quota == UserQuota::default() {
            return Ok(UserPermit::default());
        }
        if self.0.borrow().len() >= MAX_USERS && !self.0.borrow().contains_key(&user) {
            return Err(Failure::over_quota("users at once", MINUTE));
        }
        let mut users = self.0.borrow_mut();
        let permit = users.entry(user).or_default();
        let allowance = &mut *permit.0.borrow_mut();
        if allowance.quota != quota {
            Bucket::set_rate(&mut allowance.requests, quota.requests_per_minute, MINUTE, now);
            Bucket::set_rate(&mut allowance.tokens, quota.tokens_per_minute, MINUTE, now);
            allowance.quota = quota;
        }
        if quota.concurrent_requests.is_some_and(|most| permit.requests() >= most) {
            return Err(Failure::over_user_quota("requests at once", Duration::ZERO));
        }
        for (bucket, name) in [
            (&mut allowance.tokens, "tokens a minute"),
            (&mut allowance.requests, "requests a minute"),
        ] {
            if let Some(wait) = bucket.as_mut().map(|it| it.wait(now)).filter(|it| !it.is_zero()) {
                return Err(Failure::over_user_quota(name, wait));
            }
        }
        allowance.requests.iter_mut().for_each(|bucket| bucket.charge(1, now));
        Ok(permit.clone())
    }

    /// Forgets each user whose quota is whole again. True if that leaves none.
    pub fn forget_refilled(&self, now: Instant) -> bool {
        let mut users = self.0.borrow_mut();
        users.retain(|_, permit| permit.requests() > 0 || !permit.0.borrow_mut().is_refilled(now));
        users.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_holds_one_user_alone_and_ends_with_time() {
        let limits: [fn(&mut UserQuota); 3] = [
            |quota| quota.requests_per_minute = Some(1),
            |quota| quota.tokens_per_minute = Some(90),
            |quota| quota.concurrent_requests = Some(1),
        ];
        for limit in limits {
            let (users, mut quota, now) =
                (UserQuotas::default(), UserQuota::default(), Instant::now());
            limit(&mut quota);
            let admit = |user, at| users.admit(Hex([user; 16]), quota, at).ok();
            let running = admit(1, now).unwrap();
            running.charge(100);
            assert!(admit(1, now).is_none() && admit(2, now).is_some());
            assert!(!users.forget_refilled(now));
            drop(running);
            assert!(admit(1, now + 2 * MINUTE).is_some());
            assert!(users.forget_refilled(now + 4 * MINUTE));
        }
    }
}
