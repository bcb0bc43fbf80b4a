//! How much of an engine each user and each request holds, and who is to get or give up some.
//!
//! A share is the larger of two fractions: of the jobs that can run, and of the KV pool.

use std::collections::{BTreeMap, VecDeque};

use anchorite_wire::engine::{BLOCK_TOKENS, Owner};

use crate::sequence::Sequence;

#[derive(Clone, Copy, Default)]
struct Held {
    jobs: usize,
    blocks: usize,
}

impl Held {
    fn with(self, job: &Sequence) -> Self {
        Self { jobs: self.jobs + 1, blocks: self.blocks + job.tokens.len().div_ceil(BLOCK_TOKENS) }
    }
}

pub struct Shares<'a> {
    running: &'a [Sequence],
    pool_blocks: usize,
    most_jobs: usize,
    users: BTreeMap<u64, Held>,
    requests: BTreeMap<Owner, Held>,
}

impl<'a> Shares<'a> {
    pub fn of(running: &'a [Sequence], pool_blocks: usize, most_jobs: usize) -> Self {
        let (mut users, mut requests) = (BTreeMap::new(), BTreeMap::new());
        for job in running {
            let add = |held: &mut Held| *held = held.with(job);
            add(users.entry(job.owner.user).or_default());
            add(requests.entry(job.owner).or_default());
        }
        Self { running, pool_blocks, most_jobs, users, requests }
    }

    /// What the job's user holds, and what its request does.
    fn held(&self, job: &Sequence) -> [Held; 2] {
        [self.users.get(&job.owner.user), self.requests.get(&job.owner)]
            .map(|held| held.copied().unwrap_or_default())
    }

    fn share(&self, held: Held) -> usize {
        (held.jobs * self.pool_blocks).max(held.blocks * self.most_jobs)
    }

    fn rank(&self, job: &Sequence) -> ([usize; 2], u64) {
        (self.held(job).map(|held| self.share(held)), job.id)
    }

    /// The index of the waiting job to start next: the oldest of those with the least.
    pub fn next(&self, waiting: &VecDeque<Sequence>) -> Option<usize> {
        (0..waiting.len()).min_by_key(|&index| self.rank(&waiting[index]))
    }

    /// The index of a running job that is to make room for `newcomer`.
    pub fn displaced_by(&self, newcomer: &Sequence) -> Option<usize> {
        let wanted = self.held(newcomer).map(|held| self.share(held.with(newcomer)));
        let yields = |job: &Sequence| {
            let (held, level) =
                (self.held(job), usize::from(job.owner.user == newcomer.owner.user));
            let share = self.share(held[level]);
            // Stopping a whole request costs more, and must not happen so often that it starves.
            match held[1].jobs {
                1 => share > 2 * wanted[level] && !job.displaced,
                _ => share > wanted[level],
            }
        };
        let candidates = self.running.iter().enumerate().filter(|(_, job)| yields(job));
        candidates.max_by_key(|(_, job)| self.rank(job)).map(|(index, _)| index)
    }

    /// The index of the running job to preempt when the pool is full. Among one user's requests
    /// it is the youngest, which has the least to compute again.
    pub fn first_to_preempt(&self) -> Option<usize> {
        (0..self.running.len()).max_by_key(|&index| {
            let [user, request] = self.held(&self.running[index]);
            (self.share(user), request.jobs, self.running[index].id)
        })
    }
}
