//! Bounds a tenant's JSON Schema before llguidance sees it. That library's own limits count too
//! little: it recurses through references, copies them, and overflows on large numbers.
//!
//! Every object is treated as a schema, wherever it stands, since a `$ref` can point anywhere.

mod rewrite;

pub use self::rewrite::Strictness;
use self::rewrite::rewrite;

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use crate::ApiError;
use crate::limits::*;

/// Beyond this, JSON's integers are not exact everywhere.
const LARGEST_BOUND: f64 = 9_007_199_254_740_991.0;

/// What the schemas of one request have cost so far.
#[derive(Clone, Default)]
pub struct SchemaBudget {
    values: usize,
    patterns: usize,
    pattern_bytes: usize,
}

impl SchemaBudget {
    /// Returns the schema as it is to be compiled, and the first keyword in it that cannot be.
    pub fn admit(
        &mut self,
        schema: Value,
        field: &str,
        strictness: Strictness,
    ) -> Result<(Value, Option<&'static str>), ApiError> {
        // The rewriting needs a bounded input as much as the compiler does.
        let before = self.clone();
        let mut schema = self.bound(schema, field)?;
        let keyword = rewrite(&mut schema, strictness);
        *self = before;
        Ok((self.bound(schema, field)?, keyword))
    }

    fn bound(&mut self, mut schema: Value, field: &str) -> Result<Value, ApiError> {
        narrow_bounds(&mut schema);
        let mut survey =
            Survey { field, budget: self, references: HashSet::new(), steps: Vec::new() };
        let mut nesting = survey.walk(&schema)?;
        if !steps_are_small(&survey.steps) {
            return Err(ApiError::about("invalid_schema", field, "has too fine a `multipleOf`"));
        }
        // The compiler enters each reference once, so their sum bounds its stack.
        for reference in survey.references {
            nesting += target(&schema, reference).map_or(1, depth);
            within(nesting, MAX_SCHEMA_NESTING, field, "levels of nesting through `$ref`")?;
        }
        let Expansion { bytes, patterns } = expand(&schema, &schema, &mut HashMap::new());
        within(bytes, MAX_EXPANDED_SCHEMA_BYTES, field, "bytes with each `$ref` expanded")?;
        within(patterns, MAX_JOINT_PATTERNS, field, "patterns on one string")?;
        Ok(schema)
    }

    /// A schema that fails may have used all the work that the compiler allows.
    pub fn charge_failure(&mut self) {
        self.values += MAX_SCHEMA_VALUES / 16;
    }
}

fn within(count: usize, limit: usize, field: &str, unit: &str) -> Result<(), ApiError> {
    if count > limit { Err(ApiError::over_limit(field, limit, unit)) } else { Ok(()) }
}

struct Survey<'a> {
    field: &'a str,
    budget: &'a mut SchemaBudget,
    references: HashSet<&'a str>,
    /// Every `multipleOf`.
    steps: Vec<f64>,
}

impl<'a> Survey<'a> {
    /// Returns how deeply `value` nests.
    fn walk(&mut self, value: &'a Value) -> Result<usize, ApiError> {
        self.budget.values += 1;
        within(self.budget.values, MAX_SCHEMA_VALUES, self.field, "JSON values in all schemas")?;
        for (key, member) in value.as_object().into_iter().flatten() {
            self.keyword(key, member)?;
        }
        let deepest = children(value).try_fold(0, |most, one| Ok(self.walk(one)?.max(most)))?;
        Ok(deepest + usize::from(value.is_object()))
    }

    fn keyword(&mut self, key: &str, value: &'a Value) -> Result<(), ApiError> {
        let field = self.field;

        match (key, value) {
            ("$ref", Value::String(reference)) => drop(self.references.insert(reference)),
            ("multipleOf", _) => self.steps.extend(value.as_f64()),
            ("pattern", Value::String(pattern)) => self.pattern(pattern)?,
            ("patternProperties", Value::Object(map)) => {
                within(map.len(), MAX_PATTERN_PROPERTIES, field, "`patternProperties`")?;
                map.keys().try_for_each(|pattern| self.pattern(pattern))?;
            }
            ("properties" | "required", _) => {
                within(children(value).count(), MAX_PROPERTIES, field, "properties in an object")?;
            }
            ("minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum", Value::Number(_))
            | ("const" | "enum", _) => {
                within(magnitude(value), LARGEST_BOUND as usize, field, "for a number")?;
            }
            (
                "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties"
                | "maxProperties",
                Value::Number(_),
            ) => within(magnitude(value), MAX_SCHEMA_COUNT, field, "for a length or a count")?,
            _ => {}
        }
        Ok(())
    }

    fn pattern(&mut self, pattern: &str) -> Result<(), ApiError> {
        self.budget.patterns += 1;
        self.budget.pattern_bytes += pattern.len();
        within(self.budget.patterns, MAX_PATTERNS, self.field, "patterns in all schemas")?;
        within(self.budget.pattern_bytes, MAX_PATTERN_BYTES, self.field, "bytes in all patterns")
    }
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    let members = value.as_object().into_iter().flat_map(|map| map.values());
    value.as_array().into_iter().flatten().chain(members)
}

/// Of the largest number in `value`.
fn magnitude(value: &Value) -> usize {
    let own = value.as_f64().map_or(0, |number| number.abs() as usize);
    children(value).map(magnitude).fold(own, usize::max)
}

fn depth(value: &Value) -> usize {
    children(value).map(depth).max().unwrap_or(0) + usize::from(value.is_object())
}

/// Follows a reference as llguidance does, which reads no escapes in it.
pub fn target<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    if matches!(reference, "#" | "#/") {
        return Some(root);
    }
    reference.strip_prefix("#/")?.split('/').try_fold(root, |value, name| match value {
        Value::Array(items) => items.get(name.parse::<usize>().ok()?),
        _ => value.get(name),
    })
}

/// A schema as it would be with each reference replaced by its target.
#[derive(Clone, Copy, Default)]
struct Expansion {
    /// Roughly the length of its text.
    bytes: usize,
    /// The most patterns that one string might have to meet. Each doubles the compiler's work.
    patterns: usize,
}

fn expand<'a>(
    value: &'a Value,
    root: &'a Value,
    known: &mut HashMap<&'a str, Expansion>,
) -> Expansion {
    let mut bytes = 8 + value.as_str().map_or(0, str::len);
    let (mut joint, mut separate) = (usize::from(value["pattern"].is_string()), 0);
    let mut add = |part: Expansion, is_joint| {
        bytes = part.bytes.saturating_add(bytes);
        if is_joint {
            joint = part.patterns.saturating_add(joint);
        } else {
            separate = part.patterns.max(separate);
        }
    };
    for item in value.as_array().into_iter().flatten() {
        add(expand(item, root, known), false);
    }
    for (key, member) in value.as_object().into_iter().flatten() {
        add(Expansion { bytes: key.len(), patterns: 0 }, false);
        match (key.as_str(), member) {
            // Definitions are compiled only where they are referred to.
            ("$defs" | "definitions", _) if std::ptr::eq(value, root) => {}
            ("$ref", Value::String(reference)) => {
                if !known.contains_key(&**reference) {
                    // A cycle is never copied, and so counts for nothing.
                    known.insert(reference, Expansion::default());
                    let own = target(root, reference).map(|one| expand(one, root, known));
                    known.insert(reference, own.unwrap_or_default());
                }
                add(known[&**reference], true);
            }
            ("allOf", Value::Array(parts)) => {
                parts.iter().for_each(|part| add(expand(part, root, known), true));
            }
            ("anyOf" | "oneOf" | "patternProperties", _) => add(expand(member, root, known), true),
            _ => add(expand(member, root, known), false),
        }
    }
    Expansion { bytes, patterns: joint.saturating_add(separate) }
}

/// The compiler multiplies steps in 32 bits, counted in their finest decimal place.
fn steps_are_small(steps: &[f64]) -> bool {
    let in_units = |scale: f64| {
        let units = steps.iter().map(move |step| step * scale);
        units.clone().all(|one| one >= 1.0 && one.fract() == 0.0).then_some(units)
    };
    [1.0, 1e1, 1e2, 1e3, 1e4].into_iter().find_map(in_units).is_some_and(|mut units| {
        let common = |so_far: u64, unit: f64| {
            (so_far..=u16::MAX.into()).step_by(so_far as usize).find(|n| n % unit as u64 == 0)
        };
        units.try_fold(1, common).is_some()
    })
}

/// Schemas made from 64-bit types carry their extremes. A narrower range still meets them.
fn narrow_bounds(schema: &mut Value) {
    schema.as_array_mut().into_iter().flatten().for_each(narrow_bounds);
    for (key, value) in schema.as_object_mut().into_iter().flatten() {
        let limit = match key.as_str() {
            "const" | "enum" => continue,
            "minimum" | "exclusiveMinimum" => -LARGEST_BOUND,
            "maximum" | "exclusiveMaximum" => LARGEST_BOUND,
            "maxLength" | "maxItems" => MAX_SCHEMA_COUNT as f64,
            _ => f64::INFINITY,
        };
        match value.as_f64() {
            Some(bound) if bound / limit > 1.0 => *value = (limit as i64).into(),
            _ => narrow_bounds(value),
        }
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
