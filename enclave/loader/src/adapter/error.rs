//! Why an adapter is refused. Of its files, only the name of a setting or a tensor is repeated.

use crate::LoadError;

#[derive(Debug, thiserror::Error)]
pub enum AdapterError {
    #[error("the adapter is damaged: {0}")]
    Damaged(String),
    #[error("the adapter is not supported: {0}")]
    Unsupported(String),
    #[error("the adapter is for a model of another shape: {0}")]
    Shape(String),
    #[error("the adapter is too large: {0}")]
    TooLarge(String),
}

impl From<LoadError> for AdapterError {
    fn from(error: LoadError) -> Self {
        Self::Damaged(match error {
            LoadError::Corrupt { file, cause } => format!("{file}: {cause}"),
            _ => "it ends early".into(),
        })
    }
}

/// Only if it is like the names that PEFT writes, so that no other text is repeated.
pub fn quoted(name: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
    match name.len() <= 160 && name.bytes().all(is_plain) {
        true => format!("`{name}`"),
        false => "one with an unusual name".into(),
    }
}
