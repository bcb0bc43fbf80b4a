//! From the engine's tokens to what the client receives.

mod calls;
mod choice;
mod logprobs;
mod shape;
mod text;

pub use self::calls::CallReader;
pub use self::choice::{Choice, Thinking};
pub use self::shape::{Envelope, Usage};

use anchorite_wire::engine::Scored;

/// What a choice has produced and the client has not yet been sent: a chunk, or a whole reply.
#[derive(Default)]
pub struct Delta {
    pub content: String,
    pub reasoning: String,
    pub calls: Vec<CallDelta>,
    pub scores: Vec<Score>,
    pub finish_reason: Option<&'static str>,
}

pub struct CallDelta {
    pub index: usize,
    /// Only in a call's first delta.
    pub name: Option<String>,
    pub arguments: String,
}

pub struct Score {
    pub scored: Scored,
    /// In characters, from the start of the choice's text.
    pub offset: usize,
}

impl Delta {
    pub fn is_empty(&self) -> bool {
        self.content.is_empty()
            && self.reasoning.is_empty()
            && self.calls.is_empty()
            && self.scores.is_empty()
            && self.finish_reason.is_none()
    }
}
