//! Whose input comes next. Users take turns, and so do the requests of each user, so that one query
//! need not wait for a whole batch of documents.

use std::collections::{BTreeMap, VecDeque};

use anchorite_wire::engine::{Job, JobId, Owner};

#[derive(Default)]
pub struct Turns {
    waiting: BTreeMap<(Owner, JobId), Job>,
    owners: BTreeMap<JobId, Owner>,
    /// Each user with waiting jobs, next first, and the request that it last had a turn for.
    users: VecDeque<Owner>,
    running: Option<JobId>,
}

impl Turns {
    pub fn add(&mut self, job: Job) {
        if self.users.iter().all(|known| known.user != job.owner.user) {
            self.users.push_back(Owner { request: u64::MAX, ..job.owner });
        }
        self.owners.insert(job.id, job.owner);
        self.waiting.insert((job.owner, job.id), job);
    }

    pub fn cancel(&mut self, job: JobId) {
        self.running.take_if(|running| *running == job);
        if let Some(owner) = self.owners.remove(&job) {
            self.waiting.remove(&(owner, job));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn is_running(&self, job: JobId) -> bool {
        self.running == Some(job)
    }

    pub fn start_next(&mut self) -> Option<Job> {
        let (owner, id) = loop {
            let last = self.users.pop_front()?;
            let first_from = |request| {
                let found = self.waiting.range((Owner { request, ..last }, 0)..).next();
                found.map(|(key, _)| *key).filter(|(owner, _)| owner.user == last.user)
            };
            if let Some(key) = first_from(last.request.wrapping_add(1)).or_else(|| first_from(0)) {
                break key;
            }
        };
        self.users.push_back(owner);
        self.owners.remove(&id);
        self.running = Some(id);
        self.waiting.remove(&(owner, id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_take_turns_and_so_do_the_requests_of_each() {
        let mut turns = Turns::default();
        let owners = [(1, 0), (1, 0), (1, 0), (1, 3), (2, 4), (2, 4), (2, 4)];
        for (id, (user, request)) in (0..).zip(owners) {
            turns.add(Job {
                id,
                scope: [0; 32],
                owner: Owner { user, request },
                spec: <_>::default(),
            });
        }
        turns.cancel(5);
        let order: Vec<_> = std::iter::from_fn(|| turns.start_next()).map(|job| job.id).collect();
        assert_eq!(order, [0, 4, 3, 6, 1, 2]);
        assert!(turns.is_empty() && turns.is_running(2));
        turns.cancel(2);
        assert!(!turns.is_running(2));
    }
}
