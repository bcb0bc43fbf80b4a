//! Errors for clients, which a dialect gives their shape, and errors about a model's files.

/// A refused or failed request. Messages name fields and limits, and never quote tenant text.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    status: u16,
    pub(crate) code: &'static str,
    pub(crate) message: String,
    pub(crate) param: Option<String>,
}

impl ApiError {
    pub fn new(status: u16, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), param: None }
    }

    pub fn status(&self) -> u16 {
        self.status
    }

    /// A 400 whose message is the field's name followed by `complaint`.
    pub(crate) fn about(code: &'static str, field: &str, complaint: &str) -> Self {
        Self::new(400, code, format!("`{field}` {complaint}.")).at(field)
    }

    pub(crate) fn invalid(field: &str, complaint: &str) -> Self {
        Self::about("invalid_value", field, complaint)
    }

    pub(crate) fn unsupported(field: &str, complaint: &str) -> Self {
        Self::about("unsupported_parameter", field, complaint)
    }

    pub(crate) fn over_limit(field: &str, limit: usize, unit: &str) -> Self {
        Self::about("limit_exceeded", field, &format!("is over the limit of {limit} {unit}"))
    }

    pub(crate) fn engine(complaint: &str) -> Self {
        Self::new(500, "engine_error", format!("The engine {complaint}."))
    }

    pub(crate) fn at(self, field: &str) -> Self {
        Self { param: Some(field.to_owned()), ..self }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error("tokenizer.json cannot be used: {0}")]
    Tokenizer(String),
    #[error("tokenizer_config.json cannot be used: {0}")]
    TokenizerConfig(serde_json::Error),
    #[error("the chat template cannot be used: {0}")]
    Template(minijinja::Error),
    #[error("the tokenizer has token {token}, but the model has only {vocab_size} logits")]
    Vocabulary { token: u32, vocab_size: u32 },
    #[error("the model names no end-of-sequence token")]
    NoStopToken,
}
