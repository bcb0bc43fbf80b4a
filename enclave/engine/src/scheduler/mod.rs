//! One cell's jobs, from their arrival until they are wiped: continuous batching, chunked prefill
//! and preemption.

mod admission;
mod ahead;
mod planning;
mod wiping;

use std::{
    collections::VecDeque,
    io,
    ops::Range,
    time::{Duration, Instant},
};

use anchorite_model::{
    Backend, Batch,
    sampling::{Logits, LogitsRequest, Scored},
};
use anchorite_wire::engine::{BLOCK_TOKENS, Event, Finish, FromEngine, JobId, ToEngine};

use crate::{
    Pace,
    adapters::Adapters,
    blocks::{Blocks, Contents, Export},
    outbox::Outbox,
    prefill::PrefillOrder,
    sequence::{Chunk, Phase, Sequence},
};

pub use self::planning::StepBudget;

/// Far above any quota that a cell enforces.
const MAX_WAITING: usize = 4096;

/// One cell's jobs and KV pool.
pub struct Scheduler {
    export_blocks: bool,
    retention: Duration,
    pool: Blocks,
    pub saved_logits: Range<u32>,
    pub adapters: Adapters,
    /// Oldest first.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    prefill: PrefillOrder,
    jobs: u64,
    jobs_when_idle: u64,
    /// When a block was last asked for or restored.
    restored_at: Instant,
    /// When the first job ended that may have left something in working memory.
    residue_since: Option<Instant>,
    /// Blocks that the device is reading out beside a step.
    exporting: Vec<Export>,
    outbox: Outbox,
}

impl Scheduler {
    pub fn new(
        blocks: Range<u32>,
        saved_logits: Range<u32>,
        adapter_bytes: u64,
        export_blocks: bool,
        retention: Duration,
    ) -> Self {
        Self {
            pool: Blocks::new(blocks),
            saved_logits,
            adapters: Adapters::new(adapter_bytes),
            export_blocks,
            retention,
            running: Vec::new(),
            waiting: VecDeque::new(),
            prefill: PrefillOrder::default(),
            jobs: 0,
            jobs_when_idle: 0,
            restored_at: Instant::now(),
            residue_since: None,
            exporting: Vec::new(),
            outbox: Outbox::default(),
        }
    }

    pub fn used_blocks(&self) -> Range<u32> {
        self.pool.used()
    }

    pub fn has_jobs(&self) -> bool {
        !(self.running.is_empty() && self.waiting.is_empty())
    }

    pub fn decoding(&self) -> usize {
        self.running.iter().filter(|job| job.is_decoding()).count()
    }

    /// When the cell was last heard of, if a running job is waiting for its blocks.
    pub fn restoring(&self) -> Option<Instant> {
        let waits =
            |job: &Sequence| matches!(job.phase, Phase::Restoring(_) | Phase::RestoringTail(_));
        self.running.iter().any(waits).then_some(self.restored_at)
    }

    pub fn take_frames(&mut self) -> Vec<u8> {
        self.outbox.take()
    }

    /// A message about a job that has ended is no fault: the two may have crossed.
    pub fn receive(
        &mut self,
        backend: &mut dyn Backend,
        message: ToEngine,
        payload: &[u8],
    ) -> io::Result<()> {
        let mut sequences = self.running.iter_mut().chain(&mut self.waiting);
        let mut find = |id| sequences.find(|sequence| sequence.id == id);
        match message {
            ToEngine::Generate(job) => {
                self.jobs += 1;
                let (model, pool_tokens) =
                    (backend.description(), self.pool.capacity() * BLOCK_TOKENS);
                let mut sequence = Sequence::new(*job, model.vocab, model.context, pool_tokens);
                let lacks_adapter = sequence.adapter().is_some_and(|id| !self.adapters.has(id));
                if lacks_adapter || self.waiting.len() >= MAX_WAITING {
                    sequence.phase = Phase::Finished(Finish::Failed);
                }
                self.waiting.push_back(sequence);
            }
            ToEngine::Mask { job, allowed } => {
                if let Some(sequence) = find(job) {
                    sequence.mask = Some(allowed);
                }
            }
            ToEngine::Cancel(job) => {
                if let Some(sequence) = find(job) {
                    sequence.phase = Phase::Finished(Finish::Cancelled);
                }
            }
            ToEngine::Adapter(id) => self.adapters.receive(backend, id, payload)?,
            ToEngine::EraseAdapter(id) => {
                let users = sequences.filter(|sequence| sequence.adapter() == Some(id));
                users.for_each(|sequence| sequence.phase = Phase::Finished(Finish::Failed));
                self.adapters.erase(backend, id)?;
            }
            ToEngine::Restored(job) => self.restore(backend, job, payload)?,
            ToEngine::RestoreEnded(job) => {
                if let Some(sequence) = find(job) {
                    match (sequence.phase, sequence.next_tail()) {
                        // A prompt that is new to the cache costs the host no second lookup.
                        (Phase::Restoring(_), Some(key)) if sequence.was_restored => {
                            sequence.phase = Phase::RestoringTail(key.position as usize);
                            self.outbox.send(FromEngine::Want {
                                job,
                                blocks: vec![key],
                                computing: None,
                            })?;
                        }
                        (Phase::Restoring(_) | Phase::RestoringTail(_), _) => {
                            self.outbox.start(sequence)?
                        }
                        _ => {}
                    }
                }
            }
        }
        self.retire()
    }

    /// Does all that needs no forward pass: takes up masks, and starts waiting jobs.
    pub fn prepare(&mut self, backend: &mut dyn Backend, pace: &mut impl Pace) -> io::Result<()> {
        self.use_masks(backend, pace)?;
        self.admit(backend.limits())
    }

    fn use_masks(&mut self, backend: &mut dyn Backend, pace: &mut impl Pace) -> io::Result<()> {
        let ready = |job: &Sequence| job.shelved && job.mask.is_some();
        let request = |job| LogitsRequest {
            action: Sequence::action(job, job.computed - 1),
            logits: Logits::Saved(job.logits_slot),
        };
        let requests: Vec<_> = self.running.iter().filter(|job| ready(job)).map(request).collect();
        if requests.is_empty() {
            return Ok(());
        }
        let answers = backend.step(&Batch::default(), &requests, &mut || pace.checkpoint())?;
        for (sequence, answer) in self.running.iter_mut().filter(|job| ready(job)).zip(answers) {
            let event = sequence.take(sequence.computed - 1, answer);
            self.outbox.progress(sequence.id, event)?;
        }
        self.retire()
    }

    /// A block that cannot be used is a miss, and so are all after it.
    fn restore(&mut self, backend: &mut dyn Backend, job: JobId, payload: &[u8]) -> io::Result<()> {
        self.restored_at = Instant::now();
        // A preempted job counts the blocks that it misses, or it would take a later one for them.
        let (running, block_bytes) = (self.running.len(), backend.description().block_bytes());
        let mut all = self.running.iter_mut().chain(&mut self.waiting).enumerate();
        let Some((index, sequence)) = all.find(|(_, sequence)| sequence.id == job) else {
            return Ok(());
        };
        if sequence.phase == Phase::RestoringTail(sequence.blocks.len()) {
            if let Some((bytes, tokens)) = payload.split_at_checked(block_bytes)
                && index < running
                && let Some(block) = self.allocate(backend)?
            {
                backend.write_block(block, bytes)?;
                self.running[index].append_tail(block, tokens);
            }
            return Ok(());
        }
        let Phase::Restoring(next) = &mut sequence.phase else { return Ok(()) };
        let fits = *next == sequence.blocks.len() && payload.len() == block_bytes;
        *next += 1;
        if let Some(&key) = sequence.reusable().first().filter(|_| fits)
            && index < running
            && let Some(block) = self.allocate(backend)?
        {
            backend.write_block(block, payload)?;
            self.running[index].was_restored = true;
            self.running[index].append_full(self.pool.publish(block, key, false));
        }
        Ok(())
    }

    fn allocate(&mut self, backend: &mut dyn Backend) -> io::Result<Option<u32>> {
        let Some((block, contents)) = self.pool.allocate() else { return Ok(None) };
        let is_blank = matches!(contents, Contents::Nothing);
        if let Contents::Unexported(first) = contents {
            // The next evictions then need no copy of their own.
            let more = self.pool.take_unexported().take(backend.limits().blocks_in_a_copy - 1);
            self.outbox.export(backend, &Vec::from_iter([first].into_iter().chain(more)))?;
        }
        // The new holder may take any time to write over all of it.
        if !is_blank {
            backend.erase_block(block)?;
        }
        Ok(Some(block))
    }

    /// Adds a request for each output that `plan` added.
    pub fn add_requests<'a>(&'a mut self, requests: &mut Vec<LogitsRequest<'a>>) {
        for sequence in &mut self.running {
            sequence.first_request = requests.len();
            let Some(Chunk { rows, outputs }) = sequence.chunk else { continue };
            let end = sequence.computed + rows;
            for position in end - outputs..end {
                let logits = Logits::Output(requests.len() as u32);
                requests.push(LogitsRequest { logits, action: sequence.action(position) });
            }
        }
    }

    /// Takes its own of the answers to a step.
    pub fn absorb(&mut self, answers: &mut [Option<Scored>]) -> io::Result<()> {
        for sequence in &mut self.running {
            let Some(Chunk { rows, outputs }) = sequence.chunk.take() else { continue };
            let (start, end) = (sequence.computed, sequence.computed + rows);
            sequence.computed = end;
            for full in start / BLOCK_TOKENS..end / BLOCK_TOKENS {
                let (block, key) = (sequence.blocks[full], sequence.keys[full]);
                sequence.blocks[full] = self.pool.publish(block, key, self.export_blocks);
            }
            for (position, answer) in
                (end - outputs..end).zip(&mut answers[sequence.first_request..])
            {
                let event = sequence.take(position, answer.take());
                self.outbox.progress(sequence.id, event)?;
            }
            if let Some(request) = sequence.request_ahead.take() {
                (sequence.chunk, sequence.first_request) =
                    (Some(Chunk { rows: 1, outputs: 1 }), request);
            }
        }
        self.retire()
    }

    /// Reports the finished jobs, and frees their blocks.
    fn retire(&mut self) -> io::Result<()> {
        for sequence in self.running.iter_mut().chain(&mut self.waiting) {
            if let Phase::Finished(finish) = sequence.phase {
                if self.export_blocks {
                    sequence.publish_tail(&mut self.pool);
                }
                sequence.release(&mut self.pool);
                self.residue_since.get_or_insert_with(Instant::now);
                self.outbox.progress(sequence.id, Some(Event::Finished(finish)))?;
            }
        }
        let unfinished = |sequence: &Sequence| !matches!(sequence.phase, Phase::Finished(_));
        self.running.retain(unfinished);
        self.waiting.retain(unfinished);
        Ok(())
    }
}
