//! Hides the length of each token, and on request its timing, from someone who watches the wire.
//! Padding is a comment in an event stream and trailing space in JSON, so clients ignore it.

use std::time::Duration;

use anchorite_api::ServerEvent;
use anchorite_protocol::{
    CLOCK_HEADER, TrafficShaping,
    receipt::{RECEIPT_COMMENT, RECEIPT_MEMBER},
};
use bytes::Bytes;
use hyper::{
    HeaderMap,
    header::{HeaderName, HeaderValue},
};

use crate::{failure::Failure, http::Response};

/// Room for a chunk's JSON around the longest token of common vocabularies.
const FRAME_BYTES: usize = 512;
const SMALLEST_BODY: usize = 1024;
/// Room for any receipt, so that its size says nothing of the counts in it.
const RECEIPT_BYTES: usize = 6 * FRAME_BYTES;
/// Room for any status and the headers that go with it.
const HEAD_BYTES: usize = 256;
const PADDING_HEADER: &str = "anchorite-padding";

#[derive(Clone, Copy)]
pub struct Padding(pub TrafficShaping);

impl Padding {
    /// The frames for the events of one step. They share frames, so that their number does not show.
    pub fn frames(self, events: &[ServerEvent]) -> Vec<Bytes> {
        let text = events.iter().map(|ServerEvent { name, data }| match name {
            Some(name) => format!("event: {name}\ndata: {data}\n\n"),
            None => format!("data: {data}\n\n"),
        });
        match events {
            [] => Vec::new(),
            // Some named events repeat the request or the whole reply, and so are padded as those are.
            [ServerEvent { name: Some(_), .. }, ..] => {
                self.framed(text.collect(), |bytes| bytes.next_power_of_two().max(FRAME_BYTES))
            }
            _ => self.framed(text.collect(), |bytes| bytes.next_multiple_of(FRAME_BYTES)),
        }
    }

    /// The frame for a token that gave no event.
    pub fn silence(self) -> Vec<Bytes> {
        self.framed(String::new(), |_| FRAME_BYTES)
    }

    pub fn receipt_frames(self, receipt: &str) -> Vec<Bytes> {
        let text = format!("{RECEIPT_COMMENT}{receipt}\n\n");
        self.framed(text, |bytes| bytes.next_multiple_of(RECEIPT_BYTES))
    }

    fn framed(self, mut text: String, round_up: fn(usize) -> usize) -> Vec<Bytes> {
        if self.0 == TrafficShaping::None {
            return (!text.is_empty()).then(|| text.into()).into_iter().collect();
        }
        let unpadded = text.len() + ":\n\n".len();
        text += &format!(":{}\n\n", " ".repeat(round_up(unpadded) - unpadded));
        let whole = Bytes::from(text);
        whole.chunks(FRAME_BYTES).map(|frame| whole.slice_ref(frame)).collect()
    }

    /// A reply that is not streamed grows to a power of two, and a receipt adds a fixed size.
    ///
    /// The receipt goes in as the object's last member, so that the bytes before it are exactly
    /// those that it covers.
    pub fn body(self, object: impl Into<Vec<u8>>, receipt: Option<String>) -> Bytes {
        let member = receipt.map_or(String::new(), |receipt| format!("{RECEIPT_MEMBER}{receipt}"));
        let mut body = object.into();
        let size = body.len().max(SMALLEST_BODY).next_power_of_two()
            + member.len().next_multiple_of(RECEIPT_BYTES);
        body.reserve_exact(size - body.len());
        let closing_brace = body.pop();
        body.extend(member.bytes().chain(closing_brace));
        if self.0 != TrafficShaping::None {
            body.resize(size, b' ');
        }
        body.into()
    }

    /// Makes the head of a refusal as long as that of an answer.
    pub fn head(self, response: &mut Response) {
        if self.0 == TrafficShaping::None {
            return;
        }
        let line = |(name, value): (&HeaderName, &HeaderValue)| {
            name.as_str().len() + value.len() + ": \r\n".len()
        };
        let reason = response.status().canonical_reason().unwrap_or_default();
        let unpadded = reason.len() + response.headers().iter().map(line).sum::<usize>();
        let padding = "X".repeat(HEAD_BYTES - unpadded % HEAD_BYTES);
        if let Ok(mut padding) = HeaderValue::try_from(padding) {
            // Or HTTP/2 would send only an index for it.
            padding.set_sensitive(true);
            response.headers_mut().insert(PADDING_HEADER, padding);
        }
    }
}

/// Sent on a tick that finds nothing to send. That is never in the middle of an event.
pub fn filler() -> Bytes {
    Padding(TrafficShaping::FixedSize).silence().concat().into()
}

pub fn requested_clock(headers: &HeaderMap) -> Result<Option<Duration>, Failure> {
    let Some(value) = headers.get(CLOCK_HEADER) else { return Ok(None) };
    match value.to_str().ok().and_then(|text| text.parse().ok()) {
        Some(milliseconds @ 5..=1000) => Ok(Some(Duration::from_millis(milliseconds))),
        _ => Err(Failure::new(
            400,
            "invalid_header",
            format!("`{CLOCK_HEADER}` must be from 5 to 1000"),
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_have_one_size_and_keep_their_event_and_without_shaping_they_do_not() {
        for length in 0..1200 {
            let data = "é".repeat(length / 2) + &"x".repeat(length % 2);
            let event = [ServerEvent { name: None, data: data.clone() }];
            let frames = Padding(TrafficShaping::FixedSize).frames(&event);
            assert!(frames.iter().all(|frame| frame.len() == FRAME_BYTES));
            let text = String::from_utf8(frames.concat()).unwrap();
            assert_eq!(
                text.strip_suffix("\n\n").unwrap().trim_end_matches(' '),
                format!("data: {data}\n\n:")
            );
            assert_eq!(Padding(TrafficShaping::None).frames(&event).concat().len(), length + 8);
        }
        assert_eq!(filler().len(), FRAME_BYTES);
        let named = ServerEvent { name: Some("a"), data: "b".into() };
        assert_eq!(Padding(TrafficShaping::None).frames(&[named]), ["event: a\ndata: b\n\n"]);
    }
}
