//! What a cell must know of a model's ways, beyond its tokenizer and its template.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// How a model writes a call of a tool.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum CallFormat {
    /// JSON between `<tool_call>` tags.
    Tagged,
    Mistral,
    Llama,
    Granite,
    /// Qwen3-Coder's `<function=…>` and `<parameter=…>` tags.
    Parameters,
    Gemma,
    /// A message to `functions.NAME`.
    Harmony,
}

impl CallFormat {
    /// Those that fine-tunes of any family are found to use.
    pub const USUAL: &[Self] = &[Self::Tagged, Self::Mistral, Self::Llama];
}

/// How a model marks its thinking.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum ThinkFormat {
    /// The tokens `<think>` and `</think>`, if it has them.
    #[default]
    Tags,
    /// `<think>` and then `<response>`, both as plain text.
    Granite,
    /// The channel `thought`.
    Gemma,
    /// Messages on the channel `analysis`.
    Harmony,
}

/// For a request that gives none of its own.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct SamplingDefaults {
    pub temperature: f32,
    pub top_p: f32,
    /// 0 is no limit.
    pub top_k: u32,
    pub min_p: f32,
    pub repetition_penalty: f32,
}

impl SamplingDefaults {
    pub const TEMPERATURES: RangeInclusive<f32> = 0.0..=2.0;
    pub const REPETITION_PENALTIES: RangeInclusive<f32> = 0.01..=10.0;
}

/// OpenAI's.
impl Default for SamplingDefaults {
    fn default() -> Self {
        Self { temperature: 1.0, top_p: 1.0, top_k: 0, min_p: 0.0, repetition_penalty: 1.0 }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Conventions {
    /// The chat template shows which of these the model uses.
    pub calls: Vec<CallFormat>,
    pub thinking: ThinkFormat,
    pub sampling: SamplingDefaults,
}

impl Default for Conventions {
    fn default() -> Self {
        let (thinking, sampling) = Default::default();
        Self { calls: CallFormat::USUAL.into(), thinking, sampling }
    }
}
