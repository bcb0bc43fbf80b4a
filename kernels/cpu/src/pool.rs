//! Threads that share out the items of one task at a time.
//!
//! The caller works too, and waits only for workers that have joined in. A worker that is asleep
//! or has lost its core therefore delays nothing: the others take its share.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

/// Some tens of microseconds: longer than the gap between two tasks of a step.
const SPINS: usize = 2000;
const MAX_THREADS: usize = 1024;

// The gate's fields: workers inside, threads invited (0 closes it), two flags, and a task count.
const INSIDE: u64 = 0xfff;
const INVITED_SHIFT: u32 = 12;
const INVITED: u64 = 0xfff << INVITED_SHIFT;
const CALLER_ASLEEP: u64 = 1 << 24;
const STOP: u64 = 1 << 25;
const SERIAL_SHIFT: u32 = 26;

struct Task<'a> {
    items: Range<usize>,
    threads: usize,
    work: &'a (dyn Fn(usize) + Sync),
}

/// How many items of one thread's share are taken, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Taken(AtomicUsize);

#[derive(Default)]
struct Shared {
    gate: AtomicU64,
    task: AtomicPtr<Task<'static>>,
    shares: Vec<Taken>,
    lock: Mutex<()>,
    emptied: Condvar,
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    serial: u64,
}

impl Pool {
    pub fn new(threads: usize) -> io::Result<Self> {
        let threads = threads.clamp(1, MAX_THREADS);
        let shares = (0..threads).map(|_| Taken::default()).collect();
        let shared = Arc::new(Shared { shares, ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new(), serial: 0 };
        for index in 1..threads {
            let shared = pool.shared.clone();
            pool.workers.push(thread::Builder::new().spawn(move || shared.serve(index))?);
        }
        Ok(pool)
    }

    /// Calls `work` once for each item, on up to `threads` threads.
    pub fn run(&mut self, threads: usize, items: Range<usize>, work: &(dyn Fn(usize) + Sync)) {
        let threads = threads.min(self.workers.len() + 1).min(items.len());
        if threads <= 1 {
            return items.for_each(work);
        }
        let shared = &*self.shared;
        let task = Task { items, threads, work };
        shared.shares[..threads].iter().for_each(|share| share.0.store(0, Relaxed));
        shared.task.store((&raw const task).cast_mut().cast(), Relaxed);
        self.serial += 1;
        let _open = Open(shared);
        shared.gate.store(self.serial << SERIAL_SHIFT | (threads as u64) << INVITED_SHIFT, SeqCst);
        self.workers[..threads - 1].iter().for_each(|worker| worker.thread().unpark());
        shared.take_part(&task, 0);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.gate.store(STOP, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

/// Closes the gate and waits for the workers inside, even if the caller unwinds.
struct Open<'a>(&'a Shared);

impl Drop for Open<'_> {
    fn drop(&mut self) {
        let Shared { gate, lock, emptied, .. } = self.0;
        gate.fetch_and(!INVITED, SeqCst);
        for _ in 0..SPINS {
            if gate.load(SeqCst) & INSIDE == 0 {
                return;
            }
            std::hint::spin_loop();
        }
        let guard = lock.lock().unwrap_or_else(PoisonError::into_inner);
        gate.fetch_or(CALLER_ASLEEP, SeqCst);
        drop(emptied.wait_while(guard, |()| gate.load(SeqCst) & INSIDE != 0));
    }
}

impl Shared {
    fn serve(&self, index: usize) {
        let (mut done, mut spins) = (0, SPINS);
        loop {
            let gate = self.gate.load(SeqCst);
            let invited = (gate & INVITED) >> INVITED_SHIFT > index as u64;
            if gate & STOP != 0 {
                return;
            } else if invited && gate >> SERIAL_SHIFT != done {
                if self.gate.compare_exchange(gate, gate + 1, SeqCst, SeqCst).is_ok() {
                    self.work_inside(index);
                    (done, spins) = (gate >> SERIAL_SHIFT, 0);
                }
            } else if spins < SPINS {
                spins += 1;
                std::hint::spin_loop();
            } else {
                thread::park();
                spins = 0;
            }
        }
    }

    fn work_inside(&self, index: usize) {
        // SAFETY: `run` keeps the task alive until the gate is closed and no worker is inside.
        let task = unsafe { &*self.task.load(Relaxed) };
        let work = std::panic::AssertUnwindSafe(|| self.take_part(task, index));
        if std::panic::catch_unwind(work).is_err() {
            // The caller would otherwise wait for ever, or use half a result.
            std::process::abort();
        }
        if self.gate.fetch_sub(1, SeqCst) & CALLER_ASLEEP != 0 {
            drop(self.lock.lock());
            self.emptied.notify_one();
        }
    }

    /// A thread's own share is one run of items, which suits prefetching. Then it helps the rest.
    fn take_part(&self, task: &Task, index: usize) {
        let bound = |share| task.items.start + task.items.len() * share / task.threads;
        for share in (index..task.threads).chain(0..index) {
            let (start, end) = (bound(share), bound(share + 1));
            let next = || start + self.shares[share].0.fetch_add(1, Relaxed);
            std::iter::repeat_with(next).take_while(|&item| item < end).for_each(task.work);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_item_runs_once_with_more_threads_than_cores() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut pool = Pool::new(9).unwrap();
        for round in 0..3000 {
            let counts: Vec<_> = (0..rng.usize(3..40)).map(|_| AtomicUsize::new(0)).collect();
            pool.run(rng.usize(..12), 3..counts.len(), &|item| {
                if round % 100 == 0 {
                    thread::sleep(std::time::Duration::from_micros(300));
                }
                counts[item].fetch_add(1, Relaxed);
            });
            for (item, count) in counts.iter().enumerate() {
                assert_eq!(count.load(Relaxed), usize::from(item >= 3));
            }
        }
    }
}
