//! Starts waiting jobs, and stops running ones to make room.

use std::{io, time::Instant};

use anchorite_model::Limits;
use anchorite_wire::engine::FromEngine;

use super::Scheduler;
use crate::sequence::{Phase, Sequence};
use crate::shares::Shares;

impl Scheduler {
    pub(super) fn shares(&self) -> Shares<'_> {
        Shares::of(&self.running, self.pool.capacity(), self.saved_logits.len())
    }

    /// Stops at the first job that does not fit, so that small ones cannot starve a large one.
    pub(super) fn admit(&mut self, limits: Limits) -> io::Result<()> {
        while !self.waiting.is_empty()
            && let Some(next) = self.shares().next(&self.waiting)
            && let Some(mut sequence) = self.waiting.swap_remove_back(next)
        {
            if !self.make_room(&mut sequence) {
                self.waiting.push_back(sequence);
                break;
            }
            if sequence.phase == Phase::New && self.export_blocks && !sequence.reusable().is_empty()
            {
                sequence.phase = Phase::Restoring(sequence.blocks.len());
                self.restored_at = Instant::now();
                let blocks = sequence.reusable().to_vec();
                self.outbox.send(FromEngine::Want {
                    job: sequence.id,
                    blocks,
                    computing: limits.block_time,
                })?;
            } else if sequence.phase == Phase::New {
                self.outbox.start(&mut sequence)?;
            }
            self.running.insert(self.running.partition_point(|job| job.id < sequence.id), sequence);
        }
        Ok(())
    }

    /// Finds the job a slot for saved logits, and room for its tokens beside those of the running ones.
    fn make_room(&mut self, sequence: &mut Sequence) -> bool {
        loop {
            let is_free =
                |&logits_slot: &u32| self.running.iter().all(|job| job.logits_slot != logits_slot);
            if let Some(logits_slot) = self.saved_logits.clone().find(is_free) {
                sequence.logits_slot = logits_slot;
                sequence.reuse(&mut self.pool);
                let needed = self.running.iter().chain([&*sequence]).map(Sequence::blocks_needed);
                if needed.sum::<usize>() <= self.pool.available() {
                    return true;
                }
                sequence.release(&mut self.pool);
            }
            let Some(index) = self.shares().displaced_by(sequence) else { return false };
            self.running[index].displaced = true;
            self.preempt(index);
        }
    }

    pub(super) fn preempt(&mut self, index: usize) {
        let mut sequence = self.running.remove(index);
        sequence.release(&mut self.pool);
        self.waiting.push_back(sequence);
    }
}
