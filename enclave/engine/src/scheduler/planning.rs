//! Decides what one step computes.

use std::{collections::BTreeMap, io};

use anchorite_model::{Backend, Batch, Description, Limits};
use anchorite_wire::engine::{BLOCK_TOKENS, Owner};

use super::Scheduler;
use crate::sequence::{Chunk, Sequence};

/// How many of a request's choices decode in a step that has another request's prompt to compute.
const CHOICES_BESIDE_A_PROMPT: usize = 8;

/// What is left of a step, for prompts.
pub struct StepBudget {
    /// A row far into a prompt counts as several, so that all steps take about as long.
    rows: usize,
    outputs: usize,
}

impl StepBudget {
    pub fn beside(decoding: usize, limits: Limits) -> Self {
        let rows = if decoding == 0 { limits.rows } else { limits.prefill_beside_decode };
        Self { rows, outputs: limits.outputs - decoding }
    }

    /// As much of the prompt as fits. With `whole`, that is all of it or nothing.
    fn take(&mut self, prompt: &Sequence, model: &Description, whole: bool) -> Option<Chunk> {
        let cost = model.row_cost(prompt.computed);
        let affordable = (self.rows / cost).max(self.rows.min(BLOCK_TOKENS));
        let silent = prompt.first_output() - prompt.computed;
        let rows = prompt.pending().min(affordable).min(silent + self.outputs);
        if rows == 0 || whole && rows < prompt.pending() {
            return None;
        }
        let outputs = rows.saturating_sub(silent);
        *self =
            Self { rows: self.rows.saturating_sub(rows * cost), outputs: self.outputs - outputs };
        Some(Chunk { rows, outputs })
    }
}

impl Scheduler {
    /// Gives decoding jobs a row each, and prompts what there is room for.
    pub fn plan(
        &mut self,
        backend: &mut dyn Backend,
        batch: &mut Batch,
        budget: &mut StepBudget,
    ) -> io::Result<()> {
        let those = |wanted: fn(&Sequence) -> bool| -> Vec<_> {
            (0..self.running.len()).filter(|&index| wanted(&self.running[index])).collect()
        };
        let (decoding, prompts) = (those(Sequence::is_decoding), those(Sequence::is_prefilling));
        let first = self.plan_prompts(prompts, backend.description(), budget);
        self.plan_decoding(decoding, first);

        while let Some(index) = self.running.iter().position(Sequence::lacks_block) {
            match self.allocate(backend)? {
                Some(block) => self.running[index].blocks.push(block),
                None => self.preempt(self.shares().first_to_preempt().unwrap_or(index)),
            }
        }
        for job @ Sequence { chunk, tokens, computed, blocks, .. } in &self.running {
            if let Some(Chunk { rows, outputs }) = *chunk {
                batch.push(&tokens[*computed..][..rows], *computed, blocks, outputs);
                batch.adapt(job.adapter());
            }
        }
        Ok(())
    }

    /// Returns the request that came first.
    fn plan_prompts(
        &mut self,
        mut prompts: Vec<usize>,
        model: &Description,
        budget: &mut StepBudget,
    ) -> Option<Owner> {
        // Another job may just have computed the same prompt.
        prompts.iter().for_each(|&index| self.running[index].reuse(&mut self.pool));
        let first = self.prefill.next(prompts.iter().map(|&index| &self.running[index]))?;
        // A short prompt that has overtaken a long one should not then wait for a part of it.
        let overtakes = self.running[prompts[0]].owner != first;
        prompts.sort_by_key(|&index| self.running[index].owner != first);
        for index in prompts {
            let prompt = &mut self.running[index];
            prompt.chunk = budget.take(prompt, model, overtakes && prompt.owner != first);
        }
        Some(first)
    }

    fn plan_decoding(&mut self, mut decoding: Vec<usize>, prefilling: Option<Owner>) {
        // The choices that are left out then differ from step to step.
        decoding.sort_by_key(|&index| self.running[index].computed);
        let mut choices = BTreeMap::<Owner, usize>::new();
        for index in decoding {
            let job = &mut self.running[index];
            let count = choices.entry(job.owner).or_default();
            *count += 1;
            if *count <= CHOICES_BESIDE_A_PROMPT
                || prefilling.is_none_or(|owner| owner == job.owner)
            {
                job.chunk = Some(Chunk { rows: 1, outputs: 1 });
            }
        }
    }
}
