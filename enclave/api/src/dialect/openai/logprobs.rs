//! Log probabilities in the two shapes that OpenAI gives them.
//!
//! A reply may hold millions, so each becomes a JSON tree only while it is written.

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Map, Value, json};

use super::Kind;
use crate::{Model, reply::Score};

pub struct Logprobs<'a> {
    pub kind: Kind,
    pub scores: &'a [Score],
    pub model: &'a Model,
}

impl Serialize for Logprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let text = |token| String::from_utf8_lossy(&self.model.tokenizer.bytes(token)).into_owned();
        let entry = |token, logprob: Option<f32>| {
            let bytes = self.model.tokenizer.bytes(token);
            json!({"token": text(token), "logprob": logprob.map(number), "bytes": bytes})
        };
        let chat = |Score { scored, .. }: &Score| {
            let top = scored.alternatives.iter().map(|&(token, p)| entry(token, Some(p)));
            let mut chosen = entry(scored.token, scored.logprob);
            chosen["top_logprobs"] = top.collect();
            chosen
        };
        // Best first, and the chosen token is always there. Of two that read alike, the better stays.
        let top = |Score { scored, .. }: &Score| {
            let mut top = Map::new();
            for &(token, p) in scored.alternatives.iter().chain([&(scored.token, scored.logprob?)])
            {
                top.entry(text(token)).or_insert(number(p).into());
            }
            Some(top)
        };

        let scores = self.scores.iter();
        let mut map = serializer.serialize_map(None)?;
        if self.kind == Kind::Chat {
            map.serialize_entry("content", &Lazy(scores.map(chat)))?;
            map.serialize_entry("refusal", &Value::Null)?;
        } else {
            let logprobs = scores.clone().map(|score| score.scored.logprob.map(number));
            map.serialize_entry("tokens", &Lazy(scores.clone().map(|s| text(s.scored.token))))?;
            map.serialize_entry("token_logprobs", &Lazy(logprobs))?;
            map.serialize_entry("top_logprobs", &Lazy(scores.clone().map(top)))?;
            map.serialize_entry("text_offset", &Lazy(scores.map(|score| score.offset)))?;
        }
        map.end()
    }
}

/// JSON has no infinity, so OpenAI writes -9999 for "never".
fn number(logprob: f32) -> f32 {
    if logprob.is_finite() { logprob.max(-9999.0) } else { -9999.0 }
}

struct Lazy<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Lazy<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}
