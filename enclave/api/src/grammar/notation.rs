//! Grammars for the arguments of models that write them otherwise than as JSON.
//!
//! These hold a model to types, names and enums. A strict tool whose schema says more than its
//! notation's grammar can is held to JSON instead, which the reply reads too.

use serde_json::{Map, Value, json};

use super::lark::{Lark, one_of, quote};
use crate::{
    reply::{GEMMA_QUOTE, PARAMETER_END, TextParameters},
    schema,
};

/// Schemas to visit for one tool, with each `$ref` followed. It also bounds the recursion.
const FUEL: usize = 400;
const MAX_DEPTH: usize = 24;
const ANNOTATIONS: &str = "title description default examples deprecated readOnly writeOnly \
                           $schema $id $comment $defs definitions x-guidance";

pub struct Writer<'a> {
    lark: &'a mut Lark,
    root: &'a Value,
    strict: bool,
    fuel: usize,
}

/// One property of an object.
struct Member<'a> {
    name: &'a str,
    schema: &'a Value,
    is_required: bool,
}

impl<'a> Writer<'a> {
    pub fn new(lark: &'a mut Lark, root: &'a Value, strict: bool) -> Self {
        Self { lark, root, strict, fuel: FUEL }
    }

    /// `{key:value,…}`, with the keys bare and sorted, and with strings between Gemma's quotes.
    pub fn gemma(mut self) -> Option<String> {
        self.gemma_object(self.root, 0)
    }

    /// A `<parameter=…>` for each property. Adds those that hold bare text to `texts`.
    pub fn parameters(mut self, tool: &str, texts: &mut TextParameters) -> Option<String> {
        let (end, mut parts) = (quote(PARAMETER_END), Vec::new());
        for Member { name, schema, is_required } in self.members(self.root)? {
            let (own, is_nullable) = self.without_null(schema);
            let value = if let Some(options) = self.string_options(own) {
                texts.insert((tool.into(), name.into()), is_nullable);
                let options = options.iter().chain(if is_nullable { &["None"][..] } else { &[] });
                match options
                    .clone()
                    .any(|it| format!("{it}{PARAMETER_END}").find(PARAMETER_END) < Some(it.len()))
                {
                    true => return None,
                    false => one_of(options.map(|it| quote(&format!("{it}{PARAMETER_END}")))),
                }
            } else if own["type"] == "string" && self.says_only(own, &["type"]) {
                texts.insert((tool.into(), name.into()), is_nullable);
                self.lark.lazy("bare", &format!("TEXT? {end}"))
            } else {
                // The template prints these as Python does.
                let is_boolean = own["type"] == "boolean" && self.says_only(own, &["type"]);
                let words = [("True", is_boolean), ("False", is_boolean), ("None", is_nullable)];
                let words =
                    words.into_iter().filter(|(_, fits)| *fits).map(|(word, _)| quote(word));
                format!("{} {end}", one_of(words.chain([self.json(schema)?])))
            };
            let open = quote(&format!("<parameter={name}>\n"));
            parts.push(format!("({open} {value}){}", if is_required { "" } else { "?" }));
        }
        Some(parts.join(" "))
    }

    /// Whether the grammar for these keywords is all that the schema needs.
    fn says_only(&self, schema: &Value, keywords: &[&str]) -> bool {
        let is_known = |key: &String| {
            keywords.iter().copied().chain(ANNOTATIONS.split(' ')).any(|it| it == key)
        };
        !self.strict || schema.as_object().into_iter().flat_map(Map::keys).all(is_known)
    }

    /// `None` unless the object has a closed list of properties, with plain names.
    fn members(&self, schema: &'a Value) -> Option<Vec<Member<'a>>> {
        let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
        let properties = schema["properties"].as_object()?;
        let is_plain = |name: &String| {
            !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-.$@".contains(c))
        };
        let fits = self
            .says_only(schema, &["type", "properties", "required", "additionalProperties"])
            && schema
                .get("additionalProperties")
                .map_or(!properties.is_empty(), |more| *more == false)
            && properties.keys().all(is_plain)
            && required
                .iter()
                .all(|name| name.as_str().is_some_and(|it| properties.contains_key(it)));
        let member = |(name, schema): (&'a String, _)| Member {
            name,
            schema,
            is_required: required.iter().any(|it| it == name),
        };
        fits.then(|| properties.iter().map(member).collect())
    }

    fn string_options<'s>(&self, schema: &'s Value) -> Option<Vec<&'s str>> {
        let options = schema["enum"].as_array().filter(|it| !it.is_empty())?;
        let fits = self.says_only(schema, &["type", "enum"])
            && schema.get("type").is_none_or(|it| it == "string");
        options.iter().map(Value::as_str).collect::<Option<_>>().filter(|_| fits)
    }

    /// Reads an optional type, as Pydantic and Zod write one.
    fn without_null(&self, schema: &'a Value) -> (&'a Value, bool) {
        static STRING: std::sync::LazyLock<Value> =
            std::sync::LazyLock::new(|| json!({"type": "string"}));
        match schema["anyOf"].as_array().map(Vec::as_slice) {
            Some([own, null])
                if *null == json!({"type": "null"}) && self.says_only(schema, &["anyOf"]) =>
            {
                (own, true)
            }
            _ if schema["type"] == json!(["string", "null"])
                && self.says_only(schema, &["type"]) =>
            {
                (&STRING, true)
            }
            _ => (schema, false),
        }
    }

    /// A part of the schema as JSON. A reference in it still finds the root's definitions.
    fn json(&mut self, schema: &Value) -> Option<String> {
        let (mut own, text) =
            (schema.as_object().cloned().or((*schema == true).then(Map::new))?, schema.to_string());
        let references = text.matches(r#""$ref":"#).count();
        let to_definitions = text.matches(r##""$ref":"#/$defs/"##).count();
        (references == to_definitions).then_some(())?;
        if references > 0 {
            // Each copy is compiled anew.
            self.fuel = self.fuel.checked_sub(FUEL / 8)?;
            own.insert("$defs".into(), self.root["$defs"].clone());
        }
        own.insert("x-guidance".into(), self.root["x-guidance"].clone());
        Some(self.lark.json(own.into()))
    }

    fn gemma_value(&mut self, schema: &'a Value, depth: usize) -> Option<String> {
        self.fuel = self.fuel.checked_sub(1).filter(|_| depth < MAX_DEPTH)?;
        if let Some(options) = self.string_options(schema) {
            let quoted = |text: &&str| {
                (!text.contains("<|")).then(|| quote(&format!("{GEMMA_QUOTE}{text}{GEMMA_QUOTE}")))
            };
            return options.iter().map(quoted).collect::<Option<Vec<_>>>().map(one_of);
        }
        if let Some(reference) =
            schema["$ref"].as_str().filter(|_| self.says_only(schema, &["$ref"]))
        {
            return self.gemma_value(schema::target(self.root, reference)?, depth + 1);
        }
        let options = match (&schema["anyOf"], &schema["type"]) {
            (Value::Array(options), _) if self.says_only(schema, &["anyOf"]) => {
                options.iter().map(|it| self.gemma_value(it, depth + 1)).collect()
            }
            (_, Value::Array(kinds)) => {
                kinds.iter().map(|kind| self.gemma_typed(schema, kind, depth)).collect()
            }
            (_, kind) => self.gemma_typed(schema, kind, depth).map(|only| vec![only]),
        };
        options.map(one_of)
    }

    fn gemma_typed(&mut self, schema: &'a Value, kind: &Value, depth: usize) -> Option<String> {
        match kind.as_str() {
            Some("object") => self.gemma_object(schema, depth),
            Some("array") if self.says_only(schema, &["type", "items"]) => {
                let item = self.gemma_value(&schema["items"], depth + 1)?;
                let item = self.lark.rule(&item);
                Some(format!(r#""[" ({item} ("," {item})*)? "]""#))
            }
            Some("string") if self.says_only(schema, &["type"]) => Some(self.gemma_any("quoted")),
            // Both notations write these alike.
            Some("number" | "integer" | "boolean" | "null") => {
                let mut own = schema.clone();
                own["type"] = kind.clone();
                self.json(&own)
            }
            None if *schema != false && self.says_only(schema, &[]) => Some(self.gemma_any("any")),
            _ => None,
        }
    }

    fn gemma_object(&mut self, schema: &'a Value, depth: usize) -> Option<String> {
        let Some(mut members) = self.members(schema) else {
            return self.says_only(schema, &["type"]).then(|| self.gemma_any("any_object"));
        };
        members.sort_by_key(|member| member.name.to_lowercase());
        // What may follow the opening brace, and what may follow a member, from the last one back.
        let (mut first, mut later) = (r#""}""#.to_owned(), r#""}""#.to_owned());
        for Member { name, schema, is_required } in members.into_iter().rev() {
            let value = self.gemma_value(schema, depth + 1)?;
            let from_here =
                self.lark.rule(&format!("{} {value} {later}", quote(&format!("{name}:"))));
            let or =
                |skipped: &str| if is_required { String::new() } else { format!(" | {skipped}") };
            first = self.lark.rule(&format!("{from_here}{}", or(&first)));
            later = self.lark.rule(&format!(r#""," {from_here}{}"#, or(&later)));
        }
        Some(format!(r#""{{" {first}"#))
    }

    /// Defines the rules for values of no particular schema, and returns one of them.
    fn gemma_any(&mut self, rule: &str) -> String {
        let mark = quote(GEMMA_QUOTE);
        self.lark.lazy("quoted", &format!("{mark} TEXT? {mark}"));
        self.lark.define(
            r#"any: quoted | any_object | "[" (any ("," any)*)? "]" | NUMBER | "true" | "false" | "null"
any_object: "{" (KEY any ("," KEY any)*)? "}"
KEY: /[\w.$@-]+:/
NUMBER: /-?(0|[1-9][0-9]{0,18})(\.[0-9]{1,18})?([eE][+-]?[0-9]{1,2})?/"#
                .into(),
        );
        rule.into()
    }
}
