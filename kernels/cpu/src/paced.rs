//! Runs tasks on the thread pool in pieces. At the checkpoint between two pieces, the supervisor can
//! pause the engine or change its number of threads.

use anchorite_model::Checkpoint;

use crate::pool::Pool;

/// Multiply-adds between checkpoints: about 2 ms on two cores.
const PIECE: usize = 240 << 20;
/// What reading one byte of weights counts for. A piece then holds 5 MiB of them at most, which
/// are still in the last-level cache if another engine takes its turn next.
pub const BYTE_COST: usize = 48;

/// [`PacedPool::rows`] gives this many, from a multiple of it, to one thread in turn.
pub const ROWS_TOGETHER: usize = 8;

pub struct PacedPool<'a> {
    pool: &'a mut Pool,
    checkpoint: Checkpoint<'a>,
    threads: usize,
    left: usize,
}

impl<'a> PacedPool<'a> {
    pub fn new(pool: &'a mut Pool, checkpoint: Checkpoint<'a>) -> Self {
        Self { pool, checkpoint, threads: 1, left: 0 }
    }

    pub fn checkpoint(&mut self) {
        self.threads = (self.checkpoint)();
        self.left = PIECE;
    }

    /// Calls `work` once for each of `items`, which take about `cost` multiply-adds each.
    pub fn run(&mut self, items: usize, cost: usize, work: impl Fn(usize) + Sync) {
        let mut start = 0;
        while start < items {
            if self.left < cost * self.threads.min(items - start) {
                self.checkpoint();
            }
            let count = (self.left / cost).max(self.threads).clamp(1, items - start);
            self.pool.run(self.threads, start..start + count, &work);
            self.left = self.left.saturating_sub(count * cost);
            start += count;
        }
    }

    /// Calls `work` for each row. It is light work, so a few rows stay on one thread.
    pub fn rows(&mut self, rows: usize, work: impl Fn(usize) + Sync) {
        let run = |index: usize| {
            (index * ROWS_TOGETHER..rows.min((index + 1) * ROWS_TOGETHER)).for_each(&work)
        };
        self.pool.run(self.threads, 0..rows.div_ceil(ROWS_TOGETHER), &run);
    }
}
