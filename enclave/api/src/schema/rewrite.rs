//! Says in llguidance's keywords what Zod and Pydantic say in others. Whatever meets the new schema
//! meets the old one, except where a tool that is not strict loses a pattern.

use regex_syntax::hir::{Hir, Look, LookSet, literal::Extractor};
use serde_json::{Map, Value, json};

use super::{children, target};
use crate::limits::{MAX_PROPERTIES, MAX_SCHEMA_VALUES};

#[derive(Clone, Copy, PartialEq)]
pub enum Strictness {
    Strict,
    /// What cannot be enforced is left to the model.
    Lenient,
}

const FORMATS: &str = "date-time time date duration email hostname ipv4 ipv6 uuid uri";
const UNSUPPORTED: &str = "not propertyNames uniqueItems contains if dependentRequired dependentSchemas \
                           dependencies unevaluatedProperties unevaluatedItems $dynamicRef";
/// Patterns that look ahead, each with one that needs not: Zod's email and Pydantic's decimal.
const SUBSTITUTES: [(&str, &str); 2] = [
    (
        r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
        r"^([A-Za-z0-9_'+-]+\.)*[A-Za-z0-9_'+-]*[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$",
    ),
    (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", r"^[+-]?[0-9]+(\.[0-9]+)?$"),
];

type Keywords = Map<String, Value>;

/// Returns a keyword that is left and that the compiler may refuse.
pub fn rewrite(schema: &mut Value, strictness: Strictness) -> Option<&'static str> {
    let root = schema.clone();
    let mut rewriter = Rewriter {
        root: &root,
        strictness,
        spare_values: MAX_SCHEMA_VALUES,
        left: None,
        doubtful: None,
    };
    rewriter.schema(schema);
    rewriter.left.or(rewriter.doubtful)
}

struct Rewriter<'a> {
    root: &'a Value,
    strictness: Strictness,
    /// How many values may still be copied.
    spare_values: usize,
    left: Option<&'static str>,
    /// One that is enforced only in some forms.
    doubtful: Option<&'static str>,
}

impl Rewriter<'_> {
    fn schema(&mut self, schema: &mut Value) {
        let Some(keys) = schema.as_object_mut() else { return };
        if keys.get("not").is_some_and(accepts_all) {
            return *schema = false.into();
        }
        keys.retain(|key, value| match &**key {
            "deprecated" | "contentSchema" => false,
            "not" | "uniqueItems" => *value != false,
            "unevaluatedProperties" | "unevaluatedItems" => !accepts_all(value),
            // JSON Schema makes a format that a validator does not know a mere note.
            "format" => {
                value.as_str().is_none_or(|name| FORMATS.split(' ').any(|known| known == name))
            }
            _ => true,
        });
        // A discriminator keeps the options apart.
        if keys.contains_key("discriminator") && !keys.contains_key("anyOf") {
            let options = keys.shift_remove("oneOf");
            keys.extend(options.map(|options| ("anyOf".into(), options)));
        }
        self.pattern(keys);
        self.property_names(keys);
        self.pattern_properties(keys);
        self.left =
            self.left.or(UNSUPPORTED.split_whitespace().find(|&key| keys.contains_key(key)));
        let doubtful = ["oneOf", "minProperties", "maxProperties", "patternProperties"];
        self.doubtful = self.doubtful.or(doubtful.into_iter().find(|&key| keys.contains_key(key)));

        for (key, value) in keys {
            match (&**key, value) {
                (
                    "properties" | "patternProperties" | "$defs" | "definitions",
                    Value::Object(named),
                ) => {
                    named.values_mut().for_each(|one| self.schema(one));
                }
                ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Value::Array(several)) => {
                    several.iter_mut().for_each(|one| self.schema(one));
                }
                ("items" | "additionalItems" | "additionalProperties", one) => self.schema(one),
                _ => {}
            }
        }
    }

    fn pattern(&mut self, keys: &mut Keywords) {
        let Some(pattern) = keys.get("pattern").and_then(Value::as_str) else { return };
        if let Some((_, plain)) = SUBSTITUTES.iter().find(|(known, _)| *known == pattern) {
            keys["pattern"] = (*plain).into();
        } else if parse(pattern).is_none() {
            match self.strictness {
                Strictness::Strict => self.left = self.left.or(Some("pattern")),
                Strictness::Lenient => drop(keys.shift_remove("pattern")),
            }
        }
    }

    /// Turns a rule for all keys into the keys themselves, or into a pattern for them.
    fn property_names(&mut self, keys: &mut Keywords) -> Option<()> {
        let rule = keys.get("propertyNames")?;
        let rule =
            rule["$ref"].as_str().map_or(Some(rule), |reference| target(self.root, reference))?;
        let mut rule = if *rule == true {
            Map::new()
        } else {
            rule.as_object().filter(|_| self.copy(rule, 1))?.clone()
        };
        rule.retain(|key, value| {
            !(["title", "description"].contains(&&**key) || key == "type" && value == "string")
        });
        let values = keys.get("additionalProperties").cloned().unwrap_or(true.into());
        let has_only = |allowed: &[&str]| rule.keys().all(|key| allowed.contains(&&**key));
        if !rule.is_empty() {
            if keys.contains_key("patternProperties")
                || keys.get("properties").is_some_and(|it| *it != json!({}))
            {
                return None;
            }
            if let Some(names) =
                rule.get("enum").filter(|_| has_only(&["enum"])).and_then(Value::as_array)
            {
                (names.len() <= MAX_PROPERTIES && self.copy(&values, names.len())).then_some(())?;
                let names = names.iter().filter_map(Value::as_str);
                keys.insert(
                    "properties".into(),
                    names.map(|name| (name, values.clone())).collect(),
                );
            } else {
                let bound = |key| rule.get(key).map(Value::to_string);
                let pattern = match rule.get("pattern").and_then(Value::as_str) {
                    Some(pattern) if has_only(&["pattern", "format"]) => pattern.to_owned(),
                    None if has_only(&["minLength", "maxLength"]) => {
                        format!(
                            "^.{{{},{}}}$",
                            bound("minLength").unwrap_or("0".into()),
                            bound("maxLength").unwrap_or_default()
                        )
                    }
                    _ => return None,
                };
                keys.insert("patternProperties".into(), json!({pattern: values}));
            }
            keys.insert("additionalProperties".into(), false.into());
        }
        keys.shift_remove("propertyNames").map(drop)
    }

    /// A pattern for a few keys becomes those keys. Or the compiler would offer one more when all are used.
    fn pattern_properties(&mut self, keys: &mut Keywords) -> Option<()> {
        let mut patterns = std::mem::take(keys.get_mut("patternProperties")?.as_object_mut()?);
        patterns.retain(|pattern, values| {
            let Some(parsed) = parse(pattern) else {
                match self.strictness {
                    Strictness::Strict => self.left = self.left.or(Some("patternProperties")),
                    Strictness::Lenient => drop(keys.shift_remove("additionalProperties")),
                }
                return self.strictness == Strictness::Strict;
            };
            let Some(names) = all_matches(&parsed).filter(|names| self.copy(values, names.len()))
            else {
                return true;
            };
            let Value::Object(properties) = keys.entry("properties").or_insert(json!({})) else {
                return true;
            };
            for name in names {
                let both = |own: &mut Value| *own = json!({"allOf": [own.take(), values]});
                properties.entry(name).and_modify(both).or_insert_with(|| values.clone());
            }
            false
        });
        match patterns.is_empty() {
            true => keys.shift_remove("patternProperties"),
            false => keys.insert("patternProperties".into(), patterns.into()),
        };
        Some(())
    }

    /// Whether there is room for so many copies.
    fn copy(&mut self, value: &Value, times: usize) -> bool {
        fn size(value: &Value) -> usize {
            let keys = value.as_object().into_iter().flat_map(|map| map.keys());
            let text: usize = keys.map(String::len).chain(value.as_str().map(str::len)).sum();
            1 + text / 32 + children(value).map(size).sum::<usize>()
        }
        let spare =
            (self.spare_values > 0).then(|| self.spare_values.checked_sub(size(value) * times));
        self.spare_values = spare.flatten().unwrap_or(0);
        self.spare_values > 0
    }
}

fn accepts_all(schema: &Value) -> bool {
    *schema == true || schema.as_object().is_some_and(Map::is_empty)
}

/// `None` for what no automaton can match: looking around, back-references and word boundaries.
fn parse(pattern: &str) -> Option<Hir> {
    let anchors = LookSet::empty().insert(Look::Start).insert(Look::End);
    regex_syntax::parse(pattern)
        .ok()
        .filter(|hir| hir.properties().look_set().subtract(anchors).is_empty())
}

/// Every string that a pattern matches, if they are few.
fn all_matches(pattern: &Hir) -> Option<Vec<String>> {
    let properties = pattern.properties();
    let is_anchored = properties.look_set_prefix().contains(Look::Start)
        && properties.look_set_suffix().contains(Look::End);
    let matches = Extractor::new().limit_class(64).limit_total(64).extract(pattern);
    let literals = matches.literals().filter(|_| is_anchored && matches.is_exact())?;
    let mut names: Vec<_> =
        literals.iter().map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned()).collect();
    names.sort();
    names.dedup();
    Some(names)
}
