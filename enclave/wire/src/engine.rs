//! Between a cell and its engine. Only token ids and KV bytes cross; text and keys stay behind.
//!
//! Messages that hold tenant data have no `Debug`, so that none can reach a log.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::frame::Message;

/// Tokens in one KV block.
pub const BLOCK_TOKENS: usize = 16;
/// The largest KV block of any model that loads.
pub const MAX_BLOCK_BYTES: usize = 16 << 20;

/// A block, and if it is a tail its tokens.
pub const MAX_PAYLOAD_BYTES: usize = MAX_BLOCK_BYTES + 4 * BLOCK_TOKENS;

/// Names one sequence. The cell counts them up, so a lower one is older.
pub type JobId = u64;

#[derive(Serialize, Deserialize)]
pub enum ToEngine {
    Generate(Box<Job>),
    /// The tokens that a constrained job may choose next: bit `t % 32` of word `t / 32`.
    Mask {
        job: JobId,
        allowed: Vec<u32>,
    },
    /// Ends a job at once. The engine may still send events for it.
    Cancel(JobId),
    /// Answers `Want` with its next block, as the payload.
    Restored(JobId),
    /// No more blocks are coming for this job; the engine computes the rest.
    RestoreEnded(JobId),
    /// The payload is the next piece of a packed adapter. One is sent whole before another begins.
    Adapter(u64),
    /// Any job that still has it fails.
    EraseAdapter(u64),
}

#[derive(Serialize, Deserialize)]
pub enum FromEngine {
    /// The prompt's blocks that the engine lacks, in order. The job waits for `RestoreEnded`,
    /// which always follows; other jobs go on. If some came, it asks once more, for a tail.
    Want {
        job: JobId,
        blocks: Vec<BlockKey>,
        /// What one would take to compute instead, if that may be faster.
        computing: Option<Duration>,
    },
    Progress {
        job: JobId,
        event: Event,
    },
    /// A block for the cell to seal, as the payload. Sent at most once for each computed
    /// block, when no job holds it any more. A tail, which is not full, is followed by its tokens.
    Export(BlockKey),
    /// No job is left, and every block has been exported. Counts the jobs received so far, so
    /// that the cell can tell whether one crossed this message.
    Idle {
        jobs: u64,
    },
}

impl Message for ToEngine {
    const MAX_HEAD: usize = 8 << 20;
    const MAX_PAYLOAD: usize = MAX_PAYLOAD_BYTES;
}

impl Message for FromEngine {
    const MAX_HEAD: usize = 8 << 20;
    const MAX_PAYLOAD: usize = MAX_PAYLOAD_BYTES;
}

/// One sequence to generate.
#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    /// Blocks are reused only within one scope.
    pub scope: [u8; 32],
    pub owner: Owner,
    pub spec: JobSpec,
}

/// An engine shares its work among users, and each user's part among that user's requests.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Owner {
    pub user: u64,
    pub request: u64,
}

/// What a request asks of one sequence.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    pub prompt: Vec<u32>,
    /// May be 0, to score a prompt.
    pub max_tokens: u32,
    /// Choosing one of these ends the job, after its `Token` event.
    pub stop_tokens: Vec<u32>,
    pub sampling: Sampling,
    /// Report log probabilities, with this many alternatives each.
    pub logprobs: Option<u8>,
    /// Report them for the prompt too, which bypasses the cache.
    pub score_prompt: bool,
    /// Wait for a `Mask` before choosing each token.
    pub constrained: bool,
    /// For a model that gives a vector and no tokens. Only the prompt counts beside it.
    pub encoding: Option<Encoding>,
    /// One that the engine has been sent.
    pub adapter: Option<u64>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Encoding {
    /// For each token, which text of a pair it is from.
    pub token_types: Vec<u8>,
    pub pooling: Pooling,
}

/// How the states of an input's tokens become one vector.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Pooling {
    First,
    Last,
    Mean,
    Max,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    pub top_p: f32,
    /// 0 is no limit.
    pub top_k: u32,
    pub min_p: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// 1 is none.
    pub repetition_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            logit_bias: Vec::new(),
            seed: 0,
        }
    }
}

/// A job's events: `Started`, any `PromptToken`s, any `Token`s or one `Vector`, and always one
/// `Finished`.
#[derive(Clone, Serialize, Deserialize)]
pub enum Event {
    /// The job is admitted, and this much of its prompt needs no computing.
    Started {
        cached_tokens: u32,
    },
    /// Each token of a scored prompt but the first.
    PromptToken(Scored),
    Token(Scored),
    /// An embedding before it is normalised, or a cross-encoder's one logit.
    Vector(Vec<f32>),
    Finished(Finish),
}

/// A token, with log probabilities from the model's own logits if the job asked for them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Scored {
    pub token: u32,
    pub logprob: Option<f32>,
    pub alternatives: Vec<(u32, f32)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Finish {
    Stop,
    /// `max_tokens`, or the end of the context.
    Length,
    /// The reply has filled all the KV memory that the tenant may have.
    OverQuota,
    Cancelled,
    /// The prompt alone needs more KV memory than the tenant may have.
    TooLarge,
    /// The job was malformed, or the model gave no number to sample from.
    Failed,
}

/// Where a block stands in its sequence. Sealing authenticates every field.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockKey {
    pub scope: [u8; 32],
    /// Counted in blocks from the start of the sequence.
    pub position: u32,
    /// The digest of the block before, or the scope.
    pub parent: [u8; 32],
    /// SHA-256 over the parent and this block's tokens, or for a tail only its first token.
    pub digest: [u8; 32],
}
