//! One job's tokens and blocks, and what it asks about logits.

use anchorite_model::{
    adapter::AdapterId,
    sampling::{self, Action},
};
use anchorite_wire::engine::{
    BLOCK_TOKENS, BlockKey, Event, Finish, Job, JobId, JobSpec, Owner, Scored,
};
use aws_lc_rs::digest::{Context, SHA256};

use crate::{blocks::Blocks, sampler::Sampler};

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    New,
    /// The cell's next block is the one at this position.
    Restoring(usize),
    /// The cell is asked for the block at this position, of which the job can use only a part.
    RestoringTail(usize),
    /// `Started` is sent. A preempted job stays here, and recomputes what it lost.
    Started,
    Finished(Finish),
}

/// A job's part in one step.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub rows: usize,
    pub outputs: usize,
}

pub struct Sequence {
    pub id: JobId,
    pub owner: Owner,
    pub chunk: Option<Chunk>,
    /// Where its requests start among those of that step.
    pub first_request: usize,
    /// Its request in the step after, if that has begun too.
    pub request_ahead: Option<usize>,
    /// Whether it has made room for a waiting job before.
    pub displaced: bool,
    pub phase: Phase,
    /// Whether any of its blocks came from the cell.
    pub was_restored: bool,
    /// The prompt, and then the reply.
    pub tokens: Vec<u32>,
    /// How many of the tokens have their KV in `blocks`.
    pub computed: usize,
    pub blocks: Vec<u32>,
    /// Of each full block of `tokens`.
    pub keys: Vec<BlockKey>,
    pub mask: Option<Vec<u32>>,
    /// Where the backend saves its logits while they wait for a mask. Each running job has its own.
    pub logits_slot: u32,
    pub shelved: bool,
    scope: [u8; 32],
    /// Its prompt has been moved out, into `tokens`.
    spec: JobSpec,
    /// The positions whose logits are still owed as `PromptToken`s.
    unscored: std::ops::Range<usize>,
    /// The job ends when it has this many tokens, and this is why.
    limit: (usize, Finish),
    sampler: Sampler,
}

impl Sequence {
    /// A job that cannot run starts out finished. The KV pool holds `pool_tokens` tokens.
    pub fn new(job: Job, vocab: usize, context: usize, pool_tokens: usize) -> Self {
        let Job { id, scope, owner, mut spec } = job;
        let tokens = std::mem::take(&mut spec.prompt);
        let sampler = Sampler::new(std::mem::take(&mut spec.sampling), &tokens);
        let known = tokens.iter().all(|&token| (token as usize) < vocab);
        let phase = if !(known && (1..=context).contains(&tokens.len()) && sampler.is_valid(vocab))
        {
            Phase::Finished(Finish::Failed)
        } else if tokens.len() > pool_tokens {
            Phase::Finished(Finish::TooLarge)
        } else {
            Phase::New
        };
        // The last token chosen needs no KV.
        let limit = match (tokens.len() + spec.max_tokens as usize).min(context) {
            wanted if wanted > pool_tokens + 1 => (pool_tokens + 1, Finish::OverQuota),
            wanted => (wanted, Finish::Length),
        };
        let mut sequence = Self {
            id,
            owner,
            chunk: None,
            first_request: 0,
            request_ahead: None,
            displaced: false,
            phase,
            was_restored: false,
            computed: 0,
            blocks: Vec::new(),
            keys: Vec::new(),
            mask: None,
            logits_slot: 0,
            shelved: false,
            scope,
            unscored: 0..if spec.score_prompt { tokens.len().saturating_sub(1) } else { 0 },
            limit,
            spec,
            tokens,
            sampler,
        };
        sequence.name_blocks();
        sequence
    }

    pub fn adapter(&self) -> Option<AdapterId> {
        self.spec.adapter
    }

    /// Tokens that have no KV yet.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.computed
    }

    pub fn is_decoding(&self) -> bool {
        self.phase == Phase::Started && self.pending() == 1
    }

    pub fn is_prefilling(&self) -> bool {
        self.phase == Phase::Started && self.pending() > 1
    }

    /// Whether its chunk reaches past its blocks.
    pub fn lacks_block(&self) -> bool {
        self.chunk
            .is_some_and(|chunk| self.blocks.len() * BLOCK_TOKENS < self.computed + chunk.rows)
    }

    /// Blocks still to be allocated for the tokens so far.
    pub fn blocks_needed(&self) -> usize {
        self.tokens.len().div_ceil(BLOCK_TOKENS) - self.blocks.len()
    }

    /// The first position whose logits are needed. All before it may come from the cache.
    pub fn first_output(&self) -> usize {
        if self.unscored.is_empty() { self.tokens.len() - 1 } else { self.unscored.start }
    }

    /// The next blocks, as far as a cache could supply them.
    pub fn reusable(&self) -> &[BlockKey] {
        let blocks = self.computed / BLOCK_TOKENS..self.first_output() / BLOCK_TOKENS;
        self.keys.get(blocks).unwrap_or_default()
    }

    /// What may have been sealed of the block that the next token falls in. A prompt's last token is
    /// always computed, so even a full block serves only as a tail there.
    pub fn next_tail(&self) -> Option<BlockKey> {
        let position = self.computed / BLOCK_TOKENS;
        let full = self.keys.get(position).filter(|_| self.reusable().is_empty());
        (self.computed < self.first_output())
            .then(|| full.copied().unwrap_or_else(|| self.tail_key(position)))
    }

    /// Takes that block, as far as its tokens are the job's. `sealed` is empty for a full one.
    pub fn append_tail(&mut self, block: u32, sealed: &[u8]) {
        let own = &self.tokens[self.computed..self.first_output()];
        let sealed = sealed.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes));
        let same = if sealed.len() == 0 {
            own.len()
        } else {
            sealed.zip(own).take_while(|(a, b)| a == *b).count()
        };
        self.blocks.push(block);
        self.computed += same.min(BLOCK_TOKENS - 1);
    }

    /// Offers the partial block that the job ends in, if a full one comes before it.
    pub fn publish_tail(&self, pool: &mut Blocks) {
        let position = self.computed / BLOCK_TOKENS;
        let tokens = &self.tokens[position * BLOCK_TOKENS..self.computed];
        if position > 0 && !tokens.is_empty() {
            pool.publish_tail(self.blocks[position], self.tail_key(position), tokens);
        }
    }

    /// A later prompt cannot know how long the tail is, so only its first token names it.
    fn tail_key(&self, position: usize) -> BlockKey {
        self.key(position, &self.tokens[position * BLOCK_TOKENS..][..1])
    }

    /// Skips ahead over blocks that the pool has.
    pub fn reuse(&mut self, pool: &mut Blocks) {
        while let Some(block) = self.reusable().first().and_then(|key| pool.find(key)) {
            let whole = self.computed / BLOCK_TOKENS;
            self.blocks.drain(whole..).for_each(|partial| pool.release(partial));
            self.append_full(block);
        }
    }

    pub fn append_full(&mut self, block: u32) {
        self.blocks.push(block);
        self.computed = self.blocks.len() * BLOCK_TOKENS;
    }

    /// From the end, so that eviction takes a block before its parent.
    pub fn release(&mut self, pool: &mut Blocks) {
        self.blocks.drain(..).rev().for_each(|block| pool.release(block));
        self.computed = 0;
        (self.chunk, self.request_ahead) = (None, None);
        self.shelved = false;
    }

    /// What to do with the logits that follow the token at `position`.
    pub fn action(&self, position: usize) -> Action<'_> {
        if self.unscored.contains(&position) {
            let alternatives = self.spec.logprobs.unwrap_or(0);
            Action::Score { token: self.tokens[position + 1], alternatives }
        } else if self.lacks_mask() {
            Action::Save(self.logits_slot)
        } else {
            let mask = self.mask.as_deref().filter(|_| self.spec.constrained);
            Action::Choose(self.sampler.choice(mask, self.spec.logprobs))
        }
    }

    /// What to do with the logits that follow the token now being chosen, if that is known already.
    pub fn action_ahead(&self) -> Option<Action<'_>> {
        let is_plain = self.is_decoding() && self.chunk.is_some() && !self.spec.constrained;
        self.sampler.choice_ahead(self.spec.logprobs).filter(|_| is_plain).map(Action::Choose)
    }

    /// Whether the token now being chosen is its last.
    pub fn is_ending(&self) -> bool {
        self.tokens.len() + 1 >= self.limit.0
    }

    fn lacks_mask(&self) -> bool {
        self.spec.constrained && self.mask.is_none()
    }

    /// Takes the backend's answer to `action`.
    pub fn take(&mut self, position: usize, answer: Option<sampling::Scored>) -> Option<Event> {
        if self.phase != Phase::Started {
            return None;
        }
        let answer = answer.map(|sampling::Scored { token, logprob, alternatives }| Scored {
            token,
            logprob,
            alternatives,
        });
        if self.unscored.contains(&position) {
            self.unscored.start += 1;
            return self.or_fail(answer).map(Event::PromptToken);
        }
        if self.tokens.len() >= self.limit.0 {
            self.phase = Phase::Finished(self.limit.1);
            return None;
        }
        self.shelved = self.lacks_mask();
        if self.shelved {
            return None;
        }
        self.mask = None;
        let scored = self.or_fail(answer)?;
        self.sampler.accept(scored.token);
        self.tokens.push(scored.token);
        self.name_blocks();
        if self.spec.stop_tokens.contains(&scored.token) {
            self.phase = Phase::Finished(Finish::Stop);
        } else if self.tokens.len() == self.limit.0 {
            self.phase = Phase::Finished(self.limit.1);
        }
        Some(Event::Token(scored))
    }

    fn or_fail<T>(&mut self, value: Option<T>) -> Option<T> {
        if value.is_none() {
            self.phase = Phase::Finished(Finish::Failed);
        }
        value
    }

    fn name_blocks(&mut self) {
        for tokens in self.tokens.chunks_exact(BLOCK_TOKENS).skip(self.keys.len()) {
            self.keys.push(self.key(self.keys.len(), tokens));
        }
    }

    fn key(&self, position: usize, tokens: &[u32]) -> BlockKey {
        let parent = self.keys[..position].last().map_or(self.scope, |key| key.digest);
        let mut hash = Context::new(&SHA256);
        hash.update(&parent);
        tokens.iter().for_each(|token| hash.update(&token.to_le_bytes()));
        let mut digest = [0; 32];
        digest.copy_from_slice(hash.finish().as_ref());
        BlockKey { scope: self.scope, position: position as u32, parent, digest }
    }
}
