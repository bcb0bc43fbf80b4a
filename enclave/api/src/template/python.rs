//! What templates expect of Python and of Transformers' Jinja environment.

use std::fmt::Write;

use minijinja::{
    Environment, Error, ErrorKind, State,
    value::{Kwargs, ValueKind, from_args},
};
use serde_json::Value;

use super::{printing, strftime::strftime_now};
use crate::tokenizer::GUARD;

pub fn install(environment: &mut Environment) {
    use ValueKind::{Bool, Iterable, Map, Number, Seq, String as Text, Undefined};
    environment.set_unknown_method_callback(method);
    environment.set_formatter(|out, _, value| Ok(printing::write_str(out, value)?));
    environment.add_filter("string", |value: minijinja::Value| {
        let mut text = String::new();
        printing::write_str(&mut text, &value).map(|()| text).map_err(Error::from)
    });
    // Where Python's types answer otherwise than MiniJinja's.
    for name in ["iterable", "sequence"] {
        environment.add_test(name, |value: &minijinja::Value| {
            matches!(value.kind(), Seq | Map | Iterable | Text | Undefined)
        });
    }
    environment
        .add_test("number", |value: &minijinja::Value| matches!(value.kind(), Number | Bool));
    environment.add_filter("tojson", tojson);
    environment.add_function("strftime_now", strftime_now);
    environment.add_function("raise_exception", |words: String| {
        Err::<(), _>(Error::new(ErrorKind::InvalidOperation, words))
    });
}

/// The methods of strings that MiniJinja's own set lacks.
fn method(
    state: &State,
    value: &minijinja::Value,
    name: &str,
    arguments: &[minijinja::Value],
) -> Result<minijinja::Value, Error> {
    let argument = || from_args::<(&str,)>(arguments).map(|(text,)| text);
    let list = |parts: &[&str]| parts.iter().copied().collect();
    Ok(match (value.as_str(), name) {
        (Some(text), "removeprefix") => text.strip_prefix(argument()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(argument()?).unwrap_or(text).into(),
        (Some(text), "partition") => match text.split_once(argument()?) {
            Some((before, after)) => list(&[before, argument()?, after]),
            None => list(&[text, "", ""]),
        },
        (Some(text), "rpartition") => match text.rsplit_once(argument()?) {
            Some((before, after)) => list(&[before, argument()?, after]),
            None => list(&["", "", text]),
        },
        (Some(text), "rsplit") => {
            let (separator, most): (&str, Option<usize>) = from_args(arguments)?;
            let mut parts = Vec::from_iter(
                text.rsplitn(most.unwrap_or(text.len()).saturating_add(1), separator),
            );
            parts.reverse();
            list(&parts)
        }
        _ => {
            return minijinja_contrib::pycompat::unknown_method_callback(
                state, value, name, arguments,
            );
        }
    })
}

/// Jinja reads every line ending as `\n`. Transformers adds a `generation` block, for training.
pub fn source(source: &str) -> String {
    let mut source = String::from_utf8_lossy(anchorite_text::without_bom(source.as_bytes()))
        .replace("\r\n", "\n");
    for open in ["{% ", "{%- "] {
        for (theirs, ours) in [("generation ", "if true "), ("endgeneration ", "endif ")] {
            source = source.replace(&format!("{open}{theirs}"), &format!("{open}{ours}"));
        }
    }
    source
}

fn tojson(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<u8>>("indent")?.map(usize::from);
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        _ => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    let ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    let mut value = serde_json::to_value(value).map_err(|_| ErrorKind::BadSerialization)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    options.assert_all_used()?;
    let mut out = String::new();
    Style { indent, comma, colon, ascii }.write(&mut out, &value, 0);
    Ok(out)
}

/// Python's `json.dumps(value, ensure_ascii=False)`.
pub fn dumps(value: &Value) -> String {
    let mut out = String::new();
    Style { indent: None, comma: ", ", colon: ": ", ascii: false }.write(&mut out, value, 0);
    out
}

struct Style<'a> {
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
    ascii: bool,
}

impl Style<'_> {
    fn write(&self, out: &mut String, value: &Value, depth: usize) {
        let (brackets, members): (_, Vec<_>) = match value {
            Value::Array(items) => (['[', ']'], items.iter().map(|item| (None, item)).collect()),
            Value::Object(map) => (['{', '}'], map.iter().map(|(k, v)| (Some(k), v)).collect()),
            Value::String(text) => return self.string(out, text),
            Value::Number(number) if number.is_f64() => {
                return out.extend(number.as_f64().map(printing::float));
            }
            word => return out.push_str(&word.to_string()),
        };
        out.push(brackets[0]);
        for (index, (key, member)) in members.iter().enumerate() {
            out.push_str(if index == 0 { "" } else { self.comma });
            self.new_line(out, depth + 1);
            if let Some(key) = key {
                self.string(out, key);
                out.push_str(self.colon);
            }
            self.write(out, member, depth + 1);
        }
        if !members.is_empty() {
            self.new_line(out, depth);
        }
        out.push(brackets[1]);
    }

    fn new_line(&self, out: &mut String, depth: usize) {
        if let Some(indent) = self.indent {
            out.push('\n');
            out.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }

    fn string(&self, out: &mut String, text: &str) {
        for c in Value::from(text).to_string().chars() {
            // The tokenizer must still find its guards.
            if !self.ascii || c <= '~' || c == GUARD {
                out.push(c);
            } else {
                for unit in c.encode_utf16(&mut [0; 2]) {
                    let _ = write!(out, "\\u{unit:04x}");
                }
            }
        }
    }
}
