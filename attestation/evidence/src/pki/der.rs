//! Just enough strict DER to cut signed structures apart without re-encoding them.

use crate::{
    reader::Reader,
    refusal::{Refusal, malformed},
};

pub const BOOLEAN: u8 = 0x01;
pub const INTEGER: u8 = 0x02;
pub const BIT_STRING: u8 = 0x03;
pub const OCTET_STRING: u8 = 0x04;
pub const OID: u8 = 0x06;
pub const ENUMERATED: u8 = 0x0a;
pub const SEQUENCE: u8 = 0x30;

pub struct Element<'a> {
    pub tag: u8,
    pub content: Reader<'a>,
    /// The tag, length and content as they were received.
    pub whole: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn element(&mut self) -> Result<Element<'a>, Refusal> {
        let start = self.rest;
        let tag = self.u8()?;
        let (length, shortest) = match self.u8()? {
            short @ ..=0x7f => (short.into(), 0),
            0x81 => (self.u8()?.into(), 0x80),
            0x82 => (u16::from_be_bytes(self.array()?).into(), 0x100),
            0x83 => (self.take(3)?.iter().fold(0, |sum, &b| sum << 8 | usize::from(b)), 0x1_0000),
            _ => return Err(malformed(self.what, "an oversized DER element")),
        };
        if length < shortest || tag & 0x1f == 0x1f {
            return Err(malformed(self.what, "an encoding that is not plain DER"));
        }
        let content = Reader::new(self.what, self.take(length)?);
        Ok(Element { tag, content, whole: &start[..start.len() - self.rest.len()] })
    }

    /// The content of the next element, which must have this tag.
    pub fn tagged(&mut self, tag: u8) -> Result<Reader<'a>, Refusal> {
        match self.element()? {
            element if element.tag == tag => Ok(element.content),
            other => Err(malformed(self.what, format!("tag {:#04x} for {tag:#04x}", other.tag))),
        }
    }

    /// The content of the next element, if it has this tag.
    pub fn optional(&mut self, tag: u8) -> Result<Option<Reader<'a>>, Refusal> {
        (self.rest.first() == Some(&tag)).then(|| self.tagged(tag)).transpose()
    }

    /// The content of the only element left.
    pub fn only(mut self, tag: u8) -> Result<Reader<'a>, Refusal> {
        let content = self.tagged(tag)?;
        self.end().map(|()| content)
    }

    pub fn end(&self) -> Result<(), Refusal> {
        if self.is_empty() { Ok(()) } else { Err(malformed(self.what, "bytes after its end")) }
    }

    /// The only element left, as an integer that fits `T`.
    pub fn unsigned<T: TryFrom<u32>>(self) -> Result<T, Refusal> {
        let value = match self.only(INTEGER)?.rest {
            digits @ [..0x80, ..] if digits.len() <= 4 => {
                T::try_from(digits.iter().fold(0, |sum, &b| sum << 8 | u32::from(b))).ok()
            }
            _ => None,
        };
        value.ok_or_else(|| malformed(self.what, "an integer out of range"))
    }
}
