//! Holds a reply to a JSON Schema or to the syntax of tool calls, token by token.

mod lark;
mod notation;

use std::sync::Arc;

use llguidance::{
    Matcher, ParserFactory,
    api::{ParserLimits, TopLevelGrammar},
    earley::SlicedBiasComputer,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::{Value, json};

use self::{lark::Lark, notation::Writer};
use crate::{
    ApiError, Model,
    reply::{Framing, TextParameters, Thinking},
    request::{Chat, FieldNames, Tool, ToolChoice},
    schema::{self, SchemaBudget, Strictness},
    tool_syntax::{Notation, ToolSyntax},
};

/// All that may stand between two JSON tokens, so that a model cannot loop on whitespace.
const JSON_SPACE: &str = r" |\n[ \t]{0,20}";

/// The state that all grammars of a model share.
fn shared_factory(model: &Model) -> Result<&ParserFactory, ApiError> {
    model.grammars.get_or_init(|| factory(model)).as_ref().ok_or_else(|| {
        ApiError::new(500, "model_error", "This model's tokenizer cannot follow a grammar.")
    })
}

fn factory(model: &Model) -> Option<ParserFactory> {
    let spell = |token| match model.visible_bytes(token) {
        bytes if bytes.is_empty() || model.stop_tokens.contains(&token) => {
            [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{token}>").as_bytes()].concat()
        }
        // This byte is never UTF-8, and llguidance would take it for the start of a control token.
        bytes if bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) => Vec::new(),
        bytes => bytes,
    };
    let words: Vec<_> = (0..model.vocab_size).map(spell).collect();
    let info = TokRxInfo::new(model.vocab_size, *model.stop_tokens.first()?);
    let trie = TokTrie::from(&info, &words).with_eos_tokens(&model.stop_tokens);
    drop(words);
    // With an approximate tokenizer no token is forced: the model picks how to spell fixed text.
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let slices = SlicedBiasComputer::general_slices();
    let mut factory = ParserFactory::new(&tokens, Default::default(), &slices).ok()?;
    *factory.quiet().limits_mut() = ParserLimits {
        verbose_errors: false,
        max_lexer_states: 50_000,
        // llguidance numbers symbols in 16 bits, and panics when they run out.
        max_grammar_size: 60_000,
        ..Default::default()
    };
    Some(factory)
}

/// One choice's place in its grammar.
#[derive(Clone)]
pub struct Constraint {
    matcher: Matcher,
    /// The field to blame if the grammar proves too costly.
    field: &'static str,
    pub texts: Arc<TextParameters>,
}

impl Constraint {
    /// `None` if the request leaves the answer free.
    pub fn new(
        chat: &Chat,
        syntax: &ToolSyntax,
        framing: &Framing,
        model: &Model,
        fields: FieldNames,
    ) -> Result<Option<Self>, ApiError> {
        if chat.format.is_none() && chat.tools.is_empty() {
            return Ok(None);
        }
        let mut budget = SchemaBudget::default();
        let format = chat
            .format
            .clone()
            .map(|format| budget.admit(format, fields.format, Strictness::Strict));
        let (format, keyword) = format.transpose()?.unzip();
        let options = json!({"whitespace_pattern": JSON_SPACE});
        let format = format.map(|format| with_options(format, options));
        let factory = shared_factory(model)?;
        let compile = |grammar| Matcher::new(factory.create_parser(grammar).inspect_err(no_panic));
        let compiles =
            |schema: &Value| !compile(TopLevelGrammar::from_json_schema(schema.clone())).is_error();

        let mut callable = Vec::new();
        for (index, tool) in chat.tools.iter().enumerate() {
            if !matches!(chat.tool_choice, ToolChoice::Named(named) if named != index) {
                callable.push((tool, arguments(tool, &mut budget, compiles)?));
            }
        }
        let field = if callable.is_empty() { fields.format } else { fields.tools };
        let build = |notation, callable: &[_]| {
            let (top, texts) =
                grammar(chat, (syntax, notation), framing, callable, format.as_ref());
            (compile(top), texts)
        };
        let (mut matcher, mut texts) = build(syntax.notation, &callable);
        if matcher.is_error() && syntax.notation != Notation::Json {
            (matcher, texts) = build(Notation::Json, &callable);
        }
        if matcher.is_error() && callable.iter().any(|(tool, _)| !tool.strict) {
            // Each tool fits, but not all of them together.
            for (_, schema) in callable.iter_mut().filter(|(tool, _)| !tool.strict) {
                *schema = any_arguments();
            }
            (matcher, texts) = build(syntax.notation, &callable);
        }
        if matcher.is_error() {
            let format_fails = callable.is_empty() || format.is_some_and(|one| !compiles(&one));
            return Err(match format_fails {
                true => refusal(fields.format, keyword.flatten()),
                false => unenforceable(fields.tools),
            });
        }
        Ok(Some(Self { matcher, field, texts: texts.into() }))
    }

    /// The tokens that may come next. Thinking is free, but cannot end the reply.
    pub fn mask(&mut self, thinking: Thinking, model: &Model) -> Result<Vec<u32>, ApiError> {
        let mut mask = match thinking {
            Thinking::Now(_) => {
                let trie = shared_factory(model)?.tok_env().tok_trie();
                let mut all = trie.alloc_token_set();
                all.set_all(true);
                model.stop_tokens.iter().for_each(|&token| all.disallow_token(token));
                all
            }
            _ => self
                .matcher
                .compute_mask_or_eos()
                .inspect_err(no_panic)
                .map_err(|_| unenforceable(self.field))?,
        };
        if let Thinking::May(tokens) = thinking {
            mask.allow_token(tokens.open);
        }
        let mut words = mask.as_slice().to_vec();
        words.resize(model.vocab_size.div_ceil(32) as usize, 0);
        if let (Some(last), spare @ 1..) = (words.last_mut(), model.vocab_size % 32) {
            *last &= (1 << spare) - 1;
        }
        Ok(words)
    }

    pub fn advance(&mut self, token: u32) -> Result<(), ApiError> {
        self.matcher
            .consume_token(token)
            .inspect_err(no_panic)
            .map_err(|_| unenforceable(self.field))
    }
}

/// llguidance turns its panics into errors. Tests must see them.
fn no_panic(error: &impl ToString) {
    debug_assert!(!error.to_string().starts_with("panic"), "{}", error.to_string());
}

/// llguidance's own message may quote the schema, so it is not passed on.
fn unenforceable(field: &str) -> ApiError {
    let complaint = "holds a schema that cannot be enforced: it is malformed, impossible to meet, \
                     too costly, or uses an unsupported keyword";
    ApiError::about("invalid_schema", field, complaint)
}

fn refusal(field: &str, keyword: Option<&'static str>) -> ApiError {
    let Some(keyword) = keyword else { return unenforceable(field) };
    let complaint = format!("holds a schema whose `{keyword}` cannot be enforced as it is written");
    ApiError::about("invalid_schema", field, &complaint)
}

/// The schema that a tool's arguments are held to. Unless the tool is strict, what cannot be
/// enforced is left to the model.
fn arguments(
    tool: &Tool,
    budget: &mut SchemaBudget,
    compiles: impl Fn(&Value) -> bool,
) -> Result<Value, ApiError> {
    let field = &tool.parameters_field;
    let strictness = if tool.strict { Strictness::Strict } else { Strictness::Lenient };
    let checked = budget.admit(schema::arguments(tool.parameters), field, strictness).and_then(
        |(schema, keyword)| {
            let schema = with_options(schema, argument_options(tool.strict));
            if compiles(&schema) {
                return Ok(schema);
            }
            budget.charge_failure();
            Err(refusal(field, keyword))
        },
    );
    match checked {
        Ok(schema) => Ok(schema),
        Err(error) if tool.strict => Err(error),
        Err(_) => Ok(any_arguments()),
    }
}

fn any_arguments() -> Value {
    with_options(json!({"type": "object"}), argument_options(true))
}

/// Arguments stay on one line, as templates replay them.
fn argument_options(strict: bool) -> Value {
    json!({
        "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?",
        "lenient": !strict, "coerce_one_of": !strict,
    })
}

/// Replaces any options that the tenant's schema gives llguidance.
fn with_options(mut schema: Value, options: Value) -> Value {
    if let Some(keys) = schema.as_object_mut() {
        keys.insert("x-guidance".into(), options);
    }
    schema
}

/// Also returns which parameters it lets the model write as bare text.
fn grammar(
    chat: &Chat,
    (syntax, notation): (&ToolSyntax, Notation),
    framing: &Framing,
    callable: &[(&Tool, Value)],
    format: Option<&Value>,
) -> (TopLevelGrammar, TextParameters) {
    let (mut lark, mut texts, mut calls) = (Lark::default(), TextParameters::new(), Vec::new());
    for (tool, schema) in callable {
        let writer = Writer::new(&mut lark, schema, tool.strict);
        let own = match notation {
            Notation::Json => None,
            Notation::Gemma => writer.gemma(),
            Notation::Parameters => writer.parameters(tool.name, &mut texts),
        };
        let end = if syntax.notation == Notation::Parameters { r#" "\n""# } else { "" };
        calls.push((tool.name, own.unwrap_or_else(|| lark.json(schema.clone()) + end)));
    }
    (lark.finish(chat, syntax, framing, &calls, format), texts)
}
