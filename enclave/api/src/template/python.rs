//! What templates expect of Python and of Transformers' Jinja environment.

use std::fmt::Write;

use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, State};
use serde_json::{Number, Value};

use crate::tokenizer::GUARD;

/// The variable that holds the request's time, in seconds since 1970.
pub const NOW: &str = "anchorite_now";

pub fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    environment.add_function("strftime_now", strftime_now);
    environment.add_function("raise_exception", |words: String| {
        Err::<(), _>(Error::new(ErrorKind::InvalidOperation, words))
    });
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
            Value::Number(number) => return out.push_str(&repr(number)),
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

/// Rust and Python choose the same digits and notation, but Python signs and pads the exponent.
fn repr(number: &Number) -> String {
    let Some(float) = number.as_f64().filter(|_| number.is_f64()) else {
        return number.to_string();
    };
    let text = format!("{float:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

/// The date directives of `strftime`, in UTC.
fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    const MONTHS: &str =
        "January February March April May June July August September October November December";
    let now = state.lookup(NOW).and_then(|now| u64::try_from(now).ok()).unwrap_or(0);
    let (year, month, day) = date(now);
    let name = MONTHS.split(' ').nth(month).unwrap_or_default();
    let text = format
        .replace("%Y", &year.to_string())
        .replace("%m", &format!("{:02}", month + 1))
        .replace("%d", &format!("{day:02}"))
        .replace("%B", name)
        .replace("%b", name.get(..3).unwrap_or_default());
    if text.contains('%') {
        return Err(Error::new(ErrorKind::InvalidOperation, "unknown strftime directive"));
    }
    Ok(text)
}

/// The year, the month from 0 and the day from 1.
fn date(seconds: u64) -> (u64, usize, u64) {
    const DAYS_IN_400_YEARS: u64 = 146_097;
    let days = seconds / 86_400;
    let (mut year, mut days) = (1970 + days / DAYS_IN_400_YEARS * 400, days % DAYS_IN_400_YEARS);
    loop {
        let leap =
            year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let lengths = [31, 28 + u64::from(leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];
        for (month, length) in lengths.into_iter().enumerate() {
            if days < length {
                return (year, month, days + 1);
            }
            days -= length;
        }
        year += 1;
    }
}
