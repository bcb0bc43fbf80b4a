//! Separates tool calls from text as an answer arrives. The grammar has already fixed their
//! syntax, so this only finds where each part starts.

use std::sync::Arc;

use super::{
    CallDelta, TextParameters,
    arguments::{Arguments, Source},
    text::Search,
};
use crate::tool_syntax::{Notation, ToolSyntax};

pub struct CallReader {
    openers: Vec<&'static str>,
    syntax: &'static ToolSyntax,
    texts: Arc<TextParameters>,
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
    Arguments(Arguments),
}

impl CallReader {
    pub fn new(syntax: &'static ToolSyntax, texts: Arc<TextParameters>, beside_json: bool) -> Self {
        Self {
            openers: syntax.openers(beside_json).into_iter().map(|(opener, _)| opener).collect(),
            syntax,
            texts,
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

    /// What follows is this tool's arguments.
    pub fn begin(&mut self, name: String, calls: &mut Vec<CallDelta>) {
        self.state = State::Arguments(Arguments::new(match self.syntax.notation {
            Notation::Json => Source::Json,
            Notation::Gemma => Source::Gemma,
            Notation::Parameters => Source::Parameters {
                tool: name.clone(),
                texts: self.texts.clone(),
                parameter: None,
                is_open: false,
            },
        }));
        calls.push(CallDelta { index: self.count, name: Some(name), arguments: String::new() });
        self.count += 1;
    }

    fn push_call(&mut self, c: char, calls: &mut Vec<CallDelta>) {
        match &mut self.state {
            State::Name(head) => {
                head.push(c);
                // With nothing between them, the arguments' own brace ends the name.
                let is_bare = self.syntax.between.is_empty();
                let named = head.strip_suffix(if is_bare { "{" } else { self.syntax.between });
                if let Some((_, name)) = named.and_then(|it| it.split_once(self.syntax.before_name))
                {
                    let name = name.to_owned();
                    self.begin(name, calls);
                    if is_bare {
                        self.push_call(c, calls);
                    }
                }
            }
            State::Arguments(arguments) => {
                let mut json = String::new();
                if arguments.push(c, &mut json) {
                    self.state = State::Name(String::new());
                }
                match calls.last_mut() {
                    Some(call) => call.arguments.push_str(&json),
                    None if json.is_empty() => {}
                    None => {
                        calls.push(CallDelta { index: self.count - 1, name: None, arguments: json })
                    }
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
