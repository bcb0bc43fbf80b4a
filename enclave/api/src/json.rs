//! Bounded JSON parsing, and reading fields with errors that name them.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::ApiError;
use crate::limits::{MAX_NESTING, MAX_VALUES};

/// Follows JSON text byte by byte, far enough to know what lies outside strings and how deep.
#[derive(Default)]
pub struct Nesting {
    pub depth: usize,
    pub in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// Returns whether `byte` is punctuation that announces another value.
    pub fn push(&mut self, byte: u8) -> bool {
        match byte {
            _ if self.escaped => self.escaped = false,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => self.escaped = byte == b'\\',
            b'[' | b'{' => self.depth += 1,
            b']' | b'}' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        !self.in_string && matches!(byte, b'[' | b'{' | b',')
    }
}

/// Counts the values of one request before they are built: each takes far more than its text.
#[derive(Default)]
pub struct Budget {
    values: usize,
}

impl Budget {
    pub fn spend(&mut self, text: &[u8], field: &str) -> Result<(), ApiError> {
        let mut nesting = Nesting::default();
        for &byte in text {
            self.values += usize::from(nesting.push(byte));
            if nesting.depth > MAX_NESTING {
                return Err(ApiError::over_limit(field, MAX_NESTING, "levels of nesting"));
            }
            if self.values > MAX_VALUES {
                return Err(ApiError::over_limit(field, MAX_VALUES, "JSON values"));
            }
        }
        Ok(())
    }
}

/// JavaScript cuts strings between the halves of a character, and JSON lets it send one half. That
/// reads as U+FFFD.
pub fn parse(text: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice(text).or_else(|_| serde_json::from_slice(&without_lone_surrogates(text)))
}

fn without_lone_surrogates(text: &[u8]) -> Vec<u8> {
    let unit = |at: usize| {
        let digits = text.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let (mut mended, mut at) = (text.to_vec(), 0);
    while at < text.len() {
        at += match unit(at) {
            Some(0xd800..0xdc00) if matches!(unit(at + 6), Some(0xdc00..0xe000)) => 12,
            Some(0xd800..0xe000) => {
                mended[at..at + 6].copy_from_slice(b"\\ufffd");
                6
            }
            _ if text[at] == b'\\' => 2,
            _ => 1,
        };
    }
    mended
}

pub fn parse_body(body: &[u8], budget: &mut Budget) -> Result<Value, ApiError> {
    let body = anchorite_text::without_bom(body);
    budget.spend(body, "body")?;
    let refuse = |message: String| ApiError::new(400, "invalid_json", message);
    match parse(body) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(refuse("The body must be a JSON object.".into())),
        Err(error) => Err(refuse(format!(
            "The body is not valid JSON in UTF-8 (line {}, column {}).",
            error.line(),
            error.column()
        ))),
    }
}

/// A place in the request. Null counts as absent. Its path is made of our own names and of
/// indices, so it is safe to put in an error.
pub struct Field<'a> {
    pub path: String,
    pub value: Option<&'a Value>,
}

type Read<T> = Result<Option<T>, ApiError>;

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { path: String::new(), value: Some(value) }
    }

    pub fn get(&self, name: &'static str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        let value = self.value.and_then(|value| value.get(name)).filter(|value| !value.is_null());
        Self { path: format!("{}{dot}{name}", self.path), value }
    }

    /// This field, or `older` if this one is absent.
    pub fn or(self, older: Self) -> Self {
        if self.is_present() { self } else { older }
    }

    pub fn is_present(&self) -> bool {
        self.value.is_some()
    }

    pub fn invalid(&self, complaint: &str) -> ApiError {
        ApiError::invalid(&self.path, complaint)
    }

    pub fn unsupported(&self, complaint: &str) -> ApiError {
        ApiError::unsupported(&self.path, complaint)
    }

    pub fn missing(&self) -> ApiError {
        ApiError::about("missing_required_parameter", &self.path, "is required")
    }

    fn read<T>(&self, expected: impl Display, read: impl Fn(&'a Value) -> Option<T>) -> Read<T> {
        let wrong = || self.invalid(&format!("must be {expected}"));
        self.value.map(|value| read(value).ok_or_else(wrong)).transpose()
    }

    pub fn boolean(&self) -> Read<bool> {
        self.read("true or false", Value::as_bool)
    }

    pub fn string(&self) -> Read<&'a str> {
        self.read("a string", Value::as_str)
    }

    pub fn required_string(&self) -> Result<&'a str, ApiError> {
        self.string()?.ok_or_else(|| self.missing())
    }

    pub fn short_string(&self, limit: usize) -> Read<&'a str> {
        match self.string()? {
            Some(text) if text.len() > limit => {
                Err(ApiError::over_limit(&self.path, limit, "bytes"))
            }
            text => Ok(text),
        }
    }

    pub fn object(&self) -> Read<&'a Map<String, Value>> {
        self.read("an object", Value::as_object)
    }

    pub fn number(&self, range: RangeInclusive<f32>) -> Read<f32> {
        self.read(format_args!("a number from {} to {}", range.start(), range.end()), |value| {
            Some(value.as_f64()? as f32).filter(|number| range.contains(number))
        })
    }

    /// Takes `5.0` for 5, as clients in languages with one number type send it.
    pub fn integer<T>(&self, range: RangeInclusive<T>) -> Read<T>
    where
        T: TryFrom<i128> + PartialOrd + Display,
    {
        self.read(format_args!("an integer from {} to {}", range.start(), range.end()), |value| {
            let whole = || value.as_f64().filter(|n| n.fract() == 0.0).map(|n| n as i128);
            let integer = value.as_number()?.as_i128().or_else(whole)?;
            T::try_from(integer).ok().filter(|integer| range.contains(integer))
        })
    }

    /// An absent array has no items.
    pub fn items(&self, limit: usize) -> Result<impl Iterator<Item = Field<'a>>, ApiError> {
        let items = self.read("an array", Value::as_array)?.map_or(&[][..], Vec::as_slice);
        if items.len() > limit {
            return Err(ApiError::over_limit(&self.path, limit, "items"));
        }
        Ok(items.iter().enumerate().map(|(index, item)| Field {
            path: format!("{}[{index}]", self.path),
            value: Some(item),
        }))
    }
}
