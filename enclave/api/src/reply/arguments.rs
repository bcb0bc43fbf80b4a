//! Turns a call's arguments into JSON as they arrive. The grammar has already fixed their syntax.

use std::{collections::HashMap, sync::Arc};

use serde_json::Value;

use super::text::Search;
use crate::json::Nesting;

pub const GEMMA_QUOTE: &str = "<|\"|>";
pub const PARAMETER_END: &str = "\n</parameter>\n";

/// The parameters that hold bare text, by their tool's name and their own, and whether each may
/// be null instead.
pub type TextParameters = HashMap<(String, String), bool>;

pub struct Arguments {
    /// Of the JSON that has come out.
    nesting: Nesting,
    /// What cannot be written as JSON until more has come.
    held: String,
    /// In bare text, the search for its end.
    text: Option<Search>,
    source: Source,
}

pub enum Source {
    Json,
    Gemma,
    /// `parameter` is the last one that was opened, and `is_open` whether its value is still to end.
    Parameters {
        tool: String,
        texts: Arc<TextParameters>,
        parameter: Option<String>,
        is_open: bool,
    },
}

impl Arguments {
    pub fn new(source: Source) -> Self {
        Self { nesting: Nesting::default(), held: String::new(), text: None, source }
    }

    /// Adds to `json`, and returns whether the arguments are whole.
    pub fn push(&mut self, c: char, json: &mut String) -> bool {
        let start = json.len();
        match (&mut self.text, &self.source) {
            (Some(search), source) => {
                let end = if matches!(source, Source::Gemma) { GEMMA_QUOTE } else { PARAMETER_END };
                let found = search.push(c.encode_utf8(&mut [0; 4]), &[end]);
                let quoted = Value::from(found.before).to_string();
                json.push_str(&quoted[1..quoted.len() - usize::from(found.rest.is_none())]);
                self.text.take_if(|_| found.rest.is_some());
            }
            (None, Source::Gemma) if !self.nesting.in_string => self.push_gemma(c, json),
            (None, Source::Parameters { .. }) => self.push_parameters(c, json),
            (None, _) => json.push(c),
        }
        for byte in json[start..].bytes() {
            self.nesting.push(byte);
        }
        json.len() > start && self.nesting.depth == 0
    }

    fn open_text(&mut self, json: &mut String) {
        json.push('"');
        self.held.clear();
        self.text = Some(Search::default());
    }

    fn push_gemma(&mut self, c: char, json: &mut String) {
        if self.held.starts_with('<') || !"{}[],:\"".contains(c) {
            self.held.push(c);
            if self.held == GEMMA_QUOTE {
                self.open_text(json);
            }
            return;
        }
        let word = std::mem::take(&mut self.held);
        let is_key = c == ':' && !word.is_empty();
        json.push_str(&if is_key { Value::from(word).to_string() } else { word });
        json.push(c);
    }

    fn push_parameters(&mut self, c: char, json: &mut String) {
        let Source::Parameters { tool, texts, parameter, is_open } = &mut self.source else {
            return;
        };
        self.held.push(c);
        let kind = |name: &str| texts.get(&(tool.clone(), name.to_owned())).copied();
        if *is_open {
            let Some(value) = self.held.strip_suffix(PARAMETER_END) else { return };
            match (value, parameter.as_deref().and_then(kind)) {
                ("None", _) => json.push_str("null"),
                (_, Some(_)) => json.push_str(&Value::from(value).to_string()),
                ("True" | "False", None) => json.push_str(&value.to_lowercase()),
                (_, None) => json.push_str(value),
            }
            *is_open = false;
        } else if self.held == "{" {
            json.push(c);
            self.source = Source::Json;
        } else if self.held == "</" {
            json.push_str(if parameter.is_some() { "}" } else { "{}" });
        } else if let Some(name) =
            self.held.strip_prefix("<parameter=").and_then(|it| it.strip_suffix(">\n"))
        {
            let before = if parameter.replace(name.into()).is_some() { ", " } else { "{" };
            json.push_str(&format!("{before}{}: ", Value::from(name)));
            // Text that cannot be null goes out as it comes.
            *is_open = kind(name) != Some(false);
            if !*is_open {
                self.open_text(json);
            }
        } else {
            return;
        }
        self.held.clear();
    }
}
