//! A model's chat template, rendered as Transformers renders it.

mod printing;
pub mod python;
mod strftime;

use std::io::{self, Write};

use anchorite_wire::{
    chat::{CallFormat, ThinkFormat},
    model::ModelMetadata,
};
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value, json};

use crate::{
    ApiError, ModelError,
    limits::MAX_PROMPT_BYTES,
    tokenizer::named_tokens,
    tool_syntax::{TAGGED, ToolSyntax},
};

/// Instructions for one rendering. Real templates spend about 100 on a message.
const FUEL: u64 = 5_000_000;
const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

pub struct Template {
    environment: Environment<'static>,
    pub has_developer_role: bool,
    pub has_system_role: bool,
    pub switches_thinking: bool,
    /// It has Granite's switch, `thinking`.
    pub spells_thinking: bool,
    pub takes_effort: bool,
    pub cuts_thinking: bool,
    /// Whether the template itself presents tools and results.
    pub has_tools: bool,
    pub replays_calls: bool,
    pub tool_syntax: &'static ToolSyntax,
}

impl Template {
    /// `config` is `tokenizer_config.json`, whose templates count only where there is no file.
    pub fn load(model: &ModelMetadata, config: &Value) -> Result<Option<Self>, ModelError> {
        let file = model.chat_template.as_deref();
        let configured = &config["chat_template"];
        let named = |name: &str| {
            configured.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str()
        };
        let Some(source) = file.or(configured.as_str()).or_else(|| named(DEFAULT)) else {
            return Ok(None);
        };
        let for_tools =
            model.tool_template.as_deref().or(named(TOOL_USE).filter(|_| file.is_none()));

        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        python::install(&mut environment);
        for (name, token) in named_tokens(config) {
            environment.add_global(name.to_owned(), token);
        }
        for (name, source) in [(DEFAULT, Some(source)), (TOOL_USE, for_tools)] {
            if let Some(source) = source {
                let source = python::source(source);
                environment.add_template_owned(name, source).map_err(ModelError::Template)?;
            }
        }
        let mut template = Self {
            environment,
            has_developer_role: source.contains("'developer'") || source.contains("\"developer\""),
            has_system_role: true,
            takes_effort: source.contains("reasoning_effort"),
            switches_thinking: source.contains("enable_thinking"),
            cuts_thinking: source.contains("split('</think>')"),
            spells_thinking: model.conventions.thinking == ThinkFormat::Granite
                && source.contains("<response>"),
            has_tools: false,
            replays_calls: false,
            tool_syntax: &TAGGED,
        };
        template.has_system_role = template.prints_system_messages();
        if let Some(found) = template.own_tool_syntax(&model.conventions.calls) {
            template.has_tools = true;
            (template.tool_syntax, template.replays_calls) = found;
        }
        Ok(Some(template))
    }

    /// Renders a sample conversation, to see whether the template presents tools, in which of
    /// the family's formats, and whether it replays calls.
    fn own_tool_syntax(&self, formats: &[CallFormat]) -> Option<(&'static ToolSyntax, bool)> {
        let (name, argument, id) = ("sample_tool", "sample_argument", "c00000000");
        let properties = json!({"a": {"type": "string", "description": "A"}});
        let parameters = json!({"type": "object", "properties": properties, "required": ["a"]});
        let tool = json!({"name": name, "description": "B", "parameters": parameters});
        let function = json!({"name": name, "arguments": {"a": argument}});
        let call = json!({"id": id, "type": "function", "function": function});
        let messages = json!([
            {"role": "user", "content": "C"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "D", "tool_call_id": id},
        ]);
        let render = |tools: Value| {
            let variables = Map::from_iter([
                ("messages".into(), messages.clone()),
                ("tools".into(), tools),
                ("add_generation_prompt".into(), true.into()),
            ]);
            self.render(variables, 0, "").ok()
        };
        let prompt = render(json!([{"type": "function", "function": tool}]))?;
        if render(Value::Null).as_ref() == Some(&prompt) {
            return None;
        }
        let replays = prompt.contains(argument);
        let fits = |it: &&ToolSyntax| {
            if replays { it.is_called_in(&prompt, name) } else { it.is_taught_in(&prompt) }
        };
        Some((formats.iter().copied().map(ToolSyntax::of).find(fits)?, replays))
    }

    /// Some templates refuse a system message, and some drop it.
    fn prints_system_messages(&self) -> bool {
        let text = "sample_instructions";
        let messages =
            json!([{"role": "system", "content": text}, {"role": "user", "content": "A"}]);
        let variables =
            Map::from_iter([("messages".into(), messages), ("tools".into(), Value::Null)]);
        self.render(variables, 0, "").is_ok_and(|prompt| prompt.contains(text))
    }

    pub fn render(
        &self,
        mut variables: Map<String, Value>,
        now: u64,
        field: &str,
    ) -> Result<String, ApiError> {
        let with_tools = variables.get("tools").is_some_and(Value::is_array);
        let template = self.environment.get_template(if with_tools { TOOL_USE } else { DEFAULT });
        let template = template.or_else(|_| self.environment.get_template(DEFAULT));
        let template = template.map_err(|error| refusal(&error, "", field))?;
        variables.insert(strftime::NOW.into(), now.into());
        let mut output = Bounded(Vec::new());
        match template.render_captured_to(printing::from_json(variables.into()), &mut output) {
            Ok(_) => Ok(String::from_utf8_lossy(&output.0).into_owned()),
            Err(error) => Err(refusal(&error, template.source(), field)),
        }
    }
}

fn refusal(error: &Error, source: &str, field: &str) -> ApiError {
    let complaint = match (error.kind(), error.detail()) {
        (ErrorKind::WriteFailure, _) => {
            return ApiError::over_limit(field, MAX_PROMPT_BYTES, "bytes once rendered");
        }
        (ErrorKind::OutOfFuel, _) => "take this model's chat template too long".into(),
        // Words that stand in the template are the model's, not the tenant's.
        (_, Some(words)) if source.contains(words) => {
            format!("were refused by this model's chat template: {}", words.trim_end_matches('.'))
        }
        _ => "do not fit this model's chat template".into(),
    };
    ApiError::invalid(field, &complaint)
}

/// A template can repeat its input, as Mistral's does the tools.
struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_PROMPT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
