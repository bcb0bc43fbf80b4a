//! How each model family writes a tool call. The grammar enforces this and the reply reads it.

use anchorite_wire::chat::CallFormat;
use serde_json::Value;

use crate::template::python::dumps;

/// How a call's arguments are written.
#[derive(Clone, Copy, PartialEq)]
pub enum Notation {
    Json,
    Gemma,
    Parameters,
}

/// A call is `opener`, its lead, the name, `between`, the arguments and `close`.
pub struct ToolSyntax {
    /// Each text that opens the first call, with its lead: what follows, up to the name.
    pub openers: &'static [(&'static str, &'static str)],
    /// What stands just before each name, and nowhere else since the last call.
    pub before_name: &'static str,
    /// From the end of the name to the arguments.
    pub between: &'static str,
    /// From the end of one call's arguments to the next call's name, if there can be several.
    pub next: Option<&'static str>,
    /// What follows the last call's arguments.
    pub close: &'static str,
    /// Whether calls may follow text, rather than only be the whole answer.
    pub after_text: bool,
    /// The template refuses call ids that are not nine letters or digits.
    pub short_ids: bool,
    pub notation: Notation,
    /// Its own control tokens, whose text the grammar and the reply must see.
    pub marks: &'static [&'static str],
    /// The tokens with which the model hands over to a tool.
    pub stops: &'static [&'static str],
}

/// Qwen and Hermes. Also taught, by a system message, to models whose template has no tools.
pub const TAGGED: ToolSyntax = ToolSyntax {
    openers: &[("<tool_call>", "\n{\"name\": \"")],
    between: "\", \"arguments\": ",
    next: Some("}\n</tool_call>\n<tool_call>\n{\"name\": \""),
    close: "}\n</tool_call>",
    after_text: true,
    short_ids: false,
    before_name: "\"name\": \"",
    notation: Notation::Json,
    marks: &[],
    stops: &[],
};

const LLAMA: ToolSyntax = ToolSyntax {
    openers: &[("{\"name\": \"", ""), ("<|python_tag|>", "{\"name\": \"")],
    between: "\", \"parameters\": ",
    next: None,
    close: "}",
    after_text: false,
    ..TAGGED
};

const MISTRAL: ToolSyntax = ToolSyntax {
    openers: &[("[TOOL_CALLS]", "[{\"name\": \"")],
    between: "\", \"arguments\": ",
    next: Some("}, {\"name\": \""),
    close: "}]",
    short_ids: true,
    ..TAGGED
};

/// Granite 3 also writes its opener without the bars, as plain text.
const GRANITE: ToolSyntax = ToolSyntax {
    openers: &[("<|tool_call|>", "[{\"name\": \""), ("<tool_call>", "[{\"name\": \"")],
    short_ids: false,
    marks: &["<|tool_call|>"],
    ..MISTRAL
};

const PARAMETERS: ToolSyntax = ToolSyntax {
    openers: &[("<tool_call>", "\n<function=")],
    before_name: "<function=",
    between: ">\n",
    next: Some("</function>\n</tool_call>\n<tool_call>\n<function="),
    close: "</function>\n</tool_call>",
    notation: Notation::Parameters,
    ..TAGGED
};

const GEMMA: ToolSyntax = ToolSyntax {
    openers: &[("<|tool_call>", "call:")],
    before_name: "call:",
    between: "",
    next: Some("<tool_call|><|tool_call>call:"),
    close: "<tool_call|>",
    notation: Notation::Gemma,
    marks: &["<|tool_call>", "<tool_call|>", crate::reply::GEMMA_QUOTE],
    stops: &["<|tool_response>", "<turn|>"],
    ..TAGGED
};

/// A call is a message, and so has its grammar and its reader among Harmony's.
const HARMONY: ToolSyntax =
    ToolSyntax { openers: &[], stops: &["<|call|>", "<|return|>"], ..TAGGED };

impl ToolSyntax {
    pub fn of(format: CallFormat) -> &'static Self {
        match format {
            CallFormat::Tagged => &TAGGED,
            CallFormat::Mistral => &MISTRAL,
            CallFormat::Llama => &LLAMA,
            CallFormat::Granite => &GRANITE,
            CallFormat::Parameters => &PARAMETERS,
            CallFormat::Gemma => &GEMMA,
            CallFormat::Harmony => &HARMONY,
        }
    }

    /// Whether `prompt` holds a call of the tool `name` in this syntax.
    pub fn is_called_in(&self, prompt: &str, name: &str) -> bool {
        let without_blanks = |text: &str| text.replace(char::is_whitespace, "");
        let mut calls =
            self.openers.iter().map(|(opener, lead)| [opener, lead, name, self.between].concat());
        let as_message =
            self.openers.is_empty() && prompt.contains(&format!("to=functions.{name}"));
        as_message || calls.any(|call| without_blanks(prompt).contains(&without_blanks(&call)))
    }

    /// For a template that replays no calls: whether its `prompt` tells the model to use this tag.
    pub fn is_taught_in(&self, prompt: &str) -> bool {
        self.notation == Notation::Json
            && self.openers(true).first().is_some_and(|(tag, _)| prompt.contains(tag))
    }

    /// Calls in the shape that templates take, as the model wrote them. Only for JSON.
    pub fn write(&self, calls: &[Value]) -> String {
        let (opener, lead) = self.openers.first().copied().unwrap_or_default();
        let call = |call: &Value| {
            let function = &call["function"];
            [
                function["name"].as_str().unwrap_or_default(),
                self.between,
                &dumps(&function["arguments"]),
            ]
            .concat()
        };
        let anew = [self.close, "\n", opener, lead].concat();
        let calls = Vec::from_iter(calls.iter().map(call)).join(self.next.unwrap_or(&anew));
        [opener, lead, &calls, self.close].concat()
    }

    /// The openers to look for. Beside a JSON answer, one that is itself JSON would be ambiguous.
    pub fn openers(&self, beside_json: bool) -> Vec<(&'static str, &'static str)> {
        let clear = |(opener, _): &(&str, &str)| !(beside_json && opener.starts_with('{'));
        self.openers.iter().copied().filter(clear).collect()
    }
}
