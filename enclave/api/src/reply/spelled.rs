//! Granite's thinking, whose tags are plain text and may straddle tokens.

/// Around the thought, and around the answer.
pub const TAGS: [&str; 4] = ["<think>", "</think>", "<response>", "</response>"];
/// More blank space than this is text, and no longer waits for a tag.
const MAX_HELD: usize = 32;

#[derive(Clone, Default)]
pub struct Spelled {
    /// Which of the tags comes next.
    next: usize,
    held: String,
}

impl Spelled {
    /// Returns what is now known to be thought, and what to be the answer.
    pub fn push(&mut self, text: &str) -> (String, String) {
        self.held.push_str(text);
        let mut thought = String::new();
        loop {
            let (tag, held) = (TAGS[self.next], &self.held);
            let start_of_tag = |is_last: bool| {
                let may_be = |rest: &str| {
                    tag.starts_with(rest)
                        || (is_last && rest.trim_end() == tag && rest.len() < MAX_HELD)
                };
                held.char_indices()
                    .map(|(at, _)| at)
                    .find(|&at| may_be(&held[at..]))
                    .unwrap_or(held.len())
            };
            match (self.next, held.split_once(tag)) {
                (0 | 2, Some((before, after))) if before.trim().is_empty() => {
                    (self.held, self.next) = (after.into(), self.next + 1);
                }
                (0 | 2, _) if tag.starts_with(held.trim_start()) && held.len() < MAX_HELD => {
                    return (thought, String::new());
                }
                (0 | 2, _) => self.next = 3,
                (1, Some((before, after))) => {
                    thought.push_str(before);
                    (self.held, self.next) = (after.into(), 2);
                }
                (1, None) => {
                    return (self.held.drain(..start_of_tag(false)).collect(), String::new());
                }
                _ => return (thought, self.held.drain(..start_of_tag(true)).collect()),
            }
        }
    }

    /// The same for what is held, at the end of the reply.
    pub fn flush(&mut self) -> (String, String) {
        let held = std::mem::take(&mut self.held);
        match self.next {
            1 => (held, String::new()),
            _ if held.trim_end() == TAGS[3] => Default::default(),
            _ => (String::new(), held),
        }
    }

    pub fn is_thinking(&self) -> bool {
        self.next < 3
    }
}
