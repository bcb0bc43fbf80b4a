//! Why a model does not load, in one line.

use std::{fmt::Display, io};

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("cannot read the model's archive: {0}")]
    Archive(io::Error),
    #[error("the model has no {0}")]
    MissingFile(&'static str),
    #[error("{} is corrupt: {}", line(file), line(cause))]
    Corrupt { file: String, cause: String },
    #[error("unsupported architecture {}: use {known}", line(model_type))]
    Architecture { model_type: String, known: String },
    #[error("unsupported model: {}", line(.0))]
    Unsupported(String),
    #[error("the model's weights lack the tensor {0}")]
    MissingTensor(String),
    #[error("tensor {} {}", line(name), line(fault))]
    Tensor { name: String, fault: String },
    #[error("cannot allocate {} MiB for the weights: {cause}", bytes >> 20)]
    Memory { bytes: usize, cause: io::Error },
}

impl LoadError {
    pub(crate) fn invalid_rope() -> Self {
        Self::corrupt("config.json", "its RoPE settings are invalid")
    }

    pub(crate) fn corrupt(file: &str, cause: impl Display) -> Self {
        Self::Corrupt { file: file.into(), cause: cause.to_string() }
    }
}

/// Text from the model's files can be of any length, and can hold terminal escapes.
fn line(text: &str) -> String {
    let printable =
        |letter: char| if letter.is_ascii_graphic() || letter == ' ' { letter } else { '?' };
    text.chars().take(200).map(printable).collect()
}
