//! A reply in no dialect's words, and how the engine's tokens become one.

mod calls;
mod choice;
mod text;

pub use self::calls::CallReader;
pub use self::choice::{Choice, Thinking};

use anchorite_wire::engine::Scored;

/// A step of a streamed reply.
pub enum Event {
    /// The engine has taken up this choice.
    Started {
        choice: usize,
    },
    Delta {
        choice: usize,
        delta: Delta,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum FinishReason {
    /// The model ended its turn, or gave one of the request's stop tokens.
    StopToken,
    StopString,
    Length,
    /// The model ended its turn after calling tools.
    ToolCalls,
}

/// Tokens, over all choices.
#[derive(Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
    pub reasoning: usize,
}

/// What a choice has produced and the client has not yet been sent: a chunk, or a whole reply.
#[derive(Default)]
pub struct Delta {
    pub content: String,
    pub reasoning: String,
    pub calls: Vec<CallDelta>,
    pub scores: Vec<Score>,
    pub finish_reason: Option<FinishReason>,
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
