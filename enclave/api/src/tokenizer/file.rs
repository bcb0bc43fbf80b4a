//! Reads `tokenizer.json`. The library's own reader copies the vocabulary into a JSON tree.

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{
        Error, MapAccess, SeqAccess, Visitor,
        value::{MapAccessDeserializer, SeqAccessDeserializer},
    },
};
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper,
    models::bpe::Vocab,
};

use super::{
    tables::{self, Piece},
    words::{Algorithm, Rules},
};

/// SentencePiece's, below the lowest score.
const UNKNOWN_PENALTY: f64 = 10.0;

#[derive(Serialize, Deserialize)]
pub struct File<M = ModelFile> {
    #[serde(default)]
    pub added_tokens: Vec<AddedToken>,
    pub normalizer: Option<NormalizerWrapper>,
    pub pre_tokenizer: Option<PreTokenizerWrapper>,
    pub post_processor: Option<PostProcessorWrapper>,
    pub decoder: Option<DecoderWrapper>,
    pub model: M,
}

#[derive(Deserialize)]
pub struct ModelFile {
    /// Older files leave it out.
    #[serde(rename = "type")]
    kind: Option<Kind>,
    unk_token: Option<String>,
    unk_id: Option<usize>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    max_input_chars_per_word: Option<usize>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
    vocab: Vocabulary,
    merges: Option<Vec<Merge>>,
}

#[derive(Deserialize)]
enum Kind {
    #[serde(rename = "BPE")]
    Bpe,
    WordPiece,
    Unigram,
}

enum Vocabulary {
    Numbered(Vocab),
    Scored(Vec<(String, f64)>),
}

impl ModelFile {
    /// Takes out these tokens where their id is `vocab_size` or more. Returns the highest id that is left.
    pub fn drop_beyond(&mut self, vocab_size: u32, tokens: &[AddedToken]) -> Option<u32> {
        match &mut self.vocab {
            Vocabulary::Numbered(vocab) => {
                vocab.retain(|text, id| {
                    *id < vocab_size || tokens.iter().all(|it| it.content != *text)
                });
                vocab.values().copied().max()
            }
            Vocabulary::Scored(pieces) => (pieces.len() as u32).checked_sub(1),
        }
    }

    /// Also returns the tables.
    pub fn pack(self) -> Result<(Rules, Vec<u8>), &'static str> {
        let (pieces, unknown): (Vec<_>, _) = match &self.vocab {
            Vocabulary::Numbered(vocab) => {
                let usual = self.merges.is_none().then_some("[UNK]");
                let unknown = self.unk_token.as_deref().or(usual).and_then(|it| vocab.get(it));
                (
                    vocab
                        .iter()
                        .map(|(text, &id)| Piece { text: text.clone(), id, score: 0.0 })
                        .collect(),
                    unknown.copied(),
                )
            }
            Vocabulary::Scored(pieces) => {
                let unknown = self.unk_id.filter(|&id| id < pieces.len()).map(|id| id as u32);
                (
                    pieces
                        .iter()
                        .cloned()
                        .zip(0..)
                        .map(|((text, score), id)| Piece { text, id, score })
                        .collect(),
                    unknown,
                )
            }
        };
        let algorithm = match (self.kind, self.vocab, &self.merges) {
            (None | Some(Kind::Unigram), Vocabulary::Scored(_), _) => {
                let lowest = pieces.iter().map(|it| it.score).reduce(f64::min).unwrap_or(0.0);
                Algorithm::Unigram { unknown_score: lowest - UNKNOWN_PENALTY }
            }
            (None | Some(Kind::WordPiece), Vocabulary::Numbered(_), None) => Algorithm::WordPiece {
                prefix: self.continuing_subword_prefix.unwrap_or("##".into()),
                max_chars: self.max_input_chars_per_word.unwrap_or(100),
            },
            (None | Some(Kind::Bpe), Vocabulary::Numbered(_), Some(_)) => {
                let affixes = [self.continuing_subword_prefix, self.end_of_word_suffix];
                if affixes.iter().flatten().any(|affix| !affix.is_empty()) {
                    return Err("subword prefixes and suffixes are not supported");
                }
                Algorithm::Bpe {
                    fuse_unknown: self.fuse_unk == Some(true),
                    ignore_merges: self.ignore_merges == Some(true),
                }
            }
            _ => return Err("its vocabulary and merges do not fit its type"),
        };
        let merges: Vec<_> =
            self.merges.into_iter().flatten().map(|Merge(left, right)| (left, right)).collect();
        let (sizes, tables) = tables::write(pieces, &merges)?;
        Ok((
            Rules { algorithm, unknown, byte_fallback: self.byte_fallback == Some(true), sizes },
            tables,
        ))
    }
}

impl<'de> Deserialize<'de> for Vocabulary {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = Vocabulary;

            fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                formatter.write_str("a vocabulary")
            }

            fn visit_map<A: MapAccess<'de>>(self, ids: A) -> Result<Vocabulary, A::Error> {
                Deserialize::deserialize(MapAccessDeserializer::new(ids)).map(Vocabulary::Numbered)
            }

            fn visit_seq<A: SeqAccess<'de>>(self, pieces: A) -> Result<Vocabulary, A::Error> {
                Deserialize::deserialize(SeqAccessDeserializer::new(pieces)).map(Vocabulary::Scored)
            }
        }
        deserializer.deserialize_any(Either)
    }
}

/// Written as `"left right"` or as `["left", "right"]`.
struct Merge(String, String);

impl<'de> Deserialize<'de> for Merge {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = Merge;

            fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                formatter.write_str("a pair of tokens")
            }

            fn visit_str<E: Error>(self, pair: &str) -> Result<Merge, E> {
                let (left, right) = pair.split_once(' ').ok_or_else(no_pair)?;
                Ok(Merge(left.into(), right.into()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<Merge, A::Error> {
                let mut next = || pair.next_element()?.ok_or_else(no_pair);
                Ok(Merge(next()?, next()?))
            }
        }
        fn no_pair<E: Error>() -> E {
            E::custom("a merge needs two tokens")
        }
        deserializer.deserialize_any(Either)
    }
}
