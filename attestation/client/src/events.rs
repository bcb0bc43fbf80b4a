//! Reads a streamed reply, for programs that use no OpenAI SDK.

use http_body_util::BodyExt;
use hyper::{Response, body::Incoming};
use serde_json::Value;

use crate::{
    Error,
    sse::{DONE, Line, Lines, MESSAGE_STOP_DATA},
};

const MAX_LINE_BYTES: usize = 8 << 20;

/// Finds the `data:` lines of an event stream, however it arrives in pieces.
#[derive(Default)]
pub struct EventSplitter {
    lines: Lines,
}

impl EventSplitter {
    /// Adds the next piece of the stream.
    pub fn push(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.lines.push(bytes);
        if self.lines.unread_bytes() > MAX_LINE_BYTES {
            Err(Error::Malformed("an event stream"))
        } else {
            Ok(())
        }
    }

    /// The next event's data, and its size on the wire with the padding that came right after it.
    pub fn next_data(&mut self) -> Option<(Vec<u8>, usize)> {
        let (data, mut bytes) = loop {
            let line = self.lines.next()?;
            if let Line::Data { data, .. } = Line::parse(line) {
                break (data.trim_ascii().to_vec(), line.len());
            }
        };
        while let Some(padding) = self.lines.next_if(|line| !matches!(line, Line::Data { .. })) {
            bytes += padding.len();
        }
        Some((data, bytes))
    }
}

/// The chunks of a streamed reply.
pub struct Events {
    body: Incoming,
    splitter: EventSplitter,
}

impl Events {
    /// Fails unless the response is a success.
    pub async fn new(response: Response<Incoming>) -> Result<Self, Error> {
        Ok(Self {
            body: Error::unless_success(response).await?.into_body(),
            splitter: EventSplitter::default(),
        })
    }

    /// `None` after the last chunk.
    pub async fn next(&mut self) -> Result<Option<Value>, Error> {
        let data = loop {
            if let Some((data, _)) = self.splitter.next_data() {
                break data;
            }
            let frame = self.body.frame().await.ok_or(Error::Truncated)??;
            frame.data_ref().map(|piece| self.splitter.push(piece)).transpose()?;
        };
        if data == DONE || data == MESSAGE_STOP_DATA {
            // Reading to the end frees the connection for the next call.
            while let Some(Ok(_)) = self.body.frame().await {}
            return Ok(None);
        }
        let chunk: Value =
            serde_json::from_slice(&data).or(Err(Error::Malformed("an event stream")))?;
        if chunk["error"].is_object() || chunk["error"].is_string() {
            Err(Error::from_json(503, &chunk))
        } else {
            Ok(Some(chunk))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_the_same_however_the_stream_is_cut() {
        let stream = b": pad\n\ndata: {\"a\":1}\r\n\r\nevent: x\ndata:[DONE]\n\ndata: unfinished";
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..200 {
            let (mut splitter, mut found) = (EventSplitter::default(), Vec::new());
            for piece in stream.chunks(rng.usize(1..stream.len())) {
                splitter.push(piece).unwrap();
                found.extend(std::iter::from_fn(|| splitter.next_data()).map(|(data, _)| data));
            }
            assert_eq!(found, [&b"{\"a\":1}"[..], b"[DONE]"]);
        }
    }
}
