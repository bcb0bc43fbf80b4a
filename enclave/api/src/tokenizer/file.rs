//! Reads `tokenizer.json`. The library's own reader copies the vocabulary into a JSON tree, and turns
//! on caches that would keep tenants' words.

use serde::{
    Deserialize, Deserializer,
    de::{
        Error, MapAccess, SeqAccess, Visitor,
        value::{MapAccessDeserializer, SeqAccessDeserializer},
    },
};
use tokenizers::{
    AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper,
    PreTokenizerWrapper,
    models::{
        bpe::{BPE, Vocab},
        unigram::Unigram,
        wordpiece::WordPiece,
    },
};

#[derive(Deserialize)]
pub struct File {
    #[serde(default)]
    pub added_tokens: Vec<AddedToken>,
    pub normalizer: Option<NormalizerWrapper>,
    pub pre_tokenizer: Option<PreTokenizerWrapper>,
    pub post_processor: Option<PostProcessorWrapper>,
    pub decoder: Option<DecoderWrapper>,
    pub model: ModelFile,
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

    pub fn build(self) -> tokenizers::Result<ModelWrapper> {
        let byte_fallback = self.byte_fallback == Some(true);
        match (self.kind, self.vocab, self.merges) {
            (None | Some(Kind::Unigram), Vocabulary::Scored(pieces), _) => {
                let mut model = Unigram::from(pieces, self.unk_id, byte_fallback)?;
                model.resize_cache(0);
                Ok(model.into())
            }
            (None | Some(Kind::WordPiece), Vocabulary::Numbered(vocab), None) => {
                let builder = WordPiece::builder()
                    .vocab(vocab)
                    .unk_token(self.unk_token.unwrap_or("[UNK]".into()))
                    .continuing_subword_prefix(
                        self.continuing_subword_prefix.unwrap_or("##".into()),
                    )
                    .max_input_chars_per_word(self.max_input_chars_per_word.unwrap_or(100));
                Ok(builder.build()?.into())
            }
            (None | Some(Kind::Bpe), Vocabulary::Numbered(vocab), Some(merges)) => {
                let affixes = [self.continuing_subword_prefix, self.end_of_word_suffix];
                if affixes.iter().flatten().any(|affix| !affix.is_empty()) {
                    return Err("subword prefixes and suffixes are not supported".into());
                }
                // The library panics on such a merge.
                let longest = vocab.keys().map(String::len).max().unwrap_or(0);
                if merges.iter().any(|Merge(left, right)| left.len() + right.len() > longest) {
                    return Err("a merge is not in the vocabulary".into());
                }
                let merges = merges.into_iter().map(|Merge(left, right)| (left, right)).collect();
                let mut builder = BPE::builder()
                    .cache_capacity(0)
                    .vocab_and_merges(vocab, merges)
                    .fuse_unk(self.fuse_unk == Some(true))
                    .byte_fallback(byte_fallback)
                    .ignore_merges(self.ignore_merges == Some(true));
                if let Some(token) = self.unk_token {
                    builder = builder.unk_token(token);
                }
                Ok(builder.build()?.into())
            }
            _ => Err("its vocabulary and merges do not fit its type".into()),
        }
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
