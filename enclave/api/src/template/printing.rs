//! Values that print as Python prints them.

use std::{
    fmt::{self, Write},
    sync::Arc,
};

use minijinja::{
    Error, ErrorKind, State, Value,
    value::{DynObject, Enumerator, Object, ObjectRepr, ValueKind},
};

use crate::tokenizer::GUARD;

/// A dict or a list. It prints itself even where Jinja joins strings, which no formatter reaches.
#[derive(Debug)]
struct Collection(DynObject);

impl Object for Collection {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        self.0.repr()
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.get_value(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.0.enumerate()
    }

    /// `schema.items()` is Python's method, even if the schema has a key of that name.
    fn call_method(self: &Arc<Self>, _: &State, _: &str, _: &[Value]) -> Result<Value, Error> {
        Err(ErrorKind::UnknownMethod.into())
    }

    fn render(self: &Arc<Self>, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_repr(out, &Value::from_dyn_object(self.0.clone()))
    }
}

pub fn from_json(json: serde_json::Value) -> Value {
    let plain: Value = match json {
        serde_json::Value::Array(items) => items.into_iter().map(from_json).collect(),
        serde_json::Value::Object(map) => {
            map.into_iter().map(|(key, item)| (key, from_json(item))).collect()
        }
        scalar => return Value::from_serialize(scalar),
    };
    plain.as_object().cloned().map_or(plain, |object| Value::from_object(Collection(object)))
}

/// Python's `str`.
pub fn write_str(out: &mut impl Write, value: &Value) -> fmt::Result {
    match value.as_str() {
        Some(text) => out.write_str(text),
        None => write_repr(out, value),
    }
}

fn write_repr(out: &mut dyn Write, value: &Value) -> fmt::Result {
    let is_map = value.kind() == ValueKind::Map;
    match value.kind() {
        ValueKind::String => write_quoted(out, value.as_str().unwrap_or_default()),
        ValueKind::Number if !value.is_integer() => {
            out.write_str(&float(value.clone().try_into().or(Err(fmt::Error))?))
        }
        ValueKind::Map | ValueKind::Seq | ValueKind::Iterable => {
            out.write_char(if is_map { '{' } else { '[' })?;
            for (index, item) in value.try_iter().or(Err(fmt::Error))?.enumerate() {
                out.write_str(if index == 0 { "" } else { ", " })?;
                write_repr(out, &item)?;
                if is_map {
                    out.write_str(": ")?;
                    write_repr(out, &value.get_item(&item).unwrap_or_default())?;
                }
            }
            out.write_char(if is_map { '}' } else { ']' })
        }
        _ => write!(out, "{value}"),
    }
}

fn write_quoted(out: &mut dyn Write, text: &str) -> fmt::Result {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.write_char(quote)?;
    for c in text.chars() {
        // Rust and Python agree on what is printable, but Rust escapes a mark that starts a string.
        let is_printable = || String::from_iter(['a', c]).escape_debug().count() == 2;
        match u32::from(c) {
            _ if c == quote => write!(out, "\\{c}"),
            _ if "\\\n\r\t".contains(c) => write!(out, "{}", c.escape_default()),
            // The tokenizer must still find its guards.
            code if (0x20..0x7f).contains(&code) || c == GUARD || is_printable() => {
                out.write_char(c)
            }
            code @ ..0x100 => write!(out, "\\x{code:02x}"),
            code @ ..0x10000 => write!(out, "\\u{code:04x}"),
            code => write!(out, "\\U{code:08x}"),
        }?;
    }
    out.write_char(quote)
}

/// Rust and Python choose the same digits and notation, but Python signs and pads the exponent.
pub fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
