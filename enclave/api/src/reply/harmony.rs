//! Harmony, gpt-oss's format: a reply is several messages, each with a header that names its channel.

use crate::tokenizer::Tokenizer;

#[derive(Clone, Copy)]
pub struct HarmonyTokens {
    pub start: u32,
    pub channel: u32,
    pub constrain: u32,
    pub message: u32,
    pub end: u32,
}

impl HarmonyTokens {
    pub fn of(tokenizer: &Tokenizer) -> Option<Self> {
        let id = |name| tokenizer.id(&format!("<|{name}|>"));
        let (start, channel, constrain) = (id("start")?, id("channel")?, id("constrain")?);
        Some(Self { start, channel, constrain, message: id("message")?, end: id("end")? })
    }
}

/// What one token is.
pub enum Piece {
    Header,
    /// The end of a header, with the tool that it calls.
    Call(String),
    /// The end of any other header.
    Opening {
        is_thought: bool,
    },
    Thought,
    /// Of text for the user, or of a call's arguments.
    Answer,
}

#[derive(Clone)]
pub struct Harmony {
    pub tokens: HarmonyTokens,
    has_tools: bool,
    /// `None` in a message's body.
    header: Option<Vec<u8>>,
    is_thought: bool,
}

impl Harmony {
    pub fn new(tokens: HarmonyTokens, has_tools: bool) -> Self {
        Self { tokens, has_tools, header: Some(Vec::new()), is_thought: false }
    }

    /// Only the control tokens count as such, and never text that spells one.
    pub fn step(&mut self, token: u32, bytes: &[u8]) -> Piece {
        let HarmonyTokens { start, message, end, .. } = self.tokens;
        match &mut self.header {
            _ if token == end || token == start => {
                (self.header, self.is_thought) = (Some(Vec::new()), false)
            }
            None => return if self.is_thought { Piece::Thought } else { Piece::Answer },
            Some(header) if token != message => {
                header.extend(if bytes.is_empty() { b" " } else { bytes })
            }
            Some(header) => {
                let header = String::from_utf8_lossy(header).into_owned();
                let recipient = header.split(' ').find_map(|word| word.strip_prefix("to="));
                self.header = None;
                if let Some(name) = recipient
                    .and_then(|it| it.strip_prefix("functions."))
                    .filter(|_| self.has_tools)
                {
                    return Piece::Call(name.into());
                }
                // A call of a tool that was never offered is not for the user either.
                self.is_thought =
                    recipient.is_some() || header.split(' ').any(|word| word == "analysis");
                return Piece::Opening { is_thought: self.is_thought };
            }
        }
        Piece::Header
    }

    pub fn is_thinking(&self) -> bool {
        self.is_thought
    }
}
