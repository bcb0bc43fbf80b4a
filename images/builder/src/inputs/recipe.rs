//! `images/image.toml`: what goes into the image.

use std::collections::BTreeMap;

use anchorite_protocol::sha256;
use anchorite_text::{Hex, TextError, check_version, from_toml};
use serde::{Deserialize, Serialize};

/// A set of Debian packages with one purpose.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    Firmware,
    Kernel,
    Runtime,
    Compiler,
    KernelTools,
    GpuRuntime,
    GpuTools,
    StockKernel,
    Qemu,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    version: u32,
    pub rustc: String,
    pub cmdline: String,
    pub modules: Vec<String>,
    pub gcp: CloudRecipe,
    pub gpu: GpuRecipe,
    pub inputs: BTreeMap<Input, Selection>,
}

/// What a cloud's image has besides.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CloudRecipe {
    pub cmdline: String,
    pub modules: Vec<String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GpuRecipe {
    pub oldest_driver: u32,
    pub volume_modules: Vec<String>,
    pub modules: Vec<String>,
    pub libraries: Vec<String>,
    pub cublas: Wheel,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wheel {
    pub requirement: String,
    pub sha256: Hex<32>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    pub suites: Vec<String>,
    pub install: Vec<String>,
    keep: Vec<String>,
}

impl Recipe {
    pub fn from_file(bytes: &[u8]) -> Result<Self, TextError> {
        let mut recipe: Self = from_toml(bytes)?;
        check_version("image recipes", recipe.version, 1)?;
        recipe.cmdline = recipe.cmdline.split_whitespace().collect::<Vec<_>>().join(" ");
        if [&recipe.cmdline, &recipe.gcp.cmdline]
            .iter()
            .any(|it| !it.is_ascii() || it.contains("anchorite."))
        {
            return Err(TextError::new(
                "cmdline must be ASCII, and leave anchorite.* to the build",
            ));
        }
        for selection in recipe.inputs.values() {
            let mut words = selection.suites.iter().chain(&selection.install);
            if selection.suites.is_empty() || selection.install.is_empty() {
                return Err(TextError::new("each input needs a suite and a package to install"));
            } else if let Some(word) = words.find(|word| !is_debian_name(word)) {
                return Err(TextError::new(format!("{word:?} is no name of a suite or package")));
            }
        }
        Ok(recipe)
    }

    /// Tells whether a lock file was made from these inputs.
    pub fn inputs_digest(&self) -> Hex<32> {
        sha256(serde_json::json!(self.inputs).to_string().as_bytes())
    }
}

fn is_debian_name(word: &str) -> bool {
    word.starts_with(|first: char| first.is_ascii_alphanumeric())
        && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte))
}

impl Selection {
    pub fn keeps(&self, package: &str) -> bool {
        self.keep.iter().any(|pattern| match pattern.strip_suffix('*') {
            Some(start) => package.starts_with(start),
            None => package == pattern,
        })
    }
}
