//! Holding text back until it is known to be whole, and to be no stop string or marker.

/// Joins bytes into characters, with the same result as `String::from_utf8_lossy` on all of them.
#[derive(Default)]
pub struct Utf8 {
    partial: Vec<u8>,
}

impl Utf8 {
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.partial.extend_from_slice(bytes);
        let invalid = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(invalid).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if may_go_on { invalid.len() } else { 0 };
        String::from_utf8_lossy(self.partial.drain(..whole).as_slice()).into_owned()
    }

    pub fn flush(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.partial)).into_owned()
    }

    pub fn is_empty(&self) -> bool {
        self.partial.is_empty()
    }
}

/// Looks for any of several strings in text that arrives in pieces.
#[derive(Default)]
pub struct Search {
    held: String,
}

pub struct Searched {
    /// Text that is certainly before any match.
    pub before: String,
    /// The match, and whatever followed it.
    pub rest: Option<String>,
}

impl Search {
    pub fn push(&mut self, text: &str, needles: &[impl AsRef<str>]) -> Searched {
        self.held.push_str(text);
        let needles = || needles.iter().map(AsRef::as_ref);
        if let Some(start) = needles().filter_map(|needle| self.held.find(needle)).min() {
            let rest = Some(self.held.split_off(start));
            return Searched { before: self.flush(), rest };
        }
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let open = starts.find(|&start| needles().any(|one| one.starts_with(&self.held[start..])));
        Searched {
            before: self.held.drain(..open.unwrap_or(self.held.len())).collect(),
            rest: None,
        }
    }

    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }
}
