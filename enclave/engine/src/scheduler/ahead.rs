//! Plans a step of decoding before the one that chooses its tokens has ended. A job that then stops
//! has had one row computed for nothing.

use std::io;

use anchorite_model::{
    Backend, Batch,
    sampling::{Logits, LogitsRequest},
};
use anchorite_wire::engine::BLOCK_TOKENS;

use super::Scheduler;
use crate::sequence::Sequence;

impl Scheduler {
    /// A prompt, a grammar, a penalty or a full pool makes the next step wait for this one's tokens.
    pub fn can_plan_ahead(&self) -> bool {
        self.running.iter().all(|job| job.action_ahead().is_some())
            && self.running.iter().filter(|job| lacks_block_ahead(job)).count()
                <= self.pool.available()
    }

    pub fn plan_ahead<'a>(
        &'a mut self,
        backend: &mut dyn Backend,
        batch: &mut Batch,
        requests: &mut Vec<LogitsRequest<'a>>,
    ) -> io::Result<()> {
        while let Some(index) = self.running.iter().position(lacks_block_ahead)
            && let Some(block) = self.allocate(backend)?
        {
            self.running[index].blocks.push(block);
        }
        for job in self.running.iter_mut().filter(|job| !job.is_ending()) {
            batch.follow(job.first_request, job.tokens.len(), &job.blocks);
            batch.adapt(job.adapter());
            job.request_ahead = Some(requests.len());
            let logits = Logits::Output(requests.len() as u32);
            requests.extend(job.action_ahead().map(|action| LogitsRequest { logits, action }));
        }
        Ok(())
    }
}

fn lacks_block_ahead(job: &Sequence) -> bool {
    !job.is_ending() && job.blocks.len() * BLOCK_TOKENS <= job.tokens.len()
}
