//! Splits one word into tokens, as the library's own models do. Those would each build the
//! vocabulary anew on a cell's heap.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use tokenizers::{Token, models::bpe::BpeTrainer};

use super::tables::{SharedBytes, Sizes, Tables};

#[derive(Serialize, Deserialize)]
pub enum Algorithm {
    Bpe { fuse_unknown: bool, ignore_merges: bool },
    WordPiece { prefix: String, max_chars: usize },
    Unigram { unknown_score: f64 },
}

/// All of a tokenizer's model but its tables.
#[derive(Serialize, Deserialize)]
pub struct Rules {
    pub algorithm: Algorithm,
    pub unknown: Option<u32>,
    pub byte_fallback: bool,
    pub sizes: Sizes,
}

pub struct Words {
    pub rules: Rules,
    pub tables: SharedBytes,
}

impl Words {
    fn tables(&self) -> Tables<'_> {
        Tables::new(self.rules.sizes, (*self.tables).as_ref()).unwrap_or_default()
    }

    fn as_bytes(&self, text: &str) -> Option<Vec<u32>> {
        let ids = text.bytes().map(|byte| self.tables().id(&format!("<0x{byte:02X}>")));
        self.rules.byte_fallback.then(|| ids.collect())?
    }

    fn bpe(&self, word: &str, fuse_unknown: bool) -> Vec<u32> {
        let (tables, mut ids, mut was_unknown) = (self.tables(), Vec::new(), false);
        for letter in word.split_inclusive(|_| true) {
            let start = ids.len();
            match tables.id(letter) {
                Some(id) => ids.push(id),
                None => ids.extend(self.as_bytes(letter).unwrap_or_default()),
            }
            let is_unknown = ids.len() == start;
            ids.extend(self.rules.unknown.filter(|_| is_unknown && !(fuse_unknown && was_unknown)));
            was_unknown = is_unknown;
        }
        merged(tables, &ids)
    }

    /// The longest piece first. `None` if the word has no such reading.
    fn word_pieces(&self, word: &str, prefix: &str) -> Option<Vec<u32>> {
        let (mut ids, mut rest) = (Vec::new(), word.as_bytes());
        while !rest.is_empty() {
            let prefix = if ids.is_empty() { "" } else { prefix };
            let found = self.tables().prefixes(prefix.bytes().chain(rest.iter().copied()));
            let (length, id) = found.last().filter(|&(length, _)| length > prefix.len())?;
            ids.push(id);
            rest = &rest[length - prefix.len()..];
        }
        Some(ids)
    }

    /// The reading with the highest score. `None` if it needs an unknown token, and there is none.
    fn unigrams(&self, word: &str, unknown_score: f64) -> Option<Vec<u32>> {
        // For each end: the best score, and the start and id of its last piece.
        let (tables, mut best) =
            (self.tables(), vec![None::<(f64, usize, Option<u32>)>; word.len() + 1]);
        for (start, letter) in word.char_indices() {
            let so_far = best[start].map_or(0.0, |(score, ..)| score);
            let mut known = tables.prefixes(word[start..].bytes()).peekable();
            let is_known = known.peek().is_some_and(|&(length, _)| length == letter.len_utf8());
            let unknown =
                (!is_known).then_some((letter.len_utf8(), self.rules.unknown, unknown_score));
            for (length, id, score) in
                known.map(|(length, id)| (length, Some(id), tables.score(id))).chain(unknown)
            {
                let end = &mut best[start + length];
                if end.is_none_or(|(other, ..)| so_far + score > other) {
                    *end = Some((so_far + score, start, id));
                }
            }
        }
        let (mut backwards, mut end) = (Vec::new(), word.len());
        while let Some((_, mut start, id)) = best[end] {
            let is_unknown = id == self.rules.unknown;
            while let Some((_, earlier, _)) = best[start].filter(|it| is_unknown && it.2 == id) {
                start = earlier;
            }
            let text = word.get(start..end)?;
            match tables.id(text) {
                Some(id) => backwards.push(id),
                None => backwards
                    .extend(self.as_bytes(text).or(id.map(|id| vec![id]))?.into_iter().rev()),
            }
            end = start;
        }
        backwards.reverse();
        Some(backwards)
    }
}

/// Applies the merge of the lowest rank, the leftmost first, until none is left.
fn merged(tables: Tables, ids: &[u32]) -> Vec<u32> {
    #[derive(Clone, Copy)]
    struct Symbol {
        /// `None` once it has become part of the one before it.
        id: Option<u32>,
        before: usize,
        after: usize,
    }
    let symbol = |(at, &id): (usize, &u32)| Symbol {
        id: Some(id),
        before: at.wrapping_sub(1),
        after: at + 1,
    };
    let mut symbols: Vec<_> = ids.iter().enumerate().map(symbol).collect();
    let merge_at = |symbols: &[Symbol], at: usize| {
        let left = symbols.get(at)?;
        let (rank, result) = tables.merge(left.id?, symbols.get(left.after)?.id?)?;
        Some(Reverse((rank, at, result)))
    };
    let mut queue: BinaryHeap<_> = (0..ids.len()).filter_map(|at| merge_at(&symbols, at)).collect();
    while let Some(Reverse((_, at, result))) = queue.pop() {
        if merge_at(&symbols, at).is_some_and(|Reverse((.., still))| still == result) {
            let right = symbols[at].after;
            let after = symbols[right].after;
            (symbols[at].id, symbols[at].after, symbols[right].id) = (Some(result), after, None);
            symbols.get_mut(after).into_iter().for_each(|next| next.before = at);
            queue.extend(
                [symbols[at].before, at].into_iter().filter_map(|at| merge_at(&symbols, at)),
            );
        }
    }
    symbols.iter().filter_map(|symbol| symbol.id).collect()
}

impl tokenizers::Model for Words {
    type Trainer = BpeTrainer;

    /// Gives only ids, which is all that `encode_fast` keeps.
    fn tokenize(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let ids = match self.rules.algorithm {
            Algorithm::Bpe { fuse_unknown, ignore_merges } => {
                let whole = ignore_merges.then(|| self.tables().id(word)).flatten();
                Some(whole.map_or_else(|| self.bpe(word, fuse_unknown), |id| vec![id]))
            }
            Algorithm::WordPiece { ref prefix, max_chars } => {
                let pieces =
                    (word.chars().count() <= max_chars).then(|| self.word_pieces(word, prefix));
                pieces.flatten().or(self.rules.unknown.map(|id| vec![id]))
            }
            Algorithm::Unigram { unknown_score } => self.unigrams(word, unknown_score),
        };
        let ids = ids.ok_or("the vocabulary has no unknown token")?;
        Ok(ids.into_iter().map(|id| Token::new(id, String::new(), (0, 0))).collect())
    }

    fn token_to_id(&self, token: &str) -> Option<u32> {
        self.tables().id(token)
    }

    fn id_to_token(&self, id: u32) -> Option<String> {
        self.tables().text(id).map(str::to_owned)
    }

    fn get_vocab(&self) -> HashMap<String, u32> {
        (0..self.rules.sizes.pieces as u32)
            .filter_map(|id| Some((self.id_to_token(id)?, id)))
            .collect()
    }

    fn get_vocab_size(&self) -> usize {
        self.rules.sizes.pieces
    }

    fn save(&self, _: &Path, _: Option<&str>) -> tokenizers::Result<Vec<PathBuf>> {
        Err("a cell writes no file".into())
    }

    fn get_trainer(&self) -> BpeTrainer {
        BpeTrainer::default()
    }
}
