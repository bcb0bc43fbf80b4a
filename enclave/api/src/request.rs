//! What a client asks for, in no dialect's words. It borrows from the parsed body, and has been
//! checked against the limits.

use std::borrow::Cow;

use anchorite_wire::engine::Sampling;
use serde_json::Value;

pub struct Request<'a> {
    pub input: Input<'a>,
    pub options: Options,
    pub fields: FieldNames,
}

pub enum Input<'a> {
    /// A conversation, for the model's chat template.
    Chat(Chat<'a>),
    /// Texts to continue as they are.
    Prompts(Vec<RawPrompt<'a>>),
}

/// What the dialect calls the parts of a request, so that a later error can name them.
#[derive(Clone, Copy)]
pub struct FieldNames {
    pub input: &'static str,
    pub choices: &'static str,
    pub max_tokens: &'static str,
    pub format: &'static str,
    pub tools: &'static str,
}

pub struct Options {
    pub choices_per_prompt: usize,
    pub max_tokens: u32,
    pub sampling: Sampling,
    pub stops: Vec<String>,
    pub stop_tokens: Vec<u32>,
    /// Whether to report log probabilities, and for how many other tokens.
    pub logprobs: Option<u8>,
    /// Whether the reply starts with its prompt.
    pub echo: bool,
    pub stream: bool,
    pub cache_salt: Option<String>,
    /// Narrows the cache scope, as the salt does.
    pub end_user: Option<String>,
}

pub enum RawPrompt<'a> {
    Text(&'a str),
    Tokens(Vec<u32>),
}

pub struct Chat<'a> {
    pub messages: Vec<Message<'a>>,
    /// Empty if the model may call none.
    pub tools: Vec<Tool<'a>>,
    pub tool_choice: ToolChoice,
    pub parallel_calls: bool,
    /// The schema that the answer must meet.
    pub format: Option<Value>,
    pub think_switch: Option<ThinkSwitch>,
    /// Whether the reply goes on from the last message, which is the assistant's.
    pub continues: bool,
}

impl Chat<'_> {
    /// Whether the request itself says so, and not only its dialect's default.
    pub fn forbids_thinking(&self) -> bool {
        self.think_switch.as_ref().is_some_and(|switch| !switch.on && switch.field.is_some())
    }
}

/// Turns thinking on or off.
pub struct ThinkSwitch {
    pub on: bool,
    /// For a template that takes one.
    pub effort: Option<&'static str>,
    /// The field that asked for it. `None` is a dialect's default, which a model may be unable to follow.
    pub field: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

pub struct Message<'a> {
    pub role: Role,
    pub content: String,
    pub name: Option<&'a str>,
    pub reasoning: Option<String>,
    pub calls: Vec<Call<'a>>,
    /// The call that a tool's message answers.
    pub call_id: Option<&'a str>,
}

impl Message<'_> {
    pub fn new(role: Role, content: String) -> Self {
        Self { role, content, name: None, reasoning: None, calls: Vec::new(), call_id: None }
    }
}

pub struct Call<'a> {
    pub id: &'a str,
    pub name: &'a str,
    pub arguments: Value,
}

pub struct Tool<'a> {
    /// In the shape that chat templates expect: `{"type": "function", "function": {..}}`. Templates
    /// print it key by key, so a dialect with that shape passes it on as it was sent.
    pub definition: Cow<'a, Value>,
    pub name: &'a str,
    pub parameters: Option<&'a Value>,
    /// Where the request gave them, for errors.
    pub parameters_field: String,
    pub strict: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ToolChoice {
    None,
    Auto,
    Required,
    /// An index into the tools.
    Named(usize),
}
