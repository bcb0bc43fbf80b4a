//! How each model family writes a tool call. The grammar enforces this and the reply reads it.

/// A call is `opener`, its lead, the name, `between`, the arguments and `close`.
pub struct ToolSyntax {
    /// Each text that opens the first call, with its lead: what follows, up to the name.
    pub openers: &'static [(&'static str, &'static str)],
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
}

/// Qwen and Hermes. Also taught, by a system message, to models whose template has no tools.
pub const TAGGED: ToolSyntax = ToolSyntax {
    openers: &[("<tool_call>", "\n{\"name\": \"")],
    between: "\", \"arguments\": ",
    next: Some("}\n</tool_call>\n<tool_call>\n{\"name\": \""),
    close: "}\n</tool_call>",
    after_text: true,
    short_ids: false,
};

const LLAMA: ToolSyntax = ToolSyntax {
    openers: &[("{\"name\": \"", ""), ("<|python_tag|>", "{\"name\": \"")],
    between: "\", \"parameters\": ",
    next: None,
    close: "}",
    after_text: false,
    short_ids: false,
};

const MISTRAL: ToolSyntax = ToolSyntax {
    openers: &[("[TOOL_CALLS]", "[{\"name\": \"")],
    between: "\", \"arguments\": ",
    next: Some("}, {\"name\": \""),
    close: "}]",
    after_text: true,
    short_ids: true,
};

const ALL: [&ToolSyntax; 3] = [&TAGGED, &MISTRAL, &LLAMA];

impl ToolSyntax {
    /// The syntax in which `prompt` holds a call of the tool `name`, if it is one that we read.
    pub fn of_call(prompt: &str, name: &str) -> Option<&'static Self> {
        let without_blanks = |text: &str| text.replace(char::is_whitespace, "");
        let prompt = without_blanks(prompt);
        ALL.into_iter().find(|syntax| {
            let mut calls = syntax
                .openers
                .iter()
                .map(|(opener, lead)| [opener, lead, name, syntax.between].concat());
            calls.any(|call| prompt.contains(&without_blanks(&call)))
        })
    }

    /// For a template that replays no calls: the syntax whose tag its `prompt` tells the model to use.
    pub fn of_instructions(prompt: &str) -> Option<&'static Self> {
        ALL.into_iter()
            .find(|syntax| syntax.openers(true).iter().any(|(tag, _)| prompt.contains(tag)))
    }

    /// The openers to look for. Beside a JSON answer, one that is itself JSON would be ambiguous.
    pub fn openers(&self, beside_json: bool) -> Vec<(&'static str, &'static str)> {
        let clear = |(opener, _): &(&str, &str)| !(beside_json && opener.starts_with('{'));
        self.openers.iter().copied().filter(clear).collect()
    }
}
