//! Separates tool calls from text as an answer arrives. The grammar has already fixed their
//! syntax, so this only finds where each part starts.

use super::CallDelta;
use super::text::Search;
use crate::json::Nesting;
use crate::tool_syntax::ToolSyntax;

pub struct CallReader {
    openers: Vec<&'static str>,
    between: &'static str,
    /// Whether an opener counts after other text.
    after_text: bool,
    state: State,
    count: usize,
}

enum State {
    /// No call has begun, and one still may. Blank space is held, since it may lead up to a call.
    Text {
        search: Search,
        blank: String,
    },
    /// No call can begin any more.
    OnlyText,
    /// All since the opener or the previous arguments.
    Name(String),
    Arguments(Nesting),
}

impl CallReader {
    pub fn new(syntax: &ToolSyntax, beside_json: bool) -> Self {
        Self {
            openers: syntax.openers(beside_json).into_iter().map(|(opener, _)| opener).collect(),
            between: syntax.between,
            after_text: syntax.after_text && !beside_json,
            state: State::Text { search: Search::default(), blank: String::new() },
            count: 0,
        }
    }

    /// Adds to `calls`, and returns the part of `text` that is content.
    pub fn push(&mut self, text: &str, calls: &mut Vec<CallDelta>) -> String {
        let State::Text { search, blank } = &mut self.state else {
            if let State::OnlyText = self.state {
                return text.to_owned();
            }
            text.chars().for_each(|c| self.push_call(c, calls));
            return String::new();
        };
        let found = search.push(text, &self.openers);
        let words = found.before.trim_end_matches([' ', '\n']);
        let mut content = String::new();
        if !words.is_empty() {
            content = std::mem::take(blank) + words;
        }
        blank.push_str(&found.before[words.len()..]);
        // The grammar allows two blanks before an opener that must come first.
        if !self.after_text && (!words.is_empty() || blank.len() > 2) {
            return content + &self.flush() + &found.rest.unwrap_or_default();
        }
        if let Some(rest) = found.rest {
            self.state = State::Name(String::new());
            self.push(&rest, calls);
        }
        content
    }

    fn push_call(&mut self, c: char, calls: &mut Vec<CallDelta>) {
        match &mut self.state {
            State::Name(head) => {
                head.push(c);
                if let Some(name) = head.strip_suffix(self.between) {
                    let name = name.rsplit('"').next().map(str::to_owned);
                    calls.push(CallDelta { index: self.count, name, arguments: String::new() });
                    self.count += 1;
                    self.state = State::Arguments(Nesting::default());
                }
            }
            State::Arguments(nesting) => {
                match calls.last_mut() {
                    Some(call) => call.arguments.push(c),
                    None => {
                        let index = self.count - 1;
                        calls.push(CallDelta { index, name: None, arguments: c.into() });
                    }
                }
                nesting.push(u8::try_from(c).unwrap_or(u8::MAX));
                if nesting.depth == 0 {
                    self.state = State::Name(String::new());
                }
            }
            State::Text { .. } | State::OnlyText => {}
        }
    }

    /// Returns text that was held back for a call that never began.
    pub fn flush(&mut self) -> String {
        let State::Text { search, blank } = &mut self.state else { return String::new() };
        let held = std::mem::take(blank) + &search.flush();
        self.state = State::OnlyText;
        held
    }

    pub fn is_holding(&self) -> bool {
        matches!(&self.state, State::Text { search, blank } if !search.is_empty() || !blank.is_empty())
    }

    pub fn in_calls(&self) -> bool {
        matches!(self.state, State::Name(_) | State::Arguments(_))
    }

    pub fn count(&self) -> usize {
        self.count
    }
}
