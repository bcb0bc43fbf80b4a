//! The steps that have begun. A worker takes each in turn, so the next can be planned meanwhile.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use anchorite_model::{BLOCK_TOKENS, Batch, Checkpoint, sampling::Scored};

use crate::{
    buffers::Buffers,
    plan::{Answers, Packed},
    stream::{Graph, Span, Stream},
    worker::Worker,
};

/// A step of fewer tokens spends its time reading the weights, and so says little of a prompt's cost.
pub const TIMED_ROWS: usize = 256;

pub struct Steps {
    stream: Arc<Stream>,
    worker: Worker,
    vocab: usize,
    /// Oldest first. The first of them may have their words in `done`.
    begun: VecDeque<Answers>,
    done: VecDeque<Vec<u32>>,
    /// To be zeroed after the steps that have begun.
    erasures: Vec<Span>,
    last: Arc<Mutex<Last>>,
}

/// What the worker keeps of the steps that it has taken.
#[derive(Default)]
struct Last {
    /// The answer to each request of the latest.
    tokens: Vec<u32>,
    block_time: Option<Duration>,
}

impl Steps {
    pub fn new(stream: &Arc<Stream>, vocab: usize) -> io::Result<Self> {
        let (worker, (begun, done, erasures, last)) = (Worker::spawn(stream)?, Default::default());
        Ok(Self { stream: stream.clone(), worker, vocab, begun, done, erasures, last })
    }

    pub fn block_time(&self) -> Option<Duration> {
        self.last.lock().unwrap_or_else(PoisonError::into_inner).block_time
    }

    pub fn begin(
        &mut self,
        batch: &Batch,
        mut packed: Packed,
        graph: Arc<Graph>,
        buffers: &Buffers,
    ) -> io::Result<()> {
        let (input, answers) = (buffers.input, buffers.answers.part(0, 4 * packed.answers.words)?);
        let (rows, followers) = (batch.rows().len(), batch.followers().to_vec());
        let (erasures, last, vocab) =
            (std::mem::take(&mut self.erasures), self.last.clone(), self.vocab);
        self.begun.push_back(packed.answers.clone());
        self.worker.begin(move |stream| {
            let (began, last) =
                (Instant::now(), || last.lock().unwrap_or_else(PoisonError::into_inner));
            erasures.into_iter().try_for_each(|span| stream.zero(span))?;
            for (row, request) in followers {
                // A request that got no token has ended its job, and the row's result is dropped.
                let token = last().tokens.get(request).copied().filter(|&it| (it as usize) < vocab);
                packed.set_token(row, token.unwrap_or(0));
            }
            // SAFETY: whether or not the launch succeeds, the read waits for the stream.
            unsafe { stream.start_upload(input, packed.bytes()) }?;
            let words = stream.launch(&graph).and(stream.words(answers))?;
            last().tokens = packed.answers.tokens(&words).collect();
            if rows >= TIMED_ROWS {
                last().block_time = Some(began.elapsed() * BLOCK_TOKENS as u32 / rows as u32);
            }
            Ok(words)
        });
        Ok(())
    }

    pub fn end(&mut self, checkpoint: Checkpoint) -> io::Result<Vec<Option<Scored>>> {
        let answers =
            self.begun.pop_front().ok_or_else(|| io::Error::other("no step has begun"))?;
        let words = self.done.pop_front().map_or_else(|| self.worker.end(checkpoint), Ok)?;
        self.erase_if_idle()?;
        let answers = answers.unpack(&words);
        // A token goes on to index the embedding, on the host's word that it is in range.
        if answers.iter().flatten().any(|scored| scored.token as usize >= self.vocab) {
            return Err(io::Error::other("the GPU chose a token outside the vocabulary"));
        }
        Ok(answers)
    }

    /// Zeroes a span after the steps that have begun, and waits for none.
    pub fn erase(&mut self, span: Span) -> io::Result<()> {
        self.erasures.push(span);
        self.erase_if_idle()
    }

    fn erase_if_idle(&mut self) -> io::Result<()> {
        if self.done.len() < self.begun.len() {
            return Ok(());
        }
        self.erasures.drain(..).try_for_each(|span| self.stream.zero(span))
    }

    /// Waits for the steps that have begun. All other use of their stream must come after this.
    pub fn settle(&mut self) -> io::Result<()> {
        while self.done.len() < self.begun.len() {
            self.done.push_back(self.worker.end(&mut || 1)?);
        }
        self.erase_if_idle()
    }

    /// The span's words, once all earlier work is done.
    pub fn read(&mut self, span: Span) -> io::Result<Vec<u32>> {
        self.settle()?;
        self.worker.begin(move |stream| stream.words(span));
        self.worker.end(&mut || 1)
    }

    pub fn forget_tokens(&mut self) {
        self.last.lock().unwrap_or_else(PoisonError::into_inner).tokens = Vec::new();
    }
}
