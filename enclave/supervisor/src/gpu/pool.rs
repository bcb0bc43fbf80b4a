//! Shares out the GPU's memory and contexts among engines, in order of asking.

use std::{cell::Cell, rc::Rc};

use tokio::sync::{Mutex, Notify};

/// A whole GPU, or one MIG instance.
pub struct Slot {
    pub bytes: u64,
    pub contexts: u16,
}

pub struct Pool {
    slots: Vec<Slot>,
    /// The bytes and the contexts in use, for each slot.
    taken: Vec<Cell<(u64, u16)>>,
    /// Held by the first in the queue, so that small engines cannot keep a large one out.
    turn: Mutex<()>,
    freed: Notify,
    crowded: Notify,
}

/// An engine's part of a slot. Drop it only once the process has ended.
pub struct GpuReservation {
    pool: Rc<Pool>,
    pub slot: usize,
    bytes: u64,
}

impl Pool {
    pub fn new(slots: Vec<Slot>) -> Rc<Self> {
        let taken = vec![Cell::default(); slots.len()];
        Rc::new(Self {
            slots,
            taken,
            turn: Mutex::new(()),
            freed: Notify::new(),
            crowded: Notify::new(),
        })
    }

    /// How many engines of this size can run at once.
    pub fn capacity(&self, bytes: u64) -> u16 {
        let fit = |slot: &Slot| (slot.bytes / bytes.max(1)).min(slot.contexts.into()) as u16;
        self.slots.iter().map(fit).sum()
    }

    /// Holds what `waiting` returns for as long as it waits for room.
    pub async fn acquire<T>(
        self: &Rc<Self>,
        bytes: u64,
        waiting: impl Fn() -> T,
    ) -> GpuReservation {
        let (_turn, mut sign) = (self.turn.lock().await, None);
        loop {
            if let Some(reservation) = self.take(bytes) {
                return reservation;
            }
            sign.get_or_insert_with(&waiting);
            self.crowded.notify_waiters();
            self.freed.notified().await;
        }
    }

    /// Room that nobody is waiting for. Give it back when it is [`Self::crowded`].
    pub fn take_unwanted(self: &Rc<Self>, bytes: u64) -> Option<GpuReservation> {
        self.turn.try_lock().ok().and_then(|_turn| self.take(bytes))
    }

    /// Returns when an engine next finds no room.
    pub async fn crowded(&self) {
        self.crowded.notified().await;
    }

    /// Returns when all who asked earlier have their reservations.
    pub async fn let_others_pass(&self) {
        drop(self.turn.lock().await);
    }

    /// The smallest slot that has room, which leaves the larger for those who need them.
    fn take(self: &Rc<Self>, bytes: u64) -> Option<GpuReservation> {
        let has_room = |&slot: &usize| {
            let (used, contexts) = self.taken[slot].get();
            bytes <= self.slots[slot].bytes - used && contexts < self.slots[slot].contexts
        };
        let slot = (0..self.slots.len()).filter(has_room).min_by_key(|&at| self.slots[at].bytes)?;
        self.taken[slot].update(|(used, contexts)| (used + bytes, contexts + 1));
        Some(GpuReservation { pool: self.clone(), slot, bytes })
    }
}

impl Drop for GpuReservation {
    fn drop(&mut self) {
        self.pool.taken[self.slot].update(|(used, contexts)| (used - self.bytes, contexts - 1));
        self.pool.freed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use std::{
        pin::{Pin, pin},
        task::{Context, Poll, Waker},
    };

    use super::*;

    fn pool(slots: &[(u64, u16)]) -> Rc<Pool> {
        Pool::new(slots.iter().map(|&(bytes, contexts)| Slot { bytes, contexts }).collect())
    }

    fn now<T>(future: Pin<&mut impl Future<Output = T>>) -> Option<T> {
        match future.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(value) => Some(value),
            Poll::Pending => None,
        }
    }

    #[test]
    fn memory_and_contexts_each_bound_the_engines() {
        let pool = pool(&[(80, 3)]);
        assert_eq!([1, 27, 80, 81].map(|bytes| pool.capacity(bytes)), [3, 2, 1, 0]);
        let large = pool.take(70);
        assert!(large.is_some() && pool.take(11).is_none());
        let small = [pool.take(1), pool.take(1)];
        assert!(small.iter().all(Option::is_some) && pool.take(1).is_none());
        drop(large);
        assert!(pool.take(78).is_some());
    }

    #[test]
    fn each_instance_takes_one_engine_and_the_smallest_that_fits_goes_first() {
        let pool = pool(&[(40, 1), (10, 1), (20, 1)]);
        let berths = [15, 15, 15, 5].map(|bytes| pool.take(bytes));
        assert_eq!(
            berths.map(|reservation| Some(reservation?.slot)),
            [Some(2), Some(0), None, Some(1)]
        );
    }

    #[test]
    fn a_small_engine_does_not_overtake_a_large_one_that_waits() {
        let (pool, signs) = (pool(&[(10, 8)]), Cell::new(0));
        let first = pool.take(5);
        let mut large = pin!(pool.acquire(8, || signs.set(signs.get() + 1)));
        let mut small = pin!(pool.acquire(2, || ()));
        assert!(now(large.as_mut()).is_none() && now(small.as_mut()).is_none());
        assert!(signs.get() == 1 && now(pin!(pool.let_others_pass())).is_none());
        drop(first);
        assert!(now(large).zip(now(small)).is_some());
    }
}
