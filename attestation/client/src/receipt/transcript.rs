//! Takes a reply apart into the text that was signed, and its receipt.

use anchorite_protocol::receipt::{AnyRoute, Commitment, RECEIPT_MEMBER, Receipt, Salts};

use super::{Flaw, versioned};
use crate::sse::{self, DONE, Line, MESSAGE_STOP, MESSAGE_STOP_DATA};

/// The most text that a reply may have, its padding aside.
pub const MAX_REPLY_BYTES: usize = 256 << 20;

/// A reply without its padding and framing: its JSON, or that of each chunk, one to a line.
#[derive(Default, Clone)]
pub struct Transcript {
    text: String,
    receipt: Option<String>,
    framing: Framing,
    /// From an `event:` line, until its data has come.
    name: Option<String>,
}

#[derive(Default, Clone, Copy, PartialEq)]
enum Framing {
    #[default]
    Unknown,
    /// Lines of JSON.
    Bare,
    BetweenEvents,
    /// An event counts once a blank line has ended it.
    InEvent,
    Done,
}

impl Transcript {
    /// Reads a body as it was received, streamed or not, or the [`text`](Self::text) of one.
    pub fn of(body: &[u8]) -> Result<Self, Flaw> {
        let mut transcript = Self::default();
        let mut lines = body.split_inclusive(|&byte| byte == b'\n');
        lines.try_for_each(|line| transcript.add_line(line))?;
        if transcript.framing == Framing::InEvent || transcript.name.is_some() {
            Err(Flaw::Framing)
        } else {
            Ok(transcript)
        }
    }

    /// Reads one more line of a body. A stream must be framed as a cell frames it, so that any
    /// other reader of the same file finds the signed text, and no more.
    pub fn add_line(&mut self, line: &[u8]) -> Result<(), Flaw> {
        use Framing::{Bare, BetweenEvents, Done, InEvent, Unknown};
        let text = |bytes| str::from_utf8(bytes).or(Err(Flaw::NotText));
        let content = text(sse::content(line))?;
        if self.text.len() + content.len() > MAX_REPLY_BYTES {
            return Err(Flaw::NotText);
        }
        let (line, name) = (Line::parse(line), self.name.take());
        self.framing = match (self.framing, line) {
            _ if content.contains('\r') => return Err(Flaw::Framing),
            _ if name.as_ref().is_some_and(|name| !is_of_type(line, name)) => {
                return Err(Flaw::Framing);
            }
            (Unknown | BetweenEvents, Line::Name(name)) => {
                self.name = Some(text(name)?.into());
                BetweenEvents
            }
            (BetweenEvents, Line::Data { data: MESSAGE_STOP_DATA, .. })
                if name.is_some_and(|name| name.as_bytes() == MESSAGE_STOP) =>
            {
                Done
            }
            (InEvent, Line::Blank) => BetweenEvents,
            (framing, Line::Blank) => framing,
            (Done, Line::Padding) => Done,
            (Unknown | BetweenEvents, Line::Padding) => BetweenEvents,
            (Unknown | BetweenEvents, Line::Data { data: DONE, spaced: true }) => Done,
            (Unknown | BetweenEvents, Line::Data { data, spaced: true }) => {
                self.text.extend([text(data)?, "\n"]);
                InEvent
            }
            (BetweenEvents, Line::Receipt(receipt)) if self.receipt.is_none() => {
                self.receipt = Some(text(receipt)?.into());
                BetweenEvents
            }
            (Unknown | Bare, Line::Other | Line::Padding | Line::Data { spaced: false, .. }) => {
                self.add_json(content);
                Bare
            }
            _ => return Err(Flaw::Framing),
        };
        Ok(())
    }

    fn add_json(&mut self, json: &str) {
        let parts = json.rsplit_once(RECEIPT_MEMBER).and_then(|(reply, rest)| {
            Some((reply, rest.strip_suffix('}').filter(|receipt| receipt.starts_with('{'))?))
        });
        match parts.filter(|_| self.receipt.is_none()) {
            Some((reply, receipt)) => {
                self.text.extend([reply, "}\n"]);
                self.receipt = Some(receipt.into());
            }
            None => self.text.extend([json, "\n"]),
        }
    }

    /// Exactly what the receipt's hash covers.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The receipt that the reply carried, if it carried one. It is not yet checked.
    pub fn receipt(&self) -> Option<Result<Receipt, Flaw>> {
        Some(self.receipt_any()?.and_then(|receipt| receipt.to_v1().ok_or(Flaw::NotACompletion)))
    }

    /// As [`Self::receipt`], for any route.
    pub fn receipt_any(&self) -> Option<Result<Receipt<AnyRoute>, Flaw>> {
        self.receipt.as_ref().map(|json| versioned(json.as_bytes()))
    }

    pub(super) fn commit(&self, salts: &Salts) -> Commitment {
        let mut committer = salts.reply_committer();
        self.text.split_terminator('\n').for_each(|line| committer.add_line(line.as_bytes()));
        committer.finish()
    }
}

/// An event's name is not signed, so it must repeat the `type` that starts its data.
fn is_of_type(line: Line, name: &str) -> bool {
    let start = format!("{{\"type\":\"{name}\"");
    !name.contains('"')
        && matches!(line, Line::Data { data, spaced: true } if data.starts_with(start.as_bytes()))
}

#[cfg(test)]
mod tests {
    use anchorite_protocol::receipt::RECEIPT_COMMENT;

    use super::*;

    fn parts(body: &str) -> (String, Option<String>) {
        let Transcript { text, receipt, .. } = Transcript::of(body.as_bytes()).unwrap();
        (text, receipt)
    }

    #[test]
    fn padding_framing_and_the_receipt_are_no_part_of_the_text() {
        let expected = ("{\"a\":1}\n".into(), Some("{}".into()));
        assert_eq!(parts("{\"a\":1,\"anchorite_receipt\":{}}   "), expected);
        let stream = "data: {\"a\":1}\r\n\n:  \n\n: anchorite_receipt {}\n\ndata: [DONE]\n\n";
        assert_eq!(parts(stream), expected);
        assert_eq!(parts("{\"a\":1,\"anchorite_receipt\":-0.5}").1, None);
    }

    #[test]
    fn a_stream_that_another_reader_would_read_differently_is_refused() {
        let with = |middle: &str| {
            let stream = format!("data: 1\n\n: anchorite_receipt {{}}\n\n{middle}");
            Transcript::of(stream.as_bytes()).map(|transcript| transcript.text)
        };
        assert_eq!(with("data: 2\n\ndata: 3\n\n").unwrap(), "1\n2\n3\n", "the control");
        let named = with("event: a\ndata: {\"type\":\"a\"}\n\n");
        assert_eq!(named.unwrap(), "1\n{\"type\":\"a\"}\n");
        for rest in [
            "data: [DONE]\n\ndata: 2\n\n",
            "2\n\n",
            " data: 2\n\n",
            "data: 2\ndata: 3\n\n",
            "data: 2\n \ndata: 3\n\n",
            "data: 2\n",
            "event: error\ndata: 2\n\n",
            "event: a\ndata: {\"type\":\"ab\"}\n\n",
            "event: a\n\ndata: {\"type\":\"a\"}\n\n",
            "event: a\nevent: b\ndata: {\"type\":\"b\"}\n\n",
            "event: a\n",
            "event: message_stop\ndata: {\"type\":\"message_stop\"}\n\ndata: 2\n\n",
            ": words\n\n",
            ":\rdata: 2\n\n",
            ": anchorite_receipt {}\n\n",
        ] {
            assert_eq!(with(rest), Err(Flaw::Framing), "{rest:?}");
        }
        assert_eq!(Transcript::of(b"1\ndata: 2\n\n").err(), Some(Flaw::Framing));
        assert_eq!(parts("1\n[DONE]\n:\n").0, "1\n[DONE]\n:\n");
    }

    #[test]
    fn no_body_panics_or_gives_more_text_than_it_had() {
        let pieces = ["data: ", ":", "\n", "{", "}", "é", " ", RECEIPT_MEMBER, RECEIPT_COMMENT];
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..20_000 {
            let body: String = (0..rng.usize(..9)).map(|_| rng.choice(pieces).unwrap()).collect();
            let Ok(transcript) = Transcript::of(body.as_bytes()) else { continue };
            assert!(transcript.text().len() <= body.len() + 1);
            assert!(transcript.receipt().is_none_or(|receipt| receipt.is_err()));
        }
    }
}
