//! Hands a parsed TOML document to serde with [`TextError`] as the error type.
//!
//! The `toml` crate's own deserializer turns an unknown key into a finished sentence. Through this
//! one, serde gives us the key and the valid ones as values.

use serde::{
    Deserializer,
    de::{
        DeserializeSeed, Error, IntoDeserializer, MapAccess, SeqAccess, Visitor,
        value::MapAccessDeserializer,
    },
};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use crate::TextError;

/// One key or value.
pub struct Node<'a> {
    pub file: &'a [u8],
    /// Where it starts in the file. The document as a whole has no line to name.
    pub offset: Option<usize>,
    pub value: DeValue<'a>,
}

impl<'a> Node<'a> {
    fn child<T>(file: &'a [u8], spanned: Spanned<T>, value: fn(T) -> DeValue<'a>) -> Self {
        Self { file, offset: Some(spanned.span().start), value: value(spanned.into_inner()) }
    }

    /// Gives an error this node's line, unless a node inside it has given its own.
    fn read<S: DeserializeSeed<'a>>(self, seed: S) -> Result<S::Value, TextError> {
        let Self { file, offset, .. } = self;
        let line = || offset.map(|offset| line_at(file, offset));
        seed.deserialize(self)
            .map_err(|error| TextError { line: error.line.or_else(line), ..error })
    }
}

impl<'a> Deserializer<'a> for Node<'a> {
    type Error = TextError;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, TextError> {
        let child = |spanned| Self::child(self.file, spanned, |value| value);
        match self.value {
            DeValue::String(text) => visitor.visit_str(&text),
            DeValue::Datetime(date) => visitor.visit_string(date.to_string()),
            DeValue::Boolean(value) => visitor.visit_bool(value),
            DeValue::Float(number) => {
                visitor.visit_f64(number.as_str().parse().map_err(TextError::custom)?)
            }
            DeValue::Integer(number) => {
                let wide = i128::from_str_radix(number.as_str(), number.radix());
                match wide.map(|wide| (i64::try_from(wide), u64::try_from(wide))) {
                    Ok((Ok(signed), _)) => visitor.visit_i64(signed),
                    Ok((_, Ok(unsigned))) => visitor.visit_u64(unsigned),
                    _ => Err(TextError::new("the number does not fit in 64 bits")),
                }
            }
            DeValue::Array(items) => visitor.visit_seq(Items(items.into_iter().map(child))),
            DeValue::Table(table) => visitor.visit_map(Entries::of(self.file, table)),
        }
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, TextError> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Result<V::Value, TextError> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        _name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, TextError> {
        match self.value {
            DeValue::String(word) => visitor.visit_enum(word.into_deserializer()),
            // A variant with contents is a table whose one key names it.
            DeValue::Table(table) if table.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(Entries::of(self.file, table)))
            }
            _ => Err(TextError::new(format!("expected exactly one of: {}", variants.join(", ")))),
        }
    }

    serde::forward_to_deserialize_any! {
        <W: Visitor<'a>>
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit
        unit_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}

struct Items<I>(I);

impl<'a, I: Iterator<Item = Node<'a>>> SeqAccess<'a> for Items<I> {
    type Error = TextError;

    fn next_element_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, TextError> {
        self.0.next().map(|item| item.read(seed)).transpose()
    }
}

struct Entries<'a> {
    file: &'a [u8],
    entries: <DeTable<'a> as IntoIterator>::IntoIter,
    /// Of the key that was read last.
    value: Option<Node<'a>>,
}

impl<'a> Entries<'a> {
    fn of(file: &'a [u8], table: DeTable<'a>) -> Self {
        Self { file, entries: table.into_iter(), value: None }
    }
}

impl<'a> MapAccess<'a> for Entries<'a> {
    type Error = TextError;

    fn next_key_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, TextError> {
        let Some((key, value)) = self.entries.next() else { return Ok(None) };
        self.value = Some(Node::child(self.file, value, |value| value));
        Node::child(self.file, key, DeValue::String).read(seed).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value, TextError> {
        self.value.take().expect("serde asks for a key before its value").read(seed)
    }
}

pub fn line_at(file: &[u8], offset: usize) -> usize {
    1 + file.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}
