//! The one reader of server-sent event streams: it cuts them into lines, and says what each is.

use anchorite_protocol::receipt::RECEIPT_COMMENT;

/// The data of the event that ends a stream which is whole.
pub const DONE: &[u8] = b"[DONE]";
/// The name and the data of the event that ends one of Anthropic's instead.
pub const MESSAGE_STOP: &[u8] = b"message_stop";
pub const MESSAGE_STOP_DATA: &[u8] = br#"{"type":"message_stop"}"#;

#[derive(Clone, Copy, PartialEq)]
pub enum Line<'a> {
    /// Ends an event.
    Blank,
    /// An empty comment, which hides the length of an event.
    Padding,
    Receipt(&'a [u8]),
    /// Names the event whose data follows.
    Name(&'a [u8]),
    /// `spaced` says that a space followed the colon. A cell always writes one.
    Data {
        data: &'a [u8],
        spaced: bool,
    },
    /// Another field or comment, or no part of an event stream at all.
    Other,
}

impl<'a> Line<'a> {
    /// Takes a line with or without its ending.
    pub fn parse(line: &'a [u8]) -> Self {
        if without_ending(line).is_empty() {
            return Self::Blank;
        }
        let content = content(line);
        if let Some(rest) = content.strip_prefix(b"data:") {
            let spaced = rest.strip_prefix(b" ");
            Self::Data { data: spaced.unwrap_or(rest), spaced: spaced.is_some() }
        } else if let Some(receipt) = content.strip_prefix(RECEIPT_COMMENT.as_bytes()) {
            Self::Receipt(receipt)
        } else if let Some(name) = content.strip_prefix(b"event: ") {
            Self::Name(name)
        } else if content == b":" {
            Self::Padding
        } else {
            Self::Other
        }
    }
}

fn without_ending(line: &[u8]) -> &[u8] {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
}

/// A line without its ending, and without the spaces that pad it.
pub fn content(line: &[u8]) -> &[u8] {
    let line = without_ending(line);
    &line[..line.iter().rposition(|&byte| byte != b' ').map_or(0, |last| last + 1)]
}

/// Collects the pieces in which a stream arrives, and gives out whole lines.
#[derive(Default)]
pub struct Lines {
    buffer: Vec<u8>,
    /// How much of the buffer has been given out.
    read: usize,
}

impl Lines {
    pub fn push(&mut self, piece: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.read));
        self.buffer.extend_from_slice(piece);
    }

    pub fn unread_bytes(&self) -> usize {
        self.buffer.len() - self.read
    }

    /// The next whole line, with its ending.
    pub fn next(&mut self) -> Option<&[u8]> {
        self.next_if(|_| true)
    }

    pub fn next_if(&mut self, wanted: impl FnOnce(Line) -> bool) -> Option<&[u8]> {
        let unread = &self.buffer[self.read..];
        let line = &unread[..=unread.iter().position(|&byte| byte == b'\n')?];
        wanted(Line::parse(line)).then(|| {
            self.read += line.len();
            line
        })
    }
}
