//! The ways in which a reply's thinking is told from its answer.

use super::{Harmony, spelled::Spelled};
use crate::tokenizer::Tokenizer;

/// The tokens around a reasoning model's thinking.
#[derive(Clone, Copy)]
pub struct ThinkTokens {
    pub open: u32,
    pub close: u32,
    /// What follows `open`, and is no part of the thought.
    pub label: &'static str,
}

impl ThinkTokens {
    pub fn of(tokenizer: &Tokenizer, [open, label, close]: [&'static str; 3]) -> Option<Self> {
        Some(Self { open: tokenizer.id(open)?, close: tokenizer.id(close)?, label })
    }
}

/// Thinking between two tokens. A grammar sees only what follows it.
#[derive(Clone, Copy)]
pub enum Thinking {
    /// The first token may open it.
    May(ThinkTokens),
    Now(ThinkTokens),
    No,
}

impl Thinking {
    /// Moves on by one token, and returns whether that token is part of the answer.
    pub fn step(&mut self, token: u32) -> bool {
        let was = *self;
        *self = match was {
            Self::May(tokens) if token == tokens.open => Self::Now(tokens),
            Self::Now(tokens) if token != tokens.close => was,
            _ => Self::No,
        };
        !matches!((was, *self), (Self::Now(_), _) | (_, Self::Now(_)))
    }
}

/// A structure over the whole reply, which holds its thinking. A grammar sees all of it.
#[derive(Clone)]
pub enum Framing {
    Plain,
    Spelled(Spelled),
    Harmony(Harmony),
}

impl Framing {
    pub fn is_thinking(&self) -> bool {
        match self {
            Self::Plain => false,
            Self::Spelled(reader) => reader.is_thinking(),
            Self::Harmony(reader) => reader.is_thinking(),
        }
    }
}
