//! A reply in no dialect's words, and how the engine's tokens become one.

mod arguments;
mod calls;
mod choice;
mod harmony;
pub mod spelled;
mod text;
mod thinking;

pub use self::{
    arguments::{GEMMA_QUOTE, PARAMETER_END, TextParameters},
    calls::CallReader,
    choice::Choice,
    harmony::{Harmony, HarmonyTokens},
    thinking::{Framing, ThinkTokens, Thinking},
};

use anchorite_wire::engine::Scored;

/// A step of a streamed reply.
pub enum Event {
    /// The engine has taken up this choice.
    Started {
        choice: usize,
        /// So far, which for one choice is all of the prompt's.
        usage: Usage,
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
#[derive(Clone, Copy, Default)]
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
    /// The one that ended the reply.
    pub stop_string: Option<String>,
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

/// A stretch of a reply, for the dialects that send each as an item or a block of its own.
#[derive(Clone, PartialEq)]
pub enum Part {
    Reasoning,
    Text,
    Call { index: usize, name: String },
}

impl Delta {
    /// Each piece of text in order, with its part if that is another than the one before it.
    pub fn pieces(&self, mut open: Option<Part>) -> Vec<(Option<Part>, &str)> {
        let texts = [(Part::Reasoning, &self.reasoning), (Part::Text, &self.content)];
        let mut pieces = Vec::new();
        for (part, text) in texts.into_iter().filter(|(_, text)| !text.is_empty()) {
            let is_new = open.replace(part.clone()).as_ref() != Some(&part);
            pieces.push((is_new.then_some(part), &**text));
        }
        for CallDelta { index, name, arguments } in &self.calls {
            pieces.push((name.clone().map(|name| Part::Call { index: *index, name }), arguments));
        }
        pieces
    }

    pub fn is_empty(&self) -> bool {
        self.content.is_empty()
            && self.reasoning.is_empty()
            && self.calls.is_empty()
            && self.scores.is_empty()
            && self.finish_reason.is_none()
    }
}
