//! Exports and then erases what finished jobs leave behind, however busy the engine stays.

use std::{io, time::Instant};

use anchorite_model::Backend;
use anchorite_wire::engine::FromEngine;

use super::Scheduler;

impl Scheduler {
    /// Exports up to `most` idle blocks, and says whether there was one.
    pub fn export(&mut self, backend: &mut dyn Backend, most: usize) -> io::Result<bool> {
        let blocks = Vec::from_iter(self.pool.take_unexported().take(most));
        self.outbox.export(backend, &blocks).map(|()| !blocks.is_empty())
    }

    /// Tells the cell, once, when its jobs have ended and their blocks are exported.
    pub fn report_if_idle(&mut self) -> io::Result<()> {
        if self.exporting.is_empty()
            && !self.has_jobs()
            && !self.pool.has_unexported()
            && self.jobs_when_idle != self.jobs
        {
            self.jobs_when_idle = self.jobs;
            self.outbox.send(FromEngine::Idle { jobs: self.jobs })?;
        }
        Ok(())
    }

    /// As `export`, but the device reads them out while it takes the next step.
    pub fn begin_export(&mut self, backend: &mut dyn Backend, most: usize) -> io::Result<bool> {
        self.exporting.extend(self.pool.take_unexported().take(most));
        let ids = Vec::from_iter(self.exporting.iter().map(|it| it.id));
        if ids.is_empty() { Ok(false) } else { backend.begin_reading(&ids).map(|()| true) }
    }

    pub fn end_export(&mut self, backend: &mut dyn Backend) -> io::Result<()> {
        let (blocks, bytes) =
            (std::mem::take(&mut self.exporting), backend.description().block_bytes());
        if blocks.is_empty() {
            Ok(())
        } else {
            backend.end_reading(&mut self.outbox.framer(&blocks, bytes)?)
        }
    }

    /// When the first block is lost, unless it is exported before.
    pub fn export_deadline(&self) -> Option<Instant> {
        self.pool.unexported_since().map(|since| since + self.retention)
    }

    pub fn wipe_deadline(&self) -> Option<Instant> {
        let since = self.pool.idle_since().into_iter().chain(self.residue_since).min();
        since.map(|since| since + self.retention)
    }

    /// Erases the blocks and saved logits that may not be kept past `until`.
    /// Returns true if the caller must erase working memory too.
    pub fn wipe(&mut self, backend: &mut dyn Backend, until: Instant) -> io::Result<bool> {
        let retention = self.retention;
        let expired = |since| since + retention <= until;
        self.pool.expire(expired).into_iter().try_for_each(|block| backend.erase_block(block))?;
        if self.residue_since.take_if(|since| expired(*since)).is_none() {
            return Ok(false);
        }
        let in_use = |logits_slot| {
            self.running.iter().any(|job| job.shelved && job.logits_slot == logits_slot)
        };
        let mut unused = self.saved_logits.clone().filter(|&logits_slot| !in_use(logits_slot));
        unused.try_for_each(|logits_slot| backend.erase_saved_logits(logits_slot))?;
        Ok(true)
    }
}
