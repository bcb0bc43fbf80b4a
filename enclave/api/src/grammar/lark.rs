//! The grammar of a whole answer, in llguidance's dialect of Lark.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::Value;

use crate::{
    reply::{Framing, HarmonyTokens, spelled},
    request::{Chat, ToolChoice},
    tool_syntax::ToolSyntax,
};

/// A grammar as it is written.
#[derive(Default)]
pub struct Lark {
    rules: Vec<String>,
    schemas: Vec<Value>,
}

pub fn quote(text: &str) -> String {
    Value::from(text).to_string()
}

pub fn one_of(options: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(options).join(" | "))
}

impl Lark {
    /// Adds a rule, and returns its name.
    pub fn rule(&mut self, body: &str) -> String {
        let name = format!("rule{}", self.rules.len());
        self.rules.push(format!("{name}: {body}"));
        name
    }

    /// Adds rules that have their own names, once.
    pub fn define(&mut self, rules: String) {
        if !self.rules.contains(&rules) {
            self.rules.push(rules);
        }
    }

    /// The shortest text that fits `terminals`.
    pub fn lazy(&mut self, name: &str, terminals: &str) -> String {
        let upper = name.to_uppercase();
        self.define(format!("{upper}: {terminals}\n{name}[lazy]: {upper}"));
        name.into()
    }

    /// JSON that meets this schema.
    pub fn json(&mut self, schema: Value) -> String {
        let known = self.schemas.iter().position(|known| *known == schema);
        let index = known.unwrap_or(self.schemas.len());
        self.schemas.extend(known.is_none().then_some(schema));
        format!("@json{index}")
    }

    /// `calls` has each tool that may be called, and the rule for its arguments.
    pub fn finish(
        mut self,
        chat: &Chat,
        syntax: &ToolSyntax,
        framing: &Framing,
        calls: &[(&str, String)],
        format: Option<&Value>,
    ) -> TopLevelGrammar {
        // Answers start with a blank line after thinking, and with a space in SentencePiece.
        self.define("GAP: /[ \\n]{1,2}/\nTEXT: /(?s:.)+/".into());
        let text = match format {
            Some(format) => format!("GAP? {}", self.json(format.clone())),
            None => "TEXT?".into(),
        };
        let start = match framing {
            Framing::Harmony(reader) => self.harmony(chat, reader.tokens, calls, &text),
            Framing::Spelled(_) => {
                let [open, close, answer, end] = spelled::TAGS.map(quote);
                let thought = self.lazy("thought", &format!("GAP? {open} TEXT? {close}"));
                format!("({thought} (GAP? {answer})?)? {text} (GAP? {end})?")
            }
            Framing::Plain if calls.is_empty() || syntax.openers.is_empty() => text,
            Framing::Plain => self.text_or_calls(chat, syntax, calls, text),
        };
        let mut top =
            TopLevelGrammar::from_lark(format!("start: {start}\n{}", self.rules.join("\n")));
        top.grammars.extend(self.schemas.into_iter().enumerate().map(|(index, schema)| {
            let name = Some(format!("json{index}"));
            GrammarWithLexer { name, json_schema: Some(schema), lark_grammar: None }
        }));
        top
    }

    fn text_or_calls(
        &mut self,
        chat: &Chat,
        syntax: &ToolSyntax,
        calls: &[(&str, String)],
        text: String,
    ) -> String {
        let call = |(name, arguments): &(&str, String)| {
            format!("{} {arguments}", quote(&format!("{name}{}", syntax.between)))
        };
        let call = self.rule(&one_of(calls.iter().map(call)));
        let several = chat.parallel_calls && !matches!(chat.tool_choice, ToolChoice::Named(_));
        let more = syntax.next.filter(|_| several).map(|next| format!("({} {call})*", quote(next)));
        let calls = self.rule(&format!("{call} {} CLOSE", more.unwrap_or_default()));
        // Otherwise a model that only wants a new line would be forced into another call.
        self.define(format!(r"CLOSE: {} /\n{{0,2}}/", quote(syntax.close)));

        let auto = chat.tool_choice == ToolChoice::Auto;
        let free_text = auto && chat.format.is_none();
        let mut answers = Vec::new();
        for (index, (opener, lead)) in syntax.openers(auto && !free_text).into_iter().enumerate() {
            let before = if free_text && syntax.after_text { "TEXT?" } else { "GAP?" };
            let open = self.lazy(&format!("open{index}"), &format!("{before} {}", quote(opener)));
            let lead =
                if lead.is_empty() { String::new() } else { format!("\" \"? {}", quote(lead)) };
            answers.push(format!("{open} {lead} {calls}"));
        }
        // A lazy opener wins over free text as soon as it is complete.
        one_of(answers.into_iter().chain(auto.then_some(text)))
    }

    /// Messages of analysis, and then the final one or a call. The prompt has opened the first.
    fn harmony(
        &mut self,
        chat: &Chat,
        tokens: HarmonyTokens,
        calls: &[(&str, String)],
        text: &str,
    ) -> String {
        let HarmonyTokens { start, channel, constrain, message, end } = tokens;
        let [start, channel, constrain, message, end] =
            [start, channel, constrain, message, end].map(|token| format!("<[{token}]>"));
        let aside = |name: &str| {
            format!(r#"({channel} "{name}" {message} TEXT? {end} {start} "assistant")"#)
        };
        let body = self.rule(&format!(r#"(" "? {constrain} "json"i | " json")? {message}"#));
        let call = |(name, arguments): &(&str, String)| {
            let (to, commentary) =
                (quote(&format!(" to=functions.{name}")), format!(r#"{channel} "commentary""#));
            format!("({commentary} {to} | {to} {commentary}) {body} {arguments}")
        };
        let may_answer = calls.is_empty() || chat.tool_choice == ToolChoice::Auto;
        let answer = may_answer.then(|| format!(r#"{channel} "final" {body} {text}"#));
        let thoughts = (!chat.forbids_thinking()).then(|| aside("analysis") + "*");
        let preamble = (may_answer && chat.format.is_none()).then(|| aside("commentary") + "?");
        let last = one_of(calls.iter().map(call).chain(answer));
        Vec::from_iter([thoughts, preamble, Some(last)].into_iter().flatten()).join(" ")
    }
}
