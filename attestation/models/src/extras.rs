//! Which files beyond the usual five change a model's answers. Only those enter its archive, so that
//! every other model keeps its digest.

use std::{collections::BTreeSet, path::Path};

use anchorite_files as files;
use anchorite_protocol::model::EXTRA_FILES;
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const ADDED_TOKENS: &str = "added_tokens.json";

struct Folder<'a>(&'a Path);

/// In the order of the archive.
pub fn extra_files(folder: &Path) -> Result<Vec<&'static str>> {
    ensure!(
        !folder.join(ADAPTER_CONFIG).exists(),
        "{} holds an adapter ({ADAPTER_CONFIG}), which would not be applied; merge it into the \
         weights, or move it away. A tenant can give it to `anchorite proxy --adapter`",
        folder.display()
    );
    let model = Folder(folder);
    let mut wanted = Vec::new();
    for name in EXTRA_FILES.into_iter().filter(|name| folder.join(name).exists()) {
        let matters = match name {
            SPECIAL_TOKENS | ADDED_TOKENS => model.changes_tokens(name)?,
            _ if name.ends_with(".jinja") => true,
            _ => model.gives_vectors()?,
        };
        wanted.extend(matters.then_some(name));
    }
    Ok(wanted)
}

/// The texts of one special token, or of a list of them.
fn contents(token: &Value) -> Vec<&str> {
    match token {
        Value::Array(tokens) => tokens.iter().flat_map(contents).collect(),
        _ => token.as_str().or(token["content"].as_str()).into_iter().collect(),
    }
}

impl Folder<'_> {
    fn bytes(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let path = self.0.join(name);
        path.exists().then(|| files::read_up_to(&path, 64 << 20)).transpose()
    }

    /// The default stands for a file that is absent.
    fn json<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        let Some(bytes) = self.bytes(name)? else { return Ok(T::default()) };
        serde_json::from_slice(anchorite_text::without_bom(&bytes))
            .with_context(|| format!("{} is corrupt", self.0.join(name).display()))
    }

    fn gives_vectors(&self) -> Result<bool> {
        let ends = |name: &Value, end| name.as_str().is_some_and(|name| name.ends_with(end));
        let modules: Vec<Value> = self.json("modules.json")?;
        let config: Value = self.json("config.json")?;
        // Any model but one that writes text is read as sentence-transformers reads it.
        let classes = config["architectures"].as_array();
        Ok(modules.iter().any(|module| ends(&module["type"], ".Pooling"))
            || classes.is_some_and(|all| !all.iter().any(|class| ends(class, "ForCausalLM"))))
    }

    /// Transformers reads these two files only for a tokenizer whose config lists no added tokens.
    fn changes_tokens(&self, name: &str) -> Result<bool> {
        #[derive(Default, Deserialize)]
        struct Tokenizer {
            #[serde(default)]
            added_tokens: Vec<Value>,
        }
        let config: Value = self.json("tokenizer_config.json")?;
        if config.get("added_tokens_decoder").is_some() {
            return Ok(false);
        }
        let (file, tokenizer): (Map<String, Value>, Tokenizer) =
            (self.json(name)?, self.json("tokenizer.json")?);
        let known: BTreeSet<_> = tokenizer.added_tokens.iter().flat_map(contents).collect();
        if name == ADDED_TOKENS {
            return Ok(file.keys().any(|token| !known.contains(&**token)));
        }
        let mut templates = config["chat_template"].to_string();
        for name in EXTRA_FILES.into_iter().chain(["chat_template.jinja"]) {
            if name.ends_with(".jinja") {
                templates += &String::from_utf8_lossy(&self.bytes(name)?.unwrap_or_default());
            }
        }
        Ok(file.iter().any(|(key, token)| {
            let is_used = key == "eos_token" || templates.contains(key);
            contents(token).iter().any(|text| !known.contains(text))
                || is_used && contents(token) != contents(&config[key])
        }))
    }
}
