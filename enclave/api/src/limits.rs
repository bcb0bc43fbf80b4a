//! What one request may hold. `docs/api.md` states the same numbers.

pub use anchorite_protocol::MAX_BODY_BYTES;

/// Arrays and objects inside each other.
pub const MAX_NESTING: usize = 64;
/// JSON values in a body, those inside replayed tool arguments included.
pub const MAX_VALUES: usize = 300_000;
pub const MAX_MESSAGES: usize = 4096;
pub const MAX_TOOLS: usize = 128;
pub const MAX_NAME_BYTES: usize = 128;
pub const MAX_STOPS: usize = 64;
pub const MAX_STOP_BYTES: usize = 1024;
pub const MAX_LOGIT_BIASES: usize = 1024;
pub const MAX_TOP_LOGPROBS: u8 = 20;
pub const MAX_SALT_BYTES: usize = 1024;
/// Prompts times `n`.
pub const MAX_CHOICES: usize = 128;
/// Tokens held for all choices together: prompts, and log probabilities with their alternatives.
pub const MAX_HELD_TOKENS: usize = 4_000_000;
/// Texts to embed, or documents to rerank.
pub const MAX_INPUTS: usize = 2048;
/// Their tokens together.
pub const MAX_INPUT_TOKENS: usize = 1_000_000;
/// A prompt as the chat template renders it.
pub const MAX_PROMPT_BYTES: usize = 2 * MAX_BODY_BYTES;

/// JSON values in all schemas of a request.
pub const MAX_SCHEMA_VALUES: usize = 30_000;
/// The nesting of a schema plus that of everything it refers to.
pub const MAX_SCHEMA_NESTING: usize = 512;
pub const MAX_EXPANDED_SCHEMA_BYTES: usize = 1 << 20;
/// Properties of one object.
pub const MAX_PROPERTIES: usize = 500;
/// `minLength`, `minItems` and their like.
pub const MAX_SCHEMA_COUNT: usize = 1_000_000;
/// Patterns in all schemas of a request, and their bytes.
pub const MAX_PATTERNS: usize = 256;
pub const MAX_PATTERN_BYTES: usize = 16 << 10;
pub const MAX_PATTERN_PROPERTIES: usize = 8;
/// Patterns that one string must meet together.
pub const MAX_JOINT_PATTERNS: usize = 6;
