//! One choice's tokens, sorted into thinking, text and tool calls.

use anchorite_wire::engine::Scored;

use super::{
    CallReader, Delta, FinishReason, Framing, Score, Thinking,
    harmony::Piece,
    text::{Search, Utf8},
};
use crate::Model;

pub struct Choice {
    pub delta: Delta,
    framing: Framing,
    calls: Option<CallReader>,
    utf8: Utf8,
    stops: Search,
    /// Scores of text that is held back, each with its length in bytes.
    held_scores: Vec<(Score, usize)>,
    /// Characters so far, for the offsets of scores.
    offset: usize,
    lead: Lead,
    /// Line breaks that are dropped if the thinking ends with them.
    held_breaks: usize,
    has_thought: bool,
    /// What is still to come of the label that follows the opening token.
    label: &'static str,
    has_spoken: bool,
}

/// What to drop from the start of the text.
#[derive(Clone, Copy, PartialEq)]
enum Lead {
    Nothing,
    OneSpace,
    Blanks,
}

impl Choice {
    /// `is_json` and `pads_first_word` each give a reason to drop leading space.
    pub fn new(
        framing: Framing,
        calls: Option<CallReader>,
        is_json: bool,
        pads_first_word: bool,
    ) -> Self {
        Self {
            delta: Delta::default(),
            framing,
            calls,
            utf8: Utf8::default(),
            stops: Search::default(),
            held_scores: Vec::new(),
            offset: 0,
            lead: match (is_json, pads_first_word) {
                (true, _) => Lead::Blanks,
                (false, true) => Lead::OneSpace,
                (false, false) => Lead::Nothing,
            },
            held_breaks: 0,
            has_thought: false,
            label: "",
            has_spoken: false,
        }
    }

    /// Takes a token of an echoed prompt, whose text the caller supplies.
    pub fn score_prompt(&mut self, scored: Scored, bytes: &[u8]) {
        let score = self.score(scored, bytes);
        self.delta.scores.push(score);
    }

    fn score(&mut self, scored: Scored, bytes: &[u8]) -> Score {
        let score = Score { scored, offset: self.offset };
        self.offset += bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
        score
    }

    /// Puts the prompt's text before the completion's.
    pub fn echo(&mut self, prompt: &str) {
        self.delta.content.push_str(prompt);
        self.offset = prompt.chars().count();
    }

    pub fn think(&mut self, token: u32, model: &Model) {
        let text = match model.think_tokens {
            Some(tokens) if token == tokens.open || token == tokens.close => self.utf8.flush(),
            _ => self.utf8.push(&model.visible_bytes(token)),
        };
        match self.label.strip_prefix(&text) {
            Some(rest) => self.label = rest,
            None => {
                let label = std::mem::take(&mut self.label);
                self.write_thought(text.strip_prefix(label).unwrap_or(&text));
            }
        }
        if let Some(tokens) = model.think_tokens.filter(|it| it.open == token && !self.has_thought)
        {
            self.label = tokens.label;
        }
        self.lead = Lead::Blanks;
    }

    /// Whether the framing took the last token for thinking.
    pub fn is_thinking(&self) -> bool {
        self.framing.is_thinking()
    }

    /// Deals with a token that Harmony makes no part of the answer, or returns false.
    fn take_aside(&mut self, token: u32, bytes: &[u8], model: &Model) -> bool {
        let Framing::Harmony(harmony) = &mut self.framing else { return false };
        match harmony.step(token, bytes) {
            Piece::Answer => return false,
            Piece::Thought => self.think(token, model),
            // A message that ends within a character must not spoil the next.
            Piece::Header => drop(self.utf8.flush()),
            Piece::Opening { is_thought: true } => self.held_breaks = self.held_breaks.max(2),
            Piece::Opening { is_thought: false } => {
                if std::mem::replace(&mut self.has_spoken, true) {
                    self.calls.as_mut().map(CallReader::flush);
                    self.write("\n\n", &[]);
                }
            }
            Piece::Call(name) => {
                self.delta.content.push_str(&self.stops.flush());
                self.calls
                    .iter_mut()
                    .for_each(|calls| calls.begin(name.clone(), &mut self.delta.calls));
            }
        }
        true
    }

    fn write_thought(&mut self, text: &str) {
        let words = text.trim_end_matches('\n');
        if !words.is_empty() {
            if self.has_thought {
                self.delta.reasoning.extend(std::iter::repeat_n('\n', self.held_breaks));
            }
            let leading = if self.has_thought { &[][..] } else { &['\n'] };
            self.delta.reasoning.push_str(words.trim_start_matches(leading));
            (self.has_thought, self.held_breaks) = (true, 0);
        }
        self.held_breaks += text.len() - words.len();
    }

    /// Takes a token of the answer, and returns whether it completed a stop string.
    pub fn answer(&mut self, scored: Scored, stops: &[String], model: &Model) -> bool {
        let bytes = model.visible_bytes(scored.token);
        if self.take_aside(scored.token, &bytes, model) {
            return false;
        }
        let mut text = self.utf8.push(&bytes);
        if let Framing::Spelled(spelled) = &mut self.framing {
            let (was_thinking, thought) = (spelled.is_thinking(), spelled.push(&text));
            text = thought.1;
            self.write_thought(&thought.0);
            if was_thinking && text.is_empty() {
                self.lead = Lead::Blanks;
                return false;
            }
        }
        if scored.logprob.is_some() {
            let score = self.score(scored, &bytes);
            self.held_scores.push((score, bytes.len()));
        }
        let mut text = self.drop_lead(&text).to_owned();
        let mut holding = !self.utf8.is_empty();
        if let Some(calls) = &mut self.calls {
            text = calls.push(&text, &mut self.delta.calls);
            holding |= calls.is_holding();
            if calls.in_calls() {
                // No text follows a call, so nothing can complete a stop string any more.
                let stopped = self.write(&text, stops);
                self.delta.content.push_str(&self.stops.flush());
                self.held_scores.clear();
                return stopped;
            }
        }
        let stopped = self.write(&text, stops);
        if !holding && self.stops.is_empty() {
            self.release_scores();
        }
        stopped
    }

    fn drop_lead<'t>(&mut self, text: &'t str) -> &'t str {
        let rest = match self.lead {
            Lead::Nothing => text,
            Lead::OneSpace => text.strip_prefix(' ').unwrap_or(text),
            Lead::Blanks => text.trim_start_matches([' ', '\n']),
        };
        if !rest.is_empty() || (self.lead == Lead::OneSpace && !text.is_empty()) {
            self.lead = Lead::Nothing;
        }
        rest
    }

    fn write(&mut self, text: &str, stops: &[String]) -> bool {
        let found = self.stops.push(text, stops);
        self.delta.content.push_str(&found.before);
        let Some(cut) = found.rest else { return false };
        self.delta.stop_string = stops.iter().find(|stop| cut.starts_with(*stop)).cloned();
        // Tokens that lie wholly in the stop string would give it away.
        let mut cut = cut.len();
        while let Some((_, length)) = self.held_scores.pop_if(|(_, length)| *length <= cut) {
            cut -= length;
        }
        self.release_scores();
        true
    }

    fn release_scores(&mut self) {
        self.delta.scores.extend(self.held_scores.drain(..).map(|(score, _)| score));
    }

    /// Releases all that is held back, at the end of the tokens.
    pub fn finish(&mut self, reason: FinishReason, thinking: Thinking, stops: &[String]) {
        let cut_character = self.utf8.flush();
        let mut rest = self.calls.as_mut().map(CallReader::flush).unwrap_or_default();
        if let Framing::Spelled(spelled) = &mut self.framing {
            let (thought, answer) = spelled.flush();
            self.write_thought(&thought);
            rest += &answer;
        }
        match thinking {
            Thinking::Now(_) => self.delta.reasoning.push_str(&cut_character),
            _ if self.is_thinking() => self.delta.reasoning.push_str(&cut_character),
            _ if self.calls.as_ref().is_some_and(CallReader::in_calls) => {}
            _ => rest.push_str(&cut_character),
        }
        let stopped = self.write(&rest, stops);
        self.delta.content.push_str(&self.stops.flush());
        self.release_scores();
        self.delta.finish_reason = Some(match reason {
            FinishReason::StopToken if self.has_calls() => FinishReason::ToolCalls,
            _ if stopped => FinishReason::StopString,
            reason => reason,
        });
    }

    fn has_calls(&self) -> bool {
        self.calls.as_ref().is_some_and(|calls| calls.count() > 0)
    }
}
