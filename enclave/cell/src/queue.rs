//! Requests wait here for a permit to run, a thread to prepare on and the memory for that. Until then each
//! holds only its body. The user with the fewest permits goes next, and each user's requests go
//! in order.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use tokio::sync::Notify;

use crate::{
    failure::Failure,
    memory::{Budget, Charge, MIB},
};

/// A cell computes outside the fair share, so it may prepare only this many requests at once.
const PREPARING: usize = 2;
/// A user's first request starts if the memory in use then stays within the first of these, and its
/// further ones within the second. The rest of the budget is for running requests to grow into.
const FIRST_START_BYTES: usize = 640 * MIB;
const FURTHER_START_BYTES: usize = 448 * MIB;

struct Waiter {
    user: u64,
    bytes: usize,
    wake: Rc<Notify>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Preparing,
    /// It shows as queued until an engine has taken it.
    Prepared,
    Running,
    /// It holds only memory, for its reply.
    Sending,
}

pub struct Queue {
    most_permits: Cell<usize>,
    memory: Rc<Budget>,
    tickets: Cell<u64>,
    waiting: RefCell<BTreeMap<u64, Waiter>>,
    /// The user and stage of each permit, by ticket.
    permits: RefCell<BTreeMap<u64, (u64, Stage)>>,
}

/// A place in the queue, and then among the permits.
struct Ticket {
    queue: Rc<Queue>,
    number: u64,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.queue.waiting.borrow_mut().remove(&self.number);
        self.queue.permits.borrow_mut().remove(&self.number);
        self.queue.wake();
    }
}

/// A permit to run, and the memory that the request is charged.
pub struct RunPermit {
    /// Dropped first, so that the next request finds the memory free.
    memory: Charge,
    ticket: Ticket,
}

impl RunPermit {
    pub fn enter(&self, stage: Stage) {
        let Ticket { queue, number } = &self.ticket;
        queue.permits.borrow_mut().entry(*number).and_modify(|permit| permit.1 = stage);
        queue.wake();
    }

    pub fn hold(&mut self, bytes: usize) -> Result<(), Failure> {
        let frees = bytes / MIB < self.memory.bytes() / MIB;
        self.memory.resize(bytes)?;
        if frees {
            self.ticket.queue.wake();
        }
        Ok(())
    }
}

impl Queue {
    pub fn new(most_permits: usize) -> Rc<Self> {
        let (tickets, waiting, permits) = Default::default();
        let memory = Budget::for_requests();
        Rc::new(Self { most_permits: Cell::new(most_permits), memory, tickets, waiting, permits })
    }

    /// Stops nothing that runs.
    pub fn set_most_permits(&self, most_permits: usize) {
        self.most_permits.set(most_permits);
        self.wake();
    }

    pub fn count(&self, wanted: Stage) -> usize {
        self.permits.borrow().values().filter(|(_, stage)| *stage == wanted).count()
    }

    /// `bytes` is what preparing the request may take.
    pub async fn acquire(self: &Rc<Self>, user: u64, bytes: usize) -> RunPermit {
        let number = self.tickets.replace(self.tickets.get() + 1);
        let (ticket, wake) = (Ticket { queue: self.clone(), number }, Rc::<Notify>::default());
        self.waiting.borrow_mut().insert(number, Waiter { user, bytes, wake: wake.clone() });
        while self.next() != Some(number) {
            self.wake();
            wake.notified().await;
        }
        self.waiting.borrow_mut().remove(&number);
        self.permits.borrow_mut().insert(number, (user, Stage::Preparing));
        let permit = RunPermit { memory: self.memory.charge(bytes), ticket };
        self.wake();
        permit
    }

    fn wake(&self) {
        if let Some(number) = self.next() {
            self.waiting.borrow()[&number].wake.notify_one();
        }
    }

    /// The ticket that may start now.
    fn next(&self) -> Option<u64> {
        let (waiting, mut held) = (self.waiting.borrow(), BTreeMap::<u64, usize>::new());
        if waiting.is_empty() || self.count(Stage::Preparing) >= PREPARING {
            return None;
        }
        for &(user, stage) in self.permits.borrow().values() {
            *held.entry(user).or_default() += usize::from(stage != Stage::Sending);
        }
        if held.values().sum::<usize>() >= self.most_permits.get() {
            return None;
        }
        let (mut users, mut heads) = (BTreeSet::new(), Vec::new());
        for (&number, waiter) in waiting.iter().filter(|(_, waiter)| users.insert(waiter.user)) {
            heads.push((held.get(&waiter.user).copied().unwrap_or(0), number, waiter.bytes));
        }
        heads.sort_unstable();
        let fits = |bytes, limit| self.memory.used() + bytes <= limit;
        match *heads.first()? {
            // Nobody overtakes a user with no request running, or a large request might never start.
            (0, number, bytes) => fits(bytes, FIRST_START_BYTES).then_some(number),
            _ => heads.iter().find(|head| fits(head.2, FURTHER_START_BYTES)).map(|head| head.1),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        pin::{Pin, pin},
        task::{Context, Poll, Waker},
    };

    use super::*;

    fn poll(permit: Pin<&mut impl Future<Output = RunPermit>>) -> Option<RunPermit> {
        let Poll::Ready(permit) = permit.poll(&mut Context::from_waker(Waker::noop())) else {
            return None;
        };
        permit.enter(Stage::Running);
        Some(permit)
    }

    #[test]
    fn however_the_quota_changes_a_turn_is_given_exactly_when_fewer_run_than_it_allows() {
        let (queue, mut rng) = (Queue::new(3), fastrand::Rng::with_seed(1));
        let mut running = Vec::new();
        for _ in 0..5000 {
            match rng.u8(..4) {
                0 => queue.set_most_permits(rng.usize(1..8)),
                1 => drop(running.pop()),
                _ => {
                    let permit = poll(pin!(queue.acquire(rng.u64(..3), MIB)));
                    assert_eq!(permit.is_some(), running.len() < queue.most_permits.get());
                    running.extend(permit);
                }
            }
            assert_eq!(queue.count(Stage::Running), running.len());
            assert_eq!(queue.memory.used(), running.len() * MIB);
        }
    }

    #[test]
    fn a_free_turn_goes_to_the_user_with_the_fewest() {
        let queue = Queue::new(2);
        let mut running = [1, 1].map(|user| poll(pin!(queue.acquire(user, 0))));
        let (mut earlier, mut later) = (pin!(queue.acquire(1, 0)), pin!(queue.acquire(2, 0)));
        assert!(poll(earlier.as_mut()).is_none() && poll(later.as_mut()).is_none());
        running[0] = None;
        assert!(poll(earlier.as_mut()).is_none());
        let second = poll(later);
        assert!(second.is_some());
        running[1] = None;
        assert!(poll(earlier).is_some());
    }

    #[test]
    fn a_user_who_fills_the_memory_waits_and_another_still_starts() {
        let queue = Queue::new(100);
        let mut heavy = poll(pin!(queue.acquire(1, 400 * MIB))).unwrap();
        let mut more = pin!(queue.acquire(1, 100 * MIB));
        assert!(poll(more.as_mut()).is_none());
        assert!(poll(pin!(queue.acquire(2, 100 * MIB))).is_some());
        assert!(heavy.hold(300 * MIB).is_ok());
        assert!(poll(more).is_some());
    }
}
