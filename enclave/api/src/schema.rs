//! Bounds a tenant's JSON Schema before llguidance, which recurses over it, sees it.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::ApiError;
use crate::limits::*;

const COUNTS: [&str; 6] =
    ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"];

pub fn check(schema: &Value, field: &str) -> Result<(), ApiError> {
    let mut survey = Survey { field, values: 0, references: HashSet::new() };
    let mut nesting = survey.walk(schema)?;
    if survey.values > MAX_SCHEMA_VALUES {
        return Err(ApiError::over_limit(field, MAX_SCHEMA_VALUES, "JSON values in a schema"));
    }
    // The compiler enters each reference once, so their sum bounds its stack.
    for reference in std::mem::take(&mut survey.references) {
        let target = reference.strip_prefix('#').and_then(|path| schema.pointer(path));
        nesting += target.map_or(Ok(1), |target| survey.walk(target))?;
        if nesting > MAX_SCHEMA_NESTING {
            let unit = "levels of nesting through `$ref`";
            return Err(ApiError::over_limit(field, MAX_SCHEMA_NESTING, unit));
        }
    }
    Ok(())
}

struct Survey<'a> {
    field: &'a str,
    values: usize,
    references: HashSet<&'a str>,
}

impl<'a> Survey<'a> {
    /// Returns how deeply objects nest in `value`.
    fn walk(&mut self, value: &'a Value) -> Result<usize, ApiError> {
        self.values += 1;
        let mut deepest = 0;
        for item in value.as_array().into_iter().flatten() {
            deepest = deepest.max(self.walk(item)?);
        }
        for (key, member) in value.as_object().into_iter().flatten() {
            self.keyword(key, member)?;
            deepest = deepest.max(self.walk(member)?);
        }
        Ok(deepest + usize::from(value.is_object()))
    }

    fn keyword(&mut self, key: &str, value: &'a Value) -> Result<(), ApiError> {
        let over = |limit, unit| Err(ApiError::over_limit(self.field, limit, unit));
        match (key, value) {
            ("$ref", Value::String(reference)) => drop(self.references.insert(reference)),
            ("pattern", Value::String(pattern)) if pattern.len() > MAX_PATTERN_BYTES => {
                return over(MAX_PATTERN_BYTES, "bytes in a pattern");
            }
            _ if COUNTS.contains(&key) && value.as_u64() > Some(MAX_SCHEMA_COUNT) => {
                return over(MAX_SCHEMA_COUNT as usize, "for a length or a count");
            }
            _ => {}
        }
        Ok(())
    }
}

/// A tool's parameters as an object that takes only the arguments which it declares.
pub fn arguments(parameters: Option<&Value>) -> Value {
    let mut schema = parameters.cloned().unwrap_or_else(|| json!({"properties": {}}));
    if let Some(keys) = schema.as_object_mut() {
        let declared = |name: &Value| name.as_str().and_then(|name| keys["properties"].get(name));
        let composed =
            ["$ref", "allOf", "anyOf", "oneOf"].iter().any(|&key| keys.contains_key(key));
        let mut required = keys.get("required").and_then(Value::as_array).into_iter().flatten();
        if !composed
            && keys.contains_key("properties")
            && required.all(|name| declared(name).is_some())
        {
            keys.entry("additionalProperties").or_insert(false.into());
        }
        keys.insert("type".into(), "object".into());
    }
    schema
}
