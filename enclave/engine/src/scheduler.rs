//! Decides what each step computes: continuous batching, chunked prefill and preemption.

use std::{collections::VecDeque, io, ops::Range};

use anchorite_kernels::{Backend, Batch, MAX_OUTPUTS, MAX_ROWS};
use anchorite_wire::engine::{BLOCK_TOKENS, BlockKey, Event, Finish, FromEngine, JobId, ToEngine};
use anchorite_wire::frame;

use crate::Pace;
use crate::blocks::Blocks;
use crate::sampler::Scratch;
use crate::sequence::{Phase, Sequence};

/// Far above any quota that a cell enforces.
const MAX_WAITING: usize = 4096;
/// Prompt tokens in a step that also decodes, which bounds the pause in those streams.
const PREFILL_BESIDE_DECODE: usize = 32;

/// Frames on their way to the cell.
#[derive(Default)]
struct Outbox(Vec<u8>);

impl Outbox {
    fn send(&mut self, message: FromEngine) -> io::Result<()> {
        frame::write(&mut self.0, &message, &[])
    }

    fn progress(&mut self, job: JobId, event: Option<Event>) -> io::Result<()> {
        event.map_or(Ok(()), |event| self.send(FromEngine::Progress { job, event }))
    }

    fn export(&mut self, backend: &mut dyn Backend, block: u32, key: BlockKey) -> io::Result<()> {
        self.0.extend(frame::encode(&FromEngine::Export(key), backend.config().block_bytes())?);
        backend.read_block(block, &mut self.0)
    }

    fn start(&mut self, sequence: &mut Sequence) -> io::Result<()> {
        sequence.phase = Phase::Started;
        self.progress(sequence.id, Some(Event::Started { cached_tokens: sequence.computed as u32 }))
    }
}

/// One running sequence's part in a step.
struct Chunk {
    index: usize,
    rows: usize,
    outputs: usize,
}

/// What is left of a step, for prompts.
pub struct Room {
    rows: usize,
    outputs: usize,
}

impl Room {
    pub fn beside(decoding: usize) -> Self {
        let rows = if decoding == 0 { MAX_ROWS } else { PREFILL_BESIDE_DECODE };
        Self { rows, outputs: MAX_OUTPUTS - decoding }
    }
}

/// One cell's jobs and KV pool.
pub struct Scheduler {
    export_blocks: bool,
    pool: Blocks,
    /// Both oldest first, and every running job is older than every waiting one.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    jobs: u64,
    jobs_when_idle: u64,

    chunks: Vec<Chunk>,
    scratch: Scratch,
    outbox: Outbox,
}

impl Scheduler {
    pub fn new(blocks: Range<u32>, export_blocks: bool) -> Self {
        Self {
            pool: Blocks::new(blocks),
            export_blocks,
            running: Vec::new(),
            waiting: VecDeque::new(),
            jobs: 0,
            jobs_when_idle: 0,

            chunks: Vec::new(),
            scratch: Scratch::default(),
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
        self.running.iter().filter(|job| job.phase == Phase::Started && job.pending() == 1).count()
    }

    pub fn take_frames(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.outbox.0)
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
                let (config, room) = (backend.config(), self.pool.capacity() * BLOCK_TOKENS);
                let mut sequence = Sequence::new(*job, config.vocab, config.context, room);
                if self.waiting.len() >= MAX_WAITING {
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
            ToEngine::Restored(job) => self.restore(backend, job, payload)?,
            ToEngine::RestoreEnded(job) => {
                if let Some(sequence) =
                    find(job).filter(|found| matches!(found.phase, Phase::Restoring(_)))
                {
                    self.outbox.start(sequence)?;
                }
            }
        }
        self.retire()
    }

    /// Does all that needs no forward pass: takes up masks, and starts waiting jobs.
    pub fn prepare(&mut self, pace: &mut impl Pace) -> io::Result<()> {
        self.use_masks(pace)?;
        self.admit()
    }

    /// With no job left, exports up to `most` blocks, and says whether there was one.
    pub fn tidy(&mut self, backend: &mut dyn Backend, most: usize) -> io::Result<bool> {
        let mut exported = false;
        for (block, key) in std::iter::from_fn(|| self.pool.take_unexported()).take(most) {
            self.outbox.export(backend, block, key)?;
            exported = true;
        }
        if !self.pool.has_unexported() && self.jobs_when_idle != self.jobs {
            self.jobs_when_idle = self.jobs;
            self.outbox.send(FromEngine::Idle { jobs: self.jobs })?;
        }
        Ok(exported)
    }

    fn use_masks(&mut self, pace: &mut impl Pace) -> io::Result<()> {
        for sequence in
            self.running.iter_mut().filter(|job| job.mask.is_some() && !job.held.is_empty())
        {
            pace.checkpoint();
            let mut logits = std::mem::take(&mut sequence.held);
            let event = sequence.take_logits(sequence.computed - 1, &logits, &mut self.scratch);
            logits.clear();
            sequence.held = logits;
            self.outbox.progress(sequence.id, event)?;
        }
        self.retire()
    }

    /// Starts waiting jobs in order, while their tokens fit beside those of the running ones.
    fn admit(&mut self) -> io::Result<()> {
        while self.running.len() < MAX_OUTPUTS
            && let Some(mut sequence) = self.waiting.pop_front()
        {
            sequence.reuse(&mut self.pool);
            let needed: usize =
                self.running.iter().chain([&sequence]).map(Sequence::blocks_needed).sum();
            if needed > self.pool.available() {
                sequence.release(&mut self.pool);
                self.waiting.push_front(sequence);
                break;
            }
            if sequence.phase == Phase::New && self.export_blocks && !sequence.reusable().is_empty()
            {
                sequence.phase = Phase::Restoring(sequence.blocks.len());
                self.outbox.send(FromEngine::Want {
                    job: sequence.id,
                    blocks: sequence.reusable().to_vec(),
                })?;
            } else if sequence.phase == Phase::New {
                self.outbox.start(&mut sequence)?;
            }
            self.running.push(sequence);
        }
        Ok(())
    }

    /// A block that cannot be used is a miss, and so are all after it.
    fn restore(&mut self, backend: &mut dyn Backend, job: JobId, payload: &[u8]) -> io::Result<()> {
        let Some(index) = self.running.iter().position(|sequence| sequence.id == job) else {
            return Ok(());
        };
        let sequence = &mut self.running[index];
        let Phase::Restoring(next) = &mut sequence.phase else { return Ok(()) };
        let fits =
            *next == sequence.blocks.len() && payload.len() == backend.config().block_bytes();
        *next += 1;
        if let Some(&key) = sequence.reusable().first().filter(|_| fits)
            && let Some(block) = self.allocate(backend)?
        {
            backend.write_block(block, payload)?;
            self.running[index].append_full(self.pool.publish(block, key, false));
        }
        Ok(())
    }

    fn allocate(&mut self, backend: &mut dyn Backend) -> io::Result<Option<u32>> {
        let Some((block, evicted)) = self.pool.allocate() else { return Ok(None) };
        if let Some(key) = evicted {
            self.outbox.export(backend, block, key)?;
        }
        Ok(Some(block))
    }

    /// Gives every decoding job its row, and the oldest prompts the rest.
    pub fn plan(
        &mut self,
        backend: &mut dyn Backend,
        batch: &mut Batch,
        room: &mut Room,
    ) -> io::Result<()> {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            index += 1;
            if sequence.phase != Phase::Started || sequence.pending() == 0 {
                continue;
            }
            let (mut rows, mut outputs) = (1, 1);
            if sequence.pending() > 1 {
                // An older job may just have computed the same prompt.
                sequence.reuse(&mut self.pool);
                let silent = sequence.first_output() - sequence.computed;
                rows = sequence.pending().min(room.rows).min(silent + room.outputs);
                outputs = rows.saturating_sub(silent);
                *room = Room { rows: room.rows - rows, outputs: room.outputs - outputs };
            }
            if rows > 0 && self.grow(backend, index - 1, rows)? {
                let Sequence { tokens, computed, blocks, .. } = &self.running[index - 1];
                batch.push(&tokens[*computed..][..rows], *computed, blocks, outputs);
                self.chunks.push(Chunk { index: index - 1, rows, outputs });
            }
        }
        Ok(())
    }

    /// Finds blocks for more rows, preempting the youngest jobs. False if that reaches this one.
    fn grow(&mut self, backend: &mut dyn Backend, index: usize, rows: usize) -> io::Result<bool> {
        while let Some(sequence) = self.running.get(index) {
            if sequence.blocks.len() * BLOCK_TOKENS >= sequence.computed + rows {
                return Ok(true);
            } else if let Some(block) = self.allocate(backend)? {
                self.running[index].blocks.push(block);
            } else if let Some(mut youngest) = self.running.pop() {
                youngest.release(&mut self.pool);
                self.waiting.push_front(youngest);
            }
        }
        Ok(false)
    }

    /// Takes the logits of the rows that `plan` added, and no more.
    pub fn absorb<'a>(
        &mut self,
        logits: &mut impl Iterator<Item = (usize, &'a [f32])>,
        pace: &mut impl Pace,
    ) -> io::Result<()> {
        for Chunk { index, rows, outputs } in self.chunks.drain(..) {
            let sequence = &mut self.running[index];
            let (start, end) = (sequence.computed, sequence.computed + rows);
            sequence.computed = end;
            for full in start / BLOCK_TOKENS..end / BLOCK_TOKENS {
                let (block, key) = (sequence.blocks[full], sequence.keys[full]);
                sequence.blocks[full] = self.pool.publish(block, key, self.export_blocks);
            }
            for (position, (output, logits)) in (end - outputs..end).zip(&mut *logits) {
                if output > 0 {
                    pace.checkpoint();
                }
                let event = sequence.take_logits(position, logits, &mut self.scratch);
                self.outbox.progress(sequence.id, event)?;
            }
        }
        self.retire()
    }

    /// Reports the finished jobs, and frees their blocks.
    fn retire(&mut self) -> io::Result<()> {
        for sequence in self.running.iter_mut().chain(&mut self.waiting) {
            if let Phase::Finished(finish) = sequence.phase {
                sequence.release(&mut self.pool);
                self.outbox.progress(sequence.id, Some(Event::Finished(finish)))?;
            }
        }
        let unfinished = |sequence: &Sequence| !matches!(sequence.phase, Phase::Finished(_));
        self.running.retain(unfinished);
        self.waiting.retain(unfinished);
        Ok(())
    }
}
